"""Stores outcomes. Each batch is whatever ended while the previous batch was written."""

import queue
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from pgtasks.dao.tasks.finalize import get_outcome_size
from pgtasks.db.statement import MAX_BATCH_BYTES, MAX_BATCH_ROWS
from pgtasks.model.attempt import ClaimedTask
from pgtasks.model.outcomes import NO_RESULT
from pgtasks.runtime.service import Service
from pgtasks.runtime.session import WorkerSession
from pgtasks.worker.slots import InFlightTasks

_MAX_RETRY_DELAY = 0.25


class OutcomeWriter(Service):
    """Keeps each submitted task, through any error, until its outcome is stored."""

    name = "writer"

    def __init__(
        self,
        session: WorkerSession,
        in_flight: InFlightTasks,
        on_stored: Callable[[Sequence[ClaimedTask]], None],
    ) -> None:
        super().__init__()
        self._session = session
        self._in_flight = in_flight
        self._on_stored = on_stored
        self._queue: queue.SimpleQueue[ClaimedTask | None] = queue.SimpleQueue()
        self.submit = self._queue.put
        self.count_queued = self._queue.qsize
        self._batch: list[ClaimedTask] = []
        self._locked_tasks: list[ClaimedTask] = []
        self._retry_at = 0.0
        # The retry times of refused outcomes beyond the session's bound, which stay in flight.
        self._refused_tasks: dict[ClaimedTask, float] = {}

    def wake(self) -> None:
        """End the wait for an outcome."""
        self._queue.put(None)

    def run_once(self) -> float:
        """Store one batch."""
        if batch := self._batch or self._collect_batch():
            self._batch = batch
            stored = self._session.store_outcomes(batch)
            self._batch = []
            retry_tasks, now = stored.retry_tasks, time.monotonic()
            for task, delay in stored.refused.items():
                if not self._session.hold_refused_outcome(task, delay):
                    self._refused_tasks[task] = now + delay
            unstored = {*retry_tasks, *self._refused_tasks}
            self._in_flight.remove(set(batch) - unstored if unstored else batch)
            if retry_tasks:
                self._schedule_retry(retry_tasks)
            self._on_stored(batch)
        return 0

    def _collect_batch(self) -> list[ClaimedTask]:
        batch: list[ClaimedTask] = []
        now = time.monotonic()
        if self._locked_tasks and self._retry_at <= now:
            batch, self._locked_tasks = self._locked_tasks, []
        for refused_task, retry_at in list(self._refused_tasks.items()):
            if retry_at <= now:
                batch.append(refused_task)
                del self._refused_tasks[refused_task]
        retry_times = [*self._refused_tasks.values(), *[self._retry_at] * bool(self._locked_tasks)]
        timeout = min(retry_times) - now if retry_times else None
        byte_count, get_next = 0, self._queue.get_nowait
        with suppress(queue.Empty):
            task = get_next() if batch else self._queue.get(timeout=timeout)
            while task:
                batch.append(task)
                if task.outcome is not NO_RESULT:
                    byte_count += get_outcome_size(task)
                if byte_count > MAX_BATCH_BYTES or len(batch) >= MAX_BATCH_ROWS:
                    break
                task = get_next()
        return batch

    def _schedule_retry(self, tasks: list[ClaimedTask]) -> None:
        """Retry locked rows with a later batch, so that they delay no other outcome."""
        now = time.monotonic()
        self._locked_tasks += tasks
        wait_seconds = now - max(task.ended_at or task.received_at for task in self._locked_tasks)
        self._retry_at = now + min(max(wait_seconds / 4, 0.002), _MAX_RETRY_DELAY)
