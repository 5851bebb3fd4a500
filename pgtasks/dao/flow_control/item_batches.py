"""Admission at batch keys: one leader for each batch that is full or has waited long enough.

A leader holds its key until its worker has claimed the other items. Meanwhile it stands for the
first `size - 1` blocked items. No item is assigned to it, so a cancelled leader strands nothing.
"""

from collections.abc import Collection

import msgspec

from pgtasks.dao.flow_control.requests import insert_requests_for_blocked, schedule_requests
from pgtasks.dao.flow_control.wait_queues import WAIT_ORDER, WAITS_FOR_LIMIT
from pgtasks.dao.fragments import NOW, choose_waiting_state, notify_workers, to_epoch
from pgtasks.dao.quarantine import BatchJob, is_not_quarantined
from pgtasks.dao.tasks.lock import raise_if_skipped
from pgtasks.dao.workflows.requests import has_no_cancel_request
from pgtasks.db.statement import SCHEMA, QueryExecutor, Statement, dump_json
from pgtasks.model.admission import RETRY_DELAY
from pgtasks.model.item_batches import BatchKey

# A key admits leaders ahead of the workers for about this many items, and one admission reads about
# this many in all. It reads one batch of each key at least.
_LOOKAHEAD_ITEMS = 2000
_MAX_ADMISSION_ITEMS = 20_000
_MAX_LEADERS = 100
# Marks the one request of a key that is due at the end of `max_wait`.
_TIMER_PRIORITY = -1
_TIMER_MARGIN = 0.001

MAY_JOIN_BATCH = t"""{is_not_quarantined(BatchJob.TASK_ADMISSION, t"id")}
    AND {is_not_quarantined(BatchJob.CLAIM, t"id")} AND {has_no_cancel_request(t"id")}"""

_KEYS = t"ARRAY(SELECT json_array_elements_text($keys::text::json))"

_RELEASE_LEADERS = Statement(t"""
    DELETE FROM {SCHEMA}.key_holders holder WHERE key = ANY({_KEYS}) AND (
        SELECT holder.key = ANY(gates) AND {MAY_JOIN_BATCH}
            AND (state IN ('pending', 'active') OR (state = 'blocked' AND {WAITS_FOR_LIMIT}))
        FROM {SCHEMA}.tasks WHERE id = holder.task_id
    ) IS NOT TRUE
""")

# Divides the items that no leader stands for into batches. Returns the first id of each batch and,
# if the last one is partial, the seconds that its oldest item has waited and that item's due time.
# It waits until half of the leaders are gone, so that it skips no more items than it divides.
_SELECT_BATCHES = Statement(t"""
    SELECT request.key, first_ids, {to_epoch(t"{NOW} - oldest")}, {to_epoch(t"oldest")}
    FROM json_to_recordset($requests::text::json) AS request(key text, size integer, quota integer),
    LATERAL (SELECT count(*) FROM {SCHEMA}.key_holders WHERE key = request.key) AS leaders(total),
    LATERAL (
        SELECT array_agg(id) FILTER (WHERE mod(position, request.size) = 0) AS first_ids,
            array_agg(run_at) AS due_times, count(*)::integer / request.size AS full_count
        FROM (
            SELECT id, run_at, row_number() OVER () - 1 AS position FROM (
                SELECT id, run_at FROM {SCHEMA}.tasks
                WHERE waits_for = request.key AND state = 'blocked' AND {MAY_JOIN_BATCH}
                ORDER BY {WAIT_ORDER}, id OFFSET leaders.total * (request.size - 1)
                LIMIT CASE WHEN leaders.total * 2 > request.quota THEN 0
                    ELSE (request.quota - leaders.total) * request.size
                END
            ) AS waiting
        ) AS numbered
    ) AS batches,
    LATERAL (
        SELECT min(due_at) FROM unnest(due_times[full_count * request.size + 1:]) AS due_at
    ) AS partial_batch(oldest)
    WHERE first_ids IS NOT NULL
""")

_NEXT_KEY = t"gates[array_position(gates, waits_for) + 1]"

# Returns the locked ids, and then each queue with its admitted ids.
# `run_at` stays, so that a leader which is released does not wait for `max_wait` again.
_ADMIT_LEADERS = Statement(t"""
    WITH locked AS MATERIALIZED (
        SELECT leader.key::bigint AS leader_id, (
            SELECT ctid FROM {SCHEMA}.tasks WHERE id = leader.key::bigint
                AND state::text = 'blocked' AND waits_for IS NOT DISTINCT FROM leader.value
            FOR UPDATE SKIP LOCKED
        ) AS row_id
        FROM json_each_text($keys::text::json) AS leader
    ), admitted AS (
        UPDATE {SCHEMA}.tasks t SET waits_for = {_NEXT_KEY}, updated_at = {NOW},
            state = {choose_waiting_state(NOW, _NEXT_KEY, t"gates")}
        WHERE t.ctid = ANY(ARRAY(SELECT row_id FROM locked))
        RETURNING id, queue, priority, state, waits_for, gates, options
    ), held AS (
        INSERT INTO {SCHEMA}.key_holders (key, task_id, admitted_at)
        SELECT (SELECT $keys::text::jsonb) ->> id::text, id, {to_epoch(NOW)} FROM admitted
        ON CONFLICT DO NOTHING
    ), requested AS ({insert_requests_for_blocked(t"admitted")})
    SELECT NULL, ARRAY(SELECT leader_id FROM locked WHERE row_id IS NOT NULL), NULL
    UNION ALL
    SELECT queue, array_agg(id), {notify_workers(t"queue")} FROM admitted GROUP BY queue
""")

_SET_TIMERS = Statement(t"""
    WITH timers AS MATERIALIZED (
        SELECT key, to_timestamp(value::float8) AS due_at FROM json_each_text($times::text::json)
    ), stored AS MATERIALIZED (
        SELECT timers.key, row_id, timer.due_at IS NOT DISTINCT FROM timers.due_at AS is_current
        FROM timers LEFT JOIN LATERAL (
            SELECT ctid AS row_id, due_at FROM {SCHEMA}.knocks
            WHERE queue = '' AND priority = {_TIMER_PRIORITY} AND key = timers.key COLLATE "C"
            ORDER BY due_at DESC LIMIT 1
        ) AS timer ON true
    ), deleted AS (
        DELETE FROM {SCHEMA}.knocks
        WHERE ctid = ANY(ARRAY(SELECT row_id FROM stored WHERE NOT is_current))
    )
    INSERT INTO {SCHEMA}.knocks (key, due_at, priority)
    SELECT key, due_at, {_TIMER_PRIORITY} FROM timers
    WHERE due_at IS NOT NULL AND key NOT IN (SELECT key FROM stored WHERE is_current)
""")


class _Request(msgspec.Struct, frozen=True, gc=False):
    key: str
    size: int
    # The maximum number of leaders.
    quota: int


def admit_at_batch_keys(
    tx: QueryExecutor, keys: Collection[str], keys_by_id: dict[int, str]
) -> set[str]:
    """blocked -> pending or blocked on a limit, for the leaders of the locked batch `keys`.

    Add each leader to `keys_by_id` before changing it. Return the queues of the admitted tasks.
    """
    parsed = {key: BatchKey.parse(key) for key in keys}
    item_count = min(_LOOKAHEAD_ITEMS, _MAX_ADMISSION_ITEMS // len(keys))
    requests = [
        _Request(key, parsed[key].size, min(max(item_count // parsed[key].size, 1), _MAX_LEADERS))
        for key in keys
    ]
    tx.run(_RELEASE_LEADERS, keys=dump_json(keys))
    leaders: dict[int, str] = {}
    timers: dict[str, float | None] = dict.fromkeys(keys)
    for key, ids, waited, oldest in tx.run(_SELECT_BATCHES, requests=dump_json(requests)):
        if waited is not None and waited < parsed[key].wait:
            timers[key] = oldest + parsed[key].wait + _TIMER_MARGIN
            ids.pop()
        leaders |= dict.fromkeys(ids, key)
    tx.run(_SET_TIMERS, times=dump_json(timers))
    keys_by_id |= leaders
    return admit_leaders(tx, leaders)


def admit_leaders(tx: QueryExecutor, keys_by_id: dict[int, str]) -> set[str]:
    """Admit each task that is still blocked on its key. The key of a locked one is retried."""
    if not keys_by_id:
        return set()
    (_, locked_ids, _), *rows = tx.run(_ADMIT_LEADERS, keys=dump_json(keys_by_id), notify=tx.notify)
    raise_if_skipped(tx, locked_ids, (id for _, ids, _ in rows for id in ids))
    schedule_requests(tx, {(keys_by_id[id], RETRY_DELAY) for id in keys_by_id.keys() - locked_ids})
    return {queue for queue, _, _ in rows}
