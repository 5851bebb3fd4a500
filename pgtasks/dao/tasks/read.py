"""Reading one task: its row, its result or its saved state."""

from string.templatelib import Template
from typing import Any

import msgspec

from pgtasks.codec import decode_json
from pgtasks.dao.fragments import build_select_list
from pgtasks.dao.workflows.requests import has_no_cancel_request
from pgtasks.db.statement import SCHEMA, QueryExecutor, QueryGenerator, Statement
from pgtasks.errors import InvalidValue, TaskError
from pgtasks.model.task import State, StepInfo, TaskInfo

decode_errors = msgspec.json.Decoder(list[TaskError]).decode


class TaskResult(msgspec.Struct, frozen=True):
    """A task's state, with its result and, if it was archived or cancelled, its errors as JSON."""

    id: int
    name: str
    state: str
    reason: str | None
    result: str | None
    errors: str | None


def build_task_info_columns(**overrides: Template) -> Template:
    """Return the SELECT list for `build_task_info`, from `tasks t`."""
    text_fields = ("state", "args", "result", "errors", "metadata", "progress")
    return build_select_list(
        TaskInfo,
        **{field: t"t.{field:i}::text" for field in text_fields} | overrides,
        defers=t"coalesce(t.defers, 0)",
        worker=t"CASE WHEN t.state >= 'active' THEN t.worker_id END",
        cancelling=t"""t.cancelling IS TRUE
            OR (t.finished_at IS NULL AND NOT {has_no_cancel_request(t"t.id")})""",
        gates=t"coalesce(t.gates, ARRAY[]::text[])",
        blocked_on=t"""CASE WHEN t.awaiting IS NOT NULL THEN
                coalesce((SELECT blocked_on FROM {SCHEMA}.waits WHERE task_id = t.id), 'children')
            WHEN t.state IN ('pending', 'blocked') THEN t.waits_for END""",
        awaiting=t"coalesce(t.awaiting, 0)",
        steps=None,
    )


TASK_OR_SUCCESSOR = t"""{SCHEMA}.tasks t WHERE id = (
    WITH RECURSIVE chain(id, next_id) AS (
        SELECT NULL::bigint, $id::bigint
        UNION
        SELECT next_id, (SELECT successor_id FROM {SCHEMA}.successors WHERE task_id = next_id)
        FROM chain WHERE next_id IS NOT NULL
    )
    SELECT id FROM chain WHERE next_id IS NULL
)"""
_RESULT_COLUMNS = build_select_list(
    TaskResult,
    state=t"state::text",
    result=t"result::text",
    errors=t"CASE WHEN state > 'completed' THEN errors::text END",
)
_SELECT_INFO = Statement(t"SELECT {build_task_info_columns()} FROM {TASK_OR_SUCCESSOR}")
_SELECT_ID = Statement(t"SELECT id FROM {TASK_OR_SUCCESSOR}")
_SELECT_RESULT = Statement(t"SELECT {_RESULT_COLUMNS} FROM {TASK_OR_SUCCESSOR}")
_SELECT_UNFINISHED_ID = Statement(
    t"SELECT id FROM {TASK_OR_SUCCESSOR} AND (finished_at IS NULL) IS TRUE"
)
_SELECT_STATE = Statement(t"SELECT saved_state::text FROM {SCHEMA}.tasks WHERE id = $id::bigint")

_SELECT_STEPS = Statement(t"""
    SELECT {build_select_list(StepInfo, result=t"CASE WHEN kind = 'step' THEN result::text END")}
    FROM {SCHEMA}.steps t WHERE task_id = $id::bigint ORDER BY ordinal, created_at, key
""")


def build_task_info(row: tuple[Any, ...]) -> TaskInfo:
    """Decode a row that has the columns of `build_task_info_columns`."""
    fields = dict(zip(TaskInfo.__struct_fields__, row, strict=False))
    for name in ("args", "result", "progress"):
        fields[name] = decode_or_wrap(fields[name] or "null")
    fields["metadata"] = decode_or_wrap(fields["metadata"] or "{}")
    fields["errors"] = decode_errors(fields["errors"])
    fields["state"] = State(fields["state"])
    return TaskInfo(**fields)


def decode_or_wrap(text: str) -> Any:
    """SQL can enqueue JSON that Python cannot represent, such as 1e999. Return that as text."""
    try:
        return decode_json(text)
    except InvalidValue:
        return {"$unreadable": text}


def select_task_info(db: QueryExecutor, id: int) -> TaskInfo | None:
    """Return the task `id`, or the task that replaced it, with its steps."""
    for info in map(build_task_info, db.run(_SELECT_INFO, id=id)):
        for step in (StepInfo(*row) for row in db.run(_SELECT_STEPS, id=info.id)):
            result = decode_json(step.result or "null")
            info.steps.append(msgspec.structs.replace(step, result=result))
        return info
    return None


def resolve_task_id(db: QueryExecutor, id: int) -> int | None:
    """Return `id`, or the id of the task that replaced it, or None if that task does not exist."""
    return next((resolved_id for (resolved_id,) in db.run(_SELECT_ID, id=id)), None)


def generate_unfinished_id_queries(id: int) -> QueryGenerator[int | None]:
    """Return the id of the task `id` or of its successor, if that task exists and is unfinished."""
    rows = yield _SELECT_UNFINISHED_ID, {"id": id}
    return rows[0][0] if rows else None


def select_task_result(db: QueryExecutor, id: int) -> TaskResult | None:
    """Return the state and result of the task `id`, or of the task that replaced it."""
    return next((TaskResult(*row) for row in db.run(_SELECT_RESULT, id=id)), None)


def select_saved_state(db: QueryExecutor, id: int) -> dict[str, Any]:
    """Return the stored `ctx.state` of the task `id`, or an empty dict."""
    return next((decode_json(text) for (text,) in db.run(_SELECT_STATE, id=id) if text), {})
