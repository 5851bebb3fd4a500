"""Selection of a batch by queue and priority, so that a backlog delays no other queue.

A job selects its oldest due rows. If they fill the batch, it also selects a share of each queue's
rows, highest priority first.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from string.templatelib import Template

from pgtasks.dao.fragments import select_distinct
from pgtasks.db.statement import MAX_BATCH_BYTES, SCHEMA

MIN_SHARE = 10

# The condition of `select_members` in `select_round_robin`.
IN_CURRENT_GROUP = t"queue = current_queue AND priority = current_priority"


def select_round_robin(
    table: str, condition: Template, select_members: Template, limit: Template
) -> Template:
    """Return a query that divides `limit` rows among the queues, by descending priority in each.

    `condition` must select an index whose next columns are `queue` and `priority`.
    `select_members` is run for each queue and priority, until that queue has its share.
    """
    queues = select_distinct(t"queue", condition, table=table)
    priorities = select_distinct(t"priority", t"{condition} AND queue = current_queue", table=table)
    return t"""
        WITH queues(current_queue) AS MATERIALIZED {queues}
        SELECT share.* FROM queues, LATERAL (
            SELECT member.* FROM {priorities} AS priorities(current_priority),
            LATERAL ({select_members}) AS member
            LIMIT greatest({limit} / greatest((SELECT count(*) FROM queues), 1), {MIN_SHARE})
        ) AS share
    """


def select_tasks_round_robin(
    columns: Template, in_index: Template, is_due: Template, order: Template, limit: Template
) -> Template:
    """Return `select_round_robin` for the tasks that meet `is_due`, in `order` in each group."""
    select_members = t"""
        SELECT {columns} FROM {SCHEMA}.tasks WHERE {in_index} AND {IN_CURRENT_GROUP} AND {is_due}
        ORDER BY {order} LIMIT {limit}
    """
    return select_round_robin("tasks", in_index, select_members, limit)


def limit_group_bytes(rows: Sequence[tuple[int, int, Hashable]]) -> dict[int, int]:
    """Return the size by id of the first (id, size, group) rows that fill each group's share."""
    share = MAX_BATCH_BYTES / max(len({group for _, _, group in rows}), 1)
    totals, sizes = Counter[Hashable](), dict[int, int]()
    for id, size, group in rows:
        if totals[group] < share:
            totals[group] += size
            sizes[id] = size
    return sizes
