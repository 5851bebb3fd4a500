"""32 producers whose commits take 1 ms, where a NOTIFY for each would serialise them."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from threading import Barrier

import psycopg

from benchmarks.harness import BenchmarkContext, Case, Metrics
from benchmarks.processes import check_condition
from benchmarks.scenarios.common import create_migrated_database
from benchmarks.workload import app, noop

PROCESS_COUNT = 4
THREAD_COUNT = 8


def produce_tasks(url: str, start_barrier: Barrier, seconds: float) -> int:
    count = 0
    with psycopg.connect(url, autocommit=True) as connection:
        task = noop.using(connection)
        start_barrier.wait(timeout=60)
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            task.enqueue(count)
            count += 1
    return count


def produce_in_threads(notify: bool, url: str, start_barrier: Barrier, seconds: float) -> int:
    app.configure(url=url, notify=notify)
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        threads = [
            pool.submit(produce_tasks, url, start_barrier, seconds) for _ in range(THREAD_COUNT)
        ]
    return sum(thread.result() for thread in threads)


def measure_commit_rate(notify: bool, bench: BenchmarkContext) -> Metrics:
    seconds = max(0.2, 2 * bench.scale)
    with create_migrated_database(bench) as database:
        database.execute("ALTER DATABASE bench SET commit_delay = 1000")
        database.execute("ALTER DATABASE bench SET commit_siblings = 0")
        spawn = multiprocessing.get_context("spawn")
        with spawn.Manager() as manager, ProcessPoolExecutor(PROCESS_COUNT, spawn) as pool:
            start_barrier = manager.Barrier(PROCESS_COUNT * THREAD_COUNT)
            work = partial(produce_in_threads, notify, database.url, start_barrier, seconds)
            processes = [pool.submit(work) for _ in range(PROCESS_COUNT)]
        count = sum(process.result() for process in processes)
        row_count = database.fetch_value("SELECT count(*) FROM pgtasks.tasks")
    check_condition(row_count == count, f"{row_count:,} of {count:,} tasks were stored")
    return {"commits/s": count / seconds}


PRODUCERS = [
    Case("default", partial(measure_commit_rate, True)),
    Case("notify=False", partial(measure_commit_rate, False)),
]
