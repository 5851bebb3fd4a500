"""The exceptions that pgtasks raises, and the stored record of a failed attempt."""

from collections.abc import Sequence
from datetime import datetime

import msgspec


class PgtasksError(Exception):
    """The base of all pgtasks errors. The message names the cause and the fix."""


class ConfigurationError(PgtasksError, ValueError):
    """A setting of an app, a worker or a command is invalid."""


class InvalidOption(PgtasksError, ValueError):
    """An option, a filter or a schedule has an invalid value."""


class InvalidValue(PgtasksError, ValueError, TypeError):
    """An argument, result or other payload cannot be stored or read back unchanged."""


class BadResult(InvalidValue):
    """A step's or `ctx.complete`'s result cannot be stored. If uncaught, the task is archived."""


class UnsupportedConnection(PgtasksError, TypeError):
    """The connection's driver is unsupported, or a sync method received an async connection."""


class DatabaseUnavailable(PgtasksError, ConnectionError):
    """The database cannot be reached, or does not accept writes."""


class SchemaError(PgtasksError):
    """The pgtasks schema is missing or out of date."""


class TaskNotFound(PgtasksError, LookupError):
    """No such task: it was never committed, or has been pruned or deleted."""


class ScheduleNotFound(PgtasksError, LookupError):
    """No schedule has this name."""


class WorkerNotFound(PgtasksError, LookupError):
    """No worker has this id."""


class QueueNotFound(PgtasksError, LookupError):
    """No queue has this name."""


class QueueNotEmpty(PgtasksError):
    """The queue still has tasks."""


class KeyTaken(PgtasksError):
    """A task cannot be revived while another holds its unique key or runs its schedule."""


class TaskCompensated(PgtasksError):
    """A task cannot be revived: it needs `from_step`, or its compensations are still running."""


class TaskBusy(PgtasksError):
    """The task is running, or another transaction holds its row lock."""


class RowLockedError(TaskBusy):
    """Another transaction holds a required row lock. A retry can succeed."""


class RowSkippedError(PgtasksError):
    """A trigger returned NULL for a locked row, so a statement left the row unchanged."""


class ActionRefused(PgtasksError):
    """The database refused an inspector action for some tasks. It was applied to the others.

    Attributes:
        changed_count: The number of tasks that the action was applied to.
        errors: The cause for each refused task, by id.
    """

    def __init__(self, action: str, changed_count: int, errors: dict[int, str]) -> None:
        super().__init__(action, changed_count, errors)
        self.changed_count = changed_count
        self.errors = errors

    def __str__(self) -> str:
        causes = [f"task {id}: {cause}" for id, cause in list(self.errors.items())[:5]]
        return (
            f"{self.args[0]} was applied to {self.changed_count:,} tasks, and the database refused "
            f"it for {len(self.errors):,}; {'; '.join(causes)}"
        )


class OutsideTask(PgtasksError, RuntimeError):
    """A function that requires a running handler, such as `current()`, was called outside one."""


class NoTransaction(PgtasksError, RuntimeError):
    """`ctx.complete` was called on a connection with no transaction."""


class WorkflowError(PgtasksError):
    """A handler used steps or children in a way that cannot be replayed."""


class ReplayMismatch(WorkflowError):
    """A keyed call differs from the stored one. The attempt fails, and the task is retried."""


class WaitTimeout(PgtasksError, TimeoutError):
    """The `timeout` of the wait `key` has passed. If uncaught, the task is archived."""

    def __init__(self, key: str) -> None:
        super().__init__(key)
        self.key = key

    def __str__(self) -> str:
        return f"the wait {self.key!r} has reached its timeout"


class SignalLimitExceeded(PgtasksError):
    """The task has too many unread signals, in count or in bytes. The signal was not sent."""


class UncommittedTransaction(PgtasksError):
    """The error of an attempt that left a step, enqueue or completion uncommitted."""


class OwnershipLost(PgtasksError):
    """The attempt has ended: the task was cancelled, timed out or claimed by another worker."""


class WorkerLost(PgtasksError):
    """The error of an attempt whose process exited. A backoff function may receive it."""


class TaskFailed(PgtasksError):
    """The awaited task was archived, cancelled or deleted.

    Attributes:
        id: The task's id.
        name: The task's name.
        state: The task's final state.
        reason: Why the task ended, such as "error" or "timeout".
        errors: The task's failed attempts, oldest first.
    """

    def __init__(
        self, id: int, name: str, state: str, reason: str, errors: Sequence[TaskError] = ()
    ) -> None:
        super().__init__(id, name, state, reason, errors)
        self.id = id
        self.name = name
        self.state = state
        self.reason = reason
        self.errors = list(errors)

    def __str__(self) -> str:
        reason = "" if self.reason == self.state else f" ({self.reason})"
        last_error = f": {self.errors[-1].summary}" if self.errors else ""
        return f"task {self.id} ({self.name}) was {self.state}{reason}{last_error}"


class ChildFailed(TaskFailed):
    """A child of the running task finished without a result."""


class TaskError(msgspec.Struct, frozen=True, kw_only=True):
    """One failed attempt, as stored in `tasks.errors`.

    Attributes:
        attempt: The attempt's number, counted from 1.
        time: When the database stored the error; None until then.
        reason: The category of the failure, such as "error" or "timeout".
        class_name: The exception's class name.
        message: The exception's message, truncated to 2,000 characters.
        traceback: The formatted traceback, truncated to 8,000 characters.
    """

    attempt: int
    time: datetime | None = None
    reason: str
    class_name: str = msgspec.field(name="class")
    message: str
    traceback: str = ""

    @property
    def summary(self) -> str:
        """The class name and the message, as in "ValueError: invalid amount"."""
        return f"{self.class_name}: {self.message}" if self.message else self.class_name
