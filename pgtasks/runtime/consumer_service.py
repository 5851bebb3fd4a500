"""The background work of a consumer: its lease, its time limits and maintenance."""

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack

from pgtasks.client.client import Client
from pgtasks.dao.batches import describe_error
from pgtasks.dao.due_work import DueWork
from pgtasks.dao.workers import mark_unstarted
from pgtasks.db.pool import Database
from pgtasks.db.session import get_sqlstate
from pgtasks.errors import BadResult, DatabaseUnavailable, PgtasksError
from pgtasks.model.attempt import ClaimedTask, StopReason
from pgtasks.model.outcomes import INTERRUPTED, NOT_STARTED, Outcome
from pgtasks.runtime.heartbeat import STOP_CLAIMING, HeartbeatService, renew_holders
from pgtasks.runtime.listener import Listener
from pgtasks.runtime.maintenance import CleanupService, Maintenance, Role
from pgtasks.runtime.service import MAX_POLL_INTERVAL, Service
from pgtasks.runtime.session import WorkerSession
from pgtasks.runtime.settings import WorkerSettings

_MAX_MAINTENANCE_ROUNDS = 10
_CLOSE_TIMEOUT = 5


class WakeupCondition:
    """Wakes the threads that wait for a task. The listener starts with the first wait."""

    def __init__(
        self, app: Client, db: Database, read_timeout: float, serves_queue: Callable[[str], bool]
    ) -> None:
        self.count = 0
        self._condition = threading.Condition()
        self.listener = Listener(
            app,
            db,
            read_timeout,
            on_connect=self.notify_waiters,
            on_work=lambda queue: self.notify_waiters() if serves_queue(queue) else None,
            on_maintenance=self.notify_waiters,
        )

    def notify_waiters(self) -> None:
        """Wake every waiting thread."""
        with self._condition:
            self.count += 1
            self._condition.notify_all()

    def wait(self, previous_count: int, timeout: float) -> bool:
        """Wait until `count` differs from `previous_count`. Return false after `timeout`."""
        with self._condition:
            if not (self.listener.is_running or self.listener.is_stopped):
                self.listener.start()
            return self._condition.wait_for(lambda: self.count != previous_count, timeout)


class ConsumerService(Service):
    """Tracks a consumer's tasks from claim to outcome. Any thread may call it."""

    name = "consumer"

    def __init__(self, app: Client, settings: WorkerSettings) -> None:
        super().__init__()
        self._db = app.create_pool(app.pool_size, settings.read_timeout)
        self.session = session = WorkerSession(
            app, self._db, settings, settings.build_registration(None)
        )
        self.wakeup = WakeupCondition(
            app, self._db, settings.read_timeout, session.claim_policy.serves_queue
        )
        self._heartbeat = HeartbeatService(app, settings.lease)
        self._maintenance = Maintenance(session, Role.CONSUMER, self._get_last_outage)
        self._cleanup = CleanupService(self._maintenance)
        # Each task has a lock, which the thread that stores its outcome holds.
        self._in_flight: dict[ClaimedTask, threading.RLock] = {}
        self._claim_lock = threading.RLock()

    def start(self) -> None:
        """Register, and start the background threads."""
        renew_holders(self._heartbeat.db, [self.session])
        self._heartbeat.add(self.session)
        self._heartbeat.start()
        self._cleanup.start()
        super().start()

    def abandon(self) -> None:
        """Stop every thread, without I/O. Other workers rescue the tasks when the lease ends."""
        for service in (self, self.wakeup.listener, self._cleanup, self._heartbeat):
            service.stop()

    def close(self) -> None:
        """Release every task, and unregister. After an error, the tasks are rescued instead."""
        for service in (self, self.wakeup.listener, self._cleanup):
            service.stop()
        self.wakeup.notify_waiters()
        self.join(_CLOSE_TIMEOUT)
        self._cleanup.join(_CLOSE_TIMEOUT)
        deadline = time.monotonic() + _CLOSE_TIMEOUT
        try:
            self._release_tasks(deadline)
        finally:
            self._heartbeat.remove(self.session)
            self._heartbeat.close(max(deadline - time.monotonic(), 1))
            self.session.events.flush_log(force=True)
            self._db.close()

    def run_maintenance(self) -> DueWork:
        """Make every task claimable that should be by now."""
        return self._maintenance.run_until_idle(_MAX_MAINTENANCE_ROUNDS)

    def get_first_ready_time(self) -> float | None:
        """Return the Unix time at which the first claimable task became ready."""
        with self._claim_lock:
            cursors = self.session.claim_policy.scan_queues()
        return min((cursor.ready_at for cursor in cursors.values()), default=None)

    def claim_tasks(self, count: int) -> list[ClaimedTask]:
        """Claim up to `count` tasks. Pass each to `start_tasks` or to `hold_tasks`."""
        session = self.session
        tasks: list[ClaimedTask] = []
        with self._claim_lock:
            if self.is_stopped:
                return []
            # A claim under an expired lease would be rescued at once.
            if session.lease.is_below(STOP_CLAIMING, time.monotonic()):
                renew_holders(self._heartbeat.db, [session])
            while len(tasks) < count and not self.is_stopped and session.claim_policy.scan_queues():
                if not (claimed := session.claim_tasks(count - len(tasks))):
                    break
                tasks += claimed
            self._in_flight |= {task: threading.RLock() for task in tasks}
            if not session.next_audit_at:
                self._release_untracked_claims()
        return tasks

    def hold_tasks(self, tasks: list[ClaimedTask]) -> None:
        """Mark `tasks` as unstarted, so that a crash while they wait spends no attempt."""
        mark_unstarted(self.session.db, tasks, True)

    def resume_tasks(self, tasks: list[ClaimedTask]) -> list[ClaimedTask]:
        """Undo `hold_tasks`. Return the tasks that were neither cancelled nor lost meanwhile."""
        valid_ids = mark_unstarted(self.session.db, tasks, False)
        for task in tasks:
            if task.id not in valid_ids:
                self.store_outcome(task, NOT_STARTED)
        return [task for task in tasks if task.id in valid_ids]

    def abandon_tasks(self, tasks: list[ClaimedTask]) -> None:
        """Stop tracking unstarted `tasks`, without I/O. The next audit releases them."""
        for task in tasks:
            self._in_flight.pop(task, None)
        self.session.request_audit()
        self.wake()

    def start_tasks(self, tasks: list[ClaimedTask]) -> list[ClaimedTask]:
        """Start the attempts of `tasks`. Return those whose deadline has not passed."""
        started = [task for task in tasks if self.session.start_attempt(task, time.monotonic())]
        for task in set(tasks).difference(started):
            self.store_outcome(task, task.outcome)
        self.wake()
        return started

    def store_outcomes(self, outcomes: Mapping[ClaimedTask, Outcome]) -> list[ClaimedTask]:
        """Store `outcomes` in one transaction. Return the tasks that were lost or cancelled.

        If the database refuses an outcome, raise `BadResult`, and keep every task in flight.
        """
        with ExitStack() as locks:
            # In a fixed order, so that two calls cannot deadlock.
            for task in sorted(outcomes, key=lambda task: (task.id, task.token)):
                locks.enter_context(self._in_flight.get(task) or threading.RLock())
            tasks, now = list(filter(self.owns_task, outcomes)), time.monotonic()
            for task in tasks:
                task.outcome, task.ended_at = outcomes[task], now
            try:
                stored = self.session.store_outcomes(tasks, is_atomic=True)
            except Exception as error:
                for task in tasks:
                    task.ended_at = 0
                if isinstance(error, PgtasksError) or not get_sqlstate(error):
                    raise
                message = f"the database refused an outcome, so none of {len(tasks)} was stored"
                raise BadResult(f"{message}: {describe_error(error)}") from error
            stored_tasks = set(stored.completed)
            rows = {(t.row.id, t.row.token): t.row for t in stored.transitions}
            for task in tasks:
                self._in_flight.pop(task, None)
                if (row := rows.get((task.id, task.token))) and not row.cancelling:
                    stored_tasks.add(task)
                elif task not in stored_tasks:
                    task.stop_reason = StopReason.CANCELLED if row else StopReason.LOST
        self.wakeup.notify_waiters()
        return [task for task in outcomes if task not in stored_tasks]

    def store_outcome(
        self, task: ClaimedTask, outcome: Outcome, *, raise_if_refused: bool = False
    ) -> bool:
        """Store `outcome`. Return false if the task was lost, or was cancelled instead.

        With `raise_if_refused`, raise `BadResult` if the database has refused `outcome`.
        """
        with self._in_flight.get(task) or threading.RLock():
            if task not in self._in_flight:
                return False
            task.outcome, task.ended_at = outcome, time.monotonic()
            stored = self.session.store_outcome(task)
            self._in_flight.pop(task, None)
        self.wakeup.notify_waiters()
        if raise_if_refused and (cause := stored.errors.get(task)):
            effect = "it is retried" if stored.refused else "a failed attempt was stored instead"
            raise BadResult(
                f"the database refused the outcome of task {task.id}, so {effect}: {cause}"
            )
        row = next((t.row for t in stored.transitions if t.row.id == task.id), None)
        if stored.completed or (row and not row.cancelling):
            return True
        task.stop_reason = StopReason.CANCELLED if row else StopReason.LOST
        return False

    def owns_task(self, task: ClaimedTask) -> bool:
        """Return whether `task` is in flight. If it is past a time limit, fail it first."""
        if task in self._in_flight and (reason := task.get_stop_reason(time.monotonic())):
            task.stop_reason = reason
            self.store_outcome(task, self.session.executor.build_stop_outcome(task, reason))
        return task in self._in_flight

    def run_once(self) -> float:
        """Fail overdue tasks, and release untracked claims."""
        stop_times = [task.stop_at for task in list(self._in_flight) if self.owns_task(task)]
        if time.monotonic() >= self.session.next_audit_at:
            self._release_untracked_claims()
        self.session.events.flush_log()
        next_time = min([self.session.next_audit_at, *stop_times])
        return min(next_time - time.monotonic(), MAX_POLL_INTERVAL)

    def _release_tasks(self, deadline: float) -> None:
        """Release every task. Retry through an outage until `deadline`."""
        while True:
            try:
                with self._claim_lock:
                    for task in filter(self.owns_task, list(self._in_flight)):
                        if task.started_at:
                            self.store_outcome(task, INTERRUPTED)
                        else:
                            self.abandon_tasks([task])
                    return self._release_untracked_claims()
            except DatabaseUnavailable:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.05)

    def _release_untracked_claims(self) -> None:
        with self._claim_lock:
            self.session.release_untracked_claims({(t.id, t.token) for t in list(self._in_flight)})

    def _get_last_outage(self) -> float:
        return max(service.last_outage_at for service in (self, self._heartbeat, self._cleanup))
