import os
import random
import signal
import time

import pytest

from tests.support.waiting import wait_until
from tests.support.workers import has_exited
from tests.worker import jobs

SIGTERM_COUNT = 300 if os.environ.get("PGTASKS_TEST_LONG") == "1" else 12


def test_a_signal_to_every_process_lets_running_tasks_finish(start_worker, journal, count_by_state):
    jobs.app.enqueue_many(
        [jobs.blocking_task.bind(), jobs.async_blocking_task.bind(), jobs.noop_task.bind()]
    )
    worker = start_worker(concurrency=2)
    journal.wait_for("start", count=2)
    worker.children()[0].send_signal(signal.SIGINT)
    worker.signal(signal.SIGINT)
    worker.wait_for_log("stopping once")
    time.sleep(0.2)
    assert worker.running
    jobs.release()
    assert worker.wait() == 0
    assert count_by_state() == {"completed": 2, "pending": 1}


def test_ctrl_c_does_not_interrupt_the_subprocess_of_a_running_task(start_worker, journal):
    task = jobs.subprocess_task.enqueue()
    worker = start_worker()
    running = journal.wait_for("start")
    # A terminal signals the process group of the foreground command.
    for pid in (running.subprocess, running.pid, worker.pid):
        if os.getpgid(pid) == os.getpgid(worker.pid):
            os.kill(pid, signal.SIGINT)
    worker.wait_for_log("stopping once")
    jobs.release()
    assert (worker.wait(), task.result(0)) == (0, 0)


def test_the_shutdown_timeout_releases_tasks_unless_max_attempts_is_one(start_worker, journal, sql):
    definitions = [
        jobs.blocking_task,
        jobs.async_blocking_task,
        jobs.pinging_task,
        jobs.isolated_subprocess_task,
    ]
    tasks = [definition.using(max_attempts=2).enqueue() for definition in definitions]
    sql("UPDATE {schema}.tasks SET attempt = 1")
    single_attempt_tasks = [
        definition.using(max_attempts=1, dead_letter=jobs.record_dead_letter).enqueue()
        for definition in definitions
    ]
    worker = start_worker(shutdown_timeout=0.2)
    unresponsive, _, _, isolated, *_ = (
        journal.wait_for("start", task) for task in tasks + single_attempt_tasks
    )
    worker.signal(signal.SIGTERM)
    wait_until(lambda: tasks[0].info().state == "pending")
    assert has_exited(unresponsive.pid)

    assert worker.wait() == 0
    assert has_exited(isolated.pid) and has_exited(isolated.subprocess)
    for info in (task.info() for task in tasks):
        assert (info.state, info.attempt, list(info.errors)) == ("pending", 1, [])
    for info in (task.info() for task in single_attempt_tasks):
        assert (info.state, info.reason, info.attempt) == ("archived", "interrupted", 1)
    assert worker.log.count("archived (interrupted)") == len(single_attempt_tasks)
    assert jobs.app.inspector.count(name=jobs.record_dead_letter.name) == len(single_attempt_tasks)


def test_a_second_signal_stops_at_once_even_with_the_gil_held(start_worker, journal):
    task = jobs.block_interpreter.enqueue(jobs.HANG_SECONDS)
    worker = start_worker(shutdown_timeout=600)
    journal.wait_for("start")
    worker.signal(signal.SIGTERM)
    worker.wait_for_log("stopping once")
    time.sleep(0.1)  # an earlier signal would be ignored as a duplicate
    assert worker.stop() == 0
    assert (task.info().state, task.info().attempt) == ("pending", 0)


def test_a_duplicate_signal_does_not_escalate_a_graceful_shutdown(start_worker, journal):
    task = jobs.blocking_task.enqueue()
    worker = start_worker(log_format="json")
    journal.wait_for("start")
    # SIGSTOP makes both signals arrive together. The kernel would merge two equal signals.
    for signal_number in (signal.SIGSTOP, signal.SIGTERM, signal.SIGINT, signal.SIGCONT):
        worker.signal(signal_number)
    worker.wait_for_log("stopping once")
    jobs.release()
    assert worker.wait() == 0
    # Startup, graceful shutdown and exit. An immediate shutdown would add a record.
    assert [record["level"] for record in worker.read_log_records()] == ["info"] * 3
    assert task.info().state == "completed"


def test_sigtstp_stops_claiming_until_sigcont(start_worker, journal, sql):
    running = jobs.blocking_task.enqueue()
    worker = start_worker()
    journal.wait_for("start")
    worker.signal(signal.SIGTSTP)
    wait_until(lambda: sql("SELECT status FROM {schema}.workers") == [("quiet",)])
    waiting = jobs.noop_task.enqueue()
    jobs.release()
    running.result(60)
    with pytest.raises(TimeoutError):
        waiting.result(0.3)

    worker.signal(signal.SIGCONT)
    waiting.result(60)


@pytest.mark.timeout(10 * SIGTERM_COUNT + 60)
def test_sigterm_at_any_time_leaves_each_task_completed_or_pending(
    start_worker, journal, sql, count_by_state
):
    random_generator = random.Random(1)
    for _ in range(SIGTERM_COUNT // 2):
        if count_by_state().get("pending", 0) < 10_000:
            jobs.app.enqueue_many(
                ([jobs.noop_task.bind()] * 49 + [jobs.sleep_task.bind(0.02)]) * 200
            )
        start_count = len(journal.read("start"))
        first, second = start_worker(), start_worker()
        # `first` is stopped during startup, and `second` while it runs tasks.
        first.wait_for_log("serving")
        time.sleep(random_generator.uniform(0, 0.4))
        first.signal(signal.SIGTERM)
        second.wait_for_log("serving")
        journal.wait_for("start", count=start_count + 1)
        time.sleep(random_generator.uniform(0, 0.1))
        assert (second.stop(), first.wait()) == (0, 0)
        rows = sql("SELECT DISTINCT state::text, attempt FROM {schema}.tasks")
        assert set(rows) <= {("completed", 1), ("pending", 0)}

    started_ids = sorted(entry.id for entry in journal.read("start"))
    completed_query = (
        "SELECT id FROM {schema}.tasks WHERE state = 'completed' AND name = %s ORDER BY id"
    )
    assert started_ids == [id for (id,) in sql(completed_query, [jobs.sleep_task.name])]
