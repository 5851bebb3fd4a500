"""Turns notifications into wake-ups. Without it a worker is slower, but still correct."""

from collections.abc import Callable
from contextlib import closing

from pgtasks.client.client import Client
from pgtasks.db.listen import PooledListenError, open_listen_connection, receive_notifications
from pgtasks.db.pool import Database
from pgtasks.runtime.service import Service, logger


class Listener(Service):
    """Calls `on_work` with a queue that has work, and `on_maintenance` for any other change."""

    name = "listener"

    def __init__(
        self,
        app: Client,
        db: Database,
        read_timeout: float,
        *,
        on_connect: Callable[[], None],
        on_work: Callable[[str], None],
        on_maintenance: Callable[[], None],
    ) -> None:
        super().__init__()
        self._source, self._listen_source = app.data_source, app.listen_source
        self._db = db
        self._schema = app.schema
        self._read_timeout = read_timeout
        self._on_connect = on_connect
        self._on_work = on_work
        self._on_maintenance = on_maintenance

    def run_once(self) -> float:
        """Listen until the connection fails or the service is stopped."""
        # Under a connection limit, `db` must get its connection before LISTEN takes one.
        self._db.check()
        try:
            connection = open_listen_connection(
                self._source, self._listen_source, self._read_timeout
            )
        except PooledListenError as reason:
            logger.info(
                "polling without LISTEN, because %s: tasks may start up to a second late. "
                "Set App(listen_url=...) to a direct or session-mode address",
                reason,
            )
            self.stop()
            return 0
        payloads = receive_notifications(connection, self._schema, self._read_timeout)
        with closing(connection), closing(payloads):
            next(payloads)
            self.clear_error()
            # Notifications that were sent while disconnected are lost.
            self._on_connect()
            for payload in payloads:
                if self.is_stopped:
                    break
                if payload:
                    self._on_work(payload)
                elif payload is not None:
                    self._on_maintenance()
        return 0
