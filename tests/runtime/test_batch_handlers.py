"""Batch handlers under `drain`, which has the worker's claim, executor and outcomes."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, timedelta

import psycopg
import pytest

import pgtasks
from pgtasks import (
    DeadLetter,
    Defer,
    InvalidOption,
    InvalidValue,
    Limit,
    Retry,
    SkipRetry,
    WorkflowError,
    current,
)
from pgtasks.testing import context, drain
from tests.support.flow import ADMISSION_TABLES, list_nonempty_tables
from tests.support.triggers import RAISE, create_trigger


@dataclass
class Document:
    tenant: str
    day: date


@pytest.fixture
def batches():
    """The list that each call of a handler has received."""
    return []


@pytest.fixture
def declare(app, batches):
    """A function that declares a batch handler of integers, which records each call."""

    def declare_handler(function=lambda items: None, **options):
        @app.batch_task(**{"name": "handle", "max_size": 4, "max_wait": 3600, **options})
        def handle(items: list[int]) -> list[int | Exception] | None:
            batches.append(list(items))
            return function(items)

        return handle

    return declare_handler


def enqueue_items(app, task, items):
    return app.enqueue_many(task.bind(item) for item in items)


def get_states(handles):
    return [handle.info().state for handle in handles]


def test_full_batches_start_at_once_and_the_rest_after_max_wait(app, sql, declare, batches):
    handles = enqueue_items(app, declare(lambda items: [n * n for n in items]), range(10))

    drain(app, skip_waits=False)
    assert batches == [[0, 1, 2, 3], [4, 5, 6, 7]]
    waiting = handles[8].info()
    assert (waiting.state, waiting.args) == ("blocked", {"item": 8})
    assert waiting.blocked_on.startswith("batch:")

    assert [info.id for info in drain(app)] == [handles[8].id, handles[9].id]
    assert batches[2:] == [[8, 9]]
    assert [handle.result(0) for handle in handles] == [n * n for n in range(10)]
    assert {(h.info().attempt, h.info().deliveries) for h in handles} == {(1, 1)}
    assert list_nonempty_tables(sql, ADMISSION_TABLES) == []


def test_typed_items_are_grouped_when_enqueued_directly_by_name_and_in_sql(app, sql, batches):
    @app.batch_task(
        name="index", max_size=10, max_wait=timedelta(hours=1), group_by="{item.tenant}"
    )
    async def index(items: Sequence[Document]) -> list[date | Exception]:
        await asyncio.sleep(0)
        batches.append([(item.tenant, item.day.day) for item in items])
        return [item.day for item in items]

    handle = index.enqueue(Document("a", date(2027, 1, 1)))
    index.enqueue(Document("b", date(2027, 1, 2)))
    app.call("index", item={"tenant": "a", "day": "2027-01-03"}).enqueue()
    sql("""SELECT {schema}.enqueue('index', '{"item": {"tenant": "b", "day": "2027-01-04"}}')""")
    misfit = app.call("index", item="text").using(max_attempts=1).enqueue()

    drain(app, raise_errors=False)

    assert sorted(batches) == [[("a", 1), ("a", 3)], [("b", 2), ("b", 4)]]
    assert handle.result(0) == date(2027, 1, 1)
    assert misfit.info().reason == "bad_arguments"
    with pytest.raises(InvalidValue, match="item"):
        index.enqueue([Document("a", date(2027, 1, 1))])


def test_an_item_that_does_not_decode_fails_alone(app, declare, batches):
    handle = declare(max_attempts=1)
    misfit = app.call("handle", item="text").enqueue()
    others = enqueue_items(app, handle, [1, 2, 3])
    drain(app, raise_errors=False)
    assert batches == [[1, 2, 3]]
    assert (misfit.info().reason, get_states(others)) == ("bad_arguments", ["completed"] * 3)


def test_an_exception_at_a_position_is_the_outcome_of_that_item(app, declare):
    results = [7, Retry(500), Defer(900), SkipRetry("no"), KeyError("k"), "not an int"]
    handles = enqueue_items(app, declare(lambda items: results, max_size=6), range(6))

    drain(app, skip_waits=False, raise_errors=False)

    infos = [handle.info() for handle in handles]
    assert [(info.state, info.attempt, info.reason) for info in infos] == [
        ("completed", 1, None),
        ("retry", 1, None),
        ("scheduled", 0, None),
        ("archived", 1, "skip_retry"),
        ("retry", 1, None),
        ("archived", 1, "bad_result"),
    ]
    assert [(info.run_at - info.updated_at).total_seconds() for info in infos[1:3]] == [500, 900]
    assert infos[4].errors[0].class_name == "KeyError"


@pytest.mark.parametrize("results", [[1], "abcd"])
def test_results_that_do_not_fit_the_batch_fail_every_item(app, declare, results):
    handles = enqueue_items(app, declare(lambda items: results, max_attempts=1), range(4))
    drain(app, raise_errors=False)
    assert {handle.info().reason for handle in handles} == {"bad_result"}
    assert "results" in handles[3].info().errors[0].message


@pytest.mark.parametrize("error", [ValueError("bad"), SkipRetry("bad")])
def test_a_batch_that_raises_is_halved_until_the_bad_item_is_alone(app, declare, batches, error):
    def fail_on_five(items):
        if 5 in items:
            raise error

    handles = enqueue_items(app, declare(fail_on_five, max_size=100, max_attempts=6), range(8))

    with pytest.raises(type(error)):
        drain(app)

    assert batches[:7] == [list(range(8)), [0, 1, 2, 3], [4, 5, 6, 7], [4, 5], [6, 7], [4], [5]]
    assert get_states(handles) == ["completed"] * 5 + ["archived"] + ["completed"] * 2


def test_the_last_attempt_is_alone_and_a_revived_item_joins_full_batches(app, declare, batches):
    handles = enqueue_items(app, declare(lambda items: 1 / 0, max_attempts=2), range(4))
    drain(app, raise_errors=False)
    assert batches == [[0, 1, 2, 3], [0], [1], [2], [3]]

    for handle in handles:
        app.inspector.run(id=handle.id)
    drain(app, skip_waits=False)
    assert batches[5:] == [[0, 1, 2, 3]]


def test_a_raised_defer_delays_the_batch_without_splitting_it(app, declare, batches):
    def defer_once(items):
        if len(batches) == 1:
            raise Defer(30)

    handles = enqueue_items(app, declare(defer_once), range(4))
    drain(app)
    assert batches == [[0, 1, 2, 3]] * 2
    assert {(handle.info().attempt, handle.info().defers) for handle in handles} == {(1, 1)}


def test_one_failing_item_among_a_thousand_is_archived_alone_and_rows_exist_once(
    app, url, schema, sql
):
    sql("CREATE TABLE {schema}.written (n integer)")
    dead_letters = []

    @app.task
    def record_dead_letter(letter: DeadLetter):
        dead_letters.append(letter.args)

    @app.batch_task(max_size=500, max_wait=2, dead_letter=record_dead_letter)
    def write_rows(items: list[int]) -> list[int]:
        with psycopg.connect(url) as connection:
            connection.execute(f"INSERT INTO {schema}.written SELECT unnest(%s::int[])", [items])
            current().complete(connection, results=[-n for n in items])
            if 617 in items:
                raise ValueError("617")
        return []

    handles = enqueue_items(app, write_rows, range(1000))
    drain(app, raise_errors=False)

    assert [info.id for info in app.inspector.tasks(state="archived")] == [handles[617].id]
    assert sql("SELECT n FROM {schema}.written ORDER BY n") == [
        (n,) for n in range(1000) if n != 617
    ]
    assert list_nonempty_tables(sql, ["receipts"]) == []
    assert (handles[616].result(0), dead_letters) == (-616, [{"item": 617}])


def test_complete_leaves_an_exception_to_its_item_and_a_rollback_retries(
    app, url, declare, batches
):
    def complete_items(items):
        with psycopg.connect(url) as connection:
            current().complete(connection, [SkipRetry() if n == 0 else n for n in items])
            if len(batches) == 1:
                connection.rollback()

    handles = enqueue_items(app, declare(complete_items), range(4))
    drain(app, raise_errors=False)
    assert handles[0].info().reason == "skip_retry"
    assert [handle.result(0) for handle in handles[1:]] == [1, 2, 3]
    assert [error.reason for error in handles[1].info().errors] == ["rolled_back"]


def test_complete_commits_nothing_for_a_cancelled_item_and_refunds_the_others(
    app, url, schema, sql, declare
):
    sql("CREATE TABLE {schema}.written (n integer)")

    def write_rows(items):
        handles[1].cancel()
        with psycopg.connect(url) as connection:
            connection.execute(f"INSERT INTO {schema}.written SELECT unnest(%s::int[])", [items])
            current().complete(connection)

    handles = enqueue_items(app, declare(write_rows), range(4))
    drain(app)
    assert get_states(handles) == ["completed", "cancelled", "completed", "completed"]
    assert sql("SELECT n FROM {schema}.written ORDER BY n") == [(0,), (2,), (3,)]
    assert (handles[0].info().attempt, handles[0].info().errors) == (1, [])


def test_middleware_runs_once_for_a_batch_and_events_are_for_each_item(app, declare):
    calls, events = [], []

    @app.middleware
    def record_items(ctx):
        calls.append([(item.id, item.attempt, item.metadata) for item in ctx.items])
        yield

    for kind in ("started", "completed"):
        app.on(kind)(events.append)
    handle = declare()
    ids = [handle.using(metadata={"n": n}).enqueue(n).id for n in range(3)]

    drain(app)

    assert calls == [[(id, 1, {"n": n}) for n, id in enumerate(ids)]]
    assert [(e.kind, e.id) for e in events] == [
        (k, i) for k in ("started", "completed") for i in ids
    ]
    assert all(event.wait >= 3600 for event in events)


def test_items_are_children_and_have_unique_keys(app, declare, batches):
    square = declare(lambda items: [n * n for n in items], unique="{item}")

    @app.task
    def add_squares() -> int:
        return sum(current().gather("squares", [square.bind(n) for n in (1, 2, 3, 3)]))

    handle = add_squares.enqueue()
    drain(app)
    assert (handle.result(0), batches) == (23, [[1, 2, 3]])


def test_a_batch_takes_one_start_of_each_limit(app, declare, batches):
    limits = [Limit("api", rate=2, per=600), Limit("one", concurrency=1)]
    enqueue_items(app, declare(limit=limits), range(12))
    drain(app, skip_waits=False)
    assert batches == [[0, 1, 2, 3], [4, 5, 6, 7]]
    drain(app)
    assert batches[2:] == [[8, 9, 10, 11]]


def test_items_with_another_queue_timeout_or_limit_are_in_another_batch(app, declare, batches):
    handle = declare(max_size=10)
    handle.enqueue(0)
    handle.using(queue="other").enqueue(1)
    handle.using(timeout=5).enqueue(2)
    handle.using(limit=Limit("api", concurrency=1)).enqueue(3)
    handle.using(max_attempts=3, metadata={"a": 1}).enqueue(4)
    app.inspector.update(handle.enqueue(5).id, queue="other")
    drain(app)
    assert sorted(batches) == [[0, 4], [1, 5], [2], [3]]


def test_a_batch_is_bounded_in_bytes(app, batches):
    @app.batch_task(max_size=100, max_wait=0)
    def measure(items: list[str]) -> None:
        batches.append(len(items))

    enqueue_items(app, measure, ["x" * 900_000] * 6)
    drain(app)
    assert batches == [4, 2]


@pytest.mark.parametrize(
    ("bad_index", "state", "action"),
    [
        (0, "pending", RAISE),
        (0, "active", RAISE),
        (2, "active", RAISE),
        (0, "pending", "RETURN NULL"),
    ],
)
def test_a_row_that_the_database_refuses_holds_up_no_other_item(
    app, sql, declare, bad_index, state, action
):
    handles = enqueue_items(app, declare(max_wait=0), range(4))
    bad = handles.pop(bad_index)
    create_trigger(sql, "UPDATE", f"NEW.id = {bad.id} AND NEW.state = '{state}'", action)
    for _ in range(2):
        drain(app, skip_waits=False)
    assert get_states(handles) == ["completed"] * 3


def test_a_task_enqueued_before_its_handler_took_batches_runs_alone(app, url, schema, declare):
    previous_release = pgtasks.App(url, schema=schema)
    handle = previous_release.task(name="handle")(lambda item: None).enqueue(3)
    declare(lambda items: [n + 1 for n in items])
    drain(app)
    assert handle.result(0) == 4
    previous_release.close()


@pytest.mark.parametrize(
    "use_context",
    [
        lambda ctx: ctx.step("key", int),
        lambda ctx: ctx.sleep("key", 1),
        lambda ctx: ctx.gather("key", []),
        lambda ctx: ctx.state,
        lambda ctx: ctx.ping(progress=1),
    ],
)
def test_context_calls_of_one_task_are_refused(app, declare, batches, use_context):
    enqueue_items(app, declare(lambda items: use_context(current())), range(2))
    with pytest.raises(WorkflowError, match="cannot be used in a batch handler: it belongs to one"):
        drain(app)
    assert batches == [[0, 1]]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"max_size": 0}, "max_size"),
        ({"max_size": 10**6}, "max_size"),
        ({"max_wait": -1}, "max_wait"),
        ({"group_by": "{tenant}"}, "group_by .* parameters are: item"),
        ({"group_by": len}, "group_by must be text"),
        ({"lane": "{item}"}, "lane=.* use group_by"),
        ({"limit": Limit("llm", rate=9, cost="{item}")}, "one start of each limit"),
    ],
)
def test_options_that_cannot_work_are_refused(app, declare, options, expected_message):
    with pytest.raises(InvalidOption, match=expected_message):
        declare(**options)
    assert not app.handlers


def test_a_lane_is_refused_at_enqueue_and_archives_a_call_by_name(app, declare):
    with pytest.raises(InvalidOption, match="lane="):
        declare().using(lane="a")
    handle = app.call("handle", item=1).using(lane="a").enqueue()
    drain(app)
    assert "use group_by" in handle.info().errors[0].message


def test_the_handler_must_take_one_list(app):
    def take_one(item: int): ...
    def take_two(items, other): ...

    with pytest.raises(InvalidOption, match=r"annotate item of take_one as list\[\.\.\.\]"):
        app.batch_task()(take_one)
    with pytest.raises(InvalidOption, match=r"one positional parameter.*\(items, other\)"):
        app.batch_task()(take_two)
    assert app.batch_task(lambda items: items, name="bare")([1, 2]) == [1, 2]


@pytest.mark.parametrize("options", [{"start_timeout": 60}, {"deadline": timedelta(seconds=60)}])
def test_an_item_that_expires_while_it_waits_is_archived_alone(app, declare, batches, options):
    handle = declare()
    expired, other = handle.using(**options).enqueue(0), handle.enqueue(1)
    drain(app, raise_errors=False)
    assert batches == [[1]]
    assert (expired.info().reason, other.info().attempt) == ("expired", 1)


def test_a_direct_call_gets_a_context_with_an_entry_for_each_item(app):
    @app.batch_task()
    def list_ids(items: list[str]) -> list[int]:
        return [item.id for item in current().items]

    with context(id=5, item_count=2):
        assert list_ids(["a", "b"]) == [5, 6]


def test_a_deferred_item_can_pause_the_limit_of_its_batch(app, declare, batches):
    def defer_first(items):
        return [Defer(600, pause_limit="api") if len(batches) == 1 else n for n in items]

    handle = declare(defer_first, limit=Limit("api", concurrency=1))
    handles = enqueue_items(app, handle, range(8))
    drain(app, skip_waits=False)
    assert batches == [[0, 1, 2, 3]]
    drain(app)
    assert [handle.result(0) for handle in handles] == list(range(8))


def test_debounced_items_are_replaced_and_then_share_a_batch(app, declare, batches):
    handle = declare(debounce=60, unique=True, limit=Limit("api", concurrency=1))
    enqueue_items(app, handle, [1, 2, 1, 2, 3])
    drain(app)
    assert batches == [[1, 2, 3]]


def test_a_consumer_receives_items_as_single_deliveries(app, declare):
    handles = enqueue_items(app, declare(max_wait=0), range(3))
    with app.consumer() as consumer:
        for n in range(3):
            [delivery] = consumer.claim(wait=20)
            assert delivery.args == {"item": n}
            delivery.complete(n)
    assert [handle.result(0) for handle in handles] == [0, 1, 2]


def test_items_share_a_batch_only_with_their_own_or_inherited_fair_key(app, declare, batches):
    handle = declare()

    @app.task(fair_key="b")
    def gather_item() -> None:
        current().child("item", handle.bind(3))

    for item, fair_key in enumerate(["a", "b", None]):
        handle.using(fair_key=fair_key).enqueue(item)
    gather_item.enqueue()
    drain(app)
    assert sorted(batches) == [[0], [1, 3], [2]]
