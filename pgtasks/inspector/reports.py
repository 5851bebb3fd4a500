"""The inspector's results that are assembled from several queries."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import batched

from pgtasks.dao.inspection import trees
from pgtasks.dao.inspection.counts import (
    Count,
    count_by_queue,
    count_failures,
    select_latest_failures,
)
from pgtasks.dao.queues import get_queue_latencies, select_least_recently_updated
from pgtasks.dao.statistics import select_statistics, select_todays_totals
from pgtasks.db.statement import QueryExecutor
from pgtasks.inspector.results import FailureGroup, HistoryPoint, Percentiles, QueueInfo, TreeNode
from pgtasks.model.histogram import Histogram, compute_percentiles
from pgtasks.model.task import State

# Each level costs one statement here, and one level of recursion in code that renders the tree.
_MAX_TREE_DEPTH = 50
_PARENT_BATCH_SIZE = 10_000


def load_tree(db: QueryExecutor, id: int, limit: int) -> TreeNode | None:
    """Return the path from the root to the task `id`, and `limit` other tasks, breadth first."""
    if not (path := trees.select_ancestors(db, id)):
        return None
    members = {member.id: member for member in path}
    level = list(members)
    for _ in range(_MAX_TREE_DEPTH):
        if not level or (remaining := limit + len(path) - len(members)) <= 0:
            break
        children = trees.select_children(db, level, skip=list(members), limit=remaining)
        members |= {child.id: child for child in children}
        level = [child.id for child in children]
    child_counts = trees.count_children(db, list(members))
    nodes = {
        m.id: TreeNode(m.id, m.name, m.queue, State(m.state), m.attempt, m.key)
        for m in members.values()
    }
    for member_id in sorted(nodes):
        if parent := nodes.get(members[member_id].parent_id or 0):
            parent.children.append(nodes[member_id])
    for node in nodes.values():
        node.omitted = max(child_counts.get(node.id, 0) - len(node.children), 0)
    return nodes[path[0].id]


def count_descendants(db: QueryExecutor, ids: Sequence[int], *, failed: bool) -> dict[str, int]:
    """Count by name the unfinished, or `failed`, descendants that are not in the sorted `ids`."""
    counts: Counter[str] = Counter()
    level = ids
    while level:
        next_level = []
        for parents in batched(level, _PARENT_BATCH_SIZE, strict=False):
            for id, name in trees.select_affected_children(db, parents, failed=failed).items():
                if (index := bisect_left(ids, id)) == len(ids) or ids[index] != id:
                    counts[name] += 1
                    next_level.append(id)
        level = next_level
    return dict(counts.most_common())


def load_failure_groups(db: QueryExecutor, limit: int) -> list[FailureGroup]:
    """Return the `limit` largest groups of archived and retrying tasks."""
    counts: dict[tuple[str, str], dict[str, Count]] = defaultdict(dict)
    for (state, name, error_class), count in count_failures(db).items():
        counts[name, error_class][state] = count
    keys = sorted(counts, key=lambda key: (-sum(c.value for c in counts[key].values()), key))
    groups = []
    for latest in select_latest_failures(db, keys[:limit]):
        by_state = counts[latest.name, latest.error_class]
        archived, retrying = (by_state.get(s, Count(0, False)).value for s in ("archived", "retry"))
        capped = any(count.capped for count in by_state.values())
        fields = latest._asdict()
        groups.append(FailureGroup(**fields, archived=archived, retrying=retrying, capped=capped))
    return groups


def load_queues(db: QueryExecutor, names: list[str]) -> list[QueueInfo]:
    """Return the counts, latency and totals of the queues `names`."""
    counts = count_by_queue(db, names)
    todays_totals = select_todays_totals(db)
    least_recently_updated = select_least_recently_updated(db)
    queues = []
    for name, paused, latency in get_queue_latencies(db, names):
        values = {state: counts[state, name].value for state in State}
        capped = [state for state in State if counts[state, name].capped]
        task_id, age = least_recently_updated.get(name, (None, None))
        totals = todays_totals.get(name, (0, 0))
        queues.append(QueueInfo(name, paused, values, capped, latency, task_id, age, *totals))
    return queues


def load_history(db: QueryExecutor, period: str, queue: str, count: int) -> list[HistoryPoint]:
    """Return the last `count` points of `queue`. `period` is "day" or "minute"."""
    return [
        HistoryPoint(starts_at, t.processed, t.failed, _summarize(t.wait), _summarize(t.run))
        for starts_at, t in select_statistics(db, period, queue, count).items()
    ]


def _summarize(histogram: Histogram) -> Percentiles | None:
    return Percentiles(*compute_percentiles(histogram, (0.5, 0.95, 0.99))) if histogram else None
