"""Pairs of features that no other test file combines."""

from datetime import UTC, datetime, timedelta

import psycopg
import pytest

from pgtasks import ChildFailed, DeadLetter, InvalidOption, Limit, Retention, SkipRetry, current
from pgtasks.db.urls import build_conninfo
from pgtasks.runtime.maintenance import Maintenance, Role
from pgtasks.runtime.session import WorkerSession
from pgtasks.runtime.settings import WorkerSettings
from pgtasks.testing import advance, drain
from tests.support.flow import TIMEOUT_SECONDS, list_nonempty_tables, wait_for_state
from tests.support.running import run_burst_worker
from tests.support.waiting import wait_until

SINGLE_SLOT_LIMIT = Limit("api", concurrency=1)
ADMISSION_OPTIONS = {
    "lane": {"lane": "lane"},
    "limit": {"limit": SINGLE_SLOT_LIMIT},
    "debounce": {"unique": "key", "debounce": 60},
    "all": {"lane": "lane", "limit": SINGLE_SLOT_LIMIT, "unique": "key", "debounce": 60},
}


@pytest.fixture
def executed():
    return []


@pytest.fixture
def echo(app, executed):
    @app.task(name="echo")
    def echo(value: int) -> int:
        executed.append(value)
        if value < 0:
            raise SkipRetry("negative")
        return value

    return echo


@pytest.fixture
def record_dead_letter(app, executed):
    @app.task
    def record_dead_letter(letter: DeadLetter) -> None:
        executed.append(letter.reason)

    return record_dead_letter


@pytest.mark.parametrize("timing", ["every", "after"])
def test_a_throttled_schedule_skips_ticks_and_continues(app, echo, executed, timing):
    call = echo.using(unique=True, throttle=150, retention=0).bind(1)
    app.schedule("job", call, **{timing: 60})
    for _ in range(4):
        run_burst_worker(app)
        advance(app, 61)
    assert (executed, app.inspector.schedule("job").runs) == ([1, 1], 4)


def test_a_blocked_parents_deadline_ends_its_children_and_frees_its_keys(
    app, sql, echo, record_dead_letter, executed
):
    @app.task(lane="lane", unique=True, dead_letter=record_dead_letter)
    def parent() -> None:
        current().child(
            "late",
            echo.using(queue="late", limit=SINGLE_SLOT_LIMIT, dead_letter=record_dead_letter).bind(
                1
            ),
        )

    parent.using(deadline=datetime.now(UTC) + timedelta(hours=1)).enqueue()
    echo.using(lane="lane").enqueue(2)
    drain(app, queues="default")
    advance(app, 7200)
    drain(app)
    assert set(executed) == {"expired", 2}
    assert app.inspector.count(reason="parent_ended") == 1
    assert list_nonempty_tables(sql, ["gates", "key_holders", "knocks", "unique_keys"]) == []


def test_a_parent_that_cannot_expire_yet_blocks_no_other_maintenance_job(app, url, schema, echo):
    @app.task
    def parent() -> None:
        current().child("late", echo.using(queue="late").bind(1))

    expiring = parent.enqueue()
    drain(app, queues="default")
    app.inspector.update(expiring.id, deadline=datetime(2000, 1, 1, tzinfo=UTC))
    delayed = echo.using(delay=1e-6).enqueue(2)
    with psycopg.connect(build_conninfo(url)) as other:
        other.execute(f"SELECT FROM {schema}.tasks WHERE queue = 'late' FOR KEY SHARE")
        Maintenance(WorkerSession(app, app.db, WorkerSettings()), Role.TEST).run_until_idle(1)
    assert (expiring.info().state, delayed.info().state) == ("blocked", "pending")


def test_a_childs_dead_letter_is_sent_once_and_is_outside_the_workflow_tree(
    app, echo, record_dead_letter, executed
):
    app.configure(retention=Retention(completed=0, archived=0))

    @app.task
    def parent() -> None:
        current().child("fails", echo.using(dead_letter=record_dead_letter, retention=0).bind(-1))

    parent.enqueue()
    with pytest.raises(ChildFailed):
        drain(app)
    assert executed == [-1, "skip_retry"]


@pytest.mark.parametrize("key_kind", ADMISSION_OPTIONS)
def test_a_task_awaiting_admission_can_be_cancelled_revived_and_updated(
    app, sql, echo, executed, key_kind
):
    app.configure(retention=Retention(completed=0))
    keyed_task = echo.using(**ADMISSION_OPTIONS[key_kind])
    holder = keyed_task.using(queue="late").enqueue(1)
    drain(app, queues="default")
    waiter = keyed_task.using(queue="late").enqueue(2)
    drain(app, queues="default")
    assert waiter.cancel()
    app.inspector.run(id=waiter.id)
    app.inspector.update(waiter.id, priority=9, delay=60, queue="later")
    with pytest.raises(InvalidOption, match="lane cannot change"):
        app.inspector.update(waiter.id, lane="other")
    drain(app, queues="default")
    assert (holder.info().state, waiter.info().state) == ("pending", "blocked")
    drain(app)
    advance(app, 1)  # to the next check of a limit with several wait queues
    app.inspector.maintain()
    assert (executed, app.inspector.count(), list_nonempty_tables(sql)) == ([1, 2], 0, [])


def test_a_lane_keeps_its_order_under_a_limit_that_prefers_priority(app, echo, executed):
    limited = echo.using(limit=SINGLE_SLOT_LIMIT, retention=0)
    for value, lane, priority in [(2, "a", 0), (3, "a", 9), (1, "b", 5)]:
        limited.using(lane=lane, priority=priority).enqueue(value)
    drain(app)
    assert executed == [1, 2, 3]


@pytest.mark.parametrize("by_name", [False, True])
def test_a_parent_can_await_a_unique_task_that_is_inside_ctx_complete(app, url, release, by_name):
    parent_handles = []

    @app.task(name="shared", unique=True, retention=0)
    def shared() -> int:
        with psycopg.connect(build_conninfo(url)) as connection:
            current().complete(connection, 7)
            parent_handles.append(parent.enqueue())
            release.wait(TIMEOUT_SECONDS)
        return 0

    @app.task
    def parent() -> int:
        return current().child("shared", app.call("shared") if by_name else shared.bind())

    shared.enqueue()
    with app.worker():
        [handle] = wait_until(lambda: parent_handles)
        wait_for_state(handle, "blocked")
        wait_until(lambda: app.inspector.count(name="shared") == 1)
        release.set()
        assert handle.result(TIMEOUT_SECONDS) == 7
