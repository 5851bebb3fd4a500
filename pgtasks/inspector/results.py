"""The inspector's result types. `msgspec.json.encode` accepts them. Durations are in seconds."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any, Literal

import msgspec

from pgtasks.model.task import State, TaskInfo


class ListedTask(TaskInfo, frozen=True, kw_only=True):
    """A task in a `Page`, without its steps. `Inspector.get` returns the whole task.

    Attributes:
        omitted: The fields that were too large to list. An omitted `args` or `result` is None, and
            an omitted `errors` has only the last error.
    """

    omitted: list[str]


class Page(list[ListedTask]):
    """Tasks, newest first. `next_cursor` selects the next page, and is None on the last page."""

    def __init__(self, tasks: Iterable[ListedTask] = (), next_cursor: int | None = None) -> None:
        super().__init__(tasks)
        self.next_cursor = next_cursor


class TreeNode(msgspec.Struct):
    """A task in a workflow tree.

    Attributes:
        key: The key of the parent's step that created the task.
        omitted: The number of children that are not in `children`: pruned, or beyond `limit`.
    """

    id: int
    name: str
    queue: str
    state: State
    attempt: int
    key: str | None
    children: list[TreeNode] = []
    omitted: int = 0


class FailureGroup(msgspec.Struct, frozen=True):
    """The archived and retrying tasks that share a name and the class of their last error.

    Attributes:
        error_class: Empty for tasks that were archived without an error.
        capped: Whether `archived` and `retrying` are lower bounds.
        task_id: The group's newest task. `message` and `failed_at` describe its last error.
    """

    name: str
    error_class: str
    archived: int
    retrying: int
    capped: bool
    task_id: int
    message: str
    failed_at: datetime

    @property
    def filter(self) -> dict[str, Any]:
        """The filter that selects the group, as in `inspector.run(**group.filter)`."""
        return {"name": self.name, "error_class": self.error_class, "state": ["archived", "retry"]}


class ActionPreview(msgspec.Struct, frozen=True):
    """What an action would change. `Inspector.apply_action` takes its `ids`.

    Attributes:
        ids: The tasks that the action applies to, in ascending order.
        descendants: The number of other tasks, by name, that "run" would revive with their parents,
            or that another action would cancel with them.
    """

    ids: Sequence[int]
    descendants: dict[str, int]

    @property
    def descendant_count(self) -> int:
        """The total of `descendants`."""
        return sum(self.descendants.values())


class ActionReport(msgspec.Struct, frozen=True):
    """The result of `Inspector.apply_action`. Each of its `ids` is counted in one attribute.

    Attributes:
        changed_count: The tasks that the action changed.
        key_taken_count: The tasks that were not revived, for a reason that raises `KeyTaken`.
        skipped_count: The tasks that no longer matched the filter or the action's states.
        compensated_count: The tasks that were not revived, because of `TaskCompensated`.
    """

    changed_count: int
    key_taken_count: int
    skipped_count: int
    compensated_count: int = 0


class QueueInfo(msgspec.Struct, frozen=True):
    """The current state of a queue.

    Attributes:
        counts: The number of tasks in each state, including states with none.
        capped: The states whose counts are lower bounds.
        oldest_pending_wait: The seconds that the oldest pending task has waited, if there is one.
        silent_task: The active task that has gone longest without starting or reporting progress.
        silent_for: The seconds since `silent_task` started or last reported progress.
        processed_today: The attempts that ended in this UTC day, including `failed_today`.
    """

    name: str
    paused: bool
    counts: dict[State, int]
    capped: list[State]
    oldest_pending_wait: float | None
    silent_task: int | None
    silent_for: float | None
    processed_today: int
    failed_today: int


class Percentiles(msgspec.Struct, frozen=True):
    """The median, 95th and 99th percentile of a duration, in seconds."""

    p50: float
    p95: float
    p99: float


class HistoryPoint(msgspec.Struct, frozen=True):
    """The attempts that ended in one minute or UTC day.

    Attributes:
        processed: The number of attempts, including the `failed` ones.
        wait: The time that tasks waited before they started, or None without samples.
        run: The time that the attempts ran, or None without samples.
    """

    starts_at: datetime
    processed: int
    failed: int
    wait: Percentiles | None
    run: Percentiles | None


class Finding(msgspec.Struct, frozen=True):
    """A problem that `Inspector.diagnose` found, and how to fix it.

    Attributes:
        check: A stable name for the kind of problem, such as "unserved_queue".
        severity: "error" if tasks are not running, and otherwise "warning".
    """

    check: str
    severity: Literal["error", "warning"]
    problem: str
    fix: str
