"""Opens psycopg connections with pgtasks' connection parameters."""

import asyncio
import socket
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import Any, override

import psycopg
from psycopg.conninfo import conninfo_to_dict

from pgtasks.db.data_source import DataSource
from pgtasks.db.read_timeout import ReadTimeout, duplicate_socket
from pgtasks.db.urls import describe_url, resolve_parameters
from pgtasks.errors import DatabaseUnavailable

# The URL, a service file and the PG* variables all take precedence over these.
_DEFAULT_PARAMETERS = {
    "fallback_application_name": "pgtasks",
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
}
_FIXED_PARAMETERS = {"client_encoding": "utf8", "autocommit": True, "prepare_threshold": None}
_READ_WRITE = {"target_session_attrs": "read-write"}

_SELECT_BACKEND = "SELECT pg_backend_pid(), current_setting('transaction_read_only') = 'on'"


class _ConnectionMixin:
    """What `open_connection` records about the server, for sync and async connections."""

    # The host, port and database, for messages.
    address: str
    # The result of `pg_backend_pid()` when the connection was opened.
    backend_pid: int
    # Whether session state, such as settings or LISTEN, may reach other clients.
    is_pooled: bool

    def __del__(self, *_: Any) -> None:
        """Give no ResourceWarning: a forked child must drop its parent's connections unclosed."""


class Connection(_ConnectionMixin, psycopg.Connection[Any]):
    """A connection with an optional read timeout."""

    # `execute` enters this context manager. Code that uses a cursor directly must do so itself.
    read_timeout: AbstractContextManager[None] = nullcontext()
    # The `Session` that wraps this connection, if it is in a pool.
    session: Any = None

    @override
    def execute(self, *args: Any, **kwargs: Any) -> psycopg.Cursor[Any]:
        with self.read_timeout:
            return super().execute(*args, **kwargs)

    @override
    def close(self) -> None:
        super().close()
        if isinstance(self.read_timeout, ReadTimeout):
            self.read_timeout.stop()


class AsyncConnection(_ConnectionMixin, psycopg.AsyncConnection[Any]):
    """A connection that disconnects when the asyncio task that awaits it is cancelled."""

    @override
    async def cancel_safe(self, *, timeout: float = 30) -> None:
        # A cancel request to a silent server would delay the caller's cancellation by 10 s.
        with suppress(OSError), duplicate_socket(self.fileno()) as duplicate:
            duplicate.shutdown(socket.SHUT_RDWR)


class _Connector:
    """The decisions that `open_connection` and `open_async_connection` share."""

    def __init__(self, source: DataSource) -> None:
        conninfo = source.build_conninfo()
        resolved = resolve_parameters(conninfo)
        self._pooler = source.pooler
        self.address = describe_url(conninfo)
        # psycopg reads the hosts and the timeout itself, and would overlook a service file.
        self.parameters: dict[str, Any] = {
            **_DEFAULT_PARAMETERS,
            **resolved,
            **conninfo_to_dict(conninfo),
            **_FIXED_PARAMETERS,
        }
        hosts = resolved.get("host", "") + resolved.get("hostaddr", "")
        # Not for one host: libpq trusts `in_hot_standby`, which PgBouncer caches past a promotion.
        if "," in hosts:
            self.parameters = _READ_WRITE | self.parameters

    def accept_connection(self, connection: Connection | AsyncConnection, row: Any) -> bool:
        """Record the `_SELECT_BACKEND` row. Return false to connect again with `parameters`."""
        connection.address = self.address
        connection.backend_pid, is_read_only = row
        # A pooler reports a process id to its clients that is not the backend's.
        is_proxied = connection.backend_pid != connection.info.backend_pid
        connection.is_pooled = is_proxied if self._pooler is None else self._pooler
        if is_read_only and "target_session_attrs" not in self.parameters:
            # libpq now tries the other addresses of the host, or reports that it is read-only.
            self.parameters |= _READ_WRITE
            return False
        return True


def open_connection(source: DataSource, read_timeout: float | None) -> Connection:
    """Connect in autocommit mode, or raise `DatabaseUnavailable`. The caller sets the role."""
    connector = _Connector(source)
    try:
        while True:
            with ExitStack() as stack:
                connection = Connection.connect(**connector.parameters)
                stack.callback(connection.close)
                if read_timeout:
                    connection.read_timeout = ReadTimeout(connection, read_timeout)
                row = connection.execute(_SELECT_BACKEND).fetchone()
                if connector.accept_connection(connection, row):
                    stack.pop_all()
                    return connection
    except psycopg.OperationalError as error:
        raise create_unavailable_error(connector.address, error) from None


async def open_async_connection(source: DataSource) -> AsyncConnection:
    """The async form of `open_connection`, without a read timeout."""
    may_block = callable(source.url)
    connector = await asyncio.to_thread(_Connector, source) if may_block else _Connector(source)
    try:
        while True:
            with ExitStack() as stack:
                connection = await AsyncConnection.connect(**connector.parameters)
                stack.callback(connection.pgconn.finish)
                row = await (await connection.execute(_SELECT_BACKEND)).fetchone()
                if connector.accept_connection(connection, row):
                    stack.pop_all()
                    return connection
    except psycopg.OperationalError as error:
        raise create_unavailable_error(connector.address, error) from None


def create_unavailable_error(address: str, error: Exception) -> DatabaseUnavailable:
    """Return an error that names the server's `address` and the cause in `error`."""
    cause = str(error).strip().partition("\n")[0].rpartition("failed: ")[2]
    return DatabaseUnavailable(f"cannot reach PostgreSQL at {address}: {cause}")
