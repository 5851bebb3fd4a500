"""The tasks of a chaos run. Those declared with `@task` have unlimited attempts."""

import os
import time
from contextlib import contextmanager
from pathlib import Path

import psycopg

from pgtasks import App, Constant, DeadLetter, Limit, current
from tests.chaos import compensations, item_batches, signals, streams
from tests.chaos.several_limits import SeveralLimits
from tests.support.journal import Journal

app = App()
task = app.task(max_attempts=None, backoff=Constant(0.05))
receive_signals = signals.declare_handler(app)
write_item_effects = item_batches.declare_handler(app)

CHILD_COUNT = 3
MAX_CONCURRENCY = 3
LIMIT = Limit("shared", concurrency=MAX_CONCURRENCY)


def record_call(event, **details):
    Journal(Path(os.environ["CHAOS_JOURNAL"])).write(event, **details)


@contextmanager
def record_span(admission_key):
    # Use the worker's start time, because a freeze can occur between it and this line.
    started_at = current()._task.started_at
    record_call("span", admission_key=admission_key, started_at=started_at)
    try:
        yield
    finally:
        record_call("span", admission_key=admission_key, started_at=started_at)


compensated_order = compensations.declare_tasks(
    app, record_span, max_attempts=None, backoff=Constant(0.05)
)
several_limits = SeveralLimits(
    app, record_call, record_span, max_attempts=None, backoff=Constant(0.05)
)


@task
def bulk(batch: int) -> int:
    return batch


@task
async def async_bulk(batch: int) -> int:
    return batch


@task
def write_effect(batch: int, seconds: float) -> None:
    """Insert a row and complete in one transaction, open for `seconds` so that faults hit it."""
    record_call("write", batch=batch)
    with record_span(None), psycopg.connect(app.conninfo, connect_timeout=2) as connection:
        connection.execute("INSERT INTO effects VALUES (%s)", [current().id])
        time.sleep(seconds)
        current().complete(connection)


@task
def flaky_task(batch: int) -> None:
    if current().attempt < 3:
        raise ValueError("transient failure")


@task
def discard_dead_letter(letter: DeadLetter) -> None:
    pass


@app.task(max_attempts=2, backoff=Constant(0.05), dead_letter=discard_dead_letter)
def failing_task(batch: int) -> None:
    raise ValueError("permanent failure")


@task
def child(number: int) -> int:
    time.sleep(0.01 * number)
    if number == 1 and current().attempt == 1:
        raise ValueError("transient failure")
    return number


@task
def parent(batch: int) -> list[int]:
    return current().gather("children", [child.bind(number) for number in range(CHILD_COUNT)])


@task
def lane_task(batch: int, lane: str, fail_first: bool) -> None:
    with record_span(lane):
        time.sleep(0.03)
    if fail_first and current().attempt == 1:
        raise ValueError("transient failure")


@app.task(max_attempts=1, timeout=0.2)
def ignore_timeout() -> None:
    _hang()


@task
def ignore_cancellation() -> None:
    _hang()


def _hang():
    record_call("hang")
    time.sleep(600)


@task
def refused_task(state: str, failure: str) -> None:
    """A trigger makes its transition to `state` fail, with an error or a server timeout."""


@task
def limited_task(batch: int) -> None:
    with record_span(LIMIT.key):
        time.sleep(0.03)


write_items = streams.declare_handlers(app, failing_task)
