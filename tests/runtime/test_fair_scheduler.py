"""Fair keys at the claim: shares, order and cost."""

import json
from collections import Counter
from contextlib import closing, nullcontext

import pytest
from msgspec.structs import replace

from pgtasks import testing
from pgtasks.dao.tasks.finalize import store_outcomes
from pgtasks.db.session import Session
from pgtasks.model.outcomes import NO_RESULT, NOT_STARTED
from pgtasks.runtime import fair_scheduler
from pgtasks.runtime.claim_policy import ClaimPolicy
from pgtasks.runtime.service import ScanThrottle
from pgtasks.runtime.settings import WorkerSettings
from tests.dao.test_plans import count_buffers_read
from tests.support.fairness import (
    BACKLOG_SIZE,
    assert_new_tenants_start_soon,
    declare_job,
    enqueue_backlogs,
    hold_snapshot,
)
from tests.support.flow import run_workers
from tests.support.running import run_burst_worker
from tests.support.triggers import create_trigger
from tests.support.waiting import wait_until


@pytest.fixture
def starts():
    return []


@pytest.fixture
def job(app, starts):
    return declare_job(app, starts)


@pytest.fixture
def policy(app, monkeypatch):
    # A worker decides this by how long its last scan took.
    monkeypatch.setattr(ScanThrottle, "is_due", True)
    return ClaimPolicy(app.db, 1, WorkerSettings(), ["job"])


def claim_tasks(policy, total, claim_size=1):
    tasks = []
    while len(tasks) < total:
        policy.scan_queues()
        claimed = policy.claim(min(claim_size, total - len(tasks)))
        assert claimed
        tasks += claimed
    return tasks


def count_keys(tasks):
    return Counter(task.fair_key for task in tasks)


@pytest.mark.parametrize("has_old_snapshot", [False, True])
def test_a_backlog_does_not_delay_other_tenants(app, url, job, starts, has_old_snapshot):
    with hold_snapshot(url) if has_old_snapshot else nullcontext():
        assert_new_tenants_start_soon(app, job, starts)


@pytest.mark.parametrize("worker_count", [1, 3])
def test_workers_share_the_starts_by_weight(app, job, starts, worker_count):
    app.inspector.set_fair_weight("gold", 3)
    enqueue_backlogs(app, job, free=1200, gold=1200)
    with run_workers(app, worker_count):
        wait_until(lambda: len(starts) >= 1000)

    assert starts[:1000].count("gold") / 10 == pytest.approx(75, abs=5)


@pytest.mark.parametrize("claim_size", [1, 7, 200])
@pytest.mark.parametrize("weights", [(3, 1), (1, 1 / 3), (0.003, 0.001), (900, 300)])
def test_claims_follow_the_weights_and_are_fifo_within_a_key(app, job, policy, claim_size, weights):
    for key, weight in zip("ab", weights, strict=True):
        app.inspector.set_fair_weight(key, weight)
    enqueue_backlogs(app, job, b=100, a=100)
    tasks = claim_tasks(policy, 80, claim_size)

    assert count_keys(tasks)["a"] == pytest.approx(60, abs=2)
    for key, count in count_keys(tasks).items():
        indexes = [json.loads(task.args)["index"] for task in tasks if task.fair_key == key]
        assert indexes == list(range(count))


def test_a_new_weight_applies_to_the_backlog(app, job, policy):
    app.inspector.set_fair_weight("a", 0.001)
    enqueue_backlogs(app, job, a=100, b=100)
    assert count_keys(claim_tasks(policy, 20, 5))["a"] <= 1
    app.inspector.set_fair_weight("a", 4)

    assert count_keys(claim_tasks(policy, 50, 5))["a"] == pytest.approx(40, abs=2)


def test_tasks_without_a_key_count_as_one_key(app, job, policy):
    enqueue_backlogs(app, job.using(fair_key=None), x=50, y=50)
    enqueue_backlogs(app, job, a=50, b=50)

    assert count_keys(claim_tasks(policy, 60, 6)) == {None: 20, "a": 20, "b": 20}


def test_a_key_that_is_alone_gets_every_slot(app, job, policy):
    app.inspector.set_fair_weight("a", 0.001)
    enqueue_backlogs(app, job, a=60)

    assert len(policy.claim(50)) == 50


def test_a_stream_of_new_keys_does_not_starve_a_backlog(app, job, policy):
    enqueue_backlogs(app, job, old=50)
    tasks = []
    for index in range(60):
        job.enqueue(f"user {index}")
        tasks += claim_tasks(policy, 1)

    assert count_keys(tasks[30:])["old"] >= 2


def test_keys_beyond_those_that_a_worker_remembers_get_their_share(app, job, policy, monkeypatch):
    monkeypatch.setattr(fair_scheduler, "_MAX_GROUPS", 5)
    enqueue_backlogs(app, job, **{f"key {index}": 20 for index in range(30)})
    claim_tasks(policy, 60, 4)  # The keys that are listed first get a head start.
    counts = count_keys(claim_tasks(policy, 300, 4))

    assert len(counts) == 30
    assert max(counts.values()) - min(counts.values()) <= 2


def test_priorities_hold_between_tasks_with_and_without_keys(app, job, starts):
    for priority in range(6):
        options = {"fair_key": None} if priority % 2 else {"fair_key": "ab"[priority > 2]}
        queue = "other" if priority in (2, 3) else "default"
        enqueue_backlogs(
            app, job.using(queue=queue, priority=priority, **options), **{str(priority): 5}
        )
    run_burst_worker(app, concurrency=1)

    assert starts == sorted("012345" * 5, reverse=True)


def test_a_claim_of_tasks_without_a_key_ends_before_a_lower_priority_with_keys(app, job, policy):
    enqueue_backlogs(app, job.using(fair_key=None, priority=1), urgent=2)
    enqueue_backlogs(app, job, a=20, b=20)

    assert count_keys(claim_tasks(policy, 12, 12)) == {None: 2, "a": 5, "b": 5}


def test_queue_weights_hold(app, job, starts):
    enqueue_backlogs(app, job.using(queue="heavy"), a=400, b=400)
    enqueue_backlogs(app, job.using(queue="light", fair_key=None), c=400)
    run_burst_worker(app, "heavy=4,light=1")

    assert [starts[:600].count(key) / 6 for key in "abc"] == pytest.approx([40, 40, 20], abs=5)


def test_strict_order_holds(app, job, starts):
    enqueue_backlogs(app, job.using(queue="low"), a=10, b=10)
    enqueue_backlogs(app, job.using(queue="high"), c=10, d=10)
    run_burst_worker(app, "high,low", strict=True, concurrency=1)

    assert (set(starts[:20]), set(starts[20:])) == ({"c", "d"}, {"a", "b"})


@pytest.mark.parametrize("locked_key", [None, "locked"])
@pytest.mark.parametrize("other_key", [None, "other"])
def test_a_locked_task_does_not_hold_up_a_lower_priority(
    app, schema, job, policy, caller, locked_key, other_key
):
    locked = job.using(priority=1, fair_key=locked_key).enqueue("locked")
    other = job.using(fair_key=other_key).enqueue("other")
    with caller() as connection:
        connection.execute(f"SELECT FROM {schema}.tasks WHERE id = %s FOR UPDATE", [locked.id])

        assert [task.id for task in policy.claim(1)] == [other.id]
        assert policy.claim(1) == []


def test_a_task_that_cannot_be_claimed_does_not_hold_up_its_key(app, sql, job, starts):
    refused = job.enqueue("a")
    enqueue_backlogs(app, job, a=3, b=3)
    create_trigger(sql, "UPDATE", f"NEW.id = {refused.id}")
    testing.drain(app)

    assert sorted(starts) == list("aaabbb")


def test_a_task_that_a_trigger_omits_does_not_hold_up_its_key(app, sql, job, policy):
    omitted = job.enqueue("a")
    enqueue_backlogs(app, job, a=3, b=20)
    create_trigger(sql, "UPDATE", f"NEW.id = {omitted.id}", "RETURN NULL")

    assert count_keys(claim_tasks(policy, 15))["a"] == 3


def test_a_released_task_is_the_next_of_its_key(app, job, policy):
    enqueue_backlogs(app, job, a=10, b=10)
    released = next(task for task in claim_tasks(policy, 6, 6) if task.fair_key == "b")
    store_outcomes(app.db, [replace(released, outcome=NOT_STARTED)])

    assert released.id in [task.id for task in claim_tasks(policy, 2)]


def test_a_key_whose_tasks_cannot_be_prefetched_keeps_its_share(app, job, policy):
    enqueue_backlogs(app, job.using(max_attempts=1), once=50)
    enqueue_backlogs(app, job, other=200)
    claims = [policy.claim(1, 5) for _ in range(30)]
    counts = count_keys(task for tasks in claims for task in tasks)

    assert all(task.fair_key == "other" for tasks in claims for task in tasks[1:])
    assert counts["once"] == pytest.approx(counts["other"], abs=4)


def test_a_paused_queue_and_unknown_names_are_not_claimed(app, job, policy, monkeypatch):
    unknown = app.task(name="unknown", fair_key="z")(lambda: None)
    unknown.enqueue()
    enqueue_backlogs(app, job, a=2)
    assert count_keys(policy.claim(1)) == {"a": 1}
    monkeypatch.setattr(ScanThrottle, "is_due", False)
    app.inspector.pause("default")
    assert policy.claim(5) == []
    app.inspector.resume("default")

    assert count_keys(claim_tasks(policy, 1, 5)) == {"a": 1}
    assert policy.claim(5) == []


def test_drain_and_consumers_alternate_between_keys(app, job, starts):
    enqueue_backlogs(app, job, a=20, b=5)
    testing.drain(app)
    assert starts[:12].count("b") == 5

    enqueue_backlogs(app, job, a=20, b=5)
    with app.consumer() as consumer:
        assert consumer.next_due() is not None
        tenants = [delivery.args["tenant"] for delivery in consumer.claim(10)]
    assert Counter(tenants) == {"a": 5, "b": 5}


@pytest.fixture
def measure_claim(app, sql):
    """Returns the buffers that a claim of `count` tasks reads, and completes the tasks."""
    sql("ALTER TABLE {schema}.tasks SET (autovacuum_enabled = off)")
    with closing(Session(app.data_source, app.schema, notify=False, read_timeout=None)) as db:
        policy = ClaimPolicy(db, 1, WorkerSettings(), ["job"])

        def measure(count):
            with db.transaction():
                before = count_buffers_read(db)
                tasks = policy.claim(count)
                cost = count_buffers_read(db) - before
            assert len(tasks) == count
            store_outcomes(db, [replace(task, outcome=NO_RESULT) for task in tasks])
            return cost

        yield measure


def test_the_cost_of_a_claim_does_not_grow_with_the_backlog_or_the_keys(
    app, job, measure_claim, monkeypatch
):
    monkeypatch.setattr(ScanThrottle, "is_due", True)
    # Enough rows that the indexes have more than one level.
    enqueue_backlogs(app, job, **{f"key {index}": 50 for index in range(20)})
    for _ in range(5):  # Until a statement is prepared, planning reads a page of every index.
        measure_claim(10)
    initial_cost = max(measure_claim(10) for _ in range(4))
    enqueue_backlogs(app, job, **{"key 0": BACKLOG_SIZE})
    enqueue_backlogs(app, job.using(fair_key=None), plain=BACKLOG_SIZE)
    enqueue_backlogs(app, job, **{f"user {index}": 2 for index in range(BACKLOG_SIZE)})

    assert max(measure_claim(10) for _ in range(10)) < 1.6 * initial_cost


def test_claims_stay_cheap_under_an_old_snapshot(app, url, job, measure_claim, monkeypatch):
    enqueue_backlogs(app, job, a=BACKLOG_SIZE + 100, b=BACKLOG_SIZE + 100)
    with hold_snapshot(url):
        for _ in range(4):  # Until a statement is prepared, planning reads a page of every index.
            measure_claim(2)
        initial_cost = measure_claim(2)
        monkeypatch.setattr(ScanThrottle, "is_due", False)
        for _ in range(BACKLOG_SIZE // 500):
            measure_claim(1000)
        assert measure_claim(2) < 2 * initial_cost
        # A new key is found without a rescan.
        handle = job.enqueue("c")
        assert measure_claim(3) < 3 * initial_cost
        assert handle.info().state == "completed"
        # A rescan still reads the dead index entries.
        monkeypatch.setattr(ScanThrottle, "is_due", True)
        assert measure_claim(2) > 2 * initial_cost
