"""What cancelling, reviving, pruning and keys do to parents and children."""

import inspect
import sys
from collections import Counter
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import pytest

from pgtasks import ChildFailed, Limit, Retention, SkipRetry, current
from tests.support.flow import (
    TIMEOUT_SECONDS,
    ConcurrencyTracker,
    get_results,
    list_nonempty_tables,
    run_workers,
    wait_for_children,
    wait_for_state,
)
from tests.support.running import run_burst_worker
from tests.support.waiting import wait_until


@pytest.fixture
def echo(app):
    @app.task(name="echo")
    def echo(value: int) -> int:
        return value

    return echo


@pytest.fixture
def gather(app):
    """Return a function that enqueues a parent, which returns each call's result or reason."""
    child_calls = []

    @app.task
    def parent(index: int) -> list[int | str]:
        results = current().gather("all", child_calls[index], return_exceptions=True)
        return [result.reason if isinstance(result, ChildFailed) else result for result in results]

    def enqueue(*calls, **options):
        child_calls.append(calls)
        return parent.using(**options).enqueue(len(child_calls) - 1)

    return enqueue


@pytest.fixture
def spawn_descendants(app, echo):
    """A task with `depth` + 1 levels of descendants. The last is in the queue "leaves"."""

    @app.task
    def spawn_descendants(depth: int) -> int:
        child_call = (
            spawn_descendants.bind(depth - 1) if depth else echo.using(queue="leaves").bind(0)
        )
        return current().child("below", child_call) + 1

    return spawn_descendants


@contextmanager
def limit_recursion(frame_count):
    original_limit = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + frame_count)
    try:
        yield
    finally:
        sys.setrecursionlimit(original_limit)


@pytest.mark.parametrize(
    ("action", "reason"), [("cancel", "cancelled"), ("archive", "manual"), ("delete", "deleted")]
)
def test_finalizing_the_last_child_makes_its_parent_ready(app, gather, echo, action, reason):
    parent = gather(echo.bind(1), echo.using(queue="unserved").bind(2))
    run_burst_worker(app, "default")
    assert getattr(app.inspector, action)(queue="unserved") == 1
    assert parent.info().state == "pending"
    run_burst_worker(app)
    assert parent.result(0) == [1, reason]


def test_a_child_that_expires_makes_its_parent_ready(app, gather, echo):
    past = datetime.now(UTC) - timedelta(hours=1)
    parent = gather(echo.using(queue="unserved", deadline=past).bind(1))
    run_burst_worker(app, "default")
    assert parent.result(0) == ["expired"]


def test_cancelling_a_parent_cancels_its_unfinished_descendants(
    app, gather, echo, spawn_descendants
):
    @app.task
    def wait_for_cancellation() -> int:
        wait_until(lambda: current().cancelled)
        return 0

    parent = gather(echo.bind(1), wait_for_cancellation.bind(), spawn_descendants.bind(1))
    with app.worker("default"):
        wait_until(lambda: app.inspector.count(queue="leaves") and parent.info().awaiting == 2)
        assert parent.cancel()
        wait_until(lambda: not app.inspector.count(state="active"))
    tree = app.inspector.tree(parent.id)
    assert [child.state for child in tree.children] == ["completed", "cancelled", "cancelled"]
    assert tree.children[2].children[0].children[0].state == "cancelled"
    assert app.inspector.count(state="cancelled") == 5


def test_a_workflow_tree_deeper_than_the_stack_is_cancelled_and_revived(app, spawn_descendants):
    root = spawn_descendants.enqueue(45)
    run_burst_worker(app, "default")
    inspector = app.inspector
    with limit_recursion(45):
        root.cancel()
        cancelled = inspector.count(state="cancelled")
        inspector.run(id=root.id)
    assert cancelled == 47
    run_burst_worker(app)
    assert root.result(0) == 46


@pytest.fixture
def flaky_task(app):
    """A task that fails its first run for an odd `number`, and counts its runs."""

    @app.task
    def flaky_task(number: int) -> int:
        flaky_task.runs[number] += 1
        if number % 2 and flaky_task.runs[number] == 1:
            raise SkipRetry("odd")
        return number

    flaky_task.runs = Counter()
    return flaky_task


def test_reviving_a_failed_parent_reruns_only_the_children_that_failed(app, flaky_task):
    @app.task
    def parent() -> list[int]:
        return current().gather("all", map(flaky_task.bind, range(4)))

    handle = parent.enqueue()
    run_burst_worker(app)
    _, kept, _, deleted = wait_for_children(app, handle, 4)
    app.inspector.delete(id=deleted.id)
    assert app.inspector.run(id=handle.id) == 1
    run_burst_worker(app)
    assert handle.result(0) == [0, 1, 2, 3]
    assert flaky_task.runs == {0: 1, 1: 2, 2: 1, 3: 2}
    assert app.inspector.get(kept.id).state == "completed"


def test_a_child_revived_while_its_siblings_run_is_awaited_again(app, gather, flaky_task):
    parent = gather(flaky_task.using(queue="a").bind(1), flaky_task.using(queue="b").bind(2))
    run_burst_worker(app, "default,a")
    app.inspector.run(state="archived")
    run_burst_worker(app, "default,b")
    assert parent.info().awaiting == 1
    run_burst_worker(app)
    assert parent.result(0) == [1, 2]


def test_zero_retention_keeps_an_unfinished_workflow_tree_and_then_leaves_no_rows(
    app, sql, gather, echo, flaky_task, spawn_descendants
):
    app.configure(retention=Retention(completed=0, archived=0))
    gather(
        echo.using(retention=0, unique=True).bind(1), flaky_task.bind(1), spawn_descendants.bind(1)
    )
    run_burst_worker(app, "default")
    app.inspector.maintain()
    assert app.inspector.count() == 6
    run_burst_worker(app)
    app.inspector.maintain()
    assert app.inspector.count() == 0
    assert list_nonempty_tables(sql) == []


def test_parents_await_the_unique_task_that_is_running_and_do_not_cancel_it(app, gather, release):
    @app.task(unique=True)
    def shared() -> int:
        release.wait(TIMEOUT_SECONDS)
        return current().id

    running = shared.enqueue()
    with run_workers(app, 2):
        wait_for_state(running, "active")
        cancelled, *parents = (gather(shared.bind(), shared.bind()) for _ in range(3))
        for parent in (cancelled, *parents):
            wait_for_state(parent, "blocked")
        cancelled.cancel()
        release.set()
        assert get_results(parents) == [[running.id] * 2] * 2


def test_a_unique_child_runs_again_once_its_duplicate_has_finished(app, gather, echo):
    echo.using(unique="key").enqueue(1)
    run_burst_worker(app)
    parent = gather(echo.using(unique="key").bind(2))
    run_burst_worker(app)
    assert parent.result(0) == [2]


@pytest.mark.parametrize("by_name", [False, True])
def test_a_throttled_child_returns_the_final_state_of_the_task_that_holds_its_key(
    app, gather, by_name
):
    @app.task(name="fetch", unique="{key}", throttle=3600)
    def fetch_value(key: str, value: int) -> int:
        return value

    fetch_value.enqueue("kept", 1)
    fetch_value.using(retention=0).enqueue("pruned", 1)
    run_burst_worker(app)
    bind = (lambda **args: app.call("fetch", **args)) if by_name else fetch_value.bind
    parent = gather(bind(key="kept", value=2), bind(key="pruned", value=2))
    run_burst_worker(app)
    assert parent.result(0) == [1, "deleted"]


def test_parents_racing_for_unique_children_all_get_results(app, gather, echo):
    shared = echo.using(unique=True)
    parents = [gather(*(shared.bind((n + k) % 5) for k in range(3))) for n in range(60)]
    with run_workers(app, 4):
        assert get_results(parents) == [[(n + k) % 5 for k in range(3)] for n in range(60)]


def test_a_parent_waits_for_a_key_in_an_open_transaction_without_blocking_others(
    app, caller, gather, echo
):
    connection = caller()
    echo.using(connection, unique="key").enqueue(1)
    parent = gather(echo.using(unique="key").bind(2))
    with app.worker():
        wait_for_state(parent, "active")
        assert echo.enqueue(3).result(TIMEOUT_SECONDS) == 3
        connection.rollback()
        assert parent.result(TIMEOUT_SECONDS) == [2]


def test_a_parent_follows_its_debounced_child_to_the_successor(app, gather, echo):
    parent = gather(echo.using(unique="key", debounce=3600).bind(1))
    run_burst_worker(app)
    echo.using(unique="key", debounce=0.01).enqueue(2)
    with app.worker():
        assert parent.result(TIMEOUT_SECONDS) == [2]


def test_children_respect_their_lane_and_limit(app, gather):
    gauge, order = ConcurrencyTracker(), []

    @app.task
    def child(kind: str, number: int) -> int:
        with gauge(kind):
            order.append((kind, number))
            return app.inspector.count(state="active") and number

    lane_calls = [child.using(lane="lane").bind("lane", n) for n in range(10)]
    limit_calls = [
        child.using(limit=Limit("api", concurrency=2)).bind("limit", n) for n in range(10)
    ]
    parent = gather(*lane_calls, *limit_calls)
    with run_workers(app, 3):
        assert parent.result(TIMEOUT_SECONDS) == [*range(10)] * 2
    assert [number for kind, number in order if kind == "lane"] == [*range(10)]
    assert gauge.peak["lane"] == 1
    assert gauge.peak["limit"] <= 2


def test_a_blocked_parent_keeps_its_lane_and_releases_its_limit(app, gather, echo):
    limit = Limit("api", concurrency=1)
    parent = gather(echo.using(queue="late", limit=limit).bind(1), lane="lane", limit=limit)
    lane_waiter, competitor = echo.using(lane="lane").enqueue(2), echo.using(limit=limit).enqueue(3)
    run_burst_worker(app, "default")
    assert (lane_waiter.info().blocked_on, competitor.info().state) == ("lane:lane", "completed")
    run_burst_worker(app)
    assert parent.result(0) == [1]
    assert lane_waiter.info().started_at >= parent.info().finished_at
