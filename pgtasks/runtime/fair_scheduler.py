"""Divides the claims from one queue and priority among its fair groups, by weight.

This is self-clocked fair queuing, in each worker. A group's `finish_time` advances by 1 / weight
for each task claimed, and the group with the lowest is next. Each claim lists the next few groups
in the index, to find new ones and changed weights.
"""

import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from itertools import islice
from operator import attrgetter

import msgspec

from pgtasks.dao.tasks.claim import QueueCursor, QueueQuota, select_first_ready_in_groups
from pgtasks.dao.tasks.fair_claim import ReadyGroup, select_ready_groups
from pgtasks.db.statement import QueryExecutor
from pgtasks.model.attempt import ClaimedTask
from pgtasks.model.fairness import get_fair_group
from pgtasks.runtime.service import ScanThrottle

# Beyond this many, a group is forgotten after its share of a round, until it is listed again.
# Listing pauses at twice as many.
_MAX_GROUPS = 10_000
# How far `run_at` may precede the commit before only a rescan finds the task.
_COMMIT_MARGIN_SECONDS = 1
_MAX_OMITTED_IDS = 100


class _Group(msgspec.Struct, eq=False, gc=False):
    """A fair group that probably has ready tasks, after the position (`ready_at`, `id`)."""

    name: str
    weight: float
    finish_time: float
    newest_id: int
    ready_at: float
    id: int = 0
    claimed_count: int = 0


class FairScheduler:
    """The fair groups of `queue` at `rank`.

    `claim_groups(quotas, is_stalled)` claims, and with `is_stalled` looks for omitted rows.
    """

    def __init__(
        self,
        db: QueryExecutor,
        queue: str,
        rank: int,
        names: str | None,
        claim_groups: Callable[[list[QueueQuota], bool], list[ClaimedTask]],
    ) -> None:
        self._db = db
        self._queue = queue
        self._rank = rank
        self._names = names
        self._claim_groups = claim_groups
        self._groups: dict[str, _Group] = {}
        self._virtual_time = 0.0
        self._scan_throttle = ScanThrottle()
        # The last group that a rescan has listed, and that any other listing has.
        self._last_listed = {True: "", False: ""}
        # Between rescans, listings skip the index entries that became ready before this time.
        self._min_ready_at = 0.0
        self._latest_ready_at = 0.0
        # Ready tasks that a free slot did not get. A lock or a trigger that returns NULL does that.
        self._omitted_ids: deque[int] = deque(maxlen=_MAX_OMITTED_IDS)
        self._is_stalled = False

    @property
    def group_count(self) -> int:
        """The number of groups that are known to have work."""
        return len(self._groups)

    def rewind(self, cursor: QueueCursor) -> None:
        """Make sure that later claims reach the ready task at `cursor`."""
        self._min_ready_at = min(self._min_ready_at, cursor.ready_at)
        if group := self._groups.get(cursor.group):
            group.ready_at, group.id = cursor.ready_at, cursor.id

    def claim(self, quota: QueueQuota) -> list[ClaimedTask]:
        """Claim up to `quota`, and return the tasks in start order.

        If `quota` has a free slot, an empty result means that every ready task is locked.
        """
        listed_names: set[str] = set()
        while True:
            listed_count = len(listed_names)
            turns = self._plan_turns(quota.quota, listed_names)
            group_count = len(self._groups)
            if turns:
                tasks = self._claim_turns(turns, quota)
                if tasks or (len(self._groups) == group_count and not self._is_stalled):
                    return tasks
            elif len(listed_names) == listed_count:
                return []

    def _plan_turns(self, count: int, listed_names: set[str]) -> list[_Group]:
        """List `count` groups, and return the group of each of the next `count` starts."""
        is_rescan = self._scan_throttle.is_due
        with self._scan_throttle.time_scan() if is_rescan else nullcontext():
            since = 0 if is_rescan else self._min_ready_at
            if list_count := min(count, 2 * _MAX_GROUPS - len(self._groups)):
                self._add_groups(
                    self._list_groups(list_count, since, is_rescan), since, listed_names
                )
            turns = self._choose_turns(count)
            # A release or a late commit can put a task before its group's position.
            names = {group.name for group in turns if group.id} if is_rescan else ()
            for head in self._select_heads(QueueCursor(self._rank, group=name) for name in names):
                self.rewind(head)
        return turns

    def _list_groups(self, count: int, since: float, is_rescan: bool) -> list[ReadyGroup]:
        start = QueueCursor(self._rank, since, 0, self._last_listed[is_rescan])
        listing = select_ready_groups(self._db, self._queue, start, count, self._names)
        if listing:
            self._last_listed[is_rescan] = listing[-1].name
        if len(listing) < count:  # No other group has work.
            names = {row.name for row in listing}
            self._groups = {name: group for name, group in self._groups.items() if name in names}
            ready_at = min((row.newest_ready_at for row in listing), default=self._latest_ready_at)
            self._min_ready_at = max(ready_at - _COMMIT_MARGIN_SECONDS, 0)
        return listing

    def _add_groups(self, listing: list[ReadyGroup], since: float, listed_names: set[str]) -> None:
        """A group in `listed_names` is not added again, because its tasks may all be locked."""
        for row in listing:
            finish_time = self._virtual_time + 1 / row.weight
            if group := self._groups.get(row.name):
                group.weight, group.newest_id = row.weight, row.newest_id
                group.finish_time = min(group.finish_time, finish_time)
            elif row.name not in listed_names:
                group = _Group(row.name, row.weight, finish_time, row.newest_id, since)
                self._groups[row.name] = group
            listed_names.add(row.name)

    def _choose_turns(self, count: int) -> list[_Group]:
        groups = heapq.nsmallest(count, self._groups.values(), key=attrgetter("finish_time"))
        heap = [(group.finish_time, index) for index, group in enumerate(groups)]
        turns = []
        for _ in range(count if groups else 0):
            finish_time, index = heap[0]
            turns.append(group := groups[index])
            heapq.heapreplace(heap, (finish_time + 1 / group.weight, index))
        return turns

    def _claim_turns(self, turns: list[_Group], quota: QueueQuota) -> list[ClaimedTask]:
        """Claim a task for each of `turns`, and forget the groups that have no more."""
        counts, free_counts = Counter(turns), Counter(turns[: quota.free])
        quotas = [
            QueueQuota(
                self._queue, self._rank, group.ready_at, group.id, self._rank, count,
                free_counts.get(group, 0), quota.bytes * count // len(turns), group.name,
            )
            for group, count in counts.items()
        ]  # fmt: skip
        tasks_by_key: dict[str | None, list[ClaimedTask]] = defaultdict(list)
        was_stalled, self._is_stalled = self._is_stalled, False
        for task in self._claim_groups(quotas, was_stalled):
            tasks_by_key[task.fair_key].append(task)
        tasks_by_group = {get_fair_group(key): tasks for key, tasks in tasks_by_key.items()}
        # The groups that got less than their turns, and whether that left a free slot unused.
        short_groups: dict[_Group, bool] = {}
        is_full = len(self._groups) > _MAX_GROUPS
        for group, count in counts.items():
            if tasks := tasks_by_group.setdefault(group.name, []):
                self._record_claim(group, tasks)
            has_reached_end = tasks and tasks[-1].id == group.newest_id
            if has_reached_end or (is_full and group.claimed_count >= group.weight):
                del self._groups[group.name]
            elif len(tasks) < count:
                short_groups[group] = len(tasks) < free_counts.get(group, 0)
        self._remove_exhausted_groups(short_groups, may_stall=not was_stalled)
        iterators = {name: iter(tasks) for name, tasks in tasks_by_group.items()}
        return [task for group in turns for task in islice(iterators[group.name], 1)]

    def _record_claim(self, group: _Group, tasks: list[ClaimedTask]) -> None:
        last_finish_time = group.finish_time + (len(tasks) - 1) / group.weight
        self._virtual_time = max(self._virtual_time, last_finish_time)
        group.finish_time = last_finish_time + 1 / group.weight
        group.ready_at, group.id = tasks[-1].ready_at, tasks[-1].id
        group.claimed_count += len(tasks)
        self._latest_ready_at = max(self._latest_ready_at, group.ready_at)

    def _remove_exhausted_groups(self, short_groups: dict[_Group, bool], may_stall: bool) -> None:
        """Forget each group that is empty, or whose first task was omitted from a free slot.

        A prefetch also ends at a large task or a last attempt, whose group keeps its turn. So does
        the group of a task that was omitted before, for one claim that looks for the cause.
        """
        cursors = (QueueCursor(self._rank, g.ready_at, g.id, g.name) for g in short_groups)
        head_ids = {head.group: head.id for head in self._select_heads(cursors)}
        for group, had_free_slot in short_groups.items():
            if (head_id := head_ids.get(group.name)) is None:
                del self._groups[group.name]
            elif had_free_slot and may_stall and head_id in self._omitted_ids:
                self._is_stalled = True
            elif had_free_slot:
                self._omitted_ids.append(head_id)
                del self._groups[group.name]

    def _select_heads(self, starts: Iterable[QueueCursor]) -> list[QueueCursor]:
        return select_first_ready_in_groups(self._db, self._queue, list(starts), self._names)
