"""Scenarios that every system supports: drain, bulk enqueue and idle latency."""

import random
import statistics
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

from benchmarks.database import Database
from benchmarks.harness import BenchmarkContext, Case, Metrics
from benchmarks.processes import check_condition, run_json_command
from benchmarks.systems import SYNC, SYSTEMS, Pgtasks, System

BATCH_SIZE = 10_000
WARM_UP_COUNT = 10


def fill_queue(system: System, database: Database, count: int) -> float:
    run_json_command(system.build_command(database.url, "install"), database.url)
    return float(
        run_json_command(
            system.build_command(database.url, "fill", count, BATCH_SIZE), database.url
        )
    )


def measure_drain(system: System, bench: BenchmarkContext, old_snapshot: bool = False) -> Metrics:
    count = bench.scale_count(system.backlog)
    with bench.create_database() as database:
        fill_queue(system, database, count)
        with database.hold_snapshot() if old_snapshot else nullcontext():
            return bench.measure_drain(
                database,
                bench.create_timestamps(count),
                command=system.build_worker_command(database.url),
                unfinished_query=system.unfinished_query,
                timeout=None if isinstance(system, Pgtasks) else bench.peer_timeout,
            )


def measure_bulk_enqueue(system: System, bench: BenchmarkContext) -> Metrics:
    count = bench.scale_count(system.backlog)
    with bench.create_database() as database:
        seconds = fill_queue(system, database, count)
        row_count = database.fetch_value(
            f"SELECT count(*) FROM ({system.unfinished_query.removesuffix('LIMIT 1')})"
        )
    check_condition(row_count == count, f"{row_count:,} of {count:,} tasks were stored")
    return {"tasks": count, "tasks/s": count / seconds}


def measure_latency(system: System, bench: BenchmarkContext) -> Metrics:
    # Irregular delays, so that no system's polling synchronizes with them.
    random_generator = random.Random(1)
    delays = [
        random_generator.uniform(0.01, 0.03)
        for _ in range(WARM_UP_COUNT + bench.scale_count(200, minimum=20))
    ]
    timestamps = bench.create_timestamps(len(delays))
    with bench.create_database() as database:
        url = database.url
        run_json_command(system.build_command(url, "install"), url)
        with bench.start_worker(
            url, timestamps, command=system.build_worker_command(url)
        ) as worker:
            worker.wait_until_idle()
            enqueue_times = run_json_command(system.build_command(url, "latency", *delays), url)
            worker.wait_until(timestamps.is_full, "every task")
    latencies = [
        (started_at - enqueued_at) * 1000
        for enqueued_at, started_at in zip(enqueue_times, timestamps.times, strict=True)
    ][WARM_UP_COUNT:]
    percentiles = statistics.quantiles(latencies, n=100, method="inclusive")
    return {"tasks": len(latencies), "median ms": percentiles[49], "p99 ms": percentiles[98]}


def create_cases_per_system(run: Callable[..., Metrics], *, slow_once: bool = False) -> list[Case]:
    return [Case(s.title, partial(run, s), slow_once and s.slow, s) for s in SYSTEMS]


DRAIN = create_cases_per_system(measure_drain, slow_once=True)
SNAPSHOT = create_cases_per_system(partial(measure_drain, old_snapshot=True), slow_once=True)
BULK = [case for case in create_cases_per_system(measure_bulk_enqueue) if case.system != SYNC]
LATENCY = create_cases_per_system(measure_latency)
