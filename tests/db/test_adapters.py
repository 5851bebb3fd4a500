"""Enqueueing and completing inside a transaction, on every kind of connection."""

import asyncio
import functools
import secrets

import psycopg
import pytest
import sqlalchemy

import pgtasks
from pgtasks import App, Context, InvalidValue, NoTransaction, OwnershipLost, SchemaError
from pgtasks.dao.tasks.finalize import store_outcomes
from pgtasks.db.statement import MAX_BATCH_ROWS
from pgtasks.db.urls import build_conninfo, quote_schema
from pgtasks.migrations import migrate
from pgtasks.runtime.claim_policy import ClaimPolicy
from pgtasks.runtime.executor import Executor
from pgtasks.runtime.settings import WorkerSettings
from tests.support.connections import CONNECTION_KINDS, Rollback, connect
from tests.support.running import run_burst_worker

ISOLATION_LEVELS = ["READ COMMITTED", "REPEATABLE READ"]


@pytest.fixture(scope="module")
def special_character_schema(url):
    """A schema whose name contains every driver's placeholder syntax."""
    name = f"Odd \"x\" 'y' %s 5% $1 $args :z \\ {secrets.token_hex(4)}"
    migrate(url, name)
    with psycopg.connect(build_conninfo(url), autocommit=True) as connection:
        connection.execute(f"CREATE TABLE {quote_schema(name)}.orders (id bigint)")
        connection.execute(
            f"CREATE VIEW {build_orders_view_name(name)} AS TABLE {quote_schema(name)}.orders"
        )
        yield name
        connection.execute(f"DROP SCHEMA {quote_schema(name)} CASCADE")


def build_orders_view_name(schema):
    return f"public.orders_{schema[-8:]}"


@pytest.fixture
def schema(special_character_schema):
    return special_character_schema


@pytest.fixture(autouse=True)
def orders(schema, sql):
    """A plain name for the application's own table."""
    for table in ("orders", "tasks", "unique_keys", "receipts"):
        sql(f"DELETE FROM {{schema}}.{table}")
    return build_orders_view_name(schema)


@pytest.fixture
def select_committed_orders(sql):
    """The committed orders, and the orders of the committed tasks."""
    return lambda: (
        [id for (id,) in sql("SELECT id FROM {schema}.orders ORDER BY id")],
        [args["order"] for (args,) in sql("SELECT args FROM {schema}.tasks ORDER BY id")],
    )


@pytest.fixture
def ship(app):
    @app.task
    def ship(order: int, note: str = ""): ...

    return ship


def parametrize_connection_kinds(test):
    @pytest.mark.parametrize("kind", CONNECTION_KINDS)
    @functools.wraps(test)
    def run_test(**fixtures):
        asyncio.run(test(**fixtures))

    return run_test


@parametrize_connection_kinds
async def test_a_task_exists_exactly_when_its_transaction_commits(
    kind, url, app, ship, orders, select_committed_orders
):
    async with connect(kind, url) as caller:

        async def place_order(order):
            # The enqueue comes first, because some drivers begin lazily.
            handle = await caller.enqueue(ship.bind(order, "100% 'é' $1 :a \\"))
            await caller.execute(f"INSERT INTO {orders} VALUES ({order})")
            return handle

        async with caller.transaction():
            await place_order(1)
            raise Rollback
        async with caller.transaction():
            handle = await place_order(2)
            await caller.execute("SAVEPOINT before")
            await place_order(3)
            await caller.execute("ROLLBACK TO before")
            with pytest.raises(InvalidValue):
                await caller.enqueue(ship.bind("four"))
            await place_order(5)
            assert select_committed_orders() == ([], [])

    assert select_committed_orders() == ([2, 5], [2, 5])
    assert handle.info().args["note"] == "100% 'é' $1 :a \\"


@parametrize_connection_kinds
async def test_a_bulk_enqueue_joins_the_transaction_and_a_duplicate_does_not_abort_it(
    kind, url, app, ship, select_committed_orders
):
    unique = ship.using(unique=True)
    first = unique.enqueue(1)
    calls = [unique.bind(9), ship.using(delay=60).bind(2), unique.bind(1), unique.bind(9)]

    async with connect(kind, url) as caller:
        async with caller.transaction():
            await caller.enqueue_many(app, calls)
            raise Rollback
        async with caller.transaction():
            handles = await caller.enqueue_many(app, calls)
            duplicate = await caller.enqueue(unique.bind(1))
            await caller.enqueue_many(app, (ship.bind(order) for order in (3, 4)))

    assert select_committed_orders()[1] == [1, 9, 2, 3, 4]
    assert [handle.info().args["order"] for handle in handles] == [9, 2, 1, 9]
    assert [handle.created for handle in handles] == [True, True, False, False]
    assert (duplicate.id, duplicate.created) == (first.id, False)


@parametrize_connection_kinds
async def test_in_autocommit_each_enqueue_is_atomic(
    kind, url, app, ship, sql, select_committed_orders
):
    sql("ALTER TABLE {schema}.tasks ADD CONSTRAINT refusal CHECK (queue <> 'refused')")
    # The last call falls into a second statement.
    calls = [ship.bind(0)] * MAX_BATCH_ROWS + [ship.using(queue="refused").bind(0)]
    try:
        async with connect(kind, url, autocommit=True) as caller:
            with pytest.raises(Exception, match="refusal"):
                await caller.enqueue_many(app, calls)
            await caller.enqueue(ship.bind(1))
            assert select_committed_orders()[1] == [1]
            await caller.enqueue_many(app, [ship.bind(2), ship.bind(3)])
            assert select_committed_orders()[1] == [1, 2, 3]
    finally:
        sql("ALTER TABLE {schema}.tasks DROP CONSTRAINT refusal")


@pytest.mark.parametrize("kind", ["psycopg", "psycopg-pipeline", "psycopg-async", "psycopg2"])
def test_a_transaction_block_on_an_autocommit_connection_is_not_committed_early(
    kind, url, app, ship, select_committed_orders
):
    async def roll_back():
        async with connect(kind, url, autocommit=True) as caller, caller.transaction():
            await caller.enqueue_many(app, [ship.bind(1), ship.bind(2)])
            raise Rollback

    asyncio.run(roll_back())

    assert select_committed_orders() == ([], [])


@parametrize_connection_kinds
async def test_a_missing_schema_error_names_the_migrate_command(kind, url):
    async with connect(kind, url, autocommit=True) as caller:
        with pytest.raises(SchemaError, match="pgtasks migrate"):
            await caller.enqueue(App(url, schema="never_made").call("ship"))


@parametrize_connection_kinds
async def test_complete_ties_the_outcome_to_the_handlers_transaction(
    kind, url, app, orders, select_committed_orders
):
    @app.task(max_attempts=1)
    async def pay(order: int, level: str, transaction_end: str) -> int:
        async with connect(kind, url, autocommit=transaction_end == "autocommit") as caller:
            if transaction_end == "autocommit":
                await caller.complete(pgtasks.current())
            async with caller.transaction():
                await caller.execute(f"SET TRANSACTION ISOLATION LEVEL {level}")
                await caller.execute(f"INSERT INTO {orders} VALUES ({order})")
                await caller.complete(pgtasks.current(), order * 10)
                if transaction_end == "rollback":
                    raise Rollback
        if transaction_end == "commit":
            raise RuntimeError("raised after the commit")
        return -1

    handles = {
        (level, transaction_end): pay.enqueue(order, level, transaction_end)
        for order, (level, transaction_end) in enumerate(
            [
                (level, transaction_end)
                for transaction_end in ("commit", "rollback")
                for level in ISOLATION_LEVELS
            ]
        )
    }
    autocommit_handle = pay.enqueue(9, ISOLATION_LEVELS[0], "autocommit")
    async with app.worker(burst=True) as worker:
        await worker.wait()

    assert select_committed_orders()[0] == [0, 1]
    assert [handles[level, "commit"].result() for level in ISOLATION_LEVELS] == [0, 10]
    assert [handles[level, "commit"].info().errors for level in ISOLATION_LEVELS] == [[], []]
    assert [handles[level, "rollback"].info().reason for level in ISOLATION_LEVELS] == [
        "rolled_back"
    ] * 2
    assert autocommit_handle.info().errors[0].class_name == NoTransaction.__name__


@parametrize_connection_kinds
async def test_complete_refuses_a_task_that_was_claimed_again(
    kind, url, app, ship, orders, select_committed_orders
):
    """No worker runs, so only the database can report the lost claim."""
    executor = Executor(app)
    async with connect(kind, url) as caller:
        for level in ISOLATION_LEVELS:
            handle = ship.enqueue(1)
            delivery = claim_task(app)
            with pytest.raises(OwnershipLost):
                async with caller.transaction():
                    await caller.execute(f"SET TRANSACTION ISOLATION LEVEL {level}")
                    await caller.execute(f"INSERT INTO {orders} VALUES (1)")
                    await caller.enqueue(ship.bind(2))
                    assert store_outcomes(app.db, [delivery]).transitions, "the task is released"
                    assert claim_task(app).id == handle.id
                    await caller.complete(Context(executor, ship.definition, delivery))

    assert select_committed_orders() == ([], [1, 1])


def claim_task(app):
    [delivery] = ClaimPolicy(app.db, 1, WorkerSettings(), None).claim(1)
    return delivery


def test_a_sync_handler_completes_and_enqueues_in_one_transaction(url, app, ship):
    @app.task
    def pay() -> int:
        with psycopg.connect(build_conninfo(url)) as connection:
            shipping = ship.using(connection).enqueue(1)
            pgtasks.current().complete(connection, shipping.id)
        return -1

    handle = pay.enqueue()
    run_burst_worker(app)

    assert ship.handle(handle.result()).info().state == "completed"


def test_aenqueue_takes_a_sync_connection_but_enqueue_no_async_one(
    url, ship, select_committed_orders
):
    async def run_scenario():
        async with connect("psycopg", url) as caller, caller.transaction():
            await ship.using(caller.connection).aenqueue(1)
            assert select_committed_orders()[1] == []
        async with connect("asyncpg", url) as caller:
            with pytest.raises(TypeError, match="aenqueue"):
                ship.using(caller.connection).enqueue(2)

    asyncio.run(run_scenario())

    assert select_committed_orders()[1] == [1]


def test_an_object_that_is_not_a_postgresql_connection_is_refused(ship):
    engine = sqlalchemy.create_engine("sqlite://")
    with pytest.raises(TypeError, match="Engine is not a connection"):
        ship.using(engine)
    with pytest.raises(TypeError, match="the class Connection itself"):
        ship.using(psycopg.Connection)
    with engine.connect() as connection, pytest.raises(TypeError, match="sqlite"):
        ship.using(connection).enqueue(1)
    engine.dispose()
