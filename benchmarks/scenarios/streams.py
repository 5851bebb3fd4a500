"""Idle latency from a handler to a client that waits for its stream or its result."""

import statistics
from collections.abc import Callable
from functools import partial
from time import monotonic

from benchmarks import workload
from benchmarks.harness import BenchmarkContext, Case, Metrics
from benchmarks.scenarios.common import create_migrated_database

# Longer than the 10 ms for which a handle only polls, and than the interval between flushes.
PAUSE_SECONDS = 0.1


def list_stream_latencies(count: int) -> list[float]:
    handle = workload.write_times.enqueue(count, PAUSE_SECONDS)
    return [monotonic() - item.value for item in handle.read_stream(timeout=60)]


def list_result_latencies(count: int) -> list[float]:
    return_times = (workload.return_time.enqueue(PAUSE_SECONDS).result(60) for _ in range(count))
    return [monotonic() - returned_at for returned_at in return_times]


def measure_latency(
    list_latencies: Callable[[int], list[float]], bench: BenchmarkContext
) -> Metrics:
    with (
        create_migrated_database(bench) as database,
        bench.start_worker(database.url, bench.create_timestamps(1)),
    ):
        latencies = [seconds * 1000 for seconds in list_latencies(bench.scale_count(50))]
    return {"median ms": statistics.median(latencies), "worst ms": max(latencies)}


WAITING = [
    Case("stream write to reader", partial(measure_latency, list_stream_latencies)),
    Case("completion to result()", partial(measure_latency, list_result_latencies)),
]
