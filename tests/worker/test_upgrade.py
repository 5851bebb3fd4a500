"""A running worker is compatible with the next release's migration."""

from pgtasks import Limit
from tests.support.waiting import wait_until
from tests.worker import jobs

# A revision may make only additive changes.
NEXT_MIGRATION = """
    CREATE TABLE {schema}.new_table (id bigint PRIMARY KEY);
    ALTER TYPE {schema}.task_state ADD VALUE 'new_state';
    ALTER TABLE {schema}.tasks ADD weight integer NOT NULL DEFAULT 1;
    CREATE INDEX ON {schema}.tasks (weight);
    UPDATE {schema}.alembic_version SET version_num = '9999'
"""


def test_a_worker_keeps_running_during_the_next_releases_migration(start_worker, sql, schema):
    def run_mixed_work():
        retrying_call = jobs.sleep_task.using(lane="a", limit=Limit("a", concurrency=1)).bind(
            fail_first=True
        )
        calls = [
            jobs.noop_task.bind(),
            jobs.noop_task.using(unique=True).bind(),
            jobs.fan_out.bind(2),
        ]
        for task in jobs.app.enqueue_many([retrying_call, *calls]):
            task.result(60)

    worker = start_worker(log_format="json")
    # Twice, so that its statements are prepared.
    run_mixed_work()
    run_mixed_work()
    for (table,) in sql("SELECT tablename FROM pg_tables WHERE schemaname = %s", [schema]):
        sql(f"ALTER TABLE {{schema}}.{table} ADD new_column text")
    for statement in NEXT_MIGRATION.split(";"):
        sql(statement)
    run_mixed_work()

    # The replacement process opens new connections to the migrated schema.
    [old_process] = worker.children()
    old_process.terminate()
    wait_until(lambda: not old_process.is_running())
    run_mixed_work()
    assert worker.stop() == 0
    assert worker.read_log_warnings() == []
