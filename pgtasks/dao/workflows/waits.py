"""Waits for the first of some signals and children, or for a timeout (table `waits`).

A task has a row while it is blocked in `wait_for_signal` or `wait_for_any`, and the task's row
lock guards it. The wait's start, each signal, each awaited child's end and the timeout all insert
a request, so whichever commits last causes a check that sees the others.
"""

from collections.abc import Collection
from string.templatelib import Template

from pgtasks.dao.fragments import NOW
from pgtasks.dao.workflows.children import await_started_children
from pgtasks.dao.workflows.requests import RequestKind, insert_requests
from pgtasks.db.statement import SCHEMA, QueryExecutor, Statement, dump_json
from pgtasks.model.outcomes import Waiting
from pgtasks.model.transitions import LockedTaskRow

_TARGETS = t"json_to_recordset(wait.targets) AS target(index integer, signal text, child text)"


def _build_wait_deletion(ids: Template) -> Template:
    """Return common table expressions that delete the waits of the tasks in the array `ids`."""
    return t"""
        wait AS (DELETE FROM {SCHEMA}.waits WHERE task_id = ANY({ids}) RETURNING task_id, targets),
        timeouts AS (
            DELETE FROM {SCHEMA}.task_requests WHERE ctid = ANY(ARRAY(
                SELECT ctid FROM {SCHEMA}.task_requests
                WHERE task_id = ANY(ARRAY(SELECT task_id FROM wait))
                    AND kind = {RequestKind.CHECK.value} AND (due_at > {NOW}) IS TRUE
                FOR UPDATE SKIP LOCKED
            ))
        ), unawaited AS (
            UPDATE {SCHEMA}.links SET is_awaited = false WHERE ctid = ANY(ARRAY(
                SELECT dependency.ctid FROM wait, {_TARGETS}, LATERAL (
                    SELECT ctid FROM {SCHEMA}.links
                    WHERE parent_id = wait.task_id AND key = target.child OFFSET 0
                ) AS dependency
            ))
        )
    """


# A timeout in the past becomes the current time, so that what has already arrived still wins.
_INSERT_WAIT = Statement(t"""
    INSERT INTO {SCHEMA}.waits (task_id, key, targets, blocked_on, timeout_at)
    SELECT $id::bigint, $key::text, $targets::text::json, $blocked_on::text,
        CASE WHEN timeout_at <= {NOW} THEN {NOW} ELSE timeout_at END
    FROM coalesce(to_timestamp($until::float8), {NOW} + $delay::float8 * interval '1 s') timeout_at
    ON CONFLICT (task_id) DO UPDATE SET key = excluded.key, targets = excluded.targets,
        blocked_on = excluded.blocked_on, timeout_at = excluded.timeout_at
""")

# One idempotency key can reach two tasks that a debounce then merges. Each has left a row in
# `signal_keys`, so more keys than unread signals means that one of those signals was received.
_IS_REPEATED = t"""CASE WHEN unread.digest IS NOT NULL THEN (
    SELECT CASE WHEN count(*) > 1 THEN count(*) > (
        SELECT count(*) FROM {SCHEMA}.signals
        WHERE task_id = unread.task_id AND name = unread.name AND digest = unread.digest
    ) END
    FROM {SCHEMA}.signal_keys WHERE task_id = unread.task_id AND digest = unread.digest
) END"""

# The step's result is `[index,value]`, or `[]` for a timeout. What arrived after the timeout is
# ignored, so the result does not depend on when a worker runs this statement.
_STORE_RESULTS = Statement(t"""
    WITH ended AS MATERIALIZED (
        SELECT wait.task_id, wait.key, earliest.* FROM {SCHEMA}.waits wait LEFT JOIN LATERAL (
            SELECT target.*, event.signal_id FROM {_TARGETS}, LATERAL (
                (
                    SELECT id, created_at FROM {SCHEMA}.signals unread
                    WHERE task_id = wait.task_id AND name = target.signal
                        AND ({_IS_REPEATED}) IS NOT TRUE
                    ORDER BY id LIMIT 1
                )
                UNION ALL
                SELECT NULL, finished_at FROM {SCHEMA}.links
                WHERE parent_id = wait.task_id AND key = target.child AND ending IS NOT NULL
            ) AS event(signal_id, occurred_at)
            WHERE (event.occurred_at > wait.timeout_at) IS NOT TRUE
            ORDER BY event.occurred_at, event.signal_id, target.index LIMIT 1
        ) AS earliest ON true
        WHERE wait.task_id = ANY($ids::bigint[])
            AND (earliest.index IS NOT NULL OR wait.timeout_at <= {NOW})
    ), stored AS (
        UPDATE {SCHEMA}.steps step SET name = coalesce(ended.signal, ended.child, ''), result = (
            '[' || concat_ws(',', ended.index, (
                SELECT value FROM {SCHEMA}.signals
                WHERE task_id = ended.task_id AND name = ended.signal AND id = ended.signal_id
            )) || ']'
        )::json
        FROM ended WHERE step.task_id = ANY(ARRAY[ended.task_id]) AND step.key = ended.key
    ), received AS (
        DELETE FROM {SCHEMA}.signals unread USING ended
        WHERE unread.task_id = ANY(ARRAY[ended.task_id]) AND unread.name = ended.signal
            AND unread.id <= ended.signal_id
    ), {_build_wait_deletion(t"ARRAY(SELECT task_id FROM ended)")}
    SELECT task_id FROM ended
""")

_DELETE_WAITS = Statement(t"WITH {_build_wait_deletion(t'$ids::bigint[]')} SELECT")


def insert_wait(tx: QueryExecutor, id: int, waiting: Waiting) -> int:
    """Store the wait of the locked task `id`. Return how many of its children are unfinished."""
    tx.run(
        _INSERT_WAIT,
        id=id,
        key=waiting.key,
        targets=dump_json(waiting.targets),
        blocked_on=waiting.blocked_on,
        delay=waiting.delay,
        until=waiting.until,
    )
    insert_requests(tx, [id])
    child_keys = [target.child for target in waiting.targets if target.child]
    return await_started_children(tx, id, child_keys) if child_keys else 0


def resolve_waits(tx: QueryExecutor, rows: Collection[LockedTaskRow]) -> list[LockedTaskRow]:
    """Delete each wait that has ended, and store its step's result. Return the rows to resume."""
    suspended = {row.id: row for row in rows if row.is_suspended}
    if not suspended:
        return []
    return [suspended[id] for (id,) in tx.run(_STORE_RESULTS, ids=list(suspended))]


def delete_waits(tx: QueryExecutor, rows: Collection[LockedTaskRow]) -> None:
    """Delete the waits of the locked `rows`, which leave the state blocked."""
    if ids := [row.id for row in rows if row.is_suspended]:
        tx.run(_DELETE_WAITS, ids=ids)
