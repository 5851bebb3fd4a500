"""SQL fragments that several DAO modules share."""

from string.templatelib import Template

import msgspec

from pgtasks.db.statement import SCHEMA, join_sql
from pgtasks.model.keys import KeyKind

NOW = t"statement_timestamp()"

# Repeats the predicate of the index `tasks_browse`, which makes that index eligible.
IN_BROWSE_INDEX = t"keep_until IS NULL"

WORKER_IS_ALIVE = t"heartbeat_at + lease > {NOW}"

SCHEDULE_CAN_FIRE = t"""
    NOT paused AND NOT orphaned AND running_id IS NULL AND (retry_at > {NOW}) IS NOT TRUE
"""


def to_epoch(timestamp: Template) -> Template:
    """Return an expression for `timestamp` as a Unix time, or for an interval as seconds."""
    return t"date_part('epoch', {timestamp})"


def has_key_kind(key: Template, kind: KeyKind) -> Template:
    """Return the SQL equivalent of `kind.matches(key)`, which is NULL if `key` is NULL."""
    return t"({key} ^@ {kind.value})"


def notify_workers(payload: Template) -> Template:
    """Return an expression that notifies workers if `$notify` is true.

    `payload` is the queue that has work, or the empty string for maintenance.
    """
    return t"CASE WHEN $notify::boolean THEN {SCHEMA}.wake_workers({payload}) END"


def build_select_list(row_type: type[msgspec.Struct], **expressions: Template | None) -> Template:
    """Return the SELECT list whose rows fit `row_type(*row)`.

    A field reads the column of its own name in the table aliased `t`, unless `expressions` has
    another expression for it. The list ends before the first field that is given as `None`.
    """
    fields = row_type.__struct_fields__
    assert expressions.keys() <= set(fields), expressions.keys() - set(fields)
    columns = []
    for field in fields:
        if (column := expressions.get(field, t"t.{field:i}")) is None:
            break
        columns.append(column)
    return join_sql(t", ", columns)


def select_distinct(
    column: Template, condition: Template, *, ascending: bool = False, table: str = "tasks"
) -> Template:
    """Return a subquery for the distinct values of an index's next column in `table`.

    This is a loose index scan: one probe for each value, not one for each row. In descending
    order a probe finds each value's newest entry, and not the dead entries that await a vacuum.
    """
    direction, operator = (t"ASC", t">") if ascending else (t"DESC", t"<")
    select = t"SELECT {column} FROM {SCHEMA}.{table:i} WHERE {condition}"
    first = t"ORDER BY {column} {direction} LIMIT 1"
    return t"""(
        WITH RECURSIVE scan(value) AS (
            ({select} {first})
            UNION ALL
            SELECT ({select} AND {column} {operator} scan.value {first})
            FROM scan WHERE value IS NOT NULL
        )
        SELECT value FROM scan WHERE value IS NOT NULL
    )"""


def choose_waiting_state(
    run_at: Template, waits_for: Template, admission_keys: Template
) -> Template:
    """Return the state of a waiting task with these values: scheduled, blocked or pending."""
    return t"""CASE
        WHEN {run_at} > {NOW} THEN 'scheduled'
        WHEN {waits_for} = ANY({admission_keys}) THEN 'blocked'
        ELSE 'pending'
    END::{SCHEMA}.task_state"""
