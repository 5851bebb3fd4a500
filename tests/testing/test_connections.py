"""Draining inside a transaction that is then rolled back, for each kind of connection."""

import asyncio
from contextlib import asynccontextmanager, closing, contextmanager

import asyncpg
import psycopg
import psycopg2
import pytest
from sqlalchemy import create_engine, make_url
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import scoped_session, sessionmaker
from sqlalchemy.pool import NullPool

from pgtasks import DeadLetter, Limit, UnsupportedConnection, current
from pgtasks.testing import aadvance, adrain, advance, aenqueued, drain, enqueued


@pytest.fixture
def workflow(app):
    """A task that uses unique keys, admission, steps, children, batches and dead letters."""

    @app.task
    def handle_dead_letter(letter: DeadLetter) -> str:
        return letter.reason

    @app.task(max_attempts=2, dead_letter=handle_dead_letter, debounce=60, unique=True)
    def failing_task():
        raise KeyError

    @app.task(lane="x", limit=Limit("api", rate=1, per=60))
    def double(n: int) -> int:
        failing_task.enqueue()
        return 2 * n

    @app.batch_task(max_wait=60)
    def count_items(items: list[int]) -> list[int]:
        return [len(items)] * len(items)

    @app.task(unique=True, throttle=60)
    async def compute_total() -> int:
        ctx = current()
        base = await ctx.astep("base", lambda: 100)
        ctx.sleep("delay", 3600)
        assert ctx.gather("items", map(count_items.bind, range(3))) == [3, 3, 3]
        return base + sum(ctx.gather("parts", [double.bind(1), double.bind(2)]))

    return compute_total


def assert_drained(before, drained, after, sql):
    assert [task.state for task in before] == ["pending"]
    assert {106, 2, 4, "error"} <= {task.result for task in drained}
    assert after == []
    assert sql("SELECT count(*) FROM {schema}.tasks") == [(0,)]


def build_engine_url(url, driver):
    return make_url(url).set(drivername=f"postgresql+{driver}")


@contextmanager
def open_session(url, driver):
    sessions = scoped_session(
        sessionmaker(create_engine(build_engine_url(url, driver), poolclass=NullPool))
    )
    yield sessions
    sessions.remove()


@asynccontextmanager
async def connect_async_psycopg(url):
    async with await psycopg.AsyncConnection.connect(url) as connection:
        yield connection
        await connection.rollback()


@asynccontextmanager
async def connect_asyncpg(url):
    connection = await asyncpg.connect(url)
    await connection.execute("BEGIN")
    yield connection
    await connection.close()


def create_async_session(url, driver):
    return AsyncSession(create_async_engine(build_engine_url(url, driver), poolclass=NullPool))


SYNC = {
    "psycopg": lambda url: closing(psycopg.connect(url)),
    "psycopg2": lambda url: closing(psycopg2.connect(url)),
    "session-psycopg": lambda url: open_session(url, "psycopg"),
    "session-psycopg2": lambda url: open_session(url, "psycopg2"),
}
ASYNC = {
    "psycopg": connect_async_psycopg,
    "asyncpg": connect_asyncpg,
    "session-psycopg": lambda url: create_async_session(url, "psycopg"),
    "session-asyncpg": lambda url: create_async_session(url, "asyncpg"),
}


@pytest.mark.parametrize("kind", SYNC)
def test_drain_runs_uncommitted_tasks_and_commits_no_row(app, url, sql, workflow, kind):
    with SYNC[kind](url) as connection:
        workflow.using(connection, delay=60).enqueue()
        assert enqueued(app) == []
        advance(app, 60, connection)
        before = enqueued(app, connection, name=workflow.name, args={})
        drained = drain(app, connection, raise_errors=False)
        assert_drained(before, drained, enqueued(app, connection), sql)


@pytest.mark.parametrize("kind", ASYNC)
def test_adrain_runs_uncommitted_tasks_and_commits_no_row(app, url, sql, workflow, kind):
    async def main():
        async with ASYNC[kind](url) as connection:
            await workflow.using(connection, delay=60).aenqueue()
            await aadvance(app, 60, connection)
            before = await aenqueued(app, connection, name=workflow.name, args={})
            drained = await adrain(app, connection, raise_errors=False)
            assert_drained(before, drained, await aenqueued(app, connection), sql)
            with pytest.raises(UnsupportedConnection, match="adrain"):
                drain(app, connection)

    asyncio.run(main())


def test_a_handler_that_aborts_the_tests_transaction_shows_its_own_error(app, url):
    with closing(psycopg.connect(url)) as connection:
        app.task(name="t")(lambda: connection.execute("SELECT 1/0")).using(connection).enqueue()
        with pytest.raises(psycopg.errors.DivisionByZero):
            drain(app, connection)


def test_jit_is_off_only_until_the_tests_transaction_ends(app, url):
    with closing(psycopg.connect(url, options="-c jit=on")) as connection:
        enqueued(app, connection)
        assert connection.execute("SHOW jit").fetchone() == ("off",)
        connection.rollback()
        assert connection.execute("SHOW jit").fetchone() == ("on",)
