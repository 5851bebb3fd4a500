"""Processing task requests: callers' cancellations, and checks of waits."""

from collections.abc import Collection
from string.templatelib import Template

from pgtasks.dao.batches import run_batch
from pgtasks.dao.fragments import NOW
from pgtasks.dao.quarantine import BatchJob, is_not_quarantined
from pgtasks.dao.tasks.lock import lock_rows, try_lock_tasks
from pgtasks.dao.tasks.read import resolve_task_id
from pgtasks.dao.tasks.transition import apply_transitions, cancel_locked_tasks
from pgtasks.dao.workflows.requests import RequestKind, insert_requests
from pgtasks.dao.workflows.signals import delete_signals, move_signals, update_overflows
from pgtasks.dao.workflows.waits import resolve_waits
from pgtasks.db.statement import SCHEMA, QueryExecutor, Statement
from pgtasks.model.task import Reason
from pgtasks.model.transitions import Transition, make_ready

_BATCH_SIZE = 500

MAY_PROCESS_REQUEST = is_not_quarantined(BatchJob.REQUEST, t"task_id")


def _build_due_statement(direction: Template) -> Statement:
    """The size of a task's first unread signal estimates what its check copies."""
    return Statement(t"""
        SELECT task_id, coalesce((
            SELECT size FROM {SCHEMA}.signals WHERE task_id = request.task_id LIMIT 1
        ), 0)
        FROM {SCHEMA}.task_requests request WHERE due_at <= {NOW} AND {MAY_PROCESS_REQUEST}
        ORDER BY due_at {direction} LIMIT {_BATCH_SIZE}
    """)


_SELECT_OLDEST_DUE = _build_due_statement(t"ASC")
_SELECT_NEWEST_DUE = _build_due_statement(t"DESC")

# `needs_lock` is NULL for a deleted task. A check locks a task that waits, and one that another
# transaction may be replacing or pruning. Others stay unlocked, because a claim would skip them.
_LOCK_REQUESTS = Statement(t"""
    SELECT request_id, task_id, kind, (
        SELECT waits_for IS NOT NULL OR finished_at IS NOT NULL
            OR (SELECT true FROM {SCHEMA}.waits WHERE task_id = t.id) IS TRUE
        FROM {SCHEMA}.tasks t WHERE id = request.task_id
    ) AS needs_lock, (SELECT true FROM {SCHEMA}.signal_overflows WHERE task_id = request.task_id)
    FROM {SCHEMA}.task_requests request WHERE task_id = ANY($ids::bigint[]) FOR UPDATE SKIP LOCKED
""")

# The requests of a locked task back off, up to a second. A wait is checked again at its
# timeout. Unread signals are checked hourly, since a fast-path completion deletes only its row.
_REPLACE_REQUESTS = Statement(t"""
    WITH deleted AS (
        DELETE FROM {SCHEMA}.task_requests
        WHERE request_id = ANY($request_ids::bigint[]) AND (task_id = ANY($ids::bigint[])) IS TRUE
    ), postponed AS (
        UPDATE {SCHEMA}.task_requests SET retry_count = retry_count + 1,
            due_at = {NOW} + interval '2 ms' * 1.5 ^ least(retry_count, 15)
        WHERE request_id = ANY($request_ids::bigint[]) AND task_id <> ALL($ids::bigint[])
            AND (due_at <= {NOW}) IS TRUE
    )
    INSERT INTO {SCHEMA}.task_requests (task_id, due_at)
    SELECT t.id, next_check.due_at FROM {SCHEMA}.tasks t, LATERAL (
        SELECT coalesce(
            (SELECT timeout_at FROM {SCHEMA}.waits WHERE task_id = t.id AND t.awaiting IS NOT NULL),
            (
                SELECT {NOW} + interval '1 h' FROM {SCHEMA}.signals
                WHERE task_id = t.id AND t.awaiting IS NULL LIMIT 1
            )
        ) OFFSET 0
    ) AS next_check(due_at)
    WHERE t.id = ANY($ids::bigint[]) AND (t.finished_at IS NULL) IS TRUE
        AND next_check.due_at IS NOT NULL
""")


def process_task_requests(db: QueryExecutor) -> list[Transition]:
    """waiting -> cancelled, and blocked -> pending where a wait has ended, for one batch."""
    rows = db.run(_SELECT_OLDEST_DUE)
    if len(rows) == _BATCH_SIZE:
        # A new request does not wait for a whole backlog.
        rows += db.run(_SELECT_NEWEST_DUE)
    sizes = dict(rows)
    return run_batch(
        db, BatchJob.REQUEST, sizes, _process_batch, get_size=sizes.__getitem__
    ).results


def _process_batch(tx: QueryExecutor, task_ids: list[int]) -> list[Transition]:
    if not (requests := tx.run(_LOCK_REQUESTS, ids=task_ids)):
        return []
    ids = {id for _, id, *_ in requests}
    cancel_ids = {id for _, id, kind, *_ in requests if kind == RequestKind.CANCEL}
    count_ids = {id for _, id, kind, _, is_full in requests if is_full or kind == RequestKind.COUNT}
    needs_lock = {id: flag for _, id, _, flag, _ in requests if flag is not None}
    _redirect_requests(tx, ids - needs_lock.keys(), cancel_ids)

    cancel_ids &= needs_lock.keys()
    cancelled, _ = try_lock_tasks(tx, cancel_ids)
    transitions = cancel_locked_tasks(tx, cancelled.values(), Reason.CANCELLED)
    check_ids = {id for id in needs_lock if needs_lock[id]} - cancel_ids
    checked = lock_rows(tx, check_ids)
    resumptions = [make_ready(row) for row in resolve_waits(tx, checked.values())]
    transitions += apply_transitions(tx, resumptions)

    ids -= (cancel_ids - cancelled.keys()) | (check_ids - checked.keys())
    update_overflows(tx, ids & count_ids)
    tx.run(_REPLACE_REQUESTS, ids=list(ids), request_ids=[id for id, *_ in requests])
    return transitions


def _redirect_requests(tx: QueryExecutor, ids: Collection[int], cancel_ids: set[int]) -> None:
    """Pass on what callers have committed for the deleted tasks `ids` to their successors."""
    successor_ids = {id: successor for id in ids if (successor := resolve_task_id(tx, id))}
    move_signals(tx, successor_ids)
    delete_signals(tx, ids)
    cancelled_ids = [successor_ids[id] for id in cancel_ids & successor_ids.keys()]
    insert_requests(tx, cancelled_ids, RequestKind.CANCEL)
