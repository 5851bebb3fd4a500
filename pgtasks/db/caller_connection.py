"""Replaces an app's pool with a test's connection, so that uncommitted tasks are visible."""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Self, override

from pgtasks.db.adapters import Adapter, AsyncAdapter, adapt_connection
from pgtasks.db.pool import Database
from pgtasks.db.session import SELECT_SCHEMA_VERSION
from pgtasks.db.statement import QueryGenerator, Rows, Statement
from pgtasks.errors import UnsupportedConnection

# How to begin, end and roll back a block, inside a transaction and in autocommit mode.
_SAVEPOINT = (
    Statement(t"SAVEPOINT pgtasks_batch"),
    Statement(t"RELEASE pgtasks_batch"),
    Statement(t"ROLLBACK TO pgtasks_batch"),
)
_TRANSACTION = (Statement(t"BEGIN"), Statement(t"COMMIT"), Statement(t"ROLLBACK"))


class CallerConnectionExecutor(Database):
    """Runs statements on `connection`, whose transaction the caller ends.

    An async connection needs its `loop`, and can be used from any thread except that loop's.
    """

    def __init__(
        self, connection: Any, schema: str, loop: asyncio.AbstractEventLoop | None = None
    ) -> None:
        self.schema = schema
        self.notify = False
        self._connection = connection
        self._loop = loop
        self._lock = threading.RLock()

    @override
    def run(self, statement: Statement, /, **params: Any) -> Rows:
        # Adapted each time, because a session changes its connection when a handler commits.
        return self._run_on(
            adapt_connection(self._connection, self.schema, False), statement, params
        )

    @contextmanager
    def savepoint(self) -> Iterator[Self]:
        """Roll back only this block after an error, so that the test's transaction stays usable."""
        with self._lock:
            adapter = adapt_connection(self._connection, self.schema, False)
            # An async adapter knows its transaction status only after a statement.
            self._run_on(adapter, SELECT_SCHEMA_VERSION, {})
            is_nested = adapter.is_in_transaction()
            begin, end, roll_back = _SAVEPOINT if is_nested else _TRANSACTION
            self.run(begin)
            try:
                yield self
            except BaseException:
                self.run(roll_back)
                if is_nested:
                    self.run(end)
                raise
            self.run(end)

    def _run_on(self, adapter: Adapter, statement: Statement, params: dict[str, Any]) -> Rows:
        if not isinstance(adapter, AsyncAdapter):
            with self._lock:
                return adapter.run(statement, **params)
        if self._loop is None or _is_current_loop(self._loop):
            raise UnsupportedConnection(
                "this test's connection is async: await the call's async form, such as "
                "adrain, aenqueued or aenqueue"
            )
        with self._lock:
            coroutine = adapter.execute_queries(_generate_query(statement, params), atomic=False)
            return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    @override
    def transaction(self) -> nullcontext[Self]:
        return nullcontext(self)

    @override
    def try_transaction(self) -> nullcontext[None]:
        return nullcontext()

    @override
    def check(self) -> None:
        self.run(SELECT_SCHEMA_VERSION)

    @override
    def close(self) -> None:
        pass


def _generate_query(statement: Statement, params: dict[str, Any]) -> QueryGenerator[Rows]:
    return (yield statement, params)


def _is_current_loop(loop: asyncio.AbstractEventLoop) -> bool:
    try:
        return asyncio.get_running_loop() is loop
    except RuntimeError:
        return False
