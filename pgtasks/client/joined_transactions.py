"""The handler's own transactions that its steps, enqueues and completion have joined."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from typing import Any

import msgspec

from pgtasks.client.connection_search import find_connections
from pgtasks.client.task import Enqueuer
from pgtasks.dao.transactions import (
    WritePosition,
    generate_transaction_id_queries,
    generate_write_position_queries,
    select_transaction_status,
)
from pgtasks.dao.workflows.steps import generate_step_exists_queries, generate_step_insert_queries
from pgtasks.db.adapters import is_connection_type
from pgtasks.db.caller_connection import CallerConnectionExecutor
from pgtasks.db.caller_transaction import (
    CallerTransaction,
    count_pending_changes,
    get_existing_session,
    get_runner,
    list_django_transactions,
    list_open_transactions,
)
from pgtasks.db.statement import execute_queries
from pgtasks.errors import DatabaseUnavailable, UncommittedTransaction, UnsupportedConnection
from pgtasks.model.attempt import ClaimedTask, StoredStep


class StepCall(msgspec.Struct):
    """One call of a step's function, and the state of the connections before it."""

    key: str
    function: Callable[..., Any]
    arguments: Sequence[object]
    blocking: bool
    positions: set[WritePosition] = set()
    # The ids of the drivers whose transactions had already failed.
    failed_driver_ids: set[int] = set()
    async_change_count: int = 0


class _Joined(msgspec.Struct, frozen=True):
    transaction: CallerTransaction
    transaction_id: str
    # What joined the transaction, for an error message.
    description: str
    is_enqueue: bool = False
    # The outcome write detects the rollback of a completion, so only an open one needs a check.
    is_completion: bool = False


class JoinedTransactions:
    """Stores a step in the transaction that it wrote in, and checks that such transactions end.

    `blocking` is as in `pgtasks.db.caller_transaction`.
    """

    def __init__(self, app: Enqueuer, task: ClaimedTask) -> None:
        self._app = app
        self._task = task
        self._steps: dict[str, _Joined] = {}
        # The transactions that the handler has to end, by id.
        self._unverified: dict[str, _Joined] = {}
        # Concurrent steps may reach one connection, which runs one query at a time.
        self._lock = asyncio.Lock()
        # What the app's `connection` setting has returned for the handler's enqueues, by id.
        self.default_connections: dict[int, Any] = {}
        # The values of the providers with scope="task". Other tasks share those of the worker.
        self.injected_values: Iterable[object] = ()
        # Set by `end_transactions` if a step or an enqueue was lost.
        self.error: UncommittedTransaction | None = None

    async def prepare_step(self, call: StepCall) -> None:
        """Record how much each reachable transaction has written before `call`."""
        connections = self._find_step_connections(call)
        call.async_change_count = _count_async_changes(connections) if call.blocking else 0
        async with self._get_lock(call.blocking):
            for transaction in await self._list_transactions(connections, call.blocking):
                try:
                    if position := await _select_write_position(transaction):
                        call.positions.add(position)
                except Exception:
                    call.failed_driver_ids.add(id(transaction.driver))

    async def store_step(self, call: StepCall, step: StoredStep) -> bool:
        """Store `step` in the first transaction where `call` has left uncommitted writes.

        Return false if there is none in the task's database, or the claim is no longer valid.
        """
        connections = self._find_step_connections(call)
        if call.blocking and _count_async_changes(connections) > call.async_change_count:
            raise UnsupportedConnection(
                f"step {call.key!r} writes in an async session: use `await ctx.astep(...)`"
            )
        async with self._get_lock(call.blocking):
            for transaction in await self._list_transactions(connections, call.blocking):
                try:
                    position = await _select_write_position(transaction)
                except Exception:
                    if id(transaction.driver) in call.failed_driver_ids:
                        continue
                    raise
                if not position or (position in call.positions and position.row_count is not None):
                    continue
                queries = generate_step_insert_queries(self._task, call.key, step)
                # Another database has no task with this id and token.
                if await transaction.execute_queries(queries):
                    joined = _Joined(transaction, position.transaction_id, f"step {call.key!r}")
                    self._steps[call.key] = joined
                    await self._track(joined, call.blocking)
                    return True
        return False

    async def is_step_rolled_back(self, key: str, *, blocking: bool) -> bool:
        """Return whether the step `key` joined a transaction or savepoint that has rolled back."""
        if not (joined := self._steps.get(key)):
            return False
        queries = generate_step_exists_queries(self._task, key)
        async with self._get_lock(blocking):
            status = await self._select_status(joined, blocking)
            if status == "in progress" and joined.transaction.is_open():
                exists = await joined.transaction.execute_queries(queries)
            else:
                exists = await get_runner(blocking)(lambda: execute_queries(queries, self._app.db))
        if not exists:
            del self._steps[key]
        return not exists

    async def record_enqueue(self, connection: Any, task_name: str, *, blocking: bool) -> None:
        """Track the transaction of an enqueue, if the app's setting supplied its `connection`."""
        if id(connection) not in self.default_connections:
            return
        schema, description = self._app.schema, f"the enqueue of {task_name}"
        transactions = await list_open_transactions(
            connection, schema, blocking=blocking, flush=False
        )
        for transaction in transactions:
            # Only a session has several, and then the others may be in other databases.
            if len(transactions) > 1 and not await _select_write_position(transaction):
                continue
            if id_ := await transaction.execute_queries(generate_transaction_id_queries()):
                await self._track(_Joined(transaction, id_, description, True), blocking)

    async def record_completion(self, connection: Any, id_: str, *, blocking: bool) -> None:
        """Track the transaction `id_` on `connection`, in which `ctx.complete` has written."""
        transactions = await list_open_transactions(
            connection, self._app.schema, blocking=blocking, flush=False
        )
        # The transactions of a session end together.
        for transaction in transactions[:1]:
            await self._track(_Joined(transaction, id_, "ctx.complete", False, True), blocking)

    async def record_handler_return(self, *, blocking: bool) -> None:
        """From here on a rollback, as by middleware, is not the handler's decision."""
        for joined in list(self._unverified.values()):
            transaction = joined.transaction
            transaction.unwatch_rollback()
            if joined.is_completion or transaction.may_be_abandoned(if_closed=False):
                continue
            # The handler may have rolled back and begun another transaction.
            if transaction.is_open():
                status = await self._select_status(joined, blocking)
                transaction.requires_commit = status == "in progress"

    @property
    def has_unverified(self) -> bool:
        """Whether `end_transactions` has any work."""
        return bool(self._unverified)

    @property
    def needs_event_loop(self) -> bool:
        """Whether `end_transactions` can suspend, even if `blocking` is true."""
        return not all(joined.transaction.is_blocking for joined in self._unverified.values())

    async def end_transactions(self, *, blocking: bool) -> None:
        """Roll back each joined transaction that is still open, and set `error` if one is lost.

        An open one would hold its lock on the task's row, and so block the outcome for ever.
        """
        for joined in self._unverified.values():
            joined.transaction.unwatch_rollback()
        while self._unverified:
            _, joined = self._unverified.popitem()
            transaction = joined.transaction
            is_abandoned = not joined.is_completion and transaction.may_be_abandoned(
                if_closed=joined.is_enqueue
            )
            if not (is_abandoned or transaction.is_open()):
                continue
            try:
                status = await self._select_status(joined, blocking)
            except DatabaseUnavailable:
                if transaction.is_open():
                    await transaction.roll_back()
                raise
            if status == "committed":
                continue
            if transaction.is_open() and (is_abandoned or status == "in progress"):
                await transaction.roll_back()
            elif not is_abandoned:
                continue
            self.error = UncommittedTransaction(
                f"{joined.description} joined a transaction that was never committed: commit it "
                "in the handler or its middleware"
            )

    def _find_step_connections(self, call: StepCall) -> list[Any]:
        """Return the connections that `call` can reach, in order of preference.

        This is the only list of their sources, apart from Django's connections.
        """
        connections = find_connections([*call.arguments, call.function, *self.injected_values])
        # The app's function may raise outside a request.
        with suppress(Exception):
            default = self._app.connection() if self._app.connection else None
            if is_connection_type(default.__class__):
                connections.append(default)
        return connections

    async def _list_transactions(
        self, connections: list[Any], blocking: bool
    ) -> list[CallerTransaction]:
        schema, transactions = self._app.schema, []
        for connection in connections:
            transactions += await list_open_transactions(
                connection, schema, blocking=blocking, flush=True
            )
        transactions += await list_django_transactions(schema, blocking=blocking)
        by_driver: dict[int, CallerTransaction] = {}
        for transaction in transactions:
            by_driver.setdefault(id(transaction.driver), transaction)
        return list(by_driver.values())

    async def _track(self, joined: _Joined, blocking: bool) -> None:
        if previous := self._unverified.get(joined.transaction_id):
            if joined.is_enqueue and not previous.is_enqueue:
                joined = msgspec.structs.replace(joined, transaction=previous.transaction)
                self._unverified[joined.transaction_id] = joined
            return
        # Under `drain` the transaction may be the test's own, which outlives the attempt.
        is_test = isinstance(self._app.db, CallerConnectionExecutor)
        if not (is_test and await self._select_status(joined, blocking) == "current"):
            self._unverified[joined.transaction_id] = joined
            if not joined.is_completion:
                joined.transaction.watch_rollback()

    async def _select_status(self, joined: _Joined, blocking: bool) -> str:
        db, transaction_id = self._app.db, joined.transaction_id
        return await get_runner(blocking)(lambda: select_transaction_status(db, transaction_id))

    def _get_lock(self, blocking: bool) -> AbstractAsyncContextManager[None]:
        return nullcontext() if blocking else self._lock


async def _select_write_position(transaction: CallerTransaction) -> WritePosition | None:
    return await transaction.execute_queries(generate_write_position_queries())


def _count_async_changes(connections: list[Any]) -> int:
    sessions = map(get_existing_session, connections)
    return sum(count_pending_changes(s) for s in sessions if hasattr(s, "sync_session"))
