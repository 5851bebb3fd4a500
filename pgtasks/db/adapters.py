"""Runs statements on a caller's connection, whatever its driver, inside its transaction."""

import asyncio
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import psycopg
from psycopg.rows import tuple_row
lazy from asgiref.sync import sync_to_async
lazy from psycopg2.extensions import cursor as plain_cursor

from pgtasks.db.encoding import UnencodableTextError, fit_to_encoding
from pgtasks.db.session import create_schema_error, is_missing_schema
from pgtasks.db.sqlalchemy_binds import get_writer_connection
from pgtasks.db.statement import QueryGenerator, Rows, Statement
from pgtasks.errors import UnsupportedConnection

# libpq's PQTRANS_IDLE, in psycopg and psycopg2 alike.
_TRANSACTION_IDLE = 0

_BEGIN, _COMMIT, _ROLLBACK = map(Statement, (t"BEGIN", t"COMMIT", t"ROLLBACK"))


class _Adapter:
    def __init__(self, connection: Any, schema: str, notify: bool) -> None:
        self.connection = connection
        self.schema = schema
        self.notify = notify

    def _render(
        self, statement: Statement, params: dict[str, Any], numbered: bool
    ) -> tuple[str, list[Any]]:
        text, names = statement.render(self.schema, numbered)
        values = [params[name] for name in names]
        for value in values:
            if isinstance(value, str) and not value.isascii():
                return text, fit_to_encoding(values, _get_server_encoding(self._get_driver()))
        return text, values

    def _get_driver(self) -> Any:
        """Return the psycopg, psycopg2 or asyncpg connection."""
        return self.connection

    def _raise_if_translatable(self, error: Exception) -> None:
        if isinstance(error, UnicodeEncodeError):  # from the connection's `client_encoding`
            raise UnencodableTextError(error.object[error.start], error.encoding) from None
        if is_missing_schema(error):
            raise create_schema_error(self.schema) from error

    def is_in_transaction(self) -> bool:
        """Return whether the next statement is part of a transaction that the caller will end."""
        return _is_driver_in_transaction(self.connection)


class SyncAdapter(_Adapter):
    """A `QueryExecutor` on a caller's blocking connection."""

    def execute(self, statement: Statement, params: dict[str, Any]) -> Rows:
        """Run `statement` and return its rows. The driver's errors propagate unchanged."""
        raise NotImplementedError

    def run(self, statement: Statement, /, **params: Any) -> Rows:
        """Run `statement` and return its rows. Raise `SchemaError` if the schema is missing."""
        try:
            return self.execute(statement, params)
        except Exception as error:
            self._raise_if_translatable(error)
            raise

    async def run_in_thread[T](self, operation: Callable[[], T]) -> T:
        """Call `operation` in a thread that may use this connection."""
        return await asyncio.to_thread(operation)

    @contextmanager
    def transaction(self) -> Iterator[SyncAdapter]:
        """Join the caller's transaction, or begin one if the connection is in autocommit mode."""
        if self.is_in_transaction():
            yield self
            return
        self.run(_BEGIN)
        try:
            yield self
        except BaseException:
            self.run(_ROLLBACK)
            raise
        self.run(_COMMIT)


class AsyncAdapter(_Adapter):
    """Runs queries on a caller's async connection."""

    async def execute(self, statement: Statement, params: dict[str, Any]) -> Rows:
        """Run `statement` and return its rows. The driver's errors propagate unchanged."""
        raise NotImplementedError

    async def open(self) -> None:
        """Acquire the underlying connection, if that needs I/O."""

    async def execute_queries[T](self, queries: QueryGenerator[T], *, atomic: bool) -> T:
        """Run `queries` and return their result. `atomic` begins a transaction if none is open."""
        await self.open()
        if atomic and not self.is_in_transaction():
            await self.execute(_BEGIN, {})
            try:
                result = await self.execute_queries(queries, atomic=False)
            except BaseException:
                await self.execute(_ROLLBACK, {})
                raise
            await self.execute(_COMMIT, {})
            return result
        rows: Any = None
        try:
            while True:
                rows = await self.execute(*queries.send(rows))
        except StopIteration as stop:
            result = stop.value
            return result
        except Exception as error:
            self._raise_if_translatable(error)
            raise


def _is_driver_in_transaction(driver: Any) -> bool:
    if hasattr(driver, "is_in_transaction"):
        return bool(driver.is_in_transaction())
    return not driver.autocommit or driver.info.transaction_status != _TRANSACTION_IDLE


def _get_server_encoding(driver: Any) -> str:
    if hasattr(driver, "get_settings"):
        return str(driver.get_settings().server_encoding)
    return str(driver.info.parameter_status("server_encoding"))


def _is_sqlalchemy_in_transaction(connection: Any) -> bool:
    pooled = connection.connection
    return not pooled.dbapi_connection.autocommit or _is_driver_in_transaction(
        pooled.driver_connection
    )


def _unwrap_scoped_session(session: Any) -> Any:
    return session() if hasattr(session, "session_factory") else session


def _check_dialect(name: str) -> None:
    if name != "postgresql":
        raise UnsupportedConnection(f"this connection is to {name}, and pgtasks needs PostgreSQL")


def _synchronize_pipeline(connection: Any) -> Any:
    """In pipeline mode, a nested pipeline waits for the results as it begins and ends."""
    return connection.pipeline() if connection.pgconn.pipeline_status else nullcontext()


# Cursors are made directly, so that the caller's row and cursor factories do not apply.
class _Psycopg(SyncAdapter):
    def execute(self, statement: Statement, params: dict[str, Any]) -> Rows:
        cursor = psycopg.RawCursor(self.connection, row_factory=tuple_row)
        with _synchronize_pipeline(self.connection):
            cursor.execute(*self._render(statement, params, True))
        return cursor.fetchall() if cursor.rownumber is not None else []

    def is_in_transaction(self) -> bool:
        with _synchronize_pipeline(self.connection):
            return super().is_in_transaction()


class _AsyncPsycopg(AsyncAdapter):
    async def open(self) -> None:
        async with _synchronize_pipeline(self.connection):
            pass

    async def execute(self, statement: Statement, params: dict[str, Any]) -> Rows:
        cursor = psycopg.AsyncRawCursor(self.connection, row_factory=tuple_row)
        async with _synchronize_pipeline(self.connection):
            await cursor.execute(*self._render(statement, params, True))
        return await cursor.fetchall() if cursor.rownumber is not None else []


class _Psycopg2(SyncAdapter):
    def execute(self, statement: Statement, params: dict[str, Any]) -> Rows:
        with plain_cursor(self.connection) as cursor:
            cursor.execute(*self._render(statement, params, False))
            return cursor.fetchall() if cursor.description else []

    def is_in_transaction(self) -> bool:
        if not super().is_in_transaction():
            # In autocommit, `with connection:` only begins its transaction at the first statement.
            self.run(Statement(t"SELECT 1"))
        return super().is_in_transaction()


class _Asyncpg(AsyncAdapter):
    async def execute(self, statement: Statement, params: dict[str, Any]) -> Rows:
        text, values = self._render(statement, params, True)
        rows: Rows = await self.connection.fetch(text, *values)
        return rows


# SQLAlchemy begins lazily, so a statement on its driver's connection could miss the transaction.
class _SQLAlchemy(SyncAdapter):
    def __init__(self, connection: Any, schema: str, notify: bool) -> None:
        if not hasattr(connection, "exec_driver_sql"):
            connection = get_writer_connection(_unwrap_scoped_session(connection), schema)
        _check_dialect(connection.dialect.name)
        super().__init__(connection, schema, notify)

    def _get_driver(self) -> Any:
        return self.connection.connection.driver_connection

    def execute(self, statement: Statement, params: dict[str, Any]) -> Rows:
        numbered = self.connection.dialect.paramstyle == "numeric_dollar"
        text, values = self._render(statement, params, numbered)
        result = self.connection.exec_driver_sql(text, tuple(values))
        return result.all() if result.returns_rows else []

    def is_in_transaction(self) -> bool:
        return _is_sqlalchemy_in_transaction(self.connection)


class _AsyncSQLAlchemy(AsyncAdapter):
    async def open(self) -> None:
        self.connection = _unwrap_scoped_session(self.connection)
        self._sync: _SQLAlchemy
        self._sync = await self.connection.run_sync(_SQLAlchemy, self.schema, self.notify)

    async def execute(self, statement: Statement, params: dict[str, Any]) -> Rows:
        rows: Rows = await self.connection.run_sync(lambda _: self._sync.execute(statement, params))
        return rows

    def is_in_transaction(self) -> bool:
        return self._sync.is_in_transaction()


class _Django(SyncAdapter):
    def execute(self, statement: Statement, params: dict[str, Any]) -> Rows:
        _check_dialect(self.connection.vendor)
        with self.connection.cursor() as cursor:
            cursor.execute(*self._render(statement, params, False))
            return cursor.fetchall() if cursor.description else []

    def _get_driver(self) -> Any:
        return self.connection.connection

    def is_in_transaction(self) -> bool:
        return not self.connection.get_autocommit()

    async def run_in_thread[T](self, operation: Callable[[], T]) -> T:
        # Django's connections belong to threads, and this is the one that its async ORM uses.
        return await sync_to_async(operation)()


Adapter = SyncAdapter | AsyncAdapter
_AdapterFactory = Callable[[Any, str, bool], Adapter]

# By name, so that recognizing a connection imports no driver.
_ADAPTERS: dict[tuple[str, str], _AdapterFactory] = {
    ("psycopg", "Connection"): _Psycopg,
    ("psycopg", "AsyncConnection"): _AsyncPsycopg,
    ("psycopg2", "connection"): _Psycopg2,
    ("asyncpg", "Connection"): _Asyncpg,
    ("asyncpg", "PoolConnectionProxy"): _Asyncpg,
    ("sqlalchemy", "Connection"): _SQLAlchemy,
    ("sqlalchemy", "Session"): _SQLAlchemy,
    ("sqlalchemy", "scoped_session"): _SQLAlchemy,
    ("sqlalchemy", "AsyncConnection"): _AsyncSQLAlchemy,
    ("sqlalchemy", "AsyncSession"): _AsyncSQLAlchemy,
    ("sqlalchemy", "async_scoped_session"): _AsyncSQLAlchemy,
    ("django", "BaseDatabaseWrapper"): _Django,
    ("django", "ConnectionProxy"): _Django,
}


@functools.lru_cache(maxsize=1024)
def _find_adapter_class(connection_type: type) -> _AdapterFactory | None:
    names = ((base.__module__.partition(".")[0], base.__name__) for base in connection_type.__mro__)
    return next(filter(None, map(_ADAPTERS.get, names)), None)


def is_connection_type(value_type: type) -> bool:
    """Return whether instances of `value_type` are supported connections."""
    return _find_adapter_class(value_type) is not None


def get_adapter_class(connection: Any) -> _AdapterFactory:
    """Return the adapter class for `connection`, or raise `UnsupportedConnection`."""
    if adapter := _find_adapter_class(connection_type := connection.__class__):
        return adapter
    description = f"{connection_type.__module__}.{connection_type.__qualname__}"
    if isinstance(connection, type):
        description = f"the class {connection.__name__} itself"
    raise UnsupportedConnection(
        f"{description} is not a connection: pass the session or "
        "connection that holds your transaction (psycopg, psycopg2, asyncpg, SQLAlchemy or Django)"
    )


def adapt_connection(connection: Any, schema: str, notify: bool) -> Adapter:
    """Wrap `connection` in the adapter for its driver, or raise `UnsupportedConnection`."""
    return get_adapter_class(connection)(connection, schema, notify)
