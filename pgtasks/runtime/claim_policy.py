"""Divides a claim among queues, and tracks where to resume in each."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache, partial

from msgspec.structs import asdict, replace

from pgtasks.dao.batches import raise_if_outage
from pgtasks.dao.tasks.claim import (
    QueueCursor,
    QueueQuota,
    claim_ready_tasks,
    claim_with_bisection,
    encode_task_names,
    select_first_ready_tasks,
)
from pgtasks.db.statement import MAX_BATCH_BYTES, QueryExecutor
from pgtasks.model.attempt import ClaimedTask
from pgtasks.model.fairness import get_fair_group, is_keyed_group
from pgtasks.runtime.fair_scheduler import FairScheduler
from pgtasks.runtime.service import ScanThrottle
from pgtasks.runtime.settings import WorkerSettings
from pgtasks.validation import MAX_INTEGER

# While claims return full batches, the queues are scanned from their start only this often.
_SCAN_INTERVAL = 0.01
# How long one claim goes on past rows that it has to quarantine.
_MAX_BISECTION_SECONDS = 1
# The pairs of a queue and a priority whose fair groups are remembered.
_MAX_FAIR_SCHEDULERS = 256
# A new fair key waits for the prefetched tasks, so those are two for each key, or else this many.
_FAIR_PREFETCH = 100


class WeightedAllocator:
    """Splits integers by weight, and carries each queue's rounding error to the next split."""

    def __init__(self) -> None:
        self._remainders: dict[str, float] = {}

    def allocate(self, count: int, weights: Mapping[str, int]) -> dict[str, int]:
        """Return each queue's part of `count`."""
        total = sum(weights.values())
        exact = {q: self._remainders.get(q, 0) + count * w / total for q, w in weights.items()}
        parts = dict.fromkeys(exact, 0)
        for queue in sorted(exact, key=exact.__getitem__, reverse=True):
            parts[queue] = min(max(int(exact[queue]), 0), count)
            count -= parts[queue]
        for queue in sorted(exact, key=lambda q: parts[q] - exact[q])[:count]:
            parts[queue] += 1
        self._remainders = {queue: max(min(exact[queue] - parts[queue], 1), -1) for queue in exact}
        return parts


class ClaimPolicy:
    """Claims across queues by priority, by weight or in strict order, as `settings` say."""

    def __init__(
        self,
        db: QueryExecutor,
        worker_id: int,
        settings: WorkerSettings,
        names: Collection[str] | None,
    ) -> None:
        self._db = db
        self._worker_id = worker_id
        self._settings = settings
        self._names = encode_task_names(names)
        # Called after a failed statement, which may have committed although no reply arrived.
        self.on_error: Callable[[], None] = lambda: None
        self._scan_throttle = ScanThrottle()
        # The cursors of the queues that probably have work, and of all that ever had some.
        self._ready_cursors: dict[str, QueueCursor] = {}
        self._last_cursors: dict[str, QueueCursor] = {}
        self._unclaimed_ids: dict[str, int] = {}
        self._hints: set[str] = set()
        self._scanned_at = 0.0
        self._was_claim_full = False
        self._slot_allocator, self._prefetch_allocator = WeightedAllocator(), WeightedAllocator()
        self._get_fair_scheduler = lru_cache(_MAX_FAIR_SCHEDULERS)(self._create_fair_scheduler)
        # The number of tasks that a worker may hold without a free slot.
        self.max_prefetch = MAX_INTEGER

    def serves_queue(self, queue: str) -> bool:
        """Return whether the settings include `queue`."""
        return self._settings.queues is None or queue in self._settings.queues

    def add_hint(self, queue: str) -> None:
        """Record that `queue` has new work. Any thread may call this."""
        self._hints.add(queue)

    def claim(self, free_slots: int, prefetch_count: int = 0) -> list[ClaimedTask]:
        """Claim tasks for `free_slots`, and up to `prefetch_count` more."""
        self._refresh_cursors()
        while self._ready_cursors:
            quotas = self._compute_quotas(free_slots, prefetch_count)
            tasks_by_queue: dict[str, list[ClaimedTask]] = {}
            self.max_prefetch = MAX_INTEGER
            if any(is_keyed_group(quota.group) for quota in quotas):
                quotas_left = self._claim_fair_tasks(quotas, tasks_by_queue)
            else:
                quotas_left = quotas
            if quotas_left:
                tasks = self._run_claim(quotas_left)
                if not tasks and self._is_stalled(quotas_left):
                    tasks = self._run_claim(quotas_left, is_stalled=True)
                tasks_by_queue |= self._advance_cursors(quotas_left, tasks)
            tasks = _interleave_queues(quotas, tasks_by_queue)
            self._was_claim_full = len(tasks) >= max(free_slots, 1)
            if tasks:
                return tasks
            cursors = self._ready_cursors
            has_moved = any(
                q.queue not in cursors or cursors[q.queue].rank > q.rank for q in quotas
            )
            if not (self._skip_exhausted_ranges(quotas_left) or has_moved):
                break
        return []

    def scan_queues(self) -> dict[str, QueueCursor]:
        """Find and return the first ready task of each queue that has one."""
        queues, self._scanned_at = self._settings.queues, time.monotonic()
        with self._scan_throttle.time_scan():
            starts = dict.fromkeys(queues, QueueCursor()) if queues else None
            self._ready_cursors = select_first_ready_tasks(self._db, starts, self._names)
        return dict(self._ready_cursors)

    def _is_stalled(self, quotas: list[QueueQuota]) -> bool:
        """After an empty claim, return whether the previous empty one began at the same task.

        A trigger that returns NULL makes a claim omit the task without an error.
        """
        first_ids = {quota.queue: quota.id for quota in quotas if quota.free and quota.id}
        is_stalled = not first_ids.items().isdisjoint(self._unclaimed_ids.items())
        self._unclaimed_ids |= first_ids
        return is_stalled

    def _run_claim(
        self, quotas: list[QueueQuota], is_stalled: bool = False, by_group: bool = False
    ) -> list[ClaimedTask]:
        """Claim `quotas`, and quarantine the rows that make the statement fail or that it omits."""
        deadline = time.monotonic() + _MAX_BISECTION_SECONDS
        arguments = (self._db, self._worker_id, quotas, self._names, by_group)
        if is_stalled:
            return claim_with_bisection(*arguments)
        while True:
            try:
                return claim_ready_tasks(*arguments)
            except Exception as error:
                self.on_error()
                raise_if_outage(self._db, error)
                if (tasks := claim_with_bisection(*arguments)) or time.monotonic() >= deadline:
                    return tasks

    def _create_fair_scheduler(self, queue: str, rank: int) -> FairScheduler:
        claim_groups = partial(self._run_claim, by_group=True)
        return FairScheduler(self._db, queue, rank, self._names, claim_groups)

    def _claim_fair_tasks(
        self, quotas: list[QueueQuota], tasks_by_queue: dict[str, list[ClaimedTask]]
    ) -> list[QueueQuota]:
        """Claim the quotas whose priority has fair keys. Return the quotas that are left."""
        quotas_left, group_count = [], 0
        for quota in quotas:
            queue, cursor = quota.queue, self._ready_cursors[quota.queue]
            while is_keyed_group(cursor.group) and cursor.rank <= quota.max_rank:
                scheduler = self._get_fair_scheduler(queue, cursor.rank)
                if cursor.id:
                    scheduler.rewind(cursor)
                # From here on the scheduler has a position for each group.
                self._ready_cursors[queue] = cursor = QueueCursor(cursor.rank, group=cursor.group)
                if tasks := scheduler.claim(quota):
                    tasks_by_queue[queue], self._last_cursors[queue] = tasks, cursor
                    group_count += scheduler.group_count
                if tasks or not quota.free:
                    break
                if not (following := self._select_next_rank(queue, cursor.rank)):
                    del self._ready_cursors[queue]
                    break
                self._ready_cursors[queue] = cursor = following
            else:
                if cursor.rank <= quota.max_rank:
                    quotas_left.append(replace(quota, **asdict(cursor)))
        if not quotas_left:
            self.max_prefetch = max(_FAIR_PREFETCH, 2 * group_count)
        return quotas_left

    def _select_next_rank(self, queue: str, rank: int) -> QueueCursor | None:
        starts = {queue: QueueCursor(rank + 1)} if rank < MAX_INTEGER else {}
        return select_first_ready_tasks(self._db, starts, self._names).get(queue)

    def _skip_exhausted_ranges(self, quotas: list[QueueQuota]) -> bool:
        """After an empty claim, move its cursors to the next priority. Return whether any moved."""
        previous = dict(self._ready_cursors)
        bounded = {q.queue: previous[q.queue] for q in quotas if q.max_rank < MAX_INTEGER}
        following = select_first_ready_tasks(self._db, bounded, self._names) if bounded else {}
        for quota in quotas:
            cursor = following.get(quota.queue)
            if cursor and cursor != previous[quota.queue]:
                self._ready_cursors[quota.queue] = cursor
            # A prefetch alone skips a task on its last attempt, so it proves no queue empty.
            elif quota.free or (quota.queue in bounded and not cursor):
                del self._ready_cursors[quota.queue]
        return self._ready_cursors != previous

    def _refresh_cursors(self) -> None:
        hints = {self._hints.pop() for _ in range(len(self._hints))}
        if not self._scan_throttle.is_due:
            for queue in hints:
                self._ready_cursors.setdefault(queue, self._last_cursors.get(queue, QueueCursor()))
        elif len(hints) == 1 and not self._ready_cursors and self._last_cursors.keys() == hints:
            # An idle worker that knows one queue has no order to decide, and saves a round trip.
            self._ready_cursors = {hints.pop(): QueueCursor()}
        elif (
            hints
            or not self._was_claim_full
            or time.monotonic() - self._scanned_at > _SCAN_INTERVAL
        ):
            self.scan_queues()

    def _compute_quotas(self, free_slots: int, prefetch_count: int) -> list[QueueQuota]:
        weights, max_rank = self._choose_queues()
        slots = self._slot_allocator.allocate(free_slots, weights)
        prefetches = self._prefetch_allocator.allocate(prefetch_count, weights)
        return [
            QueueQuota(
                queue, cursor.rank, cursor.ready_at, cursor.id, max_rank, count, slots[queue],
                MAX_BATCH_BYTES * count // (free_slots + prefetch_count), cursor.group,
            )
            for queue, cursor in self._ready_cursors.items()
            if queue in weights and (count := slots[queue] + prefetches[queue])
        ]  # fmt: skip

    def _choose_queues(self) -> tuple[dict[str, int], int]:
        """Return the weights of the queues to claim from, and the highest rank to claim."""
        settings, cursors = self._settings, self._ready_cursors
        if settings.queues and settings.strict:
            return {next(queue for queue in settings.queues if queue in cursors): 1}, MAX_INTEGER
        if settings.queues and settings.weighted:
            return {queue: settings.queues[queue] for queue in cursors}, MAX_INTEGER
        min_rank, *other_ranks = sorted(cursor.rank for cursor in cursors.values())
        max_rank = max(other_ranks[0] - 1, min_rank) if other_ranks else MAX_INTEGER
        return {queue: 1 for queue, cursor in cursors.items() if cursor.rank == min_rank}, max_rank

    def _advance_cursors(
        self, quotas: list[QueueQuota], tasks: list[ClaimedTask]
    ) -> dict[str, list[ClaimedTask]]:
        """Move the cursors past `tasks`, and return them by queue."""
        by_queue: dict[str, list[ClaimedTask]] = defaultdict(list)
        if len(quotas) == 1 and tasks:
            by_queue[quotas[0].queue] = tasks
        else:
            for task in tasks:
                by_queue[task.queue].append(task)
        for queue, claimed in by_queue.items():
            last = claimed[-1]
            id = last.id if last.fair_key is None else 0
            cursor = QueueCursor(-last.priority, last.ready_at, id, get_fair_group(last.fair_key))
            self._ready_cursors[queue] = self._last_cursors[queue] = cursor
        return by_queue


def _interleave_queues(
    quotas: list[QueueQuota], tasks_by_queue: Mapping[str, list[ClaimedTask]]
) -> list[ClaimedTask]:
    """Return the tasks of all queues in start order."""
    if len(tasks_by_queue) <= 1:
        return next(iter(tasks_by_queue.values()), [])
    # A task that was claimed for a free slot goes first, because it may be on its last attempt.
    free_slots = {quota.queue: quota.free for quota in quotas}
    order = {
        task: (index >= free_slots[queue], (index + 0.5) / len(claimed))
        for queue, claimed in tasks_by_queue.items()
        for index, task in enumerate(claimed)
    }
    return sorted(order, key=order.__getitem__)
