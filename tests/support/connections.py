"""Every kind of connection behind one async interface, so that one test covers them all."""

import inspect
from contextlib import AsyncExitStack, asynccontextmanager

import asyncpg
import psycopg
import psycopg2
import psycopg2.extras
import sqlalchemy
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import dict_row
from sqlalchemy import orm
from sqlalchemy.ext import asyncio as aio

from pgtasks.db.urls import build_conninfo

CONNECTION_KINDS = [
    "psycopg",
    "psycopg-pipeline",
    "psycopg-async",
    "psycopg2",
    "asyncpg",
    "asyncpg-pool",
    "sqlalchemy-psycopg-session",
    "sqlalchemy-psycopg-connection",
    "sqlalchemy-psycopg2-scoped",
    "sqlalchemy-psycopg2-connection",
    "sqlalchemy-psycopg_async-session",
    "sqlalchemy-asyncpg-session",
    "sqlalchemy-asyncpg-scoped",
    "sqlalchemy-asyncpg-connection",
]


async def await_if_needed(value):
    return await value if inspect.isawaitable(value) else value


class Rollback(Exception):
    """Raise it inside `transaction()` to roll back."""


class Caller:
    """An application's connection. `transaction()` uses the driver's transaction API."""

    def __init__(self, kind, connection, execute, begin):
        self.connection = connection
        self.is_async = "async" in kind
        self._execute = execute
        self._begin = begin

    async def execute(self, statement):
        await await_if_needed(self._execute(statement))

    @asynccontextmanager
    async def transaction(self):
        try:
            async with AsyncExitStack() as stack:
                await _enter_context(stack, self._begin())
                yield
        except Rollback:
            pass

    async def enqueue(self, call):
        call = call.using(self.connection)
        return await call.aenqueue() if self.is_async else call.enqueue()

    async def enqueue_many(self, app, calls):
        enqueue_many = app.aenqueue_many if self.is_async else app.enqueue_many
        return await await_if_needed(enqueue_many(calls, self.connection))

    async def complete(self, context, result=None):
        complete = context.acomplete if self.is_async else context.complete
        await await_if_needed(complete(self.connection, result))


@asynccontextmanager
async def connect(kind, url, *, autocommit=False):
    """Yield a `Caller` of this `kind`. psycopg connections use dict rows, which must work too."""
    async with AsyncExitStack() as stack:
        open_connection = _connect_sqlalchemy if kind.startswith("sqlalchemy") else _connect_driver
        yield Caller(kind, *await open_connection(stack, kind, build_conninfo(url), autocommit))


async def _enter_context(stack, manager):
    if hasattr(manager, "__aenter__"):
        return await stack.enter_async_context(manager)
    return stack.enter_context(manager)


def _build_asyncpg_settings(dsn):
    parameters = conninfo_to_dict(dsn)
    settings = {name: parameters.get(name) for name in ("host", "port", "user", "password")}
    return settings | {"database": parameters.get("dbname")}


async def _connect_driver(stack, kind, dsn, autocommit):
    if kind == "psycopg2":
        connection = psycopg2.connect(dsn, cursor_factory=psycopg2.extras.RealDictCursor)
        connection.autocommit = autocommit
        stack.callback(connection.close)
        return connection, connection.cursor().execute, lambda: connection
    if kind == "asyncpg-pool":
        pool = asyncpg.create_pool(min_size=1, max_size=1, **_build_asyncpg_settings(dsn))
        connection = await _enter_context(stack, (await _enter_context(stack, pool)).acquire())
    elif kind == "asyncpg":
        connection = await asyncpg.connect(**_build_asyncpg_settings(dsn))
        stack.push_async_callback(connection.close)
    else:
        driver = psycopg.AsyncConnection if kind == "psycopg-async" else psycopg.Connection
        pending_connection = driver.connect(dsn, autocommit=autocommit, row_factory=dict_row)
        connection = await _enter_context(stack, await await_if_needed(pending_connection))
        if kind == "psycopg-pipeline":
            stack.enter_context(connection.pipeline())
    return connection, connection.execute, connection.transaction


async def _connect_sqlalchemy(stack, kind, dsn, autocommit):
    _, driver, interface = kind.split("-")
    is_async = "async" in driver
    engine = (aio.create_async_engine if is_async else sqlalchemy.create_engine)(
        f"postgresql+{driver}://",
        connect_args=_build_asyncpg_settings(dsn) if driver == "asyncpg" else conninfo_to_dict(dsn),
        poolclass=sqlalchemy.NullPool,
        isolation_level="AUTOCOMMIT" if autocommit else None,
    )
    session_factory = (aio.async_sessionmaker if is_async else orm.sessionmaker)(engine)
    if interface == "scoped":
        scoped = aio.async_scoped_session if is_async else orm.scoped_session
        connection = scoped(session_factory, scopefunc=lambda: "one scope")
        stack.push_async_callback(lambda: await_if_needed(connection.remove()))
    else:
        connection = await _enter_context(
            stack, session_factory() if interface == "session" else engine.connect()
        )
    return connection, lambda text: connection.execute(sqlalchemy.text(text)), connection.begin
