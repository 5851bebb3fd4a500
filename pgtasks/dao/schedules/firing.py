"""Firing schedules. A schedule's row lock ensures that each tick creates at most one task."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta

import msgspec
from msgspec.structs import replace

from pgtasks.dao.batches import describe_error, isolate_statement, run_batch
from pgtasks.dao.flow_control.unique_keys import use_short_key_timeout
from pgtasks.dao.fragments import NOW, SCHEDULE_CAN_FIRE, build_select_list
from pgtasks.dao.quarantine import BatchJob, is_not_quarantined
from pgtasks.dao.schedules.definitions import select_schedule_row
from pgtasks.dao.schedules.runs import NewRun, insert_schedule_runs
from pgtasks.dao.tasks.insert import insert_tasks
from pgtasks.db.statement import SCHEMA, QueryExecutor, Statement, dump_json
from pgtasks.errors import TaskBusy
from pgtasks.model.new_task import InsertParams
from pgtasks.model.schedule import load_call
from pgtasks.model.timing import Timing

_MAX_MISSED_TICKS = 100
_MIN_ERROR_EVENT_INTERVAL = 60


class _ScheduleRow(msgspec.Struct):
    name: str
    timing: str
    call: str
    next_run_at: datetime | None
    last_run_at: datetime | None
    running_id: int | None
    runs: int
    saved_state: str | None
    now: datetime


class FiredSchedules(msgspec.Struct):
    """The queues that received runs, and by name the error of each schedule that cannot fire."""

    queues: set[str] = set()
    errors: dict[str, Exception] = {}


_COLUMNS = build_select_list(_ScheduleRow, saved_state=t"saved_state::text", now=NOW)
_SELECT = t"SELECT {_COLUMNS} FROM {SCHEMA}.schedules t"
CAN_FIRE = t"{SCHEDULE_CAN_FIRE} AND {is_not_quarantined(BatchJob.SCHEDULE, t'name')}"
_IS_DUE = t"{CAN_FIRE} AND next_run_at <= {NOW}"
_SELECT_DUE = Statement(t"""
    SELECT name, octet_length(call) + coalesce(octet_length(saved_state::text), 0)
    FROM {SCHEMA}.schedules WHERE {_IS_DUE} ORDER BY next_run_at LIMIT 1000
""")
_LOCK_DUE = Statement(t"""
    {_SELECT} WHERE name = ANY($names::text[]) AND ({_IS_DUE}) IS TRUE
    ORDER BY next_run_at FOR UPDATE SKIP LOCKED
""")
_LOCK_ONE = Statement(t"{_SELECT} WHERE name = $name::text FOR UPDATE")

_ADVANCE = Statement(t"""
    UPDATE {SCHEMA}.schedules s
    SET next_run_at = a.next_run_at, last_run_at = a.last_run_at, running_id = a.running_id,
        runs = a.runs, error = NULL, retry_at = NULL
    FROM json_to_recordset($rows::text::json) AS a(
        name text, next_run_at timestamptz, last_run_at timestamptz, running_id bigint, runs bigint
    )
    WHERE s.name = ANY(ARRAY[a.name])
""")

_SET_ERROR = Statement(t"""
    UPDATE {SCHEMA}.schedules SET error = $error::text WHERE name = $name::text
""")


def fire_due_schedules(db: QueryExecutor) -> FiredSchedules:
    """Enqueue the runs of one batch of due schedules, and advance them in the same transaction.

    A schedule that cannot be decoded or whose run is refused is quarantined, and keeps its ticks.
    """
    sizes: dict[str, int] = dict(db.run(_SELECT_DUE))
    report = run_batch(
        db, BatchJob.SCHEDULE, sizes.keys(), _fire_schedules, get_size=sizes.__getitem__
    )
    fired = FiredSchedules(set(report.results))
    for name, failure in report.failures.items():
        if not failure.failure_count:
            continue
        if failure.failure_count == 1 or report.retry_delays[name] >= _MIN_ERROR_EVENT_INTERVAL:
            fired.errors[name] = failure.error
        # The schedule's own row may be what refuses writes. The quarantine has the error too.
        with suppress(Exception), isolate_statement(db):
            db.run(_SET_ERROR, name=name, error=describe_error(failure.error))
    return fired


def trigger_schedule(db: QueryExecutor, name: str) -> int:
    """Enqueue an extra run now and return its task id, unless `running_id` is set."""
    with db.transaction() as tx:
        row = _ScheduleRow(*select_schedule_row(tx, _LOCK_ONE, name))
        if row.running_id is not None:
            raise TaskBusy(
                f"schedule {name!r} does not overlap, and its task {row.running_id} has not "
                "finished: wait for it, or cancel it"
            )
        return _enqueue_runs(tx, [row], [(row, _build_insert_params(row, row.now))])[0].task_id


def _fire_schedules(tx: QueryExecutor, names: list[str]) -> set[str]:
    """Return the queues that received runs."""
    rows = [_ScheduleRow(*columns) for columns in tx.run(_LOCK_DUE, names=names)]
    due_runs: list[tuple[_ScheduleRow, InsertParams]] = []
    for row in rows:
        timing = Timing.loads(row.timing)
        max_ticks = _MAX_MISSED_TICKS if timing.overlap else 1
        ticks, row.next_run_at = timing.advance(row.next_run_at or row.now, row.now, max_ticks)
        due_runs += [(row, _build_insert_params(row, tick)) for tick in ticks]
    if rows:
        with use_short_key_timeout(tx, (task for _, (task, _) in due_runs)):
            _enqueue_runs(tx, rows, due_runs)
    return {task.queue for _, (task, _) in due_runs}


def _build_insert_params(row: _ScheduleRow, tick: datetime) -> InsertParams:
    task = load_call(row.call)
    msgspec.json.decode(task.args, type=msgspec.Raw)  # raises if `args` is not valid JSON
    run = replace(task, schedule=row.name, scheduled_for=tick, saved_state=row.saved_state)
    return run, task.args


def _enqueue_runs(
    tx: QueryExecutor, rows: Sequence[_ScheduleRow], due: list[tuple[_ScheduleRow, InsertParams]]
) -> list[NewRun]:
    """Insert the tasks of `due`, record them as runs, and store the advanced `rows`."""
    runs = []
    inserted = insert_tasks(tx, [params for _, params in due])
    for (row, (task, _)), (id, created) in zip(due, inserted, strict=True):
        timing = Timing.loads(row.timing)
        row.runs += 1
        row.last_run_at = task.scheduled_for or row.now
        if created and not timing.overlap:
            row.running_id = id
        elif timing.after is not None:
            # A duplicate does not belong to this schedule, so it will not start the fixed delay.
            row.next_run_at = row.now + timedelta(seconds=timing.after)
        runs.append(NewRun(row.name, row.runs, id, row.last_run_at))
    insert_schedule_runs(tx, runs)
    tx.run(_ADVANCE, rows=dump_json([replace(row, timing="", call="") for row in rows]))
    return runs
