"""Deleting finished tasks whose retention has expired.

An index on `finished_at` would slow every completion. But ids increase with `created_at`, and no
task finishes before it is created, so all expired tasks have ids below a bound that bisection
finds. Tasks with their own `retention` option are in other indexes, so that search skips them.
"""

from string.templatelib import Template

from pgtasks.dao.batches import run_batch
from pgtasks.dao.fragments import NOW
from pgtasks.dao.inspection import filters
from pgtasks.dao.inspection.filters import BY_NAME, OLDEST_FIRST, RETAINED_BY_NAME, Index
from pgtasks.dao.quarantine import BatchJob, is_not_quarantined
from pgtasks.dao.retention import (
    RECORD_IS_OUTDATED,
    RetentionDeclaration,
    record_retention,
    select_bounds,
)
from pgtasks.dao.tasks.transition import delete_finished_tasks
from pgtasks.db.statement import MAX_BATCH_ROWS, SCHEMA, QueryExecutor, Statement

# One search supplies many transactions, because it scans every row of an unfinished workflow, and
# every pruned row that awaits a vacuum.
_MAX_TASKS_PER_SEARCH = 40 * MAX_BATCH_ROWS
# Concurrent producers allocate ids slightly out of `created_at` order.
_ID_MARGIN = 1000

_WORKFLOW_IS_FINISHED = t"""(
    family_id IS NULL OR (
        SELECT true FROM {SCHEMA}.tasks member
        WHERE member.family_id = tasks.family_id AND member.finished_at IS NULL LIMIT 1
    ) IS NULL
)"""
_IS_PRUNABLE = t"{_WORKFLOW_IS_FINISHED} AND {is_not_quarantined(BatchJob.PRUNING, t'id')}"


def _select_expired_ids(states: Template, age_column: str, cap_column: str) -> Template:
    """Return a subquery for the ids in `states` that exceed the age or the cap of their name.

    A cap counts the tasks of one queue whose names have that same cap.
    """
    cutoff = t"{NOW} - max_age * interval '1 s'"

    def select_groups(index: Index) -> Template:
        return t"""
            SELECT * FROM unnest(ARRAY[{states}]::{filters.STATE_ARRAY}) AS states(group_state),
            LATERAL {index.select_values("queue")} AS queues(group_queue),
            LATERAL {index.select_values("name")} AS names(group_name)
            WHERE $queues::text[] IS NULL OR group_queue = ANY($queues::text[])
        """

    def select_members(clauses: Template, retained_clauses: Template) -> Template:
        """Return a query for the ids that the clauses select from a group in each index."""
        return t"""
            (SELECT id {BY_NAME.group_members} {clauses}) UNION ALL
            (SELECT id {RETAINED_BY_NAME.group_members} {retained_clauses})
        """

    bounds = select_bounds(t"group_name", t"group_queue", age_column, cap_column)
    newest = t"{filters.NEWEST_FIRST} LIMIT cap + 1"
    prunable = t"AND {_IS_PRUNABLE} {OLDEST_FIRST} LIMIT $limit::integer"
    expired = t"""AND id BETWEEN first_id AND greatest(max_expired_id, max_evicted_id)
        AND (id <= max_evicted_id OR finished_at <= {cutoff})"""
    # Only `first_id` scans the index entries of pruned rows that await a vacuum.
    return t"""(
        WITH RECURSIVE groups AS MATERIALIZED (
            SELECT *, (SELECT id {BY_NAME.group_members} {OLDEST_FIRST} LIMIT 1) AS first_id
            FROM ({select_groups(BY_NAME)} UNION {select_groups(RETAINED_BY_NAME)}) AS used,
            LATERAL {bounds} AS bounds(max_age, cap)
            WHERE max_age IS NOT NULL OR cap IS NOT NULL
        ), bisection(max_age, low, high) AS (
            SELECT max_age, min(first_id), (SELECT id FROM {SCHEMA}.tasks ORDER BY id DESC LIMIT 1)
            FROM groups WHERE max_age IS NOT NULL GROUP BY max_age
            UNION ALL
            SELECT max_age,
                CASE WHEN old THEN middle ELSE low END, CASE WHEN old THEN high ELSE middle END
            FROM bisection, LATERAL (SELECT low + (high - low) / 2) AS midpoint(middle), LATERAL (
                SELECT created_at <= {cutoff} FROM {SCHEMA}.tasks WHERE id >= middle
                ORDER BY id LIMIT 1
            ) AS probe(old)
            WHERE high - low > {_ID_MARGIN}
        ), expirations AS MATERIALIZED (
            SELECT max_age, min(high) + {_ID_MARGIN} AS max_expired_id
            FROM bisection GROUP BY max_age
        ), evictions AS MATERIALIZED (
            SELECT *, (
                SELECT id FROM groups, LATERAL ({select_members(newest, newest)}) AS member
                WHERE (group_queue, cap) = (capped.group_queue, capped.cap)
                ORDER BY id DESC OFFSET capped.cap LIMIT 1
            ) AS max_evicted_id
            FROM (SELECT DISTINCT group_queue, cap FROM groups WHERE cap IS NOT NULL) AS capped
        )
        SELECT id FROM groups LEFT JOIN expirations USING (max_age)
        LEFT JOIN evictions USING (group_queue, cap), LATERAL (
            {select_members(t"{expired} {prunable}", t"AND id <= max_evicted_id {prunable}")}
            OFFSET 0
        ) AS expired_ids LIMIT $limit::integer
    )"""


_EXPIRED_KEYS = t"""FROM {SCHEMA}.unique_keys
    WHERE expires_at <= {NOW} AND {is_not_quarantined(BatchJob.KEY_PRUNING, t"key")}"""

_SELECT_EXPIRED = Statement(t"""
    SELECT {RECORD_IS_OUTDATED}, {NOW}, EXISTS (SELECT {_EXPIRED_KEYS}),
        ARRAY{_select_expired_ids(t"'completed'", "completed", "max_completed")},
        ARRAY{_select_expired_ids(t"'archived', 'cancelled'", "archived", "max_archived")},
        ARRAY(
            SELECT id FROM {SCHEMA}.tasks
            WHERE state = 'completed' AND keep_until <= {NOW} AND {_IS_PRUNABLE}
            ORDER BY keep_until LIMIT $limit::integer
        )
""")

# A task that was revived after the search is unfinished, or finished after `$searched_at`.
_LOCK_EXPIRED = Statement(t"""
    SELECT id FROM {SCHEMA}.tasks
    WHERE id = ANY($ids::bigint[]) AND finished_at <= $searched_at::timestamptz
        AND {_WORKFLOW_IS_FINISHED}
    FOR UPDATE SKIP LOCKED
""")

_SELECT_EXPIRED_KEYS = Statement(t"SELECT key {_EXPIRED_KEYS} LIMIT {MAX_BATCH_ROWS}")

_DELETE_EXPIRED_KEYS = Statement(t"""
    DELETE FROM {SCHEMA}.unique_keys WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM {SCHEMA}.unique_keys
        WHERE key = ANY($keys::text[]) AND (expires_at <= {NOW}) IS TRUE FOR UPDATE SKIP LOCKED
    )) RETURNING 1
""")


def prune_tasks(
    db: QueryExecutor,
    declaration: RetentionDeclaration,
    queues: list[str] | None = None,
    limit: int = _MAX_TASKS_PER_SEARCH,
) -> bool:
    """Delete a bounded batch of expired tasks and unique keys. Return whether more may remain.

    The retention on record, with `declaration`, applies to `queues`, or to all if that is None. A
    task's own `retention` option applies in any queue. Locked rows and members of unfinished
    workflows are skipped.
    """
    params = {**declaration.params, "limit": limit, "queues": queues}
    [(is_outdated, searched_at, has_expired_keys, *id_lists)] = db.run(_SELECT_EXPIRED, **params)
    if is_outdated:
        record_retention(db, declaration)
        [(_, searched_at, has_expired_keys, *id_lists)] = db.run(_SELECT_EXPIRED, **params)

    def delete_expired_tasks(tx: QueryExecutor, ids: list[int]) -> list[int]:
        locked_ids = [id for (id,) in tx.run(_LOCK_EXPIRED, ids=ids, searched_at=searched_at)]
        delete_finished_tasks(tx, locked_ids)
        return locked_ids

    has_more = has_expired_keys and _prune_unique_keys(db)
    for expired_ids in id_lists:
        report = run_batch(db, BatchJob.PRUNING, sorted(expired_ids), delete_expired_tasks)
        is_unfinished = len(expired_ids) == limit or len(report.retry_delays) > len(report.failures)
        has_more = has_more or (is_unfinished and report.results)
    return bool(has_more)


def _prune_unique_keys(db: QueryExecutor) -> bool:
    keys = [key for (key,) in db.run(_SELECT_EXPIRED_KEYS)]
    report = run_batch(
        db, BatchJob.KEY_PRUNING, keys, lambda tx, batch: tx.run(_DELETE_EXPIRED_KEYS, keys=batch)
    )
    return len(keys) == MAX_BATCH_ROWS and bool(report.results)
