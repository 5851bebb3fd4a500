"""The effect of revived and cancelled runs on their schedule."""

import pytest

from pgtasks import KeyTaken, SkipRetry, current
from pgtasks.model.outcomes import NOT_STARTED
from pgtasks.runtime.session import WorkerSession
from pgtasks.runtime.settings import WorkerSettings
from pgtasks.testing import advance, drain
from tests.support.running import run_burst_worker


@pytest.fixture
def cursors():
    return []


@pytest.fixture
def poll(app, cursors):
    """A task that advances its cursor and is then archived, so that it can be revived."""

    @app.task(name="poll")
    def poll() -> None:
        state = current().state
        cursors.append(state.get("cursor", 0))
        state["cursor"] = cursors[-1] + 1
        raise SkipRetry

    return poll


def run_schedule(app, count=1):
    ids = []
    for _ in range(count):
        ids.append(app.inspector.trigger_schedule("job"))
        drain(app, raise_errors=False)
    return ids


@pytest.mark.parametrize(("index", "expected_cursor"), [(0, 3), (2, 4)])
def test_a_revived_run_writes_the_state_only_if_it_is_the_latest(
    app, poll, cursors, index, expected_cursor
):
    app.inspector.put_schedule("job", poll.bind(), cron="@yearly")
    app.inspector.run(id=run_schedule(app, 3)[index])
    drain(app, raise_errors=False)
    run_schedule(app)
    assert cursors[-1] == expected_cursor


@pytest.mark.parametrize("action", ["cancel", "archive", "delete"])
def test_a_run_that_never_started_does_not_write_the_state(app, poll, cursors, action):
    app.inspector.put_schedule("job", poll.bind(), cron="@yearly", overlap=True)
    run_schedule(app)
    _, waiting_id = (app.inspector.trigger_schedule("job") for _ in range(2))
    app.inspector.update(waiting_id, delay=3600)
    drain(app, raise_errors=False, skip_waits=False)
    getattr(app.inspector, action)(id=waiting_id)
    run_schedule(app)
    assert cursors == [0, 1, 2]


def test_a_prefetched_run_that_is_cancelled_does_not_write_the_state(app, poll, cursors):
    app.inspector.put_schedule("job", poll.bind(), cron="@yearly", overlap=True)
    run_schedule(app)
    _, prefetched_id = (app.inspector.trigger_schedule("job") for _ in range(2))
    app.inspector.update(prefetched_id, priority=1)
    session = WorkerSession(app, app.db, WorkerSettings())
    [task] = session.claim_policy.claim(1)
    drain(app, raise_errors=False)
    app.inspector.cancel(id=prefetched_id)
    task.outcome = NOT_STARTED
    session.store_outcome(task)
    run_schedule(app)
    assert cursors == [0, 1, 2]


def test_without_overlap_a_run_is_not_revived_during_another(app, poll):
    app.inspector.put_schedule("job", poll.bind(), cron="@yearly")
    [archived_id] = run_schedule(app)
    running_id = app.inspector.trigger_schedule("job")
    with pytest.raises(KeyTaken, match=f"task {running_id} is unfinished.*overlap=False"):
        app.inspector.run(id=archived_id)


@pytest.mark.parametrize(("overlap", "expected_count"), [(False, 1), (True, 3)])
def test_a_bulk_revival_follows_overlap(app, poll, overlap, expected_count):
    app.inspector.put_schedule("job", poll.bind(), cron="@yearly", overlap=overlap)
    run_schedule(app, 3)
    assert app.inspector.run(schedule="job") == expected_count
    assert app.inspector.count(state="pending") == expected_count


@pytest.mark.parametrize("kind", ["every", "after"])
def test_no_tick_fires_until_a_revived_run_has_finished(app, poll, kind):
    app.inspector.put_schedule("job", poll.bind(), **{kind: 60})
    run_burst_worker(app)
    app.inspector.run(schedule="job")
    advance(app, 61)
    run_burst_worker(app, "other")
    assert app.inspector.count() == 1
    drain(app, raise_errors=False)
    advance(app, 61)
    run_burst_worker(app, "other")
    assert app.inspector.count() == 2


def test_a_run_of_a_deleted_schedule_can_be_revived(app, poll):
    app.inspector.put_schedule("job", poll.bind(), cron="@yearly")
    [archived_id] = run_schedule(app)
    app.inspector.delete_schedule("job")
    assert app.inspector.run(id=archived_id) == 1
