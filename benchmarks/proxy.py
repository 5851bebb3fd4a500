"""A loopback proxy that delays each direction: `proxy PORT TARGET_PORT MILLISECONDS`.

It uses threads because an event loop's timers are no finer than a millisecond.
"""

import socket
import sys
import time
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread

LOOPBACK = "127.0.0.1"


def find_free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as server:
        return int(server.getsockname()[1])


def is_listening(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex((LOOPBACK, port)) == 0


def forward_with_delay(source: socket.socket, destination: socket.socket, delay: float) -> None:
    in_flight: SimpleQueue[tuple[float, bytes]] = SimpleQueue()
    destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)

    def receive_data() -> None:
        with suppress(OSError):
            while data := source.recv(1 << 20):
                in_flight.put((time.monotonic() + delay, data))
        in_flight.put((0, b""))

    def send_data() -> None:
        with suppress(OSError):
            for due, data in iter(in_flight.get, (0, b"")):
                time.sleep(max(0, due - time.monotonic()))
                destination.sendall(data)
            destination.shutdown(socket.SHUT_WR)

    Thread(target=receive_data).start()
    Thread(target=send_data).start()


def serve(port: int, target_port: int, milliseconds: int) -> None:
    with socket.create_server((LOOPBACK, port)) as server:
        while True:
            client, _ = server.accept()
            target = socket.create_connection((LOOPBACK, target_port))
            forward_with_delay(client, target, milliseconds / 1000)
            forward_with_delay(target, client, milliseconds / 1000)


if __name__ == "__main__":
    serve(*map(int, sys.argv[1:]))
