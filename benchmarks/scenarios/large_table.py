"""Drains, inspection and bulk actions on the large table."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from time import monotonic
from typing import Any
from urllib.request import ProxyHandler, build_opener

from benchmarks import proxy
from benchmarks.harness import BenchmarkContext, Case, Metrics
from benchmarks.processes import check_condition, run_command
from benchmarks.scenarios.common import create_migrated_database, enqueue_calls, measure_seconds
from benchmarks.scenarios.large_table_setup import OTHER_QUEUE, WAITING_COUNT, connect_large_table
from benchmarks.systems import ASYNC, PGTASKS_COMMAND, SYNC, build_unfinished_query
from benchmarks.workload import app, increment_counter, noop, sync_noop

ONLY_DEFAULT = ("--queues", "default")
# An archived task at every scale that has one.
TASK_ID = 101


def measure_drain(task: Any, bench: BenchmarkContext) -> Metrics:
    size = bench.scale_count(ASYNC.backlog)
    with connect_large_table(bench) as database:
        # Remove the previous run's dead rows, without updating the statistics.
        database.execute("VACUUM pgtasks.tasks")
        unfinished_query = build_unfinished_query(enqueue_calls(map(task.bind, range(size))))
        metrics = bench.measure_drain(
            database,
            bench.create_timestamps(size),
            *ONLY_DEFAULT,
            unfinished_query=unfinished_query,
            analyze=False,
        )
        bench.log.with_suffix(".sql").write_text(database.format_statement_profile())
        return metrics


def measure_milliseconds(function: Callable[[], object], repeat_count: int = 3) -> float:
    return 1000 * statistics.median(measure_seconds(function) for _ in range(repeat_count))


def measure_inspector_call(
    method: str, arguments: dict[str, Any], bench: BenchmarkContext
) -> Metrics:
    with connect_large_table(bench):
        app.inspector.workers()  # Connects.
        return {"ms": measure_milliseconds(partial(getattr(app.inspector, method), **arguments))}


def measure_command(arguments: str, url: str) -> float:
    return measure_milliseconds(lambda: run_command([PGTASKS_COMMAND, *arguments.split()], url))


def measure_listing(arguments: str, bench: BenchmarkContext) -> Metrics:
    with create_migrated_database(bench) as small_database:
        enqueue_calls(map(noop.bind, range(TASK_ID)))
        start_up = measure_command(arguments, small_database.url)
    with connect_large_table(bench) as database:
        total = measure_command(arguments, database.url)
    note = "less the same command over 101 rows"
    return {"ms": max(0, total - start_up), "ms with start-up": total, "note": note}


def measure_page(path: str, bench: BenchmarkContext) -> Metrics:
    port = proxy.find_free_port()

    def load_page() -> None:
        with build_opener(ProxyHandler({})).open(
            f"http://{proxy.LOOPBACK}:{port}{path}"
        ) as response:
            check_condition(response.read(), "the page is empty")

    command = [PGTASKS_COMMAND, "web", "--port", str(port)]
    with (
        connect_large_table(bench) as database,
        bench.start_process(command, database.url) as server,
    ):
        server.wait_until(lambda: proxy.is_listening(port), "the dashboard")
        first = measure_milliseconds(load_page, repeat_count=1)
        return {"ms": measure_milliseconds(load_page), "ms with start-up": first}


def measure_bulk_action(bench: BenchmarkContext) -> Metrics:
    """Cancel 1M tasks in a thread, and meanwhile give a worker one task at a time."""
    timestamps = bench.create_timestamps(1)
    with (
        connect_large_table(bench) as database,
        bench.start_worker(database.url, timestamps, *ONLY_DEFAULT) as worker,
    ):

        def run_one_task() -> None:
            before = timestamps.times[0]
            increment_counter.enqueue()
            worker.wait_until(lambda: timestamps.times[0] > before, "a task beside the bulk action")

        run_one_task()
        with ThreadPoolExecutor(1) as pool:
            start = monotonic()
            action = pool.submit(app.inspector.cancel, queue=OTHER_QUEUE, state="pending")
            waits = [measure_seconds(run_one_task)]
            while not action.done():
                time.sleep(0.01)
                waits.append(measure_seconds(run_one_task))
            seconds = monotonic() - start
    cancelled = action.result()
    check_condition(
        cancelled == bench.scale_count(WAITING_COUNT), f"only {cancelled:,} tasks were cancelled"
    )
    return {
        "cancelled": cancelled,
        "seconds": seconds,
        "tasks run meanwhile": len(waits),
        "longest wait ms": 1000 * max(waits),
    }


def create_inspector_case(method: str, **arguments: Any) -> Case:
    formatted_arguments = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
    return Case(
        f"{method}({formatted_arguments})",
        partial(measure_inspector_call, method, arguments),
        once=True,
    )


DRAIN = [
    Case(ASYNC.title, partial(measure_drain, noop)),
    Case(SYNC.title, partial(measure_drain, sync_noop), once=True, system=SYNC),
]
INSPECTOR = [
    create_inspector_case("get", id=TASK_ID),
    create_inspector_case("tree", id=TASK_ID),
    create_inspector_case("tasks"),
    create_inspector_case("tasks", state="archived"),
    create_inspector_case("tasks", state="active"),
    create_inspector_case("tasks", state="completed", queue="queue-3"),
    create_inspector_case("tasks", queue=OTHER_QUEUE),
    create_inspector_case("tasks", name="shop.task_7"),
    create_inspector_case("tasks", name="shop.absent"),
    create_inspector_case("tasks", parent=TASK_ID),
    create_inspector_case("tasks", schedule="absent"),
    create_inspector_case("tasks", reason="expired"),
    create_inspector_case("tasks", min_attempts=5),
    create_inspector_case("queues"),
    create_inspector_case("history", queue="default", days=7),
    create_inspector_case("workers"),
    create_inspector_case("schedules"),
]
LISTINGS = [
    "stats",
    "queue ls",
    "queue inspect default",
    "queue history default",
    "task ls",
    f"task show {TASK_ID}",
    "schedule ls",
    "workers",
]
CLI = [
    Case(f"pgtasks {arguments}", partial(measure_listing, arguments), once=True)
    for arguments in LISTINGS
]
HELP = [Case("pgtasks --help", lambda bench: {"ms": measure_command("--help", bench.server.url)})]
PAGES = ["/", "/tasks", "/failures", "/schedules", "/workers", f"/tasks/{TASK_ID}"]
DASHBOARD = [Case(path, partial(measure_page, path), once=True) for path in PAGES]
BULK_ACTION = [Case("cancel 1M tasks", measure_bulk_action, once=True)]
