"""Wait queues: the order of the tasks that are blocked on a key.

A limit has one wait queue for each target, which is a queue and a task name, and for each set of
limits. A target is unserviceable while its queue is paused or no running worker accepts its tasks.
Its tasks may hold a limit only while no serviceable target has a blocked task.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from itertools import starmap

from pgtasks.dao.fair_keys import FAIR_GROUP, select_next_groups
from pgtasks.dao.flow_control.requests import insert_requests_for_all_keys
from pgtasks.dao.fragments import NOW, WORKER_IS_ALIVE, has_key_kind
from pgtasks.dao.quarantine import BatchJob, is_not_quarantined
from pgtasks.db.statement import SCHEMA, QueryExecutor, Statement, dump_json
from pgtasks.model.admission import Candidate, GroupRange, WaitQueue
from pgtasks.model.keys import KeyKind

MAX_WAIT_QUEUES = 64

WAITS_FOR_LIMIT = has_key_kind(t"waits_for", KeyKind.LIMIT)
TARGET = t"queue || ',' || name"
_HAS_SEVERAL_LIMITS = has_key_kind(t"gates[cardinality(gates) - 1]", KeyKind.LIMIT)
_LIMIT_KEYS = t"""CASE
    WHEN {has_key_kind(t"gates[1]", KeyKind.LIMIT)} THEN gates
    WHEN {has_key_kind(t"gates[2]", KeyKind.LIMIT)} THEN gates[2:] ELSE gates[3:]
END"""
# The index orders each key's tasks by three expressions, which vary only for limits, and by id.
WAIT_QUEUE = t"""CASE WHEN {WAITS_FOR_LIMIT} THEN {TARGET} || CASE
    WHEN {_HAS_SEVERAL_LIMITS} THEN chr(10) || hash_array_extended({_LIMIT_KEYS}, 0)::text ELSE ''
END ELSE '' END"""
_NEGATED_PRIORITY = t"CASE WHEN {WAITS_FOR_LIMIT} THEN -priority ELSE 0 END"
_GROUP = t"CASE WHEN {WAITS_FOR_LIMIT} THEN {FAIR_GROUP} ELSE '' END"
WAIT_ORDER = t"{WAIT_QUEUE}, {_NEGATED_PRIORITY}, {_GROUP}"
REVERSE_WAIT_ORDER = t"{WAIT_QUEUE} DESC, {_NEGATED_PRIORITY} DESC, {_GROUP} DESC"

_MAY_CHANGE = is_not_quarantined(BatchJob.TASK_ADMISSION, t"id")

# A loose index scan for each key.
_SELECT_WAIT_QUEUES = Statement(t"""
    WITH RECURSIVE scan(key, wait_queue, position) AS (
        SELECT key, value COLLATE "C", 0 FROM json_each_text($cursors::text::json)
        UNION ALL
        SELECT key, (
            SELECT {WAIT_QUEUE} FROM {SCHEMA}.tasks
            WHERE waits_for = scan.key AND state = 'blocked' AND {WAIT_QUEUE} > scan.wait_queue
            ORDER BY 1 LIMIT 1
        ), position + 1
        FROM scan WHERE wait_queue IS NOT NULL AND position < {MAX_WAIT_QUEUES}
    )
    SELECT key, wait_queue FROM scan WHERE wait_queue IS NOT NULL AND position > 0
""")

_IN_WAIT_QUEUE = t"""waits_for = request.key AND state = 'blocked'
    AND {WAIT_QUEUE} = request.wait_queue AND {_MAY_CHANGE}"""
_CANDIDATE_COLUMNS = t"""{_NEGATED_PRIORITY}, id, request.wait_queue_index,
    CASE WHEN {_HAS_SEVERAL_LIMITS} THEN gates END, costs, fair_key"""

_SELECT_CANDIDATES = Statement(t"""
    SELECT candidate.* FROM (
        SELECT key, name, quota, position::integer - 1 FROM ROWS FROM (
            json_to_recordset($wait_queues::text::json) AS (key text, name text, quota integer)
        ) WITH ORDINALITY AS numbered(key, name, quota, position)
    ) AS request(key, wait_queue, quota, wait_queue_index), LATERAL (
        SELECT {_CANDIDATE_COLUMNS} FROM {SCHEMA}.tasks WHERE {_IN_WAIT_QUEUE}
        ORDER BY 1, {_GROUP}, id LIMIT request.quota
    ) AS candidate
""")

_RANGES = t"""json_to_recordset($ranges::text::json) AS request(
    wait_queue_index integer, key text, wait_queue text, rank integer, "group" text, count integer
)"""
_IN_RANGE = t"{_IN_WAIT_QUEUE} AND {_NEGATED_PRIORITY} = request.rank"
# No key has a control character, so the first group below `start` is the range's own.
_NEXT_GROUPS = select_next_groups(
    _IN_RANGE, _GROUP, t"id DESC", start=t"request.group || chr(1)", limit=t"request.count"
)
_SELECT_GROUPS = Statement(t"""
    SELECT wait_queue_index, name, weight FROM {_RANGES}, LATERAL ({_NEXT_GROUPS}) AS blocked
""")
# With `=` on the group, the order would be by id alone, which the primary key also has.
_SELECT_GROUP_CANDIDATES = Statement(t"""
    SELECT candidate.* FROM {_RANGES}, LATERAL (
        SELECT {_CANDIDATE_COLUMNS} FROM {SCHEMA}.tasks
        WHERE {_IN_RANGE} AND {_GROUP} BETWEEN request.group AND request.group
        ORDER BY {_GROUP}, id LIMIT request.count
    ) AS candidate
""")

_SELECT_SERVICEABLE = Statement(t"""
    SELECT target
    FROM unnest($targets::text[]) AS target, split_part(target, ',', 1) AS queue_name
    WHERE NOT EXISTS (SELECT FROM {SCHEMA}.paused_queues WHERE queue = queue_name) AND EXISTS (
        SELECT FROM {SCHEMA}.workers WHERE {WORKER_IS_ALIVE} AND status = 'running'
            AND (queues IS NULL OR queue_name = ANY(queues))
            AND (names IS NULL OR substr(target, length(queue_name) + 2) = ANY(names))
    )
""")

_BLOCK_TASKS = Statement(t"""
    WITH locked AS MATERIALIZED (
        SELECT target.value AS limit_key, (
            SELECT ctid FROM {SCHEMA}.tasks
            WHERE id = target.key::bigint AND target.value = ANY(gates) AND {_MAY_CHANGE}
                AND state::text = $state::text AND coalesce({WAITS_FOR_LIMIT}, true)
            FOR UPDATE SKIP LOCKED
        ) AS row_id
        FROM json_each_text($keys::text::json) AS target
    ), updated AS (
        UPDATE {SCHEMA}.tasks t SET state = 'blocked', waits_for = limit_key, updated_at = {NOW}
        FROM locked WHERE t.ctid = row_id
        RETURNING id, queue, priority, options,
            CASE WHEN $state::text = 'pending' THEN gates ELSE ARRAY[waits_for] END AS gates
    ), requested AS ({insert_requests_for_all_keys(t"updated")})
    SELECT id FROM updated
""")


def get_target(wait_queue: str) -> str:
    """Return the queue and the task name of `wait_queue`."""
    return wait_queue.partition("\n")[0]


def select_wait_queues(tx: QueryExecutor, cursors: Mapping[str, str]) -> dict[str, list[str]]:
    """Return up to `MAX_WAIT_QUEUES` non-empty wait queues after the cursor of each limit key."""
    wait_queues: dict[str, list[str]] = defaultdict(list)
    for key, name in tx.run(_SELECT_WAIT_QUEUES, cursors=dump_json(cursors)) if cursors else ():
        wait_queues[key].append(name)
    return wait_queues


def select_candidates(tx: QueryExecutor, wait_queues: list[WaitQueue]) -> list[Candidate]:
    """Return the first tasks of each wait queue, without locking them."""
    rows = tx.run(_SELECT_CANDIDATES, wait_queues=dump_json(wait_queues)) if wait_queues else []
    return list(starmap(Candidate, rows))


def select_blocked_groups(
    tx: QueryExecutor, ranges: list[GroupRange]
) -> dict[int, dict[str, float]]:
    """Return by wait queue index the weights of the next fair groups, from each range's own on."""
    weights: dict[int, dict[str, float]] = defaultdict(dict)
    for index, group, weight in tx.run(_SELECT_GROUPS, ranges=dump_json(ranges)) if ranges else ():
        weights[index][group] = weight
    return weights


def select_group_candidates(tx: QueryExecutor, ranges: list[GroupRange]) -> list[Candidate]:
    """Return the first tasks of each range's fair group, without locking them."""
    rows = tx.run(_SELECT_GROUP_CANDIDATES, ranges=dump_json(ranges)) if ranges else []
    return list(starmap(Candidate, rows))


def select_serviceable_targets(tx: QueryExecutor, targets: Collection[str]) -> set[str]:
    """Return those of `targets` whose tasks a worker can claim now."""
    rows = tx.run(_SELECT_SERVICEABLE, targets=list(targets)) if targets else []
    return {target for (target,) in rows}


def revoke_admission(tx: QueryExecutor, keys_by_id: Mapping[int, str]) -> set[int]:
    """pending -> blocked on the given limit key, unless claimed or locked. Return the ids."""
    return _block_tasks(tx, keys_by_id, "pending")


def move_blocked_tasks(tx: QueryExecutor, keys_by_id: Mapping[int, str]) -> set[int]:
    """blocked on a limit -> blocked on the given limit key, unless locked. Return the ids."""
    return _block_tasks(tx, keys_by_id, "blocked")


def _block_tasks(tx: QueryExecutor, keys_by_id: Mapping[int, str], state: str) -> set[int]:
    rows = tx.run(_BLOCK_TASKS, keys=dump_json(keys_by_id), state=state) if keys_by_id else []
    return {id for (id,) in rows}
