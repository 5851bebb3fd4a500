"""Operator actions. Each call is one transaction over a bounded list of task ids."""

from collections.abc import Callable, Collection

import msgspec

from pgtasks.dao.flow_control.unique_keys import reacquire_unique_key
from pgtasks.dao.schedules.runs import reopen_schedule_runs
from pgtasks.dao.tasks.lock import lock_tasks, run_with_lock_retry
from pgtasks.dao.tasks.transition import apply_transitions, cancel_locked_tasks, delete_locked_tasks
from pgtasks.dao.workflows import children
from pgtasks.dao.workflows.compensations import select_compensations
from pgtasks.dao.workflows.resets import delete_steps_from, invalidate_cached_steps
from pgtasks.db.statement import QueryExecutor
from pgtasks.errors import KeyTaken, TaskCompensated
from pgtasks.model.task import WAITING_STATES, Reason, State
from pgtasks.model.transitions import (
    LockedTaskRow,
    Transition,
    build_archival,
    build_revival,
    make_ready,
)

_FAILED_STATES = frozenset({State.ARCHIVED, State.CANCELLED})

# The states that each action accepts. An action skips tasks in any other state.
ACCEPTED_STATES: dict[str, frozenset[State]] = {
    "run": _FAILED_STATES | {State.SCHEDULED, State.RETRY},
    "archive": WAITING_STATES,
    "cancel": WAITING_STATES | {State.ACTIVE},
    "delete": frozenset(State) - {State.ACTIVE},
}

# Receives the ids after their rows are locked, and returns those that the action still applies to.
type IdFilter = Callable[[QueryExecutor, list[int]], Collection[int]]


class ActionResult(msgspec.Struct, frozen=True):
    """The effect of one action."""

    # The number of requested tasks that were in an accepted state.
    count: int
    # The transitions to report to observers, including those of cancelled descendants.
    transitions: list[Transition] = []


def cancel_tasks(
    db: QueryExecutor, ids: Collection[int], id_filter: IdFilter | None = None
) -> ActionResult:
    """waiting -> cancelled. For an active task, request cancellation from its worker."""

    def cancel_rows(tx: QueryExecutor) -> ActionResult:
        rows = _lock_in_states(tx, ids, ACCEPTED_STATES["cancel"], id_filter)
        return ActionResult(len(rows), cancel_locked_tasks(tx, rows, Reason.CANCELLED))

    return run_with_lock_retry(db, cancel_rows)


def archive_tasks(
    db: QueryExecutor, ids: Collection[int], id_filter: IdFilter | None = None
) -> ActionResult:
    """waiting -> archived, with the reason `manual`."""

    def archive_rows(tx: QueryExecutor) -> ActionResult:
        rows = _lock_in_states(tx, ids, ACCEPTED_STATES["archive"], id_filter)
        archivals = [build_archival(row, Reason.MANUAL) for row in rows]
        return ActionResult(len(rows), apply_transitions(tx, archivals))

    return run_with_lock_retry(db, archive_rows)


def delete_tasks(
    db: QueryExecutor, ids: Collection[int], id_filter: IdFilter | None = None
) -> ActionResult:
    """Delete the tasks that are not active. An active task must be cancelled first."""

    def delete_rows(tx: QueryExecutor) -> ActionResult:
        rows = _lock_in_states(tx, ids, ACCEPTED_STATES["delete"], id_filter)
        return ActionResult(len(rows), delete_locked_tasks(tx, rows))

    return run_with_lock_retry(db, delete_rows)


def run_tasks(
    db: QueryExecutor,
    ids: Collection[int],
    id_filter: IdFilter | None = None,
    from_step: str | None = None,
) -> ActionResult:
    """scheduled, retry, archived, cancelled -> pending or blocked. `from_step` deletes steps.

    Raises `KeyTaken`, and changes nothing, if another task holds a revived task's unique key, or
    is the current run of its schedule. Raises `TaskCompensated` likewise.
    """

    def run_rows(tx: QueryExecutor) -> ActionResult:
        rows = _lock_in_states(tx, ids, ACCEPTED_STATES["run"], id_filter)
        cancellations = []
        for row in rows:
            if from_step is not None:
                cancellations += _reset_to_step(tx, row, from_step)
            elif row.state in _FAILED_STATES and row.has_compensations:
                raise _create_compensated_error(tx, row)
        apply_transitions(tx, [make_ready(row) for row in rows if row.state in WAITING_STATES])
        failed_rows = [row for row in rows if row.state in _FAILED_STATES]
        _revive_tasks(tx, failed_rows, skip_compensated=from_step is not None)
        return ActionResult(len(rows), cancellations)

    return run_with_lock_retry(db, run_rows)


def _lock_in_states(
    tx: QueryExecutor, ids: Collection[int], states: frozenset[State], id_filter: IdFilter | None
) -> list[LockedTaskRow]:
    rows = {id: row for id, row in lock_tasks(tx, ids).items() if row.state in states}
    return [rows[id] for id in (id_filter(tx, list(rows)) if id_filter and rows else rows)]


def _reset_to_step(tx: QueryExecutor, row: LockedTaskRow, key: str) -> list[Transition]:
    """Delete the steps of `row` from `key` on, and cancel their unfinished children."""
    for compensation_key, unfinished_id in select_compensations(tx, row.id).items():
        if unfinished_id:
            raise TaskCompensated(
                f"task {row.id} cannot be revived while its compensation {compensation_key!r} is "
                f"unfinished: wait for task {unfinished_id}, or cancel it"
            )
    child_ids = set(children.select_unfinished_children(tx, [row.id]))
    delete_steps_from(tx, row.id, key)
    child_ids.difference_update(children.select_unfinished_children(tx, [row.id]))
    return cancel_locked_tasks(tx, lock_tasks(tx, child_ids).values(), Reason.PARENT_ENDED)


def _create_compensated_error(
    tx: QueryExecutor, row: LockedTaskRow, advice: str = ""
) -> TaskCompensated:
    first_key = next(iter(select_compensations(tx, row.id)), "")
    return TaskCompensated(
        f"task {row.id} was compensated, so its stored steps may have been reverted: revive it "
        f"with from_step (--from-step), such as its first compensation, {first_key!r}{advice}"
    )


def _revive_tasks(tx: QueryExecutor, rows: list[LockedTaskRow], *, skip_compensated: bool) -> None:
    """Revive `rows` and their failed descendants, one level of the workflow tree at a time.

    A compensated descendant raises `TaskCompensated`, or with `skip_compensated` stays failed.
    """
    parents = lock_tasks(tx, {row.parent_id for row in rows if row.parent_id}).values()
    waiting_parent_ids = [parent.id for parent in parents if parent.awaiting]
    children.reopen_pending_dependencies(tx, [row.id for row in rows], waiting_parent_ids)
    workflow_task_ids: list[int] = []
    while rows:
        _reacquire_unique_keys(tx, rows)
        reopen_schedule_runs(tx, rows)
        apply_transitions(tx, [build_revival(row) for row in rows])
        parent_ids = {row.id for row in rows if row.root_id}
        workflow_task_ids += parent_ids
        child_ids = set(children.select_failed_children(tx, list(parent_ids)))
        failed_children = _lock_in_states(tx, child_ids, _FAILED_STATES, None)
        rows = [child for child in failed_children if child.parent_id in parent_ids]
        for child in (row for row in rows if row.has_compensations and not skip_compensated):
            advice = f", or revive its parent, task {child.parent_id}, from the step of this child"
            raise _create_compensated_error(tx, child, advice)
        rows = [row for row in rows if not row.has_compensations]
    if workflow_task_ids:
        children.reopen_dependencies(tx, workflow_task_ids)
        invalidate_cached_steps(tx, workflow_task_ids)


def _reacquire_unique_keys(tx: QueryExecutor, rows: list[LockedTaskRow]) -> None:
    for key, id in sorted((row.unique_key, row.id) for row in rows if row.unique_key):
        if (holder_id := reacquire_unique_key(tx, key, id)) != id:
            raise KeyTaken(
                f"task {id} cannot be revived while task {holder_id} holds its unique key: "
                "wait for that task, or cancel it"
            )
