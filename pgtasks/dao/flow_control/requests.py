"""Admission requests (table `knocks`), and the locks on the keys that they name.

The statement that changes tasks also inserts their requests. `relation` names the task rows that
it wrote, with the columns `id`, `queue`, `priority`, `gates` and `options`. A request includes a
task's options if the task may have joined a wait queue, or may have new values for a limit.
"""

from collections.abc import Collection, Iterable
from itertools import starmap
from string.templatelib import Template

import msgspec

from pgtasks.dao.fragments import NOW, has_key_kind, select_distinct
from pgtasks.dao.quarantine import BatchJob
from pgtasks.dao.round_robin import IN_CURRENT_GROUP, select_round_robin
from pgtasks.db.statement import SCHEMA, SCHEMA_NAME, QueryExecutor, Statement, dump_json
from pgtasks.model.keys import KeyKind

_BATCH_SIZE = 2000
_BACKLOG_SHARE_SIZE = 300
_MAX_REQUESTS_OF_KEY = 10
# Keys share this many advisory locks, which bounds the entries in the server's lock table.
_LOCK_COUNT = 512

_INSERT_REQUESTS = t"INSERT INTO {SCHEMA}.knocks (key, task_id, options, queue, priority)"


class Request(msgspec.Struct, frozen=True, gc=False):
    """A popped request. `task_id` is `None` if no change to a task has caused it."""

    key: str
    task_id: int | None
    has_options: bool
    # Whether the key has a quarantine row whose delay has passed.
    has_failed: bool


def insert_requests_for_blocked(relation: Template) -> Template:
    """Return an INSERT of requests for the keys that the rows in `relation` are blocked on.

    `relation` also has `state` and `waits_for`. A task that reaches its limits requests them all.
    """
    return t"""
        {_INSERT_REQUESTS} SELECT key, max(id), options, queue, max(priority) FROM (
            SELECT id, options, queue, priority, unnest(CASE
                WHEN {has_key_kind(t"waits_for", KeyKind.LIMIT)}
                THEN gates[array_position(gates, waits_for):] ELSE ARRAY[waits_for]
            END) AS key
            FROM {relation} WHERE state = 'blocked'
        ) AS blocked GROUP BY key, options, queue
    """


def insert_requests_for_all_keys(relation: Template, options: Template = t"options") -> Template:
    """Return an INSERT of one request for each admission key of each row in `relation`.

    The items of a batch key share one request.
    """
    return t"""
        {_INSERT_REQUESTS}
        SELECT DISTINCT key, CASE WHEN NOT {has_key_kind(t"key", KeyKind.BATCH)} THEN id END,
            options::text, queue, priority
        FROM (
            SELECT unnest(gates) AS key, id, {options} AS options, queue, priority FROM {relation}
            WHERE gates IS NOT NULL
        ) AS keyed
    """


_TRY_LOCK_KEY = t"""pg_try_advisory_xact_lock(
    hashtext({SCHEMA_NAME} || ' admission'), hashtext(key) & {_LOCK_COUNT - 1}
)"""


def _build_pop_statement(select_due: Template) -> Statement:
    """The statement returns the number of due requests that it saw, and then the `Request`s.

    The requests of a quarantined key are replaced by one that is due when the quarantine ends.
    """
    failures = t"FROM {SCHEMA}.quarantine WHERE job = {BatchJob.ADMISSION.value}"
    return Statement(t"""
        WITH due(row_id, key) AS MATERIALIZED ({select_due}), popped AS (
            DELETE FROM {SCHEMA}.knocks WHERE ctid = ANY(ARRAY(
                SELECT row_id FROM due WHERE CASE
                    WHEN $keys::text IS NULL OR (SELECT $keys::text::jsonb) ? key
                    THEN {_TRY_LOCK_KEY}
                END
            ))
            RETURNING key, task_id, options IS NOT NULL AS has_options, CASE
                WHEN (SELECT true {failures} LIMIT 1)
                THEN (SELECT retry_at {failures} AND item = key)
            END AS retry_at
        ), postponed AS (
            INSERT INTO {SCHEMA}.knocks (key, due_at)
            SELECT DISTINCT key, retry_at FROM popped WHERE retry_at > {NOW}
        )
        SELECT NULL, count(*), NULL::boolean, NULL::boolean FROM due
        UNION ALL
        SELECT key, task_id, has_options, retry_at IS NOT NULL FROM popped
        WHERE (retry_at > {NOW}) IS NOT TRUE
    """)


_POP_OLDEST = _build_pop_statement(t"""
    SELECT ctid, key FROM {SCHEMA}.knocks WHERE due_at <= {NOW}
    ORDER BY due_at, id LIMIT {_BATCH_SIZE}
""")

# ORDER BY `key` keeps the planner from using the primary key, which starts with `due_at`.
_IS_DUE_IN_GROUP = t"{IN_CURRENT_GROUP} AND due_at <= {NOW}"
_SELECT_REQUESTS_BY_KEY = t"""
    SELECT request.* FROM {select_distinct(t"key", _IS_DUE_IN_GROUP, table="knocks")} AS keys,
    LATERAL (
        SELECT ctid AS row_id, key FROM {SCHEMA}.knocks
        WHERE {IN_CURRENT_GROUP} AND key BETWEEN keys.value AND keys.value AND due_at <= {NOW}
        ORDER BY key, due_at LIMIT {_MAX_REQUESTS_OF_KEY}
    ) AS request
"""
_POP_BY_QUEUE = _build_pop_statement(
    select_round_robin("knocks", t"true", _SELECT_REQUESTS_BY_KEY, t"{_BACKLOG_SHARE_SIZE}")
)

_TRY_LOCK_KEYS = Statement(t"""
    SELECT key FROM json_array_elements_text($keys::text::json) AS key WHERE {_TRY_LOCK_KEY}
""")

_SCHEDULE_REQUESTS = Statement(t"""
    INSERT INTO {SCHEMA}.knocks (key, due_at)
    SELECT request ->> 0, {NOW} + (request ->> 1)::float8 * interval '1 s'
    FROM json_array_elements($requests::text::json) AS request
""")


def pop_requests(tx: QueryExecutor, keys: Collection[str] | None = None) -> list[Request]:
    """Lock the keys of one batch of due requests, and delete and return those requests.

    If the oldest requests fill the batch, add a few for each key, by queue and priority. Skip the
    keys that another transaction has locked, and those not in `keys` if that is given.
    """
    key_set = None if keys is None else dump_json(dict.fromkeys(keys, 0))
    (_, due_count, _, _), *rows = tx.run(_POP_OLDEST, keys=key_set)
    if due_count == _BATCH_SIZE:
        rows += tx.run(_POP_BY_QUEUE, keys=key_set)[1:]
    return list(starmap(Request, rows))


def try_lock_keys(tx: QueryExecutor, keys: Collection[str]) -> set[str]:
    """Lock and return those of `keys` that no other transaction has locked."""
    return {key for (key,) in tx.run(_TRY_LOCK_KEYS, keys=dump_json(keys))} if keys else set()


def schedule_requests(db: QueryExecutor, delays: Iterable[tuple[str, float]]) -> None:
    """Insert a request for each key, which is due after the paired number of seconds."""
    if requests := list(delays):
        db.run(_SCHEDULE_REQUESTS, requests=dump_json(requests))
