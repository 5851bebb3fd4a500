"""Listing workers and their active tasks."""

from collections import defaultdict
from datetime import datetime

import msgspec

from pgtasks.dao.fragments import IN_BROWSE_INDEX, NOW, WORKER_IS_ALIVE, build_select_list, to_epoch
from pgtasks.db.statement import SCHEMA, QueryExecutor, Statement


class RunningTask(msgspec.Struct, frozen=True):
    """An active task of a worker. `running_for` is the seconds since `started_at`."""

    id: int
    name: str
    queue: str
    attempt: int
    started_at: datetime
    running_for: float


class WorkerInfo(msgspec.Struct, frozen=True):
    """A registered worker process or consumer.

    Attributes:
        queues: The queues that it serves, or None for all queues.
        status: "running", "quiet" or "stopping", or "lost" after its lease has expired.
        heartbeat_age: The seconds since `heartbeat_at`.
        names: The task names that it registers. None for a consumer, which claims any name.
        running: Its active tasks, in the order in which they started.
    """

    id: int
    host: str
    pid: int
    queues: list[str] | None
    concurrency: int
    status: str
    started_at: datetime
    heartbeat_at: datetime
    heartbeat_age: float
    names: list[str] | None
    running: list[RunningTask]


_WORKER_COLUMNS = build_select_list(
    WorkerInfo,
    status=t"CASE WHEN {WORKER_IS_ALIVE} THEN status ELSE 'lost' END",
    heartbeat_age=t"greatest({to_epoch(t'{NOW} - heartbeat_at')}, 0)",
    running=t"NULL",
)
_SELECT_WORKERS = Statement(
    t"SELECT {_WORKER_COLUMNS} FROM {SCHEMA}.workers t ORDER BY host, started_at, id"
)

_RUNNING_FOR = t"greatest({to_epoch(t'{NOW} - started_at')}, 0)"
_SELECT_RUNNING_TASKS = Statement(t"""
    SELECT worker_id, {build_select_list(RunningTask, running_for=_RUNNING_FOR)}
    FROM {SCHEMA}.tasks t WHERE state = 'active' AND {IN_BROWSE_INDEX} ORDER BY started_at, id
""")


def list_workers(db: QueryExecutor) -> list[WorkerInfo]:
    """Return all registered workers with their active tasks, by host and start time."""
    running: dict[int, list[RunningTask]] = defaultdict(list)
    for worker_id, *columns in db.run(_SELECT_RUNNING_TASKS):
        running[worker_id].append(RunningTask(*columns))
    workers = [WorkerInfo(*row) for row in db.run(_SELECT_WORKERS)]
    return [msgspec.structs.replace(worker, running=running[worker.id]) for worker in workers]
