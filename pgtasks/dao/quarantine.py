"""The table `quarantine`: items that a job skips until `retry_at`, because they made it fail.

A row with a `batch_size` above 1, or without an `error`, is part of an unfinished bisection.
"""

from collections.abc import Collection, Sequence
from datetime import datetime
from enum import StrEnum
from string.templatelib import Template

import msgspec

from pgtasks.dao.fragments import NOW, to_epoch
from pgtasks.db.statement import MAX_BATCH_ROWS, SCHEMA, QueryExecutor, Statement, dump_json

_MIN_RETRY_DELAY = 0.5
_MAX_RETRY_DELAY = 300
_MAX_LOCK_RETRY_DELAY = 5
# Many tasks wait for a maintenance job, so it resumes soon after the cause is gone.
_MAX_JOB_RETRY_DELAY = 5
# An item that fails slowly takes at most this fraction of its job's time.
_MAX_FAILURE_TIME_FRACTION = 0.1


class BatchJob(StrEnum):
    """A job that changes rows in batches. The values are stored, and appear in messages."""

    CLAIM = "claim"
    OUTCOME = "outcome write"
    PROGRESS = "progress write"
    PROMOTION = "promotion"
    EXPIRATION = "expiration"
    RESOLUTION = "option resolution"
    DEADLOCK = "deadlock resolution"
    REQUEST = "signal or cancel request"
    PRUNING = "pruning"
    ADMISSION = "admission"
    TASK_ADMISSION = "limit admission"
    SCHEDULE = "firing"
    STATISTICS = "statistics aggregation"
    KEY_PRUNING = "key pruning"
    # A whole maintenance job, for a failure that no row accounts for.
    MAINTENANCE = "run"

    @property
    def item_kind(self) -> str:
        """What the job's items are: "task" for task ids, or else a noun for the message."""
        return _ITEM_KINDS.get(self, "task")


_ITEM_KINDS = {
    BatchJob.ADMISSION: "key",
    BatchJob.REQUEST: "task id",
    BatchJob.SCHEDULE: "schedule",
    BatchJob.STATISTICS: "queue",
    BatchJob.KEY_PRUNING: "unique key",
    BatchJob.MAINTENANCE: "maintenance job",
}


class QuarantineUpdate(msgspec.Struct, frozen=True):
    """One item of a failed batch. `error` is `None` if the item has not failed alone."""

    item: str
    batch_size: int
    # Seconds that the failed attempt took.
    duration: float
    error: str | None = None
    is_lock_conflict: bool = False


class QuarantinedItem(msgspec.Struct, frozen=True):
    """An item that has failed alone, and the number of such items in its job."""

    job: str
    item: str
    error: str
    retry_at: datetime
    item_count: int


def is_not_quarantined(job: BatchJob, item: Template) -> Template:
    """Return a condition that is false while `job` must skip `item`, a task id, key or name.

    While `job` has no quarantined item, the condition costs one index probe for each statement.
    """
    rows = t"SELECT true FROM {SCHEMA}.quarantine q WHERE q.job = {job.value}"
    return t"""(
        ({rows} LIMIT 1) IS NULL
        OR ({rows} AND q.item = ({item})::text COLLATE "C" AND q.retry_at > {NOW}) IS NULL
    )"""


def has_never_failed(job: BatchJob, item: Template) -> Template:
    """Return a condition that is false from when `item` fails alone until it succeeds."""
    return t"""(
        SELECT true FROM {SCHEMA}.quarantine q
        WHERE q.job = {job.value} AND q.item = ({item})::text COLLATE "C" AND q.failure_count > 0
    ) IS NULL"""


_HAS_ITEM = t"""job = $job::text
    AND item = ANY(ARRAY(SELECT json_array_elements_text($items::text::json)))"""

_SELECT_BATCH_SIZES = Statement(t"""
    SELECT item, batch_size FROM {SCHEMA}.quarantine
    WHERE (SELECT true FROM {SCHEMA}.quarantine WHERE job = $job::text LIMIT 1) AND {_HAS_ITEM}
""")

# A lock conflict is no failure: its delay grows with the time for which the lock has been held.
_UPSERT_ITEMS = Statement(t"""
    INSERT INTO {SCHEMA}.quarantine
        (job, item, batch_size, failure_count, error, first_failed_at, last_failed_at, retry_at)
    SELECT $job::text, u.item, u.batch_size,
        coalesce(q.failure_count, 0) + (u.error IS NOT NULL AND NOT u.is_lock_conflict)::integer,
        coalesce(u.error, q.error), coalesce(q.first_failed_at, {NOW}), {NOW},
        {NOW} + interval '1 s' * CASE
            WHEN u.error IS NULL THEN 0
            WHEN u.is_lock_conflict THEN greatest(u.duration, least(
                coalesce({to_epoch(t"{NOW} - q.first_failed_at")}, 0) / 4, {_MAX_LOCK_RETRY_DELAY}
            ))
            ELSE greatest(u.duration / {_MAX_FAILURE_TIME_FRACTION}, least(
                {_MIN_RETRY_DELAY} * 2 ^ least(coalesce(q.failure_count, 0), 30),
                CASE $job::text WHEN {BatchJob.MAINTENANCE.value} THEN {_MAX_JOB_RETRY_DELAY}
                ELSE {_MAX_RETRY_DELAY} END
            ))
        END
    FROM json_to_recordset($updates::text::json)
        AS u(item text, batch_size integer, duration float8, error text, is_lock_conflict boolean)
    LEFT JOIN LATERAL (
        SELECT * FROM {SCHEMA}.quarantine WHERE job = $job::text AND item = u.item OFFSET 0
    ) AS q ON true
    ON CONFLICT (job, item) DO UPDATE SET
        batch_size = excluded.batch_size, failure_count = excluded.failure_count,
        error = excluded.error, last_failed_at = excluded.last_failed_at,
        retry_at = excluded.retry_at
    RETURNING item, failure_count, {to_epoch(t"retry_at - last_failed_at")}
""")

# The item is gone, has changed since it failed, or is no longer selected by its job.
_IS_OBSOLETE = t"""CASE
    WHEN q.job = ANY($task_jobs::text[]) THEN coalesce(
        (SELECT updated_at > q.last_failed_at FROM {SCHEMA}.tasks WHERE id = q.item::bigint), true
    )
    WHEN q.job = {BatchJob.SCHEDULE.value} THEN
        (SELECT true FROM {SCHEMA}.schedules WHERE name = q.item) IS NULL
    ELSE q.retry_at < {NOW} - interval '1 min'
END"""
_TASK_JOBS = [job.value for job in BatchJob if job.item_kind == "task"]

# An unchanged task keeps its row: the job has skipped it, because another worker is retrying it.
_DELETE_ITEMS = Statement(t"""
    DELETE FROM {SCHEMA}.quarantine WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM {SCHEMA}.quarantine q
        WHERE {_HAS_ITEM} AND (job <> ALL($task_jobs::text[]) OR {_IS_OBSOLETE})
        FOR UPDATE SKIP LOCKED
    ))
""")

_DELETE_OBSOLETE = Statement(t"""
    DELETE FROM {SCHEMA}.quarantine WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM {SCHEMA}.quarantine q WHERE {_IS_OBSOLETE}
        LIMIT {MAX_BATCH_ROWS} FOR UPDATE SKIP LOCKED
    )) RETURNING 1
""")

_SELECT_FAILING_ITEMS = Statement(t"""
    SELECT job, item, error, retry_at, item_count FROM (
        SELECT *, row_number() OVER by_job AS position, count(*) OVER by_job AS item_count
        FROM {SCHEMA}.quarantine q
        WHERE error IS NOT NULL AND NOT {_IS_OBSOLETE}
            AND (failure_count > 0 OR first_failed_at < last_failed_at - interval '30 s')
        WINDOW by_job AS (PARTITION BY job)
    ) AS failing WHERE position <= $limit::integer ORDER BY job, item
""")

_EXPIRE_DELAYS = Statement(
    t"UPDATE {SCHEMA}.quarantine SET retry_at = {NOW} WHERE retry_at > {NOW}"
)


def select_batch_sizes(db: QueryExecutor, job: BatchJob, items: Collection[str]) -> dict[str, int]:
    """Return the largest allowed batch size of each of `items` that has a quarantine row."""
    rows = db.run(_SELECT_BATCH_SIZES, job=job.value, items=dump_json(list(items)))
    return dict(rows)


def quarantine_items(
    db: QueryExecutor, job: BatchJob, updates: Sequence[QuarantineUpdate]
) -> dict[str, tuple[int, float]]:
    """Insert or update rows. Return each item's failure count and seconds until its retry."""
    # A fixed order, so that concurrent calls cannot deadlock.
    ordered = sorted(updates, key=lambda update: update.item)
    rows = db.run(_UPSERT_ITEMS, job=job.value, updates=dump_json(ordered))
    return {item: (failure_count, delay) for item, failure_count, delay in rows}


def release_items(db: QueryExecutor, job: BatchJob, items: Collection[str]) -> None:
    """Delete the rows of `items`. The statement fails if the database accepts no writes."""
    db.run(_DELETE_ITEMS, job=job.value, items=dump_json(list(items)), task_jobs=_TASK_JOBS)


def delete_obsolete_items(db: QueryExecutor) -> bool:
    """Delete one batch of rows whose item is gone or has changed. Return if more may remain."""
    return len(db.run(_DELETE_OBSOLETE, task_jobs=_TASK_JOBS)) == MAX_BATCH_ROWS


def select_failing_items(db: QueryExecutor, limit: int) -> list[QuarantinedItem]:
    """Return up to `limit` items of each job that failed alone, or have long been locked."""
    rows = db.run(_SELECT_FAILING_ITEMS, task_jobs=_TASK_JOBS, limit=limit)
    return [QuarantinedItem(*row) for row in rows]


def expire_retry_delays(db: QueryExecutor) -> None:
    """Make every quarantined item due for a retry now."""
    db.run(_EXPIRE_DELAYS)
