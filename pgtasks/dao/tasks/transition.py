"""Applying transitions, and the side effects of final states, in the caller's transaction."""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from pgtasks.dao.flow_control.batch_keys import replace_batch_keys
from pgtasks.dao.flow_control.requests import insert_requests_for_all_keys
from pgtasks.dao.flow_control.unique_keys import release_unique_keys
from pgtasks.dao.fragments import NOW
from pgtasks.dao.notifications import wake_workers
from pgtasks.dao.schedules.runs import finish_schedule_runs
from pgtasks.dao.subscriptions import HAS_SUBSCRIPTIONS, enqueue_subscribers
from pgtasks.dao.tasks.dead_letters import enqueue_dead_letters
from pgtasks.dao.tasks.lock import lock_rows, lock_tasks, raise_if_skipped
from pgtasks.dao.tasks.option_errors import record_option_errors
from pgtasks.dao.watches import notify_watchers
from pgtasks.dao.workflows import children
from pgtasks.dao.workflows.compensations import apply_compensations
from pgtasks.dao.workflows.signals import DELETE_SIGNAL_ROWS, move_signals
from pgtasks.dao.workflows.waits import delete_waits
from pgtasks.db.encoding import EscapableJson
from pgtasks.db.statement import (
    MAX_BATCH_ROWS,
    SCHEMA,
    QueryExecutor,
    Statement,
    dump_json,
    split_into_batches,
)
from pgtasks.errors import TaskError
from pgtasks.model.task import FINISHED_STATES, WAITING_STATES, Reason, State
from pgtasks.model.transitions import LockedTaskRow, Transition, build_cancellation, make_ready

# `tasks.errors` holds the first error and the latest ones, up to this count.
MAX_ERRORS = 20

# `u` is a `TaskUpdate` whose `error` is an index into `$errors`.
_APPLY_UPDATES = Statement(t"""
    WITH updated AS (
        UPDATE {SCHEMA}.tasks t SET
            state = u.state, token = NULL, cancelling = NULL, waits_for = u.waits_for,
            awaiting = u.awaiting, reason = u.reason, result = u.result::json,
            run_at = coalesce({NOW} + u.delay * interval '1 s', t.run_at),
            attempt = CASE WHEN u.reset THEN 0 WHEN u.decrement_attempt THEN attempt - 1
                ELSE attempt END,
            deliveries = CASE WHEN u.decrement_deliveries THEN deliveries - 1 ELSE deliveries END,
            started_at = CASE WHEN u.decrement_deliveries AND deliveries = 1 THEN NULL
                ELSE started_at END,
            defers = CASE WHEN u.reset THEN NULL ELSE coalesce(u.defers, t.defers) END,
            deadline = CASE WHEN u.reset AND deadline <= {NOW} THEN NULL ELSE deadline END,
            start_deadline = CASE WHEN u.delay IS NULL
                AND (t.state <> 'active' OR u.decrement_deliveries) THEN start_deadline END,
            errors = CASE WHEN u.error IS NULL THEN errors ELSE
                CASE WHEN jsonb_array_length(errors) < {MAX_ERRORS} THEN errors ELSE errors - 1 END
                || ((
                    SELECT jsonb_agg(value || jsonb_build_object('time', {NOW}))
                    FROM jsonb_array_elements($errors::text::jsonb)
                ) -> u.error)
            END,
            saved_state = coalesce(u.saved_state::json, t.saved_state),
            progress = coalesce(u.progress::json, t.progress),
            suspect = coalesce(u.requires_isolation, t.suspect),
            family_id = coalesce(u.root_id, t.family_id),
            keep_until = {NOW} + u.retention * interval '1 s',
            finished_at = CASE WHEN u.state >= 'completed' THEN {NOW} END,
            updated_at = {NOW}
        FROM json_to_recordset($updates::text::json) AS u(
            id bigint, state {SCHEMA}.task_state, waits_for text, delay float8,
            decrement_attempt boolean, decrement_deliveries boolean, reset boolean, defers integer,
            reason text, error integer, result text, saved_state text, progress text,
            requires_isolation boolean, awaiting integer, root_id bigint, retention float8
        )
        WHERE t.id = ANY(ARRAY[u.id])
        RETURNING t.id, t.queue, t.priority, t.gates, t.options,
            {notify_watchers(t"t.state >= 'completed'")}
    ), requested AS ({insert_requests_for_all_keys(t"updated")})
    SELECT id, {HAS_SUBSCRIPTIONS} FROM updated
""")

_REQUEST_CANCELLATION = Statement(t"""
    UPDATE {SCHEMA}.tasks SET cancelling = true WHERE id = ANY($ids::bigint[])
""")

_DELETE_TASKS = Statement(t"""
    WITH RECURSIVE steps AS (DELETE FROM {SCHEMA}.steps WHERE task_id = ANY($ids::bigint[])),
    links AS (DELETE FROM {SCHEMA}.links WHERE parent_id = ANY($ids::bigint[])),
    stream_items AS (DELETE FROM {SCHEMA}.stream_items WHERE task_id = ANY($ids::bigint[])),
    {DELETE_SIGNAL_ROWS},
    predecessors(id) AS (
        SELECT task_id FROM {SCHEMA}.successors WHERE successor_id = ANY($ids::bigint[])
        UNION
        SELECT task_id FROM predecessors, {SCHEMA}.successors WHERE successor_id = ANY(ARRAY[id])
    ),
    successors AS (DELETE FROM {SCHEMA}.successors WHERE task_id = ANY(ARRAY(TABLE predecessors)))
    DELETE FROM {SCHEMA}.tasks WHERE id = ANY($ids::bigint[]) RETURNING id
""")

# Replacing a task redirects its predecessors. Above this count they point to one of them, the
# anchor, and only the anchor is redirected, so that a replacement has a constant cost.
_MAX_DIRECT_PREDECESSORS = 32

_INSERT_SUCCESSORS = Statement(t"""
    WITH duplicates AS MATERIALIZED (
        SELECT key::bigint AS id, value::bigint AS successor FROM json_each_text($ids::text::json)
        WHERE (SELECT true FROM {SCHEMA}.tasks WHERE id = value::bigint)
    ), predecessors AS (
        SELECT id, successor, false AS is_stored, false AS is_anchor FROM duplicates
        UNION ALL
        SELECT stored.task_id, successor, true, (
            SELECT true FROM {SCHEMA}.successors WHERE successor_id = stored.task_id LIMIT 1
        ) IS TRUE
        FROM duplicates, LATERAL (
            SELECT task_id FROM {SCHEMA}.successors WHERE successor_id = duplicates.id OFFSET 0
        ) AS stored
    ), redirected AS (
        INSERT INTO {SCHEMA}.successors (task_id, successor_id)
        SELECT id, coalesce(CASE
            WHEN bool_or(is_anchor) OVER same_successor
                OR count(*) FILTER (WHERE is_stored) OVER same_successor
                    > {_MAX_DIRECT_PREDECESSORS}
            THEN nullif(first_value(id) OVER (same_successor ORDER BY is_anchor DESC, id), id)
        END, successor)
        FROM predecessors WINDOW same_successor AS (PARTITION BY successor)
        ON CONFLICT (task_id) DO UPDATE SET successor_id = excluded.successor_id
    )
    SELECT successor, array_agg(id) FROM duplicates
    WHERE (SELECT true FROM {SCHEMA}.links WHERE child_id = id AND ending IS NULL LIMIT 1)
    GROUP BY successor
""")


def apply_transitions(tx: QueryExecutor, transitions: Sequence[Transition]) -> list[Transition]:
    """Apply `transitions` to rows that `try_lock_tasks` or `lock_tasks` has locked.

    Return them, followed by the transitions that they caused in parents and descendants.
    """
    applied: list[Transition] = []
    child_ids: list[int] = []
    # Not recursive, because a workflow tree can be deeper than Python's recursion limit.
    while transitions or child_ids:
        applied += _write_updates(tx, transitions)
        final = [item for item in transitions if item.update.state in FINISHED_STATES]
        applied += _apply_side_effects(tx, final)
        failed_rows = [item.row for item in final if item.update.state != State.COMPLETED]
        parent_ids = [row.id for row in failed_rows if row.root_id]
        child_ids += children.select_unfinished_children(tx, parent_ids)
        child_rows = lock_tasks(tx, child_ids[:MAX_BATCH_ROWS])
        del child_ids[:MAX_BATCH_ROWS]
        transitions = _prepare_cancellations(tx, child_rows.values(), Reason.PARENT_ENDED)
    return applied


def cancel_locked_tasks(
    tx: QueryExecutor, rows: Collection[LockedTaskRow], reason: Reason
) -> list[Transition]:
    """waiting -> cancelled. An active task is cancelled once its worker stores an outcome."""
    return apply_transitions(tx, _prepare_cancellations(tx, rows, reason))


def delete_locked_tasks(tx: QueryExecutor, rows: Collection[LockedTaskRow]) -> list[Transition]:
    """Delete tasks that are not active. Waiting tasks are cancelled first, with side effects.

    Return the transitions of other tasks, such as the cancellations of descendants.
    """
    ids = {row.id for row in rows}
    transitions = cancel_locked_tasks(tx, rows, Reason.DELETED)
    delete_finished_tasks(tx, ids)
    return [transition for transition in transitions if transition.row.id not in ids]


def replace_duplicates(
    tx: QueryExecutor, duplicates: Collection[tuple[LockedTaskRow, int]]
) -> None:
    """Delete waiting rows, and redirect their handles and parents to the paired successor ids."""
    if not duplicates:
        return
    successor_ids = dump_json({row.id: successor_id for row, successor_id in duplicates})
    for successor_id, awaited_ids in tx.run(_INSERT_SUCCESSORS, ids=successor_ids):
        _resume_parents(tx, children.redirect_dependencies(tx, awaited_ids, successor_id))
    move_signals(tx, {row.id: successor_id for row, successor_id in duplicates})
    rows = [row for row, _ in duplicates]
    delete_locked_tasks(tx, rows)


def delete_finished_tasks(tx: QueryExecutor, ids: Collection[int]) -> None:
    """Delete locked, finished tasks with their steps, streams, dependencies and successors."""
    if ids:
        raise_if_skipped(tx, ids, (id for (id,) in tx.run(_DELETE_TASKS, ids=sorted(ids))))


def _write_updates(tx: QueryExecutor, transitions: Sequence[Transition]) -> Sequence[Transition]:
    record_option_errors(tx, (transition.row for transition in transitions))
    updates = [transition.update for transition in transitions]
    replace_batch_keys(tx, {update.id: update.batch_key for update in updates if update.batch_key})
    sized = (
        (item, len(item.result or "") + len(item.saved_state or "") + len(item.progress or ""))
        for item in updates
    )
    has_subscriptions = False
    for batch in split_into_batches(sized):
        # An outage fails many tasks with one error, so each distinct error is sent once.
        errors: dict[TaskError, int] = {}
        indexed = [
            replace(item, error=errors.setdefault(item.error, len(errors))) if item.error else item
            for item in batch
        ]
        rows = tx.run(
            _APPLY_UPDATES,
            updates=dump_json(indexed),
            errors=EscapableJson(dump_json(list(errors))),
        )
        raise_if_skipped(tx, (item.id for item in batch), (id for id, _ in rows))
        has_subscriptions = any(flag for _, flag in rows)
    if has_subscriptions:
        enqueue_subscribers(tx, transitions)
    payloads = map(_get_notification_payload, transitions)
    wake_workers(tx, {payload for payload in payloads if payload is not None})
    return transitions


def _resume_parents(tx: QueryExecutor, parent_ids: Collection[int]) -> Sequence[Transition]:
    return _write_updates(tx, [make_ready(row) for row in lock_rows(tx, parent_ids).values()])


def _prepare_cancellations(
    tx: QueryExecutor, rows: Collection[LockedTaskRow], reason: Reason
) -> list[Transition]:
    """Request cancellation of the active `rows`, and return transitions for the waiting ones."""
    if active_ids := [row.id for row in rows if row.state == State.ACTIVE]:
        tx.run(_REQUEST_CANCELLATION, ids=active_ids)
        wake_workers(tx)
    return [build_cancellation(row, reason) for row in rows if row.state in WAITING_STATES]


def _get_notification_payload(transition: Transition) -> str | None:
    """Return the queue if the task is claimable, `""` if it needs maintenance, or else `None`."""
    row, update = transition.row, transition.update
    if update.state == State.PENDING and not update.waits_for:
        return row.queue
    return "" if row.admission_keys or row.schedule or update.delay is not None else None


def _apply_side_effects(tx: QueryExecutor, final: list[Transition]) -> Sequence[Transition]:
    """Apply the side effects of transitions to final states. Return the parents' transitions."""
    rows = [item.row for item in final]
    release_unique_keys(tx, rows)
    delete_waits(tx, rows)
    finish_schedule_runs(tx, rows)
    apply_compensations(tx, final)
    enqueue_dead_letters(tx, [item.row for item in final if item.update.state == State.ARCHIVED])
    parent_ids = children.resolve_dependencies(tx, [row.id for row in rows if row.may_be_awaited])
    # Tasks of a workflow tree are left to pruning, which waits until the whole tree has finished.
    unretained_rows = [item.row for item in final if item.update.retention == 0]
    delete_finished_tasks(tx, [row.id for row in unretained_rows if not row.root_id])
    return _resume_parents(tx, parent_ids)
