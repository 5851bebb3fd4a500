"""Compensations, and the revival of a task from a step."""

import asyncio
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest

from pgtasks import (
    ChildFailed,
    Constant,
    InvalidOption,
    Limit,
    OwnershipLost,
    Signal,
    SkipRetry,
    TaskCompensated,
    WorkflowError,
    current,
)
from pgtasks.testing import advance, context, drain
from tests.support.flow import TIMEOUT_SECONDS, ConcurrencyTracker, run_workers, wait_for_state
from tests.support.waiting import wait_until

DAY = timedelta(days=1)


@pytest.fixture
def reverted():
    return []


@pytest.fixture
def revert(app, reverted):
    @app.task(name="revert")
    def revert(label: str) -> None:
        reverted.append(label)

    return revert


@pytest.fixture
def order(app, revert):
    """A workflow with three compensations, which then ends as `ending` says."""

    @app.task(name="order", max_attempts=2, backoff=Constant(0))
    def order(ending: str) -> None:
        ctx = current()
        # The keys sort in neither the order of the calls nor its reverse.
        for key, label in zip("bca", "123", strict=True):
            ctx.add_compensation(key, revert.bind(label))
            ctx.sleep(f"after {key}", 0)
        if ending == "error":
            raise ValueError("declined")
        if ending == "skip":
            raise SkipRetry("declined")
        if ending == "wait":
            ctx.sleep("wait", 7 * DAY)

    return order


def run_due_tasks(app):
    drain(app, skip_waits=False, raise_errors=False)


@pytest.mark.parametrize(("ending", "reason"), [("error", "error"), ("skip", "skip_retry")])
def test_compensations_run_once_each_newest_first_after_an_error(
    app, order, reverted, ending, reason
):
    handle = order.enqueue(ending)
    run_due_tasks(app)
    assert (handle.info().reason, reverted) == (reason, ["3", "2", "1"])


@pytest.mark.parametrize("action", ["cancel", "archive", "delete"])
def test_an_action_on_a_waiting_task_enqueues_its_compensations(app, order, reverted, action):
    handle = order.enqueue("wait")
    run_due_tasks(app)
    assert app.inspector.count(name="revert") == 0
    assert getattr(app.inspector, action)(id=handle.id) == 1
    assert app.inspector.count(name="revert") == 3
    app.inspector.delete(id=handle.id)
    run_due_tasks(app)
    assert reverted == ["3", "2", "1"]


def test_compensations_run_after_a_deadline(app, order, reverted):
    handle = order.using(deadline=datetime.now(UTC) + DAY).enqueue("wait")
    run_due_tasks(app)
    advance(app, 2 * DAY)
    run_due_tasks(app)
    assert (handle.info().reason, reverted) == ("expired", ["3", "2", "1"])


def test_cancelling_a_parent_runs_the_compensations_of_its_child(app, order, reverted):
    @app.task
    def parent() -> None:
        current().child("order", order.bind("wait"))

    handle = parent.enqueue()
    run_due_tasks(app)
    handle.cancel()
    run_due_tasks(app)
    assert reverted == ["3", "2", "1"]


def test_a_completed_task_drops_its_compensations(app, order, reverted):
    handle = order.enqueue("complete")
    run_due_tasks(app)
    assert {step.kind for step in handle.info().steps} == {"sleep"}
    app.inspector.delete(id=handle.id)
    assert (app.inspector.count(name="revert"), reverted) == (0, [])


def test_a_cancelled_handler_adds_no_compensation_and_ends_before_they_run(
    app, revert, reverted, release
):
    has_started, refusals = threading.Event(), []

    @app.task
    def reserve() -> None:
        current().add_compensation("first", revert.bind("first"))
        has_started.set()
        release.wait(TIMEOUT_SECONDS)
        try:
            current().add_compensation("late", revert.bind("late"))
        except OwnershipLost as error:
            refusals.append(error)

    handle = reserve.enqueue()
    with app.worker():
        assert has_started.wait(TIMEOUT_SECONDS)
        handle.cancel()
        assert app.inspector.count(name="revert") == 0
        release.set()
        wait_until(lambda: app.inspector.count(name="revert", state="completed"))
    assert (handle.info().state, reverted, len(refusals)) == ("cancelled", ["first"], 1)


def test_a_cancel_that_races_with_additions_enqueues_exactly_the_accepted_ones(app, revert):
    accepted = {}

    @app.task
    def add_until_cancelled() -> None:
        ctx = current()
        for number in range(100_000):
            ctx.add_compensation(str(number), revert.using(queue="idle").bind(str(ctx.id)))
            accepted[ctx.id] = number + 1

    with app.worker(["default"]):
        for _ in range(8):
            handle = add_until_cancelled.enqueue()
            wait_until(lambda id=handle.id: id in accepted)
            handle.cancel()
            wait_for_state(handle, "cancelled")
            assert app.inspector.count(args={"label": str(handle.id)}) == accepted[handle.id]


def test_compensations_run_one_at_a_time_whatever_their_options_and_failures(app):
    calls, tracker = [], ConcurrencyTracker()

    def record_call(label: str) -> None:
        with tracker():
            calls.append(label)
            time.sleep(0.02)
        if label == "failing":
            raise ValueError(label)

    def declare_task(name, **options):
        return app.task(name=name, **options)(record_call)

    tasks = {
        "plain": declare_task("plain"),
        "lane": declare_task("lane", lane="stock", limit=Limit("api", concurrency=5)),
        "unique": declare_task("unique", unique="refund", throttle=DAY),
        "failing": declare_task("failing", max_attempts=2, backoff=Constant(0.05)),
        "debounced": declare_task("debounced", unique="mail", debounce=DAY),
        "urgent": declare_task("urgent", priority=9, queue="urgent"),
    }

    @app.task
    async def order() -> None:
        ctx = current()
        for name, task in tasks.items():
            await ctx.aadd_compensation(f"{name} by name", app.call(name, label=name))
            await ctx.aadd_compensation(name, task.bind(name))
        raise SkipRetry

    order.enqueue()
    with run_workers(app, 2, ["default", "urgent"]):
        wait_until(lambda: app.inspector.count(state=["completed", "archived"]) == 13)
    expected = [name for name in reversed(tasks) for _ in range(4 if name == "failing" else 2)]
    assert (calls, tracker.peak[None]) == (expected, 1)
    assert [task.gates[1:] for task in app.inspector.tasks(name="lane")] == [
        ["lane:stock", "limit:api"]
    ] * 2


def test_a_compensation_that_could_not_run_once_and_in_order_is_refused(revert, caller):
    with context() as ctx:
        ctx.add_compensation("valid", revert.bind("a"))
        with pytest.raises(WorkflowError, match="'refund' carries a connection"):
            ctx.add_compensation("refund", revert.using(caller()).bind("a"))
        with pytest.raises(WorkflowError, match=r"'refund' has delay=5.*remove delay"):
            ctx.add_compensation("refund", revert.using(delay=5).bind("a"))


def test_a_compensated_task_is_revived_only_from_a_step(app, order, reverted):
    handle = order.enqueue("wait")
    run_due_tasks(app)
    handle.cancel()
    with pytest.raises(TaskCompensated, match=r"from_step.*first compensation, 'b'"):
        app.inspector.run(id=handle.id)
    with pytest.raises(TaskCompensated, match="compensation 'b' is unfinished"):
        app.inspector.run(id=handle.id, from_step="c")
    run_due_tasks(app)
    assert asyncio.run(app.inspector.arun(id=handle.id, from_step="c")) == 1
    assert [step.key for step in handle.info().steps] == ["b", "after b"]
    run_due_tasks(app)
    handle.cancel()
    run_due_tasks(app)
    assert reverted == ["3", "2", "1", "3", "2"]


def test_a_bulk_revival_skips_and_counts_compensated_tasks(app, order):
    ids = [order.enqueue("skip").id for _ in range(2)]
    run_due_tasks(app)
    ids.append(order.enqueue("skip").id)
    app.inspector.archive(id=ids[-1])
    report = app.inspector.apply_action("run", ids, state="archived")
    assert (report.changed_count, report.compensated_count) == (1, 2)
    assert (report.key_taken_count, report.skipped_count) == (0, 0)
    assert app.inspector.run(state="archived") == 0


def test_a_compensated_child_is_never_revived_with_its_parent(app, order, reverted):
    @app.task
    def parent() -> None:
        with suppress(ChildFailed):
            current().child("order", order.bind("skip"))
        current().step("last", int)
        raise SkipRetry

    handle = parent.enqueue()
    run_due_tasks(app)
    with pytest.raises(TaskCompensated, match=f"revive its parent, task {handle.id}"):
        app.inspector.run(id=handle.id)
    app.inspector.run(id=handle.id, from_step="last")
    run_due_tasks(app)
    assert [task.deliveries for task in app.inspector.tasks(name="order")] == [4]
    app.inspector.run(id=handle.id, from_step="order")
    run_due_tasks(app)
    assert (app.inspector.count(name="order"), reverted) == (2, ["3", "2", "1"] * 2)


@pytest.mark.parametrize(
    ("from_step", "expected"),
    [
        ("first", ["first", "inner", "outer", "child", "last"]),
        ("outer", ["inner", "outer", "child", "last"]),
        ("child", ["child", "last"]),
        ("sleep", ["last"]),
    ],
)
def test_from_step_repeats_that_step_and_the_later_ones(app, revert, reverted, from_step, expected):
    def run_outer() -> None:
        current().step("inner", revert, "inner")
        revert("outer")

    @app.task
    def workflow() -> None:
        ctx = current()
        ctx.step("first", revert, "first")
        ctx.step("outer", run_outer)
        ctx.child("child", revert.bind("child"))
        ctx.sleep("sleep", 0)
        ctx.step("last", revert, "last")
        raise SkipRetry

    handle = workflow.enqueue()
    run_due_tasks(app)
    reverted.clear()
    assert app.inspector.run(id=handle.id, from_step=from_step) == 1
    run_due_tasks(app)
    assert reverted == expected


def test_from_step_on_a_sleeping_task_keeps_its_earlier_compensations(app, order, reverted):
    handle = order.enqueue("wait")
    run_due_tasks(app)
    app.inspector.run(id=handle.id, from_step="a")
    handle.cancel()
    run_due_tasks(app)
    assert reverted == ["2", "1"]


def test_an_invalid_from_step_changes_nothing_and_lists_the_keys(app, order):
    handle = order.enqueue("skip")
    run_due_tasks(app)
    with pytest.raises(InvalidOption, match=r"no step 'x'.*one of 'b', 'after b', 'c', 'after c'"):
        app.inspector.run(id=handle.id, from_step="x")
    with pytest.raises(InvalidOption, match="from_step='b' applies to one task"):
        app.inspector.run(state="archived", from_step="b")
    assert (handle.info().state, len(handle.info().steps)) == ("archived", 6)


def test_an_item_of_a_batch_handler_can_be_a_compensation(app):
    batches = []

    @app.batch_task(max_size=10, max_wait=1)
    def release(items: list[int]) -> None:
        batches.append(items)

    @app.task
    def order() -> None:
        for number in range(3):
            current().add_compensation(str(number), release.bind(number))
        raise SkipRetry

    order.enqueue()
    drain(app, raise_errors=False)
    assert batches == [[2], [1], [0]]


def test_a_transactional_cancel_during_a_signal_wait_runs_the_compensations(
    app, revert, reverted, caller
):
    @app.task
    def order() -> None:
        current().add_compensation("revert", revert.bind("stock"))
        current().wait_for_signal("payment", Signal("paid", int))

    handle = order.enqueue()
    run_due_tasks(app)
    with caller() as connection:
        handle.cancel(connection)
    run_due_tasks(app)
    assert (handle.info().state, reverted) == ("cancelled", ["stock"])


def test_from_step_repeats_a_signal_wait_and_replaces_a_started_child(app, revert):
    paid = Signal("paid", int)

    @app.task
    def order() -> int:
        ctx = current()
        amount = ctx.wait_for_signal("payment", paid)
        ctx.start_child("child", revert.using(queue="idle").bind(str(amount)))
        ctx.sleep("wait", DAY)
        return amount

    handle = order.enqueue()
    handle.send_signal(paid, 1)
    drain(app, queues=["default"], skip_waits=False)
    app.inspector.run(id=handle.id, from_step="payment")
    handle.send_signal(paid, 2)
    drain(app, queues=["default"])
    assert handle.result(0) == 2
    assert [task.state for task in app.inspector.tasks(queue="idle")] == ["pending", "cancelled"]


def test_adding_a_compensation_does_not_disturb_the_handlers_open_transaction(
    app, revert, reverted, caller, sql, schema
):
    sql("CREATE TABLE {schema}.reservations (number integer)")

    @app.task(max_attempts=1)
    def order() -> None:
        ctx = current()
        with caller() as connection:
            for number in range(2):
                insert = f"INSERT INTO {schema}.reservations VALUES ({number})"
                ctx.step(
                    f"reserve {number}",
                    lambda db, text: db.execute(text).rowcount,
                    connection,
                    insert,
                )
                ctx.add_compensation(f"revert {number}", revert.bind(str(number)))
            ctx.complete(connection)

    handle = order.enqueue()
    drain(app)
    assert (handle.info().state, reverted) == ("completed", [])
    assert sql("SELECT count(*) FROM {schema}.reservations") == [(2,)]
