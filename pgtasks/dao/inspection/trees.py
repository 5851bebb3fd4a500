"""Reading a bounded part of a workflow tree."""

from collections.abc import Sequence
from typing import Any

import msgspec

from pgtasks.dao.fragments import build_select_list
from pgtasks.dao.tasks.read import decode_or_wrap
from pgtasks.db.statement import SCHEMA, QueryExecutor, Statement

_MAX_ANCESTORS = 100


class TreeMember(msgspec.Struct, frozen=True):
    """A task in a workflow tree. `key` is the step of its parent that created it."""

    id: int
    parent_id: int | None
    name: str
    queue: str
    state: str
    attempt: int
    key: str | None


class WorkflowCall(msgspec.Struct, frozen=True):
    """The call of a task in a workflow. `args` is None if the task is deleted or was not read."""

    id: int
    name: str
    args: Any


_TASK_COLUMNS = build_select_list(TreeMember, state=t"t.state::text", key=None)

_SELECT_ANCESTORS = Statement(t"""
    WITH RECURSIVE ancestors AS (
        SELECT {_TASK_COLUMNS}, 0 AS height FROM {SCHEMA}.tasks t WHERE id = $id::bigint
        UNION ALL
        SELECT {_TASK_COLUMNS}, height + 1
        FROM ancestors JOIN {SCHEMA}.tasks t ON t.id = ANY(ARRAY[ancestors.parent_id])
        WHERE height < {_MAX_ANCESTORS}
    )
    SELECT {_TASK_COLUMNS}, (
        SELECT key FROM {SCHEMA}.links
        WHERE child_id = t.id AND parent_id IS NOT DISTINCT FROM t.parent_id LIMIT 1
    )
    FROM ancestors t ORDER BY height DESC
""")

# The test of `t.parent_id` excludes deduplicated children, which belong to another parent.
_SELECT_CHILDREN = Statement(t"""
    SELECT child.*, dependency.key FROM unnest($parents::bigint[]) AS parent(id), LATERAL (
        SELECT child_id, key FROM {SCHEMA}.links
        WHERE parent_id = parent.id AND child_id <> ALL($skip::bigint[])
        ORDER BY key, position LIMIT $limit::int
    ) AS dependency, LATERAL (
        SELECT {_TASK_COLUMNS} FROM {SCHEMA}.tasks t
        WHERE t.id = dependency.child_id AND t.parent_id = parent.id OFFSET 0
    ) AS child
    LIMIT $limit::int
""")

_COUNT_CHILDREN = Statement(t"""
    SELECT parent_id, count(*) FROM {SCHEMA}.links WHERE parent_id = ANY($parents::bigint[])
    GROUP BY parent_id
""")

# The recursion is evaluated on demand, so it stops at `$limit` rows.
_SELECT_WORKFLOW_CALLS = Statement(t"""
    WITH RECURSIVE members(id) AS (
        SELECT $id::bigint WHERE NOT EXISTS (
            SELECT FROM {SCHEMA}.tasks WHERE id = $id::bigint AND family_id IS NULL
        )
        UNION
        SELECT related.id FROM members, LATERAL (
            SELECT parent_id FROM {SCHEMA}.tasks WHERE id = members.id AND parent_id IS NOT NULL
            UNION ALL
            (SELECT child_id FROM {SCHEMA}.links WHERE parent_id = members.id LIMIT $limit::int)
        ) AS related(id)
    )
    SELECT member.id, coalesce(t.name, ''), CASE
        WHEN sum(t.args_size) OVER (ROWS UNBOUNDED PRECEDING) <= $max_bytes::int THEN t.args::text
    END
    FROM (SELECT id FROM members LIMIT $limit::int) AS member LEFT JOIN LATERAL (
        SELECT name, args, args_size FROM {SCHEMA}.tasks WHERE id = member.id OFFSET 0
    ) AS t ON true
""")

_SELECT_AFFECTED_CHILDREN = Statement(t"""
    SELECT child.id, child.name FROM unnest($parents::bigint[]) AS parent(id), LATERAL (
        SELECT child_id FROM {SCHEMA}.links WHERE parent_id = parent.id AND CASE
            WHEN $failed::boolean THEN ending <> 'completed'
            ELSE ending IS NULL AND is_detached IS NOT TRUE
        END OFFSET 0
    ) AS dependency, LATERAL (
        SELECT id, name FROM {SCHEMA}.tasks t
        WHERE t.id = dependency.child_id AND t.parent_id = parent.id AND CASE
            WHEN $failed::boolean THEN t.state > 'completed'
                AND (SELECT state > 'completed' FROM {SCHEMA}.tasks WHERE id = parent.id)
            ELSE t.state < 'completed' AND t.cancelling IS NOT TRUE
        END OFFSET 0
    ) AS child
""")


def select_workflow_calls(
    db: QueryExecutor, id: int, limit: int, max_bytes: int
) -> list[WorkflowCall]:
    """Return up to `limit` tasks that `id` reaches through parents and children, including `id`.

    The result is empty if the task is in no workflow. Arguments are read up to `max_bytes` in all.
    """
    rows = db.run(_SELECT_WORKFLOW_CALLS, id=id, limit=limit, max_bytes=max_bytes)
    return [WorkflowCall(id, name, args and decode_or_wrap(args)) for id, name, args in rows]


def select_affected_children(
    db: QueryExecutor, parents: Sequence[int], *, failed: bool
) -> dict[int, str]:
    """Return the names, by id, of the unfinished children that are cancelled with `parents`.

    With `failed`, return the archived and cancelled children that are revived with them.
    """
    return dict(db.run(_SELECT_AFFECTED_CHILDREN, parents=list(parents), failed=failed))


def select_ancestors(db: QueryExecutor, id: int) -> list[TreeMember]:
    """Return the path from the root to the task `id`, including both."""
    return [TreeMember(*row) for row in db.run(_SELECT_ANCESTORS, id=id)]


def select_children(
    db: QueryExecutor, parents: list[int], *, skip: list[int], limit: int
) -> list[TreeMember]:
    """Return up to `limit` children of `parents` whose ids are not in `skip`."""
    rows = db.run(_SELECT_CHILDREN, parents=parents, skip=skip, limit=limit)
    return [TreeMember(*row) for row in rows]


def count_children(db: QueryExecutor, parents: list[int]) -> dict[int, int]:
    """Return the number of children by parent id, including children that were pruned."""
    return dict(db.run(_COUNT_CHILDREN, parents=parents))
