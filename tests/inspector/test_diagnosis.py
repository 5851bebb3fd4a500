import re

import psycopg
import pytest

import pgtasks
from pgtasks.db.urls import build_conninfo
from pgtasks.embedded import EmbeddedPostgres
from pgtasks.inspector import Thresholds
from pgtasks.migrations import migrate
from tests.support.pgbouncer import run_pgbouncer
from tests.support.replication import run_standby
from tests.support.waiting import wait_until


def get_findings(inspector, check, **thresholds):
    return [f for f in inspector.diagnose(Thresholds(**thresholds)) if f.check == check]


def get_command(finding):
    return re.findall("`(.*?)`", finding.fix)[-1]


def test_a_healthy_installation_has_no_findings(app, inspector, divide):
    assert inspector.diagnose() == []
    with app.worker():
        divide.enqueue(1).result(timeout=30)
        assert inspector.diagnose() == []


@pytest.mark.parametrize(
    "statement",
    ["DROP SCHEMA {schema} CASCADE", "UPDATE {schema}.alembic_version SET version_num = '0000'"],
)
def test_a_missing_or_outdated_schema_is_a_finding(inspector, sql, statement):
    sql(statement)
    [finding] = inspector.diagnose()
    assert (finding.check, finding.severity) == ("schema", "error")
    assert "pgtasks migrate" in finding.fix


def test_a_queue_with_work_and_no_worker(app, inspector, divide):
    divide.using(queue="mail").enqueue(1)
    with app.worker("default"):
        [finding] = inspector.diagnose()
    assert get_command(finding) == "pgtasks worker --queues mail"
    inspector.pause("mail")
    assert [get_command(finding) for finding in inspector.diagnose()] == [
        "pgtasks queue resume mail"
    ]


def test_a_due_schedule_and_no_worker(inspector, divide):
    inspector.put_schedule("often", divide.bind(1), every=1)
    assert [finding.check for finding in inspector.diagnose()] == ["no_worker"]


def test_a_name_that_no_worker_registers(app, inspector, divide):
    app.call("shop.renamed").enqueue()
    with app.worker():
        [finding] = wait_until(lambda: get_findings(inspector, "unknown_name"))
    assert finding.problem.endswith(": shop.renamed")


def test_a_worker_whose_lease_expired(app, inspector, sql):
    with app.consumer():
        sql("CREATE TABLE {schema}.copy AS SELECT * FROM {schema}.workers")
    sql("UPDATE {schema}.copy SET id = 1, heartbeat_at = now() - interval '1 h'")
    sql("INSERT INTO {schema}.workers SELECT * FROM {schema}.copy")
    assert [finding.check for finding in inspector.diagnose()] == ["lost_worker"]


def test_the_transaction_that_blocks_vacuum(empty_database):
    migrate(empty_database, "pgtasks")
    app = pgtasks.App(empty_database)
    with psycopg.connect(build_conninfo(empty_database)) as reader:
        reader.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        reader.execute("SELECT 1")
        assert get_findings(app.inspector, "vacuum_held") == []
        fixes = map(get_command, get_findings(app.inspector, "vacuum_held", snapshot_seconds=0))
        assert f"SELECT pg_terminate_backend({reader.info.backend_pid})" in fixes
    app.close()


def test_the_slot_and_prepared_transaction_that_block_vacuum():
    with (
        EmbeddedPostgres(settings={"max_prepared_transactions": 1}) as primary,
        psycopg.connect(primary.url, autocommit=True) as admin,
    ):
        migrate(primary.url, "pgtasks")
        admin.execute("SELECT pg_create_physical_replication_slot('gone', true)")
        with run_standby(primary, primary_slot_name="gone", hot_standby_feedback="on"):
            wait_until(lambda: admin.execute("SELECT xmin FROM pg_replication_slots").fetchone()[0])
        wait_until(
            lambda: not admin.execute("SELECT active FROM pg_replication_slots").fetchone()[0]
        )
        admin.execute("BEGIN; SELECT pg_current_xact_id(); PREPARE TRANSACTION 'it''s left'")
        app = pgtasks.App(primary.url)

        def list_blockers():
            findings = get_findings(app.inspector, "vacuum_held", snapshot_transactions=0)
            return [finding for finding in findings if "process" not in finding.problem]

        assert len(list_blockers()) == 2
        for finding in list_blockers():
            admin.execute(get_command(finding))
        assert list_blockers() == []
        app.close()


def test_dead_rows(url, schema, inspector, sql):
    sql("ALTER TABLE {schema}.tasks SET (autovacuum_enabled = off)")
    # A session reports its statistics as it ends.
    with psycopg.connect(build_conninfo(url)) as connection:
        connection.execute(f"SELECT {schema}.enqueue('job') FROM generate_series(1, 500)")
        connection.execute(f"DELETE FROM {schema}.tasks")
    [finding] = wait_until(lambda: get_findings(inspector, "dead_rows", dead_rows=500))
    assert get_command(finding) == f"VACUUM {schema}.tasks"
    assert get_findings(inspector, "dead_rows") == []


def test_a_growing_archive(inspector, seed):
    seed(200, "archived", age="2 days")
    seed(99, "archived")
    assert inspector.diagnose() == []
    seed(1, "archived")
    assert [finding.check for finding in inspector.diagnose()] == ["growing_archive"]


def test_a_pooler_that_drops_notifications(url, schema, tmp_path):
    with run_pgbouncer(url, tmp_path, prepared_statements=False) as pooled:
        app = pgtasks.App(pooled, schema=schema)
        [finding] = app.inspector.diagnose()
        assert finding.check == "listen" and "listen_url" in finding.fix
        app.configure(listen_url=url)
        assert app.inspector.diagnose() == []
        app.close()
