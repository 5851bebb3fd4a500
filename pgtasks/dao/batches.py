"""The one way to run a batch of rows, so that a failure is charged to the row that causes it.

A job selects its items with `is_not_quarantined(job, ...)` in the WHERE clause, and passes them
to `run_batch`. The same condition belongs in `dao.due_work`, so that a skipped item is not due.

    ids = [id for (id,) in db.run(_SELECT_EXPIRED_IDS)]
    transitions = run_batch(db, BatchJob.EXPIRATION, ids, archive_tasks).results
"""

import logging
import math
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from itertools import batched

import msgspec

from pgtasks.dao import quarantine
from pgtasks.dao.quarantine import BatchJob, QuarantineUpdate
from pgtasks.db.caller_connection import CallerConnectionExecutor
from pgtasks.db.session import get_sqlstate
from pgtasks.db.statement import QueryExecutor, split_into_batches
from pgtasks.errors import DatabaseUnavailable, PgtasksError, RowLockedError, SchemaError
from pgtasks.model.failures import escape_unprintable

logger = logging.getLogger("pgtasks")

# One call stops splitting once its failed transactions have taken this long in total.
_MAX_FAILURE_SECONDS = 0.25
_MAX_LOGGED_FAILURES = 10
_MAX_ERROR_LENGTH = 500

# Changes the given items in the given transaction. It must lock its rows and check their state
# again, and may have no effect outside the transaction, because it is repeated after a rollback.
type BatchOperation[Item, Result] = Callable[[QueryExecutor, list[Item]], Iterable[Result] | None]


class ItemFailure(msgspec.Struct):
    """Why an item failed in a transaction of its own."""

    error: Exception
    duration: float
    # The number of times that the item has failed alone. Lock conflicts do not count.
    failure_count: int = 0


class BatchReport[Item, Result](msgspec.Struct):
    """What became of each item of a batch."""

    # What `operation` returned in the transactions that committed, concatenated.
    results: list[Result] = []
    failures: dict[Item, ItemFailure] = {}
    # Every item that was not committed, with the seconds until it should be tried again.
    retry_delays: dict[Item, float] = {}


def run_batch[Item: (int, str), Result](
    db: QueryExecutor,
    job: BatchJob,
    items: Collection[Item],
    operation: BatchOperation[Item, Result],
    *,
    get_size: Callable[[Item], int] = lambda _: 0,
) -> BatchReport[Item, Result]:
    """Run `operation` on the distinct `items`, in transactions bounded in rows and `get_size`.

    A transaction that fails is bisected, and an item that fails alone is quarantined for `job`
    with exponential backoff. A bisection that takes long is stored, and a later call resumes it.
    An outage is raised, unless a transaction has committed. `db` must not be in a transaction.
    """
    if not items:
        return BatchReport()
    batch_sizes = quarantine.select_batch_sizes(db, job, [str(item) for item in items])
    items_by_limit: dict[int, list[Item]] = defaultdict(list)
    for item in items:
        items_by_limit[batch_sizes.get(str(item), 0)].append(item)
    # Items that have never failed come first.
    groups = [
        group
        for limit, members in sorted(items_by_limit.items())
        for chunk in batched(members, limit or len(members), strict=False)
        for group in split_into_batches((item, get_size(item)) for item in chunk)
    ]

    def run_and_release(tx: QueryExecutor, group: list[Item]) -> Iterable[Result] | None:
        results = list(operation(tx, group) or ())
        if released := [str(item) for item in group if str(item) in batch_sizes]:
            quarantine.release_items(tx, job, released)
        return results

    bisection = _Bisection(db, groups, run_and_release if batch_sizes else operation)
    try:
        bisection.run(_MAX_FAILURE_SECONDS)
        bisection.store_failures(job)
    except Exception:
        # The caller has to report what has committed. Its next call finds the outage again.
        if not bisection.report.results:
            raise
    return bisection.report


def run_with_bisection[Item: (int, str), Result](
    db: QueryExecutor, items: Iterable[Item], operation: BatchOperation[Item, Result]
) -> BatchReport[Item, Result]:
    """Like `run_batch`, for a caller that reports failures itself: no time limit, no quarantine.

    `operation` receives `db`, and begins its own transaction. `RowLockedError` is raised.
    """
    groups = list(split_into_batches((item, 0) for item in items))
    bisection = _Bisection(db, groups, operation)
    bisection.run(math.inf, nullcontext, raised_errors=(RowLockedError,))
    return bisection.report


def quarantine_item(db: QueryExecutor, job: BatchJob, item: str, failure: ItemFailure) -> float:
    """Record and log a failure outside `run_batch`. Return the seconds until the retry."""
    update = QuarantineUpdate(item, 1, failure.duration, describe_error(failure.error))
    _, delay = quarantine.quarantine_items(db, job, [update])[item]
    _log_failure(job, item, failure.error, delay)
    return delay


def begin_atomic(db: QueryExecutor) -> AbstractContextManager[QueryExecutor]:
    """Begin a block that an error rolls back, also inside the transaction of a test."""
    return db.savepoint() if isinstance(db, CallerConnectionExecutor) else db.transaction()


def isolate_statement(db: QueryExecutor) -> AbstractContextManager[QueryExecutor]:
    """Like `begin_atomic` for one statement, which needs no transaction on a pool."""
    return db.savepoint() if isinstance(db, CallerConnectionExecutor) else nullcontext(db)


def raise_if_outage(db: QueryExecutor, error: Exception) -> None:
    """Raise unless `error` may be specific to the rows of its statement.

    `transaction_timeout` and the read timeout close the connection, as an outage does. They differ
    from an outage in that the next statement succeeds.
    """
    if isinstance(error, SchemaError):
        raise error
    if isinstance(error, DatabaseUnavailable):
        quarantine.release_items(db, BatchJob.CLAIM, [])


def describe_error(error: Exception) -> str:
    """Return one line for `error`. It omits the server's DETAIL, which can contain a whole row."""
    while isinstance(error.__cause__, Exception) and get_sqlstate(error.__cause__):
        error = error.__cause__
    message = str(error).strip().partition("\n")[0][:_MAX_ERROR_LENGTH]
    if sqlstate := get_sqlstate(error):
        return escape_unprintable(f"{message} (SQLSTATE {sqlstate})")
    return escape_unprintable(f"{type(error).__name__}: {message}".removesuffix(": "))


def _log_failure(job: BatchJob, item: int | str, error: Exception, delay: float) -> None:
    # An exception that is not the database's may be a bug, which needs its traceback.
    is_expected = isinstance(error, PgtasksError) or get_sqlstate(error)
    logger.warning(
        "the %s of %s %r failed, and is retried in %.1f s: %s",
        job,
        job.item_kind,
        item,
        delay,
        describe_error(error),
        exc_info=None if is_expected else error,
    )


class _Bisection[Item: (int, str), Result]:
    def __init__(
        self, db: QueryExecutor, groups: list[list[Item]], operation: BatchOperation[Item, Result]
    ) -> None:
        self._db = db
        self._operation: BatchOperation[Item, Result] = operation
        # Each group has the duration of the failure that it was split from, if any.
        self._stack: list[tuple[list[Item], float | None]] = [(g, None) for g in reversed(groups)]
        self.report: BatchReport[Item, Result] = BatchReport()
        self.report.retry_delays = {item: 0 for group in groups for item in group}

    def run(
        self,
        max_failure_seconds: float,
        begin: Callable[[QueryExecutor], AbstractContextManager[QueryExecutor]] = begin_atomic,
        raised_errors: tuple[type[Exception], ...] = (),
    ) -> None:
        failure_seconds = 0.0
        while self._stack and failure_seconds < max_failure_seconds:
            group, _ = self._stack.pop()
            started_at, has_begun = time.monotonic(), False
            try:
                with begin(self._db) as tx:
                    has_begun = True
                    results = list(self._operation(tx, group) or ())
            except raised_errors:
                raise
            except Exception as error:
                if not has_begun:
                    # A connection that cannot be opened is the fault of no item.
                    raise
                duration = time.monotonic() - started_at
                failure_seconds += duration
                raise_if_outage(self._db, error)
                if middle := len(group) // 2:
                    self._stack += [(group[middle:], duration), (group[:middle], duration)]
                else:
                    # The frames' locals would keep the statement's parameters in memory.
                    traceback.clear_frames(error.__traceback__)
                    self.report.failures[group[0]] = ItemFailure(error, duration)
            else:
                self.report.results += results
                for item in group:
                    del self.report.retry_delays[item]

    def store_failures(self, job: BatchJob) -> None:
        failures = self.report.failures
        updates = {
            item: QuarantineUpdate(str(item), len(group), duration)
            for group, duration in self._stack
            if duration is not None
            for item in group
        }
        for item, failure in failures.items():
            is_lock_conflict = isinstance(failure.error, RowLockedError)
            message = describe_error(failure.error)
            updates[item] = QuarantineUpdate(
                str(item), 1, failure.duration, message, is_lock_conflict
            )
        if not updates:
            return
        stored = quarantine.quarantine_items(self._db, job, list(updates.values()))
        for item, update in updates.items():
            failure_count, self.report.retry_delays[item] = stored[update.item]
            if update.error and not update.is_lock_conflict:
                failures[item].failure_count = failure_count
        self._log_failures(job)

    def _log_failures(self, job: BatchJob) -> None:
        failures = [pair for pair in self.report.failures.items() if pair[1].failure_count]
        for item, failure in failures[:_MAX_LOGGED_FAILURES]:
            _log_failure(job, item, failure.error, self.report.retry_delays[item])
        if (omitted_count := len(failures) - _MAX_LOGGED_FAILURES) > 0:
            logger.warning("the %s of %d more %ss failed", job, omitted_count, job.item_kind)
