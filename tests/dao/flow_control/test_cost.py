"""How work grows with size, counted in the rows that PostgreSQL reads and writes."""

import pytest
from psycopg.conninfo import make_conninfo

from pgtasks import Constant, Limit, current
from pgtasks.dao.flow_control.admission import process_admission_requests
from pgtasks.dao.tasks.claim import QueueQuota, claim_ready_tasks
from pgtasks.dao.workflows.deadlocks import resolve_deadlocks
from pgtasks.db.statement import SCHEMA_NAME, Statement
from pgtasks.db.urls import build_conninfo
from pgtasks.testing import advance, drain
from tests.dao.test_plans import BUFFERS_READ
from tests.support.running import run_burst_worker
from tests.support.waiting import wait_until

ROWS_ACCESSED = """
    SELECT sum(seq_tup_read + n_tup_ins + n_tup_upd + n_tup_del + (
        SELECT coalesce(sum(idx_tup_read), 0) FROM pg_stat_user_indexes WHERE relid = t.relid
    ))
    FROM pg_stat_user_tables t WHERE schemaname = %(schema)s
        AND (relname = ANY(%(tables)s::name[]) OR cardinality(%(tables)s::name[]) = 0)
"""
ROWS_RETURNED = Statement(t"""
    SELECT sum(pg_stat_get_xact_tuples_returned(oid))::int FROM pg_class
    WHERE relnamespace = {SCHEMA_NAME}::regnamespace
""")


@pytest.fixture
def measure_cost(app, url, schema, sql):
    """Return a function that runs a burst worker and returns the number of rows it accessed."""
    app.configure(make_conninfo(build_conninfo(url), application_name=schema))

    def count_accessed_rows(tables):
        # A backend flushes its statistics by the time it exits.
        app.close()
        sessions = "SELECT 1 FROM pg_stat_activity WHERE application_name = %s"
        wait_until(lambda: not sql(sessions, [schema]))
        return sql(ROWS_ACCESSED, {"schema": schema, "tables": list(tables)})[0][0]

    def measure_burst(*tables):
        before = count_accessed_rows(tables)
        run_burst_worker(app)
        return wait_until(lambda: count_accessed_rows(tables) - before)

    return measure_burst


def test_a_fan_out_costs_the_same_for_each_child_at_any_size(app, measure_cost):
    @app.task
    def child(number: int) -> int:
        return number

    @app.task
    def parent(size: int) -> int:
        return sum(current().gather("parts", map(child.bind, range(size))))

    per_child = []
    for size in (400, 4000):
        handle = parent.enqueue(size)
        per_child.append(measure_cost() / size)
        assert handle.result(0) == sum(range(size))
    assert per_child[1] < 2 * per_child[0]


@pytest.mark.parametrize("is_failing", [False, True])
def test_a_loop_of_children_costs_the_same_for_each_child_at_any_length(
    app, measure_cost, is_failing
):
    @app.task(max_attempts=1)
    def child(number: int) -> None:
        assert not is_failing

    @app.task
    def parent(size: int) -> None:
        for number in range(size):
            current().gather(str(number), [child.bind(number)], return_exceptions=True)

    per_child = []
    for size in (20, 80):
        handle = parent.enqueue(size)
        per_child.append(int(measure_cost("steps", "links")) / size)
        assert handle.info().state == "completed"
    assert per_child[1] < 1.3 * per_child[0]


def test_a_step_does_not_read_earlier_steps(app, measure_cost):
    @app.task
    def run_steps() -> None:
        for number in range(300):
            current().step(str(number), str, number)

    handle = run_steps.enqueue()
    assert measure_cost() < 300 * 10
    assert len(handle.info().steps) == 300


def test_a_backlog_at_a_lane_or_limit_adds_nothing_to_other_work(app, measure_cost):
    backlog_size = 5000

    @app.task(backoff=Constant(3600))
    def work(fail: bool = False) -> None:
        if fail:
            raise RuntimeError("holds its lane")

    lane_task, limited = work.using(lane="busy"), work.using(limit=Limit("busy", rate=1, per=3600))
    app.enqueue_many([lane_task.bind(True)] * backlog_size + [limited.bind()] * backlog_size)
    run_burst_worker(app)
    others = [work, work.using(lane="other"), work.using(limit=Limit("other", concurrency=1))]
    app.enqueue_many([task.bind() for task in (*others, lane_task, limited) for _ in range(5)])
    assert measure_cost() < backlog_size / 2
    assert app.inspector.count(state="completed") == 16


def test_deadlock_detection_reads_no_backlog(app):
    @app.task
    def parent(size: int, queue: str) -> None:
        current().gather("parts", [parent.using(queue=queue).bind(0, "")] * size)

    def count_buffer_reads():
        with app.db.transaction() as tx:
            [(before,)] = tx.run(BUFFERS_READ)
            assert resolve_deadlocks(tx) == []
            return tx.run(BUFFERS_READ)[0][0] - before

    parent.using(lane="busy").enqueue(1, "unserved")
    run_burst_worker(app, "default")
    baseline = count_buffer_reads()
    app.enqueue_many([parent.using(lane="busy").bind(0, "")] * 3000)
    assert count_buffer_reads() < 2 * baseline


def test_a_running_worker_does_not_read_schedules_that_are_not_due(app, sql, measure_cost):
    app.inspector.put_schedule("leap", app.call("work"), cron="0 0 29 feb *")
    sql("""
        INSERT INTO {schema}.schedules (name, timing, call, next_run_at)
        SELECT number, timing, call, next_run_at
        FROM {schema}.schedules, generate_series(1, 2000) AS number
    """)

    @app.task(max_attempts=15, backoff=Constant(0))
    def fail_always() -> None:
        raise RuntimeError("again")

    fail_always.using(lane="lane").enqueue()
    # A worker reads each schedule as it starts, and not in each of its 15 iterations.
    assert measure_cost() < 2000 * 6


def test_a_debounced_enqueue_costs_the_same_at_any_length_of_its_burst(app, sql):
    debounced = app.task(name="index", unique="key", debounce=10)(lambda number: number)
    handles = [debounced.enqueue(0)]
    advance(app, 6)

    def count_rewritten_successors():
        """Replace the waiting task with 20 newer ones. Return the successor rows written."""
        [(xid,)] = sql("SELECT pg_current_xact_id()::xid::text::bigint")
        handles.extend(app.enqueue_many(debounced.bind(len(handles) + n) for n in range(20)))
        advance(app, 6)
        written = "SELECT count(*) FROM {schema}.successors WHERE xmin::text::bigint > %s"
        return sql(written, [xid])[0][0]

    counts = [count_rewritten_successors() for _ in range(10)]
    assert max(counts[5:]) == 21
    assert {handle.info().id for handle in handles[::7]} == {handles[-1].id}
    drain(app)
    assert handles[1].result(0) == 200
    app.inspector.delete(state="completed")
    assert sql("SELECT FROM {schema}.successors") == []


@pytest.mark.parametrize("values", [{"rate": 50_000, "per": 3600}, {"concurrency": 50_000}])
def test_an_admission_at_a_large_limit_reads_few_of_its_holders(app, sql, values):
    limited = app.task(name="job", limit=Limit("quota", **values))(lambda: None)
    last = app.enqueue_many([limited.bind()] * 2000)[-1]
    # Each check finds that the admitted tasks have started, and admits more.
    while app.inspector.count(state="blocked"):
        advance(app, 1)
        claim_ready_tasks(app.db, 1, [QueueQuota("default", 0, 0, 0, 0, 2000, 2000, 0)], None)
    first_waiter = limited.enqueue()
    advance(app, 0)
    assert first_waiter.info().state == "pending"
    sql("VACUUM {schema}.key_holders, {schema}.tasks")
    sql("DELETE FROM {schema}.tasks WHERE id = %s", [last.id])
    sql("INSERT INTO {schema}.knocks (key, task_id) VALUES ('limit:quota', %s)", [last.id])
    limited.enqueue()
    with app.db.transaction() as tx:
        [(before,)] = tx.run(ROWS_RETURNED)
        process_admission_requests(tx)
        assert tx.run(ROWS_RETURNED)[0][0] - before < 100
    assert sql("SELECT held_cost FROM {schema}.gates") == [(2001,)]


def test_a_batch_item_costs_the_same_at_any_backlog(app, measure_cost):
    discard = app.batch_task(name="discard", max_size=100)(lambda items: None)
    per_item = []
    for size in (4000, 16_000):
        app.enqueue_many(map(discard.bind, range(size)))
        per_item.append(measure_cost() / size)
        assert app.inspector.count(state="blocked") == 0
    assert per_item[1] < 2 * per_item[0]
