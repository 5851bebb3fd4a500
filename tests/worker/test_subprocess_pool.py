"""Isolated tasks."""

import os

import pytest

from pgtasks import TaskFailed
from tests.support.triggers import create_trigger
from tests.support.waiting import wait_until
from tests.worker import jobs


def enqueue_with_blocked_startup(task, directory):
    jobs.noop_task.enqueue().result(60)
    (directory / "slow-start").touch()
    handle = task.enqueue()
    wait_until((directory / "starting").exists, timeout=60)
    return handle


def test_a_last_attempt_is_not_used_if_the_worker_is_killed_during_subprocess_startup(
    start_worker, tmp_path, sql
):
    worker = start_worker()
    task = enqueue_with_blocked_startup(jobs.isolated_task.using(max_attempts=1), tmp_path)
    worker.kill()
    sql("DELETE FROM {schema}.workers")
    jobs.app.inspector.maintain()
    assert (task.info().state, task.info().attempt) == ("pending", 0)


def test_a_task_cancelled_during_subprocess_startup_never_starts(journal, tmp_path):
    with jobs.app.worker():
        task = enqueue_with_blocked_startup(jobs.isolated_subprocess_task, tmp_path)
        task.cancel()
        jobs.release()
        wait_until(lambda: task.info().state == "cancelled")
    assert journal.read() == []


def test_a_task_runs_although_its_row_cannot_be_marked_as_unstarted(journal, sql):
    create_trigger(sql, "UPDATE", "NEW.token < 0")
    with jobs.app.worker():
        assert jobs.isolated_task.enqueue().result(20) != os.getpid()


def test_a_process_that_cannot_start_fails_the_attempt(journal, tmp_path):
    with jobs.app.worker():
        (tmp_path / "broken").touch()
        with pytest.raises(TaskFailed, match="as it started"):
            jobs.isolated_task.using(max_attempts=1).enqueue().result(60)


def test_isolated_handlers_can_set_signal_handlers(start_worker):
    start_worker(concurrency=1)
    tasks = [jobs.use_alarm, jobs.async_use_alarm, jobs.use_alarm]
    assert [task.using(max_attempts=1).enqueue().result(60) for task in tasks] == [True] * 3
