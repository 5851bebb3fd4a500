"""One statement that finds all due maintenance work, so that an idle worker runs no other."""

from collections.abc import Sequence
from string.templatelib import Template

import msgspec

from pgtasks.dao import fragments
from pgtasks.dao.fragments import NOW, WORKER_IS_ALIVE, to_epoch
from pgtasks.dao.schedules.firing import CAN_FIRE
from pgtasks.dao.tasks.deadlines import EXPIRES_AT
from pgtasks.dao.tasks.promote import CAN_EXPIRE, IS_DELAYED
from pgtasks.dao.tasks.resolve import UNRESOLVED_KEYS, UNRESOLVED_NAME
from pgtasks.dao.workers import WORKER_IS_DEAD
from pgtasks.dao.workflows.request_processing import MAY_PROCESS_REQUEST
from pgtasks.db.statement import SCHEMA, QueryExecutor, Statement
from pgtasks.model.attempt import ClaimedTask


class DueWork(msgspec.Struct, frozen=True):
    """The earliest due time of each kind of maintenance, as Unix times of the database clock."""

    now: float
    delayed: float | None
    deadline: float | None
    # The next admission request.
    admission: float | None
    # The next task request: a signal, a wait's timeout, or a cancel in a caller's transaction.
    request: float | None
    schedule: float | None
    # The names of unresolved tasks.
    unresolved_names: list[str]
    has_dead_workers: bool
    # Digests of the schedules that live workers declare.
    schedule_digests: list[str]
    # From the calling worker's row, which an operator can update.
    status: str | None
    concurrency: int | None

    def is_due(self, time: float | None) -> bool:
        """Return whether `time`, which is one of the due times, has been reached."""
        return time is not None and time <= self.now

    def get_next_time(self) -> float | None:
        """Return the earliest of the due times."""
        times = (self.delayed, self.deadline, self.admission, self.request, self.schedule)
        return min((time for time in times if time is not None), default=None)


def _select_earliest(column: Template, table: str, condition: Template = t"true") -> Template:
    return t"""(
        SELECT {to_epoch(column)} FROM {SCHEMA}.{table:i} WHERE {condition}
        ORDER BY {column} LIMIT 1
    )"""


_DUE_WORK_COLUMNS = fragments.build_select_list(
    DueWork,
    now=to_epoch(NOW),
    delayed=_select_earliest(t"run_at", "tasks", IS_DELAYED),
    deadline=_select_earliest(EXPIRES_AT, "tasks", CAN_EXPIRE),
    admission=_select_earliest(t"due_at", "knocks"),
    request=_select_earliest(t"due_at", "task_requests", MAY_PROCESS_REQUEST),
    schedule=_select_earliest(t"next_run_at", "schedules", CAN_FIRE),
    unresolved_names=t"ARRAY(SELECT {UNRESOLVED_NAME} FROM {UNRESOLVED_KEYS} AS unresolved)",
    has_dead_workers=t"EXISTS (SELECT FROM {SCHEMA}.workers WHERE {WORKER_IS_DEAD})",
    schedule_digests=t"""ARRAY(
        SELECT DISTINCT schedules_digest FROM {SCHEMA}.workers WHERE {WORKER_IS_ALIVE} ORDER BY 1
    )""",
)
_SELECT_DUE_WORK = Statement(t"""
    SELECT {_DUE_WORK_COLUMNS}
    FROM (SELECT) AS single_row LEFT JOIN {SCHEMA}.workers t ON t.id = $worker_id::bigint
""")

_SELECT_CLAIMS = Statement(t"""
    SELECT id, token, cancelling FROM {SCHEMA}.tasks WHERE id = ANY($ids::bigint[])
""")


def select_due_work(db: QueryExecutor, worker: int = 0, since: float = 0.0) -> DueWork:
    """Return the due work. The scan for delayed tasks starts at the Unix time `since`."""
    return DueWork(*db.run(_SELECT_DUE_WORK, worker_id=worker, since=since)[0])


def select_revoked_claims(
    db: QueryExecutor, deliveries: Sequence[ClaimedTask]
) -> tuple[list[ClaimedTask], list[ClaimedTask]]:
    """Return the tasks with a requested cancellation, and those whose token no longer matches."""
    rows = db.run(_SELECT_CLAIMS, ids=[task.id for task in deliveries]) if deliveries else []
    cancelling = {(id, token): cancelling for id, token, cancelling in rows}
    cancelled = [task for task in deliveries if cancelling.get((task.id, task.token))]
    return cancelled, [task for task in deliveries if (task.id, task.token) not in cancelling]
