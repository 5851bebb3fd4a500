"""`start_timeout`, and `deadline` as a timedelta."""

import time
from datetime import timedelta

import pytest

import pgtasks
from pgtasks import Constant, DeadLetter, Defer, InvalidOption, Limit
from pgtasks.runtime.heartbeat import renew_holders
from pgtasks.runtime.session import WorkerSession
from pgtasks.runtime.settings import WorkerSettings
from pgtasks.testing import advance, drain
from tests.support.running import run_burst_worker, run_until_finished

HOUR = timedelta(hours=1)


def declare_job(app, **options):
    return app.task(name="job", **options)(lambda: None)


def list_states(handles):
    return [handle.info().state for handle in handles]


def test_a_relative_deadline_counts_from_each_enqueue(app, sql):
    job = declare_job(app, deadline=HOUR)
    handles = [job.enqueue(), app.call("job").enqueue(), *app.enqueue_many([job.bind()] * 2)]
    [(sql_id,)] = sql("SELECT {schema}.enqueue('job')")
    longer = app.call("job").using(deadline=2 * HOUR).enqueue()
    unbounded = [call.using(deadline=None).enqueue() for call in (job.bind(), app.call("job"))]
    advance(app, 3500)
    for info in map(app.inspector.get, [sql_id, *(handle.id for handle in handles)]):
        assert (info.state, info.deadline - info.created_at) == ("pending", HOUR)
    advance(app, 200)
    assert {handle.info().reason for handle in handles} == {"expired"}
    assert list_states([longer, *unbounded]) == ["pending"] * 3
    updated = app.inspector.update(longer.id, deadline=HOUR)
    assert abs(updated.deadline - updated.updated_at - HOUR) < timedelta(seconds=10)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"deadline": 60}, "or a timedelta from the enqueue, not 60"),
        ({"deadline": -HOUR}, "deadline must be between 0 seconds"),
        ({"deadline": HOUR, "delay": 3600}, r"deadline \(3600 s .* longer than delay \(3600 s\)"),
        ({"start_timeout": 0}, "start_timeout must be more than 0"),
    ],
)
def test_invalid_time_limits_are_refused(options, expected_message):
    with pytest.raises(InvalidOption, match=expected_message):
        declare_job(pgtasks.App(), **options)


def test_start_timeout_counts_from_the_due_time(app):
    letters = []

    @app.task
    def record_letter(letter: DeadLetter):
        letters.append(letter.reason)

    job = declare_job(app, start_timeout=100, delay=1000, dead_letter=record_letter)
    unknown_name = app.call("unknown").using(start_timeout=100, delay=1000)
    handles = [job.enqueue(), app.call("job").enqueue(), unknown_name.enqueue()]
    advance(app, 1050)
    assert list_states(handles) == ["pending"] * 3
    advance(app, 60)
    drain(app)
    for info in (handle.info() for handle in handles):
        assert (info.state, info.reason, info.attempt) == ("archived", "expired", 0)
        assert "start_timeout (100 s)" in info.errors[0].message
    assert letters == ["expired"] * 2


def test_start_timeout_includes_the_wait_for_a_limit(app):
    job = declare_job(app, start_timeout=150, limit=Limit("api", rate=1, per=100))
    handles = [job.enqueue() for _ in range(3)]
    drain(app)
    assert list_states(handles) == ["completed", "completed", "archived"]


def test_start_timeout_does_not_apply_after_the_first_start(app):
    @app.task(start_timeout=60, backoff=Constant(3600))
    def job():
        ctx = pgtasks.current()
        if ctx.deliveries == 1:
            raise ValueError
        if ctx.deliveries == 2:
            raise Defer(3600)
        ctx.sleep("sleep", 3600)

    handle = job.enqueue()
    for _ in range(4):
        drain(app, skip_waits=False)
        advance(app, 2 * HOUR)
    assert (handle.info().state, handle.info().deliveries) == ("completed", 4)


def test_start_timeout_does_not_stop_a_running_task(app):
    @app.task(start_timeout=60)
    def job():
        advance(app, 120)

    assert run_until_finished(app, job.enqueue()).state == "completed"


def test_a_claimed_task_does_not_start_after_its_start_timeout(app, sql):
    handle = declare_job(app, start_timeout=60).enqueue()
    session = WorkerSession(app, app.db, WorkerSettings())
    renew_holders(app.db, [session])

    def claim_task():
        session.claim_policy.scan_queues()
        return session.claim_tasks(1)[0]

    session.store_outcome(claim_task())  # A release keeps the timeout.
    sql("UPDATE {schema}.tasks SET start_deadline = start_deadline - interval '61 s'")
    task = claim_task()
    assert not session.start_attempt(task, time.monotonic())
    session.store_outcome(task)
    info = handle.info()
    assert (info.reason, info.attempt, info.started_at) == ("expired", 0, None)


def test_an_operator_can_postpone_and_revive_a_task_with_a_start_timeout(app):
    job = declare_job(app, start_timeout=100)
    handles = postponed, extended, reprioritized = [job.enqueue() for _ in range(3)]
    app.inspector.update(postponed.id, delay=1000)
    app.inspector.update(extended.id, start_timeout=1100)
    app.inspector.update(reprioritized.id, priority=1)
    advance(app, 1050)
    assert list_states(handles) == ["pending", "pending", "archived"]
    app.inspector.run(id=reprioritized.id)
    advance(app, 200)
    assert list_states(handles) == ["archived", "archived", "pending"]


@pytest.mark.parametrize("by_name", [False, True])
def test_a_late_run_of_a_schedule_expires(app, by_name):
    job = declare_job(app, start_timeout=600, deadline=HOUR)
    app.inspector.put_schedule("hourly", app.call("job") if by_name else job.bind(), every=HOUR)
    for seconds in (0, 3600 + 1800, 1800):
        advance(app, seconds)
        run_burst_worker(app)
    runs = app.inspector.tasks()
    assert [run.reason or run.state for run in runs] == ["completed", "expired", "completed"]
    assert {run.deadline - run.created_at for run in runs} == {HOUR}


def test_a_child_that_does_not_start_in_time_fails_its_parent(app):
    child = declare_job(app, start_timeout=60, queue="unserved")

    @app.task
    def parent():
        pgtasks.current().child("child", child.bind())

    handle = parent.enqueue()
    drain(app, queues="default")
    advance(app, 61)
    drain(app, raise_errors=False)
    assert handle.info().reason == "child_failed"
