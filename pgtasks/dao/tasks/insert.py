"""Inserts tasks. This may run in a caller's transaction, so it updates and locks no task."""

import asyncio
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat

from msgspec.structs import replace

from pgtasks.dao.flow_control.declarations import is_declared_debounced
from pgtasks.dao.flow_control.requests import insert_requests_for_blocked
from pgtasks.dao.fragments import NOW, choose_waiting_state, has_key_kind, notify_workers
from pgtasks.dao.tasks.deadlines import compute_deadline, compute_start_deadline
from pgtasks.db.pool import Database
from pgtasks.db.statement import (
    MAX_BATCH_BYTES,
    MAX_BATCH_ROWS,
    SCHEMA,
    SCHEMA_NAME,
    Query,
    QueryExecutor,
    QueryGenerator,
    Rows,
    SettingsIndependentStatement,
    Statement,
    dump_json,
    execute_queries,
    split_into_batches,
)
from pgtasks.model.keys import KeyKind
from pgtasks.model.new_task import InsertParams, NewTask

# Most tasks are due now and have no keys. They use one of two short statements.
_READY_COLUMNS = t"""
    name, queue, priority, max_attempts, options, metadata, run_at, created_at, updated_at, state
"""
_READY_VALUES = t"""
    $name::text, $queue::text, $priority::integer, $max_attempts::integer, $options::text,
    $metadata::text::json, {NOW}, {NOW}, {NOW}, 'pending'
"""
_INSERT_ONE = SettingsIndependentStatement(t"""
    INSERT INTO {SCHEMA}.tasks ({_READY_COLUMNS}, args, args_size)
    VALUES ({_READY_VALUES}, $args::text::json, $size::integer)
    RETURNING id, {notify_workers(t"queue")}
""")
_INSERT_UNIFORM = SettingsIndependentStatement(t"""
    WITH inserted AS (
        INSERT INTO {SCHEMA}.tasks ({_READY_COLUMNS}, args, args_size, parent_id, family_id)
        SELECT {_READY_VALUES}, args::json, octet_length(args), $parent_id::bigint, $root_id::bigint
        FROM string_to_table($args::text, chr(30)) AS args
        RETURNING id
    )
    SELECT array_agg(id), {notify_workers(t"$queue::text")} FROM inserted
""")

NEXT_ID = t"""nextval((
    SELECT pg_get_serial_sequence(quote_ident({SCHEMA_NAME}) || '.tasks', 'id')::regclass
))"""

_RESERVE_IDS = Statement(t"SELECT {NEXT_ID} FROM generate_series(1, $count::integer)")

# Such a call does not acquire its key, which would drop the later calls and their arguments.
_IS_DEBOUNCED_BY_NAME = t"""{has_key_kind(t"waits_for", KeyKind.HANDLER)}
    AND unique_ttl IS NULL AND throttle IS NULL AND {is_declared_debounced(t"input_rows.name")}"""

# Returns, for each input row, its id and the id of the task that holds its unique key.
_INSERT_GENERAL = Statement(t"""
    WITH input_rows AS MATERIALIZED (
        SELECT *, coalesce(id, {NEXT_ID}) AS new_id,
            coalesce(run_at, {NOW} + delay * interval '1 s', {NOW}) AS due
        FROM json_to_recordset($tasks::text::json) AS input_row(
            id bigint, name text, queue text, priority integer, max_attempts integer, options text,
            deadline_seconds float8, start_timeout float8,
            metadata text, args text, run_at timestamptz, delay float8, deadline timestamptz,
            waits_for text, gates text[], costs integer[],
            unique_key text, unique_ttl float8, throttle float8,
            parent_id bigint, family_id bigint, schedule text, scheduled_for timestamptz,
            saved_state text, fair_key text
        )
    ), keyed AS MATERIALIZED (
        SELECT *, CASE
            WHEN unique_key IS NULL OR ({_IS_DEBOUNCED_BY_NAME}) THEN new_id
            ELSE {SCHEMA}.take_key(unique_key, new_id, unique_ttl, throttle)
        END AS holder
        FROM input_rows
    ), inserted AS (
        INSERT INTO {SCHEMA}.tasks (
            start_deadline,
            name, queue, priority, max_attempts, options, metadata, args, args_size, run_at,
            created_at, updated_at, state, id, deadline, waits_for, gates, costs, unique_key,
            parent_id, family_id, schedule, scheduled_for, saved_state, fair_key
        )
        SELECT {compute_start_deadline(t"due", NOW, t"scheduled_for", t"start_timeout")},
            name, queue, priority, max_attempts, options, metadata::json, args::json,
            octet_length(args), due, {NOW}, {NOW},
            {choose_waiting_state(t"due", t"waits_for", t"gates")},
            new_id, {compute_deadline(t"deadline", NOW, t"deadline_seconds")},
            waits_for, gates, costs, unique_key, parent_id, family_id,
            schedule, scheduled_for, saved_state::json, fair_key
        FROM keyed WHERE holder = new_id
        RETURNING id, queue, priority, state, waits_for, gates, options
    ), requested AS ({insert_requests_for_blocked(t"inserted")})
    SELECT new_id, holder, (
        SELECT count({notify_workers(t"payload")}) FROM (
            SELECT CASE WHEN state = 'pending' AND waits_for IS NULL THEN queue ELSE '' END
            FROM inserted GROUP BY 1
        ) AS payloads(payload)
    )
    FROM keyed
""")

# The id that a handle should have, and whether the task is new.
type Inserted = tuple[int, bool]


def insert_tasks(db: QueryExecutor, entries: Sequence[InsertParams]) -> list[Inserted]:
    """Insert all of `entries` or none, as scheduled, blocked or pending. Skip duplicates."""
    if len(entries) == 1:  # The fast path: no generator.
        statement, params = _build_insert_query(entries, db.notify)
        return _parse_insert_result(statement, db.run(statement, **params))
    if not needs_transaction(entries):
        return execute_queries(generate_insert_queries(entries, db.notify), db)
    with db.transaction() as tx:
        return execute_queries(generate_insert_queries(entries, db.notify), tx)


async def ainsert_tasks(db: Database, entries: Sequence[InsertParams]) -> list[Inserted]:
    """The async form of `insert_tasks`. It uses a thread if it needs several statements."""
    is_one_statement = len(entries) == 1 or not (
        needs_transaction(entries) or _has_unique_keys(entries)
    )
    if not (entries and is_one_statement):
        return await asyncio.to_thread(insert_tasks, db, entries)
    statement, params = _build_insert_query(entries, db.notify)
    return _parse_insert_result(statement, await db.arun(statement, **params))


def insert_task_stream(db: Database, groups: Iterable[list[InsertParams]]) -> list[Inserted]:
    """Insert each group while the next is being read, all in one transaction."""
    # Entries from the first unique key on are deferred, because all keys must be sorted together.
    deferred: list[InsertParams] = []

    def generate_queries() -> Iterator[Query]:
        for group in groups:
            if deferred or _has_unique_keys(group):
                deferred.extend(group)
            else:
                yield from (
                    _build_insert_query(batch, db.notify) for batch in _split_entries(group)
                )

    inserted: list[Inserted] = []
    with db.try_transaction() as tx:
        if tx is None:
            return insert_tasks(db, [entry for group in groups for entry in group])
        for statement, rows in tx.run_pipelined(generate_queries()):
            inserted += _parse_insert_result(statement, rows)
        return inserted + insert_tasks(tx, deferred)


def needs_transaction(entries: Sequence[InsertParams]) -> bool:
    """Return whether `entries` exceed one batch, and so need a transaction to be atomic."""
    count = len(entries)
    return count > 1 and (
        count > MAX_BATCH_ROWS or sum(_get_entry_sizes(entries)) >= MAX_BATCH_BYTES
    )


def generate_insert_queries(
    entries: Sequence[InsertParams], notify: bool
) -> QueryGenerator[list[Inserted]]:
    """Yield the queries that insert `entries`, with ids ascending in their order."""
    if len(entries) == 1:
        query = _build_insert_query(entries, notify)
        return _parse_insert_result(query[0], (yield query))
    if not _has_unique_keys(entries):
        return (yield from _generate_batch_queries(entries, notify))
    # Keys are taken in sorted order, so that two bulk enqueues cannot deadlock.
    ids = sorted(id for (id,) in (yield _RESERVE_IDS, {"count": len(entries)}))
    order = sorted(range(len(entries)), key=lambda index: entries[index][0].unique_key or "")
    entries_with_ids = [
        (replace(entries[index][0], id=ids[index]), entries[index][1]) for index in order
    ]
    inserted = yield from _generate_batch_queries(entries_with_ids, notify)
    return [result for _, result in sorted(zip(order, inserted, strict=True))]


def _generate_batch_queries(
    entries: Sequence[InsertParams], notify: bool
) -> QueryGenerator[list[Inserted]]:
    inserted: list[Inserted] = []
    for batch in _split_entries(entries):
        query = _build_insert_query(batch, notify)
        inserted += _parse_insert_result(query[0], (yield query))
    return inserted


def _split_entries(entries: Sequence[InsertParams]) -> Iterable[Sequence[InsertParams]]:
    if entries and not needs_transaction(entries):
        return [entries]
    return split_into_batches(zip(entries, _get_entry_sizes(entries), strict=True))


def _get_entry_sizes(entries: Sequence[InsertParams]) -> list[int]:
    return [len(args) + len(task.metadata or "") for task, args in entries]


def _has_unique_keys(entries: Sequence[InsertParams]) -> bool:
    return any(task.unique_key for task, _ in entries)


def _build_insert_query(batch: Sequence[InsertParams], notify: bool) -> Query:
    first, args = batch[0]
    is_uniform = len(batch) == 1 or all(task is first or task == first for task, _ in batch)
    if not (is_uniform and _is_ready(first)):
        tasks = dump_json([replace(task, args=args) for task, args in batch])
        return _INSERT_GENERAL, {"tasks": tasks, "notify": notify}
    params = {
        "name": first.name,
        "queue": first.queue,
        "priority": first.priority,
        "max_attempts": first.max_attempts,
        "options": first.options,
        "metadata": first.metadata,
        "notify": notify,
    }
    if len(batch) == 1 and first.root_id is None:
        return _INSERT_ONE, {**params, "args": args, "size": len(args.encode())}
    # JSON never holds a raw control character, so one can separate the documents.
    args = "\x1e".join([args for _, args in batch])
    params |= {"args": args, "parent_id": first.parent_id, "root_id": first.root_id}
    return _INSERT_UNIFORM, params


def _parse_insert_result(statement: Statement, rows: Rows) -> list[Inserted]:
    if statement is _INSERT_ONE:
        return [(rows[0][0], True)]
    if statement is _INSERT_UNIFORM:
        return list(zip(rows[0][0], repeat(True)))
    return [(holder_id, new_id == holder_id) for new_id, holder_id, _ in rows]


def _is_ready(task: NewTask) -> bool:
    """Return whether `task` sets only the fields that the two short statements store."""
    return task == NewTask(
        task.name, task.queue, task.priority, task.max_attempts, task.options, task.metadata,
        parent_id=task.parent_id, root_id=task.root_id,
    )  # fmt: skip
