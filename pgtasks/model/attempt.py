"""A claimed task, from the claim until its outcome is stored."""

from enum import Enum
from typing import Any

import msgspec

from pgtasks.model.keys import KeyKind
from pgtasks.model.options import Options, load_options
from pgtasks.model.outcomes import NOT_STARTED, Outcome
from pgtasks.model.streams import StreamBatch

NEVER = float("inf")

_DEFAULT_TIMEOUT = Options().timeout or NEVER


class StopReason(Enum):
    """Why a handler has to stop. Each value completes the sentence "The task ..."."""

    TIMEOUT = "ran past its timeout"
    STALLED = "went past its stall_timeout without a ping"
    EXPIRED = "reached its deadline"
    CANCELLED = "was cancelled"
    LOST = "now belongs to another worker"
    LEASE = "was stopped because its worker could not renew its lease"
    SHUTDOWN = "was interrupted by its worker's shutdown"


class ChildResult(msgspec.Struct, frozen=True, gc=False):
    """The final state and result of one child. `ending` is `None` while it is unfinished."""

    child_id: int
    name: str
    ending: str | None
    result: str | None
    failure: str | None
    # None for a child that release 0.1.0 created.
    argument_checksums: str | None


class StoredStep(msgspec.Struct, frozen=True):
    """What an earlier delivery stored under one key."""

    kind: str
    name: str
    result: str | None
    children: dict[int, ChildResult] = {}
    # The keys that the step's function used, which a replay of the step does not reach.
    nested_keys: list[str] | None = None

    @property
    def is_pending(self) -> bool:
        """Whether the step still waits, so that a later delivery may load other values for it."""
        finished_count = sum(child.ending is not None for child in self.children.values())
        match self.kind:
            case "child" | "start_child":
                return not finished_count
            case "gather":
                # The name is "N calls". A revival can delete some of the dependencies.
                return finished_count < int(self.name.partition(" ")[0])
            case "wait_for_signal" | "wait_for_any":
                return self.result is None
        return False


class ClaimedTask(msgspec.Struct, eq=False):
    """One delivery of a task. A flat struct, because a worker creates 100,000 a second."""

    # Read from the row. Times are Unix times by the database's clock.
    id: int
    token: int
    name: str
    queue: str
    args: str
    priority: int = 0
    attempt: int = 1
    deliveries: int = 1
    max_attempts: int | None = None
    enqueued_at: float = 0.0
    ready_at: float = 0.0
    claimed_at: float = 0.0
    options: str | None = None
    metadata: str | None = None
    saved_state: str | None = None
    defers: int | None = None
    deadline: float | None = None
    start_deadline: float | None = None
    requires_isolation: bool | None = None
    admission_keys: list[str] | None = None
    # True if the task was admitted while a pause of one of its limits was being stored.
    has_paused_limit: bool | None = None
    schedule: str | None = None
    scheduled_for: float | None = None
    fair_key: str | None = None
    # True if the outcome changes more than this row: a unique key, a parent, a schedule or steps.
    has_side_effects: bool | None = None

    # Written by the process that runs the task. Times are `time.monotonic()`.
    entry_index: int = 0
    # What the shared state records in place of `id`, if it is set.
    entry_id: int = 0
    received_at: float = 0.0
    started_at: float = 0.0
    ended_at: float = 0.0
    # When the handler has to stop, and the reason that applies from then on.
    stop_at: float = NEVER
    stop_at_reason: StopReason = StopReason.TIMEOUT
    # Set once the handler has been asked to stop, and once it has seen that request.
    stop_reason: StopReason | None = None
    stop_observed: bool = False
    progress: str | None = None
    # The stream writes that are stored with the outcome.
    stream_batch: StreamBatch | None = None
    context: Any = None
    outcome: Outcome = NOT_STARTED
    # Set for an item whose batch handler has called `ctx.complete`.
    may_have_completion: bool = False
    # Set once a write of the outcome has failed or found the row locked.
    skip_fast_path: bool = False
    # Set once a write of the outcome has failed, other than for a lock.
    has_failed_write: bool = False
    # Whether a dry run since that write has shown that a failed attempt could be stored instead.
    can_store_failure: bool = False

    @property
    def wait(self) -> float:
        """Seconds from becoming ready to starting."""
        return max(self.claimed_at - self.ready_at, 0) + max(self.started_at - self.received_at, 0)

    @property
    def duration(self) -> float:
        """Seconds that the handler ran."""
        return max(self.ended_at - self.started_at, 0)

    @property
    def may_have_steps(self) -> bool:
        """Whether an earlier delivery may have stored steps."""
        return self.deliveries > 1 and bool(self.has_side_effects)

    @property
    def is_exclusive(self) -> bool:
        """Whether a lane, debounce key or concurrency limit forbids overlap with a retry."""
        return any(limit.concurrency for limit in load_options(self.options).limits) or any(
            key.startswith((KeyKind.LANE, KeyKind.DEBOUNCE)) for key in self.admission_keys or ()
        )

    def get_items(self) -> list[ClaimedTask]:
        """Return the tasks that have rows: this one, or the items of a `ClaimedBatch`."""
        return [self]

    def copy_times_to_items(self) -> None:
        """Give the items of a `ClaimedBatch` its times."""

    def get_stop_reason(self, now: float) -> StopReason | None:
        """Return why the handler must not run at `now`: a stop request or an elapsed limit."""
        return self.stop_reason or (self.stop_at_reason if now > self.stop_at else None)

    def update_stop_time(self, pinged_at: float) -> None:
        """Set `stop_at` to the earliest of `timeout`, `stall_timeout` and `deadline`."""
        if self.options is None and self.deadline is None:
            self.stop_at = self.started_at + _DEFAULT_TIMEOUT
            return
        options = load_options(self.options)
        stop_at, reason = self.started_at + (options.timeout or NEVER), StopReason.TIMEOUT
        if options.stall_timeout and pinged_at + options.stall_timeout < stop_at:
            stop_at, reason = pinged_at + options.stall_timeout, StopReason.STALLED
        if self.deadline and self.received_at + self.deadline - self.claimed_at < stop_at:
            stop_at, reason = self.received_at + self.deadline - self.claimed_at, StopReason.EXPIRED
        self.stop_at, self.stop_at_reason = stop_at, reason
