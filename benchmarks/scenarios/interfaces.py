"""Bulk enqueue through each interface, on small and large inputs."""

import asyncio
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

import asyncpg
import psycopg
import sqlalchemy
from sqlalchemy.orm import Session

from benchmarks.harness import BenchmarkContext, Case, Metrics
from benchmarks.processes import check_condition, run_command
from benchmarks.scenarios.common import create_migrated_database, measure_seconds
from benchmarks.scenarios.single import TASK_NAME, build_driver_url
from benchmarks.systems import PGTASKS_COMMAND
from benchmarks.workload import app, noop

# The total task count for each batch size.
SIZES = {10: 10_000, 100_000: 100_000}

# Enqueues and commits a task for each number of each range, and returns the seconds that took.
BulkEnqueuer = Callable[[str, list[range]], float]


def bind_calls(numbers: range) -> Iterator[Any]:
    return map(noop.bind, numbers)


def measure_app_pool(url: str, ranges: list[range]) -> float:
    app.db.check()
    return measure_seconds(lambda: [app.enqueue_many(bind_calls(numbers)) for numbers in ranges])


def measure_async_app_pool(url: str, ranges: list[range]) -> float:
    async def enqueue_batches() -> None:
        for numbers in ranges:
            await app.aenqueue_many(bind_calls(numbers))

    app.db.check()
    return measure_seconds(lambda: asyncio.run(enqueue_batches()))


def measure_transactions(connect: Callable[[str], Any], url: str, ranges: list[range]) -> float:
    def enqueue_batches() -> None:
        for numbers in ranges:
            app.enqueue_many(bind_calls(numbers), connection)
            connection.commit()

    with closing(connect(url)) as connection:
        return measure_seconds(enqueue_batches)


def create_session(url: str) -> Session:
    engine = sqlalchemy.create_engine(
        build_driver_url("psycopg", url), poolclass=sqlalchemy.StaticPool
    )
    return Session(engine)


def measure_asyncpg(url: str, ranges: list[range]) -> float:
    async def enqueue_batches() -> None:
        for numbers in ranges:
            async with connection.transaction():
                await app.aenqueue_many(bind_calls(numbers), connection)

    with asyncio.Runner() as loop:
        connection = loop.run(asyncpg.connect(url))
        seconds = measure_seconds(lambda: loop.run(enqueue_batches()))
        loop.run(connection.close())
    return seconds


def measure_sql_function(url: str, ranges: list[range]) -> float:
    statement = f"""
        SELECT count(pgtasks.enqueue('{TASK_NAME}', json_build_object('n', n)))
        FROM generate_series(%s::integer, %s::integer) AS n
    """
    with psycopg.connect(url, autocommit=True) as connection:
        return measure_seconds(
            lambda: [connection.execute(statement, [r[0], r[-1]]) for r in ranges]
        )


def measure_command(url: str, ranges: list[range]) -> float:
    with tempfile.NamedTemporaryFile("w") as file:
        file.writelines(f'{{"n": {n}}}\n' for numbers in ranges for n in numbers)
        file.flush()
        arguments = [PGTASKS_COMMAND, "task", "enqueue", TASK_NAME, "--from", file.name]
        return measure_seconds(lambda: run_command(arguments, url))


def measure_interface(
    enqueuer: BulkEnqueuer, sizes: dict[int, int], bench: BenchmarkContext
) -> Metrics:
    metrics: Metrics = {}
    for batch_size, total in sizes.items():
        count = bench.scale_count(total)
        ranges = [
            range(first, min(first + batch_size, count)) for first in range(0, count, batch_size)
        ]
        with create_migrated_database(bench) as database:
            metrics[f"tasks/s, {batch_size:,} a call"] = count / enqueuer(database.url, ranges)
            row_count = database.fetch_value("SELECT count(*) FROM pgtasks.tasks")
        check_condition(row_count == count, f"{row_count:,} of {count:,} tasks were stored")
    return metrics


ENQUEUERS: dict[str, BulkEnqueuer] = {
    "the app's pool": measure_app_pool,
    "the app's pool, async": measure_async_app_pool,
    "psycopg": partial(measure_transactions, psycopg.connect),
    "asyncpg": measure_asyncpg,
    "SQLAlchemy Session": partial(measure_transactions, create_session),
    "the SQL function": measure_sql_function,
}
INTERFACES = [
    *(
        Case(label, partial(measure_interface, enqueuer, SIZES))
        for label, enqueuer in ENQUEUERS.items()
    ),
    Case(
        "a file to the command, start-up included",
        partial(measure_interface, measure_command, {100_000: 100_000}),
    ),
]
