"""Task states, failure reasons, and the task records that users read."""

from datetime import datetime
from enum import StrEnum
from typing import Any

import msgspec

from pgtasks.errors import TaskError


class State(StrEnum):
    """A task's state, in the order of the database's enum: waiting, active, then final states."""

    SCHEDULED = "scheduled"
    RETRY = "retry"
    PENDING = "pending"
    BLOCKED = "blocked"
    ACTIVE = "active"
    COMPLETED = "completed"
    ARCHIVED = "archived"
    CANCELLED = "cancelled"


WAITING_STATES = frozenset({State.SCHEDULED, State.RETRY, State.PENDING, State.BLOCKED})
FINISHED_STATES = frozenset({State.COMPLETED, State.ARCHIVED, State.CANCELLED})


class Reason(StrEnum):
    """Why an attempt failed, or why a task finished without completing."""

    ERROR = "error"
    SKIP_RETRY = "skip_retry"
    BAD_ARGUMENTS = "bad_arguments"
    BAD_RESULT = "bad_result"
    ROLLED_BACK = "rolled_back"
    TIMEOUT = "timeout"
    STALLED = "stalled"
    EXPIRED = "expired"
    LOST = "lost"
    INTERRUPTED = "interrupted"
    MAX_DEFERS = "max_defers"
    CHILD_FAILED = "child_failed"
    WORKFLOW = "workflow"
    MANUAL = "manual"
    CANCELLED = "cancelled"
    PARENT_ENDED = "parent_ended"
    DELETED = "deleted"


class DeadLetter(msgspec.Struct, frozen=True):
    """The argument of a `dead_letter` task: the archived task, with its arguments as plain JSON."""

    id: int
    name: str
    queue: str
    args: dict[str, Any]
    reason: str
    errors: list[TaskError]


class StepInfo(msgspec.Struct, frozen=True):
    """A stored workflow step. `kind` is the name of the `Context` method, such as "step"."""

    key: str
    kind: str
    name: str
    result: Any
    created_at: datetime


class TaskInfo(msgspec.Struct, frozen=True, kw_only=True):
    """A snapshot of a task's row. `args`, `result` and `progress` are plain JSON values.

    Attributes:
        attempt: The number of attempts that count toward `max_attempts`.
        deliveries: How often the task has been claimed, including resumptions and deferrals.
        defers: How often the handler has raised `Defer`.
        errors: The first and the latest failed attempts, oldest first.
        reason: Why the task was archived or cancelled.
        progress: The last value passed to `ctx.ping`.
        schedule: The name of the schedule that enqueued the task.
        scheduled_for: The schedule's tick.
        run_at: The earliest time of the next start.
        worker: The id of the worker that claimed the task.
        cancelling: Whether cancellation was requested, and has not yet ended the task.
        fair_key: The key that the task shares starts by, its own or its parent's.
        gates: The task's admission keys: its debounce, lane, batch and limits.
        blocked_on: "children", or a key that starts with "lane:", "limit:", "debounce:",
            "batch:", "handler:" or "signal:".
        awaiting: The number of unfinished children that the task waits for.
    """

    id: int
    name: str
    queue: str
    state: State
    priority: int
    attempt: int
    max_attempts: int | None
    deliveries: int
    defers: int
    args: Any
    result: Any
    errors: list[TaskError]
    reason: str | None
    metadata: dict[str, Any]
    progress: Any
    parent_id: int | None
    schedule: str | None
    scheduled_for: datetime | None
    run_at: datetime
    created_at: datetime
    updated_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    deadline: datetime | None
    worker: int | None
    cancelling: bool
    unique_key: str | None
    fair_key: str | None
    gates: list[str]
    blocked_on: str | None
    awaiting: int
    steps: list[StepInfo] = []

    @property
    def finished(self) -> bool:
        """Whether the task is completed, archived or cancelled."""
        return self.state in FINISHED_STATES
