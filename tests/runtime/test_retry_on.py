"""`retry_on` chooses the exceptions that are retried."""

import asyncio

import pytest

from pgtasks import Constant, DatabaseUnavailable, InvalidOption, Retry
from pgtasks.testing import drain

OPTIONS = {"max_attempts": 3, "backoff": Constant(0)}


def test_only_listed_exceptions_are_retried(app):
    wrapped = ValueError()
    wrapped.__cause__ = ConnectionError()
    cases = [
        (ConnectionResetError(), 3),
        (Retry(0), 3),
        (ExceptionGroup("all", [ConnectionError(), ExceptionGroup("nested", [KeyError()])]), 3),
        (ValueError(), 1),
        (wrapped, 1),
        (ExceptionGroup("some", [ConnectionError(), ValueError()]), 1),
    ]

    @app.task(retry_on=[ConnectionError, KeyError], **OPTIONS)
    def fail(index: int):
        raise cases[index][0]

    @app.task(retry_on=(ConnectionError, KeyError), **OPTIONS)
    async def fail_async(index: int):
        raise cases[index][0]

    indexes = range(len(cases))
    handles = app.enqueue_many(task.bind(index) for task in (fail, fail_async) for index in indexes)
    drain(app, raise_errors=False)
    results = [(info.reason, info.attempt) for info in (handle.info() for handle in handles)]
    assert results == [("error", attempt_count) for _, attempt_count in cases] * 2


def test_failures_that_the_handler_did_not_raise_are_retried(app):
    @app.task(name="sleep", retry_on=KeyError, timeout=0.01, **OPTIONS)
    async def sleep(seconds: int):
        await asyncio.sleep(seconds)

    @app.task(retry_on=(), **OPTIONS)
    def lose_database():
        raise DatabaseUnavailable

    sleep.enqueue(60)
    app.call("sleep", seconds="text").enqueue()
    lose_database.enqueue()
    results = {info.reason: info.attempt for info in drain(app, raise_errors=False)}
    assert results == {"timeout": 3, "bad_arguments": 3, "error": 3}


@pytest.mark.parametrize("value", ["KeyError", KeyError(), (KeyError, int), lambda error: True])
def test_retry_on_takes_only_exception_classes(app, value):
    with pytest.raises(InvalidOption, match="retry_on must be exception classes"):
        app.task(name="job", retry_on=value)(lambda: None)


def test_retry_on_is_refused_in_using(app):
    with pytest.raises(InvalidOption, match="retry_on can only be set on the"):
        app.call("job").using(retry_on=KeyError)


def test_retry_on_applies_to_each_item_of_a_batch(app):
    @app.batch_task(max_size=4, max_wait=0, retry_on=ConnectionError, **OPTIONS)
    def index(items: list[str]):
        errors = {"transient": ConnectionError(), "permanent": ValueError()}
        return [errors.get(item) for item in items]

    handles = app.enqueue_many(map(index.bind, ["valid", "transient", "permanent"]))
    drain(app, raise_errors=False)
    results = [(info.state, info.attempt) for info in (handle.info() for handle in handles)]
    assert results == [("completed", 1), ("archived", 3), ("archived", 1)]
