"""Queues. A queue has no row: it exists while it has tasks, is paused or has statistics."""

from typing import NamedTuple

from pgtasks.dao.fair_keys import FAIR_GROUP
from pgtasks.dao.fragments import IN_BROWSE_INDEX, NOW, select_distinct, to_epoch
from pgtasks.dao.inspection.filters import BY_NAME, BY_QUEUE, OLDEST_FIRST, RETAINED_BY_QUEUE
from pgtasks.dao.notifications import wake_workers
from pgtasks.dao.statistics import delete_statistics, select_todays_totals
from pgtasks.db.statement import SCHEMA, QueryExecutor, Statement
from pgtasks.model.task import State

# Index probes for the latencies of all queues together.
_PROBE_BUDGET = 2000

_SELECT_NAMES = Statement(t"""
    SELECT group_queue FROM {BY_QUEUE.list_groups()}
    UNION ALL SELECT group_queue FROM {RETAINED_BY_QUEUE.list_groups()}
    UNION ALL SELECT queue FROM {SCHEMA}.paused_queues
""")

_IS_READY = t"state = 'pending' AND waits_for IS NULL AND queue = group_queue"
_IS_AT_RANK = t"{_IS_READY} AND -priority = ranks.value"

# The oldest pending task is the first of its priority and fair group, or else of its name.
_SELECT_LATENCIES = Statement(t"""
    SELECT group_queue,
    (SELECT true FROM {SCHEMA}.paused_queues WHERE queue = group_queue) IS TRUE, (
        SELECT {to_epoch(t"greatest({NOW}, min(run_at)) - min(run_at)")} FROM ((
            SELECT (
                SELECT run_at FROM {SCHEMA}.tasks
                WHERE {_IS_AT_RANK} AND {FAIR_GROUP} = groups.value ORDER BY run_at, id LIMIT 1
            )
            FROM {select_distinct(t"-priority", _IS_READY, ascending=True)} ranks,
            LATERAL {select_distinct(FAIR_GROUP, _IS_AT_RANK)} groups LIMIT $probes::int
        ) UNION ALL (
            SELECT (SELECT run_at {BY_NAME.group_members} {OLDEST_FIRST} LIMIT 1)
            FROM {BY_NAME.select_values("name")} AS names(group_name) LIMIT $probes::int
        )) AS first_tasks(run_at)
    )
    FROM unnest($queues::text[]) AS queues(group_queue),
    (SELECT 'pending'::{SCHEMA}.task_state) AS pending(group_state)
""")

_SELECT_LEAST_RECENTLY_UPDATED = Statement(t"""
    SELECT DISTINCT ON (queue) queue, id, greatest({to_epoch(t"{NOW} - updated_at")}, 0)
    FROM {SCHEMA}.tasks WHERE state = 'active' AND {IN_BROWSE_INDEX} ORDER BY queue, updated_at, id
""")

_SELECT_PAUSED = Statement(t"SELECT queue FROM {SCHEMA}.paused_queues")
_PAUSE = Statement(
    t"INSERT INTO {SCHEMA}.paused_queues VALUES ($queue::text) ON CONFLICT DO NOTHING"
)
_RESUME = Statement(t"DELETE FROM {SCHEMA}.paused_queues WHERE queue = $queue::text RETURNING 1")


class QueueLatency(NamedTuple):
    """`seconds` is how long the oldest pending task has waited, or None if there is none."""

    queue: str
    paused: bool
    seconds: float | None


def select_queue_names(db: QueryExecutor) -> list[str]:
    """Return the sorted names of the queues that have tasks, a pause or statistics for today."""
    names = {name for (name,) in db.run(_SELECT_NAMES, state=[state.value for state in State])}
    return sorted(names | select_todays_totals(db).keys())


def get_queue_latencies(db: QueryExecutor, queues: list[str]) -> list[QueueLatency]:
    """Return the latency of each of `queues`, with a bounded number of index probes."""
    probes = max(_PROBE_BUDGET // max(len(queues), 1), 5)
    return [QueueLatency(*row) for row in db.run(_SELECT_LATENCIES, queues=queues, probes=probes)]


def select_least_recently_updated(db: QueryExecutor) -> dict[str, tuple[int, float]]:
    """Return by queue the id of the active task with the oldest `updated_at`, and that age."""
    return {queue: (id, seconds) for queue, id, seconds in db.run(_SELECT_LEAST_RECENTLY_UPDATED)}


def select_paused_queues(db: QueryExecutor) -> set[str]:
    """Return the names of the paused queues."""
    return {queue for (queue,) in db.run(_SELECT_PAUSED)}


def pause_queue(db: QueryExecutor, queue: str) -> None:
    """Pause `queue`, unless it is paused already."""
    db.run(_PAUSE, queue=queue)


def resume_queue(db: QueryExecutor, queue: str) -> bool:
    """Resume `queue` and notify its workers. Return whether it was paused."""
    with db.transaction() as tx:
        wake_workers(tx, [queue])
        return bool(tx.run(_RESUME, queue=queue))


def delete_queue_records(db: QueryExecutor, queue: str) -> None:
    """Delete the pause and the statistics of `queue`."""
    with db.transaction() as tx:
        resume_queue(tx, queue)
        delete_statistics(tx, queue)
