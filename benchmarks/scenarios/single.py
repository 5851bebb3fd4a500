"""One enqueue and commit at a time, alternating with a bare INSERT through the same connection."""

import asyncio
import statistics
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import asyncpg
import django.db
import psycopg
import psycopg2
import sqlalchemy
from psycopg_pool import AsyncConnectionPool, ConnectionPool
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from benchmarks.harness import BenchmarkContext, Case, Metrics
from benchmarks.processes import check_condition
from benchmarks.scenarios.common import create_migrated_database, measure_seconds
from benchmarks.scenarios.django_tasks import TASKS, load_django_task
from benchmarks.workload import app, noop

ROUND_SIZE = 25
TASK_NAME = "benchmarks.workload.noop"
INSERT = f"""
    INSERT INTO pgtasks.tasks (
        name, queue, state, priority, max_attempts, args, args_size, run_at, created_at, updated_at
    ) VALUES ('{TASK_NAME}', 'default', 'pending', 0, 20, %s, 7, now(), now(), now()) RETURNING id
"""
ARGS = '{"n":1}'
SQLALCHEMY_INSERT = sqlalchemy.text(INSERT % ":args")

Operation = Callable[[], Any]


class PairedTimer:
    """Times alternating rounds of a baseline and a subject. The first round is a warm-up."""

    def __init__(self, round_count: int) -> None:
        self.round_count = round_count
        self.baseline: list[float] = []
        self.subject: list[float] = []

    def alternate(self, baseline_round: Operation, subject_round: Operation) -> None:
        for _ in range(self.round_count):
            self.baseline.append(measure_seconds(baseline_round))
            self.subject.append(measure_seconds(subject_round))

    def run(
        self, baseline: Operation, subject: Operation, commit: Operation = lambda: None
    ) -> None:
        def run_round(operation: Operation) -> None:
            for _ in range(ROUND_SIZE):
                operation()
                commit()

        self.alternate(partial(run_round, baseline), partial(run_round, subject))

    def arun(
        self,
        loop: asyncio.Runner,
        baseline: Operation,
        subject: Operation,
        commit: Operation | None = None,
    ) -> None:
        async def run_round(operation: Operation) -> None:
            for _ in range(ROUND_SIZE):
                await operation()
                if commit:
                    await commit()

        self.alternate(lambda: loop.run(run_round(baseline)), lambda: loop.run(run_round(subject)))


def insert_row(connection: Any, statement: str = INSERT) -> None:
    with connection.cursor() as cursor:
        cursor.execute(statement, [ARGS])
        cursor.fetchone()


async def ainsert_row(connection: Any) -> None:
    await (await connection.execute(INSERT, [ARGS])).fetchone()


def measure_app_pool(timer: PairedTimer, url: str) -> None:
    def baseline() -> None:
        with pool.connection() as connection:
            insert_row(connection)

    with ConnectionPool(url, min_size=1, kwargs={"autocommit": True}) as pool:
        timer.run(baseline, partial(noop.enqueue, 1))


def measure_async_app_pool(timer: PairedTimer, url: str) -> None:
    async def baseline() -> None:
        async with pool.connection() as connection:
            await ainsert_row(connection)

    pool = AsyncConnectionPool(url, min_size=1, kwargs={"autocommit": True}, open=False)
    with asyncio.Runner() as loop:
        loop.run(pool.open())
        timer.arun(loop, baseline, partial(noop.aenqueue, 1))
        loop.run(pool.close())
        loop.run(app.aclose())


def measure_dbapi(connect: Callable[[str], Any], timer: PairedTimer, url: str) -> None:
    with closing(connect(url)) as connection:
        timer.run(
            lambda: insert_row(connection),
            lambda: noop.using(connection).enqueue(1),
            connection.commit,
        )


def measure_django(name: str, timer: PairedTimer, url: str) -> None:
    with load_django_task(name, url) as task:
        connection = django.db.connection
        connection.set_autocommit(False)
        timer.run(lambda: insert_row(connection), partial(task.enqueue, 1), connection.commit)


def measure_sql_function(timer: PairedTimer, url: str) -> None:
    call = f"SELECT pgtasks.enqueue('{TASK_NAME}', %s)"
    with psycopg.connect(url) as connection:
        timer.run(
            lambda: insert_row(connection), lambda: insert_row(connection, call), connection.commit
        )


def measure_async_psycopg(timer: PairedTimer, url: str) -> None:
    with asyncio.Runner() as loop:
        connection = loop.run(psycopg.AsyncConnection.connect(url))
        timer.arun(
            loop,
            lambda: ainsert_row(connection),
            lambda: noop.using(connection).aenqueue(1),
            connection.commit,
        )
        loop.run(connection.close())


def measure_asyncpg(timer: PairedTimer, url: str) -> None:
    statement = INSERT % "$1"

    async def run_in_transaction(operation: Operation) -> None:
        async with connection.transaction():
            await operation()

    with asyncio.Runner() as loop:
        connection = loop.run(asyncpg.connect(url))
        timer.arun(
            loop,
            partial(run_in_transaction, lambda: connection.fetchval(statement, ARGS)),
            partial(run_in_transaction, lambda: noop.using(connection).aenqueue(1)),
        )
        loop.run(connection.close())


def build_driver_url(driver: str, url: str) -> sqlalchemy.URL:
    return sqlalchemy.make_url(url).set(drivername=f"postgresql+{driver}")


def measure_sqlalchemy(
    driver: str, connect: Callable[[Any], Any], timer: PairedTimer, url: str
) -> None:
    engine = sqlalchemy.create_engine(build_driver_url(driver, url))
    with closing(connect(engine)) as session:
        timer.run(
            lambda: session.execute(SQLALCHEMY_INSERT, {"args": ARGS}).scalar(),
            lambda: noop.using(session).enqueue(1),
            session.commit,
        )
    engine.dispose()


def measure_async_sqlalchemy(driver: str, timer: PairedTimer, url: str) -> None:
    engine = create_async_engine(build_driver_url(driver, url))
    session = AsyncSession(engine)
    with asyncio.Runner() as loop:
        timer.arun(
            loop,
            lambda: session.scalar(SQLALCHEMY_INSERT, {"args": ARGS}),
            lambda: noop.using(session).aenqueue(1),
            session.commit,
        )
        loop.run(engine.dispose())


def measure_connection(
    measure_rounds: Callable[[PairedTimer, str], None], bench: BenchmarkContext
) -> Metrics:
    timer = PairedTimer(round_count=bench.scale_count(40, minimum=3))
    with create_migrated_database(bench) as database:
        measure_rounds(timer, database.url)
        row_count = database.fetch_value("SELECT count(*) FROM pgtasks.tasks")
    check_condition(
        row_count == 2 * ROUND_SIZE * timer.round_count,
        f"{row_count:,} of {2 * ROUND_SIZE * timer.round_count:,} rows were stored",
    )
    baseline, subject = (
        ROUND_SIZE / statistics.median(times[1:]) for times in (timer.baseline, timer.subject)
    )
    return {"enqueued/s": subject, "INSERT/s": baseline, "% of INSERT": 100 * subject / baseline}


CONNECTIONS: dict[str, Callable[[PairedTimer, str], None]] = {
    "the app's pool": measure_app_pool,
    "the app's pool, async": measure_async_app_pool,
    "psycopg": partial(measure_dbapi, psycopg.connect),
    "psycopg, async": measure_async_psycopg,
    "psycopg2": partial(measure_dbapi, psycopg2.connect),
    "asyncpg": measure_asyncpg,
    "SQLAlchemy Connection, psycopg": partial(
        measure_sqlalchemy, "psycopg", sqlalchemy.Engine.connect
    ),
    "SQLAlchemy Session, psycopg": partial(measure_sqlalchemy, "psycopg", Session),
    "SQLAlchemy Session, psycopg2": partial(measure_sqlalchemy, "psycopg2", Session),
    "SQLAlchemy scoped_session, psycopg": partial(
        measure_sqlalchemy, "psycopg", lambda engine: scoped_session(sessionmaker(engine))
    ),
    "SQLAlchemy AsyncSession, psycopg": partial(measure_async_sqlalchemy, "psycopg"),
    "SQLAlchemy AsyncSession, asyncpg": partial(measure_async_sqlalchemy, "asyncpg"),
    **{label: partial(measure_django, name) for label, name in TASKS.items()},
    "the SQL function": measure_sql_function,
}
SINGLE = [
    Case(label, partial(measure_connection, measure_rounds))
    for label, measure_rounds in CONNECTIONS.items()
]
