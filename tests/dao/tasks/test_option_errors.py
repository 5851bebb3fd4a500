"""A stored option that does not decode affects neither other options nor other tasks."""

import time

import pytest

from pgtasks import Constant, DeadLetter
from pgtasks.model.options import Options, get_options_error, load_options
from pgtasks.testing import drain
from tests.support.running import run_burst_worker

INVALID_BACKOFF = '{"backoff": {"kind": "fibonacci", "base": 1, "cap": null, "jitter": 0}}'


@pytest.fixture
def merge_stored_options(sql):
    update = "UPDATE {schema}.tasks SET options = coalesce(options, '{}')::jsonb || %s::jsonb"
    return lambda handle, text: sql(f"{update} WHERE id = %s", [text, handle.id])


@pytest.mark.parametrize("value", ['"soon"', "-1", "1e999", "1e300", "[]"])
def test_an_invalid_option_has_its_default_and_is_named(value):
    text = f'{{"timeout": 5, "retention": {value}, "unknown": 1}}'
    assert load_options(text) == Options(timeout=5)
    assert f"retention={value} is invalid" in get_options_error(text)


def test_timeout_and_dead_letter_hold_beside_an_invalid_option(app, merge_stored_options):
    letters = []

    @app.task
    def record_letter(letter: DeadLetter) -> None:
        letters.append(letter.reason)

    @app.task(timeout=0.01, max_attempts=1, dead_letter=record_letter)
    def sleep_task() -> None:
        time.sleep(0.1)

    merge_stored_options(handle := sleep_task.enqueue(), INVALID_BACKOFF)
    run_burst_worker(app)
    option_error, timeout_error = handle.info().errors
    assert (option_error.class_name, timeout_error.reason) == ("InvalidOption", "timeout")
    assert "fibonacci" in option_error.message
    assert letters == ["timeout"]


@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.parametrize("text", [INVALID_BACKOFF, "not JSON", "[]"])
def test_the_task_and_its_batch_complete(app, sql, by_name, text):
    task = app.task(name="job")(lambda: None)
    handles = app.enqueue_many([app.call("job") if by_name else task.bind()] * 3)
    sql("UPDATE {schema}.tasks SET options = %s WHERE id = %s", [text, handles[1].id])
    run_burst_worker(app)
    assert [handle.info().state for handle in handles] == ["completed"] * 3
    assert [len(handle.info().errors) for handle in handles] == [0, 1, 0]


def test_retries_report_an_invalid_option_once(app, merge_stored_options):
    task = app.task(name="job", max_attempts=3, backoff=Constant(0))(lambda: 1 / 0)
    merge_stored_options(handle := task.enqueue(), '{"timeout": "soon"}')
    drain(app, raise_errors=False)
    class_names = [error.class_name for error in handle.info().errors]
    assert class_names == ["InvalidOption", *["ZeroDivisionError"] * 3]


def test_an_update_keeps_the_valid_options_and_reports_the_invalid(app, sql, merge_stored_options):
    handle = app.task(name="job", timeout=5)(lambda: None).enqueue()
    merge_stored_options(handle, INVALID_BACKOFF)
    [error] = app.inspector.update(handle.id, priority=1).errors
    assert "backoff=" in error.message
    assert sql("SELECT options::jsonb FROM {schema}.tasks") == [({"timeout": 5},)]
