"""Maintenance jobs. Any number of processes may run them at once: there is no leader."""

import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import Flag, auto

import msgspec

from pgtasks.client.definition import CallTemplate
from pgtasks.codec import decode_json
from pgtasks.dao.batches import ItemFailure, quarantine_item, raise_if_outage
from pgtasks.dao.due_work import DueWork, select_due_work
from pgtasks.dao.flow_control.admission import process_admission_requests
from pgtasks.dao.flow_control.declarations import store_declarations
from pgtasks.dao.quarantine import BatchJob, delete_obsolete_items, release_items
from pgtasks.dao.retention import RetentionDeclaration, record_retention
from pgtasks.dao.schedules.definitions import reconcile_schedules
from pgtasks.dao.schedules.firing import fire_due_schedules
from pgtasks.dao.statistics import aggregate_statistics
from pgtasks.dao.tasks.promote import archive_expired_tasks, promote_due_tasks
from pgtasks.dao.tasks.prune import prune_tasks
from pgtasks.dao.tasks.resolve import resolve_options, resolve_without_handler
from pgtasks.dao.workers import (
    MAX_RESCUE_ROWS,
    delete_dead_workers,
    is_marked_unstarted,
    select_orphaned_tasks,
)
from pgtasks.dao.workflows.deadlocks import resolve_deadlocks
from pgtasks.dao.workflows.request_processing import process_task_requests
from pgtasks.errors import InvalidValue, RowLockedError, SchemaError
from pgtasks.model.events import Event
from pgtasks.model.failures import convert_exception
from pgtasks.model.item_batches import group_claimed_items
from pgtasks.model.limit_costs import LimitRefusedError, remove_cost_template
from pgtasks.model.new_task import NewTask
from pgtasks.model.options import Options, clear_excluded_options, load_explicit_options
from pgtasks.model.task import Reason
from pgtasks.model.transitions import LockedTaskRow
from pgtasks.runtime.service import ScanThrottle, Service
from pgtasks.runtime.session import WorkerSession

_STATISTICS_INTERVAL = 10
_SUBSCRIPTION_INTERVAL = 30
_QUARANTINE_INTERVAL = 30
_MAX_PRUNE_INTERVAL = 10
_MIN_DEADLOCK_INTERVAL = 0.02
_MAX_DEADLOCK_INTERVAL = 5


class Role(Flag):
    """Who runs a job."""

    WORKER = auto()
    CONSUMER = auto()
    INSPECTOR = auto()
    TEST = auto()


class Maintenance:
    """Runs the jobs of one role. Each job does one bounded batch, and says if more may remain."""

    def __init__(
        self,
        session: WorkerSession,
        role: Role,
        get_last_outage: Callable[[], float] = lambda: float("-inf"),
    ) -> None:
        self._session = session
        self._app = session.app
        self._db = session.db
        self._get_last_outage = get_last_outage
        self._triggered_jobs = [job for job in JOBS if role in job.roles and job.is_due]
        self._next_run_times = {job: 0.0 for job in JOBS if role in job.roles and job.get_interval}
        self._raises_errors = role in Role.INSPECTOR | Role.TEST
        # When each job whose last run failed may run again.
        self._retry_times: dict[Job, float] = {}
        self._scan_throttle = ScanThrottle()
        self._deadlock_lock = threading.Lock()
        self._deadlock_interval = 0.5
        self._lease_expired_at = float("-inf")
        self._has_recorded_retention: bool = False
        self._reconciled_digests: list[str] | None = None
        self._has_stored_declarations: bool = False
        # The due time from which a scan of delayed tasks starts.
        self._promoted_until = 0.0
        self.due_work: DueWork
        # The queues in which jobs have made tasks claimable. The caller clears it.
        self.ready_queues: set[str] = set()
        self.has_rescued = False

    def poll_due_work(self, *, may_resume_scan: bool = False) -> DueWork:
        """Read what is due. With `may_resume_scan`, a slow scan resumes from the last promotion."""
        if may_resume_scan and not self._scan_throttle.is_due:
            self.due_work = select_due_work(self._db, self._session.id, self._promoted_until)
            return self.due_work
        with self._scan_throttle.time_scan():
            self.due_work = due_work = select_due_work(self._db, self._session.id)
        # The margin of a second is for transactions that have not committed yet.
        self._promoted_until = min(due_work.delayed or due_work.now, due_work.now - 1)
        return due_work

    def get_due_jobs(self) -> list[Job]:
        """Return the triggered jobs that the last `poll_due_work` calls for."""
        jobs = (job for job in self._triggered_jobs if job.is_due and job.is_due(self))
        return [job for job in jobs if self._retry_times.get(job, 0) <= time.monotonic()]

    def run_jobs(self, jobs: Iterable[Job]) -> bool:
        """Run each job once, and return whether more work may remain.

        A job that fails backs off alone. For the inspector and tests, its error is raised after
        the other jobs have run.
        """
        if not self._session.has_synced_subscriptions:
            self._app.record_subscriptions(self._db, self._session.id)
        has_more, errors = False, list[Exception]()
        for job in jobs:
            started_at, job_has_more = time.monotonic(), False
            try:
                job_has_more = job.run(self) is not False
                if self._retry_times.pop(job, None):
                    release_items(self._db, BatchJob.MAINTENANCE, [job.name])
            except RowLockedError:
                job_has_more = True
            except SchemaError as error:
                errors.append(error)
            except Exception as error:
                failure = ItemFailure(error, time.monotonic() - started_at)
                raise_if_outage(self._db, error)
                if self._raises_errors or not self._try_back_off(job, failure):
                    errors.append(error)
            if job.get_interval:
                interval = job.get_interval(self, job_has_more, time.monotonic() - started_at)
                self._next_run_times[job] = max(
                    started_at + interval, self._retry_times.get(job, 0)
                )
            has_more |= job_has_more
        if errors:
            raise errors[0]
        return has_more

    def _try_back_off(self, job: Job, failure: ItemFailure) -> bool:
        try:
            delay = quarantine_item(self._db, BatchJob.MAINTENANCE, job.name, failure)
        except Exception:
            return False
        self._retry_times[job] = time.monotonic() + delay
        return True

    def run_until_idle(self, max_rounds: int = 1000) -> DueWork:
        """Run triggered jobs until none is due."""
        for _ in range(max_rounds):
            due_work = self.poll_due_work()
            if not self.run_jobs(self.get_due_jobs()):
                break
        return due_work

    def run_periodic_jobs(self, *, force: bool = False) -> bool:
        """Run the periodic jobs whose time has come, or with `force` all of them."""
        now = time.monotonic()
        return self.run_jobs(
            [job for job, at in self._next_run_times.items() if force or at <= now]
        )

    def get_periodic_delay(self) -> float:
        """Return the seconds until a periodic job is due."""
        return min(self._next_run_times.values()) - time.monotonic()

    def request_rescue(self) -> None:
        """Make the rescue job due now."""
        self._next_run_times[_RESCUE] = self._retry_times.get(_RESCUE, 0.0)

    def rescue_orphaned_tasks(self) -> bool:
        """Fail the attempts of dead workers, and release the tasks that they had not started."""
        if self._get_rescue_grace_period():
            return False
        tasks = group_claimed_items(rows := select_orphaned_tasks(self._db))
        for task in tasks:
            if not is_marked_unstarted(task):
                message = "its worker's lease ran out"
                task.outcome = self._session.executor.build_lost_outcome(task, message)
        stored = self._session.store_outcomes(tasks)
        has_progress = len(tasks) > len(stored.retry_tasks) + len(stored.refused)
        self.has_rescued |= not (has_progress and len(rows) == MAX_RESCUE_ROWS)
        delete_dead_workers(self._db)
        return has_progress

    def resolve_deadlocks(self) -> bool:
        """Archive one task of each cycle in the wait-for graph."""
        # With the lock, whatever another thread has archived is committed when this returns.
        with self._deadlock_lock:
            transitions = resolve_deadlocks(self._db)
        self._session.events.dispatch_transitions(transitions)
        return bool(transitions)

    def _reconcile_schedules(self) -> None:
        reconcile_schedules(self._db, self._app.schedules.values())
        self._reconciled_digests = self.due_work.schedule_digests

    def _get_unresolved_names(self, *, declared: bool) -> list[str]:
        handlers = self._app.handlers
        return [name for name in self.due_work.unresolved_names if (name in handlers) == declared]

    def _resolve_options(self) -> None:
        names = self._get_unresolved_names(declared=True)
        options = self._get_declared_options(names)
        queues, archivals = resolve_options(self._db, options, self._apply_declared_options)
        self.ready_queues |= queues
        self._session.events.dispatch_transitions(archivals)

    def _get_declared_options(self, names: Iterable[str]) -> dict[str, Options]:
        return {name: Options(**self._app.handlers[name].declared) for name in names}

    def _store_declarations(self) -> bool:
        store_declarations(self._db, self._get_declared_options(self._app.handlers))
        self._has_stored_declarations = True
        return False

    def _apply_declared_options(
        self, row: LockedTaskRow, args: str, metadata: str | None
    ) -> tuple[NewTask, Exception | None]:
        """Return the row that a typed enqueue of this call would have inserted, and its refusal."""
        definition, options = self._app.handlers[row.name], load_explicit_options(row.options)
        options = clear_excluded_options(options)
        template = CallTemplate(definition.name, definition, options)
        refusal = None
        try:
            task = template.build_row(args)
        except Exception as error:
            refusal = error if isinstance(error, LimitRefusedError) else None
            # Tasks whose arguments do not fit a key template share its text, and stay exclusive.
            options |= {
                "lane": template.options.lane,
                "fair_key": template.options.fair_key,
                "limit": tuple(map(remove_cost_template, template.options.limits)) or None,
                "unique": None,
            }
            task = CallTemplate(definition.name, definition, options).build_row(
                args, is_fallback=True
            )
        if metadata and task.metadata:
            # SQL can store JSON that Python cannot decode, such as 1e999.
            with suppress(InvalidValue):
                merged = decode_json(task.metadata) | decode_json(metadata)
                metadata = msgspec.json.encode(merged).decode()
        return msgspec.structs.replace(task, metadata=metadata or task.metadata), refusal

    def _resolve_without_handler(self) -> bool:
        names = self._get_unresolved_names(declared=False)
        return resolve_without_handler(self._db, names, self._session.registration.queues) > 0

    def _archive_expired_tasks(self) -> None:
        transitions = archive_expired_tasks(self._db, self._app.handlers)
        self._session.events.dispatch_transitions(transitions)

    def _fire_schedules(self) -> None:
        fired = fire_due_schedules(self._db)
        self.ready_queues |= fired.queues
        for name, exception in fired.errors.items():
            error = convert_exception(0, Reason.ERROR, exception)
            self._session.events.dispatch([Event("schedule_error", 0, name, "", 0, error=error)])

    def _promote_due_tasks(self) -> None:
        latest_due_times = promote_due_tasks(self._db, self._promoted_until)
        self._promoted_until = max(latest_due_times.values(), default=self._promoted_until)
        self.ready_queues.update(latest_due_times)

    def _process_task_requests(self) -> None:
        transitions = process_task_requests(self._db)
        self.ready_queues.update(transition.row.queue for transition in transitions)
        self._session.events.dispatch_transitions(transitions)

    def _admit_tasks(self) -> None:
        self.ready_queues |= process_admission_requests(self._db, self._app.handlers)

    def _retry_refused_outcomes(self) -> bool:
        self._session.retry_refused_outcomes()
        return False

    def _sync_subscriptions(self) -> bool:
        self._session.sync_subscriptions()
        return False

    def _clean_quarantine(self) -> bool:
        return delete_obsolete_items(self._db)

    def _get_quarantine_interval(self, has_more: bool, duration: float) -> float:
        return 0 if has_more else max(_QUARANTINE_INTERVAL, 100 * duration)

    def _aggregate_statistics(self) -> bool:
        return aggregate_statistics(self._db)

    def _build_retention_declaration(self) -> RetentionDeclaration:
        app, registration = self._app, self._session.registration
        names = sorted(app.handlers)
        if not names and (app.has_retention_policy or registration.queues):
            # A placeholder identifies an app without tasks. No task name starts with a space.
            names = [" " + ",".join(sorted(registration.queues or ()))]
        consumed_queues = registration.queues if registration.names is None else []
        return RetentionDeclaration(app.retention, names, registration.id, consumed_queues)

    def _record_retention(self) -> bool:
        """Runs once, because a burst worker may exit before it prunes, which renews the record."""
        record_retention(self._db, self._build_retention_declaration())
        self._has_recorded_retention = True
        return False

    def _prune_tasks(self) -> bool:
        # An app that has only a URL has no retention for the names that are not on record.
        queues = None if self._app.has_retention_policy else self._session.registration.queues or []
        return prune_tasks(self._db, self._build_retention_declaration(), queues)

    def _get_rescue_grace_period(self) -> float:
        """What kept this worker from the database may have kept the others from it too."""
        now, lease = time.monotonic(), self._session.lease
        if lease.has_expired(now):
            self._lease_expired_at = now
        return max(max(self._get_last_outage(), self._lease_expired_at) + lease.duration - now, 0)

    def _get_rescue_interval(self, has_more: bool, duration: float) -> float:
        return self._get_rescue_grace_period() or (
            0 if has_more else self._session.lease.duration / 3
        )

    def _get_deadlock_interval(self, has_more: bool, duration: float) -> float:
        """Short after a deadlock, because the next tasks in those lanes may cause another."""
        doubled = min(2 * self._deadlock_interval, _MAX_DEADLOCK_INTERVAL)
        self._deadlock_interval = _MIN_DEADLOCK_INTERVAL if has_more else doubled
        return max(self._deadlock_interval, 0 if has_more else 100 * duration)

    def _get_statistics_interval(self, has_more: bool, duration: float) -> float:
        return 0 if has_more else _STATISTICS_INTERVAL

    def _get_prune_interval(self, has_more: bool, duration: float) -> float:
        """Short enough for the shortest retention, but pruning gets at most a tenth of the time."""
        retention = self._app.retention
        intervals = [
            age / 4 for age in (retention.completed, retention.archived) if age is not None
        ]
        if retention.max_completed is not None or retention.max_archived is not None:
            intervals.append(2)
        return 0 if has_more else max(min([_MAX_PRUNE_INTERVAL, *intervals]), 1, 9 * duration)


class Job(msgspec.Struct, frozen=True):
    """A triggered job has `is_due`, and is latency-sensitive. A periodic job has `get_interval`."""

    # Returns false if nothing remains. A triggered job that returns `None` is checked again.
    run: Callable[[Maintenance], bool | None]
    roles: Role
    is_due: Callable[[Maintenance], bool] | None = None
    # Takes the result and the duration of the last run.
    get_interval: Callable[[Maintenance, bool, float], float] | None = None

    @property
    def name(self) -> str:
        """The job's name in the log and in `pgtasks doctor`."""
        return self.run.__name__.lstrip("_")


_M = Maintenance
_ALL = ~Role(0)
_RESCUE = Job(_M.rescue_orphaned_tasks, ~Role.TEST, get_interval=_M._get_rescue_interval)

JOBS = (
    Job(
        _M._reconcile_schedules,
        Role.WORKER,
        lambda m: m.due_work.schedule_digests != m._reconciled_digests,
    ),
    Job(_M._record_retention, Role.WORKER | Role.CONSUMER, lambda m: not m._has_recorded_retention),
    Job(_M.rescue_orphaned_tasks, Role.CONSUMER, lambda m: m.due_work.has_dead_workers),
    Job(_M._store_declarations, Role.WORKER, lambda m: not m._has_stored_declarations),
    Job(_M._resolve_options, _ALL, lambda m: bool(m._get_unresolved_names(declared=True))),
    Job(
        _M._resolve_without_handler,
        Role.CONSUMER,
        lambda m: bool(m._get_unresolved_names(declared=False)),
    ),
    Job(_M._process_task_requests, _ALL, lambda m: m.due_work.is_due(m.due_work.request)),
    Job(_M._archive_expired_tasks, _ALL, lambda m: m.due_work.is_due(m.due_work.deadline)),
    Job(_M._fire_schedules, Role.WORKER, lambda m: m.due_work.is_due(m.due_work.schedule)),
    Job(_M._promote_due_tasks, _ALL, lambda m: m.due_work.is_due(m.due_work.delayed)),
    Job(_M._admit_tasks, _ALL, lambda m: m.due_work.is_due(m.due_work.admission)),
    _RESCUE,
    Job(_M.resolve_deadlocks, _ALL, get_interval=_M._get_deadlock_interval),
    Job(_M._retry_refused_outcomes, Role.WORKER | Role.CONSUMER, get_interval=lambda *_: 1),
    Job(_M._sync_subscriptions, Role.WORKER, get_interval=lambda *_: _SUBSCRIPTION_INTERVAL),
    Job(_M._clean_quarantine, ~Role.TEST, get_interval=_M._get_quarantine_interval),
    Job(_M._aggregate_statistics, ~Role.TEST, get_interval=_M._get_statistics_interval),
    Job(_M._prune_tasks, ~Role.TEST, get_interval=_M._get_prune_interval),
)


class CleanupService(Service):
    """Runs the periodic jobs, apart from the triggered ones so that it cannot delay them."""

    name = "janitor"

    def __init__(self, maintenance: Maintenance) -> None:
        super().__init__()
        self._maintenance = maintenance

    def request_rescue(self) -> None:
        """Rescue the tasks of dead workers now."""
        self._maintenance.request_rescue()
        self.wake()

    def run_once(self) -> float:
        """Run the periodic jobs that are due."""
        self._maintenance.run_periodic_jobs()
        return self._maintenance.get_periodic_delay()
