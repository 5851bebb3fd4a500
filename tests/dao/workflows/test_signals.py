"""Sending signals, and waiting for them."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any

import psycopg
import pytest

from pgtasks import (
    App,
    Constant,
    InvalidOption,
    InvalidValue,
    Limit,
    Restart,
    Retention,
    Signal,
    SignalLimitExceeded,
    TaskNotFound,
    UnsupportedConnection,
    WaitTimeout,
    WorkflowError,
    current,
)
from pgtasks.dao.tasks.claim import QueueQuota, claim_ready_tasks
from pgtasks.dao.testing import advance_time
from pgtasks.dao.workflows.request_processing import process_task_requests
from pgtasks.model.signals import MAX_UNREAD_BYTES, MAX_UNREAD_COUNT
from pgtasks.testing import advance, context, drain
from tests.dao.test_plans import count_buffers_read
from tests.support.connections import CONNECTION_KINDS, Rollback, connect
from tests.support.flow import SIGNAL_TABLES, list_nonempty_tables, wait_for_state
from tests.support.running import run_burst_worker
from tests.support.waiting import wait_until


@dataclass
class Payment:
    amount: Decimal


paid, number, text = Signal("paid", Payment), Signal("number", int), Signal("text", str)
ALL_READY = QueueQuota("default", 0, 0, 0, max_rank=0, quota=9, free=9, bytes=0)


@pytest.fixture
def receive(app):
    """A task that receives `count` numbers, with None for each timeout."""

    @app.task(name="receive", max_attempts=1)
    def receive(count: int = 1, timeout: float | None = None) -> list[int | None]:
        values = []
        for index in range(count):
            try:
                values.append(current().wait_for_signal(f"wait {index}", number, timeout))
            except WaitTimeout:
                values.append(None)
        return values

    return receive


def list_unread(sql):
    return [value for (value,) in sql("SELECT value FROM {schema}.signals ORDER BY id")]


def insert_unread(sql, handle, count, size=1):
    sql(
        "INSERT INTO {schema}.signals (task_id, name, size, value) "
        "SELECT %s, 'number', %s, '0' FROM generate_series(1, %s)",
        [handle.id, size, count],
    )


def test_a_waiting_task_is_blocked_spends_no_attempt_and_gets_a_typed_value(app, sql):
    @app.task(max_attempts=1)
    async def checkout() -> Payment:
        return current().wait_for_signal("payment", paid, timeout=timedelta(days=1))

    handle = checkout.enqueue()
    run_burst_worker(app)
    info = handle.info()
    assert (info.state, info.blocked_on, info.attempt) == ("blocked", "signal:paid", 0)
    assert handle.send_signal(paid, Payment(Decimal("9.50")))
    run_burst_worker(app)
    assert handle.result(0) == Payment(Decimal("9.50"))
    assert (handle.info().attempt, handle.info().blocked_on) == (1, None)
    assert list_nonempty_tables(sql, SIGNAL_TABLES) == []


def test_signals_sent_before_the_wait_keep_their_order_by_name(app, sql, receive):
    handle = receive.enqueue(3)
    handle.send_signal(text, "other")
    for value in (3, 1, 2, 4):
        handle.send_signal(number, value)
    drain(app)
    assert (handle.result(0), list_unread(sql)) == ([3, 1, 2], ["other", 4])


def test_a_waiting_task_keeps_its_lane_and_frees_its_limit(app, receive):
    limited = receive.using(limit=Limit("shared", concurrency=1))
    first, second = (limited.using(lane="lane").enqueue(count) for count in (1, 0))
    other = limited.enqueue(0)
    drain(app)
    assert (other.info().state, second.info().blocked_on) == ("completed", "lane:lane")
    first.send_signal(number, 1)
    assert [info.id for info in drain(app)] == [first.id, second.id]


@pytest.mark.parametrize("kind", CONNECTION_KINDS)
def test_a_signal_and_a_cancel_follow_the_callers_transaction(app, url, receive, kind):
    async def run_transactions():
        async with connect(kind, url) as caller:
            connection = caller.connection

            async def call(target, method, *args, **kwargs):
                if caller.is_async:
                    return await getattr(target, f"a{method}")(*args, **kwargs)
                return getattr(target, method)(*args, **kwargs)

            async with caller.transaction():
                assert await call(kept, "send_signal", number, 1, connection=connection)
                assert await call(kept, "cancel", connection)
                raise Rollback
            async with caller.transaction():
                with pytest.raises(TaskNotFound):
                    await call(receive.handle(99), "send_signal", number, 1, connection=connection)
                found = await call(receive, "find_handle", "kept", connection)
                options = {"connection": connection, "idempotency_key": "key"}
                assert await call(found, "send_signal", number, 2, **options)
                assert not await call(found, "send_signal", number, 3, **options)
                assert await call(cancelled, "cancel", connection)
            if caller.is_async:
                with pytest.raises(UnsupportedConnection, match="async form"):
                    kept.send_signal(number, 1, connection=connection)

    kept, cancelled = receive.using(unique="kept").enqueue(), receive.enqueue()
    asyncio.run(run_transactions())
    drain(app)
    assert (kept.result(0), cancelled.info().state) == ([2], "cancelled")


def test_an_open_transaction_delays_no_worker_and_is_not_aborted_by_one(app, receive, caller):
    handle, connection = receive.enqueue(2), caller()
    handle.send_signal(number, 2, connection=connection, idempotency_key="a")
    handle.send_signal(number, 1)
    run_burst_worker(app)
    assert handle.info().deliveries == 2
    handle.send_signal(number, 3, connection=connection)
    connection.commit()
    run_burst_worker(app)
    assert handle.result(0) == [1, 2]


def test_serializable_senders_do_not_abort_each_other(app, receive, caller):
    handle, connections = receive.enqueue(4), [caller(), caller()]
    for connection in connections:
        connection.isolation_level = psycopg.IsolationLevel.SERIALIZABLE
    for value, connection in enumerate(connections * 2):
        handle.send_signal(number, value, connection=connection, idempotency_key=value)
    for connection in connections:
        connection.commit()
    drain(app)
    assert handle.result(0) == [0, 1, 2, 3]


def test_a_repeated_key_is_ignored_before_and_after_its_signal_is_received(app, receive, caller):
    handle, connection = receive.enqueue(2), caller()
    connection.execute("SELECT 1")
    assert handle.send_signal(number, 1, idempotency_key="é" * 5000)
    assert not handle.send_signal(number, 2, connection=connection, idempotency_key="é" * 5000)
    connection.commit()
    assert handle.send_signal(text, "another name", idempotency_key="é" * 5000)
    drain(app)
    assert not handle.send_signal(number, 3, idempotency_key="é" * 5000)
    assert handle.send_signal(number, 4, idempotency_key=7)
    drain(app)
    assert handle.result(0) == [1, 4]
    assert not handle.send_signal(number, 5, idempotency_key="7")
    with pytest.raises(TaskNotFound, match="is completed"):
        handle.send_signal(number, 6, idempotency_key="new")


@pytest.mark.parametrize("end", ["commit", "rollback"])
def test_of_two_concurrent_senders_of_a_key_one_sends(sql, receive, caller, end):
    handle, first = receive.enqueue(), caller()
    handle.send_signal(number, 1, connection=first, idempotency_key="key")
    with ThreadPoolExecutor() as pool:
        second = pool.submit(handle.send_signal, number, 2, idempotency_key="key")
        getattr(first, end)()
    assert (second.result(), list_unread(sql)) == ((False, [1]) if end == "commit" else (True, [2]))


@pytest.mark.parametrize(
    ("args", "options", "error_type", "expected_message"),
    [
        ((number, "1"), {}, InvalidValue, "value of signal 'number'"),
        ((paid,), {}, InvalidValue, "value of signal 'paid'"),
        ((paid, {"amount": "1"}), {}, InvalidValue, "Payment"),
        ((Signal("bare"), 1), {}, InvalidValue, "has no type"),
        ((text, "\0"), {}, InvalidValue, "NUL"),
        (("number", 1), {}, InvalidOption, r"Signal\(name, type\)"),
        ((number, 1), {"idempotency_key": " "}, InvalidOption, "idempotency_key"),
        ((number, 1), {"idempotency_key": "\0"}, InvalidOption, "idempotency_key"),
        ((number, 1), {"connection": "text"}, UnsupportedConnection, "str"),
    ],
)
def test_invalid_input_is_refused_before_any_query(args, options, error_type, expected_message):
    handle = App().task(name="any")(lambda: None).handle(1)
    with pytest.raises(error_type, match=expected_message):
        handle.send_signal(*args, **options)


@pytest.mark.parametrize(("count", "size"), [(MAX_UNREAD_COUNT - 1, 1), (1, MAX_UNREAD_BYTES - 1)])
def test_a_limit_refuses_the_next_signal_and_loses_none(app, sql, receive, caller, count, size):
    handle, connection = receive.enqueue(2), caller()
    insert_unread(sql, handle, count, size)
    assert handle.send_signal(number, 1, connection=connection, idempotency_key="a")
    with pytest.raises(SignalLimitExceeded, match=f"{MAX_UNREAD_COUNT} .* {MAX_UNREAD_BYTES}"):
        handle.send_signal(number, 2, connection=connection, idempotency_key="b")
    assert not handle.send_signal(number, 1, connection=connection, idempotency_key="a")
    connection.commit()
    assert list_unread(sql) == [0] * count + [1]


def test_a_serializable_sender_is_refused_from_a_workers_count(app, sql, receive, caller):
    handle, connection = receive.using(delay=60).enqueue(3), caller()
    connection.isolation_level = psycopg.IsolationLevel.SERIALIZABLE

    def send_number():
        with connection.transaction():
            return handle.send_signal(number, 1, connection=connection)

    insert_unread(sql, handle, 1, MAX_UNREAD_BYTES - 1)
    assert send_number()
    run_burst_worker(app)
    with pytest.raises(SignalLimitExceeded):
        send_number()
    drain(app)
    assert send_number()


def test_a_signal_sent_after_the_timeout_loses_however_late_the_worker_is(app, sql, receive):
    in_time, late = receive.enqueue(1, 60), receive.enqueue(1, 60)
    drain(app)
    in_time.send_signal(number, 1)
    advance_time(app.db, 61, schedules=False)
    late.send_signal(number, 2)
    drain(app)
    assert (in_time.result(0), late.result(0), list_unread(sql)) == ([1], [None], [2])


@pytest.mark.parametrize("timeout", [0, datetime(2020, 1, 1, tzinfo=UTC)])
def test_an_elapsed_timeout_still_receives_an_unread_signal(app, timeout):
    @app.task
    def poll() -> int:
        return current().wait_for_signal("poll", number, timeout)

    handle, empty = poll.enqueue(), poll.enqueue()
    handle.send_signal(number, 1)
    with pytest.raises(WaitTimeout, match="'poll'"):
        drain(app)
    assert (handle.result(0), empty.info().reason, empty.info().attempt) == (1, "timeout", 1)


def test_a_retry_replays_the_stored_timeout_and_value(app, sql):
    outcomes = []

    @app.task(backoff=Constant(0))
    def fail_once() -> None:
        ctx = current()
        with pytest.raises(WaitTimeout):
            ctx.wait_for_signal("first", number, 60)
        outcomes.append(ctx.wait_for_signal("second", number))
        assert ctx.attempt == 2

    handle = fail_once.enqueue()
    drain(app, skip_timeouts=True)
    handle.send_signal(number, 1)
    handle.send_signal(number, 2)
    drain(app)
    assert (outcomes, list_unread(sql)) == ([1, 1], [2])


def test_a_long_loop_receives_across_restarts_and_cached_steps(app):
    @app.task
    def accumulate(values: list[int]) -> list[int]:
        values = values + [current().wait_for_signal(f"{n}", number) for n in range(12)]
        if len(values) < 24:
            raise Restart(values)
        return values

    handle = accumulate.enqueue([])
    for value in range(24):
        handle.send_signal(number, value)
    drain(app)
    assert handle.result(0) == list(range(24))


def test_a_waiting_run_has_passed_an_earlier_patch_and_from_step_waits_again(app):
    patch_keys = []

    @app.task
    def workflow() -> list[int]:
        patches = [int(current().is_patched(key)) for key in patch_keys]
        return [*patches, current().wait_for_signal("wait", number, 60)]

    handle = workflow.enqueue()
    drain(app)
    patch_keys.append("patch")
    handle.send_signal(number, 5)
    drain(app)
    assert handle.result(0) == [0, 5]
    patch_keys.clear()
    handle = workflow.enqueue()
    with pytest.raises(WaitTimeout):
        drain(app, skip_timeouts=True)
    app.inspector.run(id=handle.id, from_step="wait")
    handle.send_signal(number, 6)
    drain(app)
    assert handle.result(0) == [6]


def test_a_renamed_signal_is_a_replay_mismatch(app):
    signals = [number]

    @app.task(max_attempts=1)
    def workflow() -> Any:
        return current().wait_for_signal("wait", signals[0])

    handle = workflow.enqueue()
    drain(app)
    signals[0] = text
    handle.send_signal(number, 1)
    with pytest.raises(WorkflowError, match=r"was signal 'number'.* is signal 'text'"):
        drain(app)


def test_a_deadline_or_a_cancel_ends_the_wait_and_a_revival_restarts_it(app, sql, receive):
    expired = receive.using(deadline=datetime.now(UTC) + timedelta(hours=1)).enqueue(1, 7200)
    cancelled = receive.enqueue(1, 7200)
    drain(app)
    cancelled.send_signal(number, 1)
    cancelled.cancel()
    advance(app, 3601)
    assert (expired.info().reason, cancelled.info().state) == ("expired", "cancelled")
    assert list_nonempty_tables(sql, SIGNAL_TABLES) == ["signals"]
    assert app.inspector.run(id=[expired.id, cancelled.id]) == 2
    drain(app)
    advance(app, 7000)
    assert (expired.info().blocked_on, cancelled.result(0)) == ("signal:number", [1])


def test_the_inspector_cannot_skip_a_wait(app, receive):
    handle = receive.enqueue(1, 60)
    drain(app)
    assert app.inspector.run(id=handle.id) == 0
    with pytest.raises(InvalidOption, match="awaits a signal"):
        app.inspector.update(handle.id, delay=0)
    app.inspector.update(handle.id, priority=5)
    assert (drain(app), handle.info().blocked_on) == ([], "signal:number")


def test_signals_and_keys_follow_a_replaced_duplicate(app, sql, receive, caller):
    debounced = receive.using(unique="key", debounce=60)
    replaced, connection = debounced.enqueue(), caller()
    replaced.send_signal(number, 1, idempotency_key="a")
    replaced.send_signal(number, 2, connection=connection)
    successor = debounced.enqueue(3)
    assert receive.find_handle("key").id == successor.id
    drain(app)
    assert replaced.info().id == receive.find_handle("key").id == successor.id
    connection.commit()
    assert not replaced.send_signal(number, 9, idempotency_key="a")
    replaced.send_signal(number, 3)
    drain(app)
    assert (successor.result(0), list_unread(sql)) == ([1, 2, 3], [])
    assert receive.find_handle("key") is None


@pytest.mark.parametrize("commits_late", [False, True])
def test_a_key_sent_to_two_tasks_of_a_burst_is_received_once(
    app, sql, receive, caller, commits_late
):
    debounced, connection = receive.using(unique="key", debounce=60), caller()
    replaced, successor = debounced.enqueue(), debounced.enqueue(2)
    replaced.send_signal(number, 1, idempotency_key="a")
    successor.send_signal(number, 1, idempotency_key="a", connection=connection)
    if commits_late:
        drain(app)
    connection.commit()
    successor.send_signal(number, 2, idempotency_key="b")
    drain(app)
    assert (successor.result(0), list_unread(sql)) == ([1, 2], [])


def test_no_row_outlives_its_task(app, sql, receive, caller):
    app.configure(retention=Retention(completed=0))
    deleted, completed, connection = receive.enqueue(), receive.enqueue(0), caller()
    for handle in (deleted, completed):
        handle.send_signal(text, "unread", idempotency_key="a")
    deleted.send_signal(number, 1, connection=connection, idempotency_key="b")
    drain(app)
    app.inspector.delete(id=deleted.id)
    connection.commit()
    advance(app, timedelta(hours=1))
    assert list_nonempty_tables(sql, ("tasks", *SIGNAL_TABLES)) == []


def test_a_locked_or_refusing_task_delays_no_other(app, sql, receive, caller):
    handles = locked, refusing, healthy = [receive.enqueue() for _ in range(3)]
    drain(app)
    sql(
        "ALTER TABLE {schema}.tasks ADD CONSTRAINT refuse "
        f"CHECK (id <> {refusing.id} OR state = 'blocked')"
    )
    connection = caller()
    connection.execute(f"SELECT FROM {app.schema}.tasks WHERE id = {locked.id} FOR UPDATE")
    for handle in handles:
        handle.send_signal(number, handle.id)
    with app.worker():
        assert healthy.result(20) == [healthy.id]
        connection.rollback()
        sql("ALTER TABLE {schema}.tasks DROP CONSTRAINT refuse")
        assert (locked.result(20), refusing.result(20)) == ([locked.id], [refusing.id])


def test_sql_sends_text_and_built_json(app, sql, receive):
    handle = receive.enqueue(3)
    for arguments, expected in [
        ("'1'", True),
        ("to_json(2), 'key'", True),
        ("to_jsonb(9), idempotency_key => 'key'", False),
        ("to_jsonb(3)", True),
    ]:
        statement = f"SELECT {{schema}}.send_signal({handle.id}, 'number', {arguments})"
        assert sql(statement) == [(expected,)]
    for arguments, expected_message in [
        ("99, 'number'", "there is no task 99"),
        ("NULL, 'number'", "task_id must not be NULL"),
        (f"{handle.id}, ''", "name must be"),
        (f"{handle.id}, 'number', 'one'", "invalid input syntax"),
        (f"{handle.id}, 'number', '1', ''", "idempotency_key must not be blank"),
    ]:
        with pytest.raises(psycopg.Error, match=expected_message):
            sql(f"SELECT {{schema}}.send_signal({arguments})")
    assert sql("SELECT status FROM {schema}.try_send_signal(99, 'number')") == [("not_found",)]
    drain(app)
    assert handle.result(0) == [1, 2, 3]


def test_a_handler_can_skip_a_value_of_the_wrong_type(app):
    @app.task
    def tolerate() -> int:
        with pytest.raises(InvalidValue, match="signal 'number'"):
            current().wait_for_signal("first", number)
        return current().wait_for_signal("second", number)

    handle = tolerate.enqueue()
    handle.send_signal(Signal("number", str), "one")
    handle.send_signal(number, 2)
    drain(app)
    assert handle.result(0) == 2


def test_find_handle_returns_the_holder_of_a_key(app, caller):
    @app.task(unique="{order_id}")
    def fulfil(order_id: int) -> None: ...

    connection = caller()
    handle = fulfil.using(connection).enqueue(7)
    assert (fulfil.find_handle("7"), fulfil.find_handle(7, connection).id) == (None, handle.id)
    connection.commit()
    by_arguments = fulfil.using(unique=True)
    other = by_arguments.enqueue(7)
    assert fulfil.find_handle(by_arguments.bind(7)).id == other.id != handle.id
    assert asyncio.run(fulfil.afind_handle("7")).id == handle.id
    drain(app)
    assert fulfil.find_handle("7") is None


def test_a_committed_cancel_prevents_a_start_before_any_maintenance(app, receive, caller):
    connection, events = caller(), []
    app.on("cancelled")(events.append)
    handle = receive.using(connection).enqueue(0)
    assert handle.cancel(connection)
    connection.commit()
    assert handle.info().cancelling
    assert claim_ready_tasks(app.db, 1, [ALL_READY], None) == []
    run_burst_worker(app)
    assert (handle.info().state, handle.info().deliveries, len(events)) == ("cancelled", 0, 1)
    assert not handle.cancel(connection)


def test_a_committed_cancel_stops_a_running_task_and_follows_a_successor(app, receive, caller):
    @app.task
    async def hang() -> None:
        await asyncio.sleep(60)

    debounced, connection = receive.using(unique="key", debounce=60), caller()
    running, replaced = hang.enqueue(), debounced.enqueue()
    assert running.cancel(connection)
    assert replaced.cancel(connection)
    successor = debounced.enqueue()
    with app.worker():
        wait_for_state(running, "active")
        advance(app, 61)
        wait_until(lambda: successor.info().blocked_on == "signal:number")
        connection.commit()
        wait_for_state(running, "cancelled")
        wait_for_state(successor, "cancelled")


def test_a_batch_does_not_take_an_item_with_a_committed_cancel(app, sql):
    @app.batch_task(max_size=5, max_wait=1)
    def echo(items: list[int]) -> list[int]:
        return items

    first, cancelled, last = map(echo.enqueue, range(3))
    # The request is not yet due, as if a claim came before its processing.
    sql(
        "INSERT INTO {schema}.task_requests (task_id, kind, due_at) "
        "VALUES (%s, 'cancel', now() + interval '1 h')",
        [cancelled.id],
    )
    assert {info.id for info in drain(app)} == {first.id, last.id}


def test_a_signal_on_the_apps_connection_is_never_silently_lost(app, url, sql, receive):
    @app.task(max_attempts=1)
    def forget_commit() -> None:
        receiver.send_signal(number, 1)

    receiver, sender = receive.enqueue(), forget_commit.enqueue()
    with psycopg.connect(app.conninfo) as connection:
        app.configure(connection=lambda: connection)
        run_burst_worker(app)
    assert (sender.info().reason, list_unread(sql)) == ("rolled_back", [])


def test_a_signal_reads_few_buffers_beside_a_backlog(app, sql, receive):
    def measure_signal():
        handle = receive.enqueue(1, 60)
        drain(app)
        with app.db.transaction() as tx, app.override_db(tx):
            before = count_buffers_read(tx)
            handle.send_signal(number, 1, idempotency_key="key")
            assert len(process_task_requests(tx)) == 1
            return count_buffers_read(tx) - before

    # The plans are made, and kept, while the tables are empty.
    for _ in range(7):
        initial_cost = measure_signal()
    for table, columns, values in [
        ("signals", "name, size, value", "'number', 1, '1'"),
        ("signal_keys", "addressee_id, digest", "id, ''"),
        ("waits", "key, blocked_on, targets", "'key', '', '[]'"),
        ("task_requests", "due_at", "now() + interval '1 day'"),
        ("steps", "key, kind, name", "'key', '', ''"),
    ]:
        sql(
            f"INSERT INTO {{schema}}.{table} (task_id, {columns}) "
            f"SELECT id, {values} FROM generate_series(1001, 31000) id"
        )
    assert measure_signal() < initial_cost + 80


def test_drain_skips_a_timeout_only_when_asked_also_on_a_tests_connection(app, receive, caller):
    connection = caller()
    handle = receive.using(connection).enqueue(4, 3600)
    assert [info.state for info in drain(app, connection)] == ["blocked"]
    handle.send_signal(number, 1, connection=connection)
    drain(app, connection)
    advance(app, 3600, connection)
    drain(app, connection)
    handle.send_signal(number, 2, connection=connection)
    assert [info.result for info in drain(app, connection, skip_timeouts=True)] == [
        [1, None, 2, None]
    ]


def test_a_test_context_supplies_signals(receive):
    with context(signals={number: [1, 2]}):
        assert receive(3, 60) == [1, 2, None]
        with pytest.raises(WorkflowError, match=r"context\(signals="):
            receive()
    with context(signals={text: ["a"], number: [1]}) as ctx:
        assert [ctx.wait_for_any(key, [number, text]) for key in "ab"] == [(1, "a"), (0, 1)]
    with pytest.raises(InvalidValue), context(signals={number: ["1"]}):
        pass
