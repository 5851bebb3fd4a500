"""Drains of workloads other than the default no-op task."""

import statistics
import sys
from contextlib import closing
from functools import partial
from typing import Any

from sqlalchemy import make_url

from benchmarks import proxy, workload
from benchmarks.database import Database
from benchmarks.harness import BenchmarkContext, Case, Metrics
from benchmarks.processes import Process
from benchmarks.scenarios import django_tasks
from benchmarks.scenarios.common import (
    create_drain_case,
    create_migrated_database,
    enqueue_calls,
    generate_random_text,
    measure_seconds,
)
from benchmarks.workload import app, noop

SIZE = 100_000
SLEEP_SECONDS = 0.05
CONCURRENCY = 100


def create_payload_case(label: str, size: int, count: int) -> Case:
    payload = generate_random_text(size)
    return create_drain_case(
        f"arguments of {label}", count, lambda n: workload.receive_payload.bind(n, payload)
    )


def bind_mixed_call(n: int) -> Any:
    return noop.bind(n) if n % 100 else workload.async_sleep.bind(n, SLEEP_SECONDS)


def measure_processes(bench: BenchmarkContext, process_count: int = 8) -> Metrics:
    count = bench.scale_count(3 * SIZE)
    with create_migrated_database(bench) as database:
        enqueue_calls(map(noop.bind, range(count)))
        app.inspector.pause("default")

        def resume_after_startup(worker: Process) -> None:
            worker.wait_until(lambda: len(worker.list_processes()) > process_count, "every process")
            worker.wait_until_idle()
            app.inspector.resume("default")

        options = ("--processes", str(process_count))
        return bench.measure_drain(
            database, bench.create_timestamps(count), *options, after_start=resume_after_startup
        )


def measure_network_delay(bench: BenchmarkContext) -> Metrics:
    count, port = bench.scale_count(SIZE), proxy.find_free_port()
    with create_migrated_database(bench) as database:
        enqueue_calls(map(noop.bind, range(count)))
        server_port = database.connection.info.port
        command = [sys.executable, "-m", "benchmarks.proxy", str(port), str(server_port), "1"]
        url = make_url(database.url).set(host=proxy.LOOPBACK, port=port).render_as_string(False)
        with bench.start_process(command, url) as proxy_process:
            proxy_process.wait_until(lambda: proxy.is_listening(port), "the proxy")
            with closing(Database(url).connection) as connection:
                round_trip_times = [
                    measure_seconds(lambda: connection.execute("SELECT")) for _ in range(50)
                ]
            metrics = bench.measure_drain(database, bench.create_timestamps(count), url=url)
    return metrics | {
        "note": f"a round trip took {statistics.median(round_trip_times) * 1000:.1f} ms"
    }


def measure_in_process(mode: str, size: int, bench: BenchmarkContext) -> Metrics:
    count = bench.scale_count(size)
    with create_migrated_database(bench) as database:
        enqueue_calls(map(noop.bind, range(count)))
        command = [sys.executable, "-m", "benchmarks.in_process", mode]
        return bench.measure_drain(database, bench.create_timestamps(count), command=command)


def measure_slot_utilization(task: Any, bench: BenchmarkContext) -> Metrics:
    count = bench.scale_count(10_000, minimum=5 * CONCURRENCY)
    timestamps = bench.create_timestamps(2 * count)
    with create_migrated_database(bench) as database:
        enqueue_calls(task.bind(n, SLEEP_SECONDS) for n in range(count))
        seconds = bench.measure_drain(database, timestamps, "--concurrency", str(CONCURRENCY))[
            "seconds"
        ]
    handler_seconds = sum(timestamps.times[1::2]) - sum(timestamps.times[::2])
    return {
        "tasks": count,
        "tasks/s": count / seconds,
        "% busy": 100 * handler_seconds / (CONCURRENCY * seconds),
    }


VARIATIONS = [
    create_drain_case("plain", SIZE),
    create_drain_case("ten times the size", 10 * SIZE),
    create_payload_case("10 B", 10, SIZE),
    create_payload_case("10 kB", 10_000, 10_000),
    create_payload_case("1 MB", 1_000_000, 500),
    create_drain_case("results", SIZE, workload.return_result.bind),
    create_drain_case("500 queues", SIZE, lambda n: noop.using(queue=f"queue-{n % 500}").bind(n)),
    create_drain_case("1% sleep 50 ms (at most 20,000/s)", SIZE // 2, bind_mixed_call),
    Case("8 processes", measure_processes),
    Case("2 ms round trip", measure_network_delay),
    create_drain_case("isolated", 5_000, workload.isolated.bind),
    create_drain_case("max_attempts=1", 20_000, noop.using(max_attempts=1).bind),
    create_drain_case("by name", SIZE, lambda n: app.call(noop.name, n=n)),
    create_drain_case("delayed, and due", SIZE, noop.using(delay=0.001).bind),
    create_drain_case("debounced, each key once", SIZE // 5, workload.debounced.bind),
    create_drain_case("ctx.complete", 5_000, workload.complete_in_transaction.bind),
    Case("in-process worker", partial(measure_in_process, "in-process", SIZE)),
    Case("consumer, 100 a claim", partial(measure_in_process, "consumer", 5_000)),
    *django_tasks.DRAINS,
]
BUSY_SLOTS = [
    Case("async handlers", partial(measure_slot_utilization, workload.record_sleep)),
    Case("sync handlers", partial(measure_slot_utilization, workload.sync_record_sleep)),
]
