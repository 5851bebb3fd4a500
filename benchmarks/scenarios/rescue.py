"""How long a task waits for its next attempt after its process, or its whole machine, dies."""

from time import monotonic

from benchmarks.harness import BenchmarkContext, Case, Metrics
from benchmarks.scenarios.common import create_migrated_database
from benchmarks.workload import hang_on_first_attempt


def measure_process_crash(bench: BenchmarkContext) -> Metrics:
    timestamps = bench.create_timestamps(2)
    with (
        create_migrated_database(bench) as database,
        bench.start_worker(database.url, timestamps) as worker,
    ):
        handle = hang_on_first_attempt.enqueue()
        worker.wait_until(lambda: timestamps.times[0], "the first attempt")
        [child] = [
            process for process in worker.list_processes() if process.pid == timestamps.times[0]
        ]
        killed_at = monotonic()
        child.kill()
        worker.wait_until(lambda: handle.info().errors, "the rescue")
        rescued_at = monotonic()
        worker.wait_until(timestamps.is_full, "the second attempt")
    return {
        "seconds": timestamps.times[1] - killed_at,
        "seconds to the rescue": rescued_at - killed_at,
        "note": "the next attempt is isolated, so two processes start before it",
    }


def measure_machine_crash(bench: BenchmarkContext) -> Metrics:
    timestamps = bench.create_timestamps(2)
    with (
        create_migrated_database(bench) as database,
        bench.start_worker(database.url, timestamps) as first_worker,
    ):
        hang_on_first_attempt.enqueue()
        first_worker.wait_until(lambda: timestamps.times[0], "the first attempt")
        with bench.start_worker(database.url, timestamps) as second_worker:
            second_worker.wait_until_idle()
            killed_at = monotonic()
            first_worker.kill()
            second_worker.wait_until(timestamps.is_full, "the second attempt", timeout=120)
    return {"seconds": timestamps.times[1] - killed_at, "note": "at the default lease"}


RESCUE = [
    Case("dead child", measure_process_crash, once=True),
    Case("dead machine", measure_machine_crash, once=True),
]
