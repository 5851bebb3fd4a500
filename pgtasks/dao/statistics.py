"""Task counts and timings by minute and by UTC day.

Writers only append to `activity`, and `aggregate_statistics` moves those rows into `history`.
Readers add the activity that is not aggregated yet.
"""

from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from string.templatelib import Template

import msgspec

from pgtasks.dao.batches import run_batch
from pgtasks.dao.fragments import NOW
from pgtasks.dao.notifications import try_advisory_lock
from pgtasks.dao.quarantine import BatchJob, is_not_quarantined
from pgtasks.db.statement import (
    MAX_BATCH_ROWS,
    SCHEMA,
    QueryExecutor,
    Statement,
    dump_json,
    join_sql,
)
from pgtasks.model.attempt import ClaimedTask
from pgtasks.model.histogram import Histogram, add_sample, merge_histograms

# The number of periods of each length that `history` retains.
RETAINED_PERIODS = {"minute": 24 * 60, "day": 90}
# The `queue` of the rows that total all queues. It is not a valid queue name.
ALL_QUEUES = ""
_MAX_SAMPLES = 32

_TODAY = t"date_trunc('day', {NOW})"

_FROM_EXPIRED = [
    t"""FROM {SCHEMA}.history
    WHERE period = {period} AND starts_at < {NOW} - interval {f"{count} {period}s"}"""
    for period, count in RETAINED_PERIODS.items()
]

_SELECT_WORK = Statement(t"""
    SELECT ARRAY(
        SELECT DISTINCT queue FROM (
            SELECT queue FROM {SCHEMA}.activity
            WHERE {is_not_quarantined(BatchJob.STATISTICS, t"queue")}
            ORDER BY id LIMIT {MAX_BATCH_ROWS}
        ) AS oldest
    ), {join_sql(t" OR ", (t"EXISTS (SELECT {expired})" for expired in _FROM_EXPIRED))}
""")

_DELETE_EXPIRED = [
    Statement(t"""
        WITH deleted AS (
            DELETE FROM {SCHEMA}.history
            WHERE ctid = ANY(ARRAY(SELECT ctid {expired} LIMIT {MAX_BATCH_ROWS})) RETURNING 1
        )
        SELECT count(*) FROM deleted
    """)
    for expired in _FROM_EXPIRED
]

_POP_ACTIVITY = Statement(t"""
    DELETE FROM {SCHEMA}.activity WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM {SCHEMA}.activity WHERE queue = ANY($queues::text[])
        ORDER BY id LIMIT {MAX_BATCH_ROWS} FOR UPDATE SKIP LOCKED
    ))
    RETURNING date_trunc('minute', recorded_at), queue, processed, failed, samples
""")

_SELECT_HISTORY = Statement(t"""
    SELECT stored.* FROM json_to_recordset($keys::text::json)
    AS requested(period text, starts_at timestamptz, queue text), LATERAL (
        SELECT period, starts_at, queue, processed, failed, histograms FROM {SCHEMA}.history
        WHERE period = requested.period AND starts_at = requested.starts_at
            AND queue = requested.queue OFFSET 0
    ) AS stored
""")

_UPSERT_HISTORY = Statement(t"""
    INSERT INTO {SCHEMA}.history (period, starts_at, queue, processed, failed, histograms)
    SELECT * FROM json_to_recordset($rows::text::json) AS aggregated(
        period text, starts_at timestamptz, queue text, processed bigint, failed bigint,
        histograms text
    )
    ON CONFLICT (period, starts_at, queue) DO UPDATE
    SET processed = excluded.processed, failed = excluded.failed, histograms = excluded.histograms
""")

# One statement has one snapshot, so a concurrent aggregation is seen entirely or not at all.
_SELECT_PERIODS = Statement(t"""
    SELECT start, processed, failed, histograms, NULL
    FROM generate_series($count::int - 1, 0, -1) AS periods_ago, LATERAL (
        SELECT date_trunc($period::text, {NOW}) - periods_ago * $length::interval
    ) AS periods(start) LEFT JOIN LATERAL (
        SELECT * FROM {SCHEMA}.history
        WHERE period = $period::text AND starts_at = start AND queue = $queue::text OFFSET 0
    ) AS stored ON true
    UNION ALL
    SELECT date_trunc($period::text, recorded_at), processed, failed, NULL, coalesce(samples, '[]')
    FROM {SCHEMA}.activity WHERE $queue::text IN (queue, {ALL_QUEUES})
""")

_COUNT_TODAY = Statement(t"""
    SELECT queue, sum(processed)::bigint, sum(failed)::bigint FROM (
        SELECT queue, processed, failed FROM {SCHEMA}.history
        WHERE period = 'day' AND starts_at = {_TODAY} AND queue <> {ALL_QUEUES}
        UNION ALL
        SELECT queue, processed, failed FROM {SCHEMA}.activity WHERE recorded_at >= {_TODAY}
    ) AS counted
    GROUP BY queue
""")

_DELETE_HISTORY = Statement(t"""
    DELETE FROM {SCHEMA}.history WHERE period IN ('day', 'minute') AND queue = $queue::text
""")
_DELETE_ACTIVITY = Statement(t"DELETE FROM {SCHEMA}.activity WHERE queue = $queue::text")

_decode_samples = msgspec.json.Decoder(list[tuple[float, float]]).decode
_decode_histograms = msgspec.json.Decoder(tuple[Histogram, Histogram]).decode


class Totals(msgspec.Struct):
    """The attempt counts of one period, and histograms of the wait and run times."""

    processed: int = 0
    failed: int = 0
    wait: Histogram = {}
    run: Histogram = {}

    @classmethod
    def from_row(cls, processed: int, failed: int, histograms: str) -> Totals:
        """Decode a row of `history`."""
        return cls(processed, failed, *_decode_histograms(histograms))

    def add_activity(self, processed: int, failed: int, samples: str | None) -> None:
        """Add a row of `activity`."""
        self.processed += processed
        self.failed += failed
        pairs = _decode_samples(samples or "[]")
        for wait, run in pairs:
            # Each sample represents an equal part of the batch.
            add_sample(self.wait, wait, processed / len(pairs))
            add_sample(self.run, run, processed / len(pairs))

    def merge(self, other: Totals) -> None:
        """Add the counts and histograms of `other`."""
        self.processed += other.processed
        self.failed += other.failed
        merge_histograms(self.wait, other.wait)
        merge_histograms(self.run, other.run)


class _HistoryKey(msgspec.Struct, frozen=True):
    period: str
    starts_at: datetime
    queue: str


def aggregate_statistics(db: QueryExecutor) -> bool:
    """Aggregate one batch of activity and delete expired history. Return whether more remains."""
    [(queues, has_expired_history)] = db.run(_SELECT_WORK)
    row_counts = run_batch(db, BatchJob.STATISTICS, queues, _aggregate_activity).results
    # Activity that has waited long enough is expired as soon as it is aggregated.
    if has_expired_history or row_counts:
        with db.transaction() as tx:
            if try_advisory_lock(tx, "history"):
                row_counts += [tx.run(statement)[0][0] for statement in _DELETE_EXPIRED]
    return sum(row_counts) >= MAX_BATCH_ROWS


def select_statistics(
    db: QueryExecutor, period: str, queue: str, count: int
) -> dict[datetime, Totals]:
    """Return the last `count` periods by start time, oldest first, including empty ones."""
    length = timedelta(**{f"{period}s": 1})
    rows = db.run(_SELECT_PERIODS, period=period, length=length, queue=queue, count=count)
    totals = {
        start: Totals.from_row(processed, failed, histograms) if histograms else Totals()
        for start, processed, failed, histograms, samples in rows
        if samples is None
    }
    for start, processed, failed, _, samples in rows:
        if samples is not None and start in totals:
            totals[start].add_activity(processed, failed, samples)
    return totals


def select_todays_totals(db: QueryExecutor) -> dict[str, tuple[int, int]]:
    """Return the (processed, failed) counts of the current UTC day, by queue."""
    return {queue: (processed, failed) for queue, processed, failed in db.run(_COUNT_TODAY)}


def delete_statistics(tx: QueryExecutor, queue: str) -> None:
    """Delete the activity and history of `queue`."""
    # Deleting activity waits for a running aggregation, so the second DELETE sees its rows.
    tx.run(_DELETE_ACTIVITY, queue=queue)
    tx.run(_DELETE_HISTORY, queue=queue)


def _aggregate_activity(tx: QueryExecutor, queues: list[str]) -> list[int]:
    if not try_advisory_lock(tx, "history"):
        return []
    activity = tx.run(_POP_ACTIVITY, queues=queues)
    minutes: dict[tuple[datetime, str], Totals] = defaultdict(Totals)
    for minute, queue, *counted in activity:
        minutes[minute, queue].add_activity(*counted)
    aggregated: dict[_HistoryKey, Totals] = defaultdict(Totals)
    for (minute, queue), totals in minutes.items():
        day = minute.astimezone(UTC).replace(hour=0, minute=0)
        for name in (queue, ALL_QUEUES):
            aggregated[_HistoryKey("minute", minute, name)].merge(totals)
            aggregated[_HistoryKey("day", day, name)].merge(totals)
    stored_rows = tx.run(_SELECT_HISTORY, keys=dump_json(list(aggregated)))
    for period, starts_at, queue, *stored in stored_rows:
        aggregated[_HistoryKey(period, starts_at, queue)].merge(Totals.from_row(*stored))
    tx.run(_UPSERT_HISTORY, rows=dump_json([_build_row(*item) for item in aggregated.items()]))
    return [len(activity)]


def _build_row(key: _HistoryKey, totals: Totals) -> dict[str, object]:
    counts = {"processed": totals.processed, "failed": totals.failed}
    histograms = dump_json([totals.wait, totals.run])
    return {**msgspec.structs.asdict(key), **counts, "histograms": histograms}


def build_activity_insert(outcomes: Template) -> Template:
    """Return an INSERT that counts the relation `outcomes(queue, failed)`. It uses `$samples`."""
    return t"""
        INSERT INTO {SCHEMA}.activity (queue, processed, failed, samples)
        SELECT queue, count(*), count(*) FILTER (WHERE failed),
            (SELECT $samples::text::jsonb) ->> queue
        FROM {outcomes} GROUP BY queue
    """


def dump_timing_samples(tasks: Sequence[ClaimedTask]) -> str:
    """Return `$samples`: evenly spaced (wait, duration) pairs in seconds, as JSON by queue."""
    by_queue = defaultdict(list)
    for task in tasks[:: (len(tasks) // _MAX_SAMPLES) | 1]:
        if task.ended_at:
            by_queue[task.queue].append((round(task.wait, 6), round(task.duration, 6)))
    return dump_json(by_queue)
