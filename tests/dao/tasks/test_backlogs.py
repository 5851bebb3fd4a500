"""Promotion, expiration and option resolution serve every queue in each batch."""

from datetime import UTC, datetime, timedelta

import pytest

from pgtasks import DeadLetter
from pgtasks.dao.tasks.promote import archive_expired_tasks, promote_due_tasks
from pgtasks.dao.testing import advance_time
from pgtasks.db.session import Session
from pgtasks.runtime.maintenance import Maintenance, Role
from pgtasks.runtime.session import WorkerSession
from pgtasks.runtime.settings import WorkerSettings
from pgtasks.testing import advance, drain
from tests.dao.test_plans import count_buffers_read
from tests.support.running import run_burst_worker
from tests.support.triggers import create_trigger

PAST = datetime(2020, 1, 1, tzinfo=UTC)
URGENT_OPTIONS = [{"queue": "other"}, {"priority": 1}]


@pytest.fixture
def job(app):
    return app.task(name="job")(lambda number=0: number)


@pytest.fixture
def run_one_round(app):
    """Return a function that runs one batch of each due maintenance job."""

    def run_one_round():
        maintenance = Maintenance(WorkerSession(app, app.db, WorkerSettings()), Role.TEST)
        maintenance.poll_due_work()
        maintenance.run_jobs(maintenance.get_due_jobs())

    return run_one_round


@pytest.mark.parametrize("options", URGENT_OPTIONS)
def test_a_task_due_after_a_backlog_is_promoted_in_the_first_batch(app, job, options):
    app.enqueue_many([job.using(delay=10).bind()] * 7000)
    urgent = job.using(delay=20, **options).enqueue()
    not_due = job.using(delay=3600, **options).enqueue()
    advance_time(app.db, 60, schedules=False)
    promote_due_tasks(app.db)
    assert (urgent.info().state, not_due.info().state) == ("pending", "scheduled")
    assert app.inspector.count(state="scheduled") > 2000


def test_promotion_by_priority_keeps_the_order_of_a_lane(app, job):
    app.enqueue_many([job.using(delay=10).bind()] * 7000)
    first = job.using(delay=20, lane="lane", priority=-1).enqueue()
    second = job.using(delay=20, lane="lane", priority=1).enqueue()
    advance_time(app.db, 60, schedules=False)
    promote_due_tasks(app.db)
    assert (first.info().state, second.info().state) == ("blocked", "scheduled")


def test_a_batch_of_promotions_does_not_read_the_backlog(app, job):
    def count_batch_reads(backlog_size):
        app.enqueue_many([job.using(delay=10).bind()] * backlog_size)
        advance_time(app.db, 60, schedules=False)
        with app.db.transaction() as tx:
            before = count_buffers_read(tx)
            promote_due_tasks(tx)
            return count_buffers_read(tx) - before

    assert count_batch_reads(3000) > count_batch_reads(20_000) / 2


@pytest.mark.parametrize("options", URGENT_OPTIONS)
def test_a_task_that_expires_after_a_backlog_is_archived_in_the_first_batch(app, job, options):
    app.enqueue_many([job.using(deadline=PAST).bind()] * 2500)
    urgent = job.using(deadline=PAST + timedelta(days=1), **options).enqueue()
    archive_expired_tasks(app.db, [])
    assert urgent.info().reason == "expired"
    assert app.inspector.count(state="pending") > 1000


def test_a_batch_of_expirations_copies_a_bounded_size_into_dead_letters(app, job):
    @app.task
    def record_letter(letter: DeadLetter) -> None: ...

    app.enqueue_many([job.using(deadline=PAST, dead_letter=record_letter).bind("x" * 2**20)] * 9)
    assert len(archive_expired_tasks(app.db, [])) == 4


@pytest.mark.parametrize(
    ("name", "options"), [("other", {}), *(("job", options) for options in URGENT_OPTIONS)]
)
def test_a_call_by_name_after_a_backlog_is_resolved_in_the_first_batch(
    app, job, run_one_round, name, options
):
    app.task(name="other")(lambda: None)
    app.enqueue_many([app.call("job")] * 3500)
    urgent = app.call(name).using(**options).enqueue()
    run_one_round()
    assert urgent.info().blocked_on is None


def test_option_resolution_runs_no_statement_for_each_row(app, run_one_round, monkeypatch):
    app.task(name="index", unique="{page}")(lambda page: None)
    handles = app.enqueue_many(app.call("index", page=number // 2) for number in range(600))
    statements, run = [], Session.run
    monkeypatch.setattr(Session, "run", lambda *a, **k: statements.append(a[1]) or run(*a, **k))
    run_one_round()
    assert 5 < len(statements) < 40
    assert (app.inspector.count(), handles[-1].info().id) == (300, handles[-2].id)


@pytest.mark.parametrize("job_name", ["promotion", "expiration", "resolution"])
def test_a_row_that_a_trigger_refuses_stops_only_itself(app, sql, job, job_name):
    call = {
        "promotion": job.using(delay=10).bind(),
        "expiration": job.using(deadline=PAST).bind(),
        "resolution": app.call("job"),
    }[job_name]
    handles = app.enqueue_many([call] * 5)
    advance_time(app.db, 60, schedules=False)
    drop_trigger = create_trigger(sql, "UPDATE", f"OLD.id = {handles[1].id}")
    run_burst_worker(app)
    assert [handle.info().finished for handle in handles] == [True, False, True, True, True]
    drop_trigger()
    advance(app, 600)
    run_burst_worker(app)
    assert handles[1].info().finished


def test_a_throttle_by_name_replaces_a_declared_debounce(app):
    app.task(name="index", unique="key", debounce=5)(lambda number: number)
    handles = []
    for number in (1, 2):
        call = app.call("index", number=number).using(unique="key", throttle=3600)
        handles.append(call.enqueue())
        drain(app)
    assert [handle.result(0) for handle in handles] == [1, 1]


def test_a_unique_key_by_name_keeps_the_last_arguments_of_a_debounced_handler(app):
    app.task(name="index", unique="{number}", debounce=5)(lambda number: number)
    run_burst_worker(app)
    handles = app.enqueue_many(app.call("index", number=n).using(unique="key") for n in (1, 2, 3))
    drain(app)
    assert [handle.result(0) for handle in handles] == [3, 3, 3]
