"""unique, unique_ttl, throttle and debounce."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta

import psycopg
import pytest

from pgtasks import App, InvalidOption, KeyTaken, Limit, Retention, SkipRetry
from tests.support import connections
from tests.support.flow import (
    TIMEOUT_SECONDS,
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
def unique_task(app, executed):
    @app.task(name="work", unique="{key}")
    def unique_task(key: str = "key", value: int = 0) -> int:
        executed.append(value)
        if value < 0:
            raise SkipRetry("negative")
        return value

    return unique_task


def wait_for_lock(sql, connection):
    wait_until(lambda: sql("SELECT pg_blocking_pids(%s)", [connection.info.backend_pid])[0][0])


def test_keys_are_scoped_to_the_name_and_may_have_any_length(app, unique_task):
    @app.task(unique=True)
    def other_task(key: str, options: dict[str, int]) -> None: ...

    long_key = "".join(map(str, range(30_000)))
    calls = [
        unique_task.bind(long_key + "a"),
        unique_task.bind(long_key + "b"),
        unique_task.bind(long_key + "a", 1),
    ]
    calls += [unique_task.bind("k"), other_task.using(unique="k").bind("", {})]
    calls += [
        other_task.bind("k", {"a": 1, "b": 2}),
        other_task.bind(options={"b": 2, "a": 1}, key="k"),
    ]
    handles = app.enqueue_many(calls)
    assert [handle.created for handle in handles] == [True, True, False, True, True, True, False]
    assert (handles[2].id, handles[6].id) == (handles[0].id, handles[5].id)


@dataclass(frozen=True)
class Query:
    filters: dict[str, int]
    tags: tuple[frozenset[int], ...]


@pytest.mark.parametrize("template", ["{query}", "{query.filters}", "{query.tags}"])
def test_equal_arguments_make_one_key_whatever_their_order(template):
    @App().task(lane=template)
    def search(query: Query) -> None: ...

    # 0 and 8 collide in a small set, which then keeps them in insertion order.
    first_query = Query({"a": 1, "b": 2}, (frozenset([0, 8]),))
    second_query = Query({"b": 2, "a": 1}, (frozenset([8, 0]),))
    assert (
        search.bind(first_query).row.admission_keys == search.bind(second_query).row.admission_keys
    )
    assert (
        search.bind(first_query).row.admission_keys != search.bind(Query({}, ())).row.admission_keys
    )


def test_keys_work_alone_and_in_bulk_on_every_kind_of_connection(app, url, unique_task, executed):
    limited_task = unique_task.using(lane="lane", limit=Limit("api", concurrency=1))

    async def enqueue(kind):
        async with connections.connect(kind, url) as caller, caller.transaction():
            first = await caller.enqueue(limited_task.bind(kind))
            debounced = limited_task.using(debounce=3600).bind(kind)
            return [first, *await caller.enqueue_many(app, [limited_task.bind(kind), debounced])]

    for kind in connections.CONNECTION_KINDS:
        assert [handle.created for handle in asyncio.run(enqueue(kind))] == [True, False, True]
    run_burst_worker(app)
    assert len(executed) == len(connections.CONNECTION_KINDS)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"unique": "{customer}"}, "not a parameter"),
        ({"lane": "{}"}, "not a parameter"),
        ({"limit": Limit("{host", rate=1)}, "not a valid template"),
        ({"throttle": 5}, "needs a key"),
        ({"unique": True, "debounce": 1, "throttle": 1}, "contradict"),
    ],
)
def test_options_that_cannot_work_are_refused_at_decoration(options, expected_message):
    def unique_task(account: int) -> None: ...

    with pytest.raises(InvalidOption, match=expected_message):
        App().task(**options)(unique_task)


def test_when_one_of_two_enqueues_rolls_back_the_other_makes_the_task(
    app, sql, caller, unique_task
):
    first, second = caller(), caller()
    unique_task.using(first).enqueue(value=1)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(unique_task.using(second).enqueue, value=2)
        wait_for_lock(sql, second)
        first.rollback()
        assert waiting.result().created
    second.commit()
    assert [task.args["value"] for task in app.inspector.tasks()] == [2]


def test_producers_reusing_ten_keys_while_workers_drain_always_get_a_real_id(
    app, sql, caller, unique_task
):
    def enqueue_tasks(connection):
        handles = []
        while len(handles) < 60:
            try:
                with connection.transaction():
                    handles.append(unique_task.using(connection).enqueue(str(len(handles) % 10)))
            except psycopg.errors.SerializationFailure:
                assert connection.isolation_level != psycopg.IsolationLevel.READ_COMMITTED
        return handles

    with run_workers(app, 2), ThreadPoolExecutor() as pool:
        handles = [
            h for batch in pool.map(enqueue_tasks, [caller() for _ in range(4)]) for h in batch
        ]
        assert get_results(handles) == [0] * 240
    assert sum(handle.created for handle in handles) == app.inspector.count()
    assert list_nonempty_tables(sql) == []


@pytest.mark.parametrize("options", [{}, {"debounce": 0.01}])
def test_an_uncommitted_duplicate_delays_no_outcome(app, caller, unique_task, options):
    has_keys, connection = unique_task.using(**options), caller()
    first = has_keys.enqueue(value=1)
    has_keys.using(connection).enqueue(value=2)
    with app.worker():
        assert first.result(TIMEOUT_SECONDS) == 1
        again = has_keys.using(connection).enqueue(value=3)
        connection.commit()
        assert again.result(TIMEOUT_SECONDS) == 3


def test_a_claim_does_not_abort_a_caller_who_enqueues_a_duplicate(app, caller, release):
    @app.task(unique=True)
    def blocking_task() -> None:
        release.wait(TIMEOUT_SECONDS)

    first, connection = blocking_task.enqueue(), caller()
    connection.execute("SELECT 1")
    with app.worker():
        wait_for_state(first, "active")
        assert blocking_task.using(connection).enqueue().id == first.id
        release.set()


def test_finalizing_a_throttled_task_does_not_abort_a_caller(app, caller, unique_task):
    throttled, connection = unique_task.using(throttle=3600), caller()
    first = throttled.enqueue()
    connection.execute("SELECT 1")
    first.cancel()
    assert throttled.using(connection).enqueue().id == first.id


def test_bulk_enqueues_in_opposite_order_do_not_deadlock(app, sql, caller, unique_task):
    calls = [unique_task.bind(key) for key in "abc"]
    middle, forward, backward = caller(), caller(), caller()
    # Both block on the middle key. Unsorted, each would then hold the other's last key.
    app.enqueue_many(calls[1:2], middle)

    def enqueue(connection, calls):
        app.enqueue_many(calls, connection)
        connection.rollback()

    with ThreadPoolExecutor() as pool:
        futures = [
            pool.submit(enqueue, forward, calls),
            pool.submit(enqueue, backward, calls[::-1]),
        ]
        wait_for_lock(sql, forward)
        wait_for_lock(sql, backward)
        middle.rollback()
    assert [future.exception() for future in futures] == [None, None]


def test_the_key_is_free_at_once_however_the_task_ends(app, caller, unique_task):
    connection = caller()
    finalizers = {
        "complete": lambda id: run_burst_worker(app),
        "fail": lambda id: run_burst_worker(app),
        "archive": lambda id: app.inspector.archive(id=id),
        "cancel": lambda id: app.inspector.cancel(id=id),
        "delete": lambda id: app.inspector.delete(id=id),
    }
    for key, finalize in finalizers.items():
        first = unique_task.enqueue(key, -1 if key == "fail" else 1)
        assert not unique_task.using(connection).enqueue(key).created
        finalize(first.id)
        assert unique_task.using(connection).enqueue(key).created, key
        connection.rollback()


def test_reviving_a_task_whose_key_is_taken_raises_and_changes_nothing(app, unique_task):
    old = unique_task.enqueue()
    old.cancel()
    before, new = old.info(), unique_task.enqueue()
    with pytest.raises(KeyTaken, match=f"task {new.id} holds"):
        app.inspector.run(id=old.id)
    assert old.info() == before
    new.cancel()
    app.inspector.run(id=old.id)
    assert unique_task.enqueue().id == old.id


def test_reviving_a_task_does_not_shorten_its_throttle(app):
    @app.task(unique=True, throttle=3600)
    def send_reminder():
        pass

    first = send_reminder.enqueue()
    first.cancel()
    app.inspector.run(id=first.id)
    run_burst_worker(app)
    again = send_reminder.enqueue()
    assert (first.info().state, again.id, again.created) == ("completed", first.id, False)


def test_unique_ttl_frees_the_key_of_an_unfinished_task(caller, unique_task):
    first, connection = unique_task.using(unique_ttl=0.05).enqueue(), caller()
    second = wait_until(
        lambda: (handle := unique_task.using(connection).enqueue()).created and handle
    )
    connection.commit()
    assert second.info().created_at - first.info().created_at >= timedelta(seconds=0.05)
    first.cancel()
    assert unique_task.enqueue().id == second.id


def test_a_throttle_outlives_its_task_and_then_leaves_no_rows(app, sql, unique_task):
    app.configure(retention=Retention(completed=0))
    unique_task.using(throttle=3600).enqueue("long")
    unique_task.using(throttle=0.3).enqueue("short")
    run_burst_worker(app)
    assert not unique_task.enqueue("long").created
    keys = "SELECT 1 FROM {schema}.unique_keys"
    wait_until(lambda: app.inspector.maintain() or len(sql(keys)) == 1)
    assert app.inspector.count() == 0
    assert unique_task.enqueue("short").created


def test_debounce_runs_once_with_the_latest_arguments(app, sql, caller, unique_task, executed):
    connection = caller()
    handles = [
        unique_task.using(connection, debounce=0.1).enqueue(value=value) for value in range(5)
    ]
    connection.commit()
    with run_workers(app, 2):
        assert get_results(handles) == [4] * 5
        wait_until(lambda: list_nonempty_tables(sql) == ["successors"])
    info = handles[-1].info()
    assert info.started_at - info.created_at >= timedelta(seconds=0.1)
    assert executed == [4]
    app.inspector.delete(state="completed")
    assert list_nonempty_tables(sql) == []


def test_enqueues_during_a_debounced_run_cause_one_more_run_after_it(app, release):
    @app.task(unique="key", debounce=0.01)
    def blocking_task(value: int) -> int:
        release.wait(TIMEOUT_SECONDS)
        return value

    with run_workers(app, 2):
        wait_for_state(first := blocking_task.enqueue(1), "active")
        wait_for_state(second := blocking_task.enqueue(2), "blocked")
        wait_for_state(third := blocking_task.enqueue(3), "blocked")
        release.set()
        assert get_results([first, second, third]) == [1, 3, 3]
    assert third.info().started_at >= first.info().finished_at


def test_calls_by_name_get_the_declared_key(app, sql, unique_task, executed):
    first, second = app.enqueue_many(app.call("work", value=value) for value in (1, 2))
    run_burst_worker(app)
    assert (get_results([first, second]), executed) == ([1, 1], [1])


@pytest.mark.parametrize("delay", [0, 3600])
def test_keys_in_an_open_transaction_block_only_their_own_calls_by_name(
    app, caller, unique_task, delay
):
    connection = caller()
    app.enqueue_many((unique_task.bind(key) for key in "abcde"), connection)
    held = app.enqueue_many(app.call("work", key=key).using(delay=delay) for key in "abcde")
    free = app.call("work", key="free", value=1).enqueue()
    # A burst worker returns only if no task stays due.
    run_burst_worker(app)
    assert free.result(0) == 1
    connection.rollback()
    with app.worker():
        wait_until(lambda: all(handle.info().unique_key for handle in held))
    assert {handle.info().defers for handle in held} == {0}
