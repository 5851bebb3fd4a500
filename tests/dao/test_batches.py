"""`run_batch` charges a failure to the item that causes it."""

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from pgtasks.dao import quarantine
from pgtasks.dao.batches import run_batch
from pgtasks.dao.quarantine import BatchJob, is_not_quarantined
from pgtasks.db.caller_connection import CallerConnectionExecutor
from pgtasks.db.pool import ConnectionPool
from pgtasks.db.statement import MAX_BATCH_BYTES, SCHEMA, Statement
from pgtasks.errors import DatabaseUnavailable
from tests.support.triggers import create_trigger
from tests.support.waiting import wait_until

JOB = BatchJob.PROMOTION
SELECT = Statement(t"""
    SELECT id FROM {SCHEMA}.tasks WHERE priority = 0 AND {is_not_quarantined(JOB, t"id")}
    ORDER BY id
""")
UPDATE = Statement(t"""
    UPDATE {SCHEMA}.tasks SET priority = 1, updated_at = statement_timestamp() WHERE id IN (
        SELECT id FROM {SCHEMA}.tasks WHERE id = ANY($ids::bigint[]) FOR UPDATE SKIP LOCKED
    ) RETURNING id
""")


@pytest.fixture(autouse=True)
def insert_tasks(sql):
    sql("SELECT {schema}.enqueue('job') FROM generate_series(1, 6)")


def update_tasks(tx, ids):
    return [id for (id,) in tx.run(UPDATE, ids=ids)]


def run_job(db):
    return run_batch(db, JOB, [id for (id,) in db.run(SELECT)], update_tasks)


def list_remaining_ids(sql):
    return [id for (id,) in sql("SELECT id FROM {schema}.tasks WHERE priority = 0 ORDER BY id")]


def list_failing_items(db):
    return [row.item for row in quarantine.select_failing_items(db, 10)]


@pytest.mark.parametrize("sqlstate", ["57014", "42P01", "25006", "ZZ999"])
def test_failing_item_is_skipped_then_retried_and_released(app, sql, caplog, sqlstate):
    action = f"RAISE EXCEPTION 'refused' USING ERRCODE = '{sqlstate}'"
    drop_trigger = create_trigger(sql, "UPDATE", "OLD.id = 5", action)
    wait_until(lambda: run_job(app.db).failures)
    assert list_failing_items(app.db) == ["5"]
    assert ["promotion of task 5" in record.message for record in caplog.records] == [True]
    assert (5,) not in app.db.run(SELECT)
    wait_until(lambda: run_job(app.db) and list_remaining_ids(sql) == [5])
    drop_trigger()
    wait_until(lambda: 5 in run_job(app.db).results)
    assert sql("SELECT * FROM {schema}.quarantine") == []


def test_retry_delay_doubles(app, sql):
    create_trigger(sql, "UPDATE", "OLD.id = 5")
    delays = [run_batch(app.db, JOB, [5], update_tasks).retry_delays[5] for _ in range(5)]
    assert delays[2:] == [2, 4, 8]


@pytest.mark.parametrize("timeout", ["statement_timeout", "transaction_timeout", "read_timeout"])
def test_slow_item_is_isolated_over_several_calls(app, sql, schema, timeout):
    if timeout == "transaction_timeout" and int(sql("SHOW server_version_num")[0][0]) < 170000:
        pytest.skip("transaction_timeout needs PostgreSQL 17")
    create_trigger(sql, "UPDATE", "OLD.id = 5", "PERFORM pg_sleep(60)")
    if timeout == "read_timeout":
        db = ConnectionPool(app.conninfo, schema, read_timeout=0.3)
    else:
        db = ConnectionPool(make_conninfo(app.conninfo, options=f"-c {timeout}=300"), schema)
    assert run_job(db).failures == {}
    wait_until(lambda: run_job(db) and list_failing_items(db) and list_remaining_ids(sql) == [5])
    assert list_failing_items(db) == ["5"]
    db.close()


def test_transactions_are_bounded_in_bytes_and_memory_errors_are_isolated(app):
    def measure_group(tx, ids):
        if 7 in ids:
            raise MemoryError
        return [len(ids)]

    report = run_batch(
        app.db, JOB, range(1, 17), measure_group, get_size=lambda _: MAX_BATCH_BYTES // 4
    )
    assert (max(report.results), sum(report.results), list(report.failures)) == (4, 15, [7])


@pytest.mark.parametrize("autocommit", [False, True])
def test_connection_of_a_test_stays_usable(app, sql, schema, autocommit):
    create_trigger(sql, "UPDATE", "OLD.id = 5")
    with psycopg.connect(app.conninfo, autocommit=autocommit) as connection:
        db = CallerConnectionExecutor(connection, schema)
        wait_until(lambda: run_job(db).failures)
        wait_until(lambda: run_job(db) and not db.run(SELECT))
    assert list_remaining_ids(sql) == [5]


def test_outage_is_raised_and_charged_to_no_item(app, sql, monkeypatch):
    def raise_outage(*args, **kwargs):
        raise DatabaseUnavailable("the server is down")

    def start_outage(tx, ids):
        monkeypatch.setattr(app.db, "run", raise_outage)
        raise_outage()

    with pytest.raises(DatabaseUnavailable):
        run_batch(app.db, JOB, [1], start_outage)
    assert sql("SELECT * FROM {schema}.quarantine") == []


def test_transaction_timeout_is_not_reported_as_an_outage(app, sql, schema):
    if int(sql("SHOW server_version_num")[0][0]) < 170000:
        pytest.skip("transaction_timeout needs PostgreSQL 17")
    db = ConnectionPool(make_conninfo(app.conninfo, options="-c transaction_timeout=300"), schema)
    with pytest.raises(psycopg.errors.TransactionTimeout):
        db.run(Statement(t"SELECT pg_sleep(60)"))
    assert len(db.run(SELECT)) == 6
    db.close()


def test_row_of_a_deleted_task_is_removed(app, sql):
    create_trigger(sql, "UPDATE", "OLD.id IN (5, 6)")
    wait_until(lambda: run_job(app.db) and list_failing_items(app.db) == ["5", "6"])
    sql("DELETE FROM {schema}.tasks WHERE id = 5")
    assert list_failing_items(app.db) == ["6"]
    quarantine.delete_obsolete_items(app.db)
    assert sql("SELECT item FROM {schema}.quarantine WHERE error IS NOT NULL") == [("6",)]
