"""The life cycle of a delivery, for the worker, the consumer and `drain` alike."""

import time
from collections.abc import Callable, Container, Sequence

from msgspec.structs import replace

from pgtasks.client.client import Client
from pgtasks.client.event_dispatcher import EventDispatcher
from pgtasks.dao.batches import run_batch
from pgtasks.dao.quarantine import BatchJob
from pgtasks.dao.subscriptions import delete_superseded_subscriptions
from pgtasks.dao.tasks.finalize import (
    StoredOutcomes,
    get_outcome_size,
    store_outcomes,
    store_outcomes_atomically,
)
from pgtasks.dao.tasks.lock import generate_lock_attempts
from pgtasks.dao.workers import WorkerRegistration, select_untracked_claims
from pgtasks.dao.workflows.steps import update_progress
from pgtasks.db.statement import QueryExecutor
from pgtasks.errors import RowLockedError
from pgtasks.model.attempt import ClaimedTask, StopReason
from pgtasks.model.item_batches import ClaimedBatch
from pgtasks.model.outcomes import NOT_STARTED
from pgtasks.runtime.claim_policy import ClaimPolicy
from pgtasks.runtime.executor import Executor
from pgtasks.runtime.heartbeat import Lease
from pgtasks.runtime.item_claims import claim_batches
from pgtasks.runtime.settings import WorkerSettings

_LOCK_TIMEOUT = 15
_MIN_AUDIT_INTERVAL = 0.25
_MAX_AUDIT_INTERVAL = 10
_MAX_REFUSED_ROWS = 1000
_MAX_REFUSED_BYTES = 32 * 2**20


class WorkerSession:
    """Claims tasks under one lease, starts their attempts, and stores and reports their outcomes.

    Crash recovery and the inspector use a session that never registers or claims.
    """

    def __init__(
        self,
        app: Client,
        db: QueryExecutor,
        settings: WorkerSettings,
        registration: WorkerRegistration | None = None,
        lease: Lease | None = None,
    ) -> None:
        self.app = app
        self.db = db
        self.settings = settings
        self.registration = registration or settings.build_registration(app.handlers)
        self.id = self.registration.id
        self.lease = lease or Lease(settings.lease)
        self.executor = Executor(app)
        self.events = EventDispatcher(app.observers)
        self.claim_policy = ClaimPolicy(db, self.id, settings, self.registration.names)
        self.claim_policy.on_error = self.request_audit
        # A consumer delivers the items of a batch handler as single tasks.
        self._batch_settings = app.handlers.get_batch_settings() if self.registration.names else {}
        # The retry time and the size of each outcome that `hold_refused_outcome` has accepted.
        self._refused_tasks: dict[ClaimedTask, tuple[float, int]] = {}
        self._audit_interval = min(settings.lease / 3, _MAX_AUDIT_INTERVAL)
        self.has_synced_subscriptions = False
        # When `release_untracked_claims` is next due.
        self.next_audit_at = time.monotonic() + self._audit_interval

    def sync_subscriptions(self) -> None:
        """Record the app's subscriptions, and delete those that its release has dropped."""
        self.app.record_subscriptions(self.db, self.id)
        if self.lease.is_acquired and self.registration.names:
            delete_superseded_subscriptions(self.db, self.app.subscriptions, self.id)
        self.has_synced_subscriptions = True

    def claim_tasks(self, free_slots: int, prefetch_count: int = 0) -> list[ClaimedTask]:
        """Claim tasks for `free_slots`, and up to `prefetch_count` more."""
        if not self.has_synced_subscriptions:
            self.sync_subscriptions()
        lease_expires_at = self.lease.expires_at.value
        try:
            tasks = self.claim_policy.claim(free_slots, prefetch_count)
            now = time.monotonic()
            for task in tasks:
                task.received_at = now
            if tasks and self._batch_settings:
                tasks = self._claim_batches(tasks, free_slots)
        except Exception:
            # The claim may have committed, or may still commit, although no reply arrived.
            self.request_audit()
            raise
        if tasks and time.monotonic() > lease_expires_at:
            # The reply outlasted the lease, so another worker may have rescued these tasks.
            self.request_audit()
            return []
        return tasks

    def _claim_batches(self, tasks: list[ClaimedTask], free_slots: int) -> list[ClaimedTask]:
        tasks, surplus = claim_batches(self.db, self.id, self._batch_settings, tasks, free_slots)
        if surplus:
            self.request_audit()
            self.store_outcomes(surplus)
        return tasks

    def release_untracked_claims(self, tracked: Container[tuple[int, int]]) -> None:
        """Release this worker's active rows whose (id, token) is not in `tracked`.

        No claim may run between the creation of `tracked` and the end of this call.
        """
        held = {(t.id, t.token) for task in list(self._refused_tasks) for t in task.get_items()}
        tasks = select_untracked_claims(self.db, self.id, tracked)
        if self.store_outcomes([t for t in tasks if (t.id, t.token) not in held]).retry_tasks:
            self._audit_interval = _MIN_AUDIT_INTERVAL
        self.next_audit_at = time.monotonic() + self._audit_interval
        maximum = min(self.settings.lease / 3, _MAX_AUDIT_INTERVAL)
        self._audit_interval = min(self._audit_interval * 2, maximum)

    def start_attempt(
        self, task: ClaimedTask, now: float, on_start: Callable[[ClaimedTask], None] | None = None
    ) -> bool:
        """Start the timers of `task`, call `on_start`, and emit the `started` event.

        If a limit is paused, or the deadline or the start timeout has passed, set `task.outcome`
        and return false.
        """
        if task.has_paused_limit or (
            task.start_deadline and task.claimed_at + now - task.received_at >= task.start_deadline
        ):
            task.outcome = NOT_STARTED  # `compute_transition` blocks or archives the task.
            return False
        task.started_at = now
        task.update_stop_time(now)
        if task.stop_at <= now and task.stop_at_reason is StopReason.EXPIRED:
            task.stop_reason = StopReason.EXPIRED
            task.outcome = self.executor.build_stop_outcome(task, StopReason.EXPIRED)
            return False
        if on_start:
            on_start(task)
        if self.events.started_observers:
            self.events.dispatch_start(task)
        return True

    def store_outcomes(
        self, tasks: Sequence[ClaimedTask], *, is_atomic: bool = False
    ) -> StoredOutcomes:
        """Store and report `outcome` of each task. The caller retries those that were locked.

        With `is_atomic`, store all in one transaction, or raise.
        """
        if ClaimedBatch in map(type, tasks):
            return self._store_item_outcomes(tasks)
        app = self.app
        # A consumer also completes tasks that follow another app's retention.
        keep = app.retention.completed != 0 or any(task.name not in app.handlers for task in tasks)
        store = store_outcomes_atomically if is_atomic else store_outcomes
        stored = store(self.db, tasks, keep=keep)
        self.events.dispatch_outcomes(stored.completed, stored.transitions, tasks)
        return stored

    def _store_item_outcomes(self, tasks: Sequence[ClaimedTask]) -> StoredOutcomes:
        """In the result, a batch stands for those of its items that are still unstored."""
        batches = [task for task in tasks if isinstance(task, ClaimedBatch)]
        owners = {item: batch for batch in batches for item in batch.get_unstored_items()}
        stored = self.store_outcomes([*(t for t in tasks if type(t) is ClaimedTask), *owners])
        unstored = {*stored.retry_tasks, *stored.refused}
        for batch in batches:
            batch.unstored_items = [item for item in batch.get_unstored_items() if item in unstored]
        retried = dict.fromkeys(owners.get(task, task) for task in stored.retry_tasks)
        refused = {owners.get(task, task): delay for task, delay in stored.refused.items()}
        stored.retry_tasks = list(retried)
        stored.refused = {task: delay for task, delay in refused.items() if task not in retried}
        return stored

    def store_outcome(self, task: ClaimedTask) -> StoredOutcomes:
        """Store one outcome, and wait for its row's lock. Raise `TaskBusy` after a timeout.

        If the row cannot be written at all, the outcome is kept for `retry_refused_outcomes`.
        """
        for _ in generate_lock_attempts(_LOCK_TIMEOUT):
            if not (stored := self.store_outcomes([task])).retry_tasks:
                if stored.refused:
                    self.hold_refused_outcome(task, stored.refused[task])
                return stored
        raise RowLockedError(
            f"task {task.id} was locked by another transaction for {_LOCK_TIMEOUT} s"
        )

    def hold_refused_outcome(self, task: ClaimedTask, delay: float) -> bool:
        """Keep an outcome for `retry_refused_outcomes`, so that it need not stay in flight.

        Return false if the kept outcomes have reached their bound in rows or bytes.
        """
        sizes = [size for _, size in list(self._refused_tasks.values())]
        if len(sizes) >= _MAX_REFUSED_ROWS or sum(sizes) >= _MAX_REFUSED_BYTES:
            return False
        kept_task = replace(task, args="", context=None)
        self._refused_tasks[kept_task] = (time.monotonic() + delay, get_outcome_size(task))
        return True

    def retry_refused_outcomes(self) -> None:
        """Store the kept outcomes whose retry is due."""
        now = time.monotonic()
        due_tasks = [task for task, (at, _) in list(self._refused_tasks.items()) if at <= now]
        if not due_tasks:
            return
        stored = self.store_outcomes(due_tasks)
        for task in set(due_tasks).difference(stored.retry_tasks):
            if task in stored.refused:
                retry_at = time.monotonic() + stored.refused[task]
                self._refused_tasks[task] = (retry_at, self._refused_tasks[task][1])
            else:
                del self._refused_tasks[task]

    def store_progress(self, tasks: Sequence[ClaimedTask]) -> set[int]:
        """Store `progress` of each task. Return the ids of rows that were locked or refused it."""
        by_id = {task.id: task for task in tasks}
        report = run_batch(
            self.db,
            BatchJob.PROGRESS,
            by_id.keys(),
            lambda tx, ids: update_progress(tx, [by_id[id] for id in ids]),
            get_size=lambda id: len(by_id[id].progress or ""),
        )
        return by_id.keys() - report.results

    def request_audit(self) -> None:
        """Make `release_untracked_claims` due now."""
        self.next_audit_at, self._audit_interval = 0.0, _MIN_AUDIT_INTERVAL
