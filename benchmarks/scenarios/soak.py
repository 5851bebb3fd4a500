"""Enqueue, run and prune together at half the peak rate, and see whether anything keeps growing."""

import time
from time import monotonic

from benchmarks.harness import BenchmarkContext, Case, Metrics
from benchmarks.scenarios.common import create_migrated_database, enqueue_calls, fill_and_drain
from benchmarks.systems import PGTASKS_COMMAND, build_unfinished_query
from benchmarks.timestamps import TIMESTAMPS_VARIABLE
from benchmarks.workload import increment_counter

SAMPLE_COUNT = 60
BATCHES_PER_SECOND = 10
WORKER = [PGTASKS_COMMAND, "worker", "--app", "benchmarks.soak_app:app"]
TABLE_SIZE = "SELECT pg_total_relation_size('pgtasks.tasks') / 1e6::float8"


def measure_soak(bench: BenchmarkContext) -> Metrics:
    rate = fill_and_drain(bench, 300_000)["tasks/s"] / 2
    batch_size, retention = max(1, round(rate / BATCHES_PER_SECOND)), bench.soak_seconds / 20
    timestamps = bench.create_timestamps(1)
    variables = {TIMESTAMPS_VARIABLE: str(timestamps.path), "BENCHMARK_RETENTION": str(retention)}
    series: dict[str, list[float]] = {"backlog": [], "MB of memory": [], "MB of table": []}
    enqueued_count = 0
    with (
        create_migrated_database(bench) as database,
        bench.start_process(WORKER, database.url, **variables) as worker,
    ):
        worker.wait_until_idle()
        start = monotonic()
        for sample in range(1, SAMPLE_COUNT + 1):
            while monotonic() - start < bench.soak_seconds * sample / SAMPLE_COUNT:
                enqueue_calls(increment_counter.bind() for _ in range(batch_size))
                enqueued_count += batch_size
                time.sleep(max(0, start + enqueued_count / rate - monotonic()))
            series["backlog"].append(enqueued_count - timestamps.times[0])
            series["MB of memory"].append(worker.get_memory_mb("VmRSS"))
            series["MB of table"].append(database.fetch_value(TABLE_SIZE))
        seconds = monotonic() - start
        worker.wait_until(lambda: timestamps.times[0] >= enqueued_count, "every task", timeout=120)
        worker.wait_until(
            lambda: not database.execute(build_unfinished_query()).rowcount, "outcomes"
        )
    metrics: Metrics = {"tasks": enqueued_count, "seconds": seconds, "asked/s": rate}
    metrics["tasks/s"] = enqueued_count / seconds
    for name, values in series.items():
        metrics[f"{name}, middle third"] = max(values[SAMPLE_COUNT // 3 : -SAMPLE_COUNT // 3])
        metrics[f"{name}, last third"] = max(values[-SAMPLE_COUNT // 3 :])
    return metrics | {"series": series, "note": f"peaks; rows are kept for {retention:g} s"}


SOAK = [Case("half the peak rate", measure_soak, once=True)]
