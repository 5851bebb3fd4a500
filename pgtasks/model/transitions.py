"""The task state machine, as pure functions. `dao.tasks.transition` applies their results."""

from typing import Literal

import msgspec
from msgspec.structs import replace

from pgtasks.errors import TaskError
from pgtasks.model.failures import create_task_error
from pgtasks.model.item_batches import find_batch_key, resize_batch_key
from pgtasks.model.keys import KeyKind, get_limit_key
from pgtasks.model.options import load_options
from pgtasks.model.outcomes import (
    Completed,
    Deferred,
    Failed,
    Outcome,
    Released,
    Restarted,
    Slept,
    Spawned,
    Waiting,
)
from pgtasks.model.task import Reason, State

TransitionEventKind = Literal["completed", "retry", "deferred", "rescued", "archived", "cancelled"]


class LockedTaskRow(msgspec.Struct, frozen=True, gc=False):
    """A task row that the current transaction has locked."""

    id: int
    name: str
    queue: str
    state: str
    token: int | None
    attempt: int
    max_attempts: int | None
    defers: int | None
    options: str | None
    cancelling: bool | None
    expired: bool | None
    has_start_expired: bool | None
    unique_key: str | None
    admission_keys: list[str] | None
    waits_for: str | None
    parent_id: int | None
    root_id: int | None
    awaiting: int | None
    schedule: str | None
    has_compensations: bool | None
    fair_key: str | None

    @property
    def may_be_awaited(self) -> bool:
        """Whether a parent may await the task, as its own child or as a deduplicated child."""
        return bool(self.parent_id or self.unique_key or self.root_id)

    @property
    def is_suspended(self) -> bool:
        """Whether the task is blocked on children or a signal, and not on an admission key."""
        return self.awaiting is not None

    @property
    def handler_key(self) -> str | None:
        """`waits_for` if the task is unresolved. Final states retain it for a later revival."""
        return self.waits_for if KeyKind.HANDLER.matches(self.waits_for) else None


class TaskUpdate(msgspec.Struct, omit_defaults=True, gc=False):
    """The values that a transition writes to a task row."""

    id: int
    state: State
    waits_for: str | None = None
    # Seconds from now until the task is due. `None` keeps `run_at`, and so the queue position.
    delay: float | None = None
    decrement_attempt: bool = False
    decrement_deliveries: bool = False
    # Resets `attempt` and `defers`, and clears a deadline that has passed.
    reset: bool = False
    defers: int | None = None
    reason: str | None = None
    error: TaskError | None = None
    result: str | None = None
    saved_state: str | None = None
    progress: str | None = None
    requires_isolation: bool | None = None
    awaiting: int | None = None
    root_id: int | None = None
    retention: float | None = None
    # Replaces the batch key among the task's admission keys.
    batch_key: str | None = None


class Transition(msgspec.Struct, frozen=True, gc=False):
    """A row, the update to apply to it, and the events to emit once the update is committed."""

    row: LockedTaskRow
    update: TaskUpdate
    event_kinds: tuple[TransitionEventKind, ...] = ()


def compute_transition(
    row: LockedTaskRow, outcome: Outcome, unfinished_children: int = 0
) -> Transition:
    """Return the transition of an active task. A requested cancellation overrides `outcome`."""
    if row.cancelling:
        transition = build_cancellation(row, Reason.CANCELLED)
        transition.update.decrement_deliveries = (
            isinstance(outcome, Released) and not outcome.started
        )
        return transition
    match outcome:
        case Completed(result):
            return build_completion(row, result)
        case Failed():
            return _build_failure(row, outcome)
        case Deferred(delay):
            return _build_deferral(row, delay)
        case Slept(_, delay):
            return Transition(row, replace(_build_requeue(row, delay), decrement_attempt=True))
        case Spawned():
            blocked = TaskUpdate(row.id, State.BLOCKED, awaiting=unfinished_children)
            update = blocked if unfinished_children else _build_requeue(row, 0)
            update.root_id, update.decrement_attempt = row.root_id or row.id, True
            return Transition(row, update)
        case Waiting():
            update = TaskUpdate(row.id, State.BLOCKED, awaiting=unfinished_children)
            return Transition(row, replace(update, decrement_attempt=True))
        case Restarted():
            return build_expiration(row) if row.expired else Transition(row, _build_requeue(row, 0))
        case Released(started=True) if row.max_attempts == 1:
            message = "its worker shut down while it ran, and max_attempts=1 allows no second start"
            error = create_task_error(row.attempt, Reason.INTERRUPTED, "Interrupted", message)
            return build_archival(row, Reason.INTERRUPTED, error)
        case Released(started=False) if row.has_start_expired:
            transition = build_expiration(replace(row, attempt=row.attempt - 1))
            transition.update.decrement_attempt = transition.update.decrement_deliveries = True
            return transition
        case Released(started):
            update = _build_requeue(row, delay=None)
            update.decrement_attempt, update.decrement_deliveries = True, not started
            return Transition(row, update)


def choose_waiting_state(
    waits_for: str | None, delay: float | None, delayed_state: State = State.SCHEDULED
) -> State:
    """Return `delayed_state`, blocked or pending. `dao.fragments` has the same rule in SQL."""
    if delay:
        return delayed_state
    return State.BLOCKED if waits_for and not KeyKind.HANDLER.matches(waits_for) else State.PENDING


def build_completion(row: LockedTaskRow, result: str | None) -> Transition:
    """active -> completed."""
    retention = load_options(row.options).retention
    update = TaskUpdate(row.id, State.COMPLETED, result=result, retention=retention)
    return Transition(row, update, ("completed",))


def build_archival(row: LockedTaskRow, reason: str, error: TaskError | None = None) -> Transition:
    """waiting, active -> archived."""
    update = TaskUpdate(row.id, State.ARCHIVED, row.handler_key, reason=reason, error=error)
    return Transition(row, update, ("archived",))


def build_cancellation(row: LockedTaskRow, reason: Reason) -> Transition:
    """waiting, active -> cancelled."""
    update = TaskUpdate(row.id, State.CANCELLED, row.handler_key, reason=reason)
    return Transition(row, update, ("cancelled",))


def build_expiration(row: LockedTaskRow) -> Transition:
    """waiting -> archived, because the deadline or the start timeout has passed."""
    message = "its deadline passed while it was waiting"
    if start_timeout := not row.expired and load_options(row.options).start_timeout:
        message = f"it did not start within start_timeout ({start_timeout:g} s) of its due time"
    error = create_task_error(row.attempt, Reason.EXPIRED, "Expired", message)
    return build_archival(row, Reason.EXPIRED, error)


def make_ready(row: LockedTaskRow, delay: float = 0) -> Transition:
    """Make a waiting task due in `delay` seconds. It keeps its lane or its wait queue position."""
    delayed_state = State.RETRY if row.state == State.RETRY else State.SCHEDULED
    return Transition(row, _build_requeue(row, delay, delayed_state))


def build_revival(row: LockedTaskRow) -> Transition:
    """archived, cancelled -> pending or blocked, at the first admission key and at attempt 0."""
    waits_for = row.handler_key or (row.admission_keys[0] if row.admission_keys else None)
    state = choose_waiting_state(waits_for, 0)
    update = TaskUpdate(row.id, state, waits_for, delay=0, reset=True)
    _set_batch_size(row, update, None)
    return Transition(row, update)


def _build_failure(row: LockedTaskRow, failure: Failed) -> Transition:
    error = failure.error
    is_last_attempt = row.max_attempts is not None and row.attempt >= row.max_attempts
    rescued: tuple[TransitionEventKind, ...] = ("rescued",) if error.reason == Reason.LOST else ()
    is_final = failure.delay is None or is_last_attempt
    if is_final or row.expired:
        update = build_archival(row, error.reason if is_final else Reason.EXPIRED).update
        event_kinds: tuple[TransitionEventKind, ...] = (*rescued, "archived")
    else:
        update, event_kinds = _build_requeue(row, failure.delay, State.RETRY), rescued or ("retry",)
        # An item makes its last attempt alone, so that no other item can get it archived.
        if row.attempt + 1 == row.max_attempts:
            _set_batch_size(row, update, 1)
        elif failure.batch_size:
            _set_batch_size(row, update, max(failure.batch_size // 2, 1))
    update.error, update.result = error, failure.result
    update.requires_isolation = failure.requires_isolation or None
    return Transition(row, update, event_kinds)


def _set_batch_size(row: LockedTaskRow, update: TaskUpdate, size: int | None) -> None:
    """If `row` is an item of a batch handler, move it to the batch key for `size` items."""
    if (key := find_batch_key(row.admission_keys)) and (new := resize_batch_key(key, size)) != key:
        update.batch_key = new
        update.waits_for = new if update.waits_for == key else update.waits_for


def _build_deferral(row: LockedTaskRow, delay: float | None) -> Transition:
    options = load_options(row.options)
    defers = (row.defers or 0) + 1
    if options.max_defers is not None and defers > options.max_defers:
        message = f"deferred more than max_defers={options.max_defers} times"
        error = create_task_error(row.attempt, Reason.MAX_DEFERS, "Defer", message)
        return build_archival(row, Reason.MAX_DEFERS, error)
    update = _build_requeue(row, options.defer_backoff.delay(defers) if delay is None else delay)
    return Transition(row, replace(update, defers=defers, decrement_attempt=True), ("deferred",))


def _build_requeue(
    row: LockedTaskRow, delay: float | None, delayed_state: State = State.SCHEDULED
) -> TaskUpdate:
    """Return the update to a waiting state. An admitted task needs its batch and limits again."""
    waits_for = (
        row.waits_for or find_batch_key(row.admission_keys) or get_limit_key(row.admission_keys)
    )
    state = choose_waiting_state(waits_for, delay, delayed_state)
    return TaskUpdate(row.id, state, waits_for, delay)
