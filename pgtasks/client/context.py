"""The context of a running handler."""

import inspect
import threading
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from functools import cached_property, partial
from typing import Any, Literal, NoReturn, Protocol, Self, overload

import msgspec

from pgtasks.client.definition import TaskDefinition
from pgtasks.client.joined_transactions import JoinedTransactions, StepCall
from pgtasks.client.replay import (
    Replay,
    build_step,
    get_step_codec,
    validate_step_function,
    validate_step_key,
)
from pgtasks.client.stream_writer import StreamWriter
from pgtasks.client.task import Call, Enqueuer, Handle
from pgtasks.client.waits import Timeout, Waits
from pgtasks.codec import Codec, decode_json, encode_json
from pgtasks.dao.workflows.started_children import start_child
from pgtasks.db.adapters import Adapter, AsyncAdapter, adapt_connection
from pgtasks.db.caller_transaction import get_runner, run_coroutine
from pgtasks.db.session import get_sqlstate
from pgtasks.db.statement import QueryGenerator, execute_queries
from pgtasks.errors import (
    BadResult,
    ChildFailed,
    InvalidValue,
    NoTransaction,
    OutsideTask,
    OwnershipLost,
    UnsupportedConnection,
    WorkflowError,
)
from pgtasks.model.attempt import ClaimedTask, StoredStep
from pgtasks.model.options import MAX_METADATA_BYTES
from pgtasks.model.signals import Signal, validate_signal
from pgtasks.model.streams import MAX_ITEM_BYTES
from pgtasks.validation import Duration, convert_to_seconds, validate_boolean

_SERIALIZATION_FAILURE = "40001"
# A handler may write its stream from several threads.
_stream_creation_lock = threading.Lock()


class AttemptStore(Protocol):
    """Stores what a context writes. A worker, a subprocess and a test each supply one."""

    stopping: bool

    @property
    def app(self) -> Enqueuer:
        """The app that declares the task."""

    def record_ping(self, task: ClaimedTask) -> None:
        """Renew `stall_timeout`."""

    def load_steps(self, task: ClaimedTask) -> dict[str, StoredStep] | None:
        """Return the task's stored steps, or None if the database is unavailable."""

    def save_step(self, task: ClaimedTask, key: str, step: StoredStep) -> bool:
        """Store a step. Return false if the claim is no longer valid."""

    def schedule_stream_flush(self, writer: StreamWriter) -> None:
        """Store the buffer of `writer` soon, without blocking the caller."""

    def generate_completion_queries(
        self, task: ClaimedTask, result: str | None
    ) -> QueryGenerator[str | None]:
        """Return the queries of `ctx.complete`, which return the transaction's id or None."""


current_attempt: ContextVar[tuple[AttemptStore, TaskDefinition | None, ClaimedTask]] = ContextVar(
    "pgtasks.current_attempt"
)


def current() -> Context:
    """Return the context of the running handler. Raise `OutsideTask` anywhere else."""
    try:
        return get_or_create_context(*current_attempt.get())
    except LookupError:
        raise OutsideTask(
            "current() works inside a handler; in a test, use pgtasks.testing.context()"
        ) from None


def find_joined_transactions(app: Enqueuer) -> JoinedTransactions | None:
    """Return the joined transactions of the running handler, if it is one of `app`."""
    attempt = current_attempt.get(None)
    if attempt is None or attempt[0].app is not app or attempt[2].ended_at:
        return None
    return get_or_create_context(*attempt).transactions


def get_or_create_context(
    store: AttemptStore, definition: TaskDefinition | None, task: ClaimedTask
) -> Context:
    """Return the context of `task`. It is created on first use, which most handlers never make."""
    if task.context is None:
        task.context = Context(store, definition, task)
    context: Context = task.context
    return context


class ItemInfo(msgspec.Struct, frozen=True):
    """The task of one item of a batch. Each attribute is as in `Context`."""

    id: int
    attempt: int
    is_last_attempt: bool
    metadata: dict[str, Any]

    @classmethod
    def from_task(cls, task: ClaimedTask) -> Self:
        """Return the attributes of `task`."""
        is_last_attempt = task.max_attempts is not None and task.attempt >= task.max_attempts
        return cls(task.id, task.attempt, is_last_attempt, decode_json(task.metadata or "{}"))


class Context:
    """What `current()` returns: the running task's attributes, and its durable operations.

    `attempt` counts from 1. `deliveries` also counts the runs that deferred or suspended.
    `schedule` and `scheduled_for` are set if a schedule enqueued the task.
    """

    def __init__(
        self, store: AttemptStore, definition: TaskDefinition | None, task: ClaimedTask
    ) -> None:
        self._store = store
        self._definition = definition
        self._task = task
        self.id = task.id
        self.name = task.name
        self.queue = task.queue
        self.attempt = task.attempt
        self.max_attempts = task.max_attempts
        self.is_last_attempt = self.max_attempts is not None and self.attempt >= self.max_attempts
        self.deliveries = task.deliveries
        self.defers = task.defers or 0
        self.enqueued_at = datetime.fromtimestamp(task.enqueued_at, UTC)
        self.deadline = _to_datetime(task.deadline)
        self.schedule = task.schedule
        self.scheduled_for = _to_datetime(task.scheduled_for)
        self.replay = Replay(partial(store.load_steps, task) if task.may_have_steps else dict)
        self.transactions = JoinedTransactions(store.app, task)
        self.has_transactional_completion = False
        self.stream: StreamWriter | None = None

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """The metadata that the task was enqueued with."""
        metadata: dict[str, Any] = decode_json(self._task.metadata or "{}")
        return metadata

    @cached_property
    def args(self) -> dict[str, Any]:
        """A decoded copy of the arguments by parameter name, with defaults but no injected ones."""
        if self._definition is None:
            return {}
        codec = self._definition.codec
        return codec.get_named_arguments(*codec.decode_args(self._task.args))

    @cached_property
    def items(self) -> list[ItemInfo]:
        """In a batch handler, the task of each item, in order. In any other, this task alone."""
        return [ItemInfo.from_task(self._task)]

    @cached_property
    def state(self) -> dict[str, Any]:
        """Saved with this attempt's outcome, for the next attempt or the schedule's next run."""
        state: dict[str, Any] = decode_json(self._task.saved_state or "{}")
        return state

    @cached_property
    def waits(self) -> Waits:
        """The started children and the waits of this delivery."""
        return Waits(self.replay, self._store.app)

    @property
    def cancelled(self) -> bool:
        """Whether the handler should stop: it was cancelled, timed out, or lost its task."""
        if self._task.stop_reason:
            self._task.stop_observed = True
        return self._task.stop_observed

    @property
    def stopping(self) -> bool:
        """Whether the worker is shutting down."""
        return self._store.stopping

    def ping(self, progress: Any = None) -> None:
        """Renew `stall_timeout` and publish progress. Raises `OwnershipLost` once cancelled."""
        task = self._task
        self._ensure_not_stopped()
        if progress is not None:
            task.progress = encode_json(progress, "progress", MAX_METADATA_BYTES)
            task.has_side_effects = True
        self._store.record_ping(task)

    def write_stream(self, value: Any) -> None:
        """Append the JSON `value` to the task's stream, which `handle.read_stream` reads.

        The value is buffered, so the call never blocks, also in an async handler. It is stored
        within about 10 ms, and before any later step, `complete` or outcome. Writes that precede
        a stored step are not repeated by a replay.

        Raises:
            InvalidValue: `value` is not JSON or exceeds 1 MiB, or the stream would exceed 16 MiB.
                If the handler does not catch it, the task is archived.
            OwnershipLost: The attempt has ended.
        """
        with _convert_to_bad_result("ctx.write_stream"):
            encoded = encode_json(value, "the value", MAX_ITEM_BYTES)
        with _stream_creation_lock:
            if self.stream is None:
                if self._task.ended_at:
                    self._raise_ownership_lost("has ended, so it cannot write to the stream")
                self.stream = StreamWriter(
                    self._task, self.replay, self._store.schedule_stream_flush
                )
                self._task.has_side_effects = True
        self.stream.write(encoded)

    async def flush_stream(self, *, blocking: bool) -> None:
        """Store the buffered stream writes. Call it before storing a step or a completion."""
        if self.stream and not self.stream.is_empty:
            await get_runner(blocking)(partial(self.stream.flush, self._store.app.db))

    def complete(
        self, connection: Any, result: Any = None, *, results: Sequence[Any] | None = None
    ) -> None:
        """Complete the task in `connection`'s transaction, so that its writes happen once.

        In a batch handler this completes every item, each with its entry of `results`.
        Raise `NoTransaction` in autocommit, and `OwnershipLost` if the claim is no longer valid.
        """
        db = self._adapt_connection(connection)
        if isinstance(db, AsyncAdapter):
            raise UnsupportedConnection("this connection is async: use `await ctx.acomplete(...)`")
        run_coroutine(self.flush_stream(blocking=True))
        with self._convert_serialization_failure():
            id_ = execute_queries(self._generate_completion_queries(db, result, results), db)
        run_coroutine(self.transactions.record_completion(connection, id_, blocking=True))

    async def acomplete(
        self, connection: Any, result: Any = None, *, results: Sequence[Any] | None = None
    ) -> None:
        """The async form of `complete`, for a sync or async connection."""
        db = self._adapt_connection(connection)
        await self.flush_stream(blocking=False)
        with self._convert_serialization_failure():
            queries = self._generate_completion_queries(db, result, results)
            if isinstance(db, AsyncAdapter):
                id_ = await db.execute_queries(queries, atomic=False)
            else:
                id_ = await db.run_in_thread(lambda: execute_queries(queries, db))
        await self.transactions.record_completion(connection, id_, blocking=False)

    def step[**P, T](
        self, key: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run `function` and store its result. Later deliveries get the stored result.

        If `function` leaves uncommitted writes on a connection to the app's database, such as one
        in `args`, the result is stored in that transaction, and commits or rolls back with it.
        """
        validate_step_function(function, is_awaited=False)
        key, codec = validate_step_key(key), get_step_codec(function)
        if not (step := run_coroutine(self._use_step_key(key, blocking=True))):
            call = StepCall(key, function, [*args, *kwargs.values()], blocking=True)
            with self.replay.enter_step(key):
                run_coroutine(self._prepare_step(call))
                step = run_coroutine(self._store_step(call, codec, function(*args, **kwargs)))
            self.replay.record_step(key, step)
        result: T = codec.decode_result(step.result)
        return result

    @overload
    async def astep[**P, T](
        self, key: str, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    @overload
    async def astep[**P, T](
        self, key: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    async def astep(self, key: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The async form of `step`, for a sync or async `function`."""
        validate_step_function(function, is_awaited=True)
        key, codec = validate_step_key(key), get_step_codec(function)
        if not (step := await self._use_step_key(key, blocking=False)):
            call = StepCall(key, function, [*args, *kwargs.values()], blocking=False)
            with self.replay.enter_step(key):
                await self._prepare_step(call)
                if inspect.isawaitable(value := function(*args, **kwargs)):
                    value = await value
                step = await self._store_step(call, codec, value)
            self.replay.record_step(key, step)
        return codec.decode_result(step.result)

    def child[T](self, key: str, call: Call[T]) -> T:
        """Run `call` as a child task, and return its result or raise `ChildFailed`.

        The handler is suspended meanwhile, and is replayed from the top when the child has ended.
        """
        result: T = self.replay.children(key, "child", [call], self._store.app, False)[0]
        return result

    @overload
    def gather[T](
        self, key: str, calls: Iterable[Call[T]], return_exceptions: Literal[False] = False
    ) -> list[T]: ...
    @overload
    def gather[T](
        self, key: str, calls: Iterable[Call[T]], return_exceptions: bool
    ) -> list[T | ChildFailed]: ...
    def gather[T](self, key: str, calls: Iterable[Call[T]], return_exceptions: bool = False) -> Any:
        """Run `calls` as children, and return their results in order, after one replay.

        With `return_exceptions`, a failed child's `ChildFailed` is returned instead of raised.
        """
        validate_boolean(return_exceptions, "return_exceptions")
        return self.replay.children(key, "gather", calls, self._store.app, return_exceptions)

    def sleep(self, key: str, duration: Duration) -> None:
        """Suspend the handler, and replay it after `duration`. Meanwhile it holds no slot."""
        self.replay.sleep(key, convert_to_seconds(duration, "a sleep's duration"))

    def start_child[T](self, key: str, call: Call[T], detach: bool = False) -> Handle[T]:
        """Create `call` as a child task, once, and return its handle without suspending.

        If this task is archived or cancelled, the child is cancelled too, unless `detach` is true.
        """
        return run_coroutine(self._start_child(key, call, detach, blocking=True))

    async def astart_child[T](self, key: str, call: Call[T], detach: bool = False) -> Handle[T]:
        """The async form of `start_child`."""
        return await self._start_child(key, call, detach, blocking=False)

    @overload
    def wait_for_all[T](
        self, key: str, handles: Iterable[Handle[T]], return_exceptions: Literal[False] = False
    ) -> list[T]: ...
    @overload
    def wait_for_all[T](
        self, key: str, handles: Iterable[Handle[T]], return_exceptions: bool
    ) -> list[T | ChildFailed]: ...
    def wait_for_all[T](
        self, key: str, handles: Iterable[Handle[T]], return_exceptions: bool = False
    ) -> Any:
        """As `gather`, for the handles that `start_child` has returned."""
        validate_boolean(return_exceptions, "return_exceptions")
        return self.waits.wait_for_all(key, handles, return_exceptions)

    @overload
    def wait_for_any[T](
        self, key: str, sources: Iterable[Handle[T] | Signal[T]], timeout: Timeout = None
    ) -> tuple[int, T]: ...
    @overload
    def wait_for_any(
        self, key: str, sources: Iterable[Any], timeout: Timeout = None
    ) -> tuple[int, Any]: ...
    def wait_for_any(self, key: str, sources: Iterable[Any], timeout: Timeout = None) -> Any:
        """Suspend until a started child ends or a signal arrives. Return its index and value.

        The choice is stored. The other children run on, and the other signals stay unread. Raises
        `ChildFailed` if the first child failed, and `WaitTimeout` as `wait_for_signal` does.
        """
        return self.waits.wait_for_any(key, "wait_for_any", sources, timeout)

    def wait_for_signal[T](self, key: str, signal: Signal[T], timeout: Timeout = None) -> T:
        """Suspend until the task has an unread `signal`, and return the oldest one's value.

        Raises `WaitTimeout` after `timeout`, a duration or an aware datetime. The value or the
        timeout is stored, so every replay agrees.
        """
        sources = [validate_signal(signal)]
        value: T = self.waits.wait_for_any(key, "wait_for_signal", sources, timeout)[1]
        return value

    def add_compensation(self, key: str, call: Call[Any]) -> None:
        """Store `call`, to be enqueued if this task is archived or cancelled.

        Compensations run once each, newest first, one at a time. Add each before the step that it
        reverts. Raises `OwnershipLost` once the task is cancelled or claimed by another worker.
        """
        save_step = partial(self._save_new_step, blocking=True)
        run_coroutine(self.replay.add_compensation(key, call, self._store.app, save_step))

    async def aadd_compensation(self, key: str, call: Call[Any]) -> None:
        """The async form of `add_compensation`."""
        save_step = partial(self._save_new_step, blocking=False)
        await self.replay.add_compensation(key, call, self._store.app, save_step)

    def is_patched(self, key: str) -> bool:
        """Return false if this run passed this point before the call was added, and else true.

        The value is stored under `key`, so every replay and every later call with `key` agrees.
        """
        save_step = partial(self._save_new_step, blocking=True)
        return run_coroutine(self.replay.is_patched(key, save_step))

    async def ais_patched(self, key: str) -> bool:
        """The async form of `is_patched`."""
        return await self.replay.is_patched(key, partial(self._save_new_step, blocking=False))

    def save_state(self) -> None:
        """Serialize `state` for the outcome, if the handler has accessed it."""
        if "state" in self.__dict__:
            self._task.saved_state = encode_json(dict(self.state), "ctx.state")
            self._task.has_side_effects = True

    async def _start_child[T](
        self, key: str, call: Call[T], detach: bool, *, blocking: bool
    ) -> Handle[T]:
        key, detach = validate_step_key(key), validate_boolean(detach, "detach")
        if handle := self.waits.replay_child(key, call):
            return handle
        with self.replay.enter_step(key):
            self._ensure_not_stopped()
            self._task.has_side_effects = True
            spawned = self.waits.build_child(key, call)
            await self.flush_stream(blocking=blocking)
            start = partial(start_child, self._store.app.db, self._task, spawned, detach=detach)
            child = await get_runner(blocking)(start)
        self._ensure_owned(child is not None)
        assert child
        return self.waits.record_child(key, call, *child)

    async def _use_step_key(self, key: str, *, blocking: bool) -> StoredStep | None:
        if await self.transactions.is_step_rolled_back(key, blocking=blocking):
            self.replay.discard_step(key)
        return self.replay.use_key(key, "step")

    async def _prepare_step(self, call: StepCall) -> None:
        self._ensure_not_stopped()
        self._task.has_side_effects = True
        await self.transactions.prepare_step(call)

    async def _store_step(self, call: StepCall, codec: Codec, value: Any) -> StoredStep:
        """Store `value` in the transaction that `call` wrote in, or else through the app's pool."""
        with _convert_to_bad_result(f"step {call.key!r}"):
            step = build_step(call.function, codec, value, self.replay.get_nested_keys(call.key))
        await self.flush_stream(blocking=call.blocking)
        if not await self.transactions.store_step(call, step):
            await self._save_step(call.key, step, blocking=call.blocking)
        return step

    async def _save_new_step(self, key: str, step: StoredStep, *, blocking: bool) -> None:
        self._ensure_not_stopped()
        self._task.has_side_effects = True
        await self.flush_stream(blocking=blocking)
        await self._save_step(key, step, blocking=blocking)

    async def _save_step(self, key: str, step: StoredStep, *, blocking: bool) -> None:
        save = partial(self._store.save_step, self._task, key, step)
        self._ensure_owned(await get_runner(blocking)(save))

    def _adapt_connection(self, connection: Any) -> Adapter:
        return adapt_connection(connection, self._store.app.schema, False)

    def _generate_completion_queries(
        self, db: Adapter, result: Any, results: Any
    ) -> QueryGenerator[str]:
        self._ensure_not_stopped()
        if not db.is_in_transaction():
            raise NoTransaction(
                "ctx.complete needs an open transaction, and this connection is in autocommit"
            )
        transaction_id = yield from self._generate_result_queries(result, results)
        self._ensure_owned(transaction_id is not None)
        return transaction_id or ""

    def _generate_result_queries(self, result: Any, results: Any) -> QueryGenerator[str | None]:
        if results is not None and self._definition:
            raise WorkflowError("ctx.complete takes results= only in a batch handler: pass result=")
        with _convert_to_bad_result("ctx.complete"):
            encoded = self._definition.codec.encode_result(result) if self._definition else None
            self.save_state()
        self.has_transactional_completion = self._task.has_side_effects = True
        return (yield from self._store.generate_completion_queries(self._task, encoded))

    @contextmanager
    def _convert_serialization_failure(self) -> Iterator[None]:
        """Above READ COMMITTED, an invalid claim shows as a serialization failure."""
        try:
            yield
        except Exception as error:
            if get_sqlstate(error) == _SERIALIZATION_FAILURE:
                reason = "changed after this transaction's snapshot (SQLSTATE 40001)"
                self._raise_ownership_lost(reason, error)
            raise

    def _ensure_not_stopped(self) -> None:
        task = self._task
        if stop_reason := task.get_stop_reason(time.monotonic()):
            task.stop_observed = True
            self._raise_ownership_lost(stop_reason.value)

    def _ensure_owned(self, is_owned: bool) -> None:
        if not is_owned:
            self._raise_ownership_lost(
                "was cancelled, is complete already, belongs to another worker, "
                "or is not in this connection's database"
            )

    def _raise_ownership_lost(self, reason: str, cause: Exception | None = None) -> NoReturn:
        raise OwnershipLost(f"{self._describe_task()} {reason}") from cause

    def _describe_task(self) -> str:
        return f"task {self.id}"

    def __repr__(self) -> str:
        return f"<Context of task {self.id}, attempt {self.attempt}>"


@contextmanager
def _convert_to_bad_result(description: str) -> Iterator[None]:
    """Archive the task: a retry would repeat the work, and its result would fail again."""
    try:
        yield
    except InvalidValue as error:
        raise BadResult(f"{description}: {error}") from None


def _to_datetime(unix_time: float | None) -> datetime | None:
    return None if unix_time is None else datetime.fromtimestamp(unix_time, UTC)
