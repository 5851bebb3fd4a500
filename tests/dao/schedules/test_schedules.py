from contextlib import closing
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import pytest

from pgtasks import App, Constant, InvalidOption, Retention, SkipRetry, TaskBusy, current
from pgtasks.dao.schedules.firing import fire_due_schedules
from pgtasks.db.pool import ConnectionPool
from pgtasks.testing import advance
from tests.support.flow import TIMEOUT_SECONDS, run_workers, wait_for_state
from tests.support.running import run_burst_worker
from tests.support.waiting import wait_until

MINUTE = timedelta(minutes=1)
HOUR = timedelta(hours=1)


@pytest.fixture
def ticks():
    return []


@pytest.fixture
def record_tick(app, ticks):
    @app.task(name="record_tick")
    def record_tick(label: str = "") -> None:
        ticks.append(current().scheduled_for)

    return record_tick


@pytest.fixture
def create_release(url, schema):
    """Makes one release of an application, with a schedule for each name and period."""
    apps = []

    def create(**periods):
        apps.append(app := App(url, schema=schema))
        for name, period in periods.items():
            app.schedule(name, app.call("unregistered"), every=period)
        return app

    yield create
    for app in apps:
        app.close()


def set_due(sql, age, name="job"):
    update = "UPDATE {schema}.schedules SET next_run_at = now() - %s WHERE name = %s"
    return sql(f"{update} RETURNING next_run_at", [age, name])[0][0]


def test_a_run_knows_its_schedule_and_inherits_the_last_runs_state(app):
    observed_runs = []

    @app.task
    def count() -> None:
        ctx = current()
        ctx.state["runs"] = ctx.state.get("runs", 0) + 1
        observed_runs.append((ctx.schedule, ctx.state["runs"]))

    app.schedule("job", count.bind(), after=0.01)
    with run_workers(app, 2):
        wait_until(lambda: len(observed_runs) >= 3)
    assert observed_runs[:3] == [("job", 1), ("job", 2), ("job", 3)]


def test_cron_and_start_at_wait_while_intervals_start_at_once(app, record_tick):
    later = datetime(2200, 1, 1, tzinfo=UTC)
    app.schedule("cron", record_tick.bind(), cron="0 9 29 feb *", timezone="Asia/Tokyo")
    app.schedule("later", record_tick.bind(), every=60, start_at=later)
    app.schedule("every", record_tick.bind(), every=60)
    app.schedule("after", record_tick.bind(), after=60)
    run_burst_worker(app)
    stored = {schedule.name: schedule for schedule in app.inspector.schedules()}
    assert {name for name in stored if stored[name].runs} == {"every", "after"}
    assert stored["cron"].next_run_at.astimezone(UTC).strftime("%m-%d %H:%M") == "02-29 00:00"
    assert stored["later"].next_run_at == later


def test_every_counts_from_the_tick_and_after_from_the_end_even_with_a_retry(app):
    @app.task(backoff=Constant(0))
    def flaky() -> None:
        if current().attempt == 1:
            raise RuntimeError("once")

    app.schedule("every", flaky.bind(), every=60)
    app.schedule("after", flaky.bind(), after=60)
    run_burst_worker(app)
    [rate], [delay] = (app.inspector.tasks(schedule=name) for name in ("every", "after"))
    assert (rate.attempt, delay.attempt) == (2, 2)
    assert app.inspector.schedule("every").next_run_at == rate.scheduled_for + MINUTE
    interval = app.inspector.schedule("after").next_run_at - delay.finished_at
    assert MINUTE <= interval < MINUTE * 1.1


@pytest.mark.parametrize(
    ("missed", "overlap", "hours"),
    [
        ("latest", False, [5]),
        ("all", False, range(6)),
        ("all", True, range(6)),
        ("skip", False, []),
    ],
)
def test_workers_that_restart_late_follow_the_missed_policy(
    app, sql, record_tick, ticks, missed, overlap, hours
):
    app.schedule("job", record_tick.bind(), every=HOUR, missed=missed, overlap=overlap)
    run_burst_worker(app)
    ticks.clear()
    due = set_due(sql, 5.5 * HOUR)
    run_burst_worker(app)
    assert sorted(ticks) == [due + hour * HOUR for hour in hours]
    assert app.inspector.schedule("job").next_run_at == due + 6 * HOUR


def test_runs_overlap_only_when_asked_to(app, release):
    @app.task
    def blocking_task() -> None:
        release.wait(TIMEOUT_SECONDS)

    app.schedule("single", blocking_task.bind(), every=0.05)
    app.schedule("many", blocking_task.bind(), every=0.05, overlap=True)
    with app.worker():
        wait_until(lambda: app.inspector.count(schedule="many") >= 4)
        assert app.inspector.count(schedule="single") == 1
        with pytest.raises(TaskBusy, match="does not overlap"):
            app.inspector.trigger_schedule("single")
        release.set()
        wait_until(lambda: app.inspector.count(schedule="single") > 1)


def test_five_workers_with_zero_retention_make_one_task_for_each_tick(app, record_tick, ticks):
    app.configure(retention=Retention(completed=0))
    app.schedule(
        "job", record_tick.using(retention=0).bind(), every=0.05, missed="all", overlap=True
    )
    with run_workers(app, 5):
        wait_until(lambda: len(ticks) >= 12)
        app.inspector.pause_schedule("job")
        wait_until(lambda: app.inspector.count() == 0)
    assert {b - a for a, b in pairwise(sorted(ticks))} == {timedelta(seconds=0.05)}
    assert app.inspector.schedule("job").runs == len(ticks)


def test_a_tick_that_one_worker_is_firing_is_skipped_by_another(app, record_tick):
    app.inspector.put_schedule("job", record_tick.bind(), every=HOUR)
    other = ConnectionPool(app.conninfo, app.schema, read_timeout=TIMEOUT_SECONDS)
    with closing(other), app.db.transaction() as firing:
        assert fire_due_schedules(firing).queues == {"default"}
        assert fire_due_schedules(other).queues == set()
    assert app.inspector.count() == 1


def test_the_history_is_bounded_and_outlives_the_tasks(app, sql, record_tick):
    app.schedule(
        "job", record_tick.using(retention=0).bind(), every=HOUR, missed="all", overlap=True
    )
    run_burst_worker(app)
    set_due(sql, 248.5 * HOUR)
    run_burst_worker(app)
    assert app.inspector.count() == 0
    assert sql("SELECT min(number), max(number) FROM {schema}.schedule_runs") == [(151, 250)]
    assert app.inspector.schedule_history("job")[0].number == 250


def test_a_failed_run_does_not_end_the_schedule(app):
    @app.task
    def broken() -> None:
        raise SkipRetry("no")

    app.schedule("job", broken.bind(), after=0.01)
    with app.worker():
        wait_until(lambda: app.inspector.count(state="archived") >= 2)


@pytest.mark.parametrize("action", ["cancel", "archive", "delete"])
def test_a_fixed_delay_continues_after_an_operator_ends_its_run(app, record_tick, action):
    app.schedule("job", record_tick.using(queue="unserved").bind(), after=60)
    run_burst_worker(app, "default")
    assert app.inspector.schedule("job").next_run_at is None
    getattr(app.inspector, action)(schedule="job")
    schedule = app.inspector.schedule("job")
    assert schedule.running_id is None
    assert schedule.next_run_at > schedule.last_run_at + MINUTE


@pytest.mark.parametrize(
    ("timing", "expected_message"),
    [
        ({"cron": "0 0 31 feb *"}, "day of month"),
        ({"every": 0}, "every"),
        ({"cron": "@daily", "timezone": "Mars/Olympus"}, "timezone"),
    ],
)
def test_an_invalid_schedule_is_rejected_where_it_is_declared(timing, expected_message):
    app = App()
    with pytest.raises(InvalidOption, match=f"schedule 'job'.*{expected_message}"):
        app.schedule("job", app.call("work"), **timing)


def test_a_duplicate_name_is_rejected():
    app = App()
    app.schedule("job", app.call("work"), every=1)
    with pytest.raises(InvalidOption, match="two schedules"):
        app.schedule("job", app.call("work"), every=2)


def test_corrupt_stored_schedules_leave_the_others_firing(app, sql, record_tick, ticks):
    corruptions = {
        "timing": "timing = 'nonsense'",
        "call": "call = '[]'",
        "value": """call = jsonb_set(call::jsonb, '{priority}', '99999999999')::text""",
    }
    errors = []
    app.on("schedule_error")(errors.append)
    for name in [*corruptions, "valid"]:
        app.inspector.put_schedule(name, record_tick.bind(), every=60)
    for name, change in corruptions.items():
        sql(f"UPDATE {{schema}}.schedules SET {change} WHERE name = %s", [name])
    run_burst_worker(app)
    assert len(ticks) == 1
    assert sorted(event.name for event in errors) == sorted(corruptions)
    assert {schedule.name for schedule in app.inspector.schedules() if schedule.error} == {
        *corruptions
    }


def test_a_schedule_that_was_temporarily_rejected_keeps_its_ticks(app, sql, record_tick, ticks):
    app.inspector.put_schedule("job", record_tick.bind(), every=HOUR)
    due = app.inspector.schedule("job").next_run_at
    sql("ALTER TABLE {schema}.tasks ADD CONSTRAINT closed CHECK (schedule IS NULL)")
    run_burst_worker(app)
    sql("ALTER TABLE {schema}.tasks DROP CONSTRAINT closed")
    advance(app, MINUTE)
    run_burst_worker(app)
    assert ticks == [due - MINUTE]


def test_a_schedule_created_at_run_time_can_be_paused_triggered_and_deleted(
    app, sql, record_tick, ticks
):
    app.inspector.put_schedule("job", record_tick.bind(), every=HOUR)
    run_burst_worker(app)
    app.inspector.pause_schedule("job")
    set_due(sql, MINUTE)
    run_burst_worker(app)
    assert len(ticks) == 1
    extra = record_tick.handle(app.inspector.trigger_schedule("job"))
    app.inspector.resume_schedule("job")
    run_burst_worker(app)
    assert (len(ticks), extra.info().state) == (2, "completed")
    app.inspector.delete_schedule("job")
    app.inspector.put_schedule("job", record_tick.bind(), every=HOUR)
    run_burst_worker(app)
    assert [run.number for run in app.inspector.schedule_history("job")] == [1]


def test_restarting_with_the_same_definition_keeps_the_next_run(app, create_release):
    run_burst_worker(create_release(job=HOUR))
    before = app.inspector.schedule("job")
    run_burst_worker(create_release(job=3600))
    assert app.inspector.schedule("job") == before


def test_an_old_worker_neither_reverts_nor_stops_newer_schedules(app, create_release):
    old, new = create_release(job=HOUR), create_release(job=2 * HOUR, added=HOUR)
    run_burst_worker(old)
    with new.worker():
        wait_until(lambda: len(app.inspector.schedules()) == 2)
        run_burst_worker(old)
        stored = [(s.name, s.timing, s.orphaned) for s in app.inspector.schedules()]
        assert sorted(stored) == [("added", "every 1h", False), ("job", "every 2h", False)]


def test_a_rollback_takes_effect_once_the_newer_workers_are_gone(app, create_release):
    with create_release(job=HOUR).worker():
        wait_until(app.inspector.schedules)
        with create_release(job=2 * HOUR).worker():
            wait_until(lambda: app.inspector.schedule("job").timing == "every 2h")
        wait_until(lambda: app.inspector.schedule("job").timing == "every 1h")


def test_a_removed_schedule_stops_once_no_live_worker_declares_it(app, sql, create_release):
    new = create_release()
    with create_release(job=HOUR).worker():
        wait_until(lambda: app.inspector.count(schedule="job"))
        run_burst_worker(new)
        assert not app.inspector.schedule("job").orphaned
    app.inspector.delete(schedule="job")
    set_due(sql, MINUTE)
    run_burst_worker(new)
    assert app.inspector.schedule("job").orphaned
    assert app.inspector.count() == 0


def test_a_scheduled_run_waits_in_its_lane_and_lasts_until_its_children_end(app, record_tick):
    @app.task(lane="reports")
    def report() -> None:
        current().child("part", record_tick.using(queue="parts").bind())

    ahead = record_tick.using(lane="reports", queue="ahead").enqueue()
    app.schedule("job", report.bind(), after=60)
    run_burst_worker(app, "default")
    run = report.handle(app.inspector.schedule("job").running_id)
    assert run.info().blocked_on == "lane:reports"
    ahead.cancel()
    run_burst_worker(app, "default")
    assert run.info().blocked_on == "children"
    assert app.inspector.schedule("job").next_run_at is None
    run_burst_worker(app)
    assert app.inspector.schedule("job").next_run_at >= run.info().finished_at + MINUTE


@pytest.mark.parametrize("by_name", [False, True])
def test_a_fixed_delay_continues_when_its_run_is_a_duplicate(app, by_name):
    @app.task(name="sync", unique=True)
    def sync() -> None: ...

    earlier = sync.using(delay=HOUR).enqueue()
    app.schedule("job", app.call("sync") if by_name else sync.bind(), after=60)
    run_burst_worker(app)
    assert [task.id for task in app.inspector.tasks()] == [earlier.id]
    schedule = app.inspector.schedule("job")
    assert schedule.running_id is None
    assert schedule.next_run_at >= schedule.last_run_at + MINUTE


def test_a_fixed_delay_continues_when_its_debounced_run_is_replaced(app):
    @app.task(unique=True, debounce=HOUR)
    def sync() -> None: ...

    app.schedule("job", sync.bind(), after=60)
    run_burst_worker(app)
    newer = sync.using(debounce=0.01).enqueue()
    with app.worker():
        wait_for_state(newer, "completed")
    schedule = app.inspector.schedule("job")
    assert (schedule.running_id, app.inspector.count()) == (None, 1)
    assert schedule.next_run_at >= schedule.last_run_at + MINUTE


def test_a_key_in_an_open_transaction_delays_only_its_own_schedule(app, caller, record_tick, ticks):
    has_keys = record_tick.using(unique="key")
    connection = caller()
    has_keys.using(connection).enqueue()
    app.schedule("held", has_keys.bind(), every=HOUR)
    app.schedule("free", record_tick.bind(), every=HOUR)
    run_burst_worker(app)
    assert (len(ticks), app.inspector.schedule("held").runs) == (1, 0)
    connection.rollback()
    advance(app, 1)
    run_burst_worker(app)
    assert len(ticks) == 2
