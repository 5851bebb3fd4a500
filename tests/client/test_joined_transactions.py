"""Steps and enqueues that join a transaction of the handler."""

import asyncio
import threading
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from types import SimpleNamespace

import psycopg
import pytest
import sqlalchemy
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import orm

from pgtasks import Constant, current
from pgtasks.db.urls import build_conninfo
from pgtasks.migrations import migrate
from pgtasks.testing import drain
from tests.support.connections import CONNECTION_KINDS, Rollback, await_if_needed, connect
from tests.support.running import run_burst_worker

connection_variable = ContextVar("connection_variable")
thread_state = threading.local()
database = SimpleNamespace()


def write_through_module_object(statement):
    database.session.execute(statement)


@pytest.fixture
def insert_statement(sql, schema):
    sql("CREATE TABLE {schema}.entries (id serial PRIMARY KEY)")
    return f"INSERT INTO {schema}.entries DEFAULT VALUES"


@pytest.fixture
def count_entries(sql):
    return lambda: sql("SELECT count(*) FROM {schema}.entries")[0][0]


@pytest.fixture
def engine(url):
    arguments = conninfo_to_dict(build_conninfo(url))
    engine = sqlalchemy.create_engine("postgresql+psycopg://", connect_args=arguments)
    yield engine
    engine.dispose()


@pytest.fixture
def follow_up(app):
    return app.task(name="follow_up")(lambda: None)


def test_a_step_commits_and_rolls_back_with_its_writes_on_every_kind_of_connection(
    app, url, insert_statement, count_entries, follow_up
):
    @app.task(max_attempts=1)
    async def parent(kind: str) -> None:
        ctx = current()
        async with connect(kind, url) as caller:
            async with caller.transaction():
                await ctx.astep("write", caller.execute, insert_statement)
                raise Rollback
            if ctx.deliveries < 3:
                async with caller.transaction():
                    await ctx.astep("write", caller.execute, insert_statement)
                    ctx.child("child", follow_up.bind())
            ctx.sleep("sleep", 0)

    handles = {kind: parent.enqueue(kind) for kind in CONNECTION_KINDS}
    run_burst_worker(app)
    assert {kind: errors for kind, h in handles.items() if (errors := h.info().errors)} == {}
    assert {handle.info().deliveries for handle in handles.values()} == {3}
    assert count_entries() == len(handles)


def test_a_step_reaches_its_connection_in_every_way(
    app, url, insert_statement, count_entries, follow_up
):
    def write(connection):
        connection.execute(insert_statement)

    class Repository:
        def __init__(self, connection):
            self.connection = connection

        def write(self):
            write(self.connection)

    @app.task(max_attempts=1)
    def parent(form: str) -> None:
        step = partial(current().step, "write")
        with psycopg.connect(build_conninfo(url)) as connection:
            app.connection = (lambda: connection) if form == "app" else None
            connection_variable.set(connection)
            thread_state.connection = database.session = connection
            {
                "variable": lambda: step(lambda: write(connection_variable.get())),
                "thread-local": lambda: step(lambda: write(thread_state.connection)),
                "helper": lambda: step(lambda: write_through_module_object(insert_statement)),
                "argument": lambda: step(write, connection),
                "keyword": lambda: step(write, connection=connection),
                "cursor": lambda: step(write, connection.cursor()),
                "method": lambda: step(Repository(connection).write),
                "closure": lambda: step(lambda: write(connection)),
                "partial": lambda: step(partial(write, connection)),
                "app": lambda: step(lambda: write(app.connection())),
            }[form]()
            current().child("child", follow_up.bind())

    forms = ["argument", "keyword", "cursor", "method", "closure", "partial", "app"]
    forms += ["variable", "thread-local", "helper"]
    app.enqueue_many(map(parent.bind, forms))
    drain(app)
    assert count_entries() == len(forms)


def test_a_step_runs_again_after_its_savepoint_rolls_back(
    app, url, insert_statement, count_entries
):
    @app.task
    def job() -> None:
        with psycopg.connect(build_conninfo(url)) as connection, connection.transaction():
            for error in (Rollback, None):
                with suppress(Rollback), connection.transaction():
                    current().step("write", lambda: connection.execute(insert_statement).rowcount)
                    if error:
                        raise error
            connection.execute("SELECT 1")
            with pytest.raises(Exception, match="used twice"):
                current().step("write", int)

    job.enqueue()
    [task] = drain(app)
    assert (count_entries(), task.attempt, len(task.steps)) == (1, 1, 1)


def test_a_step_flushes_its_session_and_repeats_after_the_session_closes_on_an_error(
    app, schema, engine, insert_statement, count_entries
):
    class Entry:
        pass

    table = sqlalchemy.Table("entries", sqlalchemy.MetaData(), schema=schema, autoload_with=engine)
    orm.registry().map_imperatively(Entry, table)

    @app.task(max_attempts=1)
    def job() -> None:
        for error in (Rollback, None):
            with suppress(Rollback), orm.Session(engine) as session:
                current().step("write", session.add, Entry())
                if error:
                    raise error
                session.commit()

    job.enqueue()
    drain(app)
    assert count_entries() == 1


@pytest.mark.parametrize("case", ["read", "earlier write", "other database", "other installation"])
def test_a_step_without_writes_in_the_apps_database_is_stored_at_once(
    app, url, schema, empty_database, insert_statement, follow_up, case
):
    calls = []
    if case == "other installation":
        migrate(empty_database, schema)

    def execute(connection):
        calls.append(case)
        connection.execute("CREATE TABLE scratch ()" if "other" in case else "SELECT 1")

    @app.task(max_attempts=1)
    def parent() -> None:
        with psycopg.connect(build_conninfo(empty_database if "other" in case else url)) as db:
            if case == "earlier write":
                db.execute(insert_statement)
            current().step("execute", execute, db)
            current().child("child", follow_up.bind())

    parent.enqueue()
    drain(app)
    assert calls == [case]


def test_a_step_opens_no_connection_for_an_idle_session(app, engine):
    connections = []
    sqlalchemy.event.listen(engine, "checkout", lambda *_: connections.append(1))

    @app.task(max_attempts=1)
    def job() -> None:
        with orm.Session(engine) as idle, orm.Session(engine) as begun, begun.begin():
            current().step("look", lambda *_: None, idle, begun)
            assert not idle.in_transaction()

    job.enqueue()
    drain(app)
    assert connections == []


def test_a_step_is_fenced_in_the_handlers_transaction(
    app, url, sql, insert_statement, count_entries
):
    def write(connection):
        connection.execute(insert_statement)
        sql("UPDATE {schema}.tasks SET cancelling = true")

    @app.task
    def job() -> None:
        with psycopg.connect(build_conninfo(url)) as connection:
            current().step("write", write, connection)

    job.enqueue()
    [task] = drain(app)
    assert (task.state, task.steps, count_entries()) == ("cancelled", [], 0)


def test_a_transaction_that_a_step_leaves_open_does_not_block_the_outcome(
    app, engine, insert_statement, count_entries, follow_up
):
    session = orm.scoped_session(orm.sessionmaker(engine))

    @app.task(backoff=Constant(0))
    def parent() -> None:
        current().step("write", lambda: session.execute(sqlalchemy.text(insert_statement)).rowcount)
        current().child("child", follow_up.bind())
        if current().attempt > 1:
            session.commit()

    handle = parent.enqueue()
    run_burst_worker(app)
    [error] = handle.info().errors
    assert (handle.info().state, error.reason, count_entries()) == ("completed", "rolled_back", 1)
    assert "step 'write' joined a transaction that was never committed" in error.message


@pytest.mark.parametrize("kind", CONNECTION_KINDS)
def test_an_enqueue_on_the_apps_connection_that_nobody_commits_fails_the_attempt(
    app, url, follow_up, kind
):
    @app.task(backoff=Constant(0))
    async def job() -> None:
        if "sqlalchemy" not in kind and "asyncpg" in kind:
            await caller.execute("BEGIN")
        await app.aenqueue_many([follow_up.bind()] * 2)
        if current().attempt > 1:
            commit = getattr(caller.connection, "commit", partial(caller.execute, "COMMIT"))
            await await_if_needed(commit())

    async def run_job():
        nonlocal caller
        async with connect(kind, url) as caller:
            app.connection = lambda: caller.connection
            async with app.worker(burst=True) as worker:
                await worker.wait()

    caller, handle = None, job.enqueue()
    asyncio.run(run_job())
    [error] = handle.info().errors
    assert "the enqueue of follow_up joined a transaction" in error.message
    assert app.inspector.count(name="follow_up") == 2


@pytest.mark.parametrize(
    ("in_handler", "in_middleware", "expected"),
    [
        (None, None, ("archived", 0)),
        ("remove", None, ("archived", 0)),
        (None, "remove", ("archived", 0)),
        (None, "rollback", ("archived", 0)),
        ("rollback", "remove", ("completed", 0)),
        ("commit", "remove", ("completed", 1)),
        (None, "commit", ("completed", 1)),
    ],
)
def test_only_the_handlers_own_rollback_discards_an_enqueue_silently(
    app, engine, follow_up, in_handler, in_middleware, expected
):
    session = orm.scoped_session(orm.sessionmaker(engine))

    @app.middleware
    def end_session(ctx):
        yield
        if in_middleware:
            getattr(session, in_middleware)()

    @app.task(max_attempts=1)
    def job() -> None:
        follow_up.enqueue()
        if in_handler:
            getattr(session, in_handler)()

    handle = job.enqueue()
    app.configure(connection=session)
    run_burst_worker(app)
    assert (handle.info().state, app.inspector.count(name="follow_up")) == expected


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("in_handler", "in_middleware", "expected"),
    [
        (None, "rollback", ("archived", 0)),
        (None, "commit", ("completed", 1)),
        ("rollback", "commit", ("completed", 0)),
        ("commit", "rollback", ("completed", 1)),
    ],
)
def test_a_rollback_by_middleware_on_a_drivers_connection_fails_the_attempt(
    app, url, follow_up, is_async, in_handler, in_middleware, expected
):
    @app.middleware
    def end_transaction(ctx):
        yield
        getattr(connection, in_middleware)()

    def job() -> None:
        follow_up.enqueue()
        if in_handler:
            getattr(connection, in_handler)()
            connection.execute("SELECT 'begin another transaction'")

    async def async_job() -> None:
        job()

    handle = app.task(max_attempts=1)(async_job if is_async else job).enqueue()
    with psycopg.connect(build_conninfo(url)) as connection:
        app.configure(connection=lambda: connection)
        run_burst_worker(app)
    assert (handle.info().state, app.inspector.count(name="follow_up")) == expected


@pytest.mark.parametrize("kind", ["psycopg", "asyncpg", "sqlalchemy-psycopg2-scoped"])
def test_a_completion_that_is_left_open_does_not_block_the_outcome(
    app, url, insert_statement, count_entries, kind
):
    @app.task(backoff=Constant(0))
    async def job() -> None:
        if kind == "asyncpg":
            await caller.execute("BEGIN")
        await caller.execute(insert_statement)
        await caller.complete(current())
        if current().attempt > 1:
            commit = getattr(caller.connection, "commit", partial(caller.execute, "COMMIT"))
            await await_if_needed(commit())

    async def run_job():
        nonlocal caller
        async with connect(kind, url) as caller, app.worker():
            await handle.aresult(10)

    caller, handle = None, job.enqueue()
    asyncio.run(run_job())
    [error] = handle.info().errors
    assert (error.reason, count_entries()) == ("rolled_back", 1)
    assert "ctx.complete joined a transaction that was never committed" in error.message


def test_drain_leaves_the_tests_own_transaction_open(
    app, url, insert_statement, count_entries, follow_up
):
    @app.task(max_attempts=1)
    def job() -> None:
        current().step("write", lambda: connection.execute(insert_statement).rowcount)
        follow_up.enqueue()

    with psycopg.connect(build_conninfo(url)) as connection:
        app.configure(connection=lambda: connection)
        job.enqueue()
        assert [task.state for task in drain(app)] == ["completed"] * 2
        assert count_entries() == 0
    assert count_entries() == 1
