"""The hot statements stay cheap as the table grows, counted in the buffers that they read."""

from contextlib import closing

import psycopg
import pytest
from msgspec.structs import replace

from pgtasks.dao.due_work import select_due_work
from pgtasks.dao.flow_control.admission import process_admission_requests
from pgtasks.dao.tasks.claim import (
    QueueCursor,
    QueueQuota,
    claim_ready_tasks,
    encode_task_names,
    select_first_ready_tasks,
)
from pgtasks.dao.tasks.claim_items import claim_batch_items
from pgtasks.dao.tasks.finalize import store_outcomes
from pgtasks.dao.tasks.insert import insert_tasks
from pgtasks.dao.tasks.promote import promote_due_tasks
from pgtasks.dao.workers import select_claimed_tasks
from pgtasks.dao.workflows.steps import generate_item_completion_queries
from pgtasks.db.session import Session
from pgtasks.db.statement import SCHEMA_NAME, Statement, execute_queries
from pgtasks.db.urls import build_conninfo
from pgtasks.model.failures import create_task_error
from pgtasks.model.item_batches import BatchSettings, add_batch_key
from pgtasks.model.new_task import NewTask, apply_keys
from pgtasks.model.outcomes import NO_RESULT, Failed, Spawned
from pgtasks.model.task import Reason
from pgtasks.runtime.claim_policy import ClaimPolicy
from pgtasks.runtime.service import ScanThrottle
from pgtasks.runtime.settings import WorkerSettings

BUFFERS_READ = Statement(t"""
    SELECT sum(pg_stat_get_xact_blocks_fetched(oid))::int FROM pg_class
    WHERE relnamespace = {SCHEMA_NAME}::regnamespace
""")

SEED = """
    INSERT INTO {schema}.tasks (
        name, queue, priority, args, args_size, created_at, updated_at, run_at, state, finished_at,
        waits_for, gates
    )
    SELECT 'job', %(queue)s, 0, '{}', 2, now(), now(), now() + %(due_in)s::interval, state,
        CASE WHEN state >= 'completed' THEN now() END,
        %(key)s::text, string_to_array(%(key)s::text, ' ')
    FROM generate_series(1, %(count)s), CAST(%(state)s AS {schema}.task_state) AS state
"""

# Each group of seeded rows fills nearly twice as many pages.
MAX_BUFFERS = 120
GROUP_SIZE = 6000

WORKER_ID = 1
NAMES = encode_task_names(["job"])
# Sorts before every seeded row.
URGENT = NewTask("job", "default", priority=1, max_attempts=5)


@pytest.fixture
def seed(sql):
    # A vacuum or fresh statistics would have the statements planned again.
    for table in ("tasks", "unique_keys", "links"):
        sql(f"ALTER TABLE {{schema}}.{table} SET (autovacuum_enabled = off)")

    def insert_rows(count, state, queue="default", due_in="0", key=None):
        sql(SEED, {"count": count, "state": state, "queue": queue, "due_in": due_in, "key": key})

    return insert_rows


def count_buffers_read(tx):
    return tx.run(BUFFERS_READ)[0][0]


def build_keyed_task(unique=None, lane=None):
    return apply_keys(URGENT, unique=unique, debounced=False, lane=lane, limits={})


def measure_hot_paths(db):
    """Run a task through each hot path. Return the buffers that each step read."""
    costs = {}

    def measure(step, function, *args):
        with db.transaction() as tx:
            before = count_buffers_read(tx)
            result = function(tx, *args)
            costs[step] = count_buffers_read(tx) - before
        return result

    def claim_task():
        quota = QueueQuota("default", -1, 0, 0, max_rank=-1, quota=1, free=1, bytes=0)
        [delivery] = measure("claim", claim_ready_tasks, WORKER_ID, [quota], NAMES)
        return delivery

    def store_outcome(step, outcome):
        stored = measure(step, store_outcomes, [replace(claim_task(), outcome=outcome)])
        return "fast path" if stored.completed else stored.transitions[0].update.state

    insert_tasks(db, [(URGENT, "{}")])
    assert (
        measure("first ready in all queues", select_first_ready_tasks, None, NAMES)["default"].rank
        == -1
    )
    assert (
        measure("first ready", select_first_ready_tasks, {"default": QueueCursor()}, NAMES)[
            "default"
        ].rank
        == -1
    )
    error = create_task_error(1, Reason.ERROR, "Error", "again")
    assert store_outcome("retry", Failed(error, delay=1e-6)) == "retry"
    due_work = measure("due work", select_due_work, WORKER_ID)
    assert due_work.is_due(due_work.delayed)
    assert measure("promote", promote_due_tasks).keys() == {"default"}
    assert store_outcome("fast completion", NO_RESULT) == "fast path"

    insert_tasks(db, [(build_keyed_task(unique="key"), "{}")])
    assert store_outcome("unique", NO_RESULT) == "completed"

    insert_tasks(db, [(URGENT, "{}")])
    assert (
        store_outcome("parent", Spawned("step", "gather", "job", {0: (URGENT, "{}")})) == "blocked"
    )
    assert store_outcome("child", NO_RESULT) == "completed"
    assert store_outcome("resumed parent", NO_RESULT) == "completed"

    insert_tasks(db, [(build_keyed_task(lane="lane"), "{}")])
    assert measure("admit", process_admission_requests) == {"default"}
    delivery = claim_task()
    assert [d.id for d in measure("claimed tasks", select_claimed_tasks, WORKER_ID)] == [
        delivery.id
    ]
    assert measure(
        "lane completion", store_outcomes, [replace(delivery, outcome=NO_RESULT)]
    ).completed

    item = add_batch_key(URGENT, BatchSettings(max_size=2, max_wait=60, group_by=None), None)
    insert_tasks(db, [(item, "{}")] * 2)
    assert measure("admit leader", process_admission_requests) == {"default"}
    items = measure("claim items", claim_batch_items, WORKER_ID, claim_task(), item.waits_for, 2)
    results = dict.fromkeys(task.id for task in items)
    execute_queries(generate_item_completion_queries(items[0].token, results), db)
    items = [replace(task, may_have_completion=True) for task in items]
    assert len(measure("transactional completions", store_outcomes, items).completed) == 2
    return costs


@pytest.mark.parametrize("analysed_rows", [0, 5])
def test_plans_made_for_a_tiny_table_stay_cheap_on_a_large_one(app, sql, seed, analysed_rows):
    if analysed_rows:
        seed(analysed_rows, "pending")
        sql("ANALYZE {schema}.tasks, {schema}.unique_keys, {schema}.links")
    # By default PostgreSQL switches to a generic plan at a prepared statement's sixth run.
    for _ in range(7):
        measure_hot_paths(app.db)
    assert app.db.run(Statement(t"SELECT count(*) FROM pg_prepared_statements"))[0][0] > 10

    seed(GROUP_SIZE, "completed")
    seed(GROUP_SIZE, "scheduled", due_in="1 day")
    seed(GROUP_SIZE, "pending", queue="another")
    seed(GROUP_SIZE, "pending")
    seed(GROUP_SIZE, "blocked", key="lane:another")
    sql("INSERT INTO {schema}.unique_keys (key, task_id) SELECT id, id FROM {schema}.tasks")

    costs = measure_hot_paths(app.db)
    assert {step: cost for step, cost in costs.items() if not 0 < cost < MAX_BUFFERS} == {}


def test_resumed_claims_stay_cheap_under_an_old_snapshot(app, url, seed, monkeypatch):
    seed(GROUP_SIZE + 6, "pending")
    db = Session(app.data_source, app.schema, notify=False, read_timeout=None)
    with psycopg.connect(build_conninfo(url)) as snapshot_holder, closing(db):
        snapshot_holder.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        snapshot_holder.execute("SELECT 1")
        policy = ClaimPolicy(db, WORKER_ID, WorkerSettings(), ["job"])

        def measure_claim(count, *, from_start):
            # A worker decides this by how long its last scan took.
            monkeypatch.setattr(ScanThrottle, "is_due", from_start)
            with db.transaction():
                before = count_buffers_read(db)
                deliveries = policy.claim(count)
                cost = count_buffers_read(db) - before
            done = [replace(delivery, outcome=NO_RESULT) for delivery in deliveries]
            assert len(store_outcomes(db, done).completed) == count
            return cost

        for _ in range(3):  # Until a statement is prepared, planning reads a page of every index.
            measure_claim(1, from_start=True)
        initial_cost = measure_claim(1, from_start=True)
        for _ in range(GROUP_SIZE // 500):
            measure_claim(500, from_start=False)
        assert measure_claim(1, from_start=False) < 2 * initial_cost
        # A scan from the start of the queue still reads the dead index entries.
        assert measure_claim(1, from_start=True) > 3 * initial_cost
