"""An app's settings and hooks."""

import asyncio
import contextlib
import contextvars
import logging

import psycopg
import pytest
from psycopg.sql import SQL, Identifier

import pgtasks
from pgtasks import App, ConfigurationError, Constant, Defer, Retention
from pgtasks.db.urls import build_conninfo
from tests.support.running import run_burst_worker
from tests.support.waiting import wait_until


def test_the_url_is_read_on_first_use_and_configure_replaces_it(url, schema, monkeypatch):
    app = App(schema=schema)
    with pytest.raises(ConfigurationError, match="DATABASE_URL"):
        app.call("send").enqueue()
    monkeypatch.setenv("DATABASE_URL", "not a url")
    monkeypatch.setenv("PGTASKS_DATABASE_URL", url)
    first = app.call("send").enqueue()

    app.configure(schema="never_made")
    with pytest.raises(pgtasks.SchemaError, match="pgtasks migrate"):
        first.info()
    monkeypatch.delenv("PGTASKS_DATABASE_URL")
    app.configure(url, schema=schema)

    assert first.info().name == "send"
    asyncio.run(app.aclose())


@pytest.mark.parametrize(
    "settings", [{"shema": "a"}, {"schema": ""}, {"retention": 60}, {"connection": "a session"}]
)
def test_an_invalid_setting_is_named_in_the_error(settings):
    with pytest.raises(ConfigurationError, match=next(iter(settings))):
        App(**settings)


def test_the_apps_connection_serves_the_enqueues_that_name_none(app, url, sql):
    request = contextvars.ContextVar("request", default=None)
    app.configure(connection=request.get)
    app.call("no request").enqueue()
    with (
        psycopg.connect(build_conninfo(url)) as ambient,
        psycopg.connect(build_conninfo(url)) as named,
    ):
        request.set(ambient)
        app.call("one").enqueue()
        app.enqueue_many([app.call("many")] * 2)
        asyncio.run(app.call("async").aenqueue())
        app.call("named").using(named).enqueue()
        ambient.rollback()

    assert sql("SELECT name FROM {schema}.tasks ORDER BY id") == [("no request",), ("named",)]


def test_without_notify_nothing_is_sent_and_polling_still_finds_the_task(app, url, schema):
    app.configure(notify=False)
    task = app.task(name="send", max_attempts=1)(lambda: "sent")
    with psycopg.connect(build_conninfo(url), autocommit=True) as listener:
        listener.execute(SQL("LISTEN {}").format(Identifier(schema)))
        with app.worker(), psycopg.connect(build_conninfo(url), autocommit=True) as connection:
            handles = [task.enqueue(), task.using(connection, delay=0.01).enqueue()]
            assert [handle.result(20) for handle in handles] == ["sent"] * 2
        app.configure(notify=True)
        task.using(queue="loud").enqueue()

        assert [
            notification.payload for notification in listener.notifies(timeout=20, stop_after=1)
        ] == ["loud"]


def test_an_open_enqueueing_transaction_delays_no_worker_and_no_producer(app, url):
    task = app.task(name="send", unique=True, lane="one")(lambda number: number)
    waiting = task.enqueue(1)
    with psycopg.connect(build_conninfo(url)) as connection:
        connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        assert not task.using(connection).enqueue(1).created
        uncommitted = task.using(connection).enqueue(2)
        with app.worker():
            assert (waiting.result(20), task.enqueue(3).result(20)) == (1, 3)
        task.using(connection).enqueue(4)
    run_burst_worker(app)

    assert uncommitted.result(0) == 2


def test_zero_retention_deletes_completed_tasks_only(app, sql):
    @app.task(max_attempts=1)
    def divide(by: int) -> float:
        return 1 / by

    divide.using(retention=0).enqueue(1)
    failed, retained = divide.using(retention=0).enqueue(0), divide.enqueue(1)
    run_burst_worker(app)
    assert sql("SELECT id FROM {schema}.tasks ORDER BY id") == [(failed.id,), (retained.id,)]

    app.configure(retention=Retention(completed=0))
    deleted, longer = divide.enqueue(1), divide.using(retention=60).enqueue(1)
    run_burst_worker(app)
    assert sql("SELECT id FROM {schema}.tasks WHERE id >= %s", [deleted.id]) == [(longer.id,)]


def test_before_enqueue_adds_metadata_to_each_call_alone(app):
    numbers = iter(range(9))

    @app.before_enqueue
    def number(outgoing):
        outgoing.metadata[f"{outgoing.queue} {next(numbers)}"] = outgoing.name

    task = app.task(name="read", metadata={"team": "shop"})(lambda: pgtasks.current().metadata)
    handles = app.enqueue_many([task.bind(), task.bind(), app.call("read")])
    run_burst_worker(app)

    assert [h.result() for h in handles] == [
        {"team": "shop", f"default {n}": "read"} for n in range(3)
    ]


def test_middleware_wraps_both_kinds_of_handler_with_the_first_outermost(app):
    calls = []
    for label in ("outer", "inner"):

        @app.middleware
        def trace(context, label=label):
            calls.append(f"{label} enters {context.name}")
            try:
                yield
            except KeyError:
                calls.append(f"{label} sees the error")
                raise
            calls.append(f"{label} leaves")

    @app.task(name="async", max_attempts=1)
    async def failing():
        await asyncio.sleep(0)
        raise KeyError

    plain, failed = app.task(name="sync")(lambda: 7).enqueue(), failing.enqueue()
    run_burst_worker(app, concurrency=1)

    assert calls == [
        *("outer enters sync", "inner enters sync", "inner leaves", "outer leaves"),
        *("outer enters async", "inner enters async"),
        *("inner sees the error", "outer sees the error"),
    ]
    assert (plain.result(), failed.info().errors[0].class_name) == (7, "KeyError")


def test_observers_see_each_event_and_a_failing_one_is_isolated(app, caplog):
    seen = []
    for kind in ("started", "completed", "retry", "deferred", "archived", "cancelled"):
        app.on(kind)(lambda event: 1 / 0)
        app.on(kind)(seen.append)

    @app.task(backoff=Constant(0), max_attempts=2)
    def fail_then_finish(succeed: bool):
        context = pgtasks.current()
        if context.deliveries == 1:
            raise Defer(0)
        if not (succeed and context.is_last_attempt):
            raise ValueError("not yet")

    succeeding, failing_task, to_cancel = (
        fail_then_finish.enqueue(succeed) for succeed in (True, False, True)
    )
    to_cancel.cancel()
    run_burst_worker(app)

    def get_event_kinds(handle):
        return [event.kind for event in seen if event.id == handle.id and event.kind != "started"]

    assert get_event_kinds(succeeding) == ["deferred", "retry", "completed"]
    assert get_event_kinds(failing_task) == ["deferred", "retry", "archived"]
    assert get_event_kinds(to_cancel) == ["cancelled"]
    assert [e.attempt for e in seen if (e.id, e.kind) == (succeeding.id, "started")] == [1, 1, 2]
    assert {e.error.summary for e in seen if e.error} == {"ValueError: not yet"}
    assert "an observer of 'retry' failed" in caplog.text


def test_many_failures_are_logged_in_few_lines_with_control_characters_escaped(app, caplog):
    @app.task(max_attempts=1)
    def raise_control_characters():
        raise ValueError("\x1b[2J\nforged line")

    app.enqueue_many([raise_control_characters.bind()] * 300)
    with caplog.at_level(logging.INFO, "pgtasks"):
        run_burst_worker(app)

    lines = [record.getMessage() for record in caplog.records if record.levelname == "ERROR"]
    omitted_counts = [int(line.split()[1]) for line in lines if line.startswith("and ")]
    assert lines[0].endswith(r"archived (error): ValueError: \x1b[2J\nforged line")
    assert omitted_counts
    assert len(lines) - len(omitted_counts) + sum(omitted_counts) == 300


def test_lifespans_nest_around_the_worker_on_the_handlers_event_loop(app):
    calls, client = [], contextvars.ContextVar("client")

    @app.lifespan
    async def outer():
        client.set(asyncio.get_running_loop())
        calls.append("open outer")
        yield
        calls.append("close outer")

    @app.lifespan
    @contextlib.contextmanager
    def inner(received_app):
        calls.append(received_app)
        yield
        calls.append("close inner")

    @app.task
    async def read_client():
        calls.append(client.get() is asyncio.get_running_loop())

    read_client.enqueue()
    run_burst_worker(app)

    assert calls == ["open outer", app, True, "close inner", "close outer"]


def test_a_lifespan_that_cannot_start_stops_the_worker_before_any_task(app, sql):
    app.lifespan(lambda: None)
    handle = app.task(name="send")(lambda: None).enqueue()

    with pytest.raises(ConfigurationError, match="must yield once"):
        run_burst_worker(app)

    assert handle.info().deliveries == 0
    wait_until(lambda: not sql("SELECT id FROM {schema}.workers"))


def test_a_hook_that_would_never_run_is_rejected():
    app = App()

    async def coroutine(_): ...

    for register in (app.middleware, app.lifespan, app.before_enqueue, app.on("retry"), app.on):
        with pytest.raises(ConfigurationError):
            register(coroutine)
    with pytest.raises(ConfigurationError, match="no event 'failed'"):
        app.on("failed")
