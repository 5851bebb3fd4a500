"""Reporting stored options that do not decode, in the `errors` of their tasks."""

from collections.abc import Iterable

from pgtasks.dao.fragments import NOW
from pgtasks.db.encoding import EscapableJson
from pgtasks.db.statement import SCHEMA, QueryExecutor, Statement, dump_json
from pgtasks.model.failures import create_task_error
from pgtasks.model.options import get_options_error
from pgtasks.model.task import Reason
from pgtasks.model.transitions import LockedTaskRow

# Prepended, because the last entry is the cause of a failure, and the first is never evicted.
_PREPEND_ERRORS = Statement(t"""
    UPDATE {SCHEMA}.tasks t SET errors = (u.error || jsonb_build_object('time', {NOW})) || errors
    FROM json_to_recordset($errors::text::json) AS u(id bigint, error jsonb)
    WHERE t.id = ANY(ARRAY[u.id]) AND errors -> 0 -> 'message' IS DISTINCT FROM u.error -> 'message'
""")


def record_option_errors(tx: QueryExecutor, rows: Iterable[LockedTaskRow]) -> None:
    """Add an error, once, to each of the locked `rows` that has an invalid stored option."""
    errors = [
        {"id": row.id, "error": create_task_error(row.attempt, Reason.ERROR, "InvalidOption", text)}
        for row in rows
        if row.options and (text := get_options_error(row.options))
    ]
    if errors:
        tx.run(_PREPEND_ERRORS, errors=EscapableJson(dump_json(errors)))
