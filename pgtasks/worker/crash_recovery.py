"""Stores outcomes for the tasks of a worker process that has exited, from its shared state."""

import time

import msgspec

from pgtasks.client.client import Client
from pgtasks.dao.workers import WorkerRegistration, select_claimed_tasks
from pgtasks.model.attempt import ClaimedTask
from pgtasks.model.item_batches import group_claimed_items
from pgtasks.model.outcomes import INTERRUPTED, NOT_STARTED, Outcome
from pgtasks.runtime.heartbeat import RENEWAL_OVERDUE, HeartbeatService
from pgtasks.runtime.service import Service
from pgtasks.runtime.session import WorkerSession
from pgtasks.runtime.settings import WorkerSettings
from pgtasks.worker.shared_state import Entry, SharedState

# A claim that a process sent just before it crashed can still commit for about this long.
_LATE_CLAIM_SECONDS = 1.0


class WorkerProcessRecord:
    """A worker process as its host sees it."""

    def __init__(self, registration: WorkerRegistration, shared: SharedState) -> None:
        self._registration = registration
        self.shared = shared
        self.lease = shared.lease
        self.exited_at = 0.0
        self.exit_description = ""
        # True if a shutdown ended the process, which is no fault of its tasks.
        self.was_shut_down = False
        self.late_claim_deadline = 0.0

    @property
    def registration(self) -> WorkerRegistration:
        """Includes what an operator has set, in case the row has to be inserted again."""
        header = self.shared.header
        return msgspec.structs.replace(
            self._registration,
            concurrency=header.concurrency or self._registration.concurrency,
            status="quiet" if header.is_quieted else "running",
        )

    def get_health_problem(self, now: float) -> str | None:
        """Return why the process is unhealthy, in the words of /healthz."""
        header = self.shared.header
        if not header.last_seen_at:
            return "is starting"
        if now - header.last_seen_at > self.lease.duration:
            return "does not respond"
        if self.lease.is_below(RENEWAL_OVERDUE, now):
            return "cannot renew its lease"
        return None if header.is_healthy else "has a loop that is failing"


class CrashRecoveryService(Service):
    """Owns the heartbeat, which renews an exited process's lease until its tasks are recovered.

    Recovery calls observers and backoff functions, which can be slow, so it has its own thread.
    """

    name = "settler"

    def __init__(self, app: Client, settings: WorkerSettings) -> None:
        super().__init__()
        self.heartbeat = HeartbeatService(app, settings.lease)
        self.session = WorkerSession(app, self.heartbeat.db, settings)
        self._exited: list[WorkerProcessRecord] = []

    def start(self) -> None:
        """Start the heartbeat and recovery threads."""
        self.heartbeat.start()
        super().start()

    def close(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for every process to be recovered, then stop."""
        self.heartbeat.close(timeout)
        self.stop()

    def recover_process(
        self, record: WorkerProcessRecord, exit_description: str, *, has_crashed: bool = False
    ) -> None:
        """Store outcomes for the tasks of the process, then delete its row."""
        record.exited_at, record.exit_description = time.monotonic(), exit_description
        record.late_claim_deadline = record.exited_at + (_LATE_CLAIM_SECONDS if has_crashed else 0)
        self._exited.append(record)
        self.wake()

    def run_once(self) -> float:
        """Recover the tasks of each exited process."""
        for record in list(self._exited):
            is_last_check = time.monotonic() >= record.late_claim_deadline
            tasks = select_claimed_tasks(self.session.db, record.registration.id)
            tasks = group_claimed_items(tasks, self.session.app.handlers.get_batch_settings())
            entries = dict(record.shared.read_entries()) if tasks else {}
            for task in tasks:
                task.outcome = self._build_outcome(
                    record, task, entries.get(task.entry_id or task.id)
                )
            if not self.session.store_outcomes(tasks).retry_tasks and is_last_check:
                self._exited.remove(record)
                self.heartbeat.remove(record)
        return 0.05 if self._exited else 60

    def _build_outcome(
        self, record: WorkerProcessRecord, task: ClaimedTask, entry: Entry | None
    ) -> Outcome:
        executor = self.session.executor
        if entry is None:
            return NOT_STARTED
        if entry.is_overdue(record.exited_at):
            # Only the exit of its process stopped it, so its next attempt runs isolated.
            return executor.build_stop_outcome(task, entry.stop_at_reason, requires_isolation=True)
        if record.was_shut_down:
            return INTERRUPTED
        message = f"its process {record.exit_description}"
        return executor.build_lost_outcome(task, message, requires_isolation=entry.stop_at > 0)
