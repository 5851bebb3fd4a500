"""The latency from a signal to its resumed handler."""

import statistics
import time
from functools import partial

from benchmarks import workload
from benchmarks.harness import BenchmarkContext, Case, Metrics
from benchmarks.scenarios.common import create_migrated_database

# Long enough for the worker to become idle.
_SEND_INTERVAL = 0.05


def measure_signal_latency(bench: BenchmarkContext) -> Metrics:
    count = bench.scale_count(100, minimum=20)
    timestamps, latencies = bench.create_timestamps(count), []
    with (
        create_migrated_database(bench) as database,
        bench.start_worker(database.url, timestamps) as worker,
    ):
        handles = workload.app.enqueue_many(map(workload.await_signal.bind, range(count)))
        worker.wait_until(lambda: workload.app.inspector.count(state="blocked") == count, "waits")
        for n, handle in enumerate(handles):
            time.sleep(_SEND_INTERVAL)
            sent_at = time.monotonic()
            handle.send_signal(workload.resume)
            worker.wait_until(partial(timestamps.times.__getitem__, n), "the resumed handler")
            latencies.append((timestamps.times[n] - sent_at) * 1000)
    return {"median ms": statistics.median(latencies), "worst ms": max(latencies)}


SIGNALS = [Case("signal to resumed handler", measure_signal_latency)]
