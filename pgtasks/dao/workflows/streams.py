"""Appending to a task's stream, and reading it."""

from collections.abc import Iterable
from itertools import groupby
from operator import itemgetter

import msgspec

from pgtasks.codec import decode_json
from pgtasks.dao.tasks.read import TASK_OR_SUCCESSOR
from pgtasks.dao.watches import STREAM_PREFIX, notify_watchers
from pgtasks.db.statement import SCHEMA, QueryExecutor, Statement, dump_json, split_into_batches
from pgtasks.model.streams import ITEM_OVERHEAD_BYTES, MAX_STREAM_BYTES, StreamBatch, StreamItem

_MAX_PAGE_ROWS = 1000
# A page has its first item, and at most this many more bytes.
_MAX_PAGE_BYTES = 2**20

# `sequence` numbers the writes of one delivery, so a batch that is sent twice is stored once.
# FOR SHARE conflicts with transitions and with `mark_watched`, but not with `ctx.complete`.
_APPEND_ITEMS = Statement(t"""
    WITH batches AS MATERIALIZED (
        SELECT batch.*, coalesce(last.position, 0) AS last_position,
            coalesce(last.total_size, 0) AS last_size,
            CASE WHEN last.token = batch.token THEN last.sequence ELSE 0 END AS stored_count,
            (SELECT token = batch.token FROM {SCHEMA}.tasks WHERE id = batch.task_id) AS is_owned,
            (
                SELECT {notify_watchers(t"true", STREAM_PREFIX)} IS NULL FROM (
                    SELECT id, is_watched FROM {SCHEMA}.tasks
                    WHERE id = batch.task_id AND token = batch.token FOR SHARE SKIP LOCKED
                ) AS t
            ) IS NOT NULL AS is_locked
        FROM json_to_recordset($batches::text::json)
            AS batch(task_id bigint, token bigint, attempt integer, start integer, "values" text[])
        LEFT JOIN LATERAL (
            SELECT position, total_size, token, sequence FROM {SCHEMA}.stream_items
            WHERE task_id = batch.task_id ORDER BY position DESC LIMIT 1
        ) AS last ON true
    ), items AS MATERIALIZED (
        SELECT * FROM (
            SELECT task_id, token, attempt, item.* FROM batches, LATERAL (
                SELECT last_position + start + number - stored_count, start + number, value,
                    last_size + sum(octet_length(value) + {ITEM_OVERHEAD_BYTES})
                        OVER (ROWS UNBOUNDED PRECEDING)
                FROM unnest("values") WITH ORDINALITY AS numbered(value, number)
                WHERE start + number > stored_count
            ) AS item(position, sequence, value, total_size)
            WHERE is_locked AND start <= stored_count
        ) AS numbered WHERE total_size <= {MAX_STREAM_BYTES}
    ), inserted AS (
        INSERT INTO {SCHEMA}.stream_items
            (task_id, token, position, sequence, attempt, total_size, value)
        SELECT task_id, token, position, sequence, attempt, total_size, value::json FROM items
        ON CONFLICT DO NOTHING
    )
    SELECT task_id, bool_or(is_owned) IS TRUE, bool_or(is_locked), max(stored_count)::integer,
        max(last_size)::integer
    FROM (
        SELECT task_id, is_owned, is_locked, stored_count, last_size FROM batches
        UNION ALL
        SELECT task_id, true, true, sequence, total_size FROM items
    ) AS results GROUP BY task_id
""")

_SELECT_LATEST_STEP_KEY = Statement(t"""
    SELECT key FROM {SCHEMA}.steps WHERE task_id = $id::bigint AND ordinal > 0
    ORDER BY ordinal DESC LIMIT 1
""")

# One snapshot gives the state and the items, so a finished task with no item has none left.
_SELECT_PAGE = Statement(t"""
    SELECT id, is_finished, position, attempt, value::text
    FROM (SELECT id, finished_at IS NOT NULL AS is_finished FROM {TASK_OR_SUCCESSOR}) AS task
    LEFT JOIN LATERAL (
        SELECT position, attempt, value FROM {SCHEMA}.stream_items
        WHERE task_id = task.id
            AND position BETWEEN $after::bigint + 1 AND $after::bigint + {_MAX_PAGE_ROWS}
            AND total_size <= {_MAX_PAGE_BYTES} + (
                SELECT total_size FROM {SCHEMA}.stream_items
                WHERE task_id = task.id AND position = $after::bigint + 1
            )
        ORDER BY position
    ) AS item ON true
""")


class AppendResult(msgspec.Struct, frozen=True):
    """What `append_stream_items` found for one task."""

    # Whether the token matches, and whether the row could be locked. Only then are items stored.
    is_owned: bool
    is_locked: bool
    # The number of the delivery's writes that are stored, and the size of the whole stream.
    stored_count: int
    stream_size: int

    def is_full(self, batch: StreamBatch) -> bool:
        """Return whether `MAX_STREAM_BYTES` kept a part of `batch` from being stored."""
        return self.is_locked and self.stored_count < batch.end


class StreamPage(msgspec.Struct, frozen=True):
    """Consecutive items of the task `task_id`, and whether it had finished when they were read."""

    task_id: int
    is_finished: bool
    items: list[StreamItem]


def append_stream_items(
    tx: QueryExecutor, batches: Iterable[StreamBatch]
) -> dict[int, AppendResult]:
    """Append the values that fit and are not stored yet, where the token matches.

    `batches` has at most one for each task. A row that another transaction has locked is skipped.
    """
    sized = (
        ((batch, index), len(value))
        for batch in batches
        for index, value in enumerate(batch.values)
    )
    results: dict[int, AppendResult] = {}
    for entries in split_into_batches(sized):
        parts = []
        for batch, group in groupby(entries, itemgetter(0)):
            indexes = [index for _, index in group]
            values = batch.values[indexes[0] : indexes[-1] + 1]
            start = batch.start + indexes[0]
            parts.append(msgspec.structs.replace(batch, start=start, values=values))
        for id, *row in tx.run(_APPEND_ITEMS, batches=dump_json(parts)):
            # After a skipped part, a later one stores nothing, although the stream is not full.
            if id not in results or results[id].is_locked:
                results[id] = AppendResult(*row)
    return results


def select_latest_step_key(db: QueryExecutor, task_id: int) -> str | None:
    """Return the key of the step that the task stored last, if any."""
    return next((key for (key,) in db.run(_SELECT_LATEST_STEP_KEY, id=task_id)), None)


def select_stream_page(db: QueryExecutor, id: int, after: int) -> StreamPage | None:
    """Return the next items after the offset `after`, or None if the task does not exist."""
    if not (rows := db.run(_SELECT_PAGE, id=id, after=after)):
        return None
    items = [
        StreamItem(offset, attempt, decode_json(value))
        for _, _, offset, attempt, value in rows
        if offset
    ]
    return StreamPage(rows[0][0], rows[0][1], items)
