"""Outcomes of handlers that raise an exception or return an invalid result."""

import asyncio
import functools
import inspect
import pickle
from datetime import UTC, datetime, timedelta

import pytest

import pgtasks
from pgtasks import Constant, DeadLetter, Defer, Linear, Retry, SkipRetry
from pgtasks.codec import MAX_PAYLOAD
from pgtasks.dao.tasks.transition import MAX_ERRORS
from pgtasks.model.failures import MAX_MESSAGE_LENGTH, MAX_TRACEBACK_LENGTH
from tests.support.running import run_burst_worker, run_until_finished

NO_BACKOFF = Constant(0)


def enqueue_failing_task(app, error, **options):
    """Enqueue a task that raises `error`."""

    def fail():
        raise error

    return app.task(name=f"fail {len(app.handlers)}", **options)(fail).enqueue()


def wrap_in_sync_function(function):
    return functools.wraps(function)(lambda *args: function(*args))


def get_delay(handle):
    info = handle.info()
    return (info.run_at - info.updated_at).total_seconds()


def iterate_delays(app, sql, handle, run_count):
    """Run the task `run_count` times. Yield the delay after each run, and skip that delay."""
    for _ in range(run_count):
        deliveries = handle.info().deliveries
        run_burst_worker(app)
        assert handle.info().deliveries == deliveries + 1
        yield get_delay(handle)
        sql("UPDATE {schema}.tasks SET run_at = now()")


def test_five_attempts_run_five_times_and_each_stores_its_traceback(app):
    line_numbers = []

    @app.task(max_attempts=5, backoff=NO_BACKOFF)
    def clear_and_fail(items: list[int]):
        items.clear()
        line_numbers.append(inspect.currentframe().f_lineno + 1)
        raise LookupError(f"run {len(line_numbers)}")

    info = run_until_finished(app, clear_and_fail.enqueue([1, 2]))

    assert (info.state, info.reason, info.args) == ("archived", "error", {"items": [1, 2]})
    assert [(e.attempt, e.summary) for e in info.errors] == [
        (run, f"LookupError: run {run}") for run in range(1, 6)
    ]
    for error in info.errors:
        assert f'"{__file__}", line {line_numbers[0]}' in error.traceback.splitlines()[1]
        assert info.created_at <= error.time <= info.finished_at


def test_each_retry_waits_for_its_backoff(app, sql):
    handle = enqueue_failing_task(app, ValueError(), backoff=Linear(100))

    assert list(iterate_delays(app, sql, handle, 3)) == [100, 200, 300]


def test_a_backoff_function_chooses_the_delay_or_archives(app):
    def choose_delay(context, error):
        return {"wait": 100 * context.attempt, "stop": None, "invalid": "soon"}[str(error)]

    @app.task(backoff=choose_delay)
    def fail(message: str):
        raise ValueError(message)

    delays = {}
    app.on("retry")(lambda event: delays.setdefault(event.id, event.delay))
    wait, stop, invalid, broken = map(fail.enqueue, ["wait", "stop", "invalid", "unknown"])
    overridden = fail.using(backoff=Constant(70)).enqueue("stop")
    run_burst_worker(app)

    assert (get_delay(wait), get_delay(overridden), stop.info().state) == (100, 70, "archived")
    assert [delays[invalid.id], delays[broken.id]] == pytest.approx([1, 1], abs=0.2)


def test_retry_sets_the_delay_and_uses_an_attempt(app):
    retried, last = (
        enqueue_failing_task(app, Retry(90)),
        enqueue_failing_task(app, Retry(90), max_attempts=1),
    )
    run_burst_worker(app)

    assert (retried.info().state, retried.info().attempt, get_delay(retried)) == ("retry", 1, 90)
    assert last.info().state == "archived"


def test_skip_retry_archives_at_once_also_as_a_cause_a_member_or_a_subclass(app):
    class Declined(SkipRetry):
        def __init__(self, card):
            self.card = card

    wrapped = RuntimeError("wrapped")
    wrapped.__cause__ = SkipRetry("no")
    group = ExceptionGroup("both", [ValueError(), SkipRetry("no", result=object())])
    errors = [SkipRetry("no", result={"code": 4}), wrapped, group, Declined(7)]
    handles = [enqueue_failing_task(app, error) for error in errors]
    run_burst_worker(app)

    infos = [handle.info() for handle in handles]
    assert {(i.state, i.reason, i.attempt) for i in infos} == {("archived", "skip_retry", 1)}
    assert [info.result for info in infos] == [{"code": 4}, None, None, None]


def test_defers_back_off_and_use_no_attempt(app, sql):
    delays, attempts = [], []

    @app.task(max_attempts=1)
    def poll():
        attempts.append(pgtasks.current().attempt)
        if pgtasks.current().defers < 6:
            raise Defer

    @app.on("deferred")
    def skip_delay(event):
        delays.append(event.delay)
        sql("UPDATE {schema}.tasks SET run_at = now() WHERE state = 'scheduled'")

    info = run_until_finished(app, poll.enqueue())

    assert delays == [0.2, 0.4, 0.8, 1.6, 3.2, 5]
    assert (attempts, info.state, info.errors) == ([1] * 7, "completed", [])


def test_one_defer_more_than_max_defers_archives(app, sql):
    handle = enqueue_failing_task(app, Defer(), max_defers=2, defer_backoff=Linear(100))
    assert list(iterate_delays(app, sql, handle, 2)) == [100, 200]
    run_burst_worker(app)

    assert (handle.info().state, handle.info().reason) == ("archived", "max_defers")


def test_a_dead_letter_is_enqueued_once_with_the_arguments_and_every_error(app):
    letters = []

    @app.task(queue="dead_letters")
    def record_dead_letter(letter: DeadLetter):
        letters.append((pgtasks.current().queue, letter))

    @app.task(name="divide", dead_letter=record_dead_letter, max_attempts=2, backoff=NO_BACKOFF)
    def divide(by: int) -> float:
        return 1 / by

    failed = divide.enqueue(0)
    divide.enqueue(1)
    divide.using(dead_letter=None).enqueue(0)
    divide.enqueue(0).cancel()
    run_burst_worker(app)

    errors = failed.info().errors
    assert len(errors) == 2
    assert letters == [
        ("dead_letters", DeadLetter(failed.id, "divide", "default", {"by": 0}, "error", errors))
    ]


def test_a_past_deadline_never_calls_the_handler(app):
    calls = []
    task = app.task(name="late", deadline=datetime(2000, 1, 1, tzinfo=UTC))(calls.append)
    handles = [task.enqueue(1), task.using(delay=3600).enqueue(2)]
    run_burst_worker(app)

    assert (calls, [handle.info().reason for handle in handles]) == ([], ["expired"] * 2)


def test_the_error_history_keeps_the_first_and_the_latest(app):
    attempts = 5 * MAX_ERRORS
    handle = enqueue_failing_task(app, ValueError(), max_attempts=attempts, backoff=NO_BACKOFF)
    run_burst_worker(app)

    stored_attempts = [error.attempt for error in handle.info().errors]
    assert stored_attempts == [1, *range(attempts - MAX_ERRORS + 2, attempts + 1)]


class UnprintableError(Exception):
    def __str__(self):
        raise RuntimeError


class UnreadableResultError(SkipRetry):
    def __init__(self): ...

    @property
    def result(self):
        raise RuntimeError


def test_no_exception_stops_its_outcome_from_being_recorded(app):
    circular = ValueError("circular")
    circular.__cause__ = circular
    chained = ValueError("chained")
    chained.__cause__ = ValueError("x" * 1_000_000)
    errors = [
        ValueError("start" + "x" * 50_000_000 + "end"),
        ValueError("nul \0 and surrogate \ud800"),
        *(UnprintableError(), UnreadableResultError(), circular, chained),
        *(SystemExit(1), KeyboardInterrupt(), asyncio.CancelledError(), pgtasks.Suspend()),
    ]
    handles = [enqueue_failing_task(app, error, max_attempts=1) for error in errors]
    unaffected = app.task(name="unaffected")(lambda: "ok").enqueue()
    run_burst_worker(app, concurrency=1)

    stored = [error for handle in handles for error in handle.info().errors]
    assert {handle.info().state for handle in handles} == {"archived"}
    assert max(len(error.message) for error in stored) <= MAX_MESSAGE_LENGTH
    assert max(len(error.traceback) for error in stored) <= MAX_TRACEBACK_LENGTH
    assert stored[0].message.startswith("start") and stored[0].message.endswith("end")
    assert stored[1].message == r"nul \x00 and surrogate \ud800"
    assert unaffected.result(0) == "ok"


def test_the_delay_of_a_retry_or_defer_subclass_is_validated(app):
    def create_signal(signal, delay):
        return type("CustomSignal", (signal,), {"__init__": lambda self: None, "delay": delay})()

    valid_handles = [
        enqueue_failing_task(app, create_signal(signal, timedelta(hours=1)))
        for signal in (Retry, Defer)
    ]
    invalid_handles = [
        enqueue_failing_task(app, create_signal(signal, "30"), max_attempts=1)
        for signal in (Retry, Defer)
    ]
    run_burst_worker(app)

    assert [get_delay(handle) for handle in valid_handles] == [3600, 3600]
    for handle in invalid_handles:
        assert "delay must be a number of seconds" in handle.info().errors[0].message


def test_handlers_with_identical_code_have_distinct_tracebacks(app):
    handles = {}
    for filename in "mail.py", "billing.py":
        module = {}
        exec(compile("def run(): raise NotImplementedError", filename, "exec"), module)
        handles[filename] = app.task(name=filename, max_attempts=1)(module["run"]).enqueue()
    run_burst_worker(app)

    for filename, handle in handles.items():
        assert f'"{filename}", line 1' in handle.info().errors[0].traceback


@pytest.mark.parametrize(
    "wrap", [lambda fail: fail, wrap_in_sync_function], ids=["bare", "decorated"]
)
def test_an_async_handler_that_raises_anything_fails_only_its_own_attempt(app, wrap):
    errors = [SystemExit(1), KeyboardInterrupt(), asyncio.CancelledError(), GeneratorExit()]

    @app.task(max_attempts=1)
    @wrap
    async def fail(index: int):
        await asyncio.sleep(0)
        raise errors[index]

    handles = [fail.enqueue(index) for index in range(len(errors))]
    run_burst_worker(app, concurrency=1)

    assert [h.info().errors[0].class_name for h in handles] == [type(e).__name__ for e in errors]


def test_a_result_that_cannot_be_stored_archives_its_task_and_no_other(app):
    results = [object(), float("nan"), "\0", "\ud800", "x" * MAX_PAYLOAD, iter([1]), "ok"]
    task = app.task(name="return_result", backoff=NO_BACKOFF)(lambda index: results[index])
    *invalid_handles, valid_handle = app.enqueue_many(
        task.bind(index) for index in range(len(results))
    )
    invalid_handles.append(
        app.task(name="pickled", serializer=pickle)(lambda: lambda: None).enqueue()
    )
    run_burst_worker(app)

    final_states = {
        (info.state, info.reason, info.deliveries) for info in (h.info() for h in invalid_handles)
    }
    assert final_states == {("archived", "bad_result", 1)}
    assert valid_handle.result(0) == "ok"


def test_a_row_that_violates_a_constraint_does_not_block_its_batch(app, sql):
    task = app.task(name="noop")(lambda: None)
    sql("ALTER TABLE {schema}.tasks ADD CHECK (queue <> 'rejected' OR state <> 'completed')")
    rejected, *others = app.enqueue_many([task.using(queue="rejected").bind(), *[task.bind()] * 20])
    run_burst_worker(app)

    assert (rejected.info().state, rejected.info().reason) == ("archived", "bad_result")
    assert {handle.info().state for handle in others} == {"completed"}


def test_a_handler_that_cancels_its_asyncio_task_does_not_cancel_the_next(app):
    @app.task
    async def cancel_current_task():
        asyncio.current_task().cancel()

    @app.task
    async def wait():
        await asyncio.sleep(0)

    handles = app.enqueue_many([cancel_current_task.bind(), wait.bind()] * 50)
    run_burst_worker(app, concurrency=1)
    assert [error for handle in handles for error in handle.info().errors] == []
