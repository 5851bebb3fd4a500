"""Start order: priorities, queue weights and delays."""

from collections import Counter
from datetime import timedelta

import pytest

import pgtasks
from tests.support.running import run_burst_worker, run_until_finished


@pytest.fixture
def recorded_calls():
    return []


@pytest.fixture
def record_call(app, recorded_calls):
    @app.task
    def record_call(label=None):
        recorded_calls.append(pgtasks.current().queue if label is None else label)

    return record_call


def fill_queues(app, record_call, **counts):
    for queue, count in counts.items():
        app.enqueue_many([record_call.using(queue=queue).bind()] * count)


def test_higher_priorities_start_first_and_equal_priorities_are_fifo(
    app, record_call, recorded_calls
):
    for index, priority in enumerate([0, 5, 5, 9, -1], 1):
        record_call.using(priority=priority).enqueue(index)
    run_burst_worker(app, concurrency=1)

    assert recorded_calls == [4, 2, 3, 1, 5]


def test_priority_holds_across_queues(app, record_call, recorded_calls):
    for queue, priority in [("a", 1), ("b", 2), ("a", 3), ("c", 4), ("a", 5), ("a", 6), ("b", 0)]:
        record_call.using(queue=queue, priority=priority).enqueue(priority)
    run_burst_worker(app, concurrency=1)

    assert recorded_calls == [6, 5, 4, 3, 2, 1, 0]


def test_a_queue_that_is_not_served_is_not_modified(app, record_call, recorded_calls):
    other = record_call.using(queue="Mail", priority=9).enqueue()
    before = other.info()
    fill_queues(app, record_call, mail=1)
    run_burst_worker(app, "mail")

    assert (recorded_calls, other.info()) == (["mail"], before)


@pytest.mark.parametrize(
    ("queues", "shares"),
    [("a=6,b=3,c=1", [60, 30, 10]), ("a,b,c", [33, 33, 33]), (None, [33, 33, 33])],
)
def test_full_queues_share_the_starts_by_weight(app, record_call, recorded_calls, queues, shares):
    fill_queues(app, record_call, c=600, b=600, a=600)
    run_burst_worker(app, queues)

    start_counts = Counter(recorded_calls[:800])
    assert [start_counts[queue] / 8 for queue in "abc"] == pytest.approx(shares, abs=5)
    assert len(recorded_calls) == 1800


def test_strict_order_empties_the_queues_in_turn(app, record_call, recorded_calls):
    record_call.using(queue="low", priority=9).enqueue()
    fill_queues(app, record_call, low=49, high=50, middle=50)
    run_burst_worker(app, "high,middle,low", strict=True, concurrency=1)

    assert recorded_calls == ["high"] * 50 + ["middle"] * 50 + ["low"] * 50


def test_a_delayed_task_is_scheduled_and_never_starts_early(app, record_call, recorded_calls):
    later = record_call.using(delay=timedelta(hours=1)).enqueue("later")
    soon = run_until_finished(app, record_call.using(delay=0.3).enqueue("soon"))

    assert soon.started_at >= soon.run_at == soon.created_at + timedelta(seconds=0.3)
    assert (recorded_calls, later.info().state) == (["soon"], "scheduled")


def test_a_delayed_task_starts_at_run_at_instead_of_the_next_poll(app, record_call):
    """Uses the minimum of three latencies, because CPU contention can delay any one start."""
    handles = [record_call.using(delay=1.5 + step * 0.13).enqueue() for step in range(3)]
    run_until_finished(app, handles[-1])

    latencies = [info.started_at - info.run_at for info in (h.info() for h in handles)]
    assert timedelta(0) <= min(latencies) < timedelta(milliseconds=50)


def test_an_unknown_name_uses_no_attempt_and_blocks_no_other_task(app, record_call, sql):
    other_app = pgtasks.App(app.url, schema=app.schema)
    typed = other_app.task(name="typed", priority=9)(lambda: None)
    other_app.enqueue_many([typed.bind(), other_app.call("by name")] * 100)
    other_app.close()
    registered_task = record_call.enqueue()
    run_burst_worker(app, concurrency=1)

    assert registered_task.info().state == "completed"
    assert sql(
        "SELECT state::text, deliveries, count(*) FROM {schema}.tasks WHERE id < %s GROUP BY 1, 2",
        [registered_task.id],
    ) == [("pending", 0, 200)]
