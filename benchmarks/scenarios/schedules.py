"""Many schedules on one tick, and what an idle worker costs with and without them."""

import time
from datetime import UTC, datetime
from functools import partial

from benchmarks.harness import BenchmarkContext, Case, Metrics
from benchmarks.processes import check_condition
from benchmarks.scenarios.common import create_migrated_database, measure_seconds
from benchmarks.workload import app, noop

SCHEDULE_COUNT = 10_000
# Time for the worker to start and fall idle before the tick.
STARTUP_SECONDS = 6


def put_schedules(count: int, cron: str) -> None:
    for n in range(count):
        app.inspector.put_schedule(f"schedule-{n}", noop.bind(n), cron=cron)


def measure_tick(bench: BenchmarkContext) -> Metrics:
    count = bench.scale_count(SCHEDULE_COUNT)
    timestamps = bench.create_timestamps(count)
    with create_migrated_database(bench) as database:
        # Time a sample, to choose a tick that is due only after every schedule exists.
        sample_seconds = measure_seconds(partial(put_schedules, count // 10, "@yearly"))
        due = datetime.fromtimestamp(int(time.time() + 12 * sample_seconds + STARTUP_SECONDS), UTC)
        put_schedules(count, f"{due.second} * * * * *")
        with bench.start_worker(database.url, timestamps) as worker:
            worker.wait_until_idle()
            first_tick = database.fetch_value("SELECT min(next_run_at) FROM pgtasks.schedules")
            check_condition(
                datetime.now(UTC) < due == first_tick, "the tick came before the worker was up"
            )
            # A row's timestamps precede its commit, so poll for the rows.
            time.sleep(max(0, due.timestamp() - time.time()))
            enqueued_query = f"SELECT count(*) >= {count} FROM pgtasks.tasks, pg_sleep(0.05)"
            worker.wait_until(lambda: database.fetch_value(enqueued_query), "every schedule's task")
            seconds = time.time() - due.timestamp()
            worker.wait_until(timestamps.is_full, "every task")
            row_count = database.fetch_value("SELECT count(*) FROM pgtasks.tasks")
    check_condition(row_count == count, f"{count:,} schedules made {row_count:,} tasks")
    return {"schedules": count, "seconds after the tick": seconds}


def measure_idle_worker(schedules: int, bench: BenchmarkContext) -> Metrics:
    count, seconds = round(schedules * bench.scale), max(2, 10 * bench.scale)
    with create_migrated_database(bench) as database:
        put_schedules(count, "@yearly")
        with bench.start_worker(database.url, bench.create_timestamps(1)) as worker:
            worker.wait_until(app.inspector.workers, "the worker")
            time.sleep(3)  # Polling backs off.
            database.reset_statements()
            time.sleep(seconds)
            statements = database.count_statements()
            check_condition(worker.popen.poll() is None, f"the worker exited; see {bench.log}")
            return {
                "schedules": count,
                "statements/s": statements / seconds,
                "peak MB": worker.get_memory_mb(),
            }


TICK = [Case("10,000 per-minute schedules", measure_tick, once=True)]
IDLE = [
    Case("no schedules", partial(measure_idle_worker, 0), once=True),
    Case("10,000 schedules", partial(measure_idle_worker, SCHEDULE_COUNT), once=True),
]
