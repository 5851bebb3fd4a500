import json
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from pgtasks import Retention
from pgtasks.dao.statistics import aggregate_statistics
from pgtasks.errors import InvalidOption, QueueNotEmpty, QueueNotFound
from tests.support.running import run_burst_worker


@pytest.fixture
def record_activity(sql):
    def insert(queue="default", processed=1, samples=(), age="0", rows=1):
        sql(
            "INSERT INTO {schema}.activity (recorded_at, queue, processed, failed, samples) "
            "SELECT now() - %s::interval, %s, %s, 0, %s FROM generate_series(1, %s)",
            (age, queue, processed, json.dumps(samples), rows),
        )

    return insert


def sum_processed(points):
    return sum(point.processed for point in points)


def test_queues_count_each_state(inspector, seed):
    seed(25, queue="mail")
    seed(2, "archived", queue="mail")
    seed(1, "scheduled")
    default, mail = inspector.queues()
    assert {state: n for state, n in mail.counts.items() if n} == {"pending": 25, "archived": 2}
    assert (mail.capped, default.counts["scheduled"], default.oldest_pending_wait) == ([], 1, None)


def test_a_large_count_is_capped_and_flagged(inspector, seed):
    seed(20_001, "completed")
    seed(21)
    [queue] = inspector.queues()
    assert (queue.counts["completed"], queue.counts["pending"]) == (20_000, 21)
    assert queue.capped == ["completed"]


def test_the_oldest_wait_is_found_at_any_priority(app, inspector, seed):
    seed(priority=5, age="1 min")
    seed(priority=-5, age="1 h")
    app.call("unresolved").using(queue="named").enqueue()
    default, named = inspector.queues()
    assert 3600 <= default.oldest_pending_wait < 3700
    assert named.oldest_pending_wait >= 0


def test_the_least_recently_updated_task_is_reported(app, inspector, divide, sql):
    _, silent = divide.enqueue(1), divide.enqueue(2)
    with app.consumer() as consumer:
        consumer.claim(2)
        sql(
            "UPDATE {schema}.tasks SET updated_at = now() - '1 h'::interval WHERE id = %s",
            [silent.id],
        )
        queue = inspector.queue("default")
    assert queue.silent_task == silent.id and queue.silent_for >= 3600


def test_a_paused_queue_accepts_tasks_and_starts_none(app, inspector, divide):
    inspector.pause("mail")
    inspector.pause("mail")
    paused_task, other_task = divide.using(queue="mail").enqueue(1), divide.enqueue(1)
    run_burst_worker(app)
    assert (paused_task.info().state, other_task.info().state) == ("pending", "completed")
    assert [queue.paused for queue in inspector.queues()] == [False, True]
    with app.worker():
        inspector.resume("mail")
        assert paused_task.result(timeout=30) == 12


def test_an_unknown_queue_cannot_be_deleted_or_resumed(inspector):
    for call in (inspector.delete_queue, inspector.resume, inspector.queue):
        with pytest.raises(QueueNotFound, match="'typo'"):
            call("typo")


@pytest.mark.parametrize("state", ["pending", "scheduled", "archived"])
def test_a_queue_with_tasks_is_deleted_only_by_force(inspector, seed, list_task_ids, state):
    seed(1, state)
    seed(1, "completed")
    others = seed(queue="other")
    with pytest.raises(QueueNotEmpty, match=state):
        inspector.delete_queue("default")
    assert len(list_task_ids()) == 3
    assert inspector.delete_queue("default", force=True) == 2
    assert list_task_ids() == others


def test_force_does_not_delete_a_queue_with_an_active_task(app, inspector, divide, list_task_ids):
    divide.enqueue(1), divide.enqueue(2)
    with app.consumer() as consumer:
        consumer.claim(1)
        with pytest.raises(QueueNotEmpty, match="is running"):
            inspector.delete_queue("default", force=True)
    assert len(list_task_ids()) == 2


def test_a_deleted_queue_leaves_no_pause_or_history(app, inspector, seed, record_activity):
    seed(1, "completed")
    record_activity()
    aggregate_statistics(app.db)
    record_activity()
    inspector.pause("default")
    inspector.delete_queue("default")
    assert inspector.queues() == []
    assert sum_processed(inspector.history("default")) == 0


def test_history_counts_attempts_also_after_pruning(app, inspector, divide, list_task_ids):
    for by in (1, 2, 3, 0, 0):
        divide.enqueue(by)
    run_burst_worker(app)
    # Two days, in case midnight has passed.
    before = inspector.history("default", days=2)
    assert (sum_processed(before), sum(point.failed for point in before)) == (5, 2)
    app.configure(retention=Retention(completed=0, archived=0))
    inspector.maintain()
    assert list_task_ids() == []
    after = inspector.history("default", days=2)
    assert [(p.processed, p.failed) for p in after] == [(p.processed, p.failed) for p in before]
    [queue] = inspector.queues()
    assert (queue.processed_today, queue.failed_today) == (after[1].processed, after[1].failed)


def test_percentiles_weigh_samples_by_their_batch_and_survive_aggregation(
    app, inspector, record_activity
):
    record_activity(processed=90, samples=[[1, 0.01]], age="1 day")
    record_activity(processed=10, samples=[[60, 5], [60, 5]], age="1 day", queue="other")
    before_aggregation = inspector.history(days=3)
    aggregate_statistics(app.db)
    assert inspector.history(days=3) == before_aggregation
    [point] = [point for point in before_aggregation if point.processed]
    assert (point.wait.p50, point.wait.p95) == pytest.approx((1, 60), rel=0.05)
    assert (point.run.p50, point.run.p99) == pytest.approx((0.01, 5), rel=0.05)


def test_history_has_a_point_for_each_period(app, inspector, record_activity, sql):
    [(recorded_at,)] = sql("SELECT now() - interval '3 min'")
    for _ in range(2):
        record_activity(processed=2, age="3 min")
        # Both rounds use one time, which cannot straddle a minute boundary.
        sql("UPDATE {schema}.activity SET recorded_at = %s", [recorded_at])
        aggregate_statistics(app.db)
    points = inspector.history_by_minute("default", 10)
    assert points[-1].starts_at - points[0].starts_at == timedelta(minutes=9)
    assert sorted(point.processed for point in points) == [0] * 9 + [4]
    assert {(p.starts_at.hour, p.starts_at.utcoffset()) for p in inspector.history()} == {
        (0, timedelta())
    }
    with pytest.raises(InvalidOption, match="days must be an integer from 1 to 90"):
        inspector.history(days=91)


def test_minutes_are_kept_for_a_day_and_days_for_ninety(app, record_activity, sql):
    for age in ("23 h", "3 days", "92 days"):
        record_activity(age=age)
    aggregate_statistics(app.db)
    count_by_period = (
        "SELECT period, count(*) FROM {schema}.history WHERE queue = 'default' GROUP BY 1"
    )
    assert dict(sql(count_by_period)) == {"minute": 1, "day": 2}


def test_concurrent_aggregation_counts_everything_once(app, inspector, record_activity, sql):
    record_activity(rows=12_000)

    def aggregate_and_read(_):
        while aggregate_statistics(app.db):
            assert sum_processed(inspector.history()) == 12_000

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(aggregate_and_read, range(3)))
    inspector.maintain()
    assert sql("SELECT count(*) FROM {schema}.activity") == [(0,)]
    assert sum_processed(inspector.history("default")) == 12_000


def test_an_idle_aggregation_is_one_statement(app, statements):
    assert not aggregate_statistics(app.db)
    assert len(statements) == 1
