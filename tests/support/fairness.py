"""Helpers for tests of fair keys."""

import os
from contextlib import contextmanager

import psycopg

from pgtasks.db.urls import build_conninfo
from tests.support.waiting import wait_until

BACKLOG_SIZE = 50_000 if os.environ.get("PGTASKS_TEST_LONG") == "1" else 2000


def declare_job(app, starts, **options):
    """Return a task that appends its tenant, which is also its fair key, to `starts`."""

    @app.task(name="job", fair_key="{tenant}", **options)
    def job(tenant: str, index: int = 0) -> None:
        starts.append(tenant)

    return job


def enqueue_backlogs(app, task, **counts):
    app.enqueue_many([task.bind(key, index) for key in counts for index in range(counts[key])])


@contextmanager
def hold_snapshot(url):
    with psycopg.connect(build_conninfo(url)) as connection:
        connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        connection.execute("SELECT 1")
        yield


def assert_new_tenants_start_soon(app, job, starts):
    """While a worker runs one tenant's backlog at full speed, 20 other tenants enqueue a task."""
    warm_up_count = BACKLOG_SIZE // 5
    enqueue_backlogs(app, job, large=warm_up_count + BACKLOG_SIZE)
    tenants = {f"tenant {index}": 1 for index in range(20)}
    with app.worker():
        wait_until(lambda: len(starts) >= warm_up_count, 60)
        enqueue_backlogs(app, job, **tenants)
        start_count = len(starts)
        wait_until(lambda: len(starts) >= start_count + 400, 60)

    assert tenants.keys() - set(starts[: start_count + 400]) == set()
