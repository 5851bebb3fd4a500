"""Operations for tests only: advancing time, emptying tables and creating databases."""

from collections.abc import Iterator
from contextlib import contextmanager

from psycopg.sql import SQL, Identifier

from pgtasks.dao.fragments import NOW, to_epoch
from pgtasks.dao.notifications import wake_workers
from pgtasks.db.connection import open_connection
from pgtasks.db.data_source import DataSource
from pgtasks.db.statement import SCHEMA, SCHEMA_NAME, QueryExecutor, Statement, join_sql


def _build_shift(table: str, columns: str) -> Statement:
    """Return a statement that subtracts `$seconds` from the space-separated `columns`."""
    changes = (t"{c:i} = {c:i} - $seconds::float8 * interval '1 s'" for c in columns.split())
    return Statement(t"UPDATE {SCHEMA}.{table:i} SET {join_sql(t', ', changes)}")


_SHIFT_TASKS = [
    _build_shift(
        "tasks",
        "run_at created_at updated_at started_at finished_at deadline start_deadline keep_until"
        " burst_started_at",
    ),
    _build_shift("unique_keys", "expires_at throttled_until"),
    _build_shift("knocks", "due_at"),
    _build_shift("limit_overrides", "paused_until"),
    _build_shift("steps", "created_at"),
    _build_shift("links", "finished_at"),
    _build_shift("signals", "created_at"),
    _build_shift("waits", "timeout_at"),
    _build_shift("task_requests", "due_at"),
    _build_shift("subscriptions", "declared_at renewed_at"),
    _build_shift("retentions", "recorded_at"),
    _build_shift("quarantine", "first_failed_at last_failed_at retry_at"),
]
_SHIFT_SCHEDULES = _build_shift("schedules", "next_run_at last_run_at retry_at")

# These tables store Unix times.
_SHIFT_LIMITS = Statement(t"""
    WITH holders AS (
        UPDATE {SCHEMA}.key_holders SET admitted_at = admitted_at - $seconds::float8
    )
    UPDATE {SCHEMA}.gates SET next_check_at = next_check_at - $seconds::float8, rate_window = (
        SELECT array_agg(ARRAY[rate_window[i][1] - $seconds::float8, rate_window[i][2]])
        FROM generate_subscripts(rate_window, 1) AS i
    )
""")

_SELECT_WAIT_TIMES = Statement(t"""
    SELECT (SELECT {to_epoch(t"min(run_at) - {NOW}")} FROM {SCHEMA}.tasks WHERE state <= 'retry'), (
        SELECT {to_epoch(t"min(due_at) - {NOW}")} FROM {SCHEMA}.knocks
        WHERE key IN (SELECT waits_for FROM {SCHEMA}.tasks WHERE state = 'blocked')
    )
""")

_SELECT_NEXT_TIMEOUT = Statement(t"""
    SELECT {to_epoch(t"min(timeout_at) - {NOW}")} FROM {SCHEMA}.waits WHERE timeout_at > {NOW}
""")

_SELECT_TABLE_NAMES = Statement(t"""
    SELECT tablename::text FROM pg_tables
    WHERE schemaname = {SCHEMA_NAME} AND tablename <> 'alembic_version' ORDER BY 1
""")

_COUNT_UNFINISHED = Statement(t"SELECT count(*) FROM {SCHEMA}.tasks WHERE finished_at IS NULL")

_DISABLE_JIT = Statement(t"SELECT set_config('jit', 'off', true)")


def disable_jit(db: QueryExecutor) -> None:
    """Turn JIT off until the transaction ends: it takes far longer than a test's statements."""
    db.run(_DISABLE_JIT)


def advance_time(db: QueryExecutor, seconds: float, *, schedules: bool) -> None:
    """Subtract `seconds` from the stored timestamps, because the server's clock cannot be set."""
    with db.transaction() as tx:
        for statement in _SHIFT_TASKS + [_SHIFT_LIMITS] + [_SHIFT_SCHEDULES] * schedules:
            tx.run(statement, seconds=seconds)
        wake_workers(tx)


def select_next_wait_times(db: QueryExecutor) -> tuple[float | None, float | None]:
    """Return the seconds until a delayed task is due, and until a blocked task's next check."""
    [(delay_seconds, admission_seconds)] = db.run(_SELECT_WAIT_TIMES)
    return delay_seconds, admission_seconds


def select_next_timeout(db: QueryExecutor) -> float | None:
    """Return the seconds until the next timeout of `wait_for_signal` or `wait_for_any`."""
    seconds: float | None = db.run(_SELECT_NEXT_TIMEOUT)[0][0]
    return seconds


def count_unfinished_tasks(db: QueryExecutor) -> int:
    """Return the number of tasks that are not in a final state."""
    return int(db.run(_COUNT_UNFINISHED)[0][0])


def truncate_tables(db: QueryExecutor) -> None:
    """Delete all rows from every table except the migration version."""
    tables = (t"{SCHEMA}.{name:i}" for (name,) in db.run(_SELECT_TABLE_NAMES))
    db.run(Statement(t"TRUNCATE {join_sql(t', ', tables)}"))


@contextmanager
def create_temporary_database(conninfo: str, name: str) -> Iterator[None]:
    """Create the database `name`, and drop it when the block exits."""
    with open_connection(DataSource(conninfo), None) as connection:
        is_utf8 = connection.info.parameter_status("server_encoding") == "UTF8"
        options = SQL("" if is_utf8 else "ENCODING 'UTF8' LOCALE 'C' TEMPLATE template0")
        connection.execute(SQL("CREATE DATABASE {} {}").format(Identifier(name), options))
        try:
            yield
        finally:
            connection.execute(SQL("DROP DATABASE {} WITH (FORCE)").format(Identifier(name)))
