"""The call shape and a described result depend on the exact JSON text, which each copy keeps."""

import functools
from datetime import date

import msgspec
import pytest

from pgtasks import DeadLetter, current
from pgtasks.testing import drain
from tests.support.running import run_burst_worker

DAY = date(2030, 1, 1)
EXPECTED = ((1,), {"second": 2}, DAY)


@pytest.fixture
def report(app):
    def report_call(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return args, kwargs, function(*args, **kwargs)

        return wrapper

    @app.task(name="report")
    @report_call
    def report(first, second):
        return DAY

    return report


def test_schedules_children_debounce_and_revival_keep_both_forms(app, report):
    @app.task
    def parent():
        return current().child("child", report.bind(1, second=2))

    app.inspector.put_schedule("job", report.bind(1, second=2), every=3600)
    debounced = report.using(unique="key", debounce=0.01)
    handles = [parent.enqueue(), debounced.enqueue(0, 0), debounced.enqueue(1, second=2)]
    handles.append(revived := report.enqueue(1, second=2))
    revived.cancel()
    app.inspector.run(id=revived.id)
    app.inspector.update(revived.id, priority=1)
    handles.append(report.handle(app.inspector.trigger_schedule("job")))
    drain(app)
    assert [handle.result(0) for handle in handles] == [EXPECTED] * 5


def test_readers_without_the_handler_get_plain_json(app, report):
    letters, args = [], {"first": 1, "second": 2}

    @app.task
    def notify(letter: DeadLetter) -> None:
        letters.append(letter.args)

    app.inspector.archive(id=report.using(dead_letter=notify).enqueue(1, second=2).id)
    handle = report.enqueue(1, second=2)
    with app.consumer() as consumer:
        assert args in [delivery.args for delivery in consumer.claim(2)]
    run_burst_worker(app)
    [listed] = app.inspector.tasks(state="completed", args=args)
    for info in (listed, app.inspector.get(handle.id)):
        plain = msgspec.json.decode(msgspec.json.encode(info))
        assert (plain["args"], plain["result"]) == (args, [[1], {"second": 2}, "2030-01-01"])
    assert letters == [args]
