"""Deleting the steps of a locked task, for `Restart` and `from_step`."""

from collections.abc import Sequence
from difflib import get_close_matches

from pgtasks.dao.tasks.insert import NEXT_ID
from pgtasks.dao.workflows.compensations import IS_UNSPENT
from pgtasks.dao.workflows.steps import select_step_rows
from pgtasks.db.statement import SCHEMA, QueryExecutor, Statement, dump_json
from pgtasks.errors import InvalidOption

_MAX_LISTED_KEYS = 50

# Pruning spares a `family_id` while one of its tasks is unfinished. A new one, which is no task's
# id, lets the children of earlier runs be pruned.
_RESTART_TASK = Statement(t"""
    WITH steps AS (DELETE FROM {SCHEMA}.steps WHERE task_id = $id::bigint),
    links AS (DELETE FROM {SCHEMA}.links WHERE parent_id = $id::bigint)
    UPDATE {SCHEMA}.tasks SET args = $args::text::json, args_size = octet_length($args::text),
        attempt = 0, defers = NULL, has_compensations = NULL,
        family_id = CASE WHEN family_id IS NOT NULL THEN {NEXT_ID} END
    WHERE id = $id::bigint
""")

_IS_DELETED = t"(key IN (SELECT json_array_elements_text($keys::text::json))) IS TRUE"

_DELETE_STEPS = Statement(t"""
    WITH deleted_steps AS (
        DELETE FROM {SCHEMA}.steps WHERE task_id = $id::bigint AND {_IS_DELETED}
    ), deleted_links AS (
        DELETE FROM {SCHEMA}.links WHERE parent_id = $id::bigint AND {_IS_DELETED}
    )
    UPDATE {SCHEMA}.tasks SET has_compensations = (
        SELECT true FROM {SCHEMA}.steps
        WHERE task_id = $id::bigint AND {IS_UNSPENT} AND NOT ({_IS_DELETED}) LIMIT 1
    )
    WHERE id = $id::bigint
""")

_INCREMENT_REVISIONS = Statement(t"""
    UPDATE {SCHEMA}.steps SET revision = revision + 1 WHERE task_id = ANY($ids::bigint[])
""")


def restart_task(tx: QueryExecutor, task_id: int, args: str) -> None:
    """Replace the task's arguments, reset its attempts, and delete its steps and dependencies."""
    tx.run(_RESTART_TASK, id=task_id, args=args)


def delete_steps_from(tx: QueryExecutor, task_id: int, key: str) -> None:
    """Delete the step `key`, the steps nested in it and all later steps, with their dependencies.

    Raise `InvalidOption` if the task has no step `key`.
    """
    rows = {row.key: row for row in select_step_rows(tx, task_id)}
    keys = list(rows)
    if key not in rows:
        raise InvalidOption(f"task {task_id} has no step {key!r:.200}: {_describe_keys(key, keys)}")
    # A step is stored after the steps that are nested in it.
    enclosed_keys = {key}
    for row in reversed(rows.values()):
        if row.key in enclosed_keys:
            enclosed_keys.update(row.nested_keys or ())
    start = next(index for index, key in enumerate(keys) if key in enclosed_keys)
    tx.run(_DELETE_STEPS, id=task_id, keys=dump_json(keys[start:]))


def invalidate_cached_steps(tx: QueryExecutor, ids: Sequence[int]) -> None:
    """Make workers load all steps of the tasks in `ids` again, after a change to earlier steps."""
    tx.run(_INCREMENT_REVISIONS, ids=list(ids))


def _describe_keys(unknown_key: str, keys: list[str]) -> str:
    if not keys:
        return "it has no stored steps, so omit from_step"
    if len(keys) <= _MAX_LISTED_KEYS:
        return f"from_step must be one of {', '.join(map(repr, keys))}"
    closest = get_close_matches(unknown_key, keys, _MAX_LISTED_KEYS, cutoff=0)
    return (
        f"the closest of its {len(keys):,} keys are {', '.join(map(repr, closest))}; "
        "`pgtasks task show` lists them all"
    )
