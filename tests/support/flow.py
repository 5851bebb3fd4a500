"""Helpers for tests of schedules, workflows and flow control."""

import threading
from collections import Counter
from contextlib import ExitStack, contextmanager

from tests.support.waiting import wait_until

TIMEOUT_SECONDS = 30
ADMISSION_TABLES = ("gates", "key_holders", "knocks")
AUXILIARY_TABLES = (*ADMISSION_TABLES, "unique_keys", "successors", "links", "steps", "receipts")
SIGNAL_TABLES = ("signals", "signal_keys", "signal_overflows", "waits", "task_requests")


@contextmanager
def run_workers(app, count, queues=None, **options):
    with ExitStack() as stack:
        workers = [stack.enter_context(app.worker(queues, **options)) for _ in range(count)]
        try:
            yield workers
        finally:
            for worker in workers:
                worker.stop()


def get_results(handles):
    return [handle.result(TIMEOUT_SECONDS) for handle in handles]


def wait_for_state(handle, state):
    """Wait until the task is in `state`, and return its row."""
    return wait_until(lambda: (info := handle.info()).state == state and info, TIMEOUT_SECONDS)


def wait_for_children(app, parent, count):
    """Wait until the parent has `count` children, and return them oldest first."""
    wait_until(lambda: app.inspector.count(parent=parent.id) == count, TIMEOUT_SECONDS)
    return app.inspector.tasks(parent=parent.id)[::-1]


def list_nonempty_tables(sql, tables=AUXILIARY_TABLES):
    """Return those of `tables` that contain a row."""
    return [table for table in tables if sql(f"SELECT 1 FROM {{schema}}.{table} LIMIT 1")]


class ConcurrencyTracker:
    """Counts concurrent handlers inside `with gauge(key):`. `peak[key]` is the maximum."""

    def __init__(self):
        self._active_counts = Counter()
        self.peak = Counter()
        self._lock = threading.Lock()

    @contextmanager
    def __call__(self, key=None):
        with self._lock:
            self._active_counts[key] += 1
            self.peak[key] = max(self.peak[key], self._active_counts[key])
        try:
            yield
        finally:
            with self._lock:
                self._active_counts[key] -= 1
