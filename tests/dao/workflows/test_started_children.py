"""`ctx.start_child`, `ctx.wait_for_all` and `ctx.wait_for_any`."""

import psycopg
import pytest

from pgtasks import (
    ChildFailed,
    Constant,
    InvalidOption,
    Retention,
    Signal,
    SkipRetry,
    WaitTimeout,
    WorkflowError,
    current,
)
from pgtasks.testing import advance, drain
from tests.support.flow import (
    AUXILIARY_TABLES,
    SIGNAL_TABLES,
    get_results,
    list_nonempty_tables,
    run_workers,
)

number = Signal("number", int)


@pytest.fixture
def failing_values():
    return {-1}


@pytest.fixture
def echo(app, failing_values):
    @app.task(name="echo")
    def echo(value: int) -> int:
        if value in failing_values:
            raise SkipRetry("refused")
        return value

    return echo


def list_children(app, handle):
    return app.inspector.tasks(parent=handle.id)[::-1]


def test_a_child_is_created_once_and_runs_while_its_parent_does(app, echo):
    ids = []

    @app.task(backoff=Constant(0))
    async def parent() -> list[int]:
        ctx = current()
        handle = await ctx.astart_child("child", echo.bind(1))
        ids.append(handle.id)
        result = await handle.aresult(20)
        assert ctx.attempt == 2
        return [result, *ctx.wait_for_all("all", [handle]), *ctx.wait_for_all("none", [])]

    with app.worker():
        handle = parent.enqueue()
        assert handle.result(20) == [1, 1]
    assert ids == [child.id for child in list_children(app, handle)] * 3
    assert [node.key for node in app.inspector.tree(handle.id).children] == ["child"]


def test_a_wait_awaits_only_its_own_children_and_resumes_once(app, echo):
    @app.task
    def parent() -> list[int | str]:
        ctx = current()
        ctx.start_child("slow", echo.using(delay=60).bind(0))
        handles = [ctx.start_child(f"child {value}", echo.bind(value)) for value in (1, -1, 3)]
        results = [ctx.child("plain", echo.using(priority=1).bind(4))]
        results += ctx.wait_for_all("all", handles[::-1], return_exceptions=True)
        return [item.reason if isinstance(item, ChildFailed) else item for item in results]

    handle = parent.using(priority=2).enqueue()
    drain(app, skip_waits=False)
    assert (handle.result(0), handle.info().deliveries) == ([4, 3, "skip_retry", 1], 3)
    assert [info.state for info in drain(app)] == ["completed"]


@pytest.mark.parametrize("end", ["cancel", "archive"])
def test_a_failed_parent_cancels_only_the_children_that_are_not_detached(app, echo, end):
    @app.task
    def parent() -> None:
        ctx, delayed = current(), echo.using(delay=60)
        handles = [ctx.start_child(f"{n}", delayed.bind(n), detach=bool(n)) for n in (0, 1)]
        if end == "archive":
            raise SkipRetry
        ctx.wait_for_any("any", handles)

    handle = parent.enqueue()
    drain(app, skip_waits=False, raise_errors=False)
    if end == "cancel":
        assert (handle.info().blocked_on, handle.info().awaiting) == ("children", 2)
        assert app.inspector.preview_action("cancel", id=handle.id).descendant_count == 1
        handle.cancel()
    drain(app)
    assert [child.state for child in list_children(app, handle)] == ["cancelled", "completed"]


def test_a_detached_child_does_not_keep_its_parent_from_pruning(app, sql, echo):
    app.configure(retention=Retention(completed=1))

    @app.task
    def parent() -> int:
        return current().start_child("child", echo.using(delay=60).bind(1), detach=True).id

    handle = parent.enqueue()
    drain(app, skip_waits=False)
    child = echo.handle(handle.result(0))
    advance(app, 2)
    app.inspector.maintain()
    assert [info.id for info in app.inspector.tasks()] == [child.id]
    assert [info.result for info in drain(app)] == [1]
    assert list_nonempty_tables(sql, AUXILIARY_TABLES + SIGNAL_TABLES) == []


def test_the_first_to_occur_is_stored_and_the_others_remain(app, sql, echo):
    choices = []

    @app.task
    def parent() -> list[tuple[int, int]]:
        ctx = current()
        slow, fast = (ctx.start_child(f"{n}", echo.using(delay=n).bind(n)) for n in (60, 10))
        choices.append(ctx.wait_for_any("first", [number, slow, fast], timeout=30))
        return [ctx.wait_for_any("second", [slow, number]), ctx.wait_for_any("third", [slow])]

    handle = parent.enqueue()
    drain(app, skip_waits=False)
    assert (handle.info().blocked_on, handle.info().awaiting) == ("signal:number", 2)
    advance(app, 10)
    drain(app, skip_waits=False)
    handle.send_signal(number, 5)
    handle.send_signal(number, 6)
    drain(app)
    assert (handle.result(0), set(choices)) == ([(1, 5), (0, 60)], {(2, 10)})
    assert sql("SELECT value FROM {schema}.signals") == [(6,)]


def test_of_sources_that_are_ready_the_earliest_wins(app, echo):
    @app.task
    def parent() -> tuple[int, int]:
        ctx = current()
        handles = [ctx.start_child(f"{n}", echo.using(priority=n).bind(n)) for n in (1, 2)]
        ctx.sleep("sleep", 60)
        return ctx.wait_for_any("any", [number, *handles])

    handle = parent.enqueue()
    drain(app, skip_waits=False)
    handle.send_signal(number, 9)
    drain(app)
    assert handle.result(0) == (2, 2)


def test_a_timeout_passes_before_a_slower_child(app, echo):
    @app.task
    def parent() -> bool:
        ctx = current()
        child = ctx.start_child("child", echo.using(delay=7200).bind(1))
        with pytest.raises(WaitTimeout):
            ctx.wait_for_any("any", [child], timeout=3600)
        return child.cancel()

    handle = parent.enqueue()
    drain(app)
    assert handle.result(0)


@pytest.mark.parametrize("method", ["wait_for_all", "wait_for_any"])
@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_revived_parent_reruns_its_failed_child(app, echo, failing_values, method, is_deleted):
    @app.task
    def parent() -> int:
        ctx = current()
        return getattr(ctx, method)("wait", [ctx.start_child("child", echo.bind(-1))])[-1]

    handle = parent.using(priority=1).enqueue()
    with pytest.raises(ChildFailed):
        drain(app)
    failing_values.clear()
    if is_deleted:
        app.inspector.delete(parent=handle.id)
    app.inspector.run(id=handle.id)
    drain(app)
    assert (handle.result(0), len(list_children(app, handle))) == (-1, 1)


def test_a_deduplicated_child_is_awaited_but_not_cancelled(app, echo):
    shared = echo.using(unique="shared", delay=60)

    @app.task
    def parent() -> tuple[bool, int]:
        child = current().start_child("child", shared.bind(2))
        return child.created, current().wait_for_any("any", [child])[1]

    shared.enqueue(1)
    cancelled, handle = parent.enqueue(), parent.enqueue()
    drain(app, skip_waits=False)
    cancelled.cancel()
    drain(app)
    assert handle.result(0) == (False, 1)


def test_a_child_starts_while_a_step_holds_the_handlers_transaction_open(app, sql, echo):
    sql("CREATE TABLE {schema}.effects (value integer)")

    def write_effect(connection) -> None:
        connection.execute(f"INSERT INTO {app.schema}.effects VALUES (1)")

    @app.task(max_attempts=1)
    def parent() -> list[int]:
        ctx = current()
        with psycopg.connect(app.conninfo) as connection:
            ctx.step("write", write_effect, connection)
            child = ctx.start_child("child", echo.bind(1))
        return ctx.wait_for_all("all", [child])

    with app.worker():
        assert parent.enqueue().result(20) == [1]


@pytest.mark.parametrize(
    ("method", "timeout", "other_delay", "expected_state"),
    [
        ("wait_for_all", None, 60, "archived"),
        ("wait_for_any", None, None, "archived"),
        ("wait_for_any", None, 60, "blocked"),
        ("wait_for_any", 60, None, "blocked"),
        (None, None, None, "completed"),
    ],
)
def test_only_a_wait_that_nothing_can_end_is_a_deadlock(
    app, echo, method, timeout, other_delay, expected_state
):
    @app.task(lane="lane")
    def parent() -> None:
        ctx = current()
        other = echo.using(delay=other_delay) if other_delay else echo.using(lane="lane")
        calls = [echo.using(lane="lane").bind(1), other.bind(2)]
        handles = [ctx.start_child(f"{index}", call) for index, call in enumerate(calls)]
        if method:
            getattr(ctx, method)("wait", handles, *[timeout] * bool(timeout))

    handle = parent.enqueue()
    drain(app, skip_waits=False, raise_errors=False)
    assert handle.info().state == expected_state


@pytest.mark.parametrize(
    ("wait", "error_type", "expected_message"),
    [
        (lambda ctx, own, other: ctx.wait_for_all("a", [other]), WorkflowError, "start_child"),
        (lambda ctx, own, other: ctx.wait_for_all("a", [number]), WorkflowError, "Signal number"),
        (lambda ctx, own, other: ctx.wait_for_any("a", []), InvalidOption, "sources is empty"),
        (lambda ctx, own, other: ctx.wait_for_any("a", {own}), InvalidOption, "must be a list"),
        (lambda ctx, own, other: ctx.wait_for_any("a", own), InvalidOption, "must be a list"),
        (lambda ctx, own, other: ctx.wait_for_any("a", [own], -1), InvalidOption, "timeout"),
        (lambda ctx, own, other: ctx.wait_for_any("own", [own]), WorkflowError, "used twice"),
    ],
)
def test_invalid_sources_are_refused(app, echo, wait, error_type, expected_message):
    @app.task(max_attempts=1)
    def parent() -> None:
        wait(current(), current().start_child("own", echo.bind(1)), other)

    other = echo.enqueue(1)
    parent.enqueue()
    with pytest.raises(error_type, match=expected_message):
        drain(app)


def test_children_that_end_while_their_parents_suspend_are_never_missed(app, sql, echo):
    @app.task
    def parent() -> list[int]:
        ctx = current()
        handles = [ctx.start_child(f"{value}", echo.bind(value)) for value in range(3)]
        index, value = ctx.wait_for_any("any", handles)
        return [index - value, *ctx.wait_for_all("all", handles)]

    with run_workers(app, 2):
        results = get_results([parent.enqueue() for _ in range(40)])
    assert results == [[0, 0, 1, 2]] * 40
    assert sql("SELECT DISTINCT deliveries FROM {schema}.tasks WHERE parent_id IS NULL") == [(3,)]
