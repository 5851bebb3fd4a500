import functools

import pytest

from tests.support.journal import Journal
from tests.support.proxy import Proxy
from tests.support.workers import WorkerGroup
from tests.worker import jobs


@pytest.fixture
def journal(url, schema, tmp_path, monkeypatch):
    """Configure `jobs.app` for the test's schema, and yield the journal of its handlers."""
    monkeypatch.setenv("JOBS_DIRECTORY", str(tmp_path))
    monkeypatch.setenv("JOBS_SCHEMA", schema)
    jobs.app.configure(url, schema=schema)
    yield Journal(tmp_path / "journal")
    jobs.app.close()


@pytest.fixture
def start_worker(url, journal, tmp_path):
    """A function that starts `pgtasks worker` for `jobs.app`. A failed test prints the logs."""
    with WorkerGroup("tests.worker.jobs:app", tmp_path) as worker_group:
        yield functools.partial(worker_group.start, url=url)
    for worker in worker_group.workers:
        print(f"--- worker {worker.pid}\n{worker.log[-5000:]}")


@pytest.fixture
def proxy(url):
    with Proxy(url) as proxy:
        yield proxy


@pytest.fixture
def count_by_state(sql):
    """A function that returns the task count of each state."""
    return lambda: dict(sql("SELECT state::text, count(*) FROM {schema}.tasks GROUP BY 1"))
