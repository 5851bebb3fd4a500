"""Steps, children and sleeps, as a handler sees them."""

import asyncio
import sys
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from uuid import UUID, uuid4

import psycopg
import pytest

from pgtasks import App, ChildFailed, Constant, Retention, SkipRetry, current
from pgtasks.db.urls import build_conninfo
from pgtasks.testing import context, drain
from tests.support import isolated_flow
from tests.support.flow import TIMEOUT_SECONDS, run_workers, wait_for_children, wait_for_state
from tests.support.running import run_burst_worker


@dataclass
class Invoice:
    number: int
    due: date


@pytest.fixture
def double(app):
    @app.task(name="double")
    def double(number: int) -> int:
        if number < 0:
            raise SkipRetry("negative")
        return 2 * number

    return double


def test_a_parent_with_one_attempt_awaits_three_children_on_one_slot(app):
    @app.task
    def get_parent_state(parent_id: int) -> str:
        return app.inspector.get(parent_id).state

    @app.task(max_attempts=1)
    def parent() -> list[str]:
        ctx = current()
        return [ctx.child(key, get_parent_state.bind(ctx.id)) for key in "abc"]

    handle = parent.enqueue()
    run_burst_worker(app, concurrency=1)
    assert handle.result(0) == ["blocked"] * 3
    assert (handle.info().attempt, handle.info().deliveries) == (1, 4)


def test_results_of_steps_and_children_keep_their_types_in_an_async_parent(app):
    @app.task
    async def issue(number: int) -> Invoice:
        return Invoice(number, date(2030, 1, number))

    async def today() -> date:
        return date(2030, 1, 1)

    @app.task
    async def parent() -> bool:
        ctx = current()
        start = await ctx.astep("today", today)
        invoices = ctx.gather("issue", (issue.bind(n) for n in (3, 1, 2)))
        assert ctx.gather("nothing", []) == []
        return [invoice.due - start for invoice in invoices] == [timedelta(n) for n in (2, 0, 1)]

    handle = parent.enqueue()
    run_burst_worker(app)
    assert handle.result(0) is True


def test_a_childs_retry_does_not_wake_its_parent_but_its_archiving_does(app):
    @app.task(name="flaky", max_attempts=2, backoff=Constant(3600))
    def flaky() -> None:
        raise RuntimeError("down")

    @app.task
    def parent() -> str:
        try:
            current().child("try", flaky.bind())
        except ChildFailed as failure:
            return str(failure)
        return "no failure"

    handle = parent.enqueue()
    run_burst_worker(app)
    [child] = wait_for_children(app, handle, 1)
    assert (child.state, handle.info().state, handle.info().deliveries) == ("retry", "blocked", 1)
    app.inspector.run(id=child.id)
    run_burst_worker(app)
    assert handle.result(0) == f"task {child.id} (flaky) was archived (error): RuntimeError: down"


def test_an_uncaught_failure_archives_the_parent_after_all_children_have_ended(app, double):
    @app.task
    def parent() -> None:
        current().gather("all", [double.bind(-1), double.using(queue="late").bind(1)])

    handle = parent.enqueue()
    run_burst_worker(app, "default")
    assert handle.info().awaiting == 1
    run_burst_worker(app)
    info = handle.info()
    assert (info.state, info.reason, info.attempt) == ("archived", "child_failed", 1)


def test_fifty_children_ending_together_resume_the_parent_once(app):
    @app.task(backoff=Constant(0))
    def part(number: int) -> int:
        if number == 7 and current().attempt == 1:
            raise RuntimeError("deliver me twice")
        return number

    @app.task
    def parent() -> list[int]:
        return current().gather("parts", map(part.bind, range(50)))

    handles = [parent.enqueue() for _ in range(4)]
    with run_workers(app, 4):
        for handle in handles:
            assert handle.result(TIMEOUT_SECONDS) == list(range(50))
    assert [handle.info().deliveries for handle in handles] == [2] * 4
    assert app.inspector.count() == 4 * 51


def test_a_step_that_succeeded_does_not_run_again(app):
    executions = []

    def work(label: str) -> str:
        executions.append(label)
        if executions == ["first", "second"]:
            sys.exit("crash")
        return label.upper()

    @app.task(backoff=Constant(0))
    def job() -> list[str]:
        return [current().step(label, work, label) for label in ("first", "second")]

    handle = job.enqueue()
    run_burst_worker(app)
    assert handle.result(0) == ["FIRST", "SECOND"]
    assert executions == ["first", "second", "second"]


def test_work_whose_result_cannot_be_stored_is_not_repeated(app, url):
    executions = []

    def charge(label):
        executions.append(label)
        return object()

    @app.task(backoff=Constant(0))
    def stepping():
        current().step("charge", charge, "step")

    @app.task(backoff=Constant(0))
    async def awaiting():
        await current().astep("charge", charge, "astep")

    @app.task(backoff=Constant(0))
    def completing():
        with psycopg.connect(build_conninfo(url)) as connection:
            current().complete(connection, charge("complete"))

    handles = [task.enqueue() for task in (stepping, awaiting, completing)]
    run_burst_worker(app)
    infos = [handle.info() for handle in handles]
    assert {(info.state, info.reason) for info in infos} == {("archived", "bad_result")}
    assert sorted(executions) == ["astep", "complete", "step"]
    assert "step 'charge'" in infos[0].errors[0].message


@pytest.mark.parametrize(
    ("first", "second", "expected_message"),
    [
        ("twice", "twice", "used twice"),
        ("child", "other child", "was double in an earlier run and is other now"),
        ("child", "sleep", "was ctx.child in an earlier run and is ctx.sleep now"),
        ("gather", "longer gather", "was 1 calls in an earlier run and is 2 calls now"),
        ("pair", "swapped pair", "in another order"),
        ("child", "changed child", "another value for the argument number of double"),
        ("pair", "changed pair", "another value for the argument number of double (call 1)"),
    ],
)
def test_a_mismatch_is_retried_and_a_key_used_twice_is_not(
    app, double, first, second, expected_message
):
    @app.task(max_attempts=2, backoff=Constant(0))
    def parent() -> None:
        ctx = current()
        calls = {
            "twice": lambda: [ctx.step("key", int) for _ in range(2)],
            "child": lambda: ctx.child("key", double.bind(1)),
            "changed child": lambda: ctx.child("key", double.bind(2)),
            "changed pair": lambda: ctx.gather("key", map(double.bind, (1, 3))),
            "other child": lambda: ctx.child("key", app.call("other")),
            "sleep": lambda: ctx.sleep("key", 1),
            "gather": lambda: ctx.gather("key", [double.bind(1)]),
            "longer gather": lambda: ctx.gather("key", [double.bind(1)] * 2),
            "pair": lambda: ctx.gather("key", map(double.bind, (1, 2))),
            "swapped pair": lambda: ctx.gather("key", map(double.bind, (2, 1))),
        }
        calls[first if ctx.deliveries == 1 else second]()

    handle = parent.enqueue()
    run_burst_worker(app)
    info = handle.info()
    assert (info.state, info.reason) == ("archived", "workflow")
    assert info.attempt == (1 if first == "twice" else 2)
    assert expected_message in info.errors[-1].message


@pytest.mark.parametrize(
    ("first", "second", "expected_state"),
    [
        ({"tags": {0, 8}, "prices": {"a": 1, "b": 2}}, {"tags": {8, 0}}, "completed"),
        ({"prices": {"a": 1, "b": 2}}, {"prices": {"b": 2, "a": 1}, "rush": True}, "completed"),
        ({"rush": True}, {"rush": False}, "archived"),
    ],
)
def test_a_replay_compares_the_values_of_the_parameters_that_both_calls_have(
    app, first, second, expected_state
):
    @app.task
    def child(tags: set[int] | None = None, prices: dict | None = None, rush: bool = False): ...

    @app.task(max_attempts=1)
    def parent() -> None:
        current().child("key", child.bind(**(first if current().deliveries == 1 else second)))

    parent.enqueue()
    assert drain(app, raise_errors=False)[-1].state == expected_state


def test_a_repeated_step_replays_the_steps_inside_it(app):
    charges, receipts = [], []

    def check_out():
        receipts.append(current().step("charge", lambda: charges.append(1) or "receipt"))
        if len(receipts) == 1:
            raise ConnectionError

    @app.task
    def job() -> None:
        with suppress(ConnectionError):
            current().step("check out", check_out)
        current().step("check out", check_out)

    job.enqueue()
    [task] = drain(app)
    assert (task.attempt, charges, receipts) == (1, [1], ["receipt"] * 2)


def test_a_step_without_an_annotation_replays_an_equal_value(app):
    values = []

    @app.task
    def job() -> None:
        ctx = current()
        values.append((ctx.step("id", uuid4), ctx.step("now", lambda: datetime.now(UTC))))
        ctx.sleep("sleep", 1)

    job.enqueue()
    drain(app)
    assert values[0] == values[1]
    assert list(map(type, values[1])) == [UUID, datetime]


def test_a_step_needs_a_plain_function_but_not_resolvable_field_types(app):
    @dataclass
    class Receipt:
        amount: UndefinedType  # noqa: F821

    def charge() -> list[Receipt]:
        return [Receipt(1)]

    def generate():
        yield

    @app.task
    async def fetch(): ...

    with context() as ctx:
        for function, expected_message in [
            (generate, "is a generator"),
            (fetch, "astep"),
            (None, "takes a function"),
        ]:
            with pytest.raises(TypeError, match=expected_message):
                ctx.step("key", function)
        assert ctx.step("charge", charge) == [Receipt(1)]


@pytest.mark.parametrize("is_async", [False, True])
def test_an_outage_while_loading_steps_spends_no_attempt(app, is_async):
    def sleep_once() -> None:
        with suppress(Exception):
            current().sleep("sleep", 0)

    async def sleep_once_async() -> None:
        sleep_once()

    job = app.task(name="job", max_attempts=1)(sleep_once_async if is_async else sleep_once)
    start_count, outage = 0, ExitStack()

    @app.on("started")
    def disconnect_second_delivery(event):
        nonlocal start_count
        outage.close()
        if (start_count := start_count + 1) == 2:
            outage.enter_context(app.override_db(App("host=/nonexistent").db))

    handle = job.enqueue()
    run_burst_worker(app)
    outage.close()
    assert (handle.info().state, handle.info().attempt, start_count) == ("completed", 1, 3)


def test_a_parent_whose_results_cannot_be_loaded_is_charged_while_others_run(app, sql, double):
    @app.task(max_attempts=2, backoff=Constant(0))
    def parent() -> None:
        current().child("key", double.using(queue="children").bind(1))

    handle = parent.enqueue()
    run_burst_worker(app, "default")
    run_burst_worker(app, "children")
    # Only the statement that loads children's results reads this column.
    sql("ALTER TABLE {schema}.links DROP COLUMN argument_checksums")
    other = double.enqueue(2)
    run_burst_worker(app)
    assert (handle.info().state, handle.info().attempt, other.result(0)) == ("archived", 2, 4)


def test_steps_are_deleted_with_a_task_whose_last_delivery_reads_none(app, sql):
    app.configure(retention=Retention(completed=0))

    @app.task(backoff=Constant(0))
    def job() -> None:
        if current().attempt == 1:
            current().step("key", int)
            raise ConnectionError

    job.enqueue()
    run_burst_worker(app)
    assert sql("SELECT task_id FROM {schema}.steps EXCEPT SELECT id FROM {schema}.tasks") == []


@pytest.mark.parametrize("caught", [Exception, BaseException])
def test_a_handler_cannot_swallow_a_suspension(app, double, caught):
    @app.task
    def parent() -> int:
        try:
            return current().child("key", double.bind(2))
        except caught:
            return -1

    handle = parent.enqueue()
    run_burst_worker(app)
    assert handle.result(0) == 4


def test_children_can_be_awaited_inside_a_task_group(app, double):
    async def branch(number):
        return current().child(f"branch {number}", double.bind(number))

    @app.task(max_attempts=1)
    async def parent() -> list[int]:
        async with asyncio.TaskGroup() as group:
            branches = [group.create_task(branch(number)) for number in (1, 2)]
        return [branch.result() for branch in branches]

    handle = parent.enqueue()
    run_burst_worker(app)
    assert handle.result(0) == [2, 4]
    assert app.inspector.count(parent=handle.id) == 2


def test_a_sleep_holds_no_slot_and_consumes_no_attempt(app, double):
    @app.task(max_attempts=1)
    def sleeper() -> None:
        current().sleep("short", 0.05)
        current().sleep("long", timedelta(days=1))

    handle = sleeper.enqueue()
    with app.worker(concurrency=1):
        while (info := wait_for_state(handle, "scheduled")).deliveries < 2:
            pass
        assert info.run_at - info.updated_at == timedelta(days=1)
        assert double.enqueue(1).result(TIMEOUT_SECONDS) == 2
        app.inspector.run(id=handle.id)
        assert wait_for_state(handle, "completed").attempt == 1


def test_a_suspension_rolls_back_its_transaction_so_a_parent_writes_once(
    app, url, schema, sql, double
):
    sql("CREATE TABLE {schema}.entries (delivery integer)")

    @app.task(max_attempts=1)
    def parent() -> int:
        ctx = current()
        with psycopg.connect(build_conninfo(url)) as connection:
            connection.execute(f"INSERT INTO {schema}.entries VALUES (%s)", [ctx.deliveries])
            ctx.complete(connection, ctx.child("key", double.bind(2)))
        return -1

    @app.task
    def grandparent() -> int:
        return current().child("key", parent.bind())

    handle = grandparent.enqueue()
    run_burst_worker(app)
    assert handle.result(0) == 4
    assert sql("SELECT * FROM {schema}.entries") == [(2,)]


def test_a_child_after_ctx_complete_leaves_an_error_on_the_completed_task(app, url, double):
    @app.task
    def parent() -> int:
        with psycopg.connect(build_conninfo(url)) as connection:
            current().complete(connection, 1)
        return current().child("late", double.bind(1))

    handle = parent.enqueue()
    run_burst_worker(app)
    assert (handle.result(0), app.inspector.count()) == (1, 1)
    assert "'late' and the rest of the handler did not run" in handle.info().errors[0].message


def test_an_isolated_task_has_steps_and_children(url, schema):
    app = isolated_flow.app
    app.configure(url, schema=schema)
    try:
        handle = isolated_flow.parent.enqueue()
        run_burst_worker(app)
        assert handle.result(0) == [1, 42, 2]
    finally:
        app.close()
