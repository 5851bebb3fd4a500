"""The table that several scenarios share: 5M finished, 1M future and 1M other-queue rows."""

from contextlib import AbstractContextManager

from benchmarks.database import Database
from benchmarks.harness import BenchmarkContext
from benchmarks.scenarios.common import connect_app
from pgtasks.migrations import migrate

FINISHED_COUNT = 5_000_000
WAITING_COUNT = 1_000_000
OTHER_QUEUE = "elsewhere"
COLUMNS = """
    name, queue, state, priority, max_attempts, args, args_size, run_at, created_at, updated_at
"""
ARGS = """('{"n":' || n || '}')::json, 12"""

# One task in a hundred is archived. All are within their retention period.
INSERT_FINISHED = f"""
    INSERT INTO pgtasks.tasks (
        {COLUMNS}, attempt, deliveries, started_at, finished_at, reason, errors
    ) SELECT
        'shop.task_' || n % 20, CASE WHEN n % 3 = 0 THEN 'queue-' || n % 7 ELSE 'default' END,
        CASE WHEN failed THEN 'archived' ELSE 'completed' END::pgtasks.task_state,
        0, 20, {ARGS}, at, at, at, 1, 1, at, at, CASE WHEN failed THEN 'error' END,
        CASE WHEN failed THEN jsonb_build_array(jsonb_build_object(
            'attempt', 1, 'time', at, 'reason', 'error', 'class', 'ValueError',
            'message', 'order ' || n || ' is unknown', 'traceback', 'ValueError'
        )) ELSE '[]' END
    FROM generate_series(1, COUNT) n,
        LATERAL (SELECT n % 101 = 0 AS failed, now() - (COUNT - n) * interval '5 ms' AS at) made
"""
INSERT_WAITING = f"""
    INSERT INTO pgtasks.tasks ({COLUMNS})
    SELECT 'benchmarks.workload.noop', %s, %s, 0, 20, {ARGS}, now() + %s::interval, now(), now()
    FROM generate_series(1, %s) n
"""


def populate_large_table(bench: BenchmarkContext, database: Database) -> None:
    migrate(database.url)
    indexes = database.execute(
        "SELECT indexrelid::regclass::text, pg_get_indexdef(indexrelid) FROM pg_index"
        " WHERE indrelid = 'pgtasks.tasks'::regclass AND NOT indisprimary"
    ).fetchall()
    for name, _ in indexes:
        database.execute(f"DROP INDEX {name}")
    database.execute(INSERT_FINISHED.replace("COUNT", str(bench.scale_count(FINISHED_COUNT))))
    # The statistics are frozen here, when every task has finished.
    database.execute("ANALYZE pgtasks.tasks")
    database.execute("ALTER TABLE pgtasks.tasks SET (autovacuum_analyze_threshold = 2000000000)")
    for parameters in [("default", "scheduled", "1 day"), (OTHER_QUEUE, "pending", "0")]:
        database.connection.execute(INSERT_WAITING, [*parameters, bench.scale_count(WAITING_COUNT)])
    database.execute("SET maintenance_work_mem = '1GB'")
    for _, definition in indexes:
        database.execute(definition)
    database.execute("VACUUM pgtasks.tasks")


def connect_large_table(bench: BenchmarkContext) -> AbstractContextManager[Database]:
    if "large_table" not in bench.shared:
        database = bench.cleanup.enter_context(bench.server.create_database("large_table"))
        populate_large_table(bench, database)
        bench.shared["large_table"] = database
    return connect_app(bench.shared["large_table"])
