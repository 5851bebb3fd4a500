import psycopg
import pytest

import pgtasks
from pgtasks import Retention
from pgtasks.dao.retention import RetentionDeclaration
from pgtasks.dao.tasks.prune import prune_tasks
from pgtasks.db.urls import build_conninfo
from tests.support.running import run_burst_worker

ZERO_RETENTION = Retention(completed=0, archived=0, max_completed=0, max_archived=0)


def test_tasks_are_pruned_by_the_age_for_their_state(app, seed, list_task_ids):
    seed(1, "archived", age="91 days")
    seed(1, "cancelled", age="91 days")
    retained_ids = seed(1, "archived", age="89 days") + seed(1, "cancelled", age="89 days")
    seed(3000, "completed", age="25 h")
    retained_ids += seed(3000, "completed", age="23 h")
    assert not prune_tasks(app.db, RetentionDeclaration(Retention()))
    assert list_task_ids() == retained_ids


def test_age_is_measured_from_finished_at(app, seed, list_task_ids, sql):
    late, _ = seed(2, "completed", age="9 days")
    sql("UPDATE {schema}.tasks SET finished_at = now() WHERE id = %s", [late])
    prune_tasks(app.db, RetentionDeclaration(Retention()))
    assert list_task_ids() == [late]


def test_pruning_can_be_restricted_to_some_queues(app, seed, list_task_ids):
    seed(1, "completed", queue="included", age="2 days")
    retained_ids = seed(1, "completed", queue="excluded", age="2 days")
    prune_tasks(app.db, RetentionDeclaration(Retention()), ["included"])
    assert list_task_ids() == retained_ids


def test_none_disables_a_bound(app, seed, list_task_ids):
    retained_ids = seed(1, "completed", age="9 years") + seed(1, "archived", age="9 years")
    prune_tasks(app.db, RetentionDeclaration(Retention(completed=None, archived=None)))
    assert list_task_ids() == retained_ids


def test_unfinished_work_is_never_pruned(app, seed, list_task_ids):
    states = ("scheduled", "retry", "pending", "blocked")
    retained_ids = [id for state in states for id in seed(1, state, age="9 years")]
    prune_tasks(app.db, RetentionDeclaration(ZERO_RETENTION))
    assert list_task_ids() == retained_ids


def test_caps_evict_the_oldest_of_each_queue(app, seed, list_task_ids):
    seed(3000, "completed", name="a")
    retained_ids = seed(2, "completed", queue="small")
    retained_ids += seed(2, "completed", name="b")[1:] + seed(2, "completed", name="a")
    seed(1, "cancelled")
    retained_ids += seed(1, "archived") + seed(1, "cancelled")
    prune_tasks(
        app.db, RetentionDeclaration(Retention(completed=None, max_completed=3, max_archived=2))
    )
    assert list_task_ids() == retained_ids


def test_caps_count_and_evict_tasks_with_a_retention_of_their_own(app, seed, list_task_ids):
    options = {"retention": "1 year"}
    seed(1, "completed", **options)
    seed(1, "completed")
    retained_ids = seed(1, "completed", **options) + seed(1, "completed")
    retained_ids += seed(3, "completed", queue="other", **options)[1:]
    prune_tasks(app.db, RetentionDeclaration(Retention(max_completed=2)))
    assert list_task_ids() == retained_ids


@pytest.mark.parametrize(
    ("task_retention", "app_retention", "retained"), [(3600, 0, True), (0.001, 3600, False)]
)
def test_a_tasks_own_retention_overrides_the_apps(
    app, divide, list_task_ids, task_retention, app_retention, retained
):
    app.configure(retention=Retention(completed=app_retention))
    handle = divide.using(retention=task_retention).enqueue(1)
    run_burst_worker(app)
    app.inspector.maintain()
    assert list_task_ids() == [handle.id] * retained


def test_with_zero_retention_an_unfinished_workflow_keeps_all_its_rows(
    app, divide, list_task_ids, sql
):
    app.configure(retention=ZERO_RETENTION)

    @app.task
    def parent():
        calls = [divide.bind(0), divide.bind(1).using(retention=0), divide.bind(2).using(delay=600)]
        pgtasks.current().gather("all", calls, return_exceptions=True)

    parent.enqueue()
    run_burst_worker(app)
    app.inspector.maintain()
    states = [task.state for task in app.inspector.tasks()]
    assert states == ["scheduled", "completed", "archived", "blocked"]
    app.inspector.run(state="scheduled")
    run_burst_worker(app)
    app.inspector.maintain()
    assert list_task_ids() == sql("SELECT * FROM {schema}.links") == []


def test_rows_of_an_unfinished_workflow_do_not_block_pruning(app, seed, list_task_ids, sql):
    workflow_ids = seed(1, "blocked", age="2 days") + seed(100, "completed", age="2 days")
    sql("UPDATE {schema}.tasks SET family_id = %s", workflow_ids[:1])
    seed(5, "completed", age="2 days")
    assert not prune_tasks(app.db, RetentionDeclaration(Retention()), limit=100)
    assert list_task_ids() == workflow_ids


def test_a_batch_is_bounded(app, seed, list_task_ids):
    seed(103, "completed", age="2 days")
    assert prune_tasks(app.db, RetentionDeclaration(Retention()), limit=100)
    assert len(list_task_ids()) == 3


def test_a_locked_row_is_skipped(app, url, schema, seed, list_task_ids):
    locked, _ = seed(2, "completed", age="2 days")
    with psycopg.connect(build_conninfo(url)) as connection:
        connection.execute(f"SELECT FROM {schema}.tasks WHERE id = {locked} FOR UPDATE")
        assert not prune_tasks(app.db, RetentionDeclaration(Retention()))
    assert list_task_ids() == [locked]


def test_only_expired_keys_are_deleted(app, divide, sql):
    divide.using(unique=True, unique_ttl=0.000001).enqueue(1)
    holder_ids = [
        divide.using(unique=True, unique_ttl=ttl).enqueue(ttl or 2).id for ttl in (600, None)
    ]
    prune_tasks(app.db, RetentionDeclaration(Retention()))
    assert [
        id for (id,) in sql("SELECT task_id FROM {schema}.unique_keys ORDER BY 1")
    ] == holder_ids


def test_an_idle_prune_is_one_statement(app, seed, statements):
    seed(5, "completed")
    declaration = RetentionDeclaration(Retention(max_completed=5), ["job"])
    prune_tasks(app.db, declaration)
    statements.clear()
    assert not prune_tasks(app.db, declaration)
    assert len(statements) == 1
