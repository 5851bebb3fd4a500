"""Finds the transactions that are open on a caller's connection, without opening one.

The coroutines here serve sync callers too. With `blocking=True` they never suspend, and
`run_coroutine` returns their result without an event loop.
"""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, Protocol

from psycopg.pq import TransactionStatus
lazy from asgiref.sync import sync_to_async
lazy from sqlalchemy import event

from pgtasks.db.adapters import AsyncAdapter, adapt_connection
from pgtasks.db.statement import QueryGenerator, execute_queries


class Runner(Protocol):
    """Calls a sync function where it may block: directly, in a thread or in a greenlet."""

    def __call__[T](self, operation: Callable[[], T], /) -> Awaitable[T]: ...


async def _call_directly[T](operation: Callable[[], T], /) -> T:
    return operation()


def get_runner(blocking: bool) -> Runner:
    """Return the runner for code that may use any thread."""
    return _call_directly if blocking else asyncio.to_thread


def run_coroutine[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Return the result of a coroutine that never suspends."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    coroutine.close()
    raise RuntimeError(f"{coroutine!r} needs an event loop: use the method's async form")


class CallerTransaction:
    """The transaction that is open on `connection`, whose driver's connection is `driver`."""

    def __init__(self, connection: Any, driver: Any, schema: str, runner: Runner) -> None:
        self.driver = driver
        self.is_blocking = runner is _call_directly
        # Set once a rollback can no longer be deliberate.
        self.requires_commit = False
        self._adapter = adapt_connection(connection, schema, False)
        self._run = runner
        # The object whose `rollback` keeps the library's own state consistent.
        self._owner = connection

    async def execute_queries[T](self, queries: QueryGenerator[T]) -> T:
        """Run `queries` in this transaction, and return their result."""
        if isinstance(adapter := self._adapter, AsyncAdapter):
            return await adapter.execute_queries(queries, atomic=False)
        return await self._run(lambda: execute_queries(queries, adapter))

    def is_open(self) -> bool:
        """Return whether the connection is in this or a later transaction."""
        return _is_driver_open(self.driver)

    def watch_rollback(self) -> None:
        """Start recording a deliberate rollback, where the library reports one."""

    def unwatch_rollback(self) -> None:
        """Stop recording: a later rollback is not deliberate."""

    def may_be_abandoned(self, *, if_closed: bool) -> bool:
        """Return whether an abort of this transaction would be other than a deliberate rollback.

        A driver does not record whether `rollback` preceded `close`, so `if_closed` decides.
        """
        if self.requires_commit:
            return True
        if not self.is_open():
            return if_closed and _is_driver_closed(self.driver)
        return _get_transaction_status(self.driver) == TransactionStatus.INERROR

    async def roll_back(self) -> None:
        """Roll the transaction back, which releases its locks."""
        if not isinstance(self._adapter, AsyncAdapter):
            await self._run(self._owner.rollback)
        elif hasattr(self._owner, "rollback"):
            await self._owner.rollback()
        else:
            await self._owner.execute("ROLLBACK")


class _SessionTransaction(CallerTransaction):
    """The transaction on one connection of a SQLAlchemy session."""

    def __init__(self, session: Any, connection: Any, schema: str, runner: Runner) -> None:
        super().__init__(connection, connection.connection.driver_connection, schema, runner)
        self._owner = session
        self._root = session.get_transaction()
        self._listeners: dict[str, Callable[[Any, Any], None]] = {}
        self._was_rolled_back = False

    def is_open(self) -> bool:
        return self._owner.get_transaction() is self._root and super().is_open()

    def watch_rollback(self) -> None:
        def record_rollback(_: Any, transaction: Any) -> None:
            self._was_rolled_back |= transaction is self._root

        def record_end(_: Any, transaction: Any) -> None:
            # `with Session():` closes the session on an exception, and calls no `rollback`.
            self._was_rolled_back |= transaction is self._root and sys.exception() is not None

        self._listeners = {
            "after_soft_rollback": record_rollback,
            "after_transaction_end": record_end,
        }
        for name, listener in self._listeners.items():
            event.listen(self._owner, name, listener)

    def unwatch_rollback(self) -> None:
        while self._listeners:
            event.remove(self._owner, *self._listeners.popitem())

    def may_be_abandoned(self, *, if_closed: bool) -> bool:
        return not self._was_rolled_back


class _DjangoTransaction(CallerTransaction):
    def __init__(self, connection: Any, schema: str, runner: Runner) -> None:
        super().__init__(connection, connection.connection, schema, runner)
        # Unlike Django's wrapper, the driver can roll back from any thread.
        self._owner = self.driver
        self._is_atomic = connection.in_atomic_block and connection.commit_on_exit

    def may_be_abandoned(self, *, if_closed: bool) -> bool:
        return not self._is_atomic and super().may_be_abandoned(if_closed=if_closed)


async def list_open_transactions(
    connection: Any, schema: str, *, blocking: bool, flush: bool
) -> list[CallerTransaction]:
    """Return the open PostgreSQL transactions of `connection`, which is of any supported kind.

    `flush` first writes a session's pending changes; nothing else sends a query. If `blocking` is
    true, an async connection has no transactions.
    """
    runner = get_runner(blocking)
    if "django" in (libraries := _get_libraries(connection)):
        # `connection` may be a proxy for the connection of the current thread.
        return await _list_django_transactions(lambda: [connection.cursor.__self__], schema, runner)
    if "sqlalchemy" not in libraries:
        if not _is_driver_open(connection):
            return []
        is_async = isinstance(adapt_connection(connection, schema, False), AsyncAdapter)
        if blocking and is_async:
            return []
        return [CallerTransaction(connection, connection, schema, runner)]
    if (connection := get_existing_session(connection)) is None:
        return []
    if hasattr(connection, "run_sync"):
        if blocking:
            return []
        runner = _get_greenlet_runner(connection)
        is_session = hasattr(connection, "sync_session")
        connection = connection.sync_session if is_session else connection.sync_connection
    if hasattr(connection, "flush"):
        return await _list_session_transactions(connection, schema, runner, flush)
    if connection is None or not _is_sqlalchemy_open(connection):
        return []
    return [CallerTransaction(connection, connection.connection.driver_connection, schema, runner)]


async def list_django_transactions(schema: str, *, blocking: bool) -> list[CallerTransaction]:
    """Return the open transactions of the connections that Django's ORM would use here."""
    if "django.db" not in sys.modules or not sys.modules["django.conf"].settings.configured:
        return []
    handler = sys.modules["django.db"].connections
    return await _list_django_transactions(
        lambda: handler.all(initialized_only=True), schema, get_runner(blocking)
    )


def get_existing_session(connection: Any) -> Any:
    """Return `connection`, or for a scoped session the current scope's session, if it has one."""
    if not hasattr(connection, "session_factory"):
        return connection
    # Outside its scope, such as Flask's app context, the scope function raises.
    with suppress(Exception):
        return connection.registry() if connection.registry.has() else None
    return None


def count_pending_changes(session: Any) -> int:
    """Return the number of objects that a flush of the SQLAlchemy `session` would examine."""
    return len(session.new) + len(session.dirty) + len(session.deleted)


async def _list_session_transactions(
    session: Any, schema: str, runner: Runner, flush: bool
) -> list[CallerTransaction]:
    if flush and session.is_active and count_pending_changes(session):
        await runner(session.flush)
    if (root := session.get_transaction()) is None:
        return []
    # `session.connection()` would open a connection, and knows only one of the session's binds.
    connections = dict.fromkeys(entry[0] for entry in root._connections.values())
    return [
        _SessionTransaction(session, connection, schema, runner)
        for connection in connections
        if _is_sqlalchemy_open(connection)
    ]


async def _list_django_transactions(
    list_connections: Callable[[], list[Any]], schema: str, runner: Runner
) -> list[CallerTransaction]:
    if runner is not _call_directly:
        runner = _run_in_django_thread

    def list_transactions() -> list[CallerTransaction]:
        return [
            _DjangoTransaction(connection, schema, runner)
            for connection in list_connections()
            if connection.vendor == "postgresql" and _is_driver_open(connection.connection)
        ]

    return await runner(list_transactions)


async def _run_in_django_thread[T](operation: Callable[[], T], /) -> T:
    return await sync_to_async(operation)()


def _get_greenlet_runner(connection: Any) -> Runner:
    async def run_in_greenlet[T](operation: Callable[[], T], /) -> T:
        result: T = await connection.run_sync(lambda _: operation())
        return result

    return run_in_greenlet


def _get_libraries(connection: Any) -> set[str]:
    return {base.__module__.partition(".")[0] for base in connection.__class__.__mro__}


def _is_sqlalchemy_open(connection: Any) -> bool:
    if connection.closed or connection.invalidated or connection.dialect.name != "postgresql":
        return False
    return _is_driver_open(connection.connection.driver_connection)


def _is_driver_closed(driver: Any) -> bool:
    # An asyncpg connection that has returned to its pool raises from every method.
    with suppress(Exception):
        return bool(driver.is_closed() if hasattr(driver, "is_closed") else driver.closed)
    return True


def _get_transaction_status(driver: Any) -> int:
    if _is_driver_closed(driver):
        return TransactionStatus.UNKNOWN
    if hasattr(driver, "is_in_transaction"):
        return TransactionStatus.INTRANS if driver.is_in_transaction() else TransactionStatus.IDLE
    return int(driver.info.transaction_status)


def _is_driver_open(driver: Any) -> bool:
    status = _get_transaction_status(driver)
    if status == TransactionStatus.ACTIVE:
        # Outside a pipeline this is a COPY or a stream, for whose end a query would wait.
        return hasattr(driver, "pgconn") and bool(driver.pgconn.pipeline_status)
    return status in (TransactionStatus.INTRANS, TransactionStatus.INERROR)
