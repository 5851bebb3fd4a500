import asyncio
import threading
import time

import pytest

from pgtasks import Constant, Limit, current
from pgtasks.model.admission import MIN_LOOKAHEAD
from tests.support.flow import (
    TIMEOUT_SECONDS,
    ConcurrencyTracker,
    get_results,
    list_nonempty_tables,
    run_workers,
    wait_for_state,
)
from tests.support.running import run_burst_worker
from tests.support.waiting import wait_until

SINGLE_SLOT_LIMIT = Limit("api", concurrency=1)


@pytest.fixture
def executed():
    return []


@pytest.fixture
def call_api(app, executed):
    @app.task(limit=SINGLE_SLOT_LIMIT, backoff=Constant(3600))
    def call_api(number: int = 0) -> None:
        if number < 0:
            raise RuntimeError("negative")
        executed.append(number)

    return call_api


@pytest.fixture
def blocking_task(app, release):
    @app.task
    async def blocking_task() -> None:
        while not release.is_set():
            await asyncio.sleep(0.05)

    return blocking_task


def test_concurrency_three_reaches_three_and_never_four(app, sql, caller):
    gauge, barrier = ConcurrencyTracker(), threading.Barrier(3)

    @app.task(limit=Limit("host:{host}", concurrency=3), backoff=Constant(0))
    def fetch_host(host: str, number: int) -> None:
        with gauge(host):
            if number < 3:
                barrier.wait(TIMEOUT_SECONDS)
            elif number % 4 == 0 and current().attempt == 1:
                raise RuntimeError("once")
            time.sleep(0.003)

    connection = caller()
    with run_workers(app, 4):
        handles = app.enqueue_many(
            (fetch_host.bind("a", number) for number in range(40)), connection
        )
        connection.commit()
        get_results(handles)
        wait_until(lambda: not list_nonempty_tables(sql))
    assert gauge.peak == {"a": 3}


def test_higher_priorities_are_admitted_first_across_queues_and_a_retry_holds_no_slot(
    app, call_api, executed
):
    failing = call_api.using(priority=9).enqueue(-1)
    for number, queue, priority in [(3, "a", 0), (1, "b", 5), (4, "b", 0), (2, "a", 5)]:
        call_api.using(queue=queue, priority=priority).enqueue(number)
    run_burst_worker(app)
    assert (failing.info().state, executed) == ("retry", [1, 2, 3, 4])


def test_the_limit_values_of_the_newest_task_apply(app, blocking_task, release):
    handles = app.enqueue_many([blocking_task.using(limit=SINGLE_SLOT_LIMIT).bind()] * 3)
    with app.worker():
        wait_for_state(handles[0], "active")
        newest = blocking_task.using(limit=Limit("api", concurrency=3)).enqueue()
        wait_for_state(handles[2], "active")
        assert newest.info().blocked_on == "limit:api"
        release.set()


def test_a_large_limit_is_fully_used_once_a_worker_has_the_slots(app, blocking_task, release):
    app.enqueue_many([blocking_task.using(limit=Limit("api", concurrency=700)).bind()] * 750)
    app.inspector.maintain()
    assert app.inspector.count(state="pending") == MIN_LOOKAHEAD
    with app.worker(concurrency=750):
        wait_until(lambda: app.inspector.count(state="active") == 700)
        assert app.inspector.count(state="blocked") == 50
        release.set()


@pytest.mark.parametrize("idle_queue", ["paused", "unserved"])
def test_tasks_that_cannot_start_do_not_keep_the_slots_from_others(
    app, call_api, executed, idle_queue
):
    app.inspector.pause("paused")
    unserviceable = app.enqueue_many(
        call_api.using(queue=idle_queue, priority=9).bind(n) for n in (2, 3)
    )
    with app.worker("default,paused"):
        wait_for_state(unserviceable[0], "pending")
        call_api.enqueue(1).result(TIMEOUT_SECONDS)
    app.inspector.resume("paused")
    run_burst_worker(app)
    assert executed == [1, 2, 3]


def test_admission_is_revoked_when_its_queue_is_paused_later(app, call_api, blocking_task, release):
    retry_tasks = blocking_task.using(queue="busy").enqueue()
    with app.worker("busy", concurrency=1), app.worker("default"):
        wait_for_state(retry_tasks, "active")
        wait_for_state(holder := call_api.using(queue="busy").enqueue(), "pending")
        waiter = call_api.enqueue()
        app.inspector.pause("busy")
        waiter.result(TIMEOUT_SECONDS)
        release.set()
        app.inspector.resume("busy")
        holder.result(TIMEOUT_SECONDS)


def test_a_task_moved_to_another_queue_while_it_waits_is_still_admitted(
    app, blocking_task, release
):
    holder, waiter = app.enqueue_many([blocking_task.using(limit=SINGLE_SLOT_LIMIT).bind()] * 2)
    with app.worker():
        wait_for_state(holder, "active")
        app.inspector.update(waiter.id, queue="other")
        release.set()
        waiter.result(TIMEOUT_SECONDS)


def test_a_rate_holds_for_starts_after_a_backlog(app, sql):
    starts = []

    @app.task(limit=Limit("api", rate=10, per=0.3), backoff=Constant(0))
    def call_api(fail: bool) -> None:
        [(start,)] = sql("SELECT started_at FROM {schema}.tasks WHERE id = %s", [current().id])
        starts.append(start.timestamp())
        if fail and current().attempt == 1:
            raise RuntimeError("a retry is a start too")

    app.inspector.pause("default")
    handles = app.enqueue_many(call_api.bind(number < 5) for number in range(25))
    with run_workers(app, 3):
        admitted = wait_for_state(handles[9], "pending").updated_at
        wait_until(lambda: sql("SELECT now() > %s + interval '0.7 s'", [admitted])[0][0])
        app.inspector.resume("default")
        get_results(handles)
        wait_until(lambda: not list_nonempty_tables(sql))
    starts.sort()
    assert len(starts) == 30
    assert min(later - earlier for earlier, later in zip(starts, starts[10:], strict=False)) >= 0.3


def test_a_rate_window_persists_after_its_worker_exits(app, sql, call_api):
    rate_limited = call_api.using(limit=Limit("api", rate=1, per=0.4))
    first = rate_limited.enqueue()
    run_burst_worker(app)
    second = rate_limited.enqueue()
    with app.worker():
        second.result(TIMEOUT_SECONDS)
    assert (second.info().started_at - first.info().started_at).total_seconds() >= 0.4


def test_a_running_worker_applies_a_new_concurrency(app, blocking_task, release):
    first, second = app.enqueue_many([blocking_task.bind()] * 2)
    with app.worker(concurrency=1) as worker:
        wait_for_state(first, "active")
        assert second.info().state == "pending"
        app.inspector.scale(worker.id, 2)
        wait_for_state(second, "active")
        release.set()
