"""The queries of `pgtasks doctor`: unserved work, vacuum and notifications."""

import secrets
from typing import NamedTuple

import psycopg
from psycopg.sql import SQL, Identifier

from pgtasks.dao.due_work import select_due_work
from pgtasks.dao.fragments import NOW, to_epoch
from pgtasks.dao.inspection.filters import BY_NAME
from pgtasks.db.data_source import DataSource
from pgtasks.db.listen import PooledListenError, open_listen_connection
from pgtasks.db.statement import SCHEMA, SCHEMA_NAME, QueryExecutor, Statement
from pgtasks.errors import DatabaseUnavailable

_NOTIFICATION_TIMEOUT = 1.0

_SELECT_PENDING_NAMES = Statement(t"SELECT group_queue, group_name FROM {BY_NAME.list_groups()}")

# Another role's session shows its snapshot but not its timestamps, so either age qualifies.
_SELECT_VACUUM_BLOCKERS = Statement(t"""
    SELECT kind, name, seconds, transactions FROM (
        SELECT 'session', pid::text, {to_epoch(t"{NOW} - xact_start")},
            greatest(age(backend_xmin), age(backend_xid))
        FROM pg_stat_activity
        WHERE pid <> pg_backend_pid() AND (datname = current_database() OR datname IS NULL)
            AND pid NOT IN (SELECT pid FROM pg_stat_progress_vacuum)
        UNION ALL
        SELECT 'prepared', gid, {to_epoch(t"{NOW} - prepared")}, age(transaction)
        FROM pg_prepared_xacts WHERE database = current_database()
        UNION ALL
        SELECT 'slot', slot_name::text, NULL, age(xmin) FROM pg_replication_slots
    ) AS blocker(kind, name, seconds, transactions)
    WHERE transactions >= $transactions::bigint
        OR transactions IS NOT NULL AND seconds >= $seconds::float8
    ORDER BY transactions DESC LIMIT 10
""")

_ESTIMATE_TABLE_ROWS = Statement(t"""
    SELECT pg_stat_get_dead_tuples(tasks), pg_stat_get_live_tuples(tasks), tasks::text
    FROM to_regclass(quote_ident({SCHEMA_NAME}) || '.tasks') AS tasks
""")

_COUNT_FINISHED_IN_LAST_DAY = Statement(t"""
    SELECT count(*) FROM {SCHEMA}.tasks
    WHERE id = ANY($ids::bigint[]) AND finished_at > {NOW} - interval '1 day'
""")

_SELECT_ENCODING = Statement(t"SELECT getdatabaseencoding()::text")

_NOTIFY = Statement(t"SELECT pg_notify($channel::text, '')::text")


class VacuumBlocker(NamedTuple):
    """A "session", "prepared" transaction or replication "slot", and the age of its snapshot."""

    kind: str
    name: str
    seconds: float | None
    transactions: int


def select_pending_names(db: QueryExecutor) -> dict[str, list[str]]:
    """Return the names of the pending tasks, by queue."""
    names: dict[str, list[str]] = {}
    for queue, name in db.run(_SELECT_PENDING_NAMES, state=["pending"]):
        names.setdefault(queue, []).append(name)
    return names


def is_maintenance_overdue(db: QueryExecutor) -> bool:
    """Return whether a delayed task, a request or a schedule is due."""
    due_work = select_due_work(db)
    times = due_work.delayed, due_work.admission, due_work.request, due_work.schedule
    return any(map(due_work.is_due, times))


def select_vacuum_blockers(db: QueryExecutor, seconds: float, xids: int) -> list[VacuumBlocker]:
    """Return the ten oldest snapshots that are at least `seconds` or `xids` transactions old."""
    rows = db.run(_SELECT_VACUUM_BLOCKERS, seconds=seconds, transactions=xids)
    return [VacuumBlocker(*row) for row in rows]


def estimate_table_rows(db: QueryExecutor) -> tuple[int, int, str]:
    """Return the estimated dead and live row counts of `tasks`, and its quoted name."""
    [(dead_rows, live_rows, table_name)] = db.run(_ESTIMATE_TABLE_ROWS)
    return dead_rows, live_rows, table_name


def count_finished_in_last_day(db: QueryExecutor, ids: list[int]) -> int:
    """Return how many of the tasks `ids` finished in the last 24 hours."""
    return int(db.run(_COUNT_FINISHED_IN_LAST_DAY, ids=ids)[0][0])


def select_encoding(db: QueryExecutor) -> str:
    """Return the name of the database's encoding, such as "UTF8"."""
    return str(db.run(_SELECT_ENCODING)[0][0])


def check_listen_connection(
    db: QueryExecutor, source: DataSource, listen_source: DataSource | None
) -> str | None:
    """Send a notification from `db` to a worker's kind of listener. Return the failure, if any."""
    channel = f"pgtasks_probe_{secrets.token_hex(8)}"
    try:
        with open_listen_connection(source, listen_source, read_timeout=5) as listener:
            listener.execute(SQL("LISTEN {}").format(Identifier(channel)))
            db.run(_NOTIFY, channel=channel)
            received = list(listener.notifies(timeout=_NOTIFICATION_TIMEOUT, stop_after=1))
            listener.execute(SQL("UNLISTEN {}").format(Identifier(channel)))
    except (psycopg.Error, DatabaseUnavailable, PooledListenError) as error:
        return str(error).strip().partition("\n")[0]
    return None if received else "a notification did not arrive, as behind a transaction pooler"
