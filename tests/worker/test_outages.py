"""Workers during database outages and failovers, and behind a proxy or a pooler."""

import urllib.error
import urllib.request

import psycopg
import pytest

from pgtasks import Limit
from pgtasks.embedded import EmbeddedPostgres
from pgtasks.migrations import migrate
from tests.support.databases import query_column
from tests.support.pgbouncer import find_free_port, run_pgbouncer
from tests.support.proxy import build_multi_host_url
from tests.support.replication import promote_standby, run_standby
from tests.support.waiting import wait_until
from tests.worker import jobs

MAX_LOG_LINES = 40


def get_health_status(port):
    try:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{port}/healthz", timeout=20) as response:
            return response.status
    except urllib.error.HTTPError as error:
        with error:
            return error.code
    except OSError:
        return None


def assert_ran_once(task, journal):
    task.result(60)
    assert (task.info().attempt, len(journal.read("start", task))) == (1, 1)


@pytest.fixture
def server(journal, schema):
    """A PostgreSQL server that the test may stop."""
    with EmbeddedPostgres(settings={"fsync": "off"}) as server:
        migrate(server.url, schema)
        jobs.app.configure(server.url)
        yield server


def test_an_outcome_is_stored_after_an_outage_longer_than_the_lease(server, start_worker, journal):
    finishing, running = jobs.blocking_task.enqueue("go"), jobs.blocking_task.enqueue("later")
    worker = start_worker(url=server.url, lease=1.5)
    journal.wait_for("start", count=2)
    server.crash()
    jobs.release("go")
    worker.wait_for_log("lease has run out")
    server.start()
    assert_ran_once(finishing, journal)
    assert_ran_once(jobs.sleep_task.enqueue(), journal)
    jobs.release("later")
    assert_ran_once(running, journal)
    assert len(worker.log.splitlines()) < MAX_LOG_LINES


def test_a_worker_follows_a_failover_away_from_a_read_only_server(server, start_worker, journal):
    with run_standby(server) as standby:
        task = jobs.blocking_task.enqueue()
        worker = start_worker(url=build_multi_host_url(server.url, standby.url))
        journal.wait_for("start")
        [primary_lsn] = query_column(server.url, "SELECT pg_current_wal_lsn()")
        replayed_query = "SELECT pg_last_wal_replay_lsn() >= %s::pg_lsn"
        wait_until(lambda: query_column(standby.url, replayed_query, [primary_lsn]) == [True])
        # The old connections stay open, and reject writes with SQLSTATE 25006.
        query_column(server.url, "ALTER SYSTEM SET default_transaction_read_only = on")
        query_column(server.url, "SELECT pg_reload_conf()")
        wait_until(lambda: query_column(server.url, "SHOW transaction_read_only") == ["on"])
        promote_standby(standby)
        jobs.app.configure(standby.url)
        jobs.release()
        assert_ran_once(task, journal)
        assert_ran_once(jobs.sleep_task.enqueue(), journal)
        assert len(worker.log.splitlines()) < MAX_LOG_LINES


def test_an_unresponsive_database_fails_the_health_check_and_loses_no_outcome(
    start_worker, journal, proxy
):
    task, port = jobs.blocking_task.enqueue(), find_free_port()
    worker = start_worker(url=proxy.url, lease=2, http_port=port)
    journal.wait_for("start")
    wait_until(lambda: get_health_status(port) == 200)
    proxy.drop_traffic()
    jobs.release()
    wait_until(lambda: get_health_status(port) == 503)
    proxy.restore()
    assert_ran_once(task, journal)
    assert_ran_once(jobs.sleep_task.enqueue(), journal)
    wait_until(lambda: get_health_status(port) == 200)
    assert len(worker.log.splitlines()) < MAX_LOG_LINES


def test_tasks_run_although_the_reply_to_their_claim_is_lost(start_worker, journal, proxy):
    jobs.release("lost-reply")
    tasks = jobs.app.enqueue_many([jobs.blocking_task.using(max_attempts=1).bind("lost-reply")] * 3)
    proxy.drop_reply(containing=b"lost-reply")
    start_worker(url=proxy.url, lease=600)
    for task in tasks:
        assert_ran_once(task, journal)
    assert proxy.dropped_replies == 1


def test_polling_finds_tasks_while_listen_is_half_open_and_the_listener_reconnects(
    start_worker, proxy
):
    start_worker(url=proxy.url, lease=3)
    assert len(wait_until(proxy.get_listeners, timeout=60)) == 1
    proxy.silence_listeners()
    # The claim at startup could find the first task, but not all three.
    for _ in range(3):
        jobs.noop_task.enqueue().result(20)
    assert proxy.get_listeners() == []

    proxy.restore()
    wait_until(proxy.get_listeners)


@pytest.mark.parametrize(
    ("service_name", "table"),
    [("claimer", "paused_queues"), ("writer", "activity"), ("housekeeper", "knocks")],
)
def test_a_failing_service_fails_the_health_check_and_recovers(
    start_worker, journal, sql, service_name, table
):
    port = find_free_port()
    worker = start_worker(http_port=port)
    wait_until(lambda: get_health_status(port) == 200, timeout=60)
    sql(f"ALTER TABLE {{schema}}.{table} RENAME TO renamed_table")
    # Enqueue in SQL, because the app's INSERT may use the renamed table.
    [(id,)] = sql("SELECT {schema}.enqueue(%s)", [jobs.sleep_task.name])
    worker.wait_for_log(f"the {service_name} will try again")
    wait_until(lambda: get_health_status(port) == 503)
    assert {get_health_status(port) for _ in range(20)} == {503}

    sql(f"ALTER TABLE {{schema}}.renamed_table RENAME TO {table}")
    assert_ran_once(jobs.sleep_task.handle(id), journal)
    wait_until(lambda: get_health_status(port) == 200)


@pytest.mark.parametrize("prepared_statements", [False, True])
def test_a_thousand_tasks_through_a_transaction_pooler(
    url, start_worker, count_by_state, tmp_path, prepared_statements
):
    with run_pgbouncer(url, tmp_path, prepared_statements=prepared_statements) as pooler_url:
        jobs.app.configure(pooler_url)
        worker = start_worker(url=pooler_url, log_format="json")
        jobs.app.enqueue_many([jobs.noop_task.bind()] * 900)
        for n in range(89):
            jobs.sleep_task.using(lane=str(n % 20)).enqueue(fail_first=n % 9 == 0)
        jobs.fan_out.enqueue(10)
        wait_until(lambda: count_by_state() == {"completed": 1000}, timeout=100)
        assert worker.stop() == 0
        assert worker.read_log_warnings() == []
        with psycopg.connect(pooler_url) as connection:
            assert connection.execute("SHOW enable_seqscan").fetchone() == ("on",)


def test_eight_workers_on_mixed_work_cause_no_deadlock(
    empty_database, schema, start_worker, journal, sql
):
    migrate(empty_database, schema)
    jobs.app.configure(empty_database)
    worker = start_worker(url=empty_database, processes=8, concurrency=3)
    connections_query = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"
    wait_until(
        lambda: query_column(empty_database, connections_query + " AND query ^@ 'LISTEN'") == [8],
        timeout=90,
    )
    for round_index in range(8):
        calls = [jobs.noop_task.bind()] * 100 + [jobs.fan_out.bind(5)] * 5
        for n in range(10):
            limit = Limit(str(n % 3), concurrency=2)
            calls.append(
                jobs.sleep_task.using(lane=str(n), limit=limit).bind(fail_first=n == round_index)
            )
            calls.append(jobs.noop_task.using(unique=str(n)).bind())
        for task in jobs.app.enqueue_many(calls)[100:110:3]:
            task.cancel()
    unfinished_query = f"SELECT count(*) FROM {schema}.tasks WHERE finished_at IS NULL"
    wait_until(lambda: query_column(empty_database, unfinished_query) == [0], timeout=90)
    assert worker.stop() == 0
    jobs.app.close()

    # A backend reports its counters as it exits.
    wait_until(
        lambda: (
            query_column(empty_database, connections_query + " AND application_name = 'pgtasks'")
            == [0]
        )
    )
    deadlocks_query = "SELECT deadlocks FROM pg_stat_database WHERE datname = current_database()"
    assert query_column(empty_database, deadlocks_query) == [0]
