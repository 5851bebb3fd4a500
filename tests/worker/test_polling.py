"""Without LISTEN, an idle worker starts a task within one second of its due time."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import pytest

from pgtasks import App
from pgtasks.migrations import migrate

MAX_LATENCY_SECONDS = 1
MAX_TRIALS = 5
# Each idle period lets the poll interval reach its maximum. Together they span more than
# MAX_LATENCY_SECONDS, so one task is enqueued less than 0.2 s after a poll.
IDLE_SECONDS = [2.7, 2.9, 3.1, 3.3, 3.5, 3.7, 3.9]


@pytest.fixture
def apps(url, schema, sql):
    """One app for each idle period, with its own schema and a `listen_url` that is refused."""
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        listen_url = f"postgresql://127.0.0.1:{reserved_socket.getsockname()[1]}/refused"
        schemas = [f"{schema}_{index}" for index in range(len(IDLE_SECONDS))]
        for name in schemas:
            migrate(url, name)
        yield [App(url, schema=name, listen_url=listen_url) for name in schemas]
        sql(f"DROP SCHEMA {', '.join(schemas)} CASCADE")


def measure_start_latency(options, app, idle_seconds):
    """Return the seconds from due time to start, by the database's clock.

    CPU contention can delay any one trial, so a slow trial is repeated with a new worker.
    """
    task = app.task(name="noop", **options)(lambda: None)
    with closing(app):
        for _ in range(MAX_TRIALS):
            with app.worker(concurrency=1):
                time.sleep(idle_seconds)
                handle = task.enqueue()
                due_at = handle.info().run_at
                handle.result(20)
            latency = (handle.info().started_at - due_at).total_seconds()
            if latency < MAX_LATENCY_SECONDS:
                break
    return latency


@pytest.mark.parametrize(
    "options", [{}, {"delay": 0.05}, {"lane": "a"}], ids=["ready", "delayed", "lane"]
)
def test_polling_alone_starts_a_task_within_one_second(apps, options):
    with ThreadPoolExecutor(len(apps)) as pool:
        latencies = list(pool.map(partial(measure_start_latency, options), apps, IDLE_SECONDS))
    assert max(latencies) < MAX_LATENCY_SECONDS, latencies
