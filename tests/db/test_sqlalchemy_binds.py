"""Sessions with several engines enqueue in the writer's transaction, or are refused."""

import asyncio

import pytest
import sqlalchemy
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import Delete, Insert, Update, orm
from sqlalchemy.ext import asyncio as aio
from sqlalchemy.ext.horizontal_shard import ShardedSession

from pgtasks import UnsupportedConnection
from pgtasks.db.urls import build_conninfo
from tests.support.connections import await_if_needed


class Base(orm.DeclarativeBase):
    pass


class OtherBase(orm.DeclarativeBase):
    pass


@pytest.fixture(params=["sync", "async"])
def is_async(request):
    return request.param == "async"


@pytest.fixture
def engines(url, is_async):
    """A writer, and a reader in autocommit mode, on which a task would survive a rollback."""
    create_engine = aio.create_async_engine if is_async else sqlalchemy.create_engine
    options = {"connect_args": conninfo_to_dict(build_conninfo(url))}
    return [
        create_engine(
            "postgresql+psycopg://", poolclass=sqlalchemy.NullPool, isolation_level=level, **options
        )
        for level in (None, "AUTOCOMMIT")
    ]


def get_sync_engine(engine):
    return getattr(engine, "sync_engine", engine)


def create_session(is_async, session_class=orm.Session, **options):
    if is_async:
        return aio.AsyncSession(sync_session_class=session_class, **options)
    return session_class(**options)


def create_routing_session(is_async, engines, is_write):
    class RoutingSession(orm.Session):
        def get_bind(self, mapper=None, *, clause=None, bind=None, **_):
            return bind or get_sync_engine(engines[not is_write(self, clause)])

    return create_session(is_async, RoutingSession)


def enqueue_and_end(job, session, endings, first_statement=None):
    """Enqueue `job(index)` for each of `endings`, and call that method of `session`."""

    async def run_transactions():
        try:
            for index, ending in enumerate(endings):
                if first_statement is not None:
                    await await_if_needed(session.execute(first_statement))
                await job.using(session).aenqueue(index)
                await await_if_needed(getattr(session, ending)())
        finally:
            await await_if_needed(session.close())

    asyncio.run(run_transactions())


ROUTING_RULES = {
    "flushing": lambda session, clause: session._flushing or isinstance(clause, Update | Delete),
    "clause": lambda session, clause: isinstance(clause, Insert | Update | Delete),
}


@pytest.mark.parametrize("kind", ["binds", *ROUTING_RULES])
def test_the_task_commits_or_rolls_back_with_the_writer(job, sql, engines, is_async, kind):
    if kind == "binds":
        session = create_session(is_async, binds={Base: engines[0], OtherBase: engines[0]})
    else:
        session = create_routing_session(is_async, engines, ROUTING_RULES[kind])
    enqueue_and_end(job, session, ["rollback", "commit"])
    assert sql("SELECT args ->> 'n' FROM {schema}.tasks") == [("1",)]


@pytest.mark.parametrize("kind", ["binds", "default bind", "shards", "routing"])
def test_a_session_without_an_evident_writer_is_refused(app, job, engines, is_async, kind):
    writer, reader = engines
    first_statement = None
    if kind == "binds":
        session = create_session(is_async, binds={Base: writer, OtherBase: reader})
    elif kind == "default bind":
        session = create_session(is_async, bind=reader, binds={Base: writer})
    elif kind == "routing":
        first_statement = sqlalchemy.text("SELECT 1")
        session = create_routing_session(is_async, engines, lambda _, c: c is first_statement)
    else:
        choosers = ("shard_chooser", "identity_chooser", "execute_chooser")
        options = dict.fromkeys(choosers, lambda *_, **__: "a")
        shards = {"a": get_sync_engine(writer)}
        session = create_session(is_async, ShardedSession, shards=shards, **options)
    with pytest.raises(UnsupportedConnection, match=r"session\.connection\(bind_arguments="):
        enqueue_and_end(job, session, ["rollback"], first_statement)
    assert app.inspector.count() == 0
