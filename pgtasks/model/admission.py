"""The state of a limit, and the decision which blocked tasks it admits.

Times are Unix times of the database clock.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from itertools import repeat

import msgspec

from pgtasks.model.keys import KeyKind
from pgtasks.model.options import Limit, load_options

# A worker starts or releases a claimed task within about this time.
START_WINDOW_SECONDS = 0.1
# A limit admits at least this many tasks that no worker has claimed, if its values allow.
MIN_LOOKAHEAD = 200
# A claim requests no admission, and nor does a change in the queues that workers serve.
POLL_INTERVAL = 0.5
RETRY_DELAY = 0.02
_BUCKETS_PER_PERIOD = 100


class LimitState(msgspec.Struct, gc=False):
    """A row of the table `gates`. Its size does not depend on the limit's values."""

    key: str
    # The declared values, and the id of the task that they were read from.
    concurrency: int | None = None
    rate: int | None = None
    per: float = 1
    values_task_id: int = 0
    # Totals over the holders, and over those whose start is not in `rate_window` yet.
    held_cost: int = 0
    unstarted_cost: int = 0
    unstarted_count: int = 0
    # The starts that count against the rate, as ascending [expiry, cost] buckets.
    rate_window: list[list[float]] | None = None
    # The due time of the admission request that is scheduled for this key.
    next_check_at: float | None = None
    # Whether a task may be waiting for capacity, so that no task from another key may overtake it.
    is_congested: bool = False
    # Caches the only wait queue. Any request but a fast-path completion's clears it.
    sole_wait_queue: str | None = None
    # With more wait queues than one admission reads, it reads those after this one.
    wait_queue_cursor: str = ""
    # The `RotationCursor` of each priority that several fair keys share, as JSON.
    fair_cursors: str | None = None


class LimitOverride(msgspec.Struct, frozen=True, gc=False):
    """An operator's values for a limit. `paused_until` is infinite for a pause without an end."""

    concurrency: int | None = None
    rate: int | None = None
    per: float | None = None
    paused_until: float | None = None


class Holder(msgspec.Struct, gc=False):
    """A row of the table `key_holders`, checked against its task's row."""

    key: str
    id: int
    cost: int
    # Whether the start has been recorded.
    is_started: bool
    # Whether the task is pending or active, or `None` if its row is gone.
    is_holding: bool | None
    # The queue and the task name, if the task is pending.
    target: str | None
    # An upper bound of the start time, if the task has been claimed since its admission.
    latest_start: float | None


class LimitUsage:
    """A limit during one admission: its stored state, and the holders that have been read."""

    has_unread_holders = False
    # The number of holders that were found to be released or started, and to have no task row.
    changed_count = 0
    missing_count = 0
    lookahead = MIN_LOOKAHEAD
    # Whether this key's remaining candidates must wait for a later admission.
    is_closed = False
    # The cost of the first task that this limit has refused.
    refused_cost = 0
    admitted_count = 0
    # Whether to request another admission now, and otherwise the latest time for one.
    needs_request = False
    _check_at = math.inf
    _spent_cost = 0

    def __init__(self, state: LimitState, override: LimitOverride | None, now: float) -> None:
        self.state = state
        self.override = override
        self._now = now
        # The holders that have been read, and those of them that no worker has claimed.
        self.holders: dict[int, Holder] = {}
        self.pending_holders: list[Holder] = []
        self.is_check_due = (state.next_check_at or math.inf) <= now
        if self.is_check_due:
            state.next_check_at = None
        if state.rate_window:
            window = [bucket for bucket in state.rate_window if bucket[0] > now]
            state.rate_window = window or None
            self._spent_cost = int(sum(cost for _, cost in window))
        self.paused_until = (override and override.paused_until) or 0.0
        self.is_paused = self.paused_until > now
        self._apply_values()

    def update_values(self, task_id: int, limit: Limit) -> None:
        """Use the values of `limit`, if `task_id` is the newest task that has been read."""
        if task_id > (state := self.state).values_task_id:
            state.concurrency, state.rate, state.per = limit.concurrency, limit.rate, limit.per
            state.values_task_id = task_id
            self._apply_values()

    def check_holder(self, holder: Holder) -> bool:
        """Release `holder` if it is no longer admitted. Return whether a new start was recorded."""
        if known := self.holders.get(holder.id):
            holder.is_started = known.is_started
        self.holders[holder.id] = holder
        if not holder.is_holding:
            self.missing_count += holder.is_holding is None
            self.release_holder(
                holder, self._now if holder.is_holding is None else holder.latest_start
            )
        elif holder.target:
            self.pending_holders.append(holder)
        elif not holder.is_started and (self.rate or self.concurrency > MIN_LOOKAHEAD):
            self._record_start(holder, holder.latest_start)
            self.changed_count += 1
            return True
        return False

    def release_holder(self, holder: Holder, latest_start: float | None) -> None:
        """Remove `holder`. `latest_start` is an upper bound of its start, if it may have run."""
        if not holder.is_started:
            self._record_start(holder, latest_start)
        del self.holders[holder.id]
        self.state.held_cost -= holder.cost
        self.changed_count += 1

    def recount_holders(self) -> None:
        """Compute the totals from `holders`, which must be complete."""
        state = self.state
        state.held_cost = state.unstarted_cost = state.unstarted_count = 0
        for holder in self.holders.values():
            state.held_cost += holder.cost
            if not holder.is_started:
                state.unstarted_cost += holder.cost
                state.unstarted_count += 1

    def get_available_capacity(self) -> float:
        """Return the cost that can be admitted. An unstarted holder counts as starting now."""
        if self.is_paused:
            return 0
        state = self.state
        capacity = self.concurrency - state.held_cost
        if self.rate:
            return min(capacity, self.rate - self._spent_cost - state.unstarted_cost)
        return capacity

    def has_capacity(self, cost: int) -> bool:
        """Return whether `cost` fits. A cost above a lowered value needs all of that value."""
        if self.get_available_capacity() >= cost:
            return True
        state, used_rate = self.state, self._spent_cost + self.state.unstarted_cost
        return (
            not self.is_paused
            and state.held_cost + min(cost, self.concurrency) <= self.concurrency
            and (not self.rate or used_rate + min(cost, self.rate) <= self.rate)
        )

    def add_cost(self, cost: int, sign: int = 1) -> None:
        """Count a task that is admitted, or with a `sign` of -1 undo that."""
        state = self.state
        state.held_cost += sign * cost
        state.unstarted_cost += sign * cost
        state.unstarted_count += sign
        self.admitted_count += sign

    def request_check(self, delay: float) -> None:
        """Make sure that this key has another admission within `delay` seconds."""
        self._check_at = min(self._check_at, self._now + delay)

    def schedule_check(self) -> float | None:
        """Return the due time of a new admission request, unless an earlier one is scheduled."""
        state, check_at = self.state, self._check_at
        if self.is_paused:
            check_at = min(check_at, self.paused_until)
        if self.rate and state.unstarted_count:
            check_at = min(check_at, self._now + self.per)
        if state.rate_window:
            check_at = min(check_at, self._get_relevant_expiry(state.rate_window))
        if check_at >= (state.next_check_at or math.inf):
            return None
        state.next_check_at = check_at
        return check_at

    def is_unused(self) -> bool:
        """Return whether the state can be deleted. Call `schedule_check` first."""
        state = self.state
        return not (state.held_cost or state.rate_window or state.is_congested) and (
            self._check_at == math.inf
        )

    def _apply_values(self) -> None:
        state = self.state
        concurrency, self.rate, self.per = state.concurrency, state.rate, state.per
        if override := self.override:
            concurrency = override.concurrency or concurrency
            self.rate, self.per = override.rate or self.rate, override.per or self.per
        # Without any known value, one task is admitted at a time.
        self.concurrency: float = concurrency or (math.inf if self.rate else 1)

    def _record_start(self, holder: Holder, started_at: float | None) -> None:
        state = self.state
        holder.is_started = True
        state.unstarted_cost -= holder.cost
        state.unstarted_count -= 1
        if self.rate and started_at is not None and started_at + self.per > self._now:
            resolution = self.per / _BUCKETS_PER_PERIOD
            expiry = math.ceil((started_at + self.per) / resolution) * resolution
            window = state.rate_window = state.rate_window or []
            index = bisect_left(window, [expiry])
            if index == len(window) or window[index][0] != expiry:
                window.insert(index, [expiry, 0])
            window[index] = [expiry, window[index][1] + holder.cost]
            self._spent_cost += holder.cost

    def _get_relevant_expiry(self, window: list[list[float]]) -> float:
        """Return when the rate has capacity for the waiting task, or else when `window` ends."""
        if self.rate and self.state.is_congested:
            used_rate = self._spent_cost + self.state.unstarted_cost
            excess: float = used_rate + max(self.refused_cost, 1) - self.rate
            for expiry, cost in window if excess > 0 else ():
                if (excess := excess - cost) <= 0:
                    return expiry
        return window[-1][0]


class WaitQueue(msgspec.Struct, gc=False):
    """A request for the first `quota` tasks in the wait queue `name` of the limit `key`."""

    key: str
    name: str
    quota: int


class Candidate(msgspec.Struct, frozen=True, order=True, gc=False):
    """A task that is blocked on a limit. Without fair keys, candidates sort in admission order."""

    negated_priority: int
    id: int
    wait_queue_index: int
    # The admission keys and costs, which are `None` for one limit and for costs of 1.
    admission_keys: list[str] | None
    costs: list[int] | None
    fair_key: str | None


class GroupRange(msgspec.Struct, frozen=True, gc=False):
    """A request for `count` rows from a fair group on, in one wait queue and negated priority."""

    wait_queue_index: int
    key: str
    wait_queue: str
    rank: int
    group: str
    count: int


class AdmissionPlan(msgspec.Struct):
    """The changes that one admission makes to tasks."""

    # The cost at each limit, by task id.
    admitted: dict[int, list[tuple[LimitUsage, int]]] = {}
    # The limit that has refused each task which was blocked on another one.
    moved: dict[int, str] = {}
    # The key that each of these tasks is blocked on.
    source_keys: dict[int, str] = {}
    # The keys and ids of the holders that were found among the blocked tasks.
    released: list[tuple[str, int]] = []


def get_limit_keys(admission_keys: Iterable[str] | None) -> list[str]:
    """Return the limit keys, which are in the order of `Options.limits`."""
    return list(filter(KeyKind.LIMIT.matches, admission_keys or ()))


def update_limit_values(
    limits: Mapping[str, LimitUsage], id: int, admission_keys: list[str], options: str | None
) -> None:
    """Offer the declared values of the task `id` to those of its limits that are in `limits`."""
    keys, declared = get_limit_keys(admission_keys), load_options(options).limits
    for key, limit in zip(keys, declared, strict=False):
        if key in limits:
            limits[key].update_values(id, limit)


def plan_admission(
    limits: Mapping[str, LimitUsage],
    wait_queues: list[WaitQueue],
    candidates: list[Candidate],
    now: float,
) -> AdmissionPlan:
    """Admit each candidate in turn at all of its limits, or leave it at one that refuses it.

    A limit that refuses a task admits no later one, so cheap tasks cannot starve a costly one.
    The tasks of a wait queue have the same limits. So only the first moves to the limit that
    refuses it, and its next transition requests admission for the others.
    """
    plan = AdmissionPlan()
    for candidate in candidates:
        id, wait_queue = candidate.id, wait_queues[candidate.wait_queue_index]
        source = limits[wait_queue.key]
        if source.is_closed or not wait_queue.quota:
            continue
        if not (costs := _get_costs(candidate, source, limits)):
            wait_queue.quota = 0
            source.request_check(RETRY_DELAY)
            continue
        refusing = []
        for limit, cost in costs:
            if holder := limit.holders.get(id):
                # The task ran and was blocked again after the holders were read.
                limit.release_holder(holder, now)
                plan.released.append((holder.key, id))
            if limit.state.is_congested or not limit.has_capacity(cost):
                refusing.append((limit, cost))
        if not refusing and source.state.unstarted_count >= source.lookahead:
            source.state.is_congested = source.is_closed = True
            source.request_check(POLL_INTERVAL)
        elif not refusing:
            for limit, cost in costs:
                limit.add_cost(cost)
            plan.admitted[id], plan.source_keys[id] = costs, wait_queue.key
            wait_queue.quota -= 1
            if not wait_queue.quota:
                # The next task of this wait queue has not been read, and may precede the others.
                source.is_closed = source.needs_request = True
        else:
            # A task delays no other at a limit that has no capacity at all.
            target, cost = max(
                refusing,
                key=lambda pair: (pair[0].get_available_capacity() <= 0, pair[0] is source),
            )
            target.state.is_congested = target.is_closed = True
            target.refused_cost = target.refused_cost or cost
            if target is not source:
                wait_queue.quota = 0
                plan.moved[id], plan.source_keys[id] = target.state.key, wait_queue.key
    return plan


def _get_costs(
    candidate: Candidate, source: LimitUsage, limits: Mapping[str, LimitUsage]
) -> list[tuple[LimitUsage, int]]:
    """Return each limit with its cost, or nothing if another transaction has locked one."""
    if candidate.admission_keys is None:
        return [(source, candidate.costs[0] if candidate.costs else 1)]
    keys = get_limit_keys(candidate.admission_keys)
    if not all(key in limits for key in keys):
        return []
    return list(zip(map(limits.__getitem__, keys), candidate.costs or repeat(1), strict=False))
