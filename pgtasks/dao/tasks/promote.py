"""Time-based transitions of waiting tasks: promotion and expiration."""

from collections import Counter
from collections.abc import Collection

from pgtasks.dao import fragments
from pgtasks.dao.batches import run_batch
from pgtasks.dao.flow_control.requests import insert_requests_for_blocked
from pgtasks.dao.flow_control.wait_queues import WAIT_ORDER
from pgtasks.dao.fragments import NOW, WORKER_IS_ALIVE, has_key_kind, notify_workers, to_epoch
from pgtasks.dao.quarantine import BatchJob, is_not_quarantined
from pgtasks.dao.round_robin import limit_group_bytes, select_tasks_round_robin
from pgtasks.dao.tasks.deadlines import EXPIRES_AT, WAITS_WITH_DEADLINE
from pgtasks.dao.tasks.lock import SKIPPED_ROW_MESSAGE, try_lock_tasks
from pgtasks.dao.tasks.transition import apply_transitions
from pgtasks.db.statement import SCHEMA, QueryExecutor, Statement, dump_json
from pgtasks.errors import RowSkippedError
from pgtasks.model.keys import KeyKind
from pgtasks.model.task import WAITING_STATES
from pgtasks.model.transitions import Transition, build_expiration

_PROMOTION_BATCH_SIZE = 2000
_EXPIRATION_BATCH_SIZE = 500

_MAY_PROMOTE = is_not_quarantined(BatchJob.PROMOTION, t"id")
_MAY_EXPIRE = is_not_quarantined(BatchJob.EXPIRATION, t"id")
_FROM_CURSOR = t"run_at >= to_timestamp($since::float8)"

IS_DELAYED = t"state <= 'retry' AND {_FROM_CURSOR} AND {_MAY_PROMOTE}"
CAN_EXPIRE = t"{WAITS_WITH_DEADLINE} AND {_MAY_EXPIRE}"

# The predicates of `tasks_due_by_queue` and `tasks_deadline_by_queue`. They imply no other index's.
_IN_DUE_INDEX = t"coalesce(state <= 'retry', false)"
_IN_DEADLINE_INDEX = t"coalesce({WAITS_WITH_DEADLINE}, false)"

_SELECT_OLDEST_DUE = Statement(t"""
    SELECT id, waits_for, {to_epoch(t"run_at")} FROM {SCHEMA}.tasks
    WHERE {IS_DELAYED} AND run_at <= {NOW} ORDER BY run_at LIMIT {_PROMOTION_BATCH_SIZE}
""")

_SELECT_DUE_BY_QUEUE = Statement(
    select_tasks_round_robin(
        t"id, waits_for",
        _IN_DUE_INDEX,
        t"{_FROM_CURSOR} AND run_at <= {NOW} AND {_MAY_PROMOTE}",
        order=t"run_at",
        limit=t"{_PROMOTION_BATCH_SIZE}",
    )
)

_SELECT_FIRST_DUE_IN_LANES = Statement(t"""
    SELECT due.id FROM json_each_text($counts::text::json) AS lane(key, task_count), LATERAL (
        SELECT id FROM {SCHEMA}.tasks
        WHERE waits_for = lane.key AND state = 'scheduled' AND {to_epoch(t"{NOW} - run_at")} >= 0
            AND {_MAY_PROMOTE}
        ORDER BY {WAIT_ORDER}, id LIMIT lane.task_count::integer
    ) AS due
""")

_PROMOTE_TASKS = Statement(t"""
    WITH locked AS (
        SELECT ctid FROM {SCHEMA}.tasks
        WHERE id = ANY($ids::bigint[]) AND state::text IN ('scheduled', 'retry') AND run_at <= {NOW}
        FOR UPDATE SKIP LOCKED
    ), promoted AS (
        UPDATE {SCHEMA}.tasks SET updated_at = {NOW},
            state = {fragments.choose_waiting_state(t"run_at", t"waits_for", t"gates")}
        WHERE ctid = ANY(ARRAY(TABLE locked))
        RETURNING id, queue, priority, state, waits_for, gates, options
    ), requested AS ({insert_requests_for_blocked(t"promoted")})
    SELECT (SELECT count(*) FROM promoted) < (SELECT count(*) FROM locked), ARRAY(
        SELECT queue FROM (
            SELECT queue, {notify_workers(t"queue")} FROM promoted GROUP BY queue
        ) AS notified
    )
""")

# Skips unresolved tasks that a live worker can resolve: the handler may declare a dead letter.
_HAS_EXPIRED = t"""{EXPIRES_AT} <= {NOW} AND NOT (
    {has_key_kind(t"waits_for", KeyKind.HANDLER)} IS TRUE AND (name = ANY($names::text[])
    OR EXISTS (SELECT FROM {SCHEMA}.workers WHERE {WORKER_IS_ALIVE} AND name = ANY(names)))
)"""
# Only a dead letter copies the arguments.
_EXPIRED_COLUMNS = (
    t"id, CASE WHEN strpos(options, 'dead_letter') > 0 THEN args_size ELSE 0 END, queue"
)

_SELECT_OLDEST_EXPIRED = Statement(t"""
    SELECT {_EXPIRED_COLUMNS} FROM {SCHEMA}.tasks WHERE {CAN_EXPIRE} AND {_HAS_EXPIRED}
    ORDER BY {EXPIRES_AT} LIMIT {_EXPIRATION_BATCH_SIZE}
""")

_SELECT_EXPIRED_BY_QUEUE = Statement(
    select_tasks_round_robin(
        _EXPIRED_COLUMNS,
        _IN_DEADLINE_INDEX,
        t"{_HAS_EXPIRED} AND {_MAY_EXPIRE}",
        order=EXPIRES_AT,
        limit=t"{_EXPIRATION_BATCH_SIZE}",
    )
)


def promote_due_tasks(db: QueryExecutor, since: float = 0.0) -> dict[str, float]:
    """scheduled, retry -> pending or blocked, for one batch of due tasks.

    The scan starts at the Unix time `since`. Return the queues of the promoted tasks, each with
    the Unix time from which the next scan can start.
    """
    oldest = db.run(_SELECT_OLDEST_DUE, since=since)
    keys_by_id = {id: waits_for for id, waits_for, _ in oldest}
    ids = list(keys_by_id)
    if len(oldest) == _PROMOTION_BATCH_SIZE:
        keys_by_id.update(db.run(_SELECT_DUE_BY_QUEUE, since=since))
        ids = _restore_lane_order(db, keys_by_id)
    queues = run_batch(db, BatchJob.PROMOTION, ids, _promote_tasks).results
    return dict.fromkeys(queues, oldest[-1][2]) if queues else {}


def archive_expired_tasks(db: QueryExecutor, known_names: Collection[str]) -> list[Transition]:
    """waiting -> archived, for one batch of tasks whose deadline or start timeout has passed."""
    oldest = db.run(_SELECT_OLDEST_EXPIRED, names=list(known_names))
    sizes = limit_group_bytes(oldest)
    if len(oldest) == _EXPIRATION_BATCH_SIZE:
        sizes |= limit_group_bytes(db.run(_SELECT_EXPIRED_BY_QUEUE, names=list(known_names)))
    report = run_batch(db, BatchJob.EXPIRATION, sizes, _archive_tasks, get_size=sizes.__getitem__)
    return report.results


def _restore_lane_order(db: QueryExecutor, keys_by_id: dict[int, str | None]) -> list[int]:
    """Return the ids, with each lane's replaced by as many of that lane's lowest due ids."""
    counts = Counter(filter(KeyKind.LANE.matches, keys_by_id.values()))
    rows = db.run(_SELECT_FIRST_DUE_IN_LANES, counts=dump_json(dict(counts))) if counts else []
    return [id for id, key in keys_by_id.items() if key not in counts] + [id for (id,) in rows]


def _promote_tasks(tx: QueryExecutor, ids: list[int]) -> list[str]:
    [(has_skipped_row, queues)] = tx.run(_PROMOTE_TASKS, ids=ids, notify=tx.notify)
    if has_skipped_row:
        raise RowSkippedError(SKIPPED_ROW_MESSAGE)
    return list(queues)


def _archive_tasks(tx: QueryExecutor, ids: list[int]) -> list[Transition]:
    rows, _ = try_lock_tasks(tx, ids)
    waiting = (row for row in rows.values() if row.state in WAITING_STATES)
    expired = [row for row in waiting if row.expired or row.has_start_expired]
    return apply_transitions(tx, [build_expiration(row) for row in expired])
