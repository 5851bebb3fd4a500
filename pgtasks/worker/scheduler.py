"""Polls the database for due maintenance, operators' commands and cancellations."""

import logging
import threading
import time
from collections.abc import Callable

from pgtasks.dao.due_work import DueWork, select_revoked_claims
from pgtasks.dao.workers import update_worker
from pgtasks.model.attempt import ClaimedTask, StopReason
from pgtasks.runtime.maintenance import Maintenance
from pgtasks.runtime.service import Service
from pgtasks.runtime.session import WorkerSession
from pgtasks.runtime.settings import MAX_CONCURRENCY
from pgtasks.worker.shared_state import RunMode, SharedState
from pgtasks.worker.slots import Slots

logger = logging.getLogger("pgtasks")

_PROGRESS_INTERVAL = 0.25
_CLAIM_CHECK_INTERVAL = 0.02


class SchedulerService(Service):
    """Runs the triggered maintenance jobs, and keeps running tasks in step with their rows."""

    name = "housekeeper"

    def __init__(
        self,
        session: WorkerSession,
        shared: SharedState,
        slots: Slots,
        maintenance: Maintenance,
        *,
        on_work: Callable[[str], None],
        on_scale: Callable[[], None],
        on_dead_worker: Callable[[], None],
    ) -> None:
        super().__init__()
        self._session = session
        self._header = shared.header
        self._slots = slots
        self._maintenance = maintenance
        self._on_work = on_work
        self._on_scale = on_scale
        self._on_dead_worker = on_dead_worker
        self._lock = threading.Lock()
        self._stored_status = "running"
        self._stored_progress: dict[int, str] = {}
        self._claims_checked_at = 0.0
        self._empty_round_count = 0

    def run_once(self) -> float:
        """Poll once, and run each job that is due."""
        if not self._session.lease.is_acquired:
            return 0.01
        with self._lock:
            due_work = self._maintenance.poll_due_work(may_resume_scan=True)
            self._sync_worker_row(due_work)
            delay = self._sync_running_tasks()
            if due_work.has_dead_workers:
                self._on_dead_worker()
            if self._maintenance.get_due_jobs():
                return self._run_due_jobs()
        if (next_time := due_work.get_next_time()) is not None:
            delay = min(delay, next_time - due_work.now)
        return min(delay, self.get_next_poll_interval())

    def is_idle(self) -> bool:
        """Return whether no maintenance is due that could make a task claimable."""
        maintenance = self._maintenance
        with self._lock:
            # The second check sees work that another thread's deadlock resolution has created.
            if maintenance.has_rescued and not (
                self._has_due_jobs() or maintenance.resolve_deadlocks() or self._has_due_jobs()
            ):
                return True
        self.wake()
        return False

    def _has_due_jobs(self) -> bool:
        self._maintenance.poll_due_work()
        return bool(self._maintenance.get_due_jobs())

    def _run_due_jobs(self) -> float:
        ready_queues = self._maintenance.ready_queues
        try:
            self._maintenance.run_jobs(self._maintenance.get_due_jobs())
        finally:
            self._empty_round_count = 0 if ready_queues else self._empty_round_count + 1
            while ready_queues:
                self._on_work(ready_queues.pop())
        # Work that stays due is locked by another transaction, so the retries slow down.
        return min(self._empty_round_count // 4 * 0.002, 0.05)

    def _sync_worker_row(self, due_work: DueWork) -> None:
        """Apply the concurrency and status that an operator has set, and store the run mode."""
        header = self._header
        concurrency = min(due_work.concurrency or self._slots.concurrency, MAX_CONCURRENCY)
        if concurrency != self._slots.concurrency:
            logger.info("concurrency is now %d", concurrency)
            self._slots.set_concurrency(concurrency)
            self._on_scale()
        status = "quiet" if header.run_mode == RunMode.QUIET else "running"
        if header.run_mode >= RunMode.DRAIN or header.is_recycling:
            status = "stopping"
        if status != self._stored_status:
            update_worker(self._session.db, self._session.id, status=status)
            self._stored_status = status
        elif due_work.status and status == "running":
            header.is_quieted = due_work.status == "quiet"

    def _sync_running_tasks(self) -> float:
        """Stop cancelled and lost tasks, and store progress. Return the next delay."""
        now, db = time.monotonic(), self._session.db
        slots = {task: slot for slot, task in self._slots.list_running() if not task.stop_reason}
        if now - self._claims_checked_at < _CLAIM_CHECK_INTERVAL:
            return _CLAIM_CHECK_INTERVAL if slots else 1
        self._claims_checked_at = now
        tasks = [task for task in slots if now - task.started_at > _CLAIM_CHECK_INTERVAL]
        cancelled, lost = select_revoked_claims(db, tasks)
        cancelled = list(filter(self._is_whole_batch_revoked, cancelled))
        for revoked, reason in ((cancelled, StopReason.CANCELLED), (lost, StopReason.LOST)):
            for task in revoked:
                self._slots.stop_task(slots[task], task, reason)
        progress = {task.id: task.progress for task in tasks if task.progress}
        skipped_ids = self._session.store_progress(
            [t for t in tasks if t.progress and t.progress != self._stored_progress.get(t.id)]
        )
        self._stored_progress = {id: progress[id] for id in progress.keys() - skipped_ids}
        return _PROGRESS_INTERVAL if progress else 1

    def _is_whole_batch_revoked(self, task: ClaimedTask) -> bool:
        """A batch runs on while it has an item that is not cancelled."""
        if len(items := task.get_items()) == 1:
            return True
        return sum(map(len, select_revoked_claims(self._session.db, items))) == len(items)
