"""Steps that the pgtasks scenarios share."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from time import monotonic
from typing import Any

from benchmarks.database import Database
from benchmarks.harness import BenchmarkContext, Case, Metrics
from benchmarks.workload import app, noop
from pgtasks.migrations import migrate

CallFactory = Callable[[int], Any]


@contextmanager
def connect_app(database: Database) -> Iterator[Database]:
    """Point this process's app at the database."""
    app.configure(url=database.url)
    try:
        yield database
    finally:
        app.close()


@contextmanager
def create_migrated_database(bench: BenchmarkContext) -> Iterator[Database]:
    with bench.create_database() as database:
        migrate(database.url)
        with connect_app(database):
            yield database


def enqueue_calls(calls: Iterable[Any]) -> int:
    """Enqueue `calls`, and return the first task's id."""
    return int(app.enqueue_many(calls)[0].id)


def measure_seconds(function: Callable[[], object]) -> float:
    start = monotonic()
    function()
    return monotonic() - start


def generate_random_text(size: int) -> str:
    """Return `size` random characters, which PostgreSQL does not compress."""
    return os.urandom(size // 2).hex()


def fill_and_drain(
    bench: BenchmarkContext, size: int, call: CallFactory = noop.bind, timestamps_per_task: int = 1
) -> Metrics:
    count = bench.scale_count(size)
    with create_migrated_database(bench) as database:
        seconds = measure_seconds(lambda: enqueue_calls(map(call, range(count))))
        return bench.measure_drain(
            database, bench.create_timestamps(count * timestamps_per_task)
        ) | {"enqueued/s": count / seconds}


def create_drain_case(label: str, size: int, call: CallFactory = noop.bind) -> Case:
    return Case(label, partial(fill_and_drain, size=size, call=call))
