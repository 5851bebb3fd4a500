import asyncio
import threading
from datetime import UTC, datetime, timedelta

import pytest

from pgtasks import (
    ChildFailed,
    DeadLetter,
    Defer,
    Limit,
    OutsideTask,
    OwnershipLost,
    PgtasksError,
    TaskFailed,
    current,
)
from pgtasks.testing import adrain, advance, context, drain, enqueued


def test_enqueued_lists_waiting_tasks_oldest_first(app):
    @app.task
    def record_call(n: int): ...

    app.enqueue_many(record_call.bind(n) for n in range(60))
    assert [task.args["n"] for task in enqueued(app)] == list(range(60))
    assert [task.args for task in enqueued(app, args={"n": 7})] == [{"n": 7}]
    assert enqueued(app, state="completed") == []


def test_skips_delays_backoffs_sleeps_and_rate_limits_in_chronological_order(app):
    recorded_calls = []

    @app.task
    def record_call(label: str):
        recorded_calls.append(label)

    @app.task
    async def slow_task() -> int:
        current().sleep("delay", timedelta(days=1))
        if current().attempt < 3:
            raise ConnectionError
        result = current().child("last", double.bind(21))
        recorded_calls.append("slow")
        return result

    @app.task
    def double(n: int) -> int:
        return 2 * n

    handle = slow_task.enqueue()
    record_call.using(delay=timedelta(days=2)).enqueue("late")
    for label in "ab":
        record_call.using(limit=Limit("api", rate=1, per=3600)).enqueue(label)

    drained = drain(app)

    assert recorded_calls == ["a", "b", "slow", "late"]
    assert {task.state for task in drained} == {"completed"}
    assert (handle.result(), handle.info().attempt) == (42, 3)


def test_raises_the_handlers_own_exception_after_the_dead_letter_has_run(app):
    error_counts = []

    @app.task
    def record_dead_letter(letter: DeadLetter):
        error_counts.append(len(letter.errors))

    @app.task(max_attempts=3, dead_letter=record_dead_letter)
    def failing_task():
        raise KeyError("colour")

    failing_task.enqueue()
    with pytest.raises(KeyError, match="colour"):
        drain(app)
    assert error_counts == [3]

    failing_task.enqueue()
    assert [task.state for task in drain(app, raise_errors=False)] == ["archived", "completed"]


def test_a_childs_failure_is_raised_only_if_its_parent_propagates_it(app):
    @app.task(max_attempts=1)
    def child():
        raise KeyError

    @app.task
    def parent(catch: bool):
        current().gather("all", [child.bind()], return_exceptions=catch)

    parent.enqueue(True)
    assert [task.state for task in drain(app)] == ["archived", "completed"]
    parent.enqueue(False)
    with pytest.raises(ChildFailed) as failure:
        drain(app)
    assert isinstance(failure.value.__cause__, KeyError)


def test_pytest_fail_in_a_handler_is_not_retried(app):
    handle = app.task(name="t")(lambda: pytest.fail("stop")).enqueue()
    with pytest.raises(pytest.fail.Exception):
        drain(app)
    assert handle.info().attempt == 1


def test_an_infinite_loop_is_an_error(app):
    @app.task
    def defer_forever():
        raise Defer

    defer_forever.using(max_defers=1).enqueue()
    with pytest.raises(TaskFailed, match="max_defers"):
        drain(app)
    defer_forever.enqueue()
    with pytest.raises(PgtasksError, match="endless loop"):
        drain(app, limit=3)


def test_a_large_gather_is_not_an_infinite_loop(app):
    @app.task
    def echo(n: int) -> int:
        return n

    @app.task
    def compute_total() -> int:
        return sum(current().gather("all", [echo.bind(n) for n in range(10)]))

    handle = compute_total.enqueue()
    drain(app, limit=3)
    assert handle.result(0) == 45


def test_an_async_handler_is_stopped_at_its_timeout(app):
    @app.task(timeout=0.05, max_attempts=1)
    async def hang():
        await asyncio.Event().wait()

    hang.enqueue()
    with pytest.raises(TimeoutError):
        drain(app)


def test_runs_sync_handlers_on_the_tests_thread_inside_the_lifespans(app):
    events = []

    @app.lifespan
    async def manage_resources():
        events.append("up")
        yield
        events.append("down")

    app.task(name="t")(lambda: events.append(threading.current_thread())).enqueue()
    drain(app)
    assert events == ["up", threading.current_thread(), "down"]


def test_adrain_runs_async_handlers_on_the_tests_loop(app):
    loops = []

    @app.task
    async def record_event_loop():
        loops.append(asyncio.get_running_loop())

    async def main():
        await record_event_loop.aenqueue()
        await adrain(app)
        assert loops == [asyncio.get_running_loop()]

    asyncio.run(main())


def test_skips_schedules_unknown_names_and_paused_queues(app):
    tick = app.task(name="tick")(lambda: None)
    app.inspector.put_schedule("often", tick.bind(), every=1)
    app.inspector.pause("paused")
    app.call("unknown").enqueue()
    for _ in range(2):
        tick.using(queue="paused", limit=Limit("api", rate=1)).enqueue()
    assert drain(app) == []
    assert len(enqueued(app)) == 3


def test_advance_expires_delays_deadlines_and_throttles(app):
    tick = app.task(name="tick")(lambda: None)
    delayed = tick.using(delay=3600).enqueue()
    expiring = tick.using(delay=9000, deadline=datetime.now(UTC) + timedelta(hours=1)).enqueue()
    throttled = tick.using(unique=True, throttle=3600)
    first = throttled.enqueue()

    advance(app, timedelta(minutes=50))
    assert [task.id for task in drain(app, skip_waits=False)] == [first.id]
    assert not throttled.enqueue().created

    advance(app, timedelta(minutes=11))
    assert (delayed.info().state, expiring.info().reason) == ("pending", "expired")
    assert throttled.enqueue().created


def test_context_supports_a_direct_call_without_a_database():
    def handler():
        ctx = current()
        ctx.sleep("delay", 3600)
        ctx.state["seen"] += ctx.step("count", len, "abc")
        ctx.ping(0.5)
        return ctx.attempt, ctx.is_last_attempt

    with context(attempt=3, max_attempts=3, state={"seen": 1}) as ctx:
        assert handler() == (3, True)
    assert ctx.state == {"seen": 4}
    with context(cancelled=True, state={"seen": 0}), pytest.raises(OwnershipLost):
        handler()
    with pytest.raises(OutsideTask):
        current()
