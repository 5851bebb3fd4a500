"""Worker rows, leases, and the claims of dead workers."""

import hashlib
import os
import secrets
import socket
from collections.abc import Container, Sequence
from itertools import groupby, starmap
from operator import attrgetter

import msgspec

from pgtasks.dao.fragments import IN_BROWSE_INDEX, NOW
from pgtasks.dao.notifications import wake_workers
from pgtasks.dao.quarantine import BatchJob, has_never_failed, is_not_quarantined
from pgtasks.dao.tasks.claim import build_claimed_task_columns
from pgtasks.db.statement import SCHEMA, QueryExecutor, Statement, dump_json
from pgtasks.model.attempt import ClaimedTask

MAX_RESCUE_ROWS = 1000

# After a database restart, crash or failover, workers have one lease period to send a heartbeat.
_SERVER_UP_SINCE = t"greatest((SELECT since FROM {SCHEMA}.uptime), pg_postmaster_start_time())"
WORKER_IS_DEAD = t"""(
    greatest(heartbeat_at, {_SERVER_UP_SINCE}) + lease <= {NOW}
    AND EXISTS (SELECT FROM {SCHEMA}.uptime)
)"""

_RECORD_UPTIME = t"""
    INSERT INTO {SCHEMA}.uptime SELECT WHERE NOT EXISTS (SELECT FROM {SCHEMA}.uptime)
    ON CONFLICT DO NOTHING
"""

_RENEW_LEASES = Statement(t"""
    WITH uptime_recorded AS ({_RECORD_UPTIME})
    UPDATE {SCHEMA}.workers SET heartbeat_at = {NOW} WHERE id = ANY($ids::bigint[]) RETURNING id
""")

_INSERT_WORKER = Statement(t"""
    INSERT INTO {SCHEMA}.workers (
        id, host, pid, queues, concurrency, status, lease, names, schedules, schedules_digest
    ) VALUES (
        $id::bigint, $host::text, $pid::integer, $queues::text[], $concurrency::integer,
        $status::text, $lease::float8 * interval '1 s', $names::text[], $schedules::text::jsonb,
        $digest::text
    ) ON CONFLICT DO NOTHING
""")

_DELETE_WORKER = Statement(t"DELETE FROM {SCHEMA}.workers WHERE id = $id::bigint")

_DELETE_DEAD_WORKERS = Statement(t"""
    WITH uptime_recorded AS ({_RECORD_UPTIME})
    DELETE FROM {SCHEMA}.workers WHERE id = ANY(ARRAY(
        SELECT id FROM {SCHEMA}.workers WHERE {WORKER_IS_DEAD} FOR UPDATE SKIP LOCKED
    ))
""")

_UPDATE_WORKER = Statement(t"""
    UPDATE {SCHEMA}.workers
    SET status = coalesce($status::text, status),
        concurrency = coalesce($concurrency::integer, concurrency)
    WHERE id = $id::bigint RETURNING id
""")

_SET_TOKEN = Statement(t"""
    UPDATE {SCHEMA}.tasks SET token = CASE WHEN cancelling THEN abs(token) ELSE $token::bigint END
    WHERE id = ANY($ids::bigint[]) AND abs(token) = abs($token::bigint)
    RETURNING id, cancelling IS NULL
""")

# Omits the arguments and the saved state, which can be large and are not needed for an outcome.
_ACTIVE_TASKS = t"""
    SELECT {build_claimed_task_columns(args=t"''", saved_state=t"NULL")} FROM {SCHEMA}.tasks t
    WHERE state = 'active' AND {IN_BROWSE_INDEX}
"""
_IS_WRITABLE = is_not_quarantined(BatchJob.OUTCOME, t"t.id")
_CLAIMED_TASKS = t"{_ACTIVE_TASKS} AND worker_id = $worker::bigint"
_SELECT_CLAIMED = Statement(t"{_CLAIMED_TASKS} AND {has_never_failed(BatchJob.OUTCOME, t't.id')}")
_SELECT_RELEASABLE = Statement(t"{_CLAIMED_TASKS} AND {_IS_WRITABLE}")
_SELECT_ORPHANED = Statement(t"""{_ACTIVE_TASKS} AND {_IS_WRITABLE} AND NOT EXISTS (
    SELECT FROM {SCHEMA}.workers WHERE id = ANY(ARRAY[t.worker_id]) AND NOT {WORKER_IS_DEAD}
) LIMIT {MAX_RESCUE_ROWS}""")


class WorkerRegistration(msgspec.Struct, frozen=True, kw_only=True):
    """The values of a worker's row."""

    id: int = msgspec.field(default_factory=lambda: secrets.randbits(48))
    pid: int = msgspec.field(default_factory=os.getpid)
    queues: list[str] | None
    concurrency: int
    status: str = "running"
    lease: float
    # The registered task names, or `None` for a consumer that accepts any name.
    names: list[str] | None
    # The fingerprints of the declared schedules, by name.
    schedules: dict[str, str] = {}


def renew_leases(db: QueryExecutor, workers: Sequence[WorkerRegistration]) -> None:
    """Renew the leases of `workers`. Insert the row of a worker that is new or was deleted."""
    renewed = {id for (id,) in db.run(_RENEW_LEASES, ids=[worker.id for worker in workers])}
    for worker in workers:
        if worker.id not in renewed:
            schedules = dump_json(dict(sorted(worker.schedules.items())))
            fields = {
                **msgspec.structs.asdict(worker),
                "host": socket.gethostname(),
                "schedules": schedules,
                "digest": hashlib.sha256(schedules.encode()).hexdigest()[:16],
            }
            db.run(_INSERT_WORKER, **fields)


def delete_worker(db: QueryExecutor, worker: int) -> None:
    """Delete the row of `worker`, which orphans any task that it still has claimed."""
    db.run(_DELETE_WORKER, id=worker)


def delete_dead_workers(db: QueryExecutor) -> None:
    """Delete the unlocked rows of workers whose lease has expired."""
    db.run(_DELETE_DEAD_WORKERS)


def update_worker(
    db: QueryExecutor, worker: int, *, status: str | None = None, concurrency: int | None = None
) -> bool:
    """Set `status` (running, quiet, stopping) or `concurrency`. Return whether the row exists."""
    with db.transaction() as tx:
        wake_workers(tx)
        return bool(tx.run(_UPDATE_WORKER, id=worker, status=status, concurrency=concurrency))


def select_claimed_tasks(db: QueryExecutor, worker: int) -> list[ClaimedTask]:
    """Return the active tasks of `worker`, without their arguments.

    A task whose outcome was refused is omitted: it may have run, so it is left to a rescue.
    """
    return list(starmap(ClaimedTask, db.run(_SELECT_CLAIMED, worker=worker)))


def select_untracked_claims(
    db: QueryExecutor, worker: int, held: Container[tuple[int, int]]
) -> list[ClaimedTask]:
    """Return the claims of `worker` whose (id, token) is not in `held`: their reply was lost."""
    tasks = starmap(ClaimedTask, db.run(_SELECT_RELEASABLE, worker=worker))
    return [task for task in tasks if (task.id, abs(task.token)) not in held]


def mark_unstarted(db: QueryExecutor, tasks: Sequence[ClaimedTask], unstarted: bool) -> set[int]:
    """Mark claims as unstarted by negating their stored tokens, or remove the marks.

    A marked handler cannot have started, so a rescue releases the task without using an attempt.
    The rescue checks the token like any outcome, so it cannot race with the start. Return the ids
    whose token still matches and that have no requested cancellation.
    """
    valid_ids: set[int] = set()
    for token, claim in groupby(tasks, attrgetter("token")):
        ids = [task.id for task in claim]
        rows = db.run(_SET_TOKEN, ids=ids, token=-token if unstarted else token)
        valid_ids.update(id for id, is_valid in rows if is_valid)
    return valid_ids


def is_marked_unstarted(task: ClaimedTask) -> bool:
    """Return whether `mark_unstarted` was in effect when `task` was read from the database."""
    return task.token < 0


def select_orphaned_tasks(db: QueryExecutor) -> list[ClaimedTask]:
    """Return a batch of active tasks whose worker is dead or has no row, without arguments."""
    return list(starmap(ClaimedTask, db.run(_SELECT_ORPHANED)))
