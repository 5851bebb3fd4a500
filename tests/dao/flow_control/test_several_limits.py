"""Lists of limits, costs, overrides and pauses."""

import time

import pytest

from pgtasks import DeadLetter, InvalidOption, Limit, current
from pgtasks.dao.flow_control import overrides
from pgtasks.testing import advance, drain
from tests.support.flow import (
    ADMISSION_TABLES,
    ConcurrencyTracker,
    list_nonempty_tables,
    run_workers,
)
from tests.support.running import run_burst_worker
from tests.support.waiting import wait_until

TENANT_LIMIT = Limit("tenant:{tenant}", concurrency=2)
BOTH_ORDERS = pytest.mark.parametrize("step", [1, -1], ids=["tenant first", "shared first"])


@pytest.fixture
def job(app):
    return app.task(name="job")(lambda: None)


@pytest.fixture
def get_states(app):
    """Return a function that runs admission, and returns each task's blocking key or state."""

    def get_states(*handles):
        advance(app, 0)
        return [(info := handle.info()).blocked_on or info.state for handle in handles]

    return get_states


def test_a_refused_task_holds_nothing_and_waits_at_the_limit_that_refused(job, get_states):
    first, second = Limit("first", concurrency=1), Limit("second", concurrency=1)
    holder = job.using(limit=second).enqueue()
    both = job.using(limit=[first, second]).enqueue()
    other = job.using(limit=first).enqueue()
    assert get_states(holder, both, other) == ["pending", "limit:second", "pending"]
    holder.cancel()
    assert get_states(both) == ["limit:first"]
    other.cancel()
    assert get_states(both) == ["pending"]
    later = [job.using(limit=limit).enqueue() for limit in (first, second)]
    assert get_states(*later) == ["limit:first", "limit:second"]


@BOTH_ORDERS
def test_no_limit_is_exceeded_on_four_workers(app, sql, step):
    gauge = ConcurrencyTracker()

    @app.task(limit=[TENANT_LIMIT, Limit("shared", concurrency=5)][::step])
    def deliver(tenant: int) -> None:
        with gauge(tenant), gauge("shared"):
            time.sleep(0.005)

    with run_workers(app, 4):
        app.enqueue_many(deliver.bind(number // 20) for number in range(80))
        wait_until(lambda: app.inspector.count(state="completed") == 80)
        wait_until(lambda: not list_nonempty_tables(sql, ADMISSION_TABLES))
    assert gauge.peak.pop("shared") <= 5
    assert max(gauge.peak.values()) <= 2


@BOTH_ORDERS
def test_a_full_tenant_delays_no_other_and_its_backlog_is_not_rewritten(app, sql, get_states, step):
    limits = [TENANT_LIMIT, Limit("shared", concurrency=1000)][::step]
    deliver = app.task(name="deliver", limit=limits)(lambda tenant: None)
    app.enqueue_many([deliver.bind("large")] * 2000)
    assert get_states(deliver.enqueue("small")) == ["pending"]
    assert sql("SELECT count(*) FROM {schema}.tasks WHERE updated_at > created_at")[0][0] < 20


def test_a_shared_limit_serves_more_tenants_than_one_admission_lists(app):
    limits = [Limit("shared", concurrency=1000), TENANT_LIMIT]
    deliver = app.task(name="deliver", limit=limits)(lambda tenant: None)
    app.enqueue_many(deliver.bind(number % 90) for number in range(450))
    advance(app, 0)
    assert app.inspector.count(state="pending") == 180
    run_burst_worker(app)
    assert app.inspector.count(state="completed") == 450


@pytest.mark.parametrize("has_tenant_limit", [False, True])
def test_cheap_tasks_do_not_overtake_a_costly_one(app, get_states, has_tenant_limit):
    limits = [TENANT_LIMIT] * has_tenant_limit + [Limit("gpu", concurrency=4, cost="{size}")]
    train = app.task(name="train", limit=limits)(lambda tenant, size: None)
    first, costly = train.enqueue("a", 1), train.enqueue("b", 4)
    assert get_states(first, costly) == ["pending", "limit:gpu"]
    cheap = train.enqueue("c", 1)
    assert get_states(cheap) == ["limit:gpu"]
    first.cancel()
    assert get_states(costly, cheap) == ["pending", "limit:gpu"]


def test_a_cost_counts_against_the_rate_for_every_kind_of_enqueue(app, sql):
    @app.task(name="ask", limit=[TENANT_LIMIT, Limit("llm", rate=100, per=60, cost="{tokens}")])
    def ask(tenant: str = "a", tokens: int = 40) -> None: ...

    @app.task
    def parent() -> None:
        current().child("ask", ask.bind(tokens=70))

    ask.enqueue(tokens=60)
    app.call("ask", tokens=50).enqueue()
    sql("SELECT {schema}.enqueue('ask')")
    parent.enqueue()
    drain(app)
    rows = sql("""
        SELECT costs[2], date_part('epoch', started_at) FROM {schema}.tasks
        WHERE name = 'ask' AND state = 'completed'
    """)
    assert sorted(cost for cost, _ in rows) == [40, 50, 60, 70]
    for _, window_start in rows:
        assert sum(cost for cost, start in rows if 0 <= start - window_start < 60) <= 100


def test_invalid_limits_are_refused_with_the_value(app, job):
    limits = [Limit("{a}", rate=10, cost="{cost}"), Limit("{b}", concurrency=1)]
    task = app.task(name="task", limit=limits)(lambda a, b, cost: None)
    for operation, message in [
        (lambda: Limit("api", concurrency=2, cost=3), "cost of 3 exceeds concurrency=2"),
        (lambda: Limit("api", rate=2, cost=0), "Limit.cost.*0"),
        (lambda: Limit("api", rate=2, cost="tokens"), "template.*'tokens'"),
        (lambda: job.using(limit=[Limit("api", 1), Limit("api", rate=1)]), "'api' twice"),
        (lambda: job.using(limit=["api"]), "must be like Limit"),
        (lambda: app.task(limit=Limit("api", 1, cost="{size}"))(lambda: None), "not a parameter"),
        (lambda: task.enqueue("x", "y", 11), "cost of 11 exceeds rate=10"),
        (lambda: task.enqueue("x", "y", 1.5), "positive integer, not '1.5'"),
        (lambda: task.enqueue("x", "x", 1), "two limits render the key 'x'"),
    ]:
        with pytest.raises(InvalidOption, match=message):
            operation()
    assert app.inspector.count() == 0


def test_a_call_by_name_with_a_cost_above_the_capacity_is_archived(app):
    letters = []

    @app.task
    def record_letter(letter: DeadLetter) -> None:
        letters.append(letter.reason)

    limit = Limit("llm", rate=10, cost="{tokens}")
    app.task(name="ask", limit=limit, dead_letter=record_letter)(lambda tokens: tokens)
    refused, accepted = app.enqueue_many(app.call("ask", tokens=tokens) for tokens in (11, 10))
    run_burst_worker(app)
    assert "cost of 11 exceeds rate=10" in refused.info().errors[0].message
    assert (refused.info().state, accepted.result(0), letters) == (
        "archived",
        10,
        ["bad_arguments"],
    )


def test_an_override_applies_to_the_backlog_and_beats_newer_tasks(app, job, get_states):
    limited = job.using(limit=Limit("api", concurrency=2))
    handles = app.enqueue_many([limited.bind()] * 4)
    assert get_states(*handles).count("pending") == 2
    overrides.set_limit(app.db, "api", concurrency=1)
    handles.append(limited.enqueue())
    assert get_states(*handles) == ["pending"] + ["limit:api"] * 4
    overrides.set_limit(app.db, "api", concurrency=4)
    assert get_states(*handles).count("pending") == 4
    assert overrides.reset_limit(app.db, "api")
    assert get_states(*handles).count("pending") == 2
    assert overrides.select_override(app.db, "api") is None


def test_a_cost_above_a_lowered_limit_runs_alone(app, job, get_states):
    overrides.set_limit(app.db, "api", concurrency=2)
    handles = app.enqueue_many([job.using(limit=Limit("api", concurrency=9, cost=3)).bind()] * 2)
    assert get_states(*handles) == ["pending", "limit:api"]


@pytest.mark.parametrize("duration", [None, 60])
def test_a_pause_stops_admitted_tasks_and_frees_their_other_limits(
    app, sql, job, get_states, duration
):
    other_limit = Limit("other", concurrency=1)
    paused = job.using(limit=[other_limit, Limit("api", concurrency=1)]).enqueue()
    other = job.using(limit=other_limit).enqueue()
    assert get_states(paused, other) == ["pending", "limit:other"]
    overrides.pause_limit(app.db, "api", duration)
    overrides.pause_limit(app.db, "api", 0)
    run_burst_worker(app)
    assert get_states(paused, other) == ["limit:api", "completed"]
    if duration is None:
        assert overrides.resume_limit(app.db, "api")
    drain(app)
    assert paused.info().state == "completed"
    assert list_nonempty_tables(sql, [*ADMISSION_TABLES, "limit_overrides"]) == []


def test_the_slots_of_tasks_deleted_in_sql_are_reused(app, sql, job):
    limited = job.using(limit=Limit("api", concurrency=30))
    app.enqueue_many([limited.bind()] * 30)
    advance(app, 0)
    sql("DELETE FROM {schema}.tasks")
    app.enqueue_many([limited.bind()] * 40)
    for _ in range(3):
        advance(app, 1)
    assert app.inspector.count(state="pending") == 30
