"""Unread signals (table `signals`), and their idempotency keys (table `signal_keys`).

A sender only inserts. `dao.workflows.waits` deletes a signal when a wait receives it.
"""

from collections.abc import Collection, Mapping
from string.templatelib import Template

from pgtasks.dao.workflows.requests import insert_requests
from pgtasks.db.statement import SCHEMA, QueryExecutor, QueryGenerator, Statement, dump_json
from pgtasks.errors import SignalLimitExceeded, TaskNotFound
from pgtasks.model.signals import MAX_UNREAD_BYTES, MAX_UNREAD_COUNT

_SEND_SIGNAL = Statement(t"""
    SELECT status, message FROM {SCHEMA}.try_send_signal(
        $id::bigint, $name::text, $value::text, $key::text, $notify::boolean
    )
""")

_ERROR_TYPES = {"not_found": TaskNotFound, "full": SignalLimitExceeded}

_MOVE_SIGNALS = Statement(t"""
    WITH moves AS MATERIALIZED (
        SELECT key::bigint AS id, value::bigint AS successor FROM json_each_text($ids::text::json)
    ), moved_keys AS (
        UPDATE {SCHEMA}.signal_keys SET task_id = successor FROM moves
        WHERE task_id = ANY(ARRAY[moves.id])
    ), moved AS (
        UPDATE {SCHEMA}.signals SET task_id = successor FROM moves
        WHERE task_id = ANY(ARRAY[moves.id]) RETURNING task_id
    )
    SELECT DISTINCT task_id FROM moved
""")

_COUNT_UNREAD = Statement(t"""
    WITH counted AS MATERIALIZED (
        SELECT requested.id, (
            SELECT count(*) >= {MAX_UNREAD_COUNT} OR sum(size) >= {MAX_UNREAD_BYTES}
            FROM {SCHEMA}.signals WHERE task_id = requested.id
        ) AS is_full
        FROM unnest($ids::bigint[]) AS requested(id)
    ), deleted AS (
        DELETE FROM {SCHEMA}.signal_overflows
        WHERE task_id = ANY(ARRAY(SELECT id FROM counted WHERE is_full IS NOT TRUE))
    )
    INSERT INTO {SCHEMA}.signal_overflows SELECT id FROM counted WHERE is_full ORDER BY id
    ON CONFLICT DO NOTHING
""")

# Common table expressions that delete the signals, keys and waits of the tasks `$ids`.
DELETE_SIGNAL_ROWS: Template = t"""
    signals AS (DELETE FROM {SCHEMA}.signals WHERE task_id = ANY($ids::bigint[])),
    signal_keys AS (DELETE FROM {SCHEMA}.signal_keys WHERE task_id = ANY($ids::bigint[])),
    overflows AS (DELETE FROM {SCHEMA}.signal_overflows WHERE task_id = ANY($ids::bigint[])),
    waits AS (DELETE FROM {SCHEMA}.waits WHERE task_id = ANY($ids::bigint[]))
"""
_DELETE_SIGNALS = Statement(t"WITH {DELETE_SIGNAL_ROWS} SELECT")


def generate_send_queries(
    id: int, name: str, value: str, idempotency_key: str | None, notify: bool
) -> QueryGenerator[bool]:
    """Insert a signal for the task `id` or its successor. Return false for a repeated key.

    Raises `TaskNotFound` or `SignalLimitExceeded` after a statement that has not failed.
    """
    params = {"id": id, "name": name, "value": value, "key": idempotency_key, "notify": notify}
    [(status, message)] = yield _SEND_SIGNAL, params
    if error_type := _ERROR_TYPES.get(status):
        raise error_type(message)
    return bool(status == "sent")


def move_signals(tx: QueryExecutor, successor_ids: Mapping[int, int]) -> None:
    """Give the signals and keys of replaced duplicates to their successors."""
    if successor_ids:
        insert_requests(tx, [id for (id,) in tx.run(_MOVE_SIGNALS, ids=dump_json(successor_ids))])


def delete_signals(tx: QueryExecutor, ids: Collection[int]) -> None:
    """Delete the signals and keys of the tasks `ids`, which no longer exist."""
    if ids:
        tx.run(_DELETE_SIGNALS, ids=list(ids))


def update_overflows(tx: QueryExecutor, ids: Collection[int]) -> None:
    """Record which of the tasks `ids` are at a limit of unread signals."""
    if ids:
        tx.run(_COUNT_UNREAD, ids=list(ids))
