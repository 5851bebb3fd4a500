"""Workers inside the user's own process."""

import asyncio
import os
import threading
import time
from contextlib import suppress

import pytest

from pgtasks import ConfigurationError, OwnershipLost, current
from tests.support.waiting import wait_until
from tests.worker import jobs


@pytest.fixture(autouse=True)
def release_handlers(journal):
    yield
    jobs.release()


def test_an_unresponsive_handler_keeps_its_claim_until_it_returns(journal, sql, caplog):
    task = jobs.blocking_task.using(timeout=0.1).enqueue()
    with jobs.app.worker(lease=1):
        wait_until(lambda: "has not stopped" in caplog.text)
        jobs.noop_task.enqueue().result(60)

    # The first worker has stopped but still renews the lease, so the second rescues nothing.
    [(stopped_at,)] = sql("SELECT now()")
    with jobs.app.worker():
        renewed_query = "SELECT 1 FROM {schema}.workers WHERE heartbeat_at > %s + lease"
        wait_until(lambda: sql(renewed_query, [stopped_at]))
        assert (task.info().state, task.info().attempt) == ("active", 1)
        jobs.release()
        task.result(60)
    assert [(e.event, e.attempt) for e in journal.read()][:3] == [
        ("start", 1),
        ("end", 1),
        ("start", 2),
    ]
    assert task.info().errors[0].reason == "timeout"
    wait_until(lambda: not sql("SELECT 1 FROM {schema}.workers"))


def test_shutdown_does_not_wait_for_an_async_handler_that_suppresses_cancellation(journal, sql):
    task = jobs.async_unresponsive_task.enqueue()
    with jobs.app.worker(shutdown_timeout=0):
        journal.wait_for("start")
    assert task.info().state == "active"
    jobs.release()
    wait_until(lambda: not sql("SELECT 1 FROM {schema}.workers"))
    assert task.info().state == "pending"


def test_a_handler_that_returns_early_at_a_shutdown_has_not_completed(app, sql):
    started, cancellation_seen = threading.Barrier(4), threading.Event()

    @app.task
    def cooperative_task() -> None:
        started.wait(60)
        wait_until(lambda: current().cancelled)
        cancellation_seen.set()

    @app.task
    def pinging_task() -> None:
        started.wait(60)
        with suppress(OwnershipLost):
            wait_until(current().ping)

    @app.task
    def unresponsive_task() -> None:
        started.wait(60)
        cancellation_seen.wait(60)

    tasks = [task.enqueue() for task in (cooperative_task, pinging_task, unresponsive_task)]
    with app.worker(shutdown_timeout=0):
        started.wait(60)
    wait_until(lambda: not sql("SELECT 1 FROM {schema}.workers"))
    assert [task.info().state for task in tasks] == ["pending", "pending", "completed"]


def test_async_with_runs_handlers_on_the_callers_event_loop(app):
    loops = []

    @app.task
    async def record_event_loop() -> None:
        loops.append(asyncio.get_running_loop())

    async def run_application():
        async with app.worker():
            await (await record_event_loop.aenqueue()).aresult(60)
        assert loops == [asyncio.get_running_loop()]

    asyncio.run(run_application())


def test_isolated_tasks_reuse_one_subprocess():
    tasks = [jobs.isolated_task.enqueue() for _ in range(3)]
    jobs.app.worker(burst=True, concurrency=1).run()
    [pid] = {task.result(0) for task in tasks}
    assert pid != os.getpid()


def test_settings_that_need_a_supervisor_are_refused(app):
    with pytest.raises(ConfigurationError, match="need a supervisor"):
        app.worker(processes=2)


def test_the_event_loop_is_closed_when_run_returns(app):
    loops = []

    @app.lifespan
    async def record_event_loop():
        loops.append(asyncio.get_running_loop())
        yield
        # Closing the event loop must wait for this call.
        loops[0].run_in_executor(None, time.sleep, 0.1)

    app.worker(burst=True).run()
    assert loops[0].is_closed()
