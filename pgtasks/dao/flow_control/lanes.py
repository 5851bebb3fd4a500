"""Admission at exclusive keys, which have one holder: lanes and debounce keys."""

from collections.abc import Collection

from pgtasks.dao.flow_control.debounce import apply_max_waits
from pgtasks.dao.flow_control.requests import insert_requests_for_blocked, schedule_requests
from pgtasks.dao.flow_control.wait_queues import REVERSE_WAIT_ORDER, WAIT_ORDER
from pgtasks.dao.fragments import (
    NOW,
    WORKER_IS_ALIVE,
    choose_waiting_state,
    has_key_kind,
    notify_workers,
    to_epoch,
)
from pgtasks.dao.quarantine import BatchJob
from pgtasks.dao.tasks import resolve
from pgtasks.dao.tasks.lock import try_lock_tasks
from pgtasks.dao.tasks.transition import replace_duplicates
from pgtasks.db.statement import MAX_BATCH_ROWS, SCHEMA, QueryExecutor, Statement, dump_json
from pgtasks.model.admission import RETRY_DELAY
from pgtasks.model.keys import KeyKind

_MAX_DUPLICATES = 1000

_KEYS = t"json_array_elements_text($keys::text::json) AS requested(key)"

_SELECT_DUPLICATES = Statement(t"""
    SELECT requested.key, duplicate.id
    FROM {_KEYS}, unnest(ARRAY['scheduled', 'blocked']::{SCHEMA}.task_state[]) AS states(state),
    LATERAL (
        SELECT id FROM {SCHEMA}.tasks WHERE waits_for = requested.key AND state = states.state
        ORDER BY {REVERSE_WAIT_ORDER}, id DESC LIMIT $limit::integer
    ) AS duplicate
""")

# Returns the keys whose holder is unfinished, and has not been revived to wait for them again.
_RELEASE_HOLDERS = Statement(t"""
    WITH holders AS MATERIALIZED (
        SELECT requested.key, holder.ctid AS row_id, (
            SELECT finished_at IS NULL AND (
                array_position(gates, waits_for) <= array_position(gates, requested.key)
            ) IS NOT TRUE
            FROM {SCHEMA}.tasks WHERE id = holder.task_id
        ) IS TRUE AS is_holding
        FROM {_KEYS}, LATERAL (
            SELECT ctid, task_id FROM {SCHEMA}.key_holders WHERE key = requested.key
            ORDER BY is_started DESC, task_id DESC LIMIT 1
        ) AS holder
    ), released AS (
        DELETE FROM {SCHEMA}.key_holders
        WHERE ctid = ANY(ARRAY(SELECT row_id FROM holders WHERE NOT is_holding))
    )
    SELECT key FROM holders WHERE is_holding
""")

_FAILED_RESOLUTIONS = t"""{SCHEMA}.quarantine
    WHERE job = {BatchJob.RESOLUTION.value} AND lane_key IS NOT NULL"""

# For each name that can be resolved: its first unresolved task, and the prefix of the lanes that
# the name's decorator can give. A name that has no declaration on record may give any lane.
_UNRESOLVED_NAMES = t"""
    SELECT {resolve.UNRESOLVED_NAME} AS task_name, coalesce(
        (
            SELECT coalesce(lane_prefix, 'none') FROM {SCHEMA}.declared_keys
            WHERE name = {resolve.UNRESOLVED_NAME}
        ),
        {KeyKind.LANE.value}
    ) AS lane_prefix, (
        SELECT id FROM {SCHEMA}.tasks WHERE waits_for = unresolved.value AND state = 'pending'
            AND (SELECT true FROM {_FAILED_RESOLUTIONS} AND item = id::text COLLATE "C") IS NULL
        ORDER BY {WAIT_ORDER}, id LIMIT 1
    ) AS first_id
    FROM {resolve.ALL_UNRESOLVED_KEYS} AS unresolved
    WHERE {resolve.UNRESOLVED_NAME} = ANY($names::text[]) OR EXISTS (
        SELECT FROM {SCHEMA}.workers
        WHERE {WORKER_IS_ALIVE} AND {resolve.UNRESOLVED_NAME} = ANY(names)
    )
"""

_FAILED_LANES = t"""
    SELECT lane_key, item::bigint AS failed_id FROM {_FAILED_RESOLUTIONS}
    AND (SELECT {resolve.IN_UNRESOLVED_INDEX} FROM {SCHEMA}.tasks WHERE id = item::bigint)
"""

# Whether an unresolved task with a lower id than `head` may belong to the lane.
_HAS_UNRESOLVED_PREDECESSOR = t"""{has_key_kind(t"requested.key", KeyKind.LANE)} AND (
    SELECT true FROM unresolved_names
    WHERE (requested.key ^@ lane_prefix AND first_id < head.id) OR (
        SELECT true FROM {SCHEMA}.tasks
        WHERE {resolve.IN_UNRESOLVED_INDEX} AND name = task_name
            AND {resolve.EXPLICIT_LANE} = requested.key AND id < head.id
        ORDER BY queue, priority, id LIMIT 1
    ) OR (
        SELECT true FROM failed_lanes WHERE lane_key = requested.key AND failed_id < head.id LIMIT 1
    )
    LIMIT 1
) IS NOT NULL"""

_NEXT_KEY = t"gates[array_position(gates, waits_for) + 1]"

# No task overtakes a head that is locked or has an unresolved predecessor: its key is retried.
_ADMIT_HEADS = Statement(t"""
    WITH unresolved_names AS MATERIALIZED ({_UNRESOLVED_NAMES}),
    failed_lanes AS MATERIALIZED ({_FAILED_LANES}), heads AS MATERIALIZED (
        SELECT requested.key, CASE WHEN NOT ({_HAS_UNRESOLVED_PREDECESSOR}) THEN (
            SELECT ctid FROM {SCHEMA}.tasks
            WHERE ctid = head.ctid AND waits_for IS NOT DISTINCT FROM requested.key
            FOR UPDATE SKIP LOCKED
        ) END AS row_id
        FROM {_KEYS}, LATERAL (
            SELECT id, ctid FROM {SCHEMA}.tasks
            WHERE waits_for = requested.key AND state = 'blocked'
            ORDER BY {WAIT_ORDER}, id LIMIT 1
        ) AS head
    ), admitted AS (
        UPDATE {SCHEMA}.tasks SET waits_for = {_NEXT_KEY}, run_at = {NOW}, updated_at = {NOW},
            state = {choose_waiting_state(NOW, _NEXT_KEY, t"gates")}
        WHERE ctid = ANY(ARRAY(SELECT row_id FROM heads))
        RETURNING id, queue, priority, state, waits_for, gates, options,
            gates[coalesce(array_position(gates, waits_for) - 1, cardinality(gates))] AS held_key
    ), held AS (
        INSERT INTO {SCHEMA}.key_holders (key, task_id, admitted_at)
        SELECT held_key, id, {to_epoch(NOW)} FROM admitted
    ), retried AS (
        INSERT INTO {SCHEMA}.knocks (key, due_at)
        SELECT key, {NOW} + {RETRY_DELAY} * interval '1 s' FROM (
            SELECT key COLLATE "C" FROM heads EXCEPT SELECT held_key FROM admitted
        ) AS unadmitted
    ), requested_next AS ({insert_requests_for_blocked(t"admitted")})
    SELECT queue, {notify_workers(t"queue")} FROM admitted GROUP BY queue
""")


def admit_at_exclusive_keys(
    tx: QueryExecutor, keys: set[str], known_names: Collection[str]
) -> set[str]:
    """blocked -> pending or blocked on the next key, for the first task of each locked, free key.

    Return the queues of the admitted tasks.
    """
    retry_delays = _delete_duplicates(tx, list(filter(KeyKind.DEBOUNCE.matches, keys)))
    schedule_requests(tx, retry_delays.items())
    held_keys = {key for (key,) in tx.run(_RELEASE_HOLDERS, keys=dump_json(keys))}
    if not (free_keys := sorted(keys - held_keys - retry_delays.keys())):
        return set()
    rows = tx.run(_ADMIT_HEADS, keys=dump_json(free_keys), names=[*known_names], notify=tx.notify)
    return {queue for queue, _ in rows}


def _delete_duplicates(tx: QueryExecutor, debounce_keys: list[str]) -> dict[str, float]:
    """Delete all but the newest waiting task of each key. Return delays for unfinished keys."""
    if not debounce_keys:
        return {}
    limit = min(max(MAX_BATCH_ROWS // len(debounce_keys), 3), _MAX_DUPLICATES)
    ids_by_key: dict[str, list[int]] = {}
    for key, id in tx.run(_SELECT_DUPLICATES, keys=dump_json(debounce_keys), limit=limit):
        ids_by_key.setdefault(key, []).append(id)
    ids_by_key = {key: sorted(ids) for key, ids in ids_by_key.items() if len(ids) > 1}
    rows, _ = try_lock_tasks(tx, [id for ids in ids_by_key.values() for id in ids])
    duplicates, retry_delays = [], dict[str, float]()
    for key, ids in ids_by_key.items():
        waiting = [rows[id] for id in ids if id in rows and rows[id].waits_for == key]
        if waiting and waiting[-1].id == ids[-1]:
            duplicates += [(row, ids[-1]) for row in waiting[:-1]]
        if len(waiting) < len(ids):
            retry_delays[key] = RETRY_DELAY
        elif len(ids) >= limit:
            retry_delays[key] = 0
    apply_max_waits(tx, rows, duplicates)
    replace_duplicates(tx, duplicates)
    return retry_delays
