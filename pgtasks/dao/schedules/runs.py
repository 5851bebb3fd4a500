"""The run history of schedules, and the update of a schedule when its run finishes."""

from collections.abc import Iterable
from datetime import datetime

import msgspec

from pgtasks.dao.fragments import NOW, build_select_list
from pgtasks.db.statement import SCHEMA, QueryExecutor, Statement, dump_json
from pgtasks.errors import InvalidOption, KeyTaken
from pgtasks.model.schedule import ScheduleRun
from pgtasks.model.task import State
from pgtasks.model.timing import Timing
from pgtasks.model.transitions import LockedTaskRow

_MAX_RETAINED_RUNS = 100

_INSERT_RUNS = Statement(t"""
    WITH inserted AS (
        INSERT INTO {SCHEMA}.schedule_runs (schedule, number, task_id, scheduled_for)
        SELECT * FROM json_to_recordset($runs::text::json)
        AS run(schedule text, number bigint, task_id bigint, scheduled_for timestamptz)
        RETURNING schedule, number
    )
    DELETE FROM {SCHEMA}.schedule_runs old USING inserted
    WHERE old.schedule = ANY(ARRAY[inserted.schedule])
        AND old.number = ANY(ARRAY[inserted.number - {_MAX_RETAINED_RUNS}])
""")

_SELECT_RUNS = Statement(t"""
    SELECT {build_select_list(ScheduleRun, state=t"state::text", finished_at=t"finished_at")}
    FROM {SCHEMA}.schedule_runs t LEFT JOIN {SCHEMA}.tasks ON tasks.id = ANY(ARRAY[task_id])
    WHERE t.schedule = $name::text ORDER BY number DESC
""")

# A run starts with a copy of the state, so the copy in an unstarted or older run is outdated.
_FINISH_RUNS = Statement(t"""
    UPDATE {SCHEMA}.schedules s SET
        saved_state = CASE WHEN run.state_id >= coalesce(state_task_id, 0)
            THEN (SELECT saved_state FROM {SCHEMA}.tasks WHERE id = run.state_id)
            ELSE s.saved_state END,
        state_task_id = greatest(state_task_id, run.state_id),
        running_id = CASE WHEN running_id = ANY(run.ids) THEN NULL ELSE running_id END,
        next_run_at = CASE WHEN running_id = ANY(run.ids) AND gap IS NOT NULL
            THEN {NOW} + gap * interval '1 s' ELSE next_run_at END
    FROM (
        SELECT schedule, array_agg(id),
            max(id) FILTER (WHERE started_at IS NOT NULL AND saved_state IS NOT NULL)
        FROM {SCHEMA}.tasks WHERE id = ANY($ids::bigint[]) GROUP BY schedule
    ) AS run(schedule, ids, state_id)
    WHERE s.name = ANY(ARRAY[run.schedule])
""")

_SELECT_RUNNING = Statement(
    t"SELECT timing, running_id FROM {SCHEMA}.schedules WHERE name = $name::text"
)
_SET_RUNNING = Statement(
    t"UPDATE {SCHEMA}.schedules SET running_id = $id::bigint WHERE name = $name::text"
)


class NewRun(msgspec.Struct, frozen=True):
    """A row to insert into `schedule_runs`."""

    schedule: str
    number: int
    task_id: int
    scheduled_for: datetime


def insert_schedule_runs(tx: QueryExecutor, runs: list[NewRun]) -> None:
    """Append `runs` to the history, and delete those beyond a schedule's latest 100."""
    if runs:
        tx.run(_INSERT_RUNS, runs=dump_json(runs))


def select_schedule_runs(db: QueryExecutor, name: str) -> list[ScheduleRun]:
    """Return the retained runs of the schedule `name`, newest first."""
    runs = [ScheduleRun(*row) for row in db.run(_SELECT_RUNS, name=name)]
    return [msgspec.structs.replace(run, state=run.state and State(run.state)) for run in runs]


def finish_schedule_runs(tx: QueryExecutor, finished_rows: Iterable[LockedTaskRow]) -> None:
    """Clear `running_id` of each run's schedule, start a fixed delay, and copy the saved state.

    Only a run that has started, and is no older than `state_task_id`, writes the state.
    """
    if ids := [row.id for row in finished_rows if row.schedule]:
        tx.run(_FINISH_RUNS, ids=ids)


def reopen_schedule_runs(tx: QueryExecutor, revived_rows: Iterable[LockedTaskRow]) -> None:
    """Set `running_id` to each revived run whose locked schedule does not allow overlap.

    Raise `KeyTaken` if another run of that schedule is unfinished.
    """
    for row in (row for row in revived_rows if row.schedule):
        for timing, running_id in tx.run(_SELECT_RUNNING, name=row.schedule):
            if _allows_overlap(timing):
                continue
            if running_id not in (None, row.id):
                raise KeyTaken(
                    f"task {row.id} cannot be revived while task {running_id} is unfinished, "
                    f"because schedule {row.schedule!r} has overlap=False: wait for that task or "
                    "cancel it, and pause the schedule if it fires again too soon"
                )
            tx.run(_SET_RUNNING, name=row.schedule, id=row.id)


def _allows_overlap(stored_timing: str) -> bool:
    try:
        return Timing.loads(stored_timing).overlap
    except InvalidOption:
        return False
