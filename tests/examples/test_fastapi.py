import importlib
import sys

import pytest
from fastapi.testclient import TestClient

from pgtasks import Retry, current
from pgtasks.migrations import migrate
from tests.support.examples import ROOT
from tests.support.waiting import wait_until


@pytest.fixture
def api(empty_database, monkeypatch):
    def unload_package():
        for name in [name for name in sys.modules if name.partition(".")[0] == "shop"]:
            del sys.modules[name]

    migrate(empty_database)
    monkeypatch.setenv("DATABASE_URL", empty_database)
    monkeypatch.setenv("OPERATOR_TOKEN", "sesame")
    monkeypatch.syspath_prepend(ROOT / "examples/fastapi_project")
    unload_package()
    yield importlib.import_module("shop.main").create_api()
    unload_package()


def test_the_example_enqueues_in_the_request_and_runs_a_worker_in_the_lifespan(api):
    inspector = api.state.tasks.inspector
    with TestClient(api) as client:
        assert client.post("/orders/unicorn").status_code == 409
        order = client.post("/orders/lamp").json()
        wait_until(lambda: inspector.count(state="completed"))
        assert client.get(f"/orders/{order}/receipts").json() == 1
        assert inspector.count() == 1

        assert client.get("/tasks/").status_code == 403
        client.cookies.set("operator", "sesame")
        assert "receipts" in client.get("/tasks/").text


def test_the_injected_session_commits_once_despite_failures_before_and_after_the_commit(api):
    tasks, attempts = api.state.tasks, []
    database = importlib.import_module("shop.database")

    async def fail_around_commit():
        attempts.append(current().attempt)
        async with database.sessions.begin() as session:
            yield session
            if current().attempt == 1:
                raise Retry(0)
        raise Retry(0)

    tasks.dependency_overrides[database.begin_transaction] = fail_around_commit
    with TestClient(api) as client:
        order = client.post("/orders/lamp").json()
        wait_until(lambda: tasks.inspector.count(state="completed"))
        assert client.get(f"/orders/{order}/receipts").json() == 1
    assert attempts == [1, 2]
