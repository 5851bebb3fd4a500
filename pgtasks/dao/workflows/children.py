"""Dependencies of parents on children (table `links`).

A parent's row lock guards its dependencies and `awaiting`, the number that are awaited and
unresolved. The dependency on a started child is awaited only while a wait includes that child.
"""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from pgtasks.dao.flow_control.unique_keys import use_short_key_timeout
from pgtasks.dao.fragments import NOW
from pgtasks.dao.tasks.insert import Inserted, insert_tasks
from pgtasks.dao.tasks.lock import select_existing_ids
from pgtasks.dao.workflows.requests import insert_requests
from pgtasks.db.statement import SCHEMA, QueryExecutor, Statement, dump_json, split_into_batches
from pgtasks.errors import RowLockedError
from pgtasks.model.item_batches import set_fair_key
from pgtasks.model.keys import KeyKind
from pgtasks.model.outcomes import Spawned
from pgtasks.model.transitions import LockedTaskRow

_INSERT_DEPENDENCIES = Statement(t"""
    INSERT INTO {SCHEMA}.links
        (parent_id, key, position, child_id, name, argument_checksums, is_detached, is_awaited)
    SELECT $parent::bigint, $key::text, position, id, name, checksums,
        $is_detached::boolean, $is_detached::boolean IS NULL
    FROM json_to_recordset($children::text::json)
        AS child(position integer, id bigint, name text, checksums text)
""")

# Copies the child's final state into the dependency, so that replay does not need the child's row.
_COPY_FINAL_STATE = t"""
    (ending, result, failure, finished_at) = (
        SELECT CASE WHEN t.reason = 'deleted' OR t.id IS NULL THEN 'deleted' ELSE t.state::text END,
            t.result,
            CASE WHEN t.state IS DISTINCT FROM 'completed' THEN
                json_build_array(coalesce(t.reason, 'deleted'), t.errors -> -1)::text
            END,
            coalesce(t.finished_at, {NOW})
        FROM (SELECT) AS single_row LEFT JOIN {SCHEMA}.tasks t ON t.id = dependency.child_id
    )
"""

_RESOLVE_BY_CHILD = Statement(t"""
    WITH resolved AS (
        UPDATE {SCHEMA}.links dependency SET {_COPY_FINAL_STATE}
        WHERE child_id = ANY($ids::bigint[]) AND ending IS NULL
        RETURNING parent_id, is_awaited
    ), counted AS (
        UPDATE {SCHEMA}.tasks t SET awaiting = awaiting - finished.count
        FROM (SELECT parent_id, count(*) FROM resolved WHERE is_awaited GROUP BY 1) AS finished
        WHERE t.id = ANY(ARRAY[finished.parent_id]) AND awaiting IS NOT NULL
        RETURNING t.id, t.awaiting,
            (SELECT true FROM {SCHEMA}.waits WHERE task_id = t.id) AS has_wait
    )
    SELECT id, has_wait FROM counted WHERE awaiting <= 0 OR has_wait
""")

_RESOLVE_FINISHED = t"""
    UPDATE {SCHEMA}.links dependency SET {_COPY_FINAL_STATE}
    WHERE ending IS NULL AND coalesce(
        (SELECT finished_at IS NOT NULL FROM {SCHEMA}.tasks WHERE id = dependency.child_id), true
    )
"""
_RESOLVE_BY_PARENT = Statement(t"{_RESOLVE_FINISHED} AND parent_id = ANY($ids::bigint[])")
_RESOLVE_BY_KEY = Statement(
    t"{_RESOLVE_FINISHED} AND parent_id = $parent::bigint AND key = $key::text"
)

_AWAIT_STARTED = Statement(t"""
    UPDATE {SCHEMA}.links SET is_awaited = true
    WHERE parent_id = $parent::bigint AND ending IS NULL
        AND key = ANY(ARRAY(SELECT json_array_elements_text($keys::text::json)))
    RETURNING 1
""")

_STOP_AWAITING_STARTED = Statement(t"""
    UPDATE {SCHEMA}.links SET is_awaited = false
    WHERE parent_id = ANY($ids::bigint[]) AND is_awaited AND is_detached IS NOT NULL
""")

# After a revival, another step's child can also decrement `awaiting`, and resume the parent early.
_COUNT_UNRESOLVED = Statement(t"""
    SELECT count(*) FROM {SCHEMA}.links
    WHERE parent_id = $parent::bigint AND key = $key::text AND ending IS NULL
""")

_SELECT_UNFINISHED_CHILDREN = Statement(t"""
    SELECT child_id FROM {SCHEMA}.links dependency
    WHERE parent_id = ANY($ids::bigint[]) AND ending IS NULL AND is_detached IS NOT TRUE
        AND parent_id = (SELECT parent_id FROM {SCHEMA}.tasks WHERE id = dependency.child_id)
""")

_SELECT_FAILED_CHILDREN = Statement(t"""
    SELECT child_id FROM {SCHEMA}.links
    WHERE parent_id = ANY($ids::bigint[]) AND ending <> 'completed'
""")

# A failed child that was deleted or deduplicated loses its dependency, so replay creates it again.
_REOPEN_BY_PARENT = Statement(t"""
    WITH failed AS MATERIALIZED (
        SELECT ctid, parent_id = (
            SELECT parent_id FROM {SCHEMA}.tasks WHERE id = dependency.child_id
        ) AS is_own_child
        FROM {SCHEMA}.links dependency
        WHERE parent_id = ANY($ids::bigint[]) AND ending <> 'completed'
    ), deleted AS (
        DELETE FROM {SCHEMA}.links
        WHERE ctid = ANY(ARRAY(SELECT ctid FROM failed WHERE is_own_child IS NOT TRUE))
    )
    UPDATE {SCHEMA}.links SET ending = NULL, result = NULL, failure = NULL
    WHERE ctid = ANY(ARRAY(SELECT ctid FROM failed WHERE is_own_child))
""")

# Skips steps with no unresolved dependency, because the parent may have observed their failure.
_REOPEN_BY_CHILD = Statement(t"""
    WITH pending_steps AS MATERIALIZED (
        SELECT DISTINCT parent_id, key FROM {SCHEMA}.links
        WHERE parent_id = ANY($parent_ids::bigint[]) AND ending IS NULL AND is_awaited
    ), reopened AS (
        UPDATE {SCHEMA}.links SET ending = NULL, result = NULL, failure = NULL
        WHERE child_id = ANY($ids::bigint[]) AND ending <> 'completed'
            AND ((parent_id, key) IN (SELECT * FROM pending_steps)) IS TRUE
        RETURNING parent_id
    )
    UPDATE {SCHEMA}.tasks t SET awaiting = awaiting + revived.count
    FROM (SELECT parent_id, count(*) FROM reopened GROUP BY parent_id) AS revived
    WHERE t.id = ANY(ARRAY[revived.parent_id])
""")

# A task with a `family_id` completes on the general path, which resolves dependencies.
_MARK_AWAITED = Statement(t"""
    UPDATE {SCHEMA}.tasks t SET family_id = coalesce(family_id, id)
    WHERE id = $id::bigint AND finished_at IS NULL
    RETURNING id
""")

# FOR KEY SHARE does not conflict with the open transaction of a `ctx.complete`.
_LOCK_FOR_KEY_SHARE = Statement(t"""
    SELECT id FROM {SCHEMA}.tasks WHERE id = ANY($ids::bigint[]) FOR KEY SHARE SKIP LOCKED
""")

_REDIRECT_DEPENDENCIES = Statement(t"""
    UPDATE {SCHEMA}.links SET child_id = $successor::bigint
    WHERE child_id = ANY($ids::bigint[]) AND ending IS NULL
    RETURNING parent_id
""")


def find_parent_conflict(parent: LockedTaskRow, spawned: Spawned) -> str | None:
    """Return an error message if a child needs a key that `parent` holds, or else `None`.

    This rejects the simplest deadlock before any child exists. `deadlocks` detects the others.
    """
    held_keys = {key for key in parent.admission_keys or () if not KeyKind.LIMIT.matches(key)}
    for task, _ in spawned.children.values() if held_keys else ():
        for key in held_keys.intersection(task.admission_keys or ()):
            return (
                f"the child {task.name} needs {key!r}, which task {parent.id} holds until that "
                "child has finished: give the child another lane or key"
            )
    return None


def create_children(tx: QueryExecutor, parent: LockedTaskRow, spawned: Spawned) -> int:
    """Insert a step's children, and return the number of children that `parent` awaits."""
    if spawned.awaited_keys:
        return await_started_children(tx, parent.id, spawned.awaited_keys)
    insert_children(tx, parent, spawned)
    return int(tx.run(_COUNT_UNRESOLVED, parent=parent.id, key=spawned.key)[0][0])


def insert_children(
    tx: QueryExecutor, parent: LockedTaskRow, spawned: Spawned, *, is_detached: bool | None = None
) -> list[Inserted]:
    """Insert a step's children and dependencies. `is_detached` is set only for a started child.

    A child whose unique key is taken is deduplicated: the parent depends on the key's holder.
    """
    root_id = None if is_detached else parent.root_id or parent.id
    insert_params = [
        (replace(task, parent_id=parent.id, root_id=root_id), args)
        for task, args in spawned.children.values()
    ]
    if parent.fair_key is not None:
        insert_params = [
            (task if task.fair_key is not None else set_fair_key(task, parent.fair_key), args)
            for task, args in insert_params
        ]
    with use_short_key_timeout(tx, (task for task, _ in insert_params)):
        inserted = insert_tasks(tx, insert_params)
    checksums = spawned.argument_checksums.get
    children = (
        ({"position": position, "id": id, "name": task.name, "checksums": checksums(position)}, 0)
        for (position, (task, _)), (id, _) in zip(spawned.children.items(), inserted, strict=True)
    )
    step = {"parent": parent.id, "key": spawned.key}
    for batch in split_into_batches(children):
        tx.run(_INSERT_DEPENDENCIES, **step, children=dump_json(batch), is_detached=is_detached)
    if deduplicated_ids := {id for id, created in inserted if not created}:
        _lock_for_key_share(tx, deduplicated_ids)
        tx.run(_RESOLVE_BY_KEY, **step)
    elif is_detached:
        # The child is the root of its own workflow, so that its parent's can be pruned.
        tx.run(_MARK_AWAITED, id=inserted[0][0])
    return inserted


def await_started_children(tx: QueryExecutor, parent_id: int, keys: Sequence[str]) -> int:
    """Make a locked parent await the children of the steps `keys`. Count the unfinished ones."""
    return len(tx.run(_AWAIT_STARTED, parent=parent_id, keys=dump_json(keys)))


def resolve_dependencies(tx: QueryExecutor, ids: Sequence[int]) -> list[int]:
    """Resolve the dependencies on finished tasks. Return the parents that await no more.

    A parent in `wait_for_any` gets a request instead, whose check stores the choice.
    """
    parents = tx.run(_RESOLVE_BY_CHILD, ids=list(ids)) if ids else []
    insert_requests(tx, [id for id, has_wait in parents if has_wait])
    return [id for id, has_wait in parents if not has_wait]


def select_unfinished_children(tx: QueryExecutor, ids: Sequence[int]) -> list[int]:
    """Return the unfinished children of parents in `ids`, unless deduplicated or detached."""
    return [id for (id,) in tx.run(_SELECT_UNFINISHED_CHILDREN, ids=list(ids))] if ids else []


def select_failed_children(tx: QueryExecutor, ids: Sequence[int]) -> list[int]:
    """Return the children of the parents in `ids` that finished without completing."""
    return [id for (id,) in tx.run(_SELECT_FAILED_CHILDREN, ids=list(ids))] if ids else []


def reopen_dependencies(tx: QueryExecutor, ids: Sequence[int]) -> None:
    """Reopen the failed dependencies of the locked, revived parents in `ids`."""
    tx.run(_STOP_AWAITING_STARTED, ids=list(ids))
    tx.run(_REOPEN_BY_PARENT, ids=list(ids))
    tx.run(_RESOLVE_BY_PARENT, ids=list(ids))


def reopen_pending_dependencies(
    tx: QueryExecutor, child_ids: Sequence[int], parent_ids: Sequence[int]
) -> None:
    """Make locked parents await their revived children again, in steps that are still pending."""
    if parent_ids:
        tx.run(_REOPEN_BY_CHILD, ids=list(child_ids), parent_ids=list(parent_ids))


def redirect_dependencies(tx: QueryExecutor, ids: Sequence[int], successor: int) -> list[int]:
    """Make the parents of the duplicates in `ids` await the task `successor`.

    Return the parents that await no more children, because `successor` has already finished.
    """
    if not tx.run(_REDIRECT_DEPENDENCIES, ids=list(ids), successor=successor):
        return []
    _lock_for_key_share(tx, {successor})
    return [] if tx.run(_MARK_AWAITED, id=successor) else resolve_dependencies(tx, [successor])


def _lock_for_key_share(tx: QueryExecutor, ids: Collection[int]) -> None:
    """Block the tasks' final transitions until this transaction's dependencies are visible."""
    if len(tx.run(_LOCK_FOR_KEY_SHARE, ids=list(ids))) < len(select_existing_ids(tx, ids)):
        raise RowLockedError(f"another transaction locks one of the tasks {sorted(ids)[:10]}")
