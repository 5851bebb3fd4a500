from datetime import timedelta

import pytest

from pgtasks.dao.schedules.firing import fire_due_schedules
from pgtasks.errors import InvalidOption, ScheduleNotFound
from tests.support.running import run_burst_worker
from tests.support.waiting import wait_until


def test_a_schedule_created_at_run_time_fires_and_its_history_outlives_the_task(
    app, inspector, divide
):
    inspector.put_schedule("hourly", divide.bind(4), every=3600)
    [listed] = inspector.schedules()
    assert (listed.timing, listed.task, listed.args) == ("every 1h", "divide", {"by": 4})
    fire_due_schedules(app.db)
    run_burst_worker(app)
    [run] = inspector.schedule_history("hourly")
    assert (run.state, run.scheduled_for) == ("completed", listed.next_run_at)
    assert inspector.next_runs("hourly", 2) == [
        run.scheduled_for + timedelta(hours=hours) for hours in (1, 2)
    ]
    assert inspector.delete(schedule="hourly") == 1
    assert [(r.task_id, r.state) for r in inspector.schedule_history("hourly")] == [
        (run.task_id, None)
    ]


@pytest.mark.parametrize("missed", ["latest", "all", "skip"])
def test_ticks_inside_a_pause_never_fire(app, inspector, divide, sql, missed):
    inspector.put_schedule("hourly", divide.bind(1), every=3600, missed=missed)
    start = inspector.schedule("hourly").next_run_at
    inspector.pause_schedule("hourly")
    sql("UPDATE {schema}.schedules SET next_run_at = next_run_at - interval '5 h'")
    fire_due_schedules(app.db)
    inspector.resume_schedule("hourly")
    fire_due_schedules(app.db)
    assert inspector.count() == 0
    assert inspector.schedule("hourly").next_run_at == start + timedelta(hours=1)


def test_resuming_a_schedule_that_is_not_paused_skips_nothing(app, inspector, divide):
    inspector.put_schedule("hourly", divide.bind(1), every=3600)
    inspector.resume_schedule("hourly")
    fire_due_schedules(app.db)
    assert inspector.count() == 1


def test_a_trigger_adds_a_run_and_keeps_the_next_tick(inspector, divide):
    inspector.put_schedule("yearly", divide.bind(1), cron="@yearly")
    before = inspector.next_runs("yearly")
    assert inspector.get(inspector.trigger_schedule("yearly")).schedule == "yearly"
    assert inspector.next_runs("yearly") == before


def test_a_deleted_schedule_has_no_history_when_it_is_recreated(inspector, divide):
    for _ in range(2):
        inspector.put_schedule("yearly", divide.bind(1), cron="@yearly")
        inspector.trigger_schedule("yearly")
        assert len(inspector.schedule_history("yearly")) == 1
        inspector.delete_schedule("yearly")
    assert inspector.schedules() == []


def test_a_schedule_in_a_live_workers_code_is_not_replaced_or_deleted(app, inspector, divide):
    app.schedule("yearly", divide.bind(1), cron="@yearly")
    with app.worker():
        assert wait_until(inspector.schedules)[0].declared
        with pytest.raises(InvalidOption, match="declared in code"):
            inspector.delete_schedule("yearly")
        with pytest.raises(InvalidOption, match="declared in code"):
            inspector.put_schedule("yearly", divide.bind(2), every=5)


@pytest.mark.parametrize("column", ["timing", "call"])
def test_a_corrupt_schedule_is_listed_diagnosed_and_can_be_removed(inspector, divide, sql, column):
    inspector.put_schedule("broken", divide.bind(1), every=5)
    sql(f"UPDATE {{schema}}.schedules SET {column} = 'nonsense'")
    assert inspector.schedules()[0].error
    assert "corrupt_schedule" in [finding.check for finding in inspector.diagnose()]
    with pytest.raises(InvalidOption, match="corrupt"):
        inspector.trigger_schedule("broken")
    inspector.pause_schedule("broken")
    inspector.resume_schedule("broken")
    inspector.delete_schedule("broken")
    assert inspector.schedules() == []


@pytest.mark.parametrize("action", ["pause", "resume", "trigger", "delete"])
def test_an_unknown_schedule_raises_with_its_name(inspector, action):
    with pytest.raises(ScheduleNotFound, match="'typo'"):
        getattr(inspector, f"{action}_schedule")("typo")
