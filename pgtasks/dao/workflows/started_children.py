"""Children that a running handler starts without suspending."""

from pgtasks.codec import decode_json
from pgtasks.dao.tasks.lock import LOCKED_ROW_COLUMNS, run_with_lock_retry
from pgtasks.dao.workflows.children import insert_children
from pgtasks.dao.workflows.steps import insert_step
from pgtasks.db.statement import SCHEMA, QueryExecutor, Statement, dump_json
from pgtasks.model.attempt import ClaimedTask, StoredStep
from pgtasks.model.outcomes import Spawned
from pgtasks.model.transitions import LockedTaskRow

# This waits for the row while it holds no other lock. An UPDATE's lock, unlike FOR UPDATE, does
# not conflict with a step that has joined the handler's own open transaction.
_LOCK_PARENT = Statement(t"""
    UPDATE {SCHEMA}.tasks t SET family_id = coalesce(family_id, id)
    WHERE id = $id::bigint AND token = $token::bigint AND cancelling IS NULL
    RETURNING {LOCKED_ROW_COLUMNS}
""")

_SELECT_STORED_RESULT = Statement(t"""
    SELECT result::text FROM {SCHEMA}.steps WHERE task_id = $id::bigint AND key = $key::text
        AND (SELECT true FROM {SCHEMA}.links WHERE parent_id = $id::bigint AND key = $key::text)
""")


def start_child(
    db: QueryExecutor, parent: ClaimedTask, spawned: Spawned, *, detach: bool
) -> tuple[int, bool] | None:
    """Insert the one child of `spawned` and its step, unless they exist.

    Return the child's id and whether it was created, which the step stores as its result. Return
    `None` if the token no longer matches or cancellation is requested.
    """

    def insert_child(tx: QueryExecutor) -> tuple[int, bool] | None:
        if not (rows := tx.run(_LOCK_PARENT, id=parent.id, token=parent.token)):
            return None
        for (result,) in tx.run(_SELECT_STORED_RESULT, id=parent.id, key=spawned.key):
            return tuple(decode_json(result))
        [child] = insert_children(tx, LockedTaskRow(*rows[0]), spawned, is_detached=detach)
        step = StoredStep(spawned.kind, spawned.name, dump_json(child))
        insert_step(tx, parent, spawned.key, step)
        return child

    return run_with_lock_retry(db, insert_child)
