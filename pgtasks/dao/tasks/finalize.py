"""Storing the outcomes of attempts."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from pgtasks.dao.batches import (
    ItemFailure,
    begin_atomic,
    describe_error,
    isolate_statement,
    raise_if_outage,
    run_batch,
)
from pgtasks.dao.flow_control.overrides import store_deferral_pauses
from pgtasks.dao.quarantine import BatchJob, release_items
from pgtasks.dao.statistics import build_activity_insert, dump_timing_samples
from pgtasks.dao.tasks.complete import apply_transactional_completions, complete_tasks
from pgtasks.dao.tasks.lock import run_with_lock_retry, try_lock_tasks
from pgtasks.dao.tasks.transition import apply_transitions
from pgtasks.dao.workflows.children import create_children, find_parent_conflict
from pgtasks.dao.workflows.resets import restart_task
from pgtasks.dao.workflows.steps import insert_step, pop_transactional_completions
from pgtasks.dao.workflows.streams import append_stream_items
from pgtasks.dao.workflows.waits import insert_wait
from pgtasks.db.session import get_sqlstate
from pgtasks.db.statement import QueryExecutor, Statement, dump_json, split_into_batches
from pgtasks.errors import RowLockedError, TaskError
from pgtasks.model.attempt import ClaimedTask, StoredStep
from pgtasks.model.failures import create_task_error
from pgtasks.model.item_batches import ClaimedBatch, ItemOutcomes
from pgtasks.model.options import get_options_error, load_options
from pgtasks.model.outcomes import Completed, Failed, Released, Restarted, Slept, Spawned, Waiting
from pgtasks.model.streams import STREAM_FULL_MESSAGE, get_item_size
from pgtasks.model.task import Reason, State
from pgtasks.model.transitions import (
    LockedTaskRow,
    Transition,
    build_completion,
    compute_transition,
)

_OUTCOMES = t"json_to_recordset($outcomes::text::json) AS outcomes(queue text, failed boolean)"
_INSERT_ACTIVITY = Statement(build_activity_insert(_OUTCOMES))

# Data exceptions, constraint violations, program limits and RAISE: another attempt would fail too.
_CONTENT_SQLSTATE_CLASSES = ("22", "23", "54", "P0")
_CHILD_ROW_BYTES = 1000
_MIN_RETENTION_SECONDS = 1e-6


class _Rollback(Exception):
    """Ends the transaction of a dry run."""


class StoredOutcomes(msgspec.Struct):
    """The result of `store_outcomes`."""

    # Tasks that completed on the fast path, which builds no `Transition`.
    completed: list[ClaimedTask] = []
    transitions: list[Transition] = []
    # Tasks to store again soon: a row was locked, or their transaction has failed once.
    retry_tasks: list[ClaimedTask] = []
    # Why each outcome failed repeatedly. A failed attempt was stored instead, unless in `refused`.
    errors: dict[ClaimedTask, str] = {}
    # Tasks whose rows cannot be written at all, with the seconds until the next try.
    refused: dict[ClaimedTask, float] = {}


def can_use_fast_path(task: ClaimedTask, *, retain_completed: bool) -> bool:
    """Return whether one UPDATE or DELETE can store the outcome of `task`."""
    return (
        type(task.outcome) is Completed
        and not task.has_side_effects  # unique key, parent, schedule, steps or saved state
        and not (task.skip_fast_path or task.may_have_completion)
        # An earlier delivery may have written a stream, which a DELETE would leave behind.
        and (retain_completed or not (task.admission_keys or task.deliveries > 1))
        and (task.options is None or load_options(task.options).retention is None)
        and (task.options is None or get_options_error(task.options) is None)
    )


def get_outcome_size(task: ClaimedTask) -> int:
    """Return the approximate number of bytes that storing the outcome of `task` sends."""
    size = len(task.saved_state or "") + len(task.progress or "")
    if task.stream_batch:
        size += sum(map(get_item_size, task.stream_batch.values))
    match task.outcome:
        case ItemOutcomes() if isinstance(task, ClaimedBatch):
            return sum(map(get_outcome_size, task.get_unstored_items()))
        case Completed(result):
            return size + len(result or "")
        case Failed(error, result=result):
            return size + len(result or "") + len(error.message) + len(error.traceback)
        case Restarted(args):
            return size + len(args)
        case Spawned(children=children):
            return size + sum(
                _CHILD_ROW_BYTES + len(args) + len(child.metadata or "")
                for child, args in children.values()
            )
    return size


def store_outcomes(
    db: QueryExecutor, deliveries: Sequence[ClaimedTask], *, keep: bool = True
) -> StoredOutcomes:
    """Store the outcome of each task whose token still matches. The call is idempotent.

    If `keep` is false, fast-path completions delete their rows instead of leaving them to pruning.
    """
    stored = StoredOutcomes()
    fast_path, general_path = stored.completed, list[ClaimedTask]()
    for task in deliveries:
        (fast_path if can_use_fast_path(task, retain_completed=keep) else general_path).append(task)
    if fast_path and (unmatched := _try_fast_path(db, fast_path, retain_completed=keep)):
        stored.completed = list(set(fast_path) - set(unmatched))
        general_path += unmatched
    try:
        if general_path and (completed := _try_transactional_completions(db, general_path)):
            stored.completed += completed
            general_path = [task for task in general_path if task not in completed]
        _store_on_general_path(db, general_path, stored)
    except Exception:
        # The caller has to report what has committed. Its next call finds the error again.
        if not (stored.completed or stored.transitions):
            raise
        stored.retry_tasks, stored.refused = general_path, {}
    for task in (*stored.retry_tasks, *stored.refused):
        task.skip_fast_path = True
    return stored


def store_outcomes_atomically(
    db: QueryExecutor, tasks: Sequence[ClaimedTask], *, keep: bool = True
) -> StoredOutcomes:
    """Like `store_outcomes`, in one transaction. After an error, no outcome is stored."""

    def store_all(tx: QueryExecutor) -> StoredOutcomes:
        stored = StoredOutcomes()
        # The fast path waits for row locks, so it runs before any other row is locked.
        fast_path = (task for task in tasks if can_use_fast_path(task, retain_completed=keep))
        for batch in split_into_batches((task, get_outcome_size(task)) for task in fast_path):
            unmatched = set(complete_tasks(tx, batch, retain_completed=keep))
            stored.completed += [task for task in batch if task not in unmatched]
        completed = set(stored.completed)
        if general_path := [task for task in tasks if task not in completed]:
            stored.transitions, locked_tasks = _store_batch(tx, general_path)
            if locked_tasks:
                raise RowLockedError(f"task {locked_tasks[0].id} is locked by another transaction")
        return stored

    return run_with_lock_retry(db, store_all)


def _try_fast_path(
    db: QueryExecutor, tasks: list[ClaimedTask], *, retain_completed: bool
) -> list[ClaimedTask]:
    """Return the tasks that need the general path, which are all of them after an error."""
    try:
        with isolate_statement(db):
            return complete_tasks(db, tasks, retain_completed=retain_completed)
    except Exception as error:
        raise_if_outage(db, error)
        return tasks


def _try_transactional_completions(db: QueryExecutor, tasks: list[ClaimedTask]) -> set[ClaimedTask]:
    """Complete in one statement, and return, the items whose batch has committed `ctx.complete`."""
    items = [
        task
        for task in tasks
        if task.may_have_completion
        and not (task.has_side_effects or task.skip_fast_path)
        and load_options(task.options).retention is None
        and get_options_error(task.options) is None
    ]
    if not items:
        return set()
    try:
        with isolate_statement(db):
            return set(items).difference(apply_transactional_completions(db, items))
    except Exception as error:
        raise_if_outage(db, error)
        return set()


def _store_on_general_path(
    db: QueryExecutor, tasks: Sequence[ClaimedTask], stored: StoredOutcomes
) -> None:
    # A task that was rescued and claimed again can have two deliveries in one batch.
    deliveries: dict[int, list[ClaimedTask]] = defaultdict(list)
    for task in tasks:
        deliveries[task.id].append(task)
    report = run_batch(
        db,
        BatchJob.OUTCOME,
        deliveries.keys(),
        lambda tx, ids: [_store_batch(tx, [task for id in ids for task in deliveries[id]])],
        get_size=lambda id: sum(map(get_outcome_size, deliveries[id])),
    )
    for transitions, locked_tasks in report.results:
        stored.transitions += transitions
        stored.retry_tasks += locked_tasks
    for id, delay in report.retry_delays.items():
        failure = report.failures.get(id)
        for task in deliveries[id]:
            if failure and failure.failure_count:
                _handle_failed_write(db, task, failure, delay, stored)
            else:
                stored.retry_tasks.append(task)


def _handle_failed_write(
    db: QueryExecutor, task: ClaimedTask, failure: ItemFailure, delay: float, stored: StoredOutcomes
) -> None:
    """Retry the outcome of `task`, store a failed attempt instead, or report it as refused.

    The outcome is replaced only if it fails again after a dry run of the replacement has succeeded.
    Otherwise a transient error that ends between the two writes would discard a valid result.
    """
    task.has_failed_write = True
    is_dry_run, failed_task = not task.can_store_failure, _build_failed_task(task, failure.error)
    transitions = _try_store(db, failed_task, is_dry_run=is_dry_run) if failed_task else None
    task.can_store_failure = transitions is not None
    if is_dry_run and (task.can_store_failure or failure.failure_count == 1):
        stored.retry_tasks.append(task)
        return
    stored.errors[task] = describe_error(failure.error)
    if transitions is None:
        stored.refused[task] = delay
    else:
        stored.transitions += transitions


def _build_failed_task(task: ClaimedTask, cause: Exception) -> ClaimedTask | None:
    """Return `task` with a failure as its outcome, or `None` if no handler produced the outcome."""
    outcome = task.outcome
    if isinstance(outcome, Released) or (
        isinstance(outcome, Failed) and outcome.error.reason == Reason.LOST
    ):
        return None
    message = f"the database refused this outcome: {describe_error(cause)}"
    if (get_sqlstate(cause) or "").startswith(_CONTENT_SQLSTATE_CLASSES):
        failure = Failed(create_task_error(task.attempt, Reason.BAD_RESULT, "DataError", message))
    else:
        error = create_task_error(task.attempt, Reason.ERROR, "OutcomeNotStored", message)
        failure = Failed(error, load_options(task.options).get_retry_delay(task.attempt))
    return replace(task, outcome=failure, saved_state=None, progress=None, stream_batch=None)


def _try_store(
    db: QueryExecutor, task: ClaimedTask, *, is_dry_run: bool
) -> list[Transition] | None:
    """Store one outcome, and roll back if `is_dry_run`. Return `None` after an error or a lock."""
    try:
        with suppress(_Rollback), begin_atomic(db) as tx:
            transitions, locked_tasks = _store_batch(tx, [task])
            if is_dry_run:
                raise _Rollback
            release_items(tx, BatchJob.OUTCOME, [str(task.id)])
    except Exception as error:
        raise_if_outage(db, error)
        return None
    return None if locked_tasks else transitions


def _store_batch(
    tx: QueryExecutor, tasks: Sequence[ClaimedTask]
) -> tuple[list[Transition], list[ClaimedTask]]:
    """The general path. Return the applied transitions, and the tasks that could not be locked."""
    rows, contended_ids = try_lock_tasks(tx, {task.id for task in tasks})
    owned = [task for task in tasks if task.id in rows and rows[task.id].token == task.token]
    completions = pop_transactional_completions(tx, [task.id for task in owned]) if owned else {}
    owned = _store_streams(tx, owned)
    transitions = []
    for task in owned:
        if task.id in completions:
            result, saved_state = completions[task.id]
            transition = build_completion(rows[task.id], result)
            transition.update.error = _create_late_suspension_error(task)
        else:
            transition, saved_state = _prepare_transition(tx, rows[task.id], task), task.saved_state
        transition.update.saved_state = saved_state
        transition.update.progress = task.progress
        if task.has_failed_write and transition.update.retention == 0:
            # A foreign key may have refused the deletion, so it is left to pruning.
            transition.update.retention = _MIN_RETENTION_SECONDS
        transitions.append(transition)
    outcomes = [
        {"queue": transition.row.queue, "failed": transition.update.error is not None}
        for transition in transitions
        if transition.update.error or transition.update.state == State.COMPLETED
    ]
    if outcomes:
        tx.run(_INSERT_ACTIVITY, outcomes=dump_json(outcomes), samples=dump_timing_samples(owned))
    transitions = apply_transitions(tx, transitions)
    store_deferral_pauses(tx, (task.outcome for task in owned))
    return transitions, [task for task in tasks if task.id in contended_ids]


def _store_streams(tx: QueryExecutor, tasks: list[ClaimedTask]) -> list[ClaimedTask]:
    """Store the last stream writes. Return `tasks`, with a failure for each that did not fit."""
    results = append_stream_items(tx, [task.stream_batch for task in tasks if task.stream_batch])
    for index, task in enumerate(tasks):
        if task.stream_batch and results[task.id].is_full(task.stream_batch):
            message = f"ctx.write_stream: {STREAM_FULL_MESSAGE}"
            error = create_task_error(task.attempt, Reason.BAD_RESULT, "BadResult", message)
            tasks[index] = replace(task, outcome=Failed(error))
    return tasks


def _create_late_suspension_error(task: ClaimedTask) -> TaskError | None:
    """Return the error to record if the handler suspended after its transactional completion."""
    if isinstance(task.outcome, Restarted):
        message = "ctx.complete had committed, so Restart had no effect: use ctx.step instead"
    elif isinstance(task.outcome, Slept | Spawned | Waiting):
        message = (
            f"ctx.complete had committed, so {task.outcome.key!r} and the rest of the handler "
            "did not run: call ctx.complete last"
        )
    else:
        return None
    return create_task_error(task.attempt, Reason.WORKFLOW, "WorkflowError", message)


def _prepare_transition(tx: QueryExecutor, row: LockedTaskRow, task: ClaimedTask) -> Transition:
    """Insert the step and children that the outcome of `task` needs, and return its transition."""
    match None if row.cancelling else task.outcome:
        case Slept(key):
            insert_step(tx, task, key, StoredStep("sleep", "", None))
        case Waiting(key, kind) as waiting:
            insert_step(tx, task, key, StoredStep(kind, waiting.blocked_on, None))
            return compute_transition(row, waiting, insert_wait(tx, row.id, waiting))
        case Restarted(args) if not row.expired:
            restart_task(tx, row.id, args)
        case Spawned() as spawned:
            if conflict := find_parent_conflict(row, spawned):
                error = create_task_error(row.attempt, Reason.WORKFLOW, "WorkflowError", conflict)
                return compute_transition(row, Failed(error))
            step = StoredStep(spawned.kind, spawned.name, spawned.checksums)
            insert_step(tx, task, spawned.key, step)
            return compute_transition(row, spawned, create_children(tx, row, spawned))
    return compute_transition(row, task.outcome)
