"""A bulk enqueue on the app's pool inserts its calls while it is still reading them."""

import asyncio
import contextvars

import psycopg
import pytest

from pgtasks import InvalidOption, InvalidValue
from pgtasks.db.statement import Statement
from pgtasks.db.urls import build_conninfo
from tests.support.waiting import wait_until

CALL_COUNT = 4000
TENANT = contextvars.ContextVar("tenant")
SELECT_WRITING_BACKENDS = """
    SELECT pid FROM pg_locks
    WHERE relation = '{schema}.tasks'::regclass AND mode = 'RowExclusiveLock'
"""


@pytest.fixture
def job(app):
    @app.task
    def job(n: int, padding: str = "") -> None: ...

    return job


@pytest.fixture(params=["sync", "async"])
def enqueue_many(request, app):
    if request.param == "sync":
        return app.enqueue_many
    return lambda calls: asyncio.run(app.aenqueue_many(calls))


@pytest.fixture
def select_stored_tasks(sql):
    return lambda: sql("SELECT id, (args ->> 'n')::int FROM {schema}.tasks ORDER BY id")


def test_handles_follow_the_calls_whatever_their_options(job, enqueue_many, select_stored_tasks):
    delayed_job, unique_job = job.using(delay=60), job.using(unique="one")
    jobs_by_index = {700: delayed_job, 1800: unique_job, 3000: unique_job}
    handles = enqueue_many(jobs_by_index.get(n, job).bind(n) for n in range(CALL_COUNT))
    assert [(h.id, n) for n, h in enumerate(handles) if h.created] == select_stored_tasks()
    assert len(select_stored_tasks()) == CALL_COUNT - 1
    assert handles[3000].id == handles[1800].id


@pytest.mark.parametrize(("count", "padding"), [(CALL_COUNT, ""), (12, "x" * 2**20)])
def test_calls_are_sent_before_all_are_read_and_become_visible_at_commit(
    job, enqueue_many, sql, select_stored_tasks, count, padding
):
    def generate_calls():
        token = TENANT.set("a")
        yield from (job.bind(n, padding) for n in range(count))
        TENANT.reset(token)  # raises in another context
        wait_until(lambda: sql(SELECT_WRITING_BACKENDS))
        assert select_stored_tasks() == []

    assert len(enqueue_many(generate_calls())) == len(select_stored_tasks()) == count


@pytest.mark.parametrize("error", [FileNotFoundError, psycopg.errors.UndefinedTable, InvalidValue])
def test_an_error_in_the_input_arrives_unchanged_and_leaves_no_task(
    job, enqueue_many, sql, select_stored_tasks, error
):
    def generate_calls():
        yield from map(job.bind, range(CALL_COUNT))
        raise error("from the input")

    with pytest.raises(error, match="from the input"):
        enqueue_many(generate_calls())
    wait_until(lambda: not sql(SELECT_WRITING_BACKENDS))
    handle = job.enqueue(1)
    assert select_stored_tasks() == [(handle.id, 1)]


def test_a_late_call_with_a_connection_is_refused(job, enqueue_many, url, select_stored_tasks):
    with (
        psycopg.connect(build_conninfo(url)) as connection,
        pytest.raises(InvalidOption, match="different connection"),
    ):
        enqueue_many([*map(job.bind, range(CALL_COUNT)), job.using(connection).bind(0)])
    assert select_stored_tasks() == []


@pytest.mark.parametrize("setting", ["idle_in_transaction_session_timeout", "tcp_user_timeout"])
def test_streaming_suspends_the_client_timeouts(app, setting):
    statement = Statement(t"SELECT current_setting({setting})")
    with app.db.transaction() as tx:
        initial_rows = tx.run(statement)
        assert list(tx.run_pipelined([(statement, {})] * 2)) == [(statement, [("0",)])] * 2
        assert tx.run(statement) == initial_rows != [("0",)]


def test_cancelling_rolls_back(app, job, select_stored_tasks):
    async def cancel_during_enqueue():
        enqueue_task = asyncio.current_task()

        def generate_calls():
            for n in range(10 * CALL_COUNT):
                if n == CALL_COUNT:
                    enqueue_task.cancel()
                yield job.bind(n)

        await app.aenqueue_many(generate_calls())

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(cancel_during_enqueue())
    assert select_stored_tasks() == []


def test_the_input_can_use_a_pool_that_has_one_connection_left(app, job, enqueue_many):
    def generate_calls():
        yield from map(job.bind, range(600))
        yield job.bind(app.inspector.count())

    app.configure(pool_size=2)
    with app.db.transaction():
        handles = enqueue_many(generate_calls())
    assert handles[-1].info().args == {"n": 0}
    assert app.inspector.count() == 601


@pytest.mark.parametrize("count", [0, 1, 2, 499, 500, 501])
def test_counts_around_the_first_batch_size_are_stored(
    job, enqueue_many, select_stored_tasks, count
):
    job.enqueue(-1)
    handles = enqueue_many(map(job.bind, range(count)))
    assert [(handle.id, n) for n, handle in enumerate(handles)] == select_stored_tasks()[1:]
    assert len(handles) == count
