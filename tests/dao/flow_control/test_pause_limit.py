"""`Defer(pause_limit=...)` pauses a limit with the task's outcome."""

import pytest

from pgtasks import Constant, Defer, InvalidOption, Limit, current
from pgtasks.testing import advance, drain
from tests.support.running import run_burst_worker

LIMITS = [Limit("tenant:{tenant}", concurrency=500), Limit("api", concurrency=500)]


def declare_request(app, defer, **options):
    @app.task(limit=LIMITS, **options)
    def request(tenant: str, is_refused: bool = False):
        if is_refused and current().deliveries == 1:
            raise defer

    return request


def list_paused_keys(app):
    return [info.key for info in app.inspector.list_limits() if info.paused]


@pytest.mark.parametrize(
    ("defer", "expected_key", "completed_count"),
    [
        (Defer(100, pause_limit="api"), "api", 0),
        (Defer(100, pause_limit="tenant:a"), "tenant:a", 1),
        (Defer(pause_limit="tenant:{tenant}"), "tenant:a", 1),
        (ExceptionGroup("", [Defer(1), Defer(100, pause_limit="api")]), "api", 0),
    ],
)
def test_a_pause_stops_admitted_and_new_tasks_until_it_ends(
    app, defer, expected_key, completed_count
):
    request = declare_request(app, defer, defer_backoff=Constant(100))
    request.using(priority=1).enqueue("a", True)
    app.enqueue_many([request.bind("a"), request.bind("b")])
    drain(app, skip_waits=False)
    request.enqueue("a")
    advance(app, 50)
    drain(app, skip_waits=False)
    assert list_paused_keys(app) == [expected_key]
    assert app.inspector.count(state="completed") == completed_count
    drain(app)
    assert (list_paused_keys(app), app.inspector.count(state="completed")) == ([], 4)


def test_a_worker_starts_none_of_its_prefetched_tasks(app):
    request = declare_request(app, Defer(100, pause_limit="api"))
    app.enqueue_many(request.bind("a", index == 150) for index in range(190))
    run_burst_worker(app, concurrency=1)
    assert app.inspector.count(state="completed") == 150


def test_the_pause_applies_when_max_defers_archives_the_task(app):
    declare_request(app, Defer(100, pause_limit="api"), max_defers=0).enqueue("a", True)
    [info] = drain(app, skip_waits=False, raise_errors=False)
    assert (info.reason, list_paused_keys(app)) == ("max_defers", ["api"])


@pytest.mark.parametrize(
    ("options", "expected_fix"),
    [({}, "pass one of 'tenant:a', 'api'"), ({"limit": None}, "it has none")],
)
def test_another_key_fails_the_attempt_and_pauses_nothing(app, options, expected_fix):
    request = declare_request(app, Defer(100, pause_limit="tenant:b"), retry_on=KeyError)
    request.using(**options).enqueue("a", True)
    [info] = drain(app, skip_waits=False)
    assert (info.state, list_paused_keys(app)) == ("retry", [])
    assert f"'tenant:b' is not a limit of task 1: {expected_fix}" in info.errors[0].message


def test_a_consumer_pauses_a_limit(app):
    app.enqueue_many([app.call("request").using(limit=Limit("api", concurrency=5))] * 3)
    with app.consumer() as consumer:
        [delivery] = consumer.claim()
        with pytest.raises(InvalidOption, match="pass one of 'api'"):
            delivery.defer(100, pause_limit="llm")
        delivery.defer(100, pause_limit="api")
        assert app.inspector.count(state="blocked") == 2
        assert consumer.claim(3) == []
        app.inspector.resume_limit("api")
        assert len(consumer.claim(3, wait=10)) == 2


@pytest.mark.parametrize("is_returned", [False, True])
def test_a_batch_handler_pauses_a_limit(app, is_returned):
    @app.batch_task(max_size=2, max_wait=0, limit=Limit("api", rate=100))
    def request(items: list[int]):
        if 0 in items and not is_returned:
            raise Defer(100, pause_limit="api")
        return [None if item else Defer(100, pause_limit="api") for item in items]

    app.enqueue_many(map(request.bind, range(6)))
    drain(app, skip_waits=False)
    assert list_paused_keys(app) == ["api"]
    assert app.inspector.count(state="completed") == int(is_returned)


def test_a_task_that_a_concurrent_admission_left_pending_does_not_start(app, sql):
    handle = declare_request(app, Defer()).enqueue("a")
    advance(app, 0)
    assert handle.info().state == "pending"
    sql("INSERT INTO {schema}.limit_overrides (key, paused_until) VALUES ('limit:api', 'infinity')")
    drain(app, skip_waits=False)
    assert (handle.info().state, handle.info().deliveries) == ("blocked", 0)
