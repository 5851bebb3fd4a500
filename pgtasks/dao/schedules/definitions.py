"""Storing, listing, pausing and deleting schedules.

A schedule that code declares has a fingerprint, so that workers of different releases agree on
it. A new definition replaces the stored one. A definition that was replaced is restored only when
no live worker declares the stored one: an old worker that restarts during a deploy changes
nothing, and a rollback takes effect.
"""

import dataclasses
from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any

import msgspec
from msgspec.structs import replace

from pgtasks.codec import decode_json
from pgtasks.dao.fragments import NOW, WORKER_IS_ALIVE, build_select_list
from pgtasks.dao.notifications import wake_workers
from pgtasks.dao.quarantine import BatchJob
from pgtasks.db.statement import SCHEMA, SCHEMA_NAME, QueryExecutor, Statement, dump_json
from pgtasks.errors import InvalidOption, ScheduleNotFound
from pgtasks.model.schedule import Schedule, ScheduleInfo, load_call
from pgtasks.model.timing import Timing

_LOCK_DEFINITIONS = Statement(
    t"SELECT pg_advisory_xact_lock(hashtextextended({SCHEMA_NAME} || 'declare', 0)), {NOW}"
)

_SELECT_LIVE_DECLARATIONS = Statement(t"""
    SELECT DISTINCT declared.key, declared.value FROM (
        SELECT DISTINCT ON (schedules_digest) schedules
        FROM {SCHEMA}.workers WHERE {WORKER_IS_ALIVE}
    ) AS live, jsonb_each_text(live.schedules) AS declared
""")

_SELECT_FINGERPRINTS = Statement(
    t"SELECT name, fingerprint, superseded, orphaned FROM {SCHEMA}.schedules"
)

_SELECT_DECLARING_WORKERS = Statement(
    t"SELECT id FROM {SCHEMA}.workers WHERE {WORKER_IS_ALIVE} AND schedules ? $name::text"
)

# `next_run_at` changes only if `timing` does.
_UPSERT = Statement(t"""
    WITH released AS (
        DELETE FROM {SCHEMA}.quarantine WHERE job = {BatchJob.SCHEDULE.value} AND item = ANY(ARRAY(
            SELECT name FROM json_to_recordset($schedules::text::json) AS definition(name text)
        ))
    )
    INSERT INTO {SCHEMA}.schedules AS s (name, timing, gap, call, fingerprint, next_run_at)
    SELECT * FROM json_to_recordset($schedules::text::json) AS definition(
        name text, timing text, gap float8, call text, fingerprint text, next_run_at timestamptz
    )
    ON CONFLICT (name) DO UPDATE SET
        timing = excluded.timing, gap = excluded.gap, call = excluded.call,
        fingerprint = excluded.fingerprint, orphaned = false, error = NULL, retry_at = NULL,
        superseded = (array_remove(s.fingerprint || s.superseded, NULL))[:10],
        next_run_at = CASE WHEN s.timing = excluded.timing THEN s.next_run_at
            ELSE excluded.next_run_at END
""")

_SET_ORPHANED = Statement(
    t"UPDATE {SCHEMA}.schedules SET orphaned = $orphaned::boolean WHERE name = ANY($names::text[])"
)

# `timing` and `task` hold the stored JSON, which `_build_schedule_info` decodes.
_INFO_COLUMNS = build_select_list(
    ScheduleInfo,
    task=t"t.call",
    queue=t"NULL",
    args=t"NULL",
    timezone=None,
    declared=t"fingerprint IS NOT NULL",
    next_run_at=t"CASE WHEN NOT (paused OR orphaned) THEN next_run_at END",
)
_BY_NAME = t"FROM {SCHEMA}.schedules t WHERE name = $name::text"
_SELECT_ALL = Statement(t"SELECT {_INFO_COLUMNS} FROM {SCHEMA}.schedules t ORDER BY name")
_SELECT_ONE = Statement(t"SELECT {_INFO_COLUMNS} {_BY_NAME}")
_SELECT_TIMING = Statement(t"SELECT timing {_BY_NAME}")
_LOCK_ONE = Statement(t"SELECT paused, next_run_at, {NOW} {_BY_NAME} FOR UPDATE")

_SET_PAUSED = Statement(t"""
    UPDATE {SCHEMA}.schedules SET paused = $paused::boolean, next_run_at = $next_run_at::timestamptz
    WHERE name = $name::text
""")

_DELETE = Statement(t"""
    WITH runs AS (DELETE FROM {SCHEMA}.schedule_runs WHERE schedule = $name::text) DELETE {_BY_NAME}
""")


def reconcile_schedules(db: QueryExecutor, declared_schedules: Collection[Schedule]) -> None:
    """Store a worker's schedules, and mark those that no live worker declares as orphaned."""
    with db.transaction() as tx:
        [(_, now)] = tx.run(_LOCK_DEFINITIONS)
        live = set(tx.run(_SELECT_LIVE_DECLARATIONS))
        stored = {name: columns for name, *columns in tx.run(_SELECT_FINGERPRINTS)}
        changed_rows = []
        for schedule in declared_schedules:
            current, superseded, _ = stored.get(schedule.name, (None, (), False))
            was_replaced = not schedule.stored_fingerprints.isdisjoint(superseded)
            outdated = was_replaced and (schedule.name, current) in live
            if schedule.fingerprint != current and not outdated:
                changed_rows.append(_build_row(schedule, schedule.fingerprint, now))
        _upsert_rows(tx, changed_rows)
        declared_names = {name for name, _ in live} | {s.name for s in declared_schedules}
        for orphaned in (True, False):
            names = [
                name
                for name, (fingerprint, _, was_orphaned) in stored.items()
                if fingerprint and was_orphaned != orphaned == (name not in declared_names)
            ]
            if names:
                tx.run(_SET_ORPHANED, names=names, orphaned=orphaned)


def put_schedule(db: QueryExecutor, schedule: Schedule) -> None:
    """Create or replace a schedule, unless a live worker declares its name."""
    with db.transaction() as tx:
        [(_, now)] = tx.run(_LOCK_DEFINITIONS)
        _ensure_not_declared(tx, schedule.name)
        _upsert_rows(tx, [_build_row(schedule, None, now)])


def select_schedules(db: QueryExecutor) -> list[ScheduleInfo]:
    """Return all stored schedules, ordered by name."""
    return [_build_schedule_info(row) for row in db.run(_SELECT_ALL)]


def select_schedule(db: QueryExecutor, name: str) -> ScheduleInfo:
    """Return the schedule `name`, or raise `ScheduleNotFound`."""
    return _build_schedule_info(select_schedule_row(db, _SELECT_ONE, name))


def select_schedule_timing(db: QueryExecutor, name: str) -> Timing:
    """Return the timing of the schedule `name`, or raise `ScheduleNotFound`."""
    return Timing.loads(*select_schedule_row(db, _SELECT_TIMING, name))


def select_schedule_row(db: QueryExecutor, statement: Statement, name: str) -> Any:
    """Return the row that `statement` selects for `name`, or raise `ScheduleNotFound`."""
    for row in db.run(statement, name=name):
        return row
    raise ScheduleNotFound(f"no schedule is named {name!r}: `pgtasks schedule ls` lists them")


def pause_schedule(db: QueryExecutor, name: str) -> None:
    """Set `paused`, and keep `next_run_at`."""
    with db.transaction() as tx:
        _, next_run_at, _ = select_schedule_row(tx, _LOCK_ONE, name)
        tx.run(_SET_PAUSED, name=name, paused=True, next_run_at=next_run_at)


def resume_schedule(db: QueryExecutor, name: str) -> None:
    """Clear `paused` if it is set, and skip the ticks that were due during the pause."""
    with db.transaction() as tx:
        paused, next_run_at, now = select_schedule_row(tx, _LOCK_ONE, name)
        if not paused:
            return
        if next_run_at and next_run_at <= now and select_schedule(tx, name).task:
            timing = dataclasses.replace(select_schedule_timing(tx, name), missed="skip")
            # A fixed delay has no ticks to skip, and its delay has elapsed.
            next_run_at = timing.advance(next_run_at, now)[1] if timing.after is None else now
        tx.run(_SET_PAUSED, name=name, paused=False, next_run_at=next_run_at)
        wake_workers(tx)


def delete_schedule(db: QueryExecutor, name: str) -> None:
    """Delete a schedule and its run history, unless a live worker declares it."""
    with db.transaction() as tx:
        select_schedule_row(tx, _LOCK_ONE, name)
        _ensure_not_declared(tx, name)
        tx.run(_DELETE, name=name)


def _ensure_not_declared(db: QueryExecutor, name: str) -> None:
    if db.run(_SELECT_DECLARING_WORKERS, name=name):
        raise InvalidOption(
            f"schedule {name!r} is declared in code, and workers would restore it: "
            "change or remove it there, or pause it"
        )


def _build_row(schedule: Schedule, fingerprint: str | None, now: datetime) -> dict[str, object]:
    return {
        "name": schedule.name,
        "timing": schedule.timing.dumps(),
        "gap": schedule.timing.after,
        "call": schedule.call,
        "fingerprint": fingerprint,
        "next_run_at": schedule.timing.first(now),
    }


def _upsert_rows(tx: QueryExecutor, rows: Sequence[dict[str, object]]) -> None:
    if rows:
        tx.run(_UPSERT, schedules=dump_json(rows))
        wake_workers(tx)


def _build_schedule_info(row: Any) -> ScheduleInfo:
    info = ScheduleInfo(*row)
    try:
        task = load_call(info.task or "")
        timing, args = Timing.loads(info.timing), decode_json(task.args)
    except (ValueError, msgspec.DecodeError) as error:
        return replace(info, timing="unreadable", task=None, error=f"{error!s:.500}")
    info = replace(info, timing=timing.describe(), timezone=timing.timezone)
    return replace(info, task=task.name, queue=task.queue, args=args)
