"""Compensations: steps of the kind `compensation`, whose result is a task row to insert.

`tasks.has_compensations` is set in the statement that stores the step, so a transition that has
locked the row sees every compensation, and runs no statement for a task that has none.
"""

from collections.abc import Sequence

import msgspec

from pgtasks.dao.tasks.insert import insert_tasks
from pgtasks.db.statement import SCHEMA, QueryExecutor, Statement, dump_json, split_into_batches
from pgtasks.model.compensation import add_compensation_lane
from pgtasks.model.new_task import InsertParams, NewTask
from pgtasks.model.task import State
from pgtasks.model.transitions import Transition

IS_UNSPENT = t"kind = 'compensation' AND compensation_id IS NULL"

_SELECT_SIZES = Statement(t"""
    SELECT ordinal, task_id, key, octet_length(result::text) FROM {SCHEMA}.steps
    WHERE task_id = ANY($ids::bigint[]) AND {IS_UNSPENT}
""")

_SELECT_CALLS = Statement(t"""
    SELECT task_id, (
        SELECT result::text FROM {SCHEMA}.steps WHERE task_id = step.task_id AND key = step.key
    )
    FROM json_to_recordset($steps::text::json) AS step(task_id bigint, key text)
""")

_MARK_ENQUEUED = Statement(t"""
    UPDATE {SCHEMA}.steps t SET compensation_id = step.id, result = NULL
    FROM json_to_recordset($steps::text::json) AS step(task_id bigint, key text, id bigint),
    LATERAL (
        SELECT ctid FROM {SCHEMA}.steps WHERE task_id = step.task_id AND key = step.key OFFSET 0
    ) AS stored
    WHERE t.ctid = stored.ctid
""")

_DELETE_UNSPENT = Statement(t"""
    DELETE FROM {SCHEMA}.steps WHERE task_id = ANY($ids::bigint[]) AND {IS_UNSPENT}
""")

_SELECT_COMPENSATIONS = Statement(t"""
    SELECT ordinal, key, (
        SELECT id FROM {SCHEMA}.tasks WHERE id = compensation_id AND state::text NOT IN (
            'completed', 'archived', 'cancelled'
        )
    )
    FROM {SCHEMA}.steps WHERE task_id = $id::bigint AND kind = 'compensation'
""")

_decode_task = msgspec.json.Decoder(NewTask).decode


def apply_compensations(tx: QueryExecutor, final: Sequence[Transition]) -> None:
    """Enqueue the compensations of archived and cancelled tasks; delete those of completed ones."""
    states = {item.row.id: item.update.state for item in final if item.row.has_compensations}
    if completed_ids := [id for id, state in states.items() if state == State.COMPLETED]:
        tx.run(_DELETE_UNSPENT, ids=completed_ids)
    if failed_ids := [id for id, state in states.items() if state != State.COMPLETED]:
        _enqueue_compensations(tx, failed_ids)


def select_compensations(db: QueryExecutor, task_id: int) -> dict[str, int | None]:
    """Return each compensation's key, oldest first, with the id of its task if it is unfinished."""
    return {key: id for _, key, id in sorted(db.run(_SELECT_COMPENSATIONS, id=task_id))}


def _enqueue_compensations(tx: QueryExecutor, ids: list[int]) -> None:
    # A lane admits its tasks in the order of their ids, so the newest step is inserted first.
    newest_first = sorted(tx.run(_SELECT_SIZES, ids=ids), reverse=True)
    sized = (({"task_id": id, "key": key}, size) for _, id, key, size in newest_first)
    for steps in split_into_batches(sized):
        entries: list[InsertParams] = []
        for task_id, encoded in tx.run(_SELECT_CALLS, steps=dump_json(steps)):
            task = add_compensation_lane(_decode_task(encoded), task_id)
            entries.append((task, task.args))
        for step, (id, _) in zip(steps, insert_tasks(tx, entries), strict=True):
            step["id"] = id
        tx.run(_MARK_ENQUEUED, steps=dump_json(steps))
