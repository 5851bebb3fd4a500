"""The building blocks of scenarios: cases, databases, workers and the drain measurement."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import Any

from benchmarks.database import Database
from benchmarks.processes import BenchmarkError, Process, start_process
from benchmarks.systems import (
    ASYNC,
    CACHE_DIRECTORY,
    PGTASKS_WORKER,
    System,
    build_unfinished_query,
)
from benchmarks.timestamps import TIMESTAMPS_VARIABLE, TimestampFile

# Metrics by name. A value that is not a number, such as a "note", is kept but not averaged.
Metrics = dict[str, Any]


@dataclass(frozen=True)
class Case:
    label: str
    run: Callable[[BenchmarkContext], Metrics]
    once: bool = False
    system: System = ASYNC


@dataclass
class BenchmarkContext:
    server: Database
    scale: float
    peer_timeout: float
    soak_seconds: float
    log: Path = CACHE_DIRECTORY / "bench.log"
    # Databases that scenarios share, and the stack that drops them when the run ends.
    shared: dict[str, Database] = field(default_factory=dict)
    cleanup: ExitStack = field(default_factory=ExitStack)

    def scale_count(self, full_count: int, minimum: int = 10) -> int:
        return max(minimum, round(full_count * self.scale))

    @contextmanager
    def create_database(self) -> Iterator[Database]:
        with self.server.create_database("bench") as database:
            database.reset_statements()
            try:
                yield database
            finally:
                self.log.with_suffix(".sql").write_text(database.format_statement_profile())

    def create_timestamps(self, count: int) -> TimestampFile:
        return TimestampFile.create(CACHE_DIRECTORY / "timestamps", count)

    def start_process(
        self, command: list[str], url: str, **variables: str
    ) -> AbstractContextManager[Process]:
        return start_process(command, self.log, url, **variables)

    def start_worker(
        self,
        url: str,
        timestamps: TimestampFile,
        *options: str,
        command: list[str] = PGTASKS_WORKER,
    ) -> AbstractContextManager[Process]:
        return self.start_process(
            [*command, *options], url, **{TIMESTAMPS_VARIABLE: str(timestamps.path)}
        )

    def measure_drain(
        self,
        database: Database,
        timestamps: TimestampFile,
        *options: str,
        command: list[str] = PGTASKS_WORKER,
        unfinished_query: str = build_unfinished_query(),
        analyze: bool = True,
        timeout: float | None = None,
        url: str | None = None,
        after_start: Callable[[Process], None] = lambda worker: None,
    ) -> Metrics:
        """Start a worker, and time it from its first handler to its last stored outcome.

        The database is not queried until every handler has run. The drain ends at the start of the
        first `unfinished_query` that returns no row. A drain that exceeds `timeout` counts the
        handlers that ran; without a `timeout`, it fails after 180 s.
        """
        if analyze:
            database.execute("ANALYZE")
        database.execute("CHECKPOINT")
        database.reset_statements()
        wal_bytes, cpu_seconds = database.get_wal_bytes(), database.get_cpu_seconds()
        end = 0.0

        def are_outcomes_stored() -> bool:
            nonlocal end
            end = monotonic()
            # With statistics from before the drain, a probe through a view can run for hours.
            with database.connection.transaction():
                database.execute("SET LOCAL enable_nestloop = off; SET LOCAL jit = off")
                database.execute("SET LOCAL statement_timeout = '20s'")
                return not database.execute(unfinished_query).rowcount

        with self.start_worker(
            url or database.url, timestamps, *options, command=command
        ) as worker:
            after_start(worker)
            deadline = monotonic() + (timeout or float("inf"))
            worker.wait_until(
                lambda: timestamps.is_full() or monotonic() > deadline, "every task", 180
            )
            if is_finished := timestamps.is_full():
                worker.wait_until(are_outcomes_stored, "the last outcome")
            cpu_seconds, wal_bytes = (
                database.get_cpu_seconds() - cpu_seconds,
                database.get_wal_bytes() - wal_bytes,
            )
            memory_mb = worker.get_memory_mb()
        times = timestamps.list_written()
        if not times:
            raise BenchmarkError(f"no task ran; see {self.log}")
        seconds = (end if is_finished else max(times)) - min(times)
        return {
            "tasks": len(times),
            "seconds": seconds,
            "tasks/s": len(times) / seconds,
            "peak MB": memory_mb,
            "database µs/task": cpu_seconds / len(times) * 1e6,
            "WAL B/task": wal_bytes / len(times),
            "note": ""
            if is_finished
            else f"stopped after {timeout:g} s, of {len(timestamps.times):,} tasks",
        }
