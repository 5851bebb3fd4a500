"""The optional LISTEN connection."""

from collections.abc import Generator
from contextlib import closing

import psycopg
from psycopg.sql import Identifier

from pgtasks.db.connection import Connection, open_connection
from pgtasks.db.data_source import DataSource
from pgtasks.errors import DatabaseUnavailable, PgtasksError

_POLL_INTERVAL_SECONDS = 0.25


class PooledListenError(PgtasksError):
    """LISTEN would stay on a pooler's server connection, whose next client would receive it."""


def open_listen_connection(
    source: DataSource, listen_source: DataSource | None, read_timeout: float
) -> Connection:
    """Connect to `listen_source`, or else to `source`. Raise `PooledListenError` for a pooler.

    `listen_source` may be a session pooler, so it is refused only if it shares a backend.
    """
    if listen_source is None and source.pooler:
        raise PooledListenError("the app has pooler=True")
    connection = open_connection(listen_source or source, read_timeout)
    if not connection.is_pooled:
        return connection
    if listen_source and not _shares_backend(connection, listen_source, read_timeout):
        return connection
    connection.close()
    kind = "a transaction pooler" if listen_source else "a connection pooler or proxy"
    raise PooledListenError(f"{connection.address} is {kind}")


def _shares_backend(connection: Connection, source: DataSource, read_timeout: float) -> bool:
    """Return whether a second client gets the backend of `connection`, as in transaction mode."""
    try:
        with closing(open_connection(source, read_timeout)) as second_connection:
            return second_connection.backend_pid == connection.backend_pid
    except DatabaseUnavailable:
        return False  # A session pooler that is full refuses the second client.


def receive_notifications(
    connection: Connection, channel: str, read_timeout: float
) -> Generator[str | None]:
    """Yield each notification's payload, and `None` after LISTEN and after each poll interval.

    Repeats the LISTEN every `read_timeout` seconds, which detects a half-open connection.
    """
    try:
        while True:
            connection.execute(f"LISTEN {Identifier(channel).as_string()}")
            yield None
            for _ in range(round(read_timeout / _POLL_INTERVAL_SECONDS)):
                for notification in connection.notifies(timeout=_POLL_INTERVAL_SECONDS):
                    yield notification.payload
                yield None
    except psycopg.Error as error:
        cause = str(error).strip().partition("\n")[0]
        raise DatabaseUnavailable(f"LISTEN failed, so workers only poll: {cause}") from None
