"""pgtasks' own connections: their settings, transactions and error translation."""

import select
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NoReturn

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.sql import quote

from pgtasks.db.connection import (
    AsyncConnection,
    Connection,
    create_unavailable_error,
    open_async_connection,
    open_connection,
)
from pgtasks.db.data_source import DataSource
from pgtasks.db.encoding import fit_to_encoding
from pgtasks.db.statement import (
    SCHEMA,
    Query,
    Rows,
    SettingsIndependentStatement,
    Statement,
    format_array_literal,
)
from pgtasks.errors import DatabaseUnavailable, PgtasksError, RowLockedError, SchemaError

SCHEMA_VERSION = "0002"

# The server ends the transaction of a suspended or unreachable client, which releases its locks.
_CLIENT_TIMEOUTS = {"idle_in_transaction_session_timeout": "10s", "tcp_user_timeout": "30s"}

_SETTINGS = {
    # A plan made while the table was small must still be right when it is large.
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "enable_sort": "off",
    "enable_hashjoin": "off",
    "enable_mergejoin": "off",
    "jit": "off",
    "plan_cache_mode": "force_generic_plan",
    "max_parallel_workers_per_gather": "0",
    **_CLIENT_TIMEOUTS,
    "default_transaction_isolation": "read committed",
    "timezone": "UTC",
}

# A worker retries later instead of waiting for a lock that a caller's transaction holds.
_WORKER_SETTINGS = {**_SETTINGS, "lock_timeout": "500ms"}

# Ends a statement that the read timeout has abandoned, which would keep its batch's row locks.
# Servers on other platforms may reject the setting.
_CHECK_CLIENT_CONNECTION = """
    SELECT set_config('client_connection_check_interval', '1s', false) WHERE version() ~ 'linux'
"""

_MISSING_SCHEMA_SQLSTATES = {"3F000", "42P01", "42703", "42704"}
_LOCK_CONFLICT_SQLSTATES = {"55P03", "40P01"}
_READ_ONLY_SQLSTATE = "25006"
_TRANSACTION_TIMEOUT_SQLSTATE = "25P04"

SELECT_SCHEMA_VERSION = Statement(t"SELECT version_num::text FROM {SCHEMA}.alembic_version")


def create_schema_error(schema: str, problem: str = "is missing or out of date") -> SchemaError:
    """Return an error that names `schema`, its `problem` and the command that migrates it."""
    flag = "" if schema == "pgtasks" else f" --schema {schema!r}"
    return SchemaError(
        f"the pgtasks schema {schema!r} {problem}: "
        f"run `pgtasks migrate{flag}` or `alembic upgrade head`"
    )


def is_missing_schema(error: BaseException) -> bool:
    """Return whether pgtasks' own statement named an undefined schema, table, column or type."""
    return get_sqlstate(error) in _MISSING_SCHEMA_SQLSTATES and not _is_from_function(error)


def _is_from_function(error: BaseException | None) -> bool:
    """Return whether the server raised `error` inside a function, such as a user's trigger."""
    while error is not None:
        if getattr(getattr(error, "diag", error), "context", None):  # asyncpg has no `diag`
            return True
        error = error.__cause__
    return False


def get_sqlstate(error: BaseException) -> str | None:
    """Return the SQLSTATE of any driver's error, also inside SQLAlchemy's or Django's wrapper."""
    causes = (error, error.__cause__)
    codes = (getattr(cause, field, None) for cause in causes for field in ("sqlstate", "pgcode"))
    return next(filter(None, codes), None)


class _BaseSession[ConnectionT: (Connection, AsyncConnection)]:
    """Keeps settings and prepared statements on a direct connection, and none behind a pooler."""

    connection: ConnectionT

    def __init__(self, source: DataSource, schema: str) -> None:
        self._source = source
        self._schema = schema
        self._is_direct = True

    def _generate_setup_sql(self, settings: dict[str, str]) -> Generator[str, Rows]:
        """Yield the SQL that configures a new connection and checks the schema version."""
        self._poller = select.poll()
        self._poller.register(self.connection.fileno(), select.POLLIN)
        self._encoding = self.connection.info.parameter_status("server_encoding") or "UTF8"
        self._is_direct = not self.connection.is_pooled
        if self._source.role:
            settings = settings | {"role": self._source.role}
        select_version = SELECT_SCHEMA_VERSION.render(self._schema, True)[0]
        self._begin_sql = "BEGIN"
        if self._is_direct:
            yield _build_set_sql("SESSION", settings)
            if settings.items() >= _WORKER_SETTINGS.items():
                yield _CHECK_CLIENT_CONNECTION
            self.connection.prepare_threshold = 1
        else:
            self._begin_sql += (
                f" ISOLATION LEVEL READ COMMITTED; {_build_set_sql('LOCAL', settings)}"
            )
        if self._source.role and not self._is_direct:
            yield self._begin_sql
            versions = yield select_version
            yield "COMMIT"
        else:
            versions = yield select_version
        # A newer schema is accepted: a release runs on the next release's schema.
        if not versions or versions[0][0] < SCHEMA_VERSION:
            raise create_schema_error(self._schema)

    def _needs_transaction(self, statement: Statement) -> bool:
        """Return whether `statement` depends on settings that only `SET LOCAL` can provide."""
        if self._is_direct:
            return False
        return bool(self._source.role) or not isinstance(statement, SettingsIndependentStatement)

    def _render(self, statement: Statement, params: dict[str, Any]) -> tuple[str, list[Any]]:
        text, names = statement.render(self._schema, True)
        values = [
            _adapt_list(value) if type(value := params[name]) is list else value for name in names
        ]
        return text, fit_to_encoding(values, self._encoding)

    def _raise_translated_error(self, error: psycopg.Error) -> NoReturn:
        if error.sqlstate == _TRANSACTION_TIMEOUT_SQLSTATE:
            # The server closes the connection, but like `statement_timeout` this is no outage.
            self.connection.pgconn.finish()
            raise error
        if self.connection.closed or error.sqlstate == _READ_ONLY_SQLSTATE:
            self.connection.pgconn.finish()
            raise create_unavailable_error(self.connection.address, error) from None
        if error.sqlstate in _LOCK_CONFLICT_SQLSTATES:
            raise RowLockedError("another transaction holds a conflicting lock") from error
        if is_missing_schema(error):
            raise create_schema_error(self._schema) from error
        raise error

    @property
    def is_reusable(self) -> bool:
        """False once the connection is closed, or if an interrupt has left it in a transaction."""
        return self.connection.pgconn.transaction_status == TransactionStatus.IDLE

    def is_disconnected(self) -> bool:
        """Return whether the idle socket is readable, which means that the server has closed it."""
        return bool(self._poller.poll(0))


class Session(_BaseSession[Connection]):
    """One connection, for one thread at a time."""

    def __init__(
        self, source: DataSource, schema: str, notify: bool, read_timeout: float | None
    ) -> None:
        super().__init__(source, schema)
        self.notify = notify
        self.connection = open_connection(source, read_timeout)
        self._cursor = psycopg.RawCursor(self.connection)
        self._in_transaction = False
        setup = self._generate_setup_sql(_WORKER_SETTINGS if read_timeout else _SETTINGS)
        try:
            text = next(setup)
            while True:
                text = setup.send(self._execute(text))
        except StopIteration:
            pass
        except BaseException:
            self.close()
            raise

    def run(self, statement: Statement, /, **params: Any) -> Rows:
        """Run `statement` and return its rows."""
        if not self._in_transaction and self._needs_transaction(statement):
            with self.transaction():
                return self.run(statement, **params)
        return self._execute(*self._render(statement, params))

    def run_pipelined(self, queries: Iterable[Query]) -> Iterator[tuple[Statement, Rows]]:
        """Yield each statement with its rows. The server runs one while `queries` builds the next.

        The session must be in a transaction. An error from `queries` propagates unchanged.
        """
        # Building a query may take any time, while the previous result stays unread.
        self._execute(_build_set_sql("LOCAL", dict.fromkeys(_CLIENT_TIMEOUTS, "0")))
        pipeline = ExitStack()
        running: Statement | None = None
        try:
            for statement, params in queries:
                results = [(running, self._receive_rows(pipeline))] if running else []
                self._send_query(pipeline, statement, params)
                running = statement
                yield from results
            if running:
                yield running, self._receive_rows(pipeline)
        finally:
            with suppress(psycopg.Error):
                pipeline.close()
        self._execute(_build_set_sql("LOCAL", _CLIENT_TIMEOUTS))

    def _send_query(
        self, pipeline: ExitStack, statement: Statement, params: dict[str, Any]
    ) -> None:
        try:
            pipeline.enter_context(self.connection.pipeline())
            self._cursor.execute(*self._render(statement, params), binary=True)
            # psycopg leaves in libpq's buffer what the socket did not accept at once.
            writable = select.poll()
            writable.register(self.connection.fileno(), select.POLLOUT)
            while self.connection.pgconn.flush():
                writable.poll()
        except psycopg.Error as error:
            self._raise_translated_error(error)

    def _receive_rows(self, pipeline: ExitStack) -> Rows:
        try:
            pipeline.close()
            return self._cursor.fetchall()
        except psycopg.Error as error:
            self._raise_translated_error(error)

    @contextmanager
    def transaction(self) -> Iterator[Session]:
        """Begin a READ COMMITTED transaction, or join the one that is open."""
        if self._in_transaction:
            yield self
            return
        self._execute(self._begin_sql)
        self._in_transaction = True
        try:
            yield self
            self._execute("COMMIT")
        except BaseException:
            with suppress(PgtasksError, psycopg.Error):
                self._execute("ROLLBACK")
            raise
        finally:
            self._in_transaction = False

    def _execute(self, text: str, values: list[Any] | None = None) -> Rows:
        try:
            with self.connection.read_timeout:
                if values is None:
                    self._cursor.execute(text, prepare=False)
                else:
                    self._cursor.execute(text, values, binary=True)
            return self._cursor.fetchall() if self._cursor.rownumber is not None else []
        except psycopg.Error as error:
            self._raise_translated_error(error)

    def close(self) -> None:
        """Close the connection."""
        self.connection.close()


class AsyncSession(_BaseSession[AsyncConnection]):
    """One connection, opened on first use, for one coroutine at a time on any event loop.

    It owns no asyncio task, so an event loop can end without closing it.
    """

    def __init__(self, source: DataSource, schema: str) -> None:
        super().__init__(source, schema)
        self._lock = threading.Lock()
        self._is_open = self._close_requested = False

    @property
    def is_in_use(self) -> bool:
        """Whether a coroutine is running a statement on this session."""
        return self._lock.locked()

    @property
    def holds_connection(self) -> bool:
        """Whether the session has a live connection, or is opening one."""
        if not self._lock.acquire(blocking=False):
            return True
        try:
            return self._is_connected()
        finally:
            self._lock.release()

    def _is_connected(self) -> bool:
        return self._is_open and self.is_reusable and not self.is_disconnected()

    async def try_run(
        self, statement: Statement, params: dict[str, Any], may_fall_back: Callable[[], bool]
    ) -> Rows | None:
        """Return the rows, or `None` if the session is in use or a transaction is needed.

        A failure to connect also returns `None` if `may_fall_back()` is true.
        """
        if self._needs_transaction(statement) or not self._lock.acquire(blocking=False):
            return None
        try:
            if not self._is_connected():
                try:
                    await self._connect()
                except DatabaseUnavailable:
                    if may_fall_back():
                        return None
                    raise
                if self._needs_transaction(statement):
                    return None
            return await self._execute(*self._render(statement, params))
        finally:
            self._lock.release()
            if self._close_requested:
                self.close()

    async def _connect(self) -> None:
        self._disconnect()
        self.connection = await open_async_connection(self._source)
        self._cursor = psycopg.AsyncRawCursor(self.connection)
        setup = self._generate_setup_sql(_SETTINGS)
        try:
            text = next(setup)
            while True:
                text = setup.send(await self._execute(text))
        except StopIteration:
            self._is_open = True
        except BaseException:
            await self.connection.close()
            raise

    async def _execute(self, text: str, values: list[Any] | None = None) -> Rows:
        try:
            if values is None:
                await self._cursor.execute(text, prepare=False)
            else:
                await self._cursor.execute(text, values, binary=True)
            return await self._cursor.fetchall() if self._cursor.rownumber is not None else []
        except psycopg.Error as error:
            self._raise_translated_error(error)

    def _disconnect(self) -> None:
        if self._is_open:
            self._is_open = False
            self.connection.pgconn.finish()

    def close(self) -> None:
        """Close the connection now, or when its statement ends. Later use reconnects."""
        self._close_requested = True
        if self._lock.acquire(blocking=False):
            self._close_requested = False
            self._disconnect()
            self._lock.release()


def _build_set_sql(scope: str, settings: dict[str, str]) -> str:
    return "; ".join(f"SET {scope} {name} = {quote(value)}" for name, value in settings.items())


def _adapt_list(values: list[Any]) -> list[Any] | str:
    return format_array_literal(values) if values and type(values[0]) is int else values
