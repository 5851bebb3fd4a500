"""Batch handlers and a consumer's batch calls, compared with plain tasks and a bare loop."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psycopg

from benchmarks import workload
from benchmarks.harness import BenchmarkContext, Case, Metrics
from benchmarks.scenarios.common import (
    create_drain_case,
    create_migrated_database,
    enqueue_calls,
    measure_seconds,
)
from benchmarks.scenarios.variations import measure_in_process

SIZE = 100_000
THREAD_COUNT = 10
CREATE_TABLE = "CREATE TABLE written (n integer NOT NULL)"


def measure_bare_loop(bench: BenchmarkContext) -> Metrics:
    count = bench.scale_count(SIZE // 5, minimum=100 * THREAD_COUNT)
    with create_migrated_database(bench) as database, ThreadPoolExecutor(THREAD_COUNT) as pool:
        database.execute(CREATE_TABLE)

        def insert_rows(offset: int) -> None:
            with connections[offset] as connection:
                for n in range(offset, count, THREAD_COUNT):
                    connection.execute("INSERT INTO written VALUES (%s)", [n])
                    connection.commit()

        connections = [psycopg.connect(database.url) for _ in range(THREAD_COUNT)]
        seconds = measure_seconds(lambda: list(pool.map(insert_rows, range(THREAD_COUNT))))
    return {"tasks": count, "seconds": seconds, "tasks/s": count / seconds}


def measure_transactional_batches(bench: BenchmarkContext) -> Metrics:
    count = bench.scale_count(SIZE)
    with create_migrated_database(bench) as database:
        database.execute(CREATE_TABLE)
        enqueue_calls(map(workload.insert_items.bind, range(count)))
        return bench.measure_drain(database, bench.create_timestamps(count))


ITEM_BATCHES = [
    create_drain_case("plain", SIZE),
    create_drain_case("batch items", SIZE, workload.record_items.bind),
    Case("a consumer with complete_many", partial(measure_in_process, "complete-many", SIZE)),
    Case("ten bare threads, one row a commit", measure_bare_loop),
    Case("a batch handler with ctx.complete", measure_transactional_batches),
]
