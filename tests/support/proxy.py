"""A TCP proxy on loopback with fault injection."""

import select
import socket
import threading
from contextlib import suppress

from psycopg.conninfo import conninfo_to_dict, make_conninfo

from pgtasks.db.urls import build_conninfo


def build_multi_host_url(*urls):
    """Return a connection string that tries each of `urls` in order."""
    servers = [conninfo_to_dict(url) for url in urls]
    joined_parameters = {
        key: ",".join(server[key] for server in servers) for key in ("host", "port")
    }
    return make_conninfo(urls[0], **joined_parameters)


class _Connection:
    def __init__(self, client, silent):
        self.client = client
        self.silent = silent
        self.is_listener = False


class Proxy:
    """Forwards connections to the server at `url`. Clients connect to `proxy.url`."""

    def __init__(self, url):
        server = conninfo_to_dict(build_conninfo(url))
        self._server = (server["host"], int(server.get("port", 5432)))
        self._socket = socket.create_server(("127.0.0.1", 0))
        self._connections = set()
        self._silent = False
        self._silence_listeners = False
        self._drop_pattern = None
        self._hold_pattern = None
        self.dropped_replies = 0
        self.reply_held = threading.Event()
        self._released = threading.Event()
        port = self._socket.getsockname()[1]
        self.url = make_conninfo(
            build_conninfo(url), host="127.0.0.1", port=port, sslmode="disable"
        )
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        self.release_reply()
        self.close_connections()

    def close_connections(self):
        """Close every open connection."""
        for connection in list(self._connections):
            with suppress(OSError):
                connection.client.shutdown(socket.SHUT_RDWR)

    def drop_traffic(self):
        """Discard all traffic until `restore`, without closing any connection."""
        self._silent = True
        for connection in list(self._connections):
            connection.silent = True

    def silence_listeners(self):
        """Make every connection half-open that has sent a LISTEN, or sends one before `restore`."""
        self._silence_listeners = True
        for connection in self.get_listeners():
            connection.silent = True

    def restore(self):
        """Forward new connections again. The silenced ones stay half-open."""
        self._silent = self._silence_listeners = False

    def get_listeners(self):
        """Return the connections that have sent a LISTEN and are not silenced."""
        return [
            connection
            for connection in list(self._connections)
            if connection.is_listener and not connection.silent
        ]

    def drop_reply(self, containing):
        """Discard the next reply with the bytes `containing`, and close its connection."""
        self._drop_pattern = containing

    def hold_reply(self, containing):
        """Delay the next reply with the bytes `containing` until `release_reply`.

        `reply_held` is set when that reply arrives.
        """
        self._hold_pattern = containing

    def release_reply(self):
        self._released.set()

    def _accept(self):
        with suppress(OSError):
            while True:
                connection = _Connection(self._socket.accept()[0], self._silent)
                self._connections.add(connection)
                threading.Thread(target=self._serve, args=[connection], daemon=True).start()

    def _serve(self, connection):
        with suppress(OSError), connection.client, socket.create_connection(self._server) as server:
            self._relay(connection, server)
        self._connections.discard(connection)

    def _relay(self, connection, server):
        poller = select.poll()
        for endpoint in (connection.client, server):
            endpoint.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            poller.register(endpoint, select.POLLIN)
        while True:
            for fd, _ in poller.poll():
                is_reply = fd == server.fileno()
                source, target = (
                    (server, connection.client) if is_reply else (connection.client, server)
                )
                if not (data := source.recv(2**18)):
                    return
                if is_reply and self._drop_pattern and self._drop_pattern in data:
                    self._drop_pattern = None
                    self.dropped_replies += 1
                    return
                if is_reply and self._hold_pattern and self._hold_pattern in data:
                    self._hold_pattern = None
                    self.reply_held.set()
                    self._released.wait()
                if data.startswith(b"LISTEN", 5):
                    connection.silent |= self._silence_listeners
                    connection.is_listener = True
                if not connection.silent:
                    target.sendall(data)
