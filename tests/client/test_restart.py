"""`raise Restart(...)`."""

from datetime import date, timedelta

import pytest

from pgtasks import (
    Constant,
    InvalidValue,
    Restart,
    Retention,
    Signal,
    SkipRetry,
    WorkflowError,
    current,
)
from pgtasks.testing import drain
from tests.support.flow import list_nonempty_tables


@pytest.fixture
def get_day(app):
    @app.task(name="get_day")
    def get_day(day: date) -> int:
        return day.day

    return get_day


def test_each_run_has_new_arguments_steps_children_and_attempts(app, get_day):
    runs = []

    @app.task(max_attempts=2, backoff=Constant(0))
    async def poll(day: date, *, total: int = 0) -> int:
        ctx = current()
        await ctx.aadd_compensation("revert", get_day.bind(day))
        await ctx.astep("record", runs.append, (ctx.id, ctx.attempt))
        total += ctx.child("day", get_day.bind(day))
        if ctx.attempt == 1:
            raise ConnectionError
        if day.day < 3:
            raise Restart(day + timedelta(days=1), total=total)
        return total

    handle = poll.enqueue(date(2030, 1, 1))
    drain(app)
    assert (handle.result(0), runs) == (6, [(handle.id, 1)] * 3)
    assert [step.key for step in handle.info().steps] == ["record", "day"]
    assert app.inspector.count(name="get_day") == 3


def test_a_restarted_task_keeps_its_lane_and_unique_key(app):
    calls = []

    @app.task(lane="account", unique="{name}")
    def count_down(name: str, remaining: int) -> None:
        calls.append((name, count_down.enqueue(name, 0).id))
        if remaining:
            raise Restart(name, remaining - 1)

    first, second = count_down.enqueue("first", 2), count_down.enqueue("second", 0)
    drain(app)
    assert calls == [("first", first.id)] * 3 + [("second", second.id)]


def test_a_restart_drops_compensations_and_lets_earlier_children_be_pruned(app, get_day, sql):
    app.configure(retention=Retention(completed=0))

    @app.task
    def poll(is_first: bool) -> None:
        ctx = current()
        if not is_first:
            ctx.sleep("next", 3600)
        ctx.add_compensation("revert", get_day.bind(date(2030, 1, 1)))
        ctx.child("day", get_day.bind(date(2030, 1, 2)))
        raise Restart(False)

    handle = poll.enqueue(True)
    drain(app, skip_waits=False)
    app.inspector.maintain()
    assert (app.inspector.count(name="get_day"), list_nonempty_tables(sql)) == (0, ["steps"])
    handle.cancel()
    assert (app.inspector.count(name="get_day"), app.inspector.run(id=handle.id)) == (0, 1)


@pytest.mark.parametrize("restart", [Restart("seven"), Restart(), Restart(7, colour="red")])
def test_invalid_arguments_fail_the_attempt_and_keep_the_steps(app, restart):
    @app.task(max_attempts=1)
    def poll(number: int) -> None:
        current().step("first", int)
        raise restart

    handle = poll.enqueue(1)
    with pytest.raises(InvalidValue, match=r"Restart: .*(number|colour)"):
        drain(app)
    info = handle.info()
    assert (info.reason, info.args, len(info.steps)) == ("bad_arguments", {"number": 1}, 1)


@pytest.mark.parametrize("change", ["cancelling = true", "deadline = now()"])
def test_a_restart_after_a_cancel_or_deadline_keeps_the_compensations(app, get_day, sql, change):
    @app.task
    def poll(is_first: bool) -> None:
        if not is_first:
            raise SkipRetry
        current().add_compensation("revert", get_day.bind(date(2030, 1, 1)))
        sql(f"UPDATE {{schema}}.tasks SET {change}")
        raise Restart(False)

    handle = poll.enqueue(True)
    drain(app, raise_errors=False)
    assert handle.info().reason in ("cancelled", "expired")
    assert app.inspector.count(name="get_day", state="completed") == 1


def test_a_batch_handler_cannot_restart(app):
    @app.batch_task(max_size=2, max_wait=0)
    def index_numbers(items: list[int]) -> None:
        raise Restart(items)

    index_numbers.enqueue(1)
    with pytest.raises(WorkflowError, match="Restart cannot be used in a batch handler"):
        drain(app)


def test_a_restart_keeps_unread_signals_and_the_stream(app):
    deposit = Signal("deposit", int)

    @app.task
    def account(balance: int) -> int:
        current().write_stream(balance)
        if amount := current().wait_for_signal("deposit", deposit):
            raise Restart(balance + amount)
        return balance

    handle = account.enqueue(0)
    for amount in (1, 2, 0):
        handle.send_signal(deposit, amount)
    drain(app)
    assert handle.result(0) == 3
    assert [item.value for item in handle.read_stream()] == [0, 1, 3]
