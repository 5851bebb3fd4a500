"""The administration API."""

import asyncio
from array import array
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from functools import partial
from itertools import batched
from typing import Any, Literal, Unpack

from msgspec.structs import asdict, replace

from pgtasks import errors
from pgtasks.client.client import Client
from pgtasks.client.replay import validate_step_key
from pgtasks.client.task import Call
from pgtasks.dao import queues as queue_dao
from pgtasks.dao import subscriptions
from pgtasks.dao.batches import describe_error, run_with_bisection
from pgtasks.dao.fair_keys import select_fair_weights, store_fair_weight
from pgtasks.dao.inspection import search
from pgtasks.dao.inspection.filters import TaskFilter
from pgtasks.dao.inspection.workers import WorkerInfo, list_workers
from pgtasks.dao.quarantine import expire_retry_delays
from pgtasks.dao.schedules import definitions, firing, runs
from pgtasks.dao.statistics import ALL_QUEUES, RETAINED_PERIODS
from pgtasks.dao.tasks import actions
from pgtasks.dao.tasks.read import resolve_task_id, select_task_info
from pgtasks.dao.tasks.update import update_task
from pgtasks.dao.workers import update_worker
from pgtasks.db.pool import Database
from pgtasks.db.statement import QueryExecutor
from pgtasks.errors import InvalidOption
from pgtasks.inspector import reports
from pgtasks.inspector.diagnostics import Diagnostics, Thresholds
from pgtasks.inspector.filters import Filter, normalize_name, parse_filter
from pgtasks.inspector.limits import LimitMethods
from pgtasks.inspector.results import (
    ActionPreview,
    ActionReport,
    FailureGroup,
    Finding,
    HistoryPoint,
    ListedTask,
    Page,
    QueueInfo,
    TreeNode,
)
from pgtasks.model.fairness import encode_fair_key, validate_weight
from pgtasks.model.options import UPDATABLE_OPTIONS, CallOptions, validate_options
from pgtasks.model.schedule import ScheduleInfo, ScheduleRun
from pgtasks.model.task import FINISHED_STATES, State, TaskInfo
from pgtasks.model.timing import TimingOptions
from pgtasks.runtime.maintenance import Maintenance, Role
from pgtasks.runtime.session import WorkerSession
from pgtasks.runtime.settings import MAX_CONCURRENCY, WorkerSettings
from pgtasks.validation import (
    validate_boolean,
    validate_callback,
    validate_integer,
    validate_queue_name,
    validate_task_id,
)

_MAX_PAGE_SIZE = 1000
_ACTION_BATCH_SIZE = 1000

type Action = Literal["run", "archive", "cancel", "delete"]
# Called after each batch with the number of tasks examined so far, and the total.
type Progress = Callable[[int, int], object]

# A bulk `run` skips the tasks that raise these.
_SKIP_ERRORS = (errors.KeyTaken, errors.TaskCompensated)

_ACTIONS: dict[str, Callable[..., actions.ActionResult]] = {
    "run": actions.run_tasks,
    "archive": actions.archive_tasks,
    "cancel": actions.cancel_tasks,
    "delete": actions.delete_tasks,
}


class Inspector(LimitMethods):
    """`app.inspector`: the administration API. It needs the app's URL, but none of its tasks.

    Any method raises `InvalidOption` for an invalid argument or filter, `DatabaseUnavailable` if
    the database cannot be reached, and `SchemaError` if the schema is missing or out of date.

    The actions `run`, `archive`, `cancel` and `delete` take a `Filter` and apply to the tasks that
    match when the call begins. They commit in batches of 1,000, and call `on_progress(examined,
    total)` after each. They raise `InvalidOption` if the filter is empty or has a None value, and
    `TaskBusy` if another transaction keeps a task locked. If a constraint or trigger refuses some
    tasks, they apply to all others and then raise `ActionRefused`.
    """

    def __init__(self, app: Client) -> None:
        self._app = app
        self._diagnostics = Diagnostics(app)

    @property
    def _db(self) -> Database:
        # Not cached, because `app.configure` replaces the pool.
        return self._app.db

    # Tasks

    def get(self, id: int) -> TaskInfo | None:
        """Return the task `id` with its steps, the task that replaced it, or None."""
        return select_task_info(self._db, validate_task_id(id))

    def tasks(
        self, *, limit: int = 50, cursor: int | None = None, **filter: Unpack[Filter]
    ) -> Page:
        """Return up to `limit` (at most 1,000) matching tasks, newest first.

        Pass the page's `next_cursor` as `cursor` to get the next page.
        """
        validate_integer(limit, "limit", maximum=_MAX_PAGE_SIZE)
        before = search.MAX_ID if cursor is None else cursor
        validate_integer(before, "cursor", maximum=search.MAX_ID)
        task_filter = parse_filter(filter)
        ids = search.select_newest_ids(self._db, task_filter, before, limit + 1)
        rows = search.select_listed_tasks(self._db, task_filter, ids[:limit])
        tasks = (ListedTask(**asdict(info), omitted=omitted) for info, omitted in rows)
        return Page(tasks, ids[limit - 1] if len(ids) > limit else None)

    def count(self, **filter: Unpack[Filter]) -> int:
        """Return the exact number of matching tasks, in time proportional to that number."""
        return search.count_tasks(self._db, parse_filter(filter))

    def tree(self, id: int, *, limit: int = 200) -> TreeNode:
        """Return the root of the task's workflow, with the path to the task and `limit` others.

        Raises `TaskNotFound` if there is no such task.
        """
        validate_integer(limit, "limit", maximum=10 * _MAX_PAGE_SIZE)
        resolved_id = resolve_task_id(self._db, validate_task_id(id))
        if not (root := resolved_id and reports.load_tree(self._db, resolved_id, limit)):
            raise create_not_found_error(id)
        return root

    def failures(self, *, limit: int = 100) -> list[FailureGroup]:
        """Group archived and retrying tasks by name and class of last error, largest first."""
        validate_integer(limit, "limit", maximum=_MAX_PAGE_SIZE)
        return reports.load_failure_groups(self._db, limit)

    def update(self, id: int, **options: Unpack[CallOptions]) -> TaskInfo:
        """Change the options of a waiting task, and return the task.

        Raises `TaskNotFound` if there is no such task, `TaskBusy` if it is running, and
        `InvalidOption` if it has finished or an option cannot change after enqueueing.
        """
        if not (changes := validate_options(options)):
            raise InvalidOption("update needs an option to change, such as priority=5")
        for name in sorted(changes.keys() - UPDATABLE_OPTIONS):
            raise InvalidOption(
                f"{name} cannot change once a task is enqueued: cancel it and enqueue another"
            )
        resolved_id = resolve_task_id(self._db, validate_task_id(id))
        if not (info := resolved_id and update_task(self._db, resolved_id, changes)):
            raise create_not_found_error(id)
        return info

    # Actions on tasks

    def run(
        self,
        *,
        from_step: str | None = None,
        on_progress: Progress | None = None,
        **filter: Unpack[Filter],
    ) -> int:
        """Make delayed tasks due, and revive archived and cancelled tasks. Return how many.

        A task is skipped if another task holds its unique key, or if its schedule has
        `overlap=False` and an unfinished run. If the filter is a single `id`, that raises
        `KeyTaken` instead. A compensated task is skipped likewise, or raises `TaskCompensated`,
        unless `from_step` is given. `Inspector` lists what all actions raise.

        `from_step` needs a single `id`. That step and all later ones are deleted, and so run again.
        It raises `InvalidOption` if the task has no such step, and `TaskCompensated` while one of
        the task's compensations is unfinished.
        """
        if from_step is None:
            return self._apply_action("run", filter, on_progress)
        key, task_filter = validate_step_key(from_step), _parse_action_filter("run", filter)
        if task_filter.id is None or len(task_filter.id) != 1:
            raise InvalidOption(f"from_step={from_step!r:.80} applies to one task: give one id")
        select_matching = partial(_select_matching_ids, task_filter)
        acted = actions.run_tasks(self._db, task_filter.id, select_matching, key)
        self._app.events.dispatch_transitions(acted.transitions)
        return acted.count

    async def arun(
        self,
        *,
        from_step: str | None = None,
        on_progress: Progress | None = None,
        **filter: Unpack[Filter],
    ) -> int:
        """The async form of `run`. `on_progress` is called in another thread."""
        run = partial(self.run, from_step=from_step, on_progress=on_progress, **filter)
        return await asyncio.to_thread(run)

    def archive(self, *, on_progress: Progress | None = None, **filter: Unpack[Filter]) -> int:
        """Archive waiting tasks, and return how many. `Inspector` lists what actions raise."""
        return self._apply_action("archive", filter, on_progress)

    def cancel(self, *, on_progress: Progress | None = None, **filter: Unpack[Filter]) -> int:
        """Cancel unfinished tasks and their descendants, and return how many matched.

        A running task stays active until its worker stops it. `Inspector` lists what actions raise.
        """
        return self._apply_action("cancel", filter, on_progress)

    def delete(self, *, on_progress: Progress | None = None, **filter: Unpack[Filter]) -> int:
        """Delete tasks that are not running; return how many. See `Inspector` for the errors."""
        return self._apply_action("delete", filter, on_progress)

    def affected(self, action: Action, **filter: Unpack[Filter]) -> int:
        """Return how many tasks `action` would apply to now, without changing any."""
        return search.count_tasks(self._db, _parse_action_filter(action, filter))

    def preview_action(
        self, action: Action, ids: Iterable[int] | None = None, **filter: Unpack[Filter]
    ) -> ActionPreview:
        """Return the tasks and descendants that `action` would change now, without changing any.

        With `ids`, such as those of an earlier preview, only those tasks are considered.
        """
        task_filter = _parse_action_filter(action, filter)
        matching_ids = search.select_all_matching_ids(self._db, task_filter)
        if ids is not None:
            matching_ids = array("q", sorted(set(map(validate_task_id, ids)) & set(matching_ids)))
        descendants = reports.count_descendants(self._db, matching_ids, failed=action == "run")
        return ActionPreview(matching_ids, descendants)

    def apply_action(
        self,
        action: Action,
        ids: Iterable[int],
        *,
        on_progress: Progress | None = None,
        **filter: Unpack[Filter],
    ) -> ActionReport:
        """Apply `action` to those of `ids` that match `filter`, and report what became of each.

        Pass the ids of `preview_action`, so that tasks that matched only later are left alone.
        """
        filter_ids = _parse_action_filter(action, filter).id
        unique_ids = sorted(set(map(validate_task_id, ids)))
        changed_count = examined_count = 0
        refusals: dict[int, str] = {}
        skips: dict[int, Exception] = {}
        for batch in batched(unique_ids, _ACTION_BATCH_SIZE, strict=False):
            batch_ids = set(batch) if filter_ids is None else set(batch).intersection(filter_ids)
            batch_filter: dict[str, Any] = {**filter, "id": batch_ids}
            try:
                count = self._apply_action(action, batch_filter, None, skips)
            except _SKIP_ERRORS:
                if filter_ids is not None and len(filter_ids) == 1:
                    raise
                count = 0
            except errors.ActionRefused as error:
                count = error.changed_count
                refusals |= error.errors
            changed_count += count
            examined_count += len(batch)
            if on_progress:
                on_progress(examined_count, len(unique_ids))
        if refusals:
            raise errors.ActionRefused(action, changed_count, refusals)
        key_taken_count = sum(isinstance(error, errors.KeyTaken) for error in skips.values())
        skipped_count = len(unique_ids) - changed_count - len(skips)
        compensated_count = len(skips) - key_taken_count
        return ActionReport(changed_count, key_taken_count, skipped_count, compensated_count)

    def _apply_action(
        self,
        action: Action,
        filter: Mapping[str, Any],
        on_progress: Progress | None,
        skips: dict[int, Exception] | None = None,
    ) -> int:
        """Add to `skips` the error of each task that raises one of `_SKIP_ERRORS`."""
        task_filter = _parse_action_filter(action, filter)
        if on_progress is not None:
            validate_callback(on_progress, "on_progress")
        ids = search.select_all_matching_ids(self._db, task_filter)
        self._app.record_subscriptions(self._db)
        changed_count = examined_count = 0
        refusals: dict[int, str] = {}

        def apply_to_batch(db: QueryExecutor, batch: list[int]) -> list[int]:
            # A task may have changed since the search, so the filter is tested again under lock.
            acted = _ACTIONS[action](db, batch, partial(_select_matching_ids, task_filter))
            self._app.events.dispatch_transitions(acted.transitions)
            return [acted.count]

        for batch in batched(ids, _ACTION_BATCH_SIZE, strict=False):
            report = run_with_bisection(self._db, batch, apply_to_batch)
            changed_count += sum(report.results)
            for id, failure in report.failures.items():
                if not isinstance(failure.error, _SKIP_ERRORS):
                    refusals[id] = describe_error(failure.error)
                    continue
                if skips is not None:
                    skips[id] = failure.error
                if task_filter.id is not None and len(task_filter.id) == 1:
                    raise failure.error
            examined_count += len(batch)
            if on_progress:
                on_progress(examined_count, len(ids))
        if refusals:
            raise errors.ActionRefused(action, changed_count, refusals)
        return changed_count

    # Subscribers

    def list_subscribers(self) -> list[str]:
        """Return the task names of the subscribers on record, of all apps in the schema."""
        return subscriptions.select_subscriber_names(self._db)

    def delete_subscriber(self, name: str) -> bool:
        """Stop enqueueing the subscriber `name`, until an app declares it again.

        Return whether it was on record. Its tasks that exist already are kept.
        """
        return subscriptions.delete_subscription(self._db, normalize_name(name, "subscriber name"))

    # Queues

    def queues(self) -> list[QueueInfo]:
        """Return each queue that has tasks, is paused or processed a task today, by name."""
        return reports.load_queues(self._db, queue_dao.select_queue_names(self._db))

    def queue(self, name: str) -> QueueInfo:
        """Return one queue, with higher count caps than `queues`. Raises `QueueNotFound`."""
        return reports.load_queues(self._db, [self._require_queue(name)])[0]

    def history(self, queue: str | None = None, days: int = 7) -> list[HistoryPoint]:
        """Return a point for each UTC day up to today, for `queue` or for all queues."""
        return self._load_history("day", queue, days)

    def history_by_minute(self, queue: str | None = None, minutes: int = 60) -> list[HistoryPoint]:
        """Return a point for each minute up to the current one, for `queue` or for all queues."""
        return self._load_history("minute", queue, minutes)

    def pause(self, queue: str) -> None:
        """Stop claims from `queue`, which still accepts tasks. The queue need not exist yet."""
        queue_dao.pause_queue(self._db, _normalize_queue_name(queue))

    def resume(self, queue: str) -> None:
        """Let workers claim from `queue` again. Raises `QueueNotFound` for an unknown queue."""
        if not queue_dao.resume_queue(self._db, _normalize_queue_name(queue)):
            self._require_queue(queue)

    def set_fair_weight(self, key: str, weight: float) -> None:
        """Give the fair key `key` a share of the starts in proportion to `weight`, in all queues.

        `weight` is from 0.001 to 1,000, and 1 restores the default. It applies to the backlog too.
        """
        store_fair_weight(self._db, encode_fair_key(key, "key"), validate_weight(weight))

    def list_fair_weights(self) -> dict[str, float]:
        """Return the weight of each fair key whose weight is not 1, sorted by key."""
        return select_fair_weights(self._db)

    def delete_queue(
        self,
        name: str,
        force: bool = False,
        *,
        ids: Iterable[int] | None = None,
        on_progress: Progress | None = None,
    ) -> int:
        """Delete a queue with its tasks and history, and return the number of tasks deleted.

        Raises `QueueNotFound` for an unknown queue. Raises `QueueNotEmpty` if a task is running
        or, without `force`, if the queue has tasks other than completed and cancelled ones.
        With `ids`, it also raises that, and deletes nothing, if the queue has any other task.
        """
        validate_boolean(force, "force")
        name = self._require_queue(name)
        if running := self.tasks(queue=name, state=State.ACTIVE, limit=1):
            raise errors.QueueNotEmpty(
                f"task {running[0].id} is running in queue {name!r}: "
                "pause the queue, then wait for the task or cancel it"
            )
        states = set(State) if force else FINISHED_STATES - {State.ARCHIVED}
        self._require_no_tasks(name, set(State) - states, "run or delete them, or use force")
        current_ids = search.select_all_matching_ids(self._db, parse_filter({"queue": name}))
        if ids is not None and (new_ids := set(current_ids).difference(ids)):
            raise errors.QueueNotEmpty(
                f"queue {name!r} has new tasks, such as {min(new_ids)}, "
                "so nothing was deleted: retry"
            )
        deleted_count = self.apply_action(
            "delete", current_ids, on_progress=on_progress, queue=name, state=states
        ).changed_count
        self._require_no_tasks(name, set(State), "they were enqueued or started meanwhile: retry")
        queue_dao.delete_queue_records(self._db, name)
        return deleted_count

    def _require_no_tasks(self, queue: str, states: set[State], advice: str) -> None:
        if tasks := self.tasks(queue=queue, state=states, limit=1):
            raise errors.QueueNotEmpty(f"queue {queue!r} has {tasks[0].state} tasks: {advice}")

    def _require_queue(self, name: str) -> str:
        if (name := _normalize_queue_name(name)) in queue_dao.select_queue_names(self._db):
            return name
        raise errors.QueueNotFound(f"no queue is named {name!r}: `pgtasks queue ls` lists them")

    def _load_history(self, period: str, queue: str | None, count: int) -> list[HistoryPoint]:
        validate_integer(count, f"{period}s", maximum=RETAINED_PERIODS[period])
        name = ALL_QUEUES if queue is None else _normalize_queue_name(queue)
        return reports.load_history(self._db, period, name, count)

    # Schedules

    def schedules(self) -> list[ScheduleInfo]:
        """Return all stored schedules, by name."""
        return definitions.select_schedules(self._db)

    def schedule(self, name: str) -> ScheduleInfo:
        """Return one schedule. Raises `ScheduleNotFound`."""
        return definitions.select_schedule(self._db, _normalize_schedule_name(name))

    def next_runs(self, name: str, count: int = 5) -> list[datetime]:
        """Return the next `count` ticks: one at most for a fixed delay, and none while paused.

        Raises `ScheduleNotFound`.
        """
        validate_integer(count, "count", maximum=_MAX_PAGE_SIZE)
        info = self.schedule(name)
        timing = definitions.select_schedule_timing(self._db, info.name)
        return timing.list_upcoming_runs(info.next_run_at, count)

    def schedule_history(self, name: str) -> list[ScheduleRun]:
        """Return the last 100 runs, newest first, even if pruned. Raises `ScheduleNotFound`."""
        return runs.select_schedule_runs(self._db, self.schedule(name).name)

    def put_schedule(self, name: str, call: Call[Any], **timing: Unpack[TimingOptions]) -> None:
        """Create or replace a schedule at run time. It exists until `delete_schedule`.

        Raises `InvalidOption` if `timing` is invalid, `call` carries a connection, or a live
        worker's code declares `name`.
        """
        definitions.put_schedule(self._db, self._app.build_schedule(name, call, timing))

    def pause_schedule(self, name: str) -> None:
        """Stop a schedule from firing until `resume_schedule`. Raises `ScheduleNotFound`."""
        definitions.pause_schedule(self._db, _normalize_schedule_name(name))

    def resume_schedule(self, name: str) -> None:
        """Resume at the next tick, skipping those during the pause. Raises `ScheduleNotFound`."""
        definitions.resume_schedule(self._db, _normalize_schedule_name(name))

    def trigger_schedule(self, name: str) -> int:
        """Enqueue an extra run now, and return its task id. The next tick is unchanged.

        Raises `ScheduleNotFound`, `InvalidOption` if the stored schedule is corrupt, and `TaskBusy`
        if the schedule does not allow overlap and its previous run is unfinished.
        """
        info = self.schedule(name)
        if info.task is None:
            raise InvalidOption(f"schedule {name!r} is corrupt, so define it again: {info.error}")
        return firing.trigger_schedule(self._db, info.name)

    def delete_schedule(self, name: str) -> None:
        """Delete a schedule and its history, but not its tasks.

        Raises `ScheduleNotFound`, and `InvalidOption` if a live worker's code declares `name`.
        """
        definitions.delete_schedule(self._db, _normalize_schedule_name(name))

    # Workers and maintenance

    def workers(self) -> list[WorkerInfo]:
        """Return the registered workers and consumers, each with its active tasks."""
        return list_workers(self._db)

    def quiet(self, worker: int | WorkerInfo) -> None:
        """Make a worker finish its tasks and claim no more. Raises `WorkerNotFound`."""
        self._update_worker(worker, status="quiet")

    def scale(self, worker: int | WorkerInfo, concurrency: int) -> None:
        """Change how many tasks a worker runs at once. Raises `WorkerNotFound`."""
        validate_integer(concurrency, "concurrency", maximum=MAX_CONCURRENCY)
        self._update_worker(worker, concurrency=concurrency)

    def _update_worker(self, worker: int | WorkerInfo, **changes: Any) -> None:
        id = worker.id if isinstance(worker, WorkerInfo) else worker
        validate_integer(id, "a worker's id", maximum=search.MAX_ID)
        if not update_worker(self._db, id, **changes):
            raise errors.WorkerNotFound(f"no worker has the id {id}: `pgtasks workers` lists them")

    def maintain(self) -> None:
        """Rescue, promote and prune tasks and aggregate statistics, once. No schedule fires."""
        expire_retry_delays(self._db)
        maintenance = Maintenance(
            WorkerSession(self._app, self._db, WorkerSettings()), Role.INSPECTOR
        )
        maintenance.run_until_idle()
        while maintenance.run_periodic_jobs(force=True):
            maintenance.run_until_idle()

    def diagnose(self, thresholds: Thresholds | None = None) -> list[Finding]:
        """Run the checks of `pgtasks doctor`, and return the problems found, errors first.

        A missing or outdated schema is returned as a finding, and does not raise `SchemaError`.
        """
        if not isinstance(thresholds, Thresholds | None):
            raise InvalidOption(f"thresholds must be a Thresholds(...), not {thresholds!r:.80}")
        return self._diagnostics.run_checks(thresholds or Thresholds())


def create_not_found_error(id: int) -> errors.TaskNotFound:
    """Return the error for a task `id` that does not exist."""
    return errors.TaskNotFound(
        f"no task {id}: it was never committed, or has been pruned or deleted"
    )


def _select_matching_ids(task_filter: TaskFilter, db: QueryExecutor, ids: list[int]) -> list[int]:
    return search.select_matching_ids(db, task_filter, ids)


def _parse_action_filter(action: str, filter: Mapping[str, Any]) -> TaskFilter:
    """Validate `filter`, and restrict it to the states that `action` accepts."""
    if action not in _ACTIONS:
        raise InvalidOption(f"no action {action!r:.80}; there are: {', '.join(_ACTIONS)}")
    task_filter = parse_filter(filter)
    if not task_filter.active_fields:
        raise InvalidOption(f"{action} needs a filter, such as id=7 or state='archived'")
    for name in (name for name, value in filter.items() if value is None):
        raise InvalidOption(f"{name}=None would {action} tasks with any {name}: omit it")
    accepted_states = actions.ACCEPTED_STATES[action]
    return replace(task_filter, state=[s for s in task_filter.states if s in accepted_states])


def _normalize_queue_name(name: object) -> str:
    return validate_queue_name(normalize_name(name, "queue"))


def _normalize_schedule_name(name: object) -> str:
    return normalize_name(name, "a schedule's name")
