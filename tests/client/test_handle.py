import asyncio
from datetime import date

import psycopg
import pytest

from pgtasks import InvalidOption, TaskFailed, TaskNotFound
from pgtasks.db.urls import build_conninfo
from tests.support.running import run_burst_worker


@pytest.fixture
def parse(app):
    @app.task(name="parse", max_attempts=1)
    async def parse(text: str) -> date:
        return date.fromisoformat(text)

    return parse


def test_a_rebuilt_handle_gives_the_typed_result(app, parse):
    handle = parse.enqueue("2030-01-02")
    with pytest.raises(TimeoutError, match=f"task {handle.id} has not finished"):
        handle.result(0.01)
    run_burst_worker(app)

    info = handle.info()
    assert parse.handle(handle.id).result() == date(2030, 1, 2)
    assert (info.state, info.attempt, info.result) == ("completed", 1, "2030-01-02")
    assert info.created_at <= info.started_at <= info.finished_at
    assert handle.cancel() is False


def test_the_result_of_a_failed_task_raises_with_its_error(app, parse):
    handle = parse.enqueue("soon")
    run_burst_worker(app)

    with pytest.raises(TaskFailed, match="was archived.*ValueError.*'soon'") as raised:
        handle.result()
    assert (raised.value.id, raised.value.reason) == (handle.id, "error")


def test_the_async_forms_wait_without_blocking_the_worker_on_their_loop(app, parse):
    async def scenario():
        to_cancel = await parse.aenqueue("2030-01-01")
        with pytest.raises(TimeoutError):
            await to_cancel.aresult(0)
        assert await to_cancel.acancel() is True
        async with app.worker():
            [handle] = await app.aenqueue_many([parse.bind("2030-01-02")])
            assert await handle.aresult(20) == date(2030, 1, 2)
        with pytest.raises(TaskFailed, match="was cancelled"):
            await to_cancel.aresult()
        assert (await to_cancel.ainfo()).deliveries == 0

    asyncio.run(scenario())


def test_a_handle_finds_no_task_until_its_transaction_commits(url, parse):
    with psycopg.connect(build_conninfo(url)) as connection:
        handle = parse.using(connection).enqueue("2030-01-02")
        for read in (handle.info, handle.result):
            with pytest.raises(TaskNotFound, match="has not committed"):
                read()
        assert handle.cancel() is False

    assert handle.info().state == "pending"
    with pytest.raises(InvalidOption, match="'7'"):
        parse.handle("7")


def test_cancel_notifies_observers_and_logs_the_event(app, caplog):
    events = []
    app.on("cancelled")(events.append)
    handle = app.call("report").enqueue()
    with caplog.at_level("INFO", "pgtasks"):
        assert handle.cancel()
    assert [event.id for event in events] == [handle.id]
    assert [record.task_event for record in caplog.records] == events
