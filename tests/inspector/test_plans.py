"""Finding a few tasks must not read many, whatever the statistics say."""

from functools import partial

import psycopg
import pytest

from pgtasks import Limit, Retention
from pgtasks.dao.flow_control.overrides import store_deferral_pauses
from pgtasks.dao.inspection.counts import count_failures
from pgtasks.dao.inspection.limits import select_limit_counts, select_limit_keys
from pgtasks.dao.inspection.search import MAX_ID, count_tasks, select_newest_ids
from pgtasks.dao.queues import get_queue_latencies
from pgtasks.dao.retention import RetentionDeclaration
from pgtasks.dao.tasks.prune import prune_tasks
from pgtasks.db.statement import SCHEMA_NAME, Statement
from pgtasks.db.urls import build_conninfo
from pgtasks.inspector.filters import parse_filter
from pgtasks.model.outcomes import Deferred
from pgtasks.testing import advance

SELECTIVE_FILTERS = [
    {"state": "cancelled"},
    {"state": "archived"},
    {"queue": "rare"},
    {"name": "rare"},
    {"name": "rare", "state": "completed"},
    {"schedule": "rare"},
    {"schedule": "busy", "queue": "rare"},
    {"reason": "timeout"},
    {"reason": "manual", "queue": "rare"},
    {"error_class": "Rare"},
    {"min_attempts": 5},
    {"min_attempts": 1, "state": "pending"},
    {"parent": 1, "state": "completed"},
    {"id": 1, "schedule": "busy", "state": "completed"},
]


@pytest.fixture
def measure_reads(app):
    """Returns how much a statistics `counter` of the schema grows during `search(tx, *args)`."""

    def measure(counter, search, *args):
        select_total = Statement(t"""
            SELECT sum({"pg_stat_get_xact_" + counter:i}(oid))::int FROM pg_class
            WHERE relnamespace = {SCHEMA_NAME}::regnamespace
        """)
        with app.db.transaction() as tx:
            [(before,)] = tx.run(select_total)
            search(tx, *args)
            return tx.run(select_total)[0][0] - before

    return measure


@pytest.mark.parametrize("fresh_statistics", [False, True])
def test_searches_read_a_bounded_number_of_rows(measure_reads, seed, sql, fresh_statistics):
    count_rows_read = partial(measure_reads, "tuples_returned")
    sql("ALTER TABLE {schema}.tasks SET (autovacuum_enabled = off)")
    seed(2, "completed", queue="rare", name="rare")
    sql("ANALYZE {schema}.tasks")
    seed(10_000, "archived", error="Common", attempt=2)
    seed(10_000, "completed", schedule="busy", attempt=1)
    seed(5_000, "completed", retention="1 year")
    seed(10_000, "pending")
    if fresh_statistics:
        sql("ANALYZE {schema}.tasks")
    for filter in SELECTIVE_FILTERS:
        assert count_rows_read(select_newest_ids, parse_filter(filter), MAX_ID, 50) < 3000, filter
    assert 0 < count_rows_read(count_failures) < 6000
    assert 0 < count_rows_read(get_queue_latencies, ["default"]) < 100
    assert 0 < count_rows_read(prune_tasks, RetentionDeclaration(Retention())) < 3000
    assert 0 < count_rows_read(count_tasks, parse_filter({"queue": "rare"})) < 100


def test_pruning_does_not_read_the_old_tasks_that_have_a_longer_retention(measure_reads, app, seed):
    for _ in range(2):  # caches a plan that was made for an empty table
        prune_tasks(app.db, RetentionDeclaration(Retention()))
    seed(20_000, "completed", age="2 days", retention="1 year")
    seed(3, "completed", age="2 days")
    assert measure_reads("blocks_fetched", prune_tasks, RetentionDeclaration(Retention())) < 200
    assert app.inspector.count() == 20_000


def test_pruning_does_not_read_the_old_tasks_of_an_app_that_keeps_them(measure_reads, app, seed):
    prune_tasks(app.db, RetentionDeclaration(Retention(completed=7 * 86400), ["audit"]))
    prune_tasks(app.db, declaration := RetentionDeclaration(Retention(), ["job"]))
    seed(3, "completed", age="3 days")
    seed(20_000, "completed", name="audit", age="2 days")
    assert measure_reads("tuples_returned", prune_tasks, declaration) < 3000
    assert app.inspector.count() == 20_000


def test_pruning_scans_dead_rows_only_once(measure_reads, app, url, seed):
    seed(5_000, "completed", age="2 days")
    seed(10, "completed")
    with psycopg.connect(build_conninfo(url)) as reader:
        reader.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        reader.execute("SELECT 1")
        prune_tasks(app.db, RetentionDeclaration(Retention()))
        assert (
            5_000
            < measure_reads("tuples_returned", prune_tasks, RetentionDeclaration(Retention()))
            < 5_500
        )


def test_listing_limits_reads_a_bounded_number_of_rows(measure_reads, app, sql):
    job = app.task(name="job", limit=[Limit("{key}", rate=1), Limit("all", rate=1)])(lambda key: 0)
    app.inspector.list_limits()  # caches plans that were made for an empty table
    app.enqueue_many(map(job.bind, [*["a"] * 3000, *(f"b{n}" for n in range(1000))]))
    advance(app, 0)
    sql("VACUUM {schema}.tasks")
    assert 0 < measure_reads("tuples_returned", select_limit_keys, "limit:", 10) < 100
    for key in ("limit:a", "limit:all"):
        assert 0 < measure_reads("tuples_returned", select_limit_counts, [key], 50) < 500


@pytest.mark.parametrize("is_analyzed", [False, True])
def test_a_pause_reads_only_the_admitted_tasks(measure_reads, app, sql, is_analyzed):
    job = app.task(name="job", limit=Limit("api", concurrency=100))(lambda: None)
    app.enqueue_many([job.bind()] * 3000)
    advance(app, 0)
    if is_analyzed:
        sql("ANALYZE {schema}.tasks")
    outcomes = [Deferred(60, "limit:api")]
    assert measure_reads("tuples_returned", store_deferral_pauses, outcomes) < 1000
    assert app.inspector.count(state="blocked") == 3000
