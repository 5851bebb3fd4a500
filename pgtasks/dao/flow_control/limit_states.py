"""Reading and writing the state of limits: the tables `gates` and `key_holders`."""

from collections.abc import Collection
from itertools import starmap
from string.templatelib import Template

from pgtasks.dao.flow_control.wait_queues import TARGET
from pgtasks.dao.fragments import NOW, WORKER_IS_ALIVE, to_epoch
from pgtasks.db.statement import SCHEMA, QueryExecutor, Statement, dump_json, join_sql
from pgtasks.model.admission import START_WINDOW_SECONDS, Holder, LimitOverride, LimitState

_STATE_COLUMNS = join_sql(t", ", (t"{name:i}" for name in LimitState.__struct_fields__))
_NEW_VALUES = join_sql(t", ", (t"excluded.{name:i}" for name in LimitState.__struct_fields__))
_HAS_KEY = t"key = ANY(ARRAY(SELECT json_array_elements_text($keys::text::json)))"

_SELECT_TIME_AND_SLOTS = Statement(t"""
    SELECT {to_epoch(NOW)}, coalesce(sum(concurrency), 0) FROM {SCHEMA}.workers
    WHERE {WORKER_IS_ALIVE}
""")

_SELECT_STATES = Statement(t"SELECT {_STATE_COLUMNS} FROM {SCHEMA}.gates WHERE {_HAS_KEY}")

_SELECT_OVERRIDES = Statement(t"""
    SELECT key, concurrency, rate, per, {to_epoch(t"paused_until")} FROM {SCHEMA}.limit_overrides
    WHERE (SELECT true FROM {SCHEMA}.limit_overrides LIMIT 1) AND {_HAS_KEY}
""")


def _build_check_statement(requests: Template, clauses: Template) -> Statement:
    """The statement returns `Holder` rows, and deletes those whose task is no longer admitted.

    `latest_start` is an upper bound of the handler's start time, so that a rate is never exceeded.
    """
    start_bound = t"{to_epoch(t'started_at')} + {START_WINDOW_SECONDS}::float8"
    return Statement(t"""
        WITH holders AS MATERIALIZED (
            SELECT holder.*, task.* FROM {requests}, LATERAL (
                SELECT ctid AS row_id, key, task_id, cost, is_started, admitted_at
                FROM {SCHEMA}.key_holders WHERE key = request.key {clauses}
            ) AS holder LEFT JOIN LATERAL (
                SELECT state = 'active' OR (state = 'pending' AND waits_for IS NULL) AS is_holding,
                    CASE WHEN state = 'pending' THEN {TARGET} END AS target,
                    CASE
                        WHEN state = 'active' THEN {start_bound}
                        WHEN {to_epoch(t"started_at")} >= holder.admitted_at
                        THEN least({start_bound}, {to_epoch(t"updated_at")})
                    END AS latest_start
                FROM {SCHEMA}.tasks WHERE id = holder.task_id OFFSET 0
            ) AS task ON true
        ), released AS (
            DELETE FROM {SCHEMA}.key_holders
            WHERE ctid = ANY(ARRAY(SELECT row_id FROM holders WHERE is_holding IS NOT TRUE))
        )
        SELECT key, task_id, cost, is_started, is_holding, target, latest_start FROM holders
    """)


_CHECK_FIRST_HOLDERS = _build_check_statement(
    t"json_array_elements_text($keys::text::json) AS request(key)",
    t"""AND is_started BETWEEN $min_started::boolean AND $max_started::boolean
    ORDER BY is_started, task_id LIMIT $limit::integer""",
)
# Both values of `is_started` are probed, because it precedes `task_id` in the index.
_PAIRS = t"""(
    SELECT pair ->> 0, (pair ->> 1)::bigint FROM json_array_elements($pairs::text::json) AS pair
) AS request(key, id), (VALUES (false), (true)) AS either(flag)"""
_CHECK_HOLDERS_BY_ID = _build_check_statement(
    _PAIRS, t"AND is_started = either.flag AND task_id = request.id OFFSET 0"
)

_SELECT_UNSTARTED_IDS = Statement(t"""
    SELECT task_id FROM {SCHEMA}.key_holders WHERE key = $key::text AND NOT is_started
""")

_HAS_HOLDER_ID = t"""ctid = ANY(ARRAY(
    SELECT (
        SELECT ctid FROM {SCHEMA}.key_holders
        WHERE key = request.key AND is_started = either.flag AND task_id = request.id
    )
    FROM {_PAIRS}
))"""
_DELETE_HOLDERS = Statement(t"DELETE FROM {SCHEMA}.key_holders WHERE {_HAS_HOLDER_ID}")
_MARK_STARTED = Statement(
    t"UPDATE {SCHEMA}.key_holders SET is_started = true WHERE {_HAS_HOLDER_ID}"
)

_INSERT_HOLDERS = Statement(t"""
    INSERT INTO {SCHEMA}.key_holders (key, task_id, cost, admitted_at)
    SELECT *, $now::float8 FROM unnest(
        string_to_array($keys::text, chr(10)), $ids::bigint[], $costs::integer[]
    )
""")

_SAVE_STATES = Statement(t"""
    WITH deleted AS (DELETE FROM {SCHEMA}.gates WHERE {_HAS_KEY})
    INSERT INTO {SCHEMA}.gates ({_STATE_COLUMNS})
    SELECT {_STATE_COLUMNS} FROM json_populate_recordset(NULL::{SCHEMA}.gates, $states::text::json)
    ON CONFLICT (key) DO UPDATE SET ({_STATE_COLUMNS}) = ROW({_NEW_VALUES})
""")

# An admission key and a task id.
type HolderId = tuple[str, int]


def select_time_and_slots(tx: QueryExecutor) -> tuple[float, int]:
    """Return the database's Unix time, and the number of slots of all live workers."""
    [(now, slot_count)] = tx.run(_SELECT_TIME_AND_SLOTS)
    return now, slot_count


def select_states(tx: QueryExecutor, keys: Collection[str]) -> dict[str, LimitState]:
    """Return the stored states of `keys`."""
    return {row[0]: LimitState(*row) for row in tx.run(_SELECT_STATES, keys=dump_json(keys))}


def select_overrides(tx: QueryExecutor, keys: Collection[str]) -> dict[str, LimitOverride]:
    """Return the stored overrides and pauses of the admission keys in `keys`."""
    rows = tx.run(_SELECT_OVERRIDES, keys=dump_json(keys))
    return {key: LimitOverride(*values) for key, *values in rows}


def check_first_holders(
    tx: QueryExecutor, keys: Collection[str], limit: int | None, is_started: bool | None = None
) -> list[Holder]:
    """Return up to `limit` holders of each key, and delete those that are no longer admitted.

    The unstarted holders come first, and each group is in id order.
    """
    if not keys:
        return []
    bounds = {"min_started": is_started is True, "max_started": is_started is not False}
    rows = tx.run(_CHECK_FIRST_HOLDERS, keys=dump_json(keys), limit=limit, **bounds)
    return list(starmap(Holder, rows))


def check_holders_by_id(tx: QueryExecutor, holder_ids: Collection[HolderId]) -> list[Holder]:
    """Return the holders among `holder_ids`, and delete those that are no longer admitted."""
    rows = tx.run(_CHECK_HOLDERS_BY_ID, pairs=dump_json(holder_ids)) if holder_ids else []
    return list(starmap(Holder, rows))


def select_unstarted_ids(tx: QueryExecutor, key: str) -> list[int]:
    """Return the holders of `key` whose start has not been recorded."""
    return [id for (id,) in tx.run(_SELECT_UNSTARTED_IDS, key=key)]


def delete_holders(tx: QueryExecutor, holder_ids: list[HolderId]) -> None:
    """Delete the rows of `holder_ids`."""
    if holder_ids:
        tx.run(_DELETE_HOLDERS, pairs=dump_json(holder_ids))


def mark_holders_started(tx: QueryExecutor, holder_ids: list[HolderId]) -> None:
    """Store that the starts of `holder_ids` have been recorded."""
    if holder_ids:
        tx.run(_MARK_STARTED, pairs=dump_json(holder_ids))


def insert_holders(tx: QueryExecutor, holders: list[tuple[str, int, int]], now: float) -> None:
    """Insert holders, each a key, a task id and a cost, as admitted at the Unix time `now`."""
    if holders:
        keys, ids, costs = map(list, zip(*holders, strict=True))
        # An admission key has only printable characters.
        tx.run(_INSERT_HOLDERS, keys="\n".join(keys), ids=ids, costs=costs, now=now)


def save_states(tx: QueryExecutor, states: list[LimitState], unused_keys: list[str]) -> None:
    """Insert or update `states`, and delete the states of `unused_keys`."""
    if states or unused_keys:
        tx.run(_SAVE_STATES, states=dump_json(states), keys=dump_json(unused_keys))
