"""What a handler sees."""

import asyncio
import contextvars
import functools
import threading
from datetime import UTC, datetime

import psycopg
import pytest

import pgtasks
from pgtasks import Constant, Defer, OutsideTask, current
from pgtasks.db.urls import build_conninfo
from tests.support.running import run_burst_worker, run_until_finished
from tests.support.waiting import wait_until


def test_the_context_describes_the_task(app):
    contexts = []
    deadline = datetime(2100, 1, 1, tzinfo=UTC)

    @app.task(name="look", queue="mail", max_attempts=2, backoff=Constant(0), deadline=deadline)
    def record_context():
        contexts.append(current())
        assert not (current().cancelled or current().stopping)
        raise Defer(0) if len(contexts) == 1 else ValueError()

    handle = record_context.enqueue()
    run_burst_worker(app)

    last, info = contexts[-1], handle.info()
    assert [(c.attempt, c.deliveries, c.defers, c.is_last_attempt) for c in contexts] == [
        (1, 1, 0, False),
        (1, 2, 1, False),
        (2, 3, 1, True),
    ]
    assert (last.id, last.name, last.queue, last.max_attempts) == (handle.id, "look", "mail", 2)
    assert (last.enqueued_at, last.deadline) == (info.created_at, deadline)
    assert (last.metadata, last.schedule, last.scheduled_for) == ({}, None, None)
    assert [error.class_name for error in info.errors] == ["ValueError"] * 2
    with pytest.raises(OutsideTask):
        current()


def test_state_reaches_the_next_delivery_even_past_one_that_ignores_it(app):
    @app.task(backoff=Constant(0))
    def resume() -> list[int]:
        context = current()
        if context.deliveries == 3:
            raise ValueError
        context.state.setdefault("seen", []).append(context.deliveries)
        if context.deliveries < 4:
            raise Defer(0) if context.deliveries == 1 else ValueError()
        return context.state["seen"]

    handle = resume.enqueue()
    run_burst_worker(app)

    assert handle.result(0) == [1, 2, 4]


def test_state_is_kept_when_a_handler_returns_because_it_timed_out(app):
    @app.task(timeout=0.05, max_attempts=2, backoff=Constant(0))
    def export():
        context = current()
        seen.append(dict(context.state))
        context.state["next"] = 7
        if context.attempt == 1:
            wait_until(lambda: context.cancelled)

    seen = []
    run_until_finished(app, export.enqueue())

    assert seen == [{}, {"next": 7}]


def test_state_that_cannot_be_stored_is_reported_and_hides_no_error(app):
    @app.task(backoff=Constant(3600))
    def store_invalid_state(fail: bool):
        current().state["lock"] = threading.Lock()
        if fail:
            raise KeyError

    returned, raised = store_invalid_state.enqueue(False), store_invalid_state.enqueue(True)
    run_burst_worker(app)

    assert returned.info().reason == "bad_result"
    assert "ctx.state" in returned.info().errors[0].message
    assert (raised.info().state, raised.info().errors[0].class_name) == ("retry", "KeyError")


def test_context_variables_do_not_leak_between_tasks(app):
    user = contextvars.ContextVar("user", default=None)

    def replace_user(name):
        before = user.get()
        user.set(name)
        return before

    async def without_awaiting(name):
        return replace_user(name)

    async def awaiting(name):
        before = replace_user(name)
        await asyncio.sleep(0)
        assert (user.get(), await asyncio.to_thread(current)) == (name, current())
        return before

    tasks = [
        app.task(max_attempts=1)(handler) for handler in (replace_user, without_awaiting, awaiting)
    ]
    handles = app.enqueue_many(task.bind(name) for task in tasks for name in range(10))
    run_burst_worker(app, concurrency=2)

    assert [handle.result(0) for handle in handles] == [None] * 30


def test_an_async_handler_behind_a_plain_decorator_is_awaited(app):
    def traced(function):
        return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))

    @app.task
    @traced
    async def get_offset_id(offset: int) -> int:
        await asyncio.sleep(0)
        return current().id + offset

    handle = get_offset_id.enqueue(10)
    run_burst_worker(app)

    assert handle.result(0) == handle.id + 10


def test_ping_publishes_progress_and_raises_once_the_task_is_cancelled(app):
    seen = []

    @app.task
    def count():
        try:
            wait_until(lambda: current().ping({"done": 3}))
        except pgtasks.OwnershipLost:
            seen.append(current().cancelled)
            raise

    handle = count.enqueue()
    with app.worker():
        wait_until(lambda: handle.info().progress == {"done": 3})
        assert handle.cancel()
        wait_until(lambda: handle.info().finished)

    assert (seen, handle.info().state, handle.info().errors) == ([True], "cancelled", [])


def test_stopping_tells_a_handler_that_its_worker_is_shutting_down(app):
    handle = app.task(name="wait")(lambda: wait_until(lambda: current().stopping)).enqueue()
    running = threading.Event()
    app.on("started")(lambda event: running.set())
    with app.worker():
        assert running.wait(20)

    assert handle.result(0) is True


def test_progress_does_not_break_a_repeatable_read_completion(app, url):
    @app.task(max_attempts=1)
    def pay() -> str:
        with psycopg.connect(build_conninfo(url)) as connection:
            connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
            connection.execute("SELECT 'take the snapshot'")
            current().ping("halfway")
            wait_until(lambda: handle.info().progress)
            current().complete(connection, "paid")
        return "ignored"

    handle = pay.enqueue()
    run_burst_worker(app)

    assert handle.result(0) == "paid"


def test_a_cancel_after_complete_has_committed_changes_nothing(app, url):
    @app.task
    def pay() -> str:
        with psycopg.connect(build_conninfo(url)) as connection:
            current().complete(connection, "paid")
        handle.cancel()
        wait_until(lambda: current().cancelled or handle.info().finished)
        return "ignored"

    handle = pay.enqueue()
    run_burst_worker(app)

    assert handle.result(0) == "paid"


def test_a_rolled_back_completion_is_retried_and_its_writes_happen_once(app, url, schema, sql):
    sql("CREATE TABLE {schema}.payments (attempt int)")

    @app.task(backoff=Constant(0))
    def pay():
        with psycopg.connect(build_conninfo(url)) as connection:
            connection.execute(f"INSERT INTO {schema}.payments VALUES (%s)", [current().attempt])
            current().complete(connection)
            if current().attempt == 1:
                connection.rollback()
            if current().attempt == 2:
                raise ValueError

    handle = pay.enqueue()
    run_burst_worker(app)

    assert [error.reason for error in handle.info().errors] == ["rolled_back", "error"]
    assert (handle.info().state, sql("TABLE {schema}.payments")) == ("completed", [(3,)])
    assert sql("TABLE {schema}.receipts") == []
