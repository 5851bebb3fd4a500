"""Slot accounting: at most `concurrency` handlers run, in the order of their claims.

A slot is a permit to take tasks from the ready queue. A runner keeps its slot while tasks are
ready, so a short task costs no thread switch.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from time import monotonic

from pgtasks.model.attempt import ClaimedTask, StopReason
from pgtasks.model.item_batches import ItemOutcomes
from pgtasks.model.outcomes import Deferred, Outcome
from pgtasks.runtime.heartbeat import STOP_EXCLUSIVE
from pgtasks.runtime.session import WorkerSession
from pgtasks.worker.paused_limits import PausedLimits
from pgtasks.worker.shared_state import MAX_ENTRIES, SharedState

# An older claim is released, so that a process that was frozen starts nothing that it has lost.
MAX_CLAIM_AGE = 1.0


class InFlightTasks:
    """The tasks between claim and stored outcome. Each has an entry in the shared state."""

    def __init__(self, shared: SharedState) -> None:
        self._shared = shared
        self._tasks: list[ClaimedTask | None] = [None] * MAX_ENTRIES
        self._free_indexes = list(reversed(range(MAX_ENTRIES)))

    def __len__(self) -> int:
        return MAX_ENTRIES - len(self._free_indexes)

    def add(self, tasks: Iterable[ClaimedTask]) -> None:
        """Assign an entry to each task. Only the claimer calls this."""
        entries, pop_index = self._tasks, self._free_indexes.pop
        for task in tasks:
            task.entry_index = index = pop_index()
            entries[index] = task

    def remove(self, tasks: Iterable[ClaimedTask]) -> None:
        """Free the entries of `tasks`. Only the outcome writer calls this."""
        entries, push_index = self._tasks, self._free_indexes.append
        clear_entry = self._shared.clear_entry
        with self._shared.entry_lock:
            for task in tasks:
                index = task.entry_index
                clear_entry(index)
                entries[index] = None
                push_index(index)

    def get_claims(self) -> set[tuple[int, int]]:
        """Return the (id, token) of each task, and of each item of a batch."""
        return {(item.id, item.token) for task in self._tasks if task for item in task.get_items()}


class Slot:
    """One occupied slot."""

    __slots__ = ("_shared", "interrupt", "task")

    def __init__(self, shared: SharedState) -> None:
        self._shared = shared
        self.task: ClaimedTask | None = None
        # Set by a runner that can stop a handler. A thread cannot be interrupted.
        self.interrupt: Callable[[ClaimedTask], object] | None = None

    def assign_task(self, task: ClaimedTask) -> None:
        """Record that `task` runs in this slot."""
        shared, index = self._shared, task.entry_index
        if task.options is None and task.deadline is None and task.admission_keys is None:
            # The fast path: a cleared entry already has the other values.
            shared.stop_times[index], shared.ids[index] = task.stop_at, task.id
        else:
            shared.write_entry(task)
        self.task = task


class Slots:
    """The ready queue and the occupied slots."""

    def __init__(
        self,
        session: WorkerSession,
        shared: SharedState,
        *,
        on_acquire: Callable[[Slot, ClaimedTask], None],
        on_release: Callable[[], None],
        on_outcome: Callable[[ClaimedTask], None],
    ) -> None:
        """`on_acquire` receives each new slot, and a ready task by which to choose its runner."""
        self.concurrency = shared.header.concurrency = session.settings.concurrency
        # The slots that a draining predecessor does not occupy. Zero once `close` was called.
        self.capacity = max(self.concurrency - shared.header.reserved_slots, 0)
        self.is_closed = False
        self.ready: deque[ClaimedTask] = deque()
        # Totals of the handlers that have ended, and of the tasks released before their start.
        self.ended_count = 0
        self.released_count = 0
        self.lock = threading.Lock()
        self._start_attempt = session.start_attempt
        self._shared = shared
        self._on_acquire = on_acquire
        self._on_release = on_release
        self.submit_outcome = on_outcome
        self._occupied: set[Slot] = set()
        self._paused_limits = PausedLimits(MAX_CLAIM_AGE)

    def count_free(self) -> int:
        """Return the number of slots that no task occupies or waits for."""
        return max(self.capacity - len(self._occupied) - len(self.ready), 0)

    def list_running(self) -> list[tuple[Slot, ClaimedTask]]:
        """Return each running task with its slot."""
        return [(slot, task) for slot in list(self._occupied) if (task := slot.task)]

    def set_concurrency(self, concurrency: int) -> None:
        """Change the number of slots. Surplus slots close as their tasks end."""
        self.concurrency = self._shared.header.concurrency = concurrency
        self.update_capacity()

    def update_capacity(self) -> bool:
        """Exchange slot counts with the supervisor. Return whether `capacity` has grown."""
        header = self._shared.header
        with self.lock:
            capacity = 0 if self.is_closed else max(self.concurrency - header.reserved_slots, 0)
            has_grown, self.capacity = capacity > self.capacity, capacity
            header.occupied_slots = len(self._occupied)
        if has_grown:
            self.submit_tasks([])
        return has_grown

    def close(self) -> None:
        """Acquire no more slots, so that `occupied_slots` can only fall from now on."""
        self.is_closed = True
        self.update_capacity()

    def submit_tasks(self, tasks: list[ClaimedTask]) -> None:
        """Append `tasks` to the ready queue, and acquire a slot for each if one is free."""
        self.ready.extend(tasks)
        with self.lock:
            try:
                first_task = self.ready[0]
            except IndexError:
                return
            count = min(self.capacity - len(self._occupied), len(self.ready))
            slots = [Slot(self._shared) for _ in range(count)]
            self._occupied.update(slots)
        for slot in slots:
            self._on_acquire(slot, first_task)

    def release_ready_tasks(self, received_before: float) -> None:
        """Release the tasks in the ready queue that were claimed before `received_before`."""
        with suppress(IndexError):
            while self.ready[0].received_at < received_before:
                self.release_task(self.ready.popleft())

    def release_task(self, task: ClaimedTask) -> None:
        """Return a task that has not started to `pending`."""
        self.released_count += 1
        self.submit_outcome(task)

    def pop_next_task(self, slot: Slot) -> ClaimedTask | None:
        """Return the next task for `slot`, or free the slot and return `None`."""
        if len(self._occupied) <= self.capacity:
            try:
                return self.ready.popleft()
            except IndexError:
                pass
        with self.lock:
            # Under the lock, `submit_tasks` sees either this slot occupied or this pop failed.
            if len(self._occupied) <= self.capacity:
                with suppress(IndexError):
                    return self.ready.popleft()
            self._occupied.discard(slot)
        self._on_release()
        return None

    def start_task(self, slot: Slot, task: ClaimedTask) -> bool:
        """Start the attempt of `task`. If it must not run, submit its outcome and return false."""
        now = monotonic()
        if now - task.received_at > MAX_CLAIM_AGE or (
            task.admission_keys
            and (
                self._shared.lease.is_below(STOP_EXCLUSIVE, now)
                or self._paused_limits.includes_any(task.admission_keys, now)
            )
        ):
            self.release_task(task)
        elif self._start_attempt(task, now, slot.assign_task):
            return True
        else:
            self.submit_outcome(task)
        return False

    def end_task(self, slot: Slot, task: ClaimedTask, outcome: Outcome) -> None:
        """Record that the handler of `task` has ended, and submit `outcome`."""
        slot.task = None
        if task.admission_keys:
            for part in outcome.outcomes if isinstance(outcome, ItemOutcomes) else (outcome,):
                if isinstance(part, Deferred) and part.paused_key:
                    self._paused_limits.add(part.paused_key, part.delay or 0, monotonic())
        self._shared.stop_times[task.entry_index] = 0
        task.outcome = outcome
        task.args = ""
        task.context = None
        self.ended_count += 1
        self.submit_outcome(task)

    def stop_task(self, slot: Slot, task: ClaimedTask, reason: StopReason) -> None:
        """Ask the handler of `task` to stop, and interrupt it if its runner can."""
        with self._shared.entry_lock, self.lock:
            if slot.task is not task or task.stop_reason:
                return
            task.stop_reason = task.stop_at_reason = reason
            task.stop_at = monotonic()
            self._shared.write_stop_time(task)
            # `end_task` takes no lock, so the handler may have ended meanwhile.
            if slot.task is not task:
                self._shared.stop_times[task.entry_index] = 0
            elif slot.interrupt:
                slot.interrupt(task)

    def record_ping(self, task: ClaimedTask) -> None:
        """Renew the `stall_timeout` of `task`, also in the shared state."""
        task.update_stop_time(monotonic())
        # A concurrent `stop_task` must not be postponed.
        if reason := task.stop_reason:
            task.stop_at, task.stop_at_reason = monotonic(), reason
        self._shared.write_stop_time(task)
