"""A limit that several fair keys share admits them by weight."""

import json
from collections import Counter
from contextlib import nullcontext

import pytest

from pgtasks import Limit
from pgtasks.dao.flow_control.admission import process_admission_requests
from pgtasks.dao.tasks.finalize import store_outcomes
from pgtasks.model.outcomes import NO_RESULT
from pgtasks.runtime.claim_policy import ClaimPolicy
from pgtasks.runtime.settings import WorkerSettings
from tests.dao.test_plans import count_buffers_read
from tests.support.fairness import (
    BACKLOG_SIZE,
    assert_new_tenants_start_soon,
    declare_job,
    enqueue_backlogs,
    hold_snapshot,
)

PER_TENANT = Limit("tenant:{tenant}", concurrency=100)


def run_tasks(app, count):
    """Admit, claim and complete tasks until `count` have run. Return them in start order."""
    policy, tasks = ClaimPolicy(app.db, 1, WorkerSettings(), None), []
    for _ in range(10 * count):
        process_admission_requests(app.db)
        policy.scan_queues()
        for task in (claimed := policy.claim(100)):
            task.outcome = NO_RESULT
        store_outcomes(app.db, claimed)
        if len(tasks := tasks + claimed) >= count:
            return tasks[:count]
    pytest.fail(f"only {len(tasks)} of {count} tasks have run")


def count_keys(tasks):
    return Counter(task.fair_key for task in tasks)


@pytest.mark.parametrize(("other_limits", "has_old_snapshot"), [([], True), ([PER_TENANT], False)])
def test_a_backlog_does_not_delay_other_tenants(app, url, other_limits, has_old_snapshot):
    starts = []
    job = declare_job(app, starts, limit=[*other_limits, Limit("shared", concurrency=20)])
    with hold_snapshot(url) if has_old_snapshot else nullcontext():
        assert_new_tenants_start_soon(app, job, starts)


@pytest.mark.parametrize(
    ("weights", "concurrency", "other_limits"),
    [
        ((3, 1), 1, []),
        ((3, 1), 10, []),
        ((0.3, 0.1), 3, []),
        ((3, 1), 1, [PER_TENANT]),
        ((3, 1), 10, [PER_TENANT]),
    ],
)
def test_keys_share_a_limit_by_weight_and_in_fifo_order(app, weights, concurrency, other_limits):
    job = declare_job(app, [], limit=[*other_limits, Limit("shared", concurrency=concurrency)])
    for key, weight in zip("ab", weights, strict=True):
        app.inspector.set_fair_weight(key, weight)
    enqueue_backlogs(app, job, b=200, a=200)
    count = 30 + 10 * concurrency
    tasks = run_tasks(app, count)

    assert count_keys(tasks)["a"] / count == pytest.approx(0.75, abs=0.05)
    for key, key_count in count_keys(tasks).items():
        indexes = [json.loads(task.args)["index"] for task in tasks if task.fair_key == key]
        assert indexes == list(range(key_count))


def test_priority_comes_first_and_other_names_and_unkeyed_tasks_share(app):
    limit = Limit("shared", concurrency=3)
    job = declare_job(app, [], limit=limit)
    other = app.task(name="other", limit=limit, fair_key="b")(lambda tenant, index: None)
    enqueue_backlogs(app, job.using(fair_key=None), unkeyed=20)
    enqueue_backlogs(app, job, a=20)
    enqueue_backlogs(app, other, b=20)
    enqueue_backlogs(app, job.using(priority=1), urgent=6)
    with app.consumer() as consumer:  # A consumer serves both names.
        consumer.next_due()
        tasks = run_tasks(app, 24)

    assert count_keys(tasks[:6]) == {"urgent": 6}
    assert count_keys(tasks[6:]) == {None: 6, "a": 6, "b": 6}


def test_a_round_reaches_every_key_past_a_run_of_low_weights(app):
    job = declare_job(app, [], limit=Limit("shared", concurrency=2))
    keys = [f"key {index:02}" for index in range(30)]
    for key in keys[5:25]:
        app.inspector.set_fair_weight(key, 0.001)
    enqueue_backlogs(app, job, **dict.fromkeys(keys, 10))
    counts = count_keys(run_tasks(app, 48))

    assert {counts[key] for key in keys[:5] + keys[25:]} <= {3, 4, 5}


def test_more_tenants_with_their_own_limits_than_one_admission_reads_all_start(app):
    job = declare_job(app, [], limit=[PER_TENANT, Limit("shared", concurrency=20)])
    enqueue_backlogs(app, job, large=500)
    enqueue_backlogs(app, job, **{f"tenant {index}": 1 for index in range(100)})

    assert len(count_keys(run_tasks(app, 200))) == 101


def test_the_cost_of_an_admission_does_not_grow_with_the_backlog_or_the_keys(app, sql):
    sql("ALTER TABLE {schema}.tasks SET (autovacuum_enabled = off)")
    job = declare_job(app, [], limit=Limit("shared", concurrency=5))

    def measure_admission():
        run_tasks(app, 10)
        with app.db.transaction() as tx:
            before = count_buffers_read(tx)
            assert process_admission_requests(tx) == {"default"}
            return count_buffers_read(tx) - before

    enqueue_backlogs(app, job, **{f"key {index}": 50 for index in range(20)})
    initial_cost = measure_admission()
    enqueue_backlogs(app, job, **{"key 0": BACKLOG_SIZE})
    enqueue_backlogs(app, job, **{f"user {index}": 2 for index in range(BACKLOG_SIZE)})

    assert measure_admission() < 1.6 * initial_cost
