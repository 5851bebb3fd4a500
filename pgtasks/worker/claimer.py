"""The claim loop, and the prefetch policy."""

import time
from collections import deque
from collections.abc import Callable

from pgtasks.db.statement import MAX_BATCH_BYTES
from pgtasks.model.admission import START_WINDOW_SECONDS
from pgtasks.model.attempt import NEVER
from pgtasks.runtime.service import MAX_POLL_INTERVAL, Service
from pgtasks.runtime.session import WorkerSession
from pgtasks.worker.shared_state import MAX_ENTRIES, SharedState
from pgtasks.worker.slots import MAX_CLAIM_AGE, InFlightTasks, Slots

# Prefetch this many seconds of work, at the rate measured over the last window.
_PREFETCH_SECONDS = 0.04
_RATE_WINDOW_SECONDS = 0.1
_MAX_PREFETCH = 4000


class Claimer(Service):
    """Keeps the ready queue supplied."""

    name = "claimer"

    def __init__(
        self,
        session: WorkerSession,
        shared: SharedState,
        slots: Slots,
        in_flight: InFlightTasks,
        *,
        count_unstored: Callable[[], int],
        is_maintenance_idle: Callable[[], bool],
    ) -> None:
        super().__init__()
        self._session = session
        self._settings = session.settings
        self._shared = shared
        self._slots = slots
        self._in_flight = in_flight
        self._count_unstored = count_unstored
        self._is_maintenance_idle = is_maintenance_idle
        self._claimed_count = 0
        self._is_waiting_for_slot = False
        # Pairs of a time and `Slots.ended_count` at that time.
        self._rate_samples: deque[tuple[float, int]] = deque()
        self._max_prefetch = _MAX_PREFETCH
        self._args_size = 0

    def count_accepted(self) -> int:
        """Return the number of tasks claimed and not released, which `max_tasks` limits."""
        return self._claimed_count - self._slots.released_count

    def notify_work(self, queue: str) -> None:
        """Claim soon, because `queue` has new work."""
        if self._session.claim_policy.serves_queue(queue):
            self._session.claim_policy.add_hint(queue)
            self.reset_poll_interval()

    def notify_free_slot(self) -> None:
        """Claim now if only a lack of slots prevented it."""
        if self._is_waiting_for_slot:
            self.wake()

    def release_stale_tasks(self, now: float) -> None:
        """Release prefetched tasks that wait too long. The watchdog calls this; it does no I/O."""
        slots = self._slots
        is_saturated = len(slots.list_running()) >= slots.capacity
        max_age = START_WINDOW_SECONDS if is_saturated else MAX_CLAIM_AGE
        slots.release_ready_tasks(now - max_age if self._shared.may_claim(now) else NEVER)

    def run_once(self) -> float:
        """Claim one batch."""
        session, slots, now = self._session, self._slots, time.monotonic()
        if now >= session.next_audit_at:
            session.release_untracked_claims(self._in_flight.get_claims())
        self._is_waiting_for_slot = True
        if not self._shared.may_claim(now):
            return 0.02 if session.lease.is_below(0, now) else 0.1
        free_slots, prefetch_count = self._compute_claim_size(now)
        if not free_slots and not prefetch_count:
            is_working = slots.ready or self._count_unstored()
            return _PREFETCH_SECONDS / 8 if is_working else MAX_POLL_INTERVAL
        tasks = session.claim_tasks(free_slots, prefetch_count)
        # A last attempt ends a claim, and the rows behind it were locked for nothing.
        was_truncated = any(task.attempt == task.max_attempts for task in tasks[:free_slots])
        self._max_prefetch = (
            free_slots if was_truncated else min(2 * self._max_prefetch, _MAX_PREFETCH)
        )
        if not tasks:
            self._is_waiting_for_slot = not free_slots or self._settings.burst
            if self._settings.burst and not self._in_flight and self._is_maintenance_idle():
                is_audit_due = time.monotonic() >= session.next_audit_at
                self._shared.header.is_out_of_work = not (
                    is_audit_due or session.claim_policy.scan_queues()
                )
            return self.get_next_poll_interval()
        self._claimed_count += len(tasks)
        self._args_size = len(tasks[0].args)
        self._in_flight.add(tasks)
        if self._shared.may_claim(time.monotonic()):
            slots.submit_tasks(tasks)
            self.reset_poll_interval()
        else:
            for task in tasks:
                slots.release_task(task)
        return 0

    def _compute_claim_size(self, now: float) -> tuple[int, int]:
        """Return how many tasks to claim for free slots, and how many to prefetch."""
        slots, samples = self._slots, self._rate_samples
        samples.append((now, slots.ended_count))
        while samples[0][0] < now - _RATE_WINDOW_SECONDS:
            samples.popleft()
        target = int((samples[-1][1] - samples[0][1]) * _PREFETCH_SECONDS / _RATE_WINDOW_SECONDS)
        target = min(target, self._max_prefetch, 2 * MAX_BATCH_BYTES // (self._args_size + 1))
        target = min(target, self._session.claim_policy.max_prefetch)
        if self._count_unstored() > 2 * (target + slots.concurrency):
            return 0, 0
        ready_count = len(slots.ready)
        # Refill in large batches, but keep the ready queue well below its release age.
        prefetch_count = min(target, target * 7 // 4 - ready_count) if ready_count <= target else 0
        capacity = MAX_ENTRIES - len(self._in_flight)
        if self._settings.max_tasks:
            capacity = min(capacity, self._settings.max_tasks - self.count_accepted())
        free_slots = max(min(slots.count_free(), capacity), 0)
        return free_slots, max(min(prefetch_count, capacity - free_slots), 0)
