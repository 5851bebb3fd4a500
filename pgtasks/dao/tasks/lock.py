"""Row locks on tasks and on the rows that their final transitions update, and lock retries."""

import random
import time
from collections.abc import Callable, Collection, Iterable, Iterator

from pgtasks.dao.batches import begin_atomic
from pgtasks.dao.fragments import NOW, build_select_list
from pgtasks.db.statement import SCHEMA, QueryExecutor, Statement
from pgtasks.errors import RowLockedError, RowSkippedError
from pgtasks.model.transitions import LockedTaskRow

LOCKED_ROW_COLUMNS = build_select_list(
    LockedTaskRow,
    state=t"state::text",
    expired=t"deadline <= {NOW}",
    has_start_expired=t"start_deadline <= {NOW}",
    admission_keys=t"gates",
    root_id=t"family_id",
)

_LOCK_TASKS = Statement(t"""
    SELECT {LOCKED_ROW_COLUMNS} FROM {SCHEMA}.tasks t WHERE id = ANY($ids::bigint[])
    FOR UPDATE SKIP LOCKED
""")

_SELECT_EXISTING_IDS = Statement(t"SELECT id FROM {SCHEMA}.tasks WHERE id = ANY($ids::bigint[])")

# Returns the children with a waiting parent that could not be locked.
_LOCK_PARENTS = Statement(t"""
    WITH waiting AS MATERIALIZED (
        SELECT parent_id, child_id FROM {SCHEMA}.links
        WHERE child_id = ANY($ids::bigint[]) AND ending IS NULL
    ), locked AS MATERIALIZED (
        SELECT id FROM {SCHEMA}.tasks WHERE id = ANY(ARRAY(SELECT DISTINCT parent_id FROM waiting))
        FOR UPDATE SKIP LOCKED
    )
    SELECT child_id FROM waiting WHERE parent_id NOT IN (SELECT id FROM locked)
""")

# Returns the schedules that could not be locked.
_LOCK_SCHEDULES = Statement(t"""
    WITH locked AS MATERIALIZED (
        SELECT name FROM {SCHEMA}.schedules WHERE name = ANY($names::text[]) FOR UPDATE SKIP LOCKED
    )
    SELECT name FROM {SCHEMA}.schedules
    WHERE name = ANY($names::text[]) AND name NOT IN (SELECT name FROM locked)
""")

SKIPPED_ROW_MESSAGE = "a BEFORE trigger on tasks returned NULL: return NEW or OLD instead"
_SELECT_IDS = Statement(t"SELECT id FROM {SCHEMA}.tasks WHERE id = ANY($ids::bigint[])")


def lock_rows(tx: QueryExecutor, ids: Collection[int]) -> dict[int, LockedTaskRow]:
    """Lock and return the task rows that exist and that no other transaction has locked."""
    return {row[0]: LockedTaskRow(*row) for row in tx.run(_LOCK_TASKS, ids=[*ids])} if ids else {}


def select_existing_ids(tx: QueryExecutor, ids: Collection[int]) -> set[int]:
    """Return the `ids` that have a task row."""
    return {id for (id,) in tx.run(_SELECT_EXISTING_IDS, ids=list(ids))} if ids else set()


def try_lock_tasks(
    tx: QueryExecutor, ids: Collection[int]
) -> tuple[dict[int, LockedTaskRow], set[int]]:
    """Lock tasks for a final transition: each row, the parents that await it, and its schedule.

    Return the locked rows, and the ids for which another transaction holds one of those locks.
    """
    rows = lock_rows(tx, ids)
    contended_ids = select_existing_ids(tx, [id for id in ids if id not in rows])
    if awaited_ids := [row.id for row in rows.values() if row.may_be_awaited]:
        contended_ids.update(id for (id,) in tx.run(_LOCK_PARENTS, ids=awaited_ids))
    if names := {row.schedule for row in rows.values() if row.schedule}:
        contended_names = {name for (name,) in tx.run(_LOCK_SCHEDULES, names=list(names))}
        contended_ids.update(row.id for row in rows.values() if row.schedule in contended_names)
    return {id: row for id, row in rows.items() if id not in contended_ids}, contended_ids


def generate_lock_attempts(timeout: float, max_delay: float = 0.02) -> Iterator[None]:
    """Yield at once, then after random delays of up to `max_delay` s, for `timeout` seconds."""
    deadline = time.monotonic() + timeout
    yield
    while time.monotonic() <= deadline:
        time.sleep(random.uniform(0, max_delay))
        yield


def lock_tasks(tx: QueryExecutor, ids: Collection[int]) -> dict[int, LockedTaskRow]:
    """Repeat `try_lock_tasks` until every task is locked, or raise `RowLockedError`."""
    rows: dict[int, LockedTaskRow] = {}
    # The timeout is random, so that of two transactions that wait for each other one fails first.
    for _ in generate_lock_attempts(random.uniform(0.25, 0.5), max_delay=0.004):
        locked_rows, ids = try_lock_tasks(tx, ids)
        rows |= locked_rows
        if not ids:
            return rows
    raise RowLockedError(f"task {min(ids)} is locked by another transaction: try again")


def run_with_lock_retry[T](
    db: QueryExecutor, operation: Callable[[QueryExecutor], T], timeout: float = 15
) -> T:
    """Run `operation` in a transaction. Retry on `RowLockedError` for `timeout` seconds."""
    for _ in generate_lock_attempts(timeout):
        try:
            with begin_atomic(db) as tx:
                return operation(tx)
        except RowLockedError as error:
            last_error = error
    raise last_error


def raise_if_skipped(
    tx: QueryExecutor, locked_ids: Iterable[int], written_ids: Iterable[int]
) -> None:
    """Raise `RowSkippedError` if a write to `locked_ids` has omitted a row that still exists."""
    if (ids := set(locked_ids).difference(written_ids)) and tx.run(_SELECT_IDS, ids=list(ids)):
        raise RowSkippedError(SKIPPED_ROW_MESSAGE)
