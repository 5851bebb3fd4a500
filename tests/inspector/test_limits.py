"""Listing, overriding and pausing limits."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from pgtasks import InvalidOption, Limit
from pgtasks.inspector import LimitValues, limits
from pgtasks.testing import advance, drain


def enqueue_jobs(app, limit, count=1):
    app.enqueue_many([app.call("job").using(limit=limit)] * count)


def get_limit(app, key):
    return app.inspector.list_limits(prefix=key, limit=1)[0]


@pytest.fixture
def consumer(app):
    with app.consumer() as consumer:
        yield consumer


def test_a_limit_is_listed_with_its_values_and_counts(app, consumer):
    enqueue_jobs(app, Limit("api", concurrency=3, rate=50, per=60), 10)
    assert len(consumer.claim(2)) == 2
    advance(app, 5)
    app.inspector.set_limit("api", rate=20)
    [info] = app.inspector.list_limits()
    assert (info.key, info.concurrency, info.rate, info.per) == ("api", 3, 20, 60)
    assert (info.declared, info.override) == (LimitValues(3, 50, 60), LimitValues(rate=20))
    assert (info.running, info.waiting, info.capped, info.paused) == (2, 8, False, False)
    assert 5 <= info.oldest_wait < 60


def test_a_limit_is_listed_before_a_worker_has_seen_it(app):
    app.task(name="job", limit=Limit("api", concurrency=3))(lambda: None).enqueue()
    [info] = app.inspector.list_limits()
    assert (info.key, info.concurrency, info.waiting) == ("api", 3, 1)


def test_tasks_with_several_limits_count_at_the_limit_that_holds_them_back(app, monkeypatch):
    job = app.task(name="job")(lambda: None)
    app.inspector.pause_limit("api")
    for tenant in "ab":
        both = [Limit(f"tenant:{tenant}", concurrency=2), Limit("api", rate=9)]
        app.enqueue_many([job.using(limit=both).bind()] * 10)
    advance(app, 0)
    counts = {info.key: (info.waiting, info.capped) for info in app.inspector.list_limits()}
    assert counts == {"api": (20, False), "tenant:a": (10, False), "tenant:b": (10, False)}
    monkeypatch.setattr(limits, "_MAX_COUNTED_TASKS", 15)
    assert (get_limit(app, "api").waiting, get_limit(app, "api").capped) == (15, True)


def test_pages_have_each_key_once(app):
    job = app.task(name="job")(lambda: None)
    keys = ["a", "b%", "b1", "b2", "bé", "c"]
    for key in keys[::2]:
        app.inspector.set_limit(key, concurrency=1)
    for key in keys[1:]:
        job.using(limit=Limit(key, rate=1)).enqueue()
    first = app.inspector.list_limits(prefix="b", limit=3)
    second = app.inspector.list_limits(prefix="b", limit=3, cursor=first.next_cursor)
    assert ([info.key for info in first + second], second.next_cursor) == (keys[1:5], None)
    assert [info.key for info in app.inspector.list_limits()] == keys


def test_an_override_applies_to_the_backlog_and_outlasts_new_declarations(app, consumer):
    enqueue_jobs(app, Limit("api", concurrency=5), 20)
    deliveries = consumer.claim()
    app.inspector.set_limit("api", concurrency=2)
    enqueue_jobs(app, Limit("api", concurrency=7))
    deliveries += consumer.claim(20)
    assert len(deliveries) == 2
    assert [app.inspector.reset_limit("api") for _ in range(2)] == [True, False]
    assert len(consumer.claim(20)) == 5


def test_a_task_that_costs_more_than_an_override_runs_alone(app, consumer):
    job = app.task(name="job", limit=Limit("gpu", concurrency=8, cost="{cost}"))(lambda cost: None)
    app.enqueue_many(map(job.bind, [1, 6, 1]))
    app.inspector.set_limit("gpu", concurrency=2)
    for expected_cost in (1, 6, 1):
        [delivery] = consumer.claim(3, wait=10)
        assert delivery.args == {"cost": expected_cost}
        delivery.complete()


def test_a_pause_lasts_until_its_end_or_until_resumed(app):
    job = app.task(name="job", limit=Limit("{key}", rate=100))(lambda key: key)
    app.inspector.pause_limit("timed", timedelta(hours=1))
    app.inspector.pause_limit("endless")
    app.inspector.pause_limit("endless", 1)
    app.enqueue_many(map(job.bind, ["timed", "endless"]))
    assert drain(app, skip_waits=False) == []
    endless, timed = app.inspector.list_limits()
    assert (endless.paused, endless.paused_until, timed.paused) == (True, None, True)
    assert timed.paused_until > datetime.now(UTC) + timedelta(minutes=50)
    assert [info.result for info in drain(app)] == ["timed"]
    assert [app.inspector.resume_limit("endless") for _ in range(2)] == [True, False]
    assert [info.result for info in drain(app)] == ["endless"]


def test_a_listed_key_that_was_hashed_names_its_limit(app):
    app.inspector.pause_limit("line\n" * 100)
    [info] = app.inspector.list_limits()
    assert app.inspector.resume_limit(info.key)
    assert app.inspector.list_limits() == []


def test_the_async_forms(app):
    async def change_limit():
        await app.inspector.aset_limit("api", rate=5, per=2)
        await app.inspector.apause_limit("api", 60)
        [info] = await app.inspector.alist_limits()
        assert (info.rate, info.per, info.paused, info.declared) == (5, 2, True, None)
        return await app.inspector.areset_limit("api"), await app.inspector.aresume_limit("api")

    assert asyncio.run(change_limit()) == (True, True)


def test_invalid_arguments_are_refused(app):
    inspector = app.inspector
    for call, expected_message in [
        (lambda: inspector.set_limit("api"), "changes nothing"),
        (lambda: inspector.set_limit("api", concurrency=0), "concurrency must be an integer"),
        (lambda: inspector.pause_limit(" "), "not blank"),
        (lambda: inspector.pause_limit("api", -1), "duration must be"),
        (lambda: inspector.list_limits(cursor=7), "cursor must be printable text"),
        (lambda: inspector.list_limits(prefix="\0"), "prefix must be printable text"),
    ]:
        with pytest.raises(InvalidOption, match=expected_message):
            call()
    assert inspector.list_limits() == []
