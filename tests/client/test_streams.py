import asyncio
import threading
from contextlib import suppress

import psycopg
import pytest

import pgtasks
from pgtasks import Constant, Defer, InvalidOption, Retention, StreamItem, TaskNotFound, testing
from pgtasks.dao.workflows.streams import append_stream_items, select_stream_page
from pgtasks.db.urls import build_conninfo
from pgtasks.errors import OwnershipLost
from pgtasks.model.streams import StreamBatch
from tests.support.commands import Project
from tests.support.running import run_until_finished
from tests.support.waiting import wait_until

LARGE_VALUE = "x" * 1_000_000


def read_values(handle):
    return [item.value for item in handle.read_stream(timeout=20)]


def count_items(sql):
    return sql("SELECT count(*) FROM {schema}.stream_items")[0][0]


@pytest.fixture(params=["worker", "drain", "drain on a connection"])
def run_and_read(request, app, url):
    """Enqueue a task, run it to its end, and return its items as (attempt, value)."""

    def run(task):
        with psycopg.connect(build_conninfo(url)) as connection:
            if request.param == "worker":
                run_until_finished(app, handle := task.enqueue())
            else:
                own = connection if request.param == "drain on a connection" else None
                handle = task.using(own).enqueue()
                testing.drain(app, own, raise_errors=False)
        items = list(handle.read_stream())
        assert [item.offset for item in items] == list(range(1, len(items) + 1))
        for after in range(len(items) + 2):
            assert list(handle.read_stream(after)) == items[after:]
        return [(item.attempt, item.value) for item in items]

    return run


def test_a_reader_resumes_from_any_offset_across_a_retry_and_a_replay(app, run_and_read):
    @app.task(name="child")
    def child() -> None:
        pass

    @app.task(name="report", backoff=Constant(0))
    def report() -> None:
        ctx = pgtasks.current()
        ctx.write_stream(f"started in delivery {ctx.deliveries}")
        ctx.step("load", ctx.write_stream, "inside the step")
        ctx.write_stream("before the sleep")
        ctx.sleep("pause", 0)
        ctx.write_stream("after the sleep")
        if ctx.attempt == 1:
            ctx.write_stream("failing")
            raise ConnectionError
        ctx.child("render", child.bind())
        ctx.write_stream({"done": True})

    assert run_and_read(report) == [
        (1, "started in delivery 1"),
        (1, "inside the step"),
        (1, "before the sleep"),
        (1, "after the sleep"),
        (1, "failing"),
        (2, "after the sleep"),
        (2, {"done": True}),
    ]


def test_a_step_that_suspends_does_not_repeat_its_writes(app, run_and_read):
    @app.task(name="report")
    async def report() -> None:
        ctx = pgtasks.current()

        async def run_stage() -> None:
            ctx.write_stream("b")
            ctx.sleep("pause", 0)
            ctx.write_stream("c")

        ctx.write_stream("a")
        await ctx.astep("stage", run_stage)
        ctx.sleep("last pause", 0)
        ctx.write_stream(None)

    assert [value for _, value in run_and_read(report)] == ["a", "b", "c", None]


def test_writes_around_children_signals_and_a_restart_are_stored_once(app, run_and_read):
    @app.task(name="child")
    def child() -> None:
        pass

    @app.task(name="order", max_attempts=1)
    def order(round_number: int = 1) -> None:
        ctx = pgtasks.current()
        ctx.write_stream(f"a{round_number}")
        ctx.add_compensation("undo", child.bind())
        ctx.write_stream(f"b{round_number}")
        handle = ctx.start_child("child", child.bind())
        assert len(select_stream_page(app.db, ctx.id, 0).items) >= 4 * round_number - 2
        ctx.write_stream(f"c{round_number}")
        with suppress(pgtasks.WaitTimeout):
            ctx.wait_for_signal("approval", pgtasks.Signal("approved"), timeout=0.01)
        ctx.wait_for_all("children", [handle])
        ctx.write_stream(f"d{round_number}")
        if round_number == 1:
            raise pgtasks.Restart(2)

    assert " ".join(value for _, value in run_and_read(order)) == "a1 b1 c1 d1 a2 b2 c2 d2"


def test_a_deferred_task_and_a_failed_task_keep_every_write(app, run_and_read):
    @app.task(name="poll", max_attempts=1, unique=True)
    def poll() -> None:
        ctx = pgtasks.current()
        ctx.write_stream("polling")
        raise Defer(0) if ctx.defers < 2 else ValueError()

    assert run_and_read(poll) == [(1, "polling")] * 3


@pytest.mark.parametrize("is_replay", [False, True])
def test_an_item_reaches_the_reader_while_the_handler_runs(app, release, is_replay):
    @app.task(name="chat")
    def chat() -> None:
        ctx = pgtasks.current()
        ctx.write_stream("é")
        if is_replay:
            ctx.sleep("pause", 0)
        ctx.write_stream("second")
        release.wait(30)
        ctx.write_stream("third")

    async def read_rest(handle):
        return [item async for item in handle.aread_stream(2, timeout=20)]

    with app.worker():
        items = (handle := chat.enqueue()).read_stream(timeout=20)
        assert [next(items), next(items)] == [StreamItem(1, 1, "é"), StreamItem(2, 1, "second")]
        with pytest.raises(TimeoutError, match="has not written to its stream after 0.01 s"):
            next(handle.read_stream(2, timeout=0.01))
        release.set()
        assert asyncio.run(read_rest(handle)) == list(items) == [StreamItem(3, 1, "third")]


def test_writes_from_several_threads_are_each_stored_once_in_order(app):
    @app.task(name="count")
    def count() -> None:
        ctx = pgtasks.current()

        def write_numbers(thread_index):
            for number in range(3000):
                ctx.write_stream([thread_index, number])

        threads = [threading.Thread(target=write_numbers, args=[index]) for index in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    with app.worker():
        for handle in [count.enqueue(), count.enqueue()]:
            values = read_values(handle)
            for index in range(3):
                assert [number for i, number in values if i == index] == list(range(3000))
    assert len(select_stream_page(app.db, handle.id, 0).items) == 1000


def test_writes_are_stored_before_a_step_and_a_completion_although_the_process_dies(app, tmp_path):
    with Project(tmp_path) as project:
        project.write_app("""
            import psycopg

            @app.task(name="export", isolated=True, backoff=pgtasks.Constant(0))
            def export(mode: str) -> None:
                ctx = pgtasks.current()
                for number in range(3):
                    ctx.write_stream(number)
                if mode == "step":
                    ctx.step("upload", int)
                elif mode == "complete":
                    with psycopg.connect(app.conninfo) as connection:
                        ctx.complete(connection)
                if mode != "return" and ctx.attempt == 1:
                    os._exit(1)
        """)
        handles = [app.call("export", mode=m).enqueue() for m in ("return", "step", "complete")]
        project.start_worker(app, "--concurrency", 1)
        for handle in handles:
            assert [(i.attempt, i.value) for i in handle.read_stream(timeout=60)] == [
                (1, number) for number in range(3)
            ]


def test_a_repeated_batch_is_stored_once_and_a_stale_token_stores_nothing(app, sql):
    handle = app.call("export").enqueue()
    sql("UPDATE {schema}.tasks SET state = 'active', token = 7")
    for start, values in [(0, ["1", "2"]), (0, ["1", "2", "3"]), (1, ["2"]), (5, ["6"])]:
        append_stream_items(app.db, [StreamBatch(handle.id, 7, 1, start, values)])
    [result] = append_stream_items(app.db, [StreamBatch(handle.id, 8, 2, 0, ["9"])]).values()

    assert not result.is_owned
    assert [item.value for item in select_stream_page(app.db, handle.id, 0).items] == [1, 2, 3]


def test_a_write_after_the_attempt_has_ended_raises(app):
    contexts = []

    @app.task(name="leak")
    def leak(should_write: bool) -> None:
        contexts.append(ctx := pgtasks.current())
        if should_write:
            ctx.write_stream(1)

    app.enqueue_many([leak.bind(True), leak.bind(False)])
    testing.drain(app)
    assert len(contexts) == 2
    for ctx in contexts:
        with pytest.raises(OwnershipLost, match="has ended"):
            ctx.write_stream(2)


@pytest.mark.parametrize("writes_per_delivery", [17, 6])
def test_a_stream_over_its_limit_archives_the_task_and_keeps_its_items(app, writes_per_delivery):
    @app.task(name="flood")
    def flood() -> None:
        for _ in range(writes_per_delivery):
            pgtasks.current().write_stream(LARGE_VALUE)
        raise Defer(0)

    info = run_until_finished(app, handle := flood.enqueue())

    assert (info.state, info.reason) == ("archived", "bad_result")
    assert "limit of 16,777,216 bytes" in info.errors[-1].message
    assert read_values(handle) == [LARGE_VALUE] * 16
    assert len(select_stream_page(app.db, handle.id, 0).items) == 2


def test_invalid_values_and_offsets_are_refused(app):
    values = []
    with testing.context(stream=values) as ctx:
        ctx.write_stream({"a": 1})
        for invalid_value in (object(), float("nan"), LARGE_VALUE * 2):
            with pytest.raises(pgtasks.InvalidValue, match="ctx.write_stream: .*the value"):
                ctx.write_stream(invalid_value)
        ctx.step("next", ctx.write_stream, 2)
    assert values == [{"a": 1}, 2]

    handle = app.call("export").enqueue()
    for read in (handle.read_stream, handle.aread_stream):
        with pytest.raises(InvalidOption, match="after must be an integer .* not -1"):
            read(-1)


def test_a_locked_or_refused_stream_delays_no_other(app, sql, url, release):
    may_write = threading.Event()

    @app.task(name="chat", max_attempts=1)
    def chat(text: str) -> None:
        may_write.wait(30)
        pgtasks.current().write_stream(text)
        release.wait(30)

    sql("""ALTER TABLE {schema}.stream_items ADD CHECK (value::text <> '"refused"')""")
    locked, refused, other = app.enqueue_many(map(chat.bind, ["locked", "refused", "other"]))
    with app.worker():
        wait_until(lambda: app.inspector.count(state="active") == 3)
        with psycopg.connect(build_conninfo(url)) as connection:
            connection.execute(f"SELECT FROM {app.schema}.tasks WHERE id = {locked.id} FOR UPDATE")
            may_write.set()
            assert next(other.read_stream(timeout=20)).value == "other"
        assert next(locked.read_stream(timeout=20)).value == "locked"
        release.set()
        with pytest.raises(pgtasks.TaskFailed, match="bad_result.*check constraint"):
            refused.result(20)


@pytest.mark.parametrize("removal", ["delete", "prune", "no retention"])
def test_a_stream_is_deleted_with_its_task(app, sql, removal):
    app.configure(retention=Retention(completed=0 if removal == "no retention" else 60))

    @app.task(name="export", backoff=Constant(0))
    def export() -> None:
        if (ctx := pgtasks.current()).attempt == 1:
            ctx.write_stream(1)
            raise ConnectionError

    handle = export.enqueue()
    testing.drain(app)
    if removal != "no retention":
        assert count_items(sql) == 1
        testing.advance(app, 61)
    if removal == "delete":
        app.inspector.delete(id=handle.id)
    else:
        app.inspector.maintain()

    assert count_items(sql) == 0
    with pytest.raises(TaskNotFound):
        read_values(handle)
