"""Finding the fair groups that have ready tasks."""

from itertools import starmap

import msgspec

from pgtasks.dao.fair_keys import FAIR_GROUP, select_next_groups
from pgtasks.dao.fragments import to_epoch
from pgtasks.dao.tasks.claim import IS_CLAIMABLE, QueueCursor, is_unpaused
from pgtasks.db.statement import QueryExecutor, Statement


class ReadyGroup(msgspec.Struct, frozen=True, gc=False):
    """A fair group, with the ready task that is last in its order."""

    name: str
    weight: float
    newest_ready_at: float
    newest_id: int


_NEXT_GROUPS = select_next_groups(
    t"{IS_CLAIMABLE} AND -priority = $rank::integer AND run_at >= to_timestamp($since::float8)",
    FAIR_GROUP,
    t"run_at DESC, id DESC",
    start=t"$start::text",
    limit=t"$count::integer",
)
_SELECT_READY_GROUPS = Statement(t"""
    SELECT name, weight, {to_epoch(t"run_at")}, id
    FROM (SELECT $queue::text) AS request(queue), LATERAL ({_NEXT_GROUPS}) AS ready
    WHERE {is_unpaused(t"request.queue")}
""")


def select_ready_groups(
    db: QueryExecutor, queue: str, start: QueueCursor, count: int, names: str | None
) -> list[ReadyGroup]:
    """Return the next `count` groups after `start.group` that have claimable tasks at its rank.

    The order is circular. Tasks that became ready before `start.ready_at` are ignored.
    """
    params = {"rank": start.rank, "start": start.group, "since": start.ready_at}
    rows = db.run(_SELECT_READY_GROUPS, queue=queue, count=count, names=names, **params)
    return list(starmap(ReadyGroup, rows))
