"""Task requests (table `task_requests`): each asks a worker to check or cancel one task.

Inserting a request takes no lock on the task, so a caller's transaction may do it.
`dao.workflows.request_processing` consumes the requests.
"""

from collections.abc import Collection
from enum import StrEnum
from string.templatelib import Template

from pgtasks.dao.fragments import notify_workers
from pgtasks.db.statement import SCHEMA, QueryExecutor, QueryGenerator, Statement


class RequestKind(StrEnum):
    """What a request asks for. The values are stored."""

    # Check whether the task's wait has ended.
    CHECK = "check"
    # As CHECK, and count the unread signals for a SERIALIZABLE sender.
    COUNT = "count"
    CANCEL = "cancel"


_INSERT_REQUESTS = Statement(t"""
    WITH inserted AS (
        INSERT INTO {SCHEMA}.task_requests (task_id, kind)
        SELECT unnest($ids::bigint[]), $kind::text
    )
    SELECT {notify_workers(t"''")}
""")


def has_no_cancel_request(task_id: Template) -> Template:
    """Return a condition that is false while a committed request to cancel `task_id` is pending.

    While there is no such request, the condition costs one index probe for each statement.
    """
    rows = t"SELECT true FROM {SCHEMA}.task_requests r WHERE r.kind = {RequestKind.CANCEL.value}"
    return t"""(
        ({rows} ORDER BY r.task_id LIMIT 1) IS NULL
        OR ({rows} AND r.task_id = {task_id} LIMIT 1) IS NULL
    )"""


def insert_requests(
    tx: QueryExecutor, ids: Collection[int], kind: RequestKind = RequestKind.CHECK
) -> None:
    """Insert a request for each of the tasks `ids`, and notify workers at commit."""
    if ids:
        tx.run(_INSERT_REQUESTS, ids=list(ids), kind=kind.value, notify=tx.notify)


def generate_cancel_request_queries(id: int, notify: bool) -> QueryGenerator[None]:
    """The query of `insert_requests` that cancels the task `id`, for a caller's connection."""
    yield _INSERT_REQUESTS, {"ids": [id], "kind": RequestKind.CANCEL.value, "notify": notify}
