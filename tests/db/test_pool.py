"""The app's pool: event loops, failures, forks, closing and poolers."""

import asyncio
import gc
import logging
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from pgtasks import App, Constant, DatabaseUnavailable
from pgtasks.db.pool import ConnectionPool
from pgtasks.db.statement import Statement
from pgtasks.db.urls import build_conninfo
from pgtasks.runtime.consumer_service import ConsumerService
from pgtasks.runtime.settings import WorkerSettings
from tests.support.pgbouncer import run_pgbouncer
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until

SELECT_ONE = Statement(t"SELECT 1")
SELECT_BLOCKED = (
    "SELECT pid FROM pg_locks WHERE relation = '{schema}.tasks'::regclass AND NOT granted"
)


@pytest.fixture
def lock_holder(url, schema):
    """Blocks every insert before its rollback."""
    with psycopg.connect(build_conninfo(url)) as connection:
        connection.execute(f"LOCK {schema}.tasks IN SHARE MODE")
        yield connection


async def wait_until_async(predicate, timeout=20):
    async with asyncio.timeout(timeout):
        while not (value := predicate()):
            await asyncio.sleep(0.005)
    return value


@pytest.fixture
def count_connections(app, url, schema, sql):
    app.configure(make_conninfo(build_conninfo(url), application_name=schema))
    query = "SELECT count(*) FROM pg_stat_activity WHERE application_name = %s"
    return lambda: sql(query, [schema])[0][0]


def test_many_coroutines_on_several_loops_share_the_pool(job, sql):
    async def enqueue_concurrently():
        return [h.id for h in await asyncio.gather(*map(job.aenqueue, range(100)))]

    ids = asyncio.run(enqueue_concurrently()) + asyncio.run(enqueue_concurrently())
    assert dict(sql("SELECT id, (args ->> 'n')::int FROM {schema}.tasks")) == {
        id: n % 100 for n, id in enumerate(ids)
    }


def test_a_waiting_enqueue_holds_neither_the_loop_nor_a_thread(app, job, sql, lock_holder):
    async def enqueue():
        threads = set(threading.enumerate())
        pending = asyncio.create_task(job.aenqueue(1))
        await wait_until_async(lambda: sql(SELECT_BLOCKED))
        assert set(threading.enumerate()) <= threads
        lock_holder.rollback()
        return await pending

    app.db.check()
    assert asyncio.run(enqueue()).info().args == {"n": 1}


def test_a_blocking_call_on_the_loop_still_gets_a_connection(app, job, sql, lock_holder):
    async def enqueue_both_ways():
        pending = [asyncio.create_task(job.aenqueue(n)) for n in range(2)]
        await wait_until_async(lambda: len(sql(SELECT_BLOCKED)) == 2)
        lock_holder.rollback()
        job.enqueue(2)
        await asyncio.gather(*pending)

    app.configure(pool_size=2)
    with app.db.transaction(), app.db.transaction():
        pass
    asyncio.run(enqueue_both_ways())
    assert app.inspector.count() == 3


def test_a_cancelled_enqueue_does_not_pass_its_result_to_the_next(app, job, sql, lock_holder):
    async def cancel_enqueue():
        pending = asyncio.create_task(job.aenqueue(1))
        await wait_until_async(lambda: sql(SELECT_BLOCKED))
        pending.cancel()
        await asyncio.wait([pending])
        lock_holder.rollback()
        return await job.aenqueue(2)

    app.db.check()
    assert asyncio.run(cancel_enqueue()).info().args == {"n": 2}


def test_a_lost_connection_is_reported_and_replaced(app, job, sql, lock_holder):
    async def terminate_backend():
        pending = asyncio.create_task(job.aenqueue(1))
        [(pid,)] = await wait_until_async(lambda: sql(SELECT_BLOCKED))
        sql("SELECT pg_terminate_backend(%s)", [pid])
        await pending

    app.db.check()
    with pytest.raises(DatabaseUnavailable):
        asyncio.run(terminate_backend())
    wait_until(lambda: not sql(SELECT_BLOCKED))
    lock_holder.rollback()
    assert asyncio.run(job.aenqueue(2)).info().args == {"n": 2}


def test_behind_a_pooler_only_statements_that_read_are_given_the_settings(
    app, job, sql, url, tmp_path
):
    sql("ALTER TABLE {schema}.tasks ADD sorting text DEFAULT current_setting('enable_sort')")
    with run_pgbouncer(url, tmp_path, prepared_statements=False) as pooled:
        app.configure(pooled)
        for task in (job, job.using(unique=True)):
            task.enqueue(1)
            asyncio.run(task.aenqueue(2))
        app.close()
    assert sql("SELECT sorting FROM {schema}.tasks ORDER BY id") == [("on",)] * 2 + [("off",)] * 2


def test_the_connections_are_bounded_by_twice_pool_size(app, job, count_connections):
    async def enqueue_concurrently():
        await asyncio.gather(*map(job.aenqueue, range(50)))

    app.configure(pool_size=2)
    assert count_connections() == 0
    for _ in range(3):
        asyncio.run(enqueue_concurrently())
    assert 3 <= count_connections() <= 4


def test_close_leaves_no_connection_or_thread_and_allows_reuse(app, job, count_connections):
    threads = set(threading.enumerate())
    for n in range(2):
        job.enqueue(n)
        asyncio.run(job.aenqueue(n))
        app.close()
        wait_until(lambda: not count_connections() and set(threading.enumerate()) <= threads)
    assert app.inspector.count() == 4


def test_a_dropped_app_releases_its_connections_and_threads(app, count_connections, recwarn):
    threads = set(threading.enumerate())
    dropped_app = App(app.url, schema=app.schema)
    dropped_app.call("job").enqueue()
    asyncio.run(dropped_app.call("job").aenqueue())
    del dropped_app
    gc.collect()
    wait_until(lambda: not count_connections() and set(threading.enumerate()) <= threads)
    assert not [warning for warning in recwarn if "pgtasks" in str(warning.message)]


def test_idle_connections_that_the_server_closed_are_replaced(app, job, sql, count_connections):
    terminate = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = %s"
    for n in range(3):
        job.enqueue(n)
        asyncio.run(job.aenqueue(n))
        sql(terminate, [app.schema])
        wait_until(lambda: not count_connections())
    assert app.inspector.count() == 6


def test_a_connection_error_is_raised_at_once_and_not_logged(app, url, caplog):
    caplog.set_level(logging.INFO)
    database = ConnectionPool(make_conninfo(build_conninfo(url), dbname=app.schema), app.schema)
    started_at = time.monotonic()
    for _ in range(5):
        with pytest.raises(DatabaseUnavailable, match=f'"{app.schema}" does not exist'):
            database.check()
    # The first three backoff delays of psycopg_pool add up to 7 s.
    assert time.monotonic() - started_at < 5
    assert app.db.run(SELECT_ONE) == [(1,)]
    assert caplog.records == []


def test_a_silent_server_causes_a_read_timeout_and_then_a_reconnect(url, schema):
    with Proxy(url) as proxy:
        database = ConnectionPool(proxy.url, schema, read_timeout=1)
        database.check()
        proxy.drop_traffic()
        with pytest.raises(DatabaseUnavailable, match="no response for 1 s"):
            database.run(SELECT_ONE)
        proxy.restore()
        assert database.run(SELECT_ONE) == [(1,)]
        database.close()


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's TCP byte counters")
def test_a_slow_response_that_makes_progress_does_not_time_out(url, schema):
    with Proxy(url) as proxy:
        database = ConnectionPool(proxy.url, schema, read_timeout=1)
        select = Statement(t"SELECT repeat('x', 20000), pg_sleep(0.1) FROM generate_series(1, 15)")
        assert len(database.run(select)) == 15
        database.close()


def test_cancelling_an_enqueue_does_not_wait_for_a_silent_server(app, job, url):
    async def enqueue_with_timeout():
        await job.aenqueue(1)
        proxy.drop_traffic()
        started_at = time.monotonic()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(job.aenqueue(2), 0.1)
        return time.monotonic() - started_at

    with Proxy(url) as proxy:
        app.configure(proxy.url)
        assert asyncio.run(enqueue_with_timeout()) < 4


@pytest.fixture
def limit_connections(app, url, schema, sql):
    """A function that makes `app` connect as a role with the given CONNECTION LIMIT."""
    sql(f"CREATE ROLE {schema} LOGIN PASSWORD 'x' IN ROLE pg_read_all_data, pg_write_all_data")

    def set_limit(connection_count):
        sql(f"ALTER ROLE {schema} CONNECTION LIMIT {connection_count}")
        app.configure(make_conninfo(build_conninfo(url), user=schema, password="x"))

    yield set_limit
    app.close()
    sql(f"DROP ROLE {schema}")


def test_under_a_connection_limit_threads_wait_for_a_connection(app, limit_connections):
    limit_connections(1)
    select = Statement(t"SELECT pg_backend_pid(), pg_sleep(0.02)::text")
    with ThreadPoolExecutor(8) as executor:
        results = list(executor.map(lambda _: app.db.run(select), range(16)))
    assert len({rows[0][0] for rows in results}) == 1


def test_under_a_connection_limit_coroutines_and_threads_share(app, job, limit_connections):
    async def enqueue_concurrently():
        await job.aenqueue(0)
        await asyncio.gather(*map(job.aenqueue, range(20)))

    limit_connections(1)
    asyncio.run(enqueue_concurrently())
    assert app.inspector.count() == 21


def test_a_refused_first_connection_is_reported(app, job, limit_connections):
    limit_connections(0)
    with pytest.raises(DatabaseUnavailable, match="too many connections"):
        job.enqueue(1)
    with pytest.raises(DatabaseUnavailable, match="too many connections"):
        asyncio.run(job.aenqueue(1))


def test_under_a_connection_limit_a_worker_rescues_without_an_outage(
    app, url, schema, limit_connections, caplog
):
    @app.task(backoff=Constant(0))
    def orphan() -> None: ...

    @app.task(lane="{n}")
    async def busy(n: int) -> None: ...

    def enqueue_until_rescued():
        producer.enqueue_many(producer.call(busy.name, n=n) for n in range(10))
        return producer.inspector.get(task_id).finished

    with closing(App(url, schema=schema)) as producer:
        task_id = orphan.enqueue().id
        dead_worker = ConsumerService(producer, WorkerSettings(lease=1))
        dead_worker.run_maintenance()
        assert dead_worker.claim_tasks(1)
        limit_connections(3)  # the app's, the heartbeat's, and one for all other services
        with app.worker(lease=2):
            wait_until(enqueue_until_rescued)
        assert producer.inspector.get(task_id).attempt == 2
    failing_services = {r.args[0] for r in caplog.records if "will try again" in r.getMessage()}
    assert failing_services <= {"listener"}


FORKING_PROGRAM = """
import asyncio, os, sys
from pgtasks import App
from pgtasks.db.statement import Statement

app = App(sys.argv[1], schema=sys.argv[2])
select = Statement(t"SELECT pg_backend_pid()")

def get_backend_pids():
    loop = asyncio.new_event_loop()
    rows = app.db.run(select) + loop.run_until_complete(app.db.arun(select))
    loop.close()
    return set(rows)

parent_pids = get_backend_pids()
if os.fork() == 0:
    app.close()
    sys.exit(len(get_backend_pids() & parent_pids))
assert os.wait()[1] == 0
assert len(get_backend_pids() & parent_pids) == 1  # the async session, which has no thread
"""


def test_a_forked_child_has_its_own_connections_and_both_exit_silently(url, schema):
    command = [sys.executable, "-W", "error", "-c", FORKING_PROGRAM]
    result = subprocess.run([*command, url, schema], capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, "")
