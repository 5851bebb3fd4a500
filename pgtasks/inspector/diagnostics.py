"""The checks of `pgtasks doctor`."""

import shlex
import time
from collections.abc import Collection, Iterator
from datetime import UTC
from itertools import groupby
from operator import attrgetter
from typing import Literal

import msgspec

from pgtasks.client.client import Client
from pgtasks.dao.inspection import diagnostics as dao
from pgtasks.dao.inspection.filters import TaskFilter
from pgtasks.dao.inspection.search import MAX_ID, select_newest_ids
from pgtasks.dao.inspection.workers import list_workers
from pgtasks.dao.quarantine import BatchJob, select_failing_items
from pgtasks.dao.queues import select_paused_queues
from pgtasks.dao.schedules.definitions import select_schedules
from pgtasks.errors import SchemaError
from pgtasks.inspector.results import Finding
from pgtasks.validation import convert_to_seconds, validate_integer

_MAX_NAMES = 5
_LISTEN_CHECK_INTERVAL = 300


class Thresholds(msgspec.Struct, frozen=True, kw_only=True):
    """The values at which `Inspector.diagnose` reports a finding.

    Attributes:
        snapshot_seconds: The age in seconds of a snapshot that blocks vacuum.
        snapshot_transactions: The age of such a snapshot in transactions.
        dead_rows: The dead rows in the tasks table, which must also outnumber the live rows.
        archived_per_day: The tasks archived in the last 24 hours.
    """

    snapshot_seconds: float = 300
    snapshot_transactions: int = 1_000_000
    dead_rows: int = 200_000
    archived_per_day: int = 100

    def __post_init__(self) -> None:
        seconds = convert_to_seconds(self.snapshot_seconds, "snapshot_seconds")
        msgspec.structs.force_setattr(self, "snapshot_seconds", seconds)
        for name in ("snapshot_transactions", "dead_rows", "archived_per_day"):
            validate_integer(getattr(self, name), name, minimum=0, maximum=MAX_ID)


class Diagnostics:
    """Runs the checks for one app, and caches the result of the LISTEN check."""

    def __init__(self, app: Client) -> None:
        self._app = app
        self._last_listen_check: tuple[object, float, str | None] = (None, 0, None)

    def run_checks(self, thresholds: Thresholds) -> list[Finding]:
        """Return the findings of all checks, errors first."""
        try:
            findings = [
                *self._check_queues(),
                *self._check_schedules(),
                *self._check_quarantine(),
                *self._check_encoding(),
                *self._check_vacuum(thresholds),
            ]
            findings += [*self._check_listen(), *self._check_archive(thresholds)]
        except SchemaError as error:
            problem, _, fix = str(error).rpartition(": run ")
            return [Finding("schema", "error", problem.replace("the", "The", 1), f"Run {fix}")]
        return sorted(findings, key=lambda finding: finding.severity != "error")

    def _check_queues(self) -> Iterator[Finding]:
        db = self._app.db
        workers, pending = list_workers(db), dao.select_pending_names(db)
        paused = select_paused_queues(db) & pending.keys()
        claiming = [worker for worker in workers if worker.status == "running"]
        unserved, unknown = set(), set()
        for queue in pending.keys() - paused:
            serving = [w for w in claiming if w.queues is None or queue in w.queues]
            names = set(pending[queue])
            for worker in serving:
                names = set() if worker.names is None else names.difference(worker.names)
            if serving:
                unknown |= names
            else:
                unserved.add(queue)
        if unserved:
            queues_argument = shlex.quote(",".join(sorted(unserved)[:_MAX_NAMES]))
            problem = f"No worker serves these queues, which have work: {_format_names(unserved)}"
            fix = f"Start one: `pgtasks worker --queues {queues_argument}`"
            yield Finding("unserved_queue", "error", problem, fix)
        elif all(w.status == "lost" for w in workers) and dao.is_maintenance_overdue(db):
            problem = "Tasks or schedules are due, and no worker is running"
            yield Finding("no_worker", "error", problem, "Start one: `pgtasks worker`")
        if unknown:
            problem = (
                f"No worker of their queue registers these task names: {_format_names(unknown)}"
            )
            fix = (
                "Deploy a worker whose app imports them, add aliases=[...] to a renamed task, "
                "or cancel them with `pgtasks task cancel --name NAME`"
            )
            yield Finding("unknown_name", "error", problem, fix)
        if paused:
            problem = f"These queues are paused and have work: {_format_names(paused)}"
            fix = f"`pgtasks queue resume {shlex.quote(min(paused))}`"
            yield Finding("paused_queue", "warning", problem, fix)
        if lost := [f"{w.host}:{w.pid}" for w in workers if w.status == "lost"]:
            problem = f"The leases of these workers have expired: {_format_names(lost)}"
            fix = "Check their logs. Any running worker rescues their tasks"
            yield Finding("lost_worker", "warning", problem, fix)

    def _check_schedules(self) -> Iterator[Finding]:
        if corrupt := [r.name for r in select_schedules(self._app.db) if r.task is None]:
            problem = (
                f"These schedules cannot be read, so they do not fire: {_format_names(corrupt)}"
            )
            fix = "Define them again, or remove them with `pgtasks schedule rm NAME`"
            yield Finding("corrupt_schedule", "error", problem, fix)

    def _check_quarantine(self) -> Iterator[Finding]:
        items = select_failing_items(self._app.db, _MAX_NAMES)
        for stored_job, group in groupby(items, attrgetter("job")):
            # A newer release may have jobs that this one does not know.
            kind = BatchJob(stored_job).item_kind if stored_job in BatchJob else "item"
            severity: Literal["error", "warning"] = (
                "warning" if stored_job in _HARMLESS_JOBS else "error"
            )
            members = list(group)
            for item in members:
                name = item.item if kind == "task" else repr(item.item)
                problem = f"The {stored_job} of {kind} {name} fails"
                if item is members[-1] and item.item_count > len(members):
                    problem += f", as it does for {item.item_count - len(members):,} more"
                retry_time = f"{item.retry_at.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"
                fix = f"{_suggest_fix(item.error)}. Workers retry it from {retry_time}"
                yield Finding("quarantined", severity, f"{problem}: {item.error}", fix)

    def _check_vacuum(self, thresholds: Thresholds) -> Iterator[Finding]:
        db = self._app.db
        max_ages = thresholds.snapshot_seconds, thresholds.snapshot_transactions
        for kind, name, seconds, transactions in dao.select_vacuum_blockers(db, *max_ages):
            description, fix = _VACUUM_BLOCKER_TEXTS[kind]
            age = f"{transactions:,} transactions" if seconds is None else f"{seconds:,.0f} s"
            problem = f"{description} {name} has blocked vacuum for {age}, which slows claims"
            yield Finding("vacuum_held", "warning", problem, fix.format(name.replace("'", "''")))
        dead, live, table = dao.estimate_table_rows(db)
        if dead >= thresholds.dead_rows and dead > live:
            problem = f"The tasks table has about {dead:,} dead rows to {live:,} live ones"
            fix = f"Run `VACUUM {table}`, and check that autovacuum is on and not blocked"
            yield Finding("dead_rows", "warning", problem, fix)

    def _check_encoding(self) -> Iterator[Finding]:
        if (encoding := dao.select_encoding(self._app.db)) != "UTF8":
            problem = f"The database encoding is {encoding}, which cannot hold Unicode"
            fix = "Dump the database, and restore it into one created with `ENCODING 'UTF8'`"
            yield Finding("encoding", "error", problem, fix)

    def _check_listen(self) -> Iterator[Finding]:
        app = self._app
        if not app.notify:
            return
        # The probe opens a connection, and the dashboard runs the checks every few seconds.
        probed_db, probed_at, failure = self._last_listen_check
        if probed_db is not app.db or time.monotonic() - probed_at > _LISTEN_CHECK_INTERVAL:
            failure = dao.check_listen_connection(app.db, app.data_source, app.listen_source)
            self._last_listen_check = (app.db, time.monotonic(), failure)
        if failure:
            problem = f"LISTEN does not work, so tasks start up to a second late: {failure}"
            fix = "Give workers a direct or session-mode address for it: App(listen_url=...)"
            yield Finding("listen", "warning", problem, fix)

    def _check_archive(self, thresholds: Thresholds) -> Iterator[Finding]:
        db, limit = self._app.db, thresholds.archived_per_day
        newest_ids = select_newest_ids(db, TaskFilter(state=["archived"]), MAX_ID, limit)
        if dao.count_finished_in_last_day(db, newest_ids) >= limit:
            problem = f"The archive is growing: {limit:,} tasks or more in the last day"
            fix = (
                "Find the cause with `pgtasks task ls --state archived`, fix it, "
                "then revive them with `pgtasks task run`"
            )
            yield Finding("growing_archive", "warning", problem, fix)


_VACUUM_BLOCKER_TEXTS = {
    "session": (
        "The transaction of process",
        "Wait for it to finish, or terminate it: `SELECT pg_terminate_backend({})`",
    ),
    "prepared": (
        "The prepared transaction",
        "Finish it: `COMMIT PREPARED '{0}'` or `ROLLBACK PREPARED '{0}'`",
    ),
    "slot": (
        "The replication slot",
        "Let its standby catch up or, if there is none, `SELECT pg_drop_replication_slot('{}')`",
    ),
}


# A failure of these jobs keeps no task from running.
_HARMLESS_JOBS = {BatchJob.PROGRESS, BatchJob.PRUNING, BatchJob.KEY_PRUNING, BatchJob.STATISTICS}

# Keyed by a part of the stored error.
_QUARANTINE_FIXES = {
    "(SQLSTATE 23503)": "Delete the referencing row, or give the foreign key an ON DELETE action",
    "(SQLSTATE 55P03)": "End the transaction that holds the lock",
    "RowLockedError": "End the transaction that holds the lock",
    "(SQLSTATE 42501)": "Grant the missing privilege to the workers' role",
    "(SQLSTATE ": "Change the constraint, trigger or timeout that the error names",
    "timeout": "Raise the timeout, or find what makes the statement slow",
    "no response": "Find the trigger or lock that makes the statement slow",
    "MemoryError": "Give the worker more memory",
}


def _suggest_fix(error: str) -> str:
    fixes = (fix for part, fix in _QUARANTINE_FIXES.items() if part in error)
    return next(fixes, "Remove the cause; the worker's log has the details")


def _format_names(names: Collection[str]) -> str:
    suffix = f" and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else ""
    return ", ".join(sorted(names)[:_MAX_NAMES]) + suffix
