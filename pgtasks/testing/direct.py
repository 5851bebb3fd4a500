"""A context for calling a handler directly, with no database."""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from typing import Any, NoReturn

from msgspec.structs import replace

from pgtasks.app import App
from pgtasks.client.compensations import validate_compensation
from pgtasks.client.context import Context, current_attempt
from pgtasks.client.joined_transactions import JoinedTransactions, StepCall
from pgtasks.client.replay import validate_step_key
from pgtasks.client.stream_writer import StreamWriter
from pgtasks.client.task import Call, Handle
from pgtasks.client.waits import Timeout, Waits, convert_timeout, convert_to_list, validate_sources
from pgtasks.codec import decode_json, encode_json
from pgtasks.dao.workflows.streams import AppendResult
from pgtasks.db.statement import QueryGenerator
from pgtasks.errors import WaitTimeout, WorkflowError
from pgtasks.model.attempt import ClaimedTask, StopReason, StoredStep
from pgtasks.model.options import Options
from pgtasks.model.signals import Signal, validate_signal
from pgtasks.model.streams import get_item_size
from pgtasks.validation import (
    Duration,
    convert_to_seconds,
    validate_aware_datetime,
    validate_boolean,
    validate_integer,
)


class _NullAttemptStore:
    def __init__(self, stopping: bool, stream: list[Any]) -> None:
        self.app = App()
        self.stopping = stopping
        self.stream = stream
        self._stream_size = 0

    def load_steps(self, task: ClaimedTask) -> dict[str, StoredStep]:
        return {}

    def save_step(self, task: ClaimedTask, key: str, step: StoredStep) -> bool:
        return True

    def generate_completion_queries(
        self, task: ClaimedTask, result: str | None
    ) -> QueryGenerator[str | None]:
        yield from ()
        return ""

    def schedule_stream_flush(self, writer: StreamWriter) -> None:
        if batch := writer.get_batch():
            self.stream += map(decode_json, batch.values)
            self._stream_size += sum(map(get_item_size, batch.values))
            writer.acknowledge(batch, AppendResult(True, True, batch.end, self._stream_size))

    def record_ping(self, task: ClaimedTask) -> None:
        """There is no time limit to renew."""


class _NullJoinedTransactions(JoinedTransactions):
    """There is no task row, so a step neither flushes nor queries the handler's connections."""

    async def record_completion(self, connection: Any, id_: str, *, blocking: bool) -> None:
        pass

    async def prepare_step(self, call: StepCall) -> None:
        pass

    async def store_step(self, call: StepCall, step: StoredStep) -> bool:
        return False


class _SuppliedWaits(Waits):
    """Receives the signals that the test has supplied, in the order of its mapping."""

    def __init__(self, signals: Mapping[Signal[Any], Iterable[Any]]) -> None:
        self._children = {}
        self._unread = {
            validate_signal(signal).name: deque(
                map(signal.encode, convert_to_list(values, f"the values of {signal!r}"))
            )
            for signal, values in signals.items()
        }

    def replay_child(self, key: str, *_: Any) -> NoReturn:
        raise _create_children_error(key)

    def wait_for_all(self, key: str, *_: Any) -> NoReturn:
        raise _create_children_error(key)

    def wait_for_any(
        self, key: str, kind: str, sources: Iterable[Handle[Any] | Signal[Any]], timeout: Timeout
    ) -> tuple[int, Any]:
        convert_timeout(timeout)
        signals = [validate_signal(source) for source in validate_sources(sources)]
        for name, values in self._unread.items():
            for index, signal in enumerate(signals):
                if values and signal.name == name:
                    return index, signal.decode(values.popleft())
        if timeout is None:
            raise WorkflowError(
                f"{key!r} has no timeout and no unread signal: pass context(signals=...)"
            )
        raise WaitTimeout(key)


def _create_children_error(key: str) -> WorkflowError:
    return WorkflowError(f"{key!r} needs a database for its children: enqueue the task and drain")


class _DirectContext(Context):
    def sleep(self, key: str, duration: Duration) -> None:
        convert_to_seconds(duration, "a sleep's duration")

    def child(self, key: str, *_: Any, **__: Any) -> NoReturn:
        raise _create_children_error(key)

    gather = child

    def add_compensation(self, key: str, call: Call[Any]) -> None:
        validate_compensation(validate_step_key(key), call)

    async def aadd_compensation(self, key: str, call: Call[Any]) -> None:
        self.add_compensation(key, call)


@contextmanager
def context(
    attempt: int = 1,
    *,
    id: int = 1,
    name: str = "test",
    queue: str = Options().queue,
    max_attempts: int | None = Options().max_attempts,
    deliveries: int | None = None,
    defers: int = 0,
    metadata: Mapping[str, Any] | None = None,
    state: Mapping[str, Any] | None = None,
    deadline: datetime | None = None,
    schedule: str | None = None,
    scheduled_for: datetime | None = None,
    cancelled: bool = False,
    stopping: bool = False,
    stream: list[Any] | None = None,
    signals: Mapping[Signal[Any], Iterable[Any]] | None = None,
    item_count: int = 1,
) -> Iterator[Context]:
    """Make `pgtasks.current()` work inside the block. The arguments set the context's attributes.

    Steps run each time, sleeps return at once, and children raise `WorkflowError`. The values of
    `ctx.write_stream` are appended to the list `stream`. `signals` has the unread values of each
    signal, and a wait that finds none reaches its timeout at once. Compensations never run, and
    `is_patched` is true. `ctx.items` has `item_count` entries.
    """
    task = ClaimedTask(
        id,
        0,
        name,
        queue,
        "{}",
        attempt=validate_integer(attempt, "attempt"),
        deliveries=attempt + defers if deliveries is None else deliveries,
        max_attempts=max_attempts,
        enqueued_at=time.time(),
        metadata=encode_json(dict(metadata or {}), "metadata"),
        saved_state=encode_json(dict(state or {}), "state"),
        defers=defers,
        deadline=validate_aware_datetime(deadline, "deadline").timestamp() if deadline else None,
        schedule=schedule,
        scheduled_for=validate_aware_datetime(scheduled_for, "scheduled_for").timestamp()
        if scheduled_for
        else None,
        stop_reason=StopReason.CANCELLED if validate_boolean(cancelled, "cancelled") else None,
    )
    store = _NullAttemptStore(
        validate_boolean(stopping, "stopping"), [] if stream is None else stream
    )
    task.context = ctx = _DirectContext(store, None, task)
    ctx.transactions = _NullJoinedTransactions(store.app, task)
    ctx.waits = _SuppliedWaits(signals or {})
    [item] = ctx.items
    ids = range(id, id + validate_integer(item_count, "item_count"))
    ctx.items = [replace(item, id=item_id) for item_id in ids]
    token = current_attempt.set((store, None, task))
    try:
        yield ctx
    finally:
        current_attempt.reset(token)
