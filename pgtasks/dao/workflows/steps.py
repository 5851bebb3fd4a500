"""The writes of a running handler: steps, progress and transactional completions."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from itertools import starmap
from string.templatelib import Template

import msgspec

from pgtasks.dao.fragments import NOW, build_select_list
from pgtasks.dao.quarantine import BatchJob, is_not_quarantined
from pgtasks.db.statement import (
    SCHEMA,
    QueryExecutor,
    QueryGenerator,
    Statement,
    dump_json,
    execute_queries,
    format_array_literal,
)
from pgtasks.model.attempt import ChildResult, ClaimedTask, StoredStep

_KINDS_WITH_CHILDREN = frozenset({"child", "gather", "start_child"})


class StepVersion(msgspec.Struct, frozen=True, order=True, gc=False):
    """Orders a task's steps, and differs once a step has been deleted and stored again."""

    # 0 for the steps that were stored before revision 0002.
    ordinal: int
    # A sequence can repeat its values after a failover.
    created_at: datetime
    key: str
    revision: int


class StepRow(StepVersion, frozen=True):
    """A row of `steps`. `is_owned` is whether the token of the reader still matches."""

    kind: str
    name: str
    result: str | None
    nested_keys: list[str] | None
    is_owned: bool


class LoadedSteps(msgspec.Struct, frozen=True):
    """The result of `select_steps`."""

    # By key. New steps are in the order of their storing.
    steps: dict[str, StoredStep]
    # The version of the task's last step, or None if it has no steps or the token has changed.
    last_version: StepVersion | None
    # Whether the steps up to the requested version are unchanged, and were omitted.
    is_incremental: bool


_IS_OWNED = t"id = $id::bigint AND token = $token::bigint AND cancelling IS NULL"

# FOR KEY SHARE blocks transitions, which lock FOR UPDATE, but not progress updates.
_FROM_OWNED_TASK = t"FROM {SCHEMA}.tasks WHERE {_IS_OWNED} FOR KEY SHARE"


def _build_step_insert(from_task: Template) -> Template:
    return t"""
        INSERT INTO {SCHEMA}.steps (task_id, key, kind, name, result, nested_keys)
        SELECT id, $key::text, $kind::text, $name::text, $result::text::json,
            $nested_keys::text::json
        {from_task}
        ON CONFLICT (task_id, key) DO UPDATE SET name = excluded.name, result = excluded.result
        RETURNING task_id
    """


_INSERT_STEP = Statement(_build_step_insert(_FROM_OWNED_TASK))

# This waits for the task's row lock, but holds no other lock.
_INSERT_COMPENSATION = Statement(t"""
    WITH owned AS (
        UPDATE {SCHEMA}.tasks SET has_compensations = true WHERE {_IS_OWNED} RETURNING id
    )
    {_build_step_insert(t"FROM owned")}
""")

_INSERT_COMPLETION = Statement(t"""
    INSERT INTO {SCHEMA}.receipts
    SELECT id, $result::text::json, $saved_state::text::json {_FROM_OWNED_TASK}
    ON CONFLICT DO NOTHING
    RETURNING pg_current_xact_id()::text
""")

# Inserts nothing unless every claim is valid. `$ids` are the keys of `$results`.
_INSERT_ITEM_COMPLETIONS = Statement(t"""
    WITH owned AS MATERIALIZED (
        SELECT cancelling FROM {SCHEMA}.tasks
        WHERE id = ANY($ids::text::bigint[]) AND token = $token::bigint FOR KEY SHARE
    ), inserted AS (
        INSERT INTO {SCHEMA}.receipts (task_id, result)
        SELECT key::bigint, value::json FROM json_each_text($results::text::json)
        WHERE (SELECT count(*) FROM owned WHERE cancelling IS NULL)
            = cardinality($ids::text::bigint[])
        ON CONFLICT DO NOTHING
        RETURNING task_id
    )
    SELECT count(*), (SELECT count(cancelling) FROM owned), pg_current_xact_id()::text
    FROM inserted
""")

_POP_COMPLETIONS = Statement(t"""
    DELETE FROM {SCHEMA}.receipts WHERE task_id = ANY($ids::bigint[])
    RETURNING task_id, result::text, saved_state::text
""")

_STEP_COLUMNS = build_select_list(
    StepRow,
    result=t"CASE WHEN kind <> 'compensation' AND $token::bigint IS NOT NULL THEN result::text END",
    nested_keys=t"""CASE WHEN nested_keys IS NOT NULL THEN
        ARRAY(SELECT json_array_elements_text(nested_keys))
    END""",
    is_owned=t"EXISTS (SELECT FROM {SCHEMA}.tasks WHERE {_IS_OWNED})",
)
_FROM_STEPS = t"FROM {SCHEMA}.steps t WHERE task_id = $id::bigint"
_SELECT_STEPS = Statement(t"SELECT {_STEP_COLUMNS} {_FROM_STEPS}")
# The ORDER BY selects the index `steps_by_ordinal`.
_SELECT_LATEST_STEPS = Statement(t"""
    SELECT {_STEP_COLUMNS} {_FROM_STEPS} AND ordinal > 0 AND ordinal >= $ordinal::bigint
    ORDER BY ordinal
""")
_SELECT_STEPS_BY_KEY = Statement(t"""
    SELECT stored.* FROM json_array_elements_text($keys::text::json) AS step(key),
    LATERAL (SELECT {_STEP_COLUMNS} {_FROM_STEPS} AND t.key = step.key OFFSET 0) AS stored
""")

_SELECT_STEP_KEY = Statement(t"""
    SELECT key FROM {SCHEMA}.steps WHERE task_id = $id::bigint AND key = $key::text
""")

_SELECT_DEPENDENCIES = Statement(t"""
    SELECT dependency.* FROM json_array_elements_text($keys::text::json) AS step(key), LATERAL (
        SELECT key, position, child_id, name, ending, result::text, failure, argument_checksums
        FROM {SCHEMA}.links WHERE parent_id = $id::bigint AND key = step.key OFFSET 0
    ) AS dependency
""")

_UPDATE_PROGRESS = Statement(t"""
    UPDATE {SCHEMA}.tasks t SET progress = ping.progress::json, updated_at = {NOW}
    FROM json_to_recordset($pings::text::json) AS ping(id bigint, token bigint, progress text),
    LATERAL (
        SELECT ctid FROM {SCHEMA}.tasks WHERE id = ping.id AND token = ping.token
            AND {is_not_quarantined(BatchJob.PROGRESS, t"ping.id")}
        FOR NO KEY UPDATE SKIP LOCKED
    ) AS owned
    WHERE t.ctid = owned.ctid
    RETURNING t.id
""")


def insert_step(db: QueryExecutor, delivery: ClaimedTask, key: str, step: StoredStep) -> bool:
    """Store `step`. Return false if the token no longer matches or cancellation is requested."""
    return execute_queries(generate_step_insert_queries(delivery, key, step), db)


def generate_step_insert_queries(
    delivery: ClaimedTask, key: str, step: StoredStep
) -> QueryGenerator[bool]:
    """The queries of `insert_step`, for the handler's own transaction."""
    values = {"key": key, "kind": step.kind, "name": step.name, "result": step.result}
    values["nested_keys"] = dump_json(step.nested_keys) if step.nested_keys else None
    statement = _INSERT_COMPENSATION if step.kind == "compensation" else _INSERT_STEP
    return bool((yield statement, {"id": delivery.id, "token": delivery.token, **values}))


def generate_step_exists_queries(delivery: ClaimedTask, key: str) -> QueryGenerator[bool]:
    """Return whether the connection sees a step of `delivery` under `key`."""
    return bool((yield _SELECT_STEP_KEY, {"id": delivery.id, "key": key}))


def select_step_rows(db: QueryExecutor, task_id: int, token: int | None = None) -> list[StepRow]:
    """Return all steps of the task, oldest first. Without a `token`, their results are omitted."""
    return sorted(StepRow(*row) for row in db.run(_SELECT_STEPS, id=task_id, token=token))


def select_steps(
    db: QueryExecutor, task: ClaimedTask, after: StepVersion | None, pending_keys: Sequence[str]
) -> LoadedSteps:
    """Return the task's steps with the results of their children.

    If the step of `after` is still stored in that version, return only the later steps, and
    those in `pending_keys`.
    """
    rows: list[StepRow] = []
    params = {"id": task.id, "token": task.token}
    if after and after.ordinal:
        rows = list(starmap(StepRow, db.run(_SELECT_LATEST_STEPS, ordinal=after.ordinal, **params)))
    if not (is_incremental := bool(rows) and _get_version(rows[0]) == after):
        rows = select_step_rows(db, task.id, task.token)
    # While another worker owns the task, its steps can commit out of order.
    last_version = _get_version(rows[-1]) if rows and rows[-1].is_owned else None
    if is_incremental:
        del rows[0]
    if is_incremental and pending_keys:
        pending_rows = db.run(_SELECT_STEPS_BY_KEY, keys=dump_json(pending_keys), **params)
        rows += starmap(StepRow, pending_rows)
    steps = {
        row.key: StoredStep(row.kind, row.name, row.result, nested_keys=row.nested_keys)
        for row in rows
    }
    if keys := [row.key for row in rows if row.kind in _KINDS_WITH_CHILDREN]:
        for key, position, *child in db.run(_SELECT_DEPENDENCIES, id=task.id, keys=dump_json(keys)):
            steps[key].children[position] = ChildResult(*child)
    return LoadedSteps(steps, last_version, is_incremental)


def _get_version(row: StepRow) -> StepVersion:
    return StepVersion(row.ordinal, row.created_at, row.key, row.revision)


def generate_completion_queries(
    delivery: ClaimedTask, result: str | None
) -> QueryGenerator[str | None]:
    """Record a completion in the handler's transaction, and return that transaction's id.

    Return None if the guard of `insert_step` fails.
    """
    values = {"result": result, "saved_state": delivery.saved_state}
    rows = yield _INSERT_COMPLETION, {"id": delivery.id, "token": delivery.token, **values}
    return rows[0][0] if rows else None


def generate_item_completion_queries(
    token: int, results: Mapping[int, str | None]
) -> QueryGenerator[tuple[str | None, bool]]:
    """Like `generate_completion_queries`, for all of a batch's items in `results` or for none.

    Return the transaction's id if they are recorded, and whether one has a requested cancellation.
    """
    params = {"ids": format_array_literal(list(results)), "results": dump_json(results)}
    [(count, cancelled_count, id_)] = yield _INSERT_ITEM_COMPLETIONS, {"token": token, **params}
    return id_ if count == len(results) else None, cancelled_count > 0


def pop_transactional_completions(
    tx: QueryExecutor, ids: Sequence[int]
) -> dict[int, tuple[str | None, str | None]]:
    """Delete and return the (result, saved state) of each transactional completion, by task id.

    Lock the tasks first: only a statement that starts after the row lock sees every completion.
    """
    return {id: (result, state) for id, result, state in tx.run(_POP_COMPLETIONS, ids=list(ids))}


def update_progress(db: QueryExecutor, deliveries: Sequence[ClaimedTask]) -> list[int]:
    """Store the progress of tasks whose token matches and whose row is unlocked. Return the ids."""
    pings = [{"id": task.id, "token": task.token, "progress": task.progress} for task in deliveries]
    return [id for (id,) in db.run(_UPDATE_PROGRESS, pings=dump_json(pings))] if pings else []
