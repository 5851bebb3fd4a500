import asyncio
import os
import random
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

import pgtasks
from pgtasks import TaskFailed, testing
from pgtasks.client import task_watch
from pgtasks.dao.watches import WATCH_CHANNEL
from pgtasks.db.urls import build_conninfo
from tests.support.examples import run_python
from tests.support.running import run_burst_worker
from tests.support.waiting import wait_until

TIMEOUT_SECONDS = 20


@pytest.fixture
def without_polling(monkeypatch):
    """Only a notification ends a wait before its timeout, once the task is marked as watched."""
    monkeypatch.setattr(task_watch, "_MAX_POLL_INTERVAL", 1000)
    monkeypatch.setattr(task_watch, "_POLL_ONLY_SECONDS", 0)
    started_at = time.monotonic()
    yield
    assert time.monotonic() - started_at < TIMEOUT_SECONDS, "a wake-up was lost"


@pytest.fixture
def list_listeners(app, url, sql):
    """Return the backend pids of the listeners of `app`."""
    app.configure(f"{build_conninfo(url)} application_name={app.schema}")
    query = "SELECT pid FROM pg_stat_activity WHERE application_name = %s AND query = %s"
    return lambda: [pid for (pid,) in sql(query, [app.schema, f'LISTEN "{WATCH_CHANNEL}"'])]


def wait_until_watched(sql, handle):
    wait_until(lambda: sql(f"SELECT is_watched FROM {{schema}}.tasks WHERE id = {handle.id}")[0][0])


@pytest.mark.parametrize("options", [{}, {"unique": True}], ids=["fast path", "general path"])
def test_no_wakeup_is_lost_when_a_task_finishes_during_registration(app, without_polling, options):
    @app.task(name="echo", **options)
    def echo(delay: float) -> float:
        time.sleep(delay)
        return delay

    random_generator = random.Random(1)
    with app.worker():
        for _ in range(40):
            delay = random_generator.uniform(0, 0.004)
            handle = echo.enqueue(delay)
            time.sleep(random_generator.uniform(0, 0.006))
            assert handle.result(TIMEOUT_SECONDS) == delay


def test_a_stream_reader_is_notified_of_each_item(app, without_polling):
    received = threading.Semaphore(0)

    @app.task(name="count")
    def count() -> None:
        for number in range(5):
            pgtasks.current().write_stream(number)
            received.acquire(timeout=TIMEOUT_SECONDS)

    values = []
    with app.worker():
        for item in count.enqueue().read_stream(timeout=TIMEOUT_SECONDS):
            values.append(item.value)
            received.release()
    assert values == list(range(5))


def test_waiting_handles_share_one_listener_that_closes_with_the_app(
    app, sql, without_polling, list_listeners
):
    handles = app.enqueue_many([app.call("report")] * 20)

    async def scenario():
        waiting = [asyncio.create_task(handle.aresult(TIMEOUT_SECONDS)) for handle in handles]
        for handle in handles:
            await asyncio.to_thread(wait_until_watched, sql, handle)
        assert len(list_listeners()) == 1
        app.inspector.cancel(name="report")
        return await asyncio.gather(*waiting, return_exceptions=True)

    assert [type(error) for error in asyncio.run(scenario())] == [TaskFailed] * 20
    app.close()
    wait_until(lambda: not list_listeners())


def test_a_wait_survives_the_loss_of_its_listener(app, sql, without_polling, list_listeners):
    handle = app.call("report").enqueue()
    with ThreadPoolExecutor() as executor:
        future = executor.submit(handle.result, TIMEOUT_SECONDS)
        wait_until_watched(sql, handle)
        sql("SELECT pg_terminate_backend(%s)", list_listeners())
        handle.cancel()
        assert type(future.exception()) is TaskFailed


def test_a_wait_follows_a_debounced_task_to_its_successor(app, sql, without_polling, release):
    @app.task(name="save", unique="document", debounce=60)
    def save(text: str) -> str:
        release.wait(TIMEOUT_SECONDS)
        return text

    first = save.enqueue("draft")
    with ThreadPoolExecutor() as executor, app.worker():
        future = executor.submit(first.result, TIMEOUT_SECONDS)
        wait_until_watched(sql, first)
        second = save.enqueue("final")
        testing.advance(app, 60)
        wait_until_watched(sql, second)
        release.set()
        assert future.result() == "final"


def test_a_task_that_nobody_awaits_sends_no_notification(app, sql, url):
    @app.task(name="export")
    def export(should_write: bool) -> None:
        if should_write:
            pgtasks.current().write_stream(1)

    # Other tests' schemas share the channel.
    sql("ALTER TABLE {schema}.tasks ALTER id RESTART 7000000")
    *_, watched = app.enqueue_many([export.bind(True), export.bind(False), export.bind(False)])
    sql(f"UPDATE {{schema}}.tasks SET is_watched = true WHERE id = {watched.id}")
    with psycopg.connect(build_conninfo(url), autocommit=True) as connection:
        connection.execute(f'LISTEN "{WATCH_CHANNEL}"')
        run_burst_worker(app)
        payloads = [notification.payload for notification in connection.notifies(timeout=0.1)]
    assert [payload for payload in payloads if ":7000" in payload] == [f"finished:{watched.id}"]


@pytest.mark.parametrize("settings", [{"pooler": True}, {"notify": False}])
def test_without_listen_a_handle_polls(app, sql, list_listeners, settings):
    app.configure(**settings)

    @app.task(name="pause")
    def pause() -> int:
        time.sleep(0.1)
        return 1

    with app.worker():
        assert pause.enqueue().result(TIMEOUT_SECONDS) == 1
    assert not list_listeners()
    assert sql("SELECT is_watched FROM {schema}.tasks") == [(None,)]


def test_a_handle_polls_if_the_database_refuses_the_flag(app, sql):
    sql("ALTER TABLE {schema}.tasks ADD CHECK (is_watched IS NULL)")
    with pytest.raises(TimeoutError):
        app.call("report").enqueue().result(0.2)


def test_a_waiting_handle_does_not_abort_a_transactional_completion(app, sql, caller, release):
    has_snapshot = threading.Event()

    @app.task(name="charge", max_attempts=1)
    def charge() -> int:
        with caller() as connection:
            connection.execute("SELECT 1")
            has_snapshot.set()
            release.wait(TIMEOUT_SECONDS)
            pgtasks.current().write_stream("charged")
            pgtasks.current().complete(connection, 1)
        return 1

    with ThreadPoolExecutor() as executor, app.worker():
        handle = charge.enqueue()
        has_snapshot.wait(TIMEOUT_SECONDS)
        future = executor.submit(handle.result, TIMEOUT_SECONDS)
        wait_until_watched(sql, handle)
        release.set()
        assert future.result() == 1


def test_a_forked_child_has_its_own_listener(app, sql, without_polling, list_listeners):
    parent_handle, child_handle = app.enqueue_many([app.call("report")] * 2)
    with ThreadPoolExecutor() as executor:
        future = executor.submit(parent_handle.result, TIMEOUT_SECONDS)
        wait_until_watched(sql, parent_handle)
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            if (pid := os.fork()) == 0:
                try:
                    child_handle.result(TIMEOUT_SECONDS)
                except TaskFailed:
                    app.close()
                    os._exit(0)
                finally:
                    os._exit(1)
        wait_until_watched(sql, child_handle)
        assert len(list_listeners()) == 2
        child_handle.cancel()
        assert os.waitpid(pid, 0)[1] == 0
        wait_until(lambda: len(list_listeners()) == 1)
        parent_handle.cancel()
        assert type(future.exception()) is TaskFailed


def test_an_idle_listener_does_not_make_fork_warn(app, tmp_path):
    program = f"""if True:
        import contextlib, os, pgtasks
        app = pgtasks.App({app.conninfo!r}, schema={app.schema!r})
        handle = app.call("report").enqueue()
        while not app.watch_listener.session:
            with contextlib.suppress(TimeoutError):
                handle.result(0.05)
        if os.fork() == 0:
            os._exit(0)
    """
    assert "multi-threaded" not in run_python(tmp_path, "-W", "always", "-c", program)
