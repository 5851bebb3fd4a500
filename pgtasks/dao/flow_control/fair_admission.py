"""Admission at a limit whose blocked tasks have fair keys."""

from collections import defaultdict
from collections.abc import Container, Mapping

from msgspec.structs import replace

from pgtasks.dao.fair_keys import select_group_weights
from pgtasks.dao.flow_control.wait_queues import select_blocked_groups, select_group_candidates
from pgtasks.db.statement import QueryExecutor
from pgtasks.model.admission import (
    RETRY_DELAY,
    AdmissionPlan,
    Candidate,
    GroupRange,
    LimitUsage,
    WaitQueue,
    plan_admission,
)
from pgtasks.model.fair_rotation import FairOrder, divide_quota, get_cursor

# A listing has room for groups whose weight is too low for a turn in this round.
_MIN_LISTED_GROUPS = 8


def select_fair_candidates(
    tx: QueryExecutor,
    limits: Mapping[str, LimitUsage],
    wait_queues: list[WaitQueue],
    candidates: list[Candidate],
) -> list[Candidate]:
    """Replace the first `candidates` in index order with those whose groups have the next turns.

    This applies to each wait queue that has filled its quota and reached a task with a fair key.
    Its quota becomes the number of its candidates.
    """
    by_index: dict[int, list[Candidate]] = defaultdict(list)
    for candidate in candidates:
        by_index[candidate.wait_queue_index].append(candidate)
    listings: dict[int, GroupRange] = {}
    for index, members in by_index.items():
        wait_queue = wait_queues[index]
        ranks = [member.negated_priority for member in members if member.fair_key is not None]
        if ranks and len(members) == wait_queue.quota:
            rank = min(ranks)
            members[:] = [member for member in members if member.negated_priority < rank]
            start = get_cursor(limits[wait_queue.key].state, rank).group
            count = max(wait_queue.quota - len(members) + 1, _MIN_LISTED_GROUPS)
            listings[index] = GroupRange(index, wait_queue.key, wait_queue.name, rank, start, count)
    ranges = []
    for index, weights in select_blocked_groups(tx, list(listings.values())).items():
        listing = listings[index]
        counts = divide_quota(
            get_cursor(limits[listing.key].state, listing.rank),
            weights,
            wait_queues[index].quota - len(by_index[index]),
            is_complete=len(weights) < listing.count,
        )
        ranges += [replace(listing, group=group, count=count) for group, count in counts.items()]
    for candidate in select_group_candidates(tx, ranges):
        by_index[candidate.wait_queue_index].append(candidate)
    for index in listings:
        wait_queues[index].quota = len(by_index[index])
        if not by_index[index]:
            limits[wait_queues[index].key].request_check(RETRY_DELAY)
    return [candidate for members in by_index.values() for candidate in members]


def plan_fair_admission(
    tx: QueryExecutor,
    limits: Mapping[str, LimitUsage],
    wait_queues: list[WaitQueue],
    candidates: list[Candidate],
    partial_keys: Container[str],
    now: float,
) -> AdmissionPlan:
    """`plan_admission` in fair order. The cursors of the limits move past the admitted tasks."""
    order = FairOrder({key: limit.state for key, limit in limits.items()}, wait_queues, candidates)
    weights = select_group_weights(tx, {c.fair_key for c in candidates if c.fair_key})
    candidates = order.sort_candidates(weights, partial_keys)
    plan = plan_admission(limits, wait_queues, candidates, now)
    order.advance_cursors(weights, (c for c in candidates if c.id in plan.admitted))
    return plan
