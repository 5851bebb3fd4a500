"""Changing the options of a waiting task."""

from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any

from pgtasks.codec import decode_json
from pgtasks.dao.flow_control.batch_keys import replace_batch_keys
from pgtasks.dao.flow_control.requests import insert_requests_for_all_keys
from pgtasks.dao.fragments import NOW
from pgtasks.dao.notifications import wake_workers
from pgtasks.dao.tasks.lock import lock_tasks, run_with_lock_retry
from pgtasks.dao.tasks.option_errors import record_option_errors
from pgtasks.dao.tasks.read import select_task_info
from pgtasks.dao.tasks.transition import apply_transitions
from pgtasks.db.statement import SCHEMA, QueryExecutor, Statement
from pgtasks.errors import InvalidOption, TaskBusy
from pgtasks.model.item_batches import compute_options_digest, find_batch_key, update_options_digest
from pgtasks.model.new_task import dump_metadata
from pgtasks.model.options import (
    RUN_TIME_OPTIONS,
    dump_options,
    get_by_name_options,
    load_explicit_options,
)
from pgtasks.model.task import FINISHED_STATES, State, TaskInfo
from pgtasks.model.transitions import LockedTaskRow, make_ready

_COLUMNS = ("queue", "priority", "max_attempts", "deadline")

_SELECT_NOW = Statement(t"SELECT {NOW}")

_SELECT_METADATA = Statement(t"SELECT metadata::text FROM {SCHEMA}.tasks WHERE id = $id::bigint")

# Requests admission, because a new `queue` moves the task to another wait queue of its limit.
_UPDATE_TASK = Statement(t"""
    WITH updated AS (
        UPDATE {SCHEMA}.tasks SET
            queue = $queue::text, priority = $priority::integer,
            max_attempts = $max_attempts::integer, deadline = $deadline::timestamptz,
            run_at = $run_at::timestamptz, options = $options::text,
            metadata = $metadata::text::json, updated_at = {NOW},
            start_deadline = CASE WHEN NOT $restarts_timeout::boolean THEN start_deadline
                WHEN deliveries = 0
                THEN $run_at::timestamptz + $start_timeout::float8 * interval '1 s'
            END
        WHERE id = $id::bigint RETURNING id, queue, priority, gates, options
    )
    {insert_requests_for_all_keys(t"updated")}
""")


def update_task(db: QueryExecutor, id: int, changes: Mapping[str, Any]) -> TaskInfo | None:
    """Apply `changes` to a waiting task. Return its new `TaskInfo`, or `None` if it has no row.

    Raises `TaskBusy` if the task is active, and `InvalidOption` if it has finished.
    """

    def update_row(tx: QueryExecutor) -> TaskInfo | None:
        row, info = lock_tasks(tx, [id]).get(id), select_task_info(tx, id)
        if not (row and info):
            return None
        _write_changes(tx, row, info, changes)
        return select_task_info(tx, id)

    return run_with_lock_retry(db, update_row)


def _write_changes(
    tx: QueryExecutor, row: LockedTaskRow, info: TaskInfo, changes: Mapping[str, Any]
) -> None:
    if row.state == State.ACTIVE:
        raise TaskBusy(f"task {row.id} is running, and only a waiting task can be updated")
    if row.state in FINISHED_STATES:
        raise InvalidOption(f"task {row.id} is {row.state}, and only a waiting task can be updated")
    if (max_attempts := changes.get("max_attempts")) is not None and max_attempts <= row.attempt:
        raise InvalidOption(
            f"task {row.id} has had {row.attempt} attempts, so max_attempts ({max_attempts}) must "
            f"be greater than {row.attempt}: raise max_attempts, or archive the task"
        )
    values = {name: changes.get(name, getattr(info, name)) for name in _COLUMNS}
    if isinstance(values["deadline"], float):
        values["deadline"] = tx.run(_SELECT_NOW)[0][0] + timedelta(seconds=values["deadline"])
    changes_run_at = "run_at" in changes or "delay" in changes
    record_option_errors(tx, [row])
    # An unresolved task stores every explicit option, so that resolution does not override it.
    explicit = load_explicit_options(row.options) | dict(changes)
    stored_names = get_by_name_options(explicit) if row.handler_key else RUN_TIME_OPTIONS
    [(metadata,)] = tx.run(_SELECT_METADATA, id=row.id)
    if "metadata" in changes:
        added = changes["metadata"]
        metadata = None if added is None else dump_metadata(decode_json(metadata or "{}") | added)
    run_at = _reschedule_task(tx, row, changes) if changes_run_at else info.run_at
    options = dump_options(explicit, stored_names)
    if key := find_batch_key(keys := row.admission_keys):
        digest = compute_options_digest(
            values["queue"], values["priority"], row.fair_key, options, keys
        )
        replace_batch_keys(tx, {row.id: update_options_digest(key, digest)})
    tx.run(
        _UPDATE_TASK,
        id=row.id,
        run_at=run_at,
        options=options,
        start_timeout=explicit.get("start_timeout"),
        restarts_timeout=changes_run_at or "start_timeout" in changes,
        metadata=metadata,
        **values,
    )
    wake_workers(tx, {"", values["queue"]})


def _reschedule_task(tx: QueryExecutor, row: LockedTaskRow, changes: Mapping[str, Any]) -> datetime:
    if row.is_suspended:
        awaited = "children" if row.awaiting else "a signal"
        raise InvalidOption(f"task {row.id} awaits {awaited}, so run_at and delay cannot be set")
    [(now,)] = tx.run(_SELECT_NOW)
    run_at: datetime = changes.get("run_at") or now + timedelta(seconds=changes.get("delay") or 0)
    apply_transitions(tx, [make_ready(row, max((run_at - now).total_seconds(), 0))])
    return run_at
