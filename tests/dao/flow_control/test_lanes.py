import random
import time
from collections import defaultdict
from datetime import UTC, datetime, timedelta

import pytest

from pgtasks import Constant, Defer, Limit, Retention, current
from tests.support.flow import (
    TIMEOUT_SECONDS,
    ConcurrencyTracker,
    get_results,
    list_nonempty_tables,
    run_workers,
    wait_for_state,
)
from tests.support.running import run_burst_worker
from tests.support.waiting import wait_until


@pytest.fixture
def executed():
    return []


@pytest.fixture
def post_entry(app, executed):
    @app.task(name="post", lane="account:{account}", backoff=Constant(3600))
    def post_entry(number: int, account: int = 1) -> None:
        if number < 0:
            raise RuntimeError("negative")
        executed.append(number)

    return post_entry


def test_a_hundred_lanes_on_four_workers_run_one_at_a_time_and_in_order(app, sql, caller):
    gauge, starts, random_generator = ConcurrencyTracker(), defaultdict(list), random.Random(6)

    @app.task(lane="{lane}", backoff=Constant(0.001))
    def run_job(lane: int, number: int, failure_kind: int) -> None:
        with gauge(lane):
            starts[lane].append(number)
            time.sleep(0.005)  # long enough for two tasks that start together to overlap
            if current().deliveries == 1 and failure_kind < 2:
                raise Defer(0.001) if failure_kind else RuntimeError("once")

    connection = caller()
    with run_workers(app, 4):
        # The tasks of a lane are adjacent in the queue, so only the lane keeps them apart.
        for numbers in [(0, 1), (2, 3, 4)]:
            calls = [
                run_job.bind(lane, number, random_generator.randrange(10))
                for lane in range(100)
                for number in numbers
            ]
            app.enqueue_many(calls, connection)
            connection.commit()
        wait_until(lambda: app.inspector.count(state="completed") == 500, TIMEOUT_SECONDS)
        wait_until(lambda: not list_nonempty_tables(sql))
    assert set(gauge.peak.values()) == {1}
    assert all(numbers == sorted(numbers) for numbers in starts.values())
    assert sum(map(len, starts.values())) > 500


def test_a_lane_spans_names_and_queues_and_ignores_priority(app, post_entry, executed):
    @app.task
    def audit_account(number: int) -> None:
        executed.append(number)

    post_entry.enqueue(1)
    audit_account.using(lane="account:1", queue="audits", priority=9).enqueue(2)
    post_entry.using(priority=5).enqueue(3)
    run_burst_worker(app)
    assert executed == [1, 2, 3]


def test_tasks_that_are_uncommitted_or_not_due_do_not_hold_a_lane(
    app, caller, post_entry, executed
):
    connection = caller()
    post_entry.using(connection).enqueue(1)
    post_entry.using(delay=3600).enqueue(2)
    post_entry.enqueue(3)
    run_burst_worker(app)
    connection.commit()
    run_burst_worker(app)
    assert executed == [3, 1]


@pytest.mark.parametrize("action", ["cancel", "archive", "delete", "expire"])
def test_a_retrying_head_holds_its_lane_until_it_ends(app, sql, post_entry, executed, action):
    head = post_entry.enqueue(-1)
    app.enqueue_many([post_entry.bind(1), post_entry.bind(2, account=2)])
    run_burst_worker(app)
    assert (head.info().state, executed) == ("retry", [2])
    if action == "expire":
        app.inspector.update(head.id, deadline=datetime.now(UTC) - timedelta(hours=1))
    else:
        getattr(app.inspector, action)(id=head.id)
    run_burst_worker(app)
    assert executed == [2, 1]
    assert list_nonempty_tables(sql) == []


def test_a_revived_task_waits_for_the_head_that_replaced_it(app, post_entry, executed):
    first, head = app.enqueue_many([post_entry.bind(1), post_entry.bind(-1)])
    first.cancel()
    run_burst_worker(app)
    app.inspector.run(id=first.id)
    run_burst_worker(app)
    assert first.info().blocked_on == "lane:account:1"
    head.cancel()
    run_burst_worker(app)
    assert executed == [1]


def test_calls_by_name_and_in_sql_keep_their_order_in_the_declared_lane(
    app, sql, post_entry, executed
):
    app.configure(retention=Retention(completed=0))
    for number in range(0, 12, 3):
        app.call("post", number=number).enqueue()
        sql("SELECT {schema}.enqueue('post', json_build_object('number', %s))", [number + 1])
        post_entry.enqueue(number + 2)
    with run_workers(app, 2):
        wait_until(
            lambda: not list_nonempty_tables(sql, ["tasks", "gates", "key_holders", "knocks"])
        )
    assert executed == list(range(12))


def test_debounce_lane_and_limit_apply_in_that_order(app, sql, release, executed):
    @app.task
    def blocking_task() -> None:
        release.wait(TIMEOUT_SECONDS)

    limit = Limit("api", concurrency=1)

    @app.task(unique="key", debounce=0.01, lane="lane", limit=limit)
    def sync_account(number: int) -> None:
        executed.append(number)

    in_lane = blocking_task.using(lane="lane", queue="unserved").enqueue()
    under_limit = blocking_task.using(limit=limit).enqueue()
    replaced, latest = app.enqueue_many([sync_account.bind(1), sync_account.bind(2)])
    with run_workers(app, 2, "default"):
        wait_for_state(under_limit, "active")
        wait_until(lambda: latest.info().blocked_on == "lane:lane")
        in_lane.cancel()
        wait_until(lambda: latest.info().blocked_on == "limit:api")
        release.set()
        get_results([replaced, latest])
        wait_until(lambda: not list_nonempty_tables(sql, ["gates", "key_holders", "knocks"]))
    assert executed == [2]
