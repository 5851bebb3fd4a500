"""Counts events a batch at a time, and sends the counts to the supervisor.

prometheus-client takes a lock for each observation, which is too slow for a busy worker.
"""

import copy
import os
import threading
import time
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

from pgtasks.client.event_dispatcher import EventDispatcher
from pgtasks.model.attempt import ClaimedTask
from pgtasks.model.events import Event

# Upper bounds, in seconds.
BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 60, 300, 1800, 7200, float("inf"))


@dataclass
class Histogram:
    """Durations, counted by `BUCKETS`."""

    # Cumulative: how many values were at most each bound.
    counts: list[int] = field(default_factory=lambda: [0] * len(BUCKETS))
    total: float = 0.0

    def observe(self, values: list[float]) -> None:
        """Count `values`, and sort them in place."""
        values.sort()
        self.add(Histogram([bisect_right(values, bound) for bound in BUCKETS], sum(values)))

    def add(self, other: Histogram) -> None:
        """Add the counts of `other`."""
        self.counts = [a + b for a, b in zip(self.counts, other.counts, strict=True)]
        self.total += other.total


@dataclass
class TaskMetrics:
    """The metrics of one task name in one queue."""

    events: Counter[str] = field(default_factory=Counter)
    wait: Histogram = field(default_factory=Histogram)
    run: Histogram = field(default_factory=Histogram)

    def add(self, other: TaskMetrics) -> None:
        """Add the counts of `other`."""
        self.events.update(other.events)
        self.wait.add(other.wait)
        self.run.add(other.run)


# By queue and name. A schedule's errors have no queue.
MetricsByTask = dict[tuple[str, str], TaskMetrics]


class MetricsAccumulator:
    """Thread-safe totals. `changed` is set after each batch."""

    def __init__(self) -> None:
        self.changed = threading.Event()
        self._lock = threading.Lock()
        self._by_task: MetricsByTask = defaultdict(TaskMetrics)

    def record_batch(self, completed: Sequence[ClaimedTask], events: Sequence[Event]) -> None:
        """Count one batch. This is a listener of an `EventDispatcher`."""
        if not (completed or events):
            return
        timed_runs: dict[tuple[str, str], list[ClaimedTask | Event]] = defaultdict(list)
        for task in completed:
            timed_runs[task.queue, task.name].append(task)
        with self._lock:
            for key, tasks in timed_runs.items():
                self._by_task[key].events["completed"] += len(tasks)
            for event in events:
                self._by_task[event.queue, event.name].events[event.kind] += 1
            # A lost last attempt is two events, but one run.
            for event in {e.id: e for e in events if e.duration is not None}.values():
                timed_runs[event.queue, event.name].append(event)
            for key, runs in timed_runs.items():
                self._by_task[key].wait.observe([run.wait or 0 for run in runs])
                self._by_task[key].run.observe([run.duration or 0 for run in runs])
        self.changed.set()

    def add(self, by_task: MetricsByTask) -> None:
        """Add the totals from another process."""
        with self._lock:
            for key, task_metrics in by_task.items():
                self._by_task[key].add(task_metrics)

    def copy_all(self) -> MetricsByTask:
        """Return a copy of the totals."""
        with self._lock:
            return copy.deepcopy(self._by_task)

    def pop_all(self) -> MetricsByTask:
        """Return the totals, and reset them."""
        with self._lock:
            by_task, self._by_task = self._by_task, defaultdict(TaskMetrics)
        return by_task


# A killed process loses the counts of at most this many seconds.
_SEND_INTERVAL = 0.05


@contextmanager
def receive_metrics(metrics: MetricsAccumulator | None) -> Iterator[list[int]]:
    """In the supervisor, yield the descriptors for a process that is started inside the block."""
    if metrics is None:
        yield []
        return
    read_end, write_end = os.pipe()

    def receive() -> None:
        with Connection(read_end, writable=False) as pipe, suppress(EOFError, OSError):
            while True:
                metrics.add(pipe.recv())

    threading.Thread(target=receive, name="pgtasks-metrics-receiver", daemon=True).start()
    try:
        yield [write_end]
    finally:
        os.close(write_end)


@contextmanager
def send_metrics(events: EventDispatcher, fds: list[int]) -> Iterator[None]:
    """In a worker process, send the counts of `events` from a thread of their own."""
    if not fds:
        yield
        return
    os.set_inheritable(fds[0], False)
    pipe, metrics, send_lock = (
        Connection(fds[0], readable=False),
        MetricsAccumulator(),
        threading.Lock(),
    )

    def send() -> None:
        with send_lock, suppress(OSError):
            pipe.send(metrics.pop_all())

    def send_periodically() -> None:
        while metrics.changed.wait():
            metrics.changed.clear()
            send()
            time.sleep(_SEND_INTERVAL)

    events.listeners.append(metrics.record_batch)
    threading.Thread(target=send_periodically, name="pgtasks-metrics-sender", daemon=True).start()
    try:
        yield
    finally:
        send()
