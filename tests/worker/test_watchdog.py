"""Timeouts, deadlines, stalls and cancellation."""

from datetime import UTC, datetime, timedelta

import pytest

from pgtasks import TaskFailed
from tests.support.waiting import wait_until
from tests.support.workers import has_exited
from tests.worker import jobs


def compute_deadline(seconds):
    return datetime.now(UTC) + timedelta(seconds=seconds)


def wait_for_failure(task):
    with pytest.raises(TaskFailed):
        task.result(60)
    info = task.info()
    return info.state, info.reason


def test_a_timeout_stops_each_kind_of_handler_in_the_same_process(start_worker, journal):
    definitions = [jobs.async_blocking_task, jobs.pinging_task, jobs.isolated_subprocess_task]
    tasks = [definition.using(timeout=0.5, max_attempts=1).enqueue() for definition in definitions]
    start_worker()
    assert [wait_for_failure(task) for task in tasks] == [("archived", "timeout")] * 3
    assert len(journal.read("end")) == 2
    [isolated] = journal.read("start", tasks[2])
    assert has_exited(isolated.pid)
    wait_until(lambda: has_exited(isolated.subprocess))
    assert jobs.noop_task.enqueue().result(60) == journal.read("end")[0].pid


def test_a_handler_that_ignores_its_timeout_is_killed_before_the_retry(start_worker, journal):
    calls = {
        "holds-gil": jobs.unresponsive_task.bind(hold_gil=True),
        "blocks-event-loop": jobs.async_unresponsive_task.bind(block=True),
        "suppresses-cancellation": jobs.async_unresponsive_task.bind(),
    }
    tasks = {queue: call.using(queue=queue, timeout=0.5).enqueue() for queue, call in calls.items()}
    for queue in tasks:
        start_worker(queues=queue)
    for queue, task in tasks.items():
        task.result(60)
        assert journal.read("start", task)[-1].survivors == [], queue
        assert task.info().errors[0].reason == "timeout", queue


def test_a_stuck_thread_is_retried_only_after_the_other_tasks_of_its_process_finish(
    start_worker, journal
):
    concurrent_task = jobs.blocking_task.enqueue()
    stuck = jobs.unresponsive_task.using(timeout=0.5).enqueue()
    worker = start_worker()
    original_pid = journal.wait_for("start", concurrent_task).pid
    worker.wait_for_log("replacing this process")
    assert jobs.noop_task.enqueue().result(60) != original_pid
    assert (stuck.info().state, stuck.info().attempt) == ("active", 1)

    jobs.release()
    stuck.result(60)
    assert journal.read("start", stuck)[-1].survivors == []
    assert (concurrent_task.result(0), concurrent_task.info().attempt) == (original_pid, 1)


def test_a_subprocess_exits_before_the_retry_of_its_handler(start_worker, journal):
    jobs.subprocess_task.using(timeout=0.2).enqueue()
    start_worker()
    try:
        assert journal.wait_for("start", count=2).survivors == []
    finally:
        jobs.release()


def test_the_earlier_of_timeout_and_deadline_applies(start_worker, journal):
    already_expired = jobs.sleep_task.using(deadline=compute_deadline(-1)).enqueue()
    start_worker()
    timed_out = jobs.async_blocking_task.using(
        timeout=0.1, deadline=compute_deadline(600), max_attempts=1
    ).enqueue()
    assert wait_for_failure(timed_out) == ("archived", "timeout")
    expired = jobs.async_blocking_task.using(timeout=600, deadline=compute_deadline(1)).enqueue()
    assert wait_for_failure(expired) == ("archived", "expired")
    assert [entry.event for entry in journal.read(task=expired)] == ["start", "end"]
    assert wait_for_failure(already_expired) == ("archived", "expired")
    assert journal.read(task=already_expired) == []


def test_pings_reset_the_stall_timeout_and_publish_progress(start_worker, journal):
    pinging = jobs.pinging_task.using(stall_timeout=1).enqueue()
    isolated = jobs.isolated_task.using(stall_timeout=1).enqueue(12)
    start_worker()
    journal.wait_for("start", pinging)
    stalled = jobs.async_blocking_task.using(stall_timeout=1, max_attempts=1).enqueue()
    assert wait_for_failure(stalled) == ("archived", "stalled")
    wait_until(lambda: pinging.info().progress == {"done": 3})

    jobs.release()
    for task in (pinging, isolated):
        task.result(60)
        assert task.info().attempt == 1
    assert isolated.info().progress == 11


def test_cancelling_stops_each_kind_of_running_handler(start_worker, journal):
    tasks = [
        definition.enqueue()
        for definition in (
            jobs.async_blocking_task,
            jobs.pinging_task,
            jobs.isolated_subprocess_task,
            jobs.blocking_task,
        )
    ]
    start_worker()
    *_, isolated, unresponsive = (journal.wait_for("start", task) for task in tasks)
    assert all(task.cancel() for task in tasks)
    assert [wait_for_failure(task) for task in tasks] == [("cancelled", "cancelled")] * 4
    assert {entry.id for entry in journal.read("end")} == {task.id for task in tasks[:2]}
    assert all(map(has_exited, [isolated.pid, isolated.subprocess, unresponsive.pid]))
    assert len(journal.read("start")) == 4
