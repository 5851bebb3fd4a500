"""The cost of each feature, compared with plain tasks."""

import statistics
import time
from functools import partial
from itertools import pairwise

from benchmarks import workload
from benchmarks.harness import BenchmarkContext, Case, Metrics
from benchmarks.scenarios.common import (
    create_drain_case,
    create_migrated_database,
    enqueue_calls,
    fill_and_drain,
)
from benchmarks.systems import build_unfinished_query
from benchmarks.workload import noop

SIZE = 100_000
KEY_COUNT = 1_000
WORKFLOW_ROWS_READ = """
    SELECT sum(seq_tup_read + (
        SELECT sum(idx_tup_read) FROM pg_stat_user_indexes WHERE relid = tables.relid
    ))
    FROM pg_stat_user_tables tables WHERE relname IN ('steps', 'links')
"""


def measure_retries(bench: BenchmarkContext) -> Metrics:
    metrics = fill_and_drain(bench, SIZE // 2, workload.fail_once.bind, timestamps_per_task=2)
    return metrics | {"note": "counts attempts: each task fails once, then completes"}


def measure_drain_beside_lane(bench: BenchmarkContext) -> Metrics:
    count = bench.scale_count(SIZE)
    with create_migrated_database(bench) as database:
        workload.hold_lane.using(lane="long").enqueue()
        waiting = noop.using(lane="long")
        enqueue_calls(waiting.bind(0) for _ in range(count))
        first_id = enqueue_calls(map(noop.bind, range(count)))
        return bench.measure_drain(
            database,
            bench.create_timestamps(count),
            unfinished_query=build_unfinished_query(first_id),
        )


def measure_fan_out(children: int, bench: BenchmarkContext) -> Metrics:
    count = bench.scale_count(children)
    with create_migrated_database(bench) as database:
        workload.fan_out.enqueue(count)
        metrics = bench.measure_drain(database, bench.create_timestamps(count + 2))
    return metrics | {"tasks": count, "note": "includes creating the children"}


def measure_child_latency(bench: BenchmarkContext) -> Metrics:
    count = bench.scale_count(50)
    timestamps = bench.create_timestamps(2 * count)
    with (
        create_migrated_database(bench) as database,
        bench.start_worker(database.url, timestamps) as worker,
    ):
        for n in range(count):
            workload.await_child.enqueue(n)
            worker.wait_until(partial(timestamps.times.__getitem__, 2 * n + 1), "the parent")
            time.sleep(0.02)
    latencies = [
        (timestamps.times[2 * n + 1] - timestamps.times[2 * n]) * 1000 for n in range(count)
    ]
    return {"median ms": statistics.median(latencies), "worst ms": max(latencies)}


def measure_child_loop(children: int, bench: BenchmarkContext) -> Metrics:
    count = bench.scale_count(children)
    with create_migrated_database(bench) as database:
        workload.loop_over_children.enqueue(count)
        seconds = bench.measure_drain(database, bench.create_timestamps(count))["seconds"]
        # A backend flushes its statistics when it exits.
        time.sleep(1)
        row_count = int(database.fetch_value(WORKFLOW_ROWS_READ))
    return {"rows read/child": row_count / count, "ms/child": seconds / count * 1000}


def measure_steps(bench: BenchmarkContext) -> Metrics:
    count = bench.scale_count(1_000, minimum=100)
    with create_migrated_database(bench) as database:
        handle = workload.run_steps.enqueue(count)
        seconds = bench.measure_drain(database, bench.create_timestamps(count))["seconds"]
        wal_sizes = [after - before for before, after in pairwise(handle.result(timeout=5))]
    return {
        "steps/s": count / seconds,
        "WAL B/step, first tenth": statistics.median(wal_sizes[: count // 10]),
        "WAL B/step, last tenth": statistics.median(wal_sizes[-count // 10 :]),
    }


FEATURES = [
    create_drain_case("plain", SIZE),
    Case("retries", measure_retries),
    create_drain_case("unique", SIZE, workload.unique.bind),
    create_drain_case("1,000 lanes", SIZE, lambda n: workload.in_lane.bind(n, n % KEY_COUNT)),
    create_drain_case("1,000 limit keys", SIZE, lambda n: workload.limited.bind(n, n % KEY_COUNT)),
    create_drain_case(
        "two limits a task", SIZE, lambda n: workload.with_two_limits.bind(n, n % KEY_COUNT)
    ),
    create_drain_case("1,000 fair keys", SIZE, lambda n: workload.fair.bind(n, n % KEY_COUNT)),
    create_drain_case("one fair key", SIZE, lambda n: workload.fair.bind(n, 0)),
    Case("plain beside a lane of 100,000", measure_drain_beside_lane),
    Case("fan-out of 10,000", partial(measure_fan_out, 10_000)),
    Case("fan-out of 100,000", partial(measure_fan_out, 100_000)),
]
WORKFLOWS = [
    Case("child to parent", measure_child_latency),
    Case("1,000 steps", measure_steps),
    Case("loop of 200 children", partial(measure_child_loop, 200)),
    Case("loop of 2,000 children", partial(measure_child_loop, 2_000)),
]
