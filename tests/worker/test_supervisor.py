import os
import signal
import sys
from collections import Counter
from datetime import UTC, datetime
from itertools import filterfalse, pairwise

import pytest

from tests.support.waiting import wait_until
from tests.support.workers import has_exited
from tests.worker import jobs


def test_each_process_has_slots_and_a_lease_of_its_own(start_worker, journal, sql):
    jobs.app.enqueue_many(jobs.blocking_task.bind() for _ in range(3))
    worker = start_worker(processes=2, concurrency=1, burst=True)
    journal.wait_for("start", count=2)
    pids = {child.pid for child in worker.children()}
    assert {entry.pid for entry in journal.read("start")} == pids
    assert {pid for (pid,) in sql("SELECT pid FROM {schema}.workers")} == pids

    jobs.release()
    assert worker.wait() == 0
    assert len(journal.read("end")) == 3
    assert sql("SELECT * FROM {schema}.workers") == []


def test_a_dead_process_is_replaced_and_its_task_rescued_without_waiting_for_the_lease(
    start_worker, journal
):
    task = jobs.blocking_task.enqueue()
    start_worker(lease=600)
    first = journal.wait_for("start")
    # Python has no name for this signal.
    os.kill(first.pid, getattr(signal, "SIGRTMIN", signal.SIGKILL - 1) + 1)
    jobs.release()
    assert task.result(60) != first.pid
    assert [error.reason for error in task.info().errors] == ["lost"]


def test_a_claim_that_commits_after_its_process_exited_uses_no_attempt(start_worker, sql):
    sql("""
        CREATE FUNCTION {schema}.delay_claim() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN PERFORM pg_sleep(0.4); RETURN NEW; END';
        CREATE TRIGGER delay_claim BEFORE UPDATE ON {schema}.tasks FOR EACH ROW
        WHEN (NEW.state = 'active') EXECUTE FUNCTION {schema}.delay_claim()
    """)
    task = jobs.noop_task.using(max_attempts=1).enqueue()
    worker = start_worker()
    claiming_query = """
        SELECT 1 FROM pg_stat_activity JOIN pg_locks USING (pid)
        WHERE wait_event = 'PgSleep' AND relation = '{schema}.tasks'::regclass
    """
    [child] = wait_until(worker.children)
    wait_until(lambda: sql(claiming_query))
    child.kill()
    assert task.result(60) != child.pid


def test_restarts_back_off_while_the_process_keeps_crashing(start_worker, tmp_path):
    worker = start_worker()
    jobs.noop_task.enqueue().result(60)
    (tmp_path / "broken").touch()
    worker.children()[0].kill()
    wait_until(lambda: worker.log.count("; the next starts in") >= 3, timeout=60)
    (tmp_path / "broken").unlink()
    jobs.noop_task.enqueue().result(60)

    delays = [float(suffix.split()[0]) for suffix in worker.log.split("; the next starts in")[1:]]
    assert all(later > 1.9 * earlier for earlier, later in pairwise(delays[-3:]))


def test_a_worker_that_cannot_start_exits_with_an_error(start_worker, tmp_path):
    (tmp_path / "broken").touch()
    worker = start_worker()
    assert worker.wait() == 1
    assert "the lifespan is broken" in worker.log


def test_a_worker_that_crashes_as_it_starts_exits_with_an_error(start_worker, tmp_path):
    (tmp_path / "crashing").touch()
    worker = start_worker()
    assert worker.wait() == 1
    assert "SIGUSR1, so the worker could not start" in worker.log


def test_a_process_is_recycled_after_max_tasks(start_worker):
    tasks = jobs.app.enqueue_many(jobs.noop_task.bind() for _ in range(50))
    assert start_worker(max_tasks=30, burst=True).wait() == 0
    assert sorted(Counter(task.result(0) for task in tasks).values()) == [20, 30]
    assert {task.info().attempt for task in tasks} == {1}


def test_a_task_that_expires_once_claimed_counts_towards_max_tasks(start_worker, sql):
    sql("""
        CREATE FUNCTION {schema}.expire() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN NEW.deadline = now(); RETURN NEW; END';
        CREATE TRIGGER expire BEFORE UPDATE ON {schema}.tasks FOR EACH ROW
        WHEN (NEW.state = 'active' AND NEW.priority = 1) EXECUTE FUNCTION {schema}.expire()
    """)
    expiring_task = jobs.noop_task.using(
        priority=1, deadline=datetime(2200, 1, 1, tzinfo=UTC)
    ).enqueue()
    next_task = jobs.noop_task.enqueue()
    start_worker(max_tasks=1)
    next_task.result(60)
    assert expiring_task.info().reason == "expired"


def test_a_process_is_recycled_when_it_exceeds_max_memory(start_worker):
    start_worker(max_memory=150)
    original_pid = jobs.noop_task.enqueue().result(60)
    assert jobs.allocate_memory.enqueue(150).result(60) == original_pid
    wait_until(lambda: has_exited(original_pid))
    assert jobs.noop_task.enqueue().result(60) != original_pid


def assert_processes_exit(*pids):
    try:
        wait_until(lambda: all(map(has_exited, pids)))
    finally:
        for pid in filterfalse(has_exited, pids):
            os.kill(pid, signal.SIGKILL)


def test_all_descendants_exit_when_the_supervisor_is_killed(start_worker, journal):
    worker = start_worker()
    isolated = journal.wait_for("start", jobs.isolated_subprocess_task.enqueue())
    ordinary = journal.wait_for("start", jobs.subprocess_task.enqueue())
    unresponsive = journal.wait_for("start", jobs.block_interpreter.enqueue(60))
    worker.signal(signal.SIGKILL)
    assert_processes_exit(unresponsive.pid, isolated.pid, isolated.subprocess, ordinary.subprocess)


@pytest.mark.skipif(sys.platform != "linux", reason="on other platforms the supervisor kills them")
def test_subprocesses_exit_with_their_parent_while_the_supervisor_is_suspended(
    start_worker, journal
):
    task = jobs.subprocess_task.enqueue()
    worker = start_worker()
    first = journal.wait_for("start", task)
    worker.signal(signal.SIGSTOP)
    os.kill(first.pid, signal.SIGKILL)
    assert_processes_exit(first.subprocess)


def test_a_process_that_hangs_outside_any_handler_is_replaced(start_worker):
    worker = start_worker(lease=1)
    jobs.noop_task.enqueue().result(60)
    [child] = worker.children()
    child.suspend()
    assert jobs.noop_task.enqueue().result(60) != child.pid


def test_a_handler_can_terminate_its_own_fork(start_worker):
    worker = start_worker()
    assert jobs.terminate_fork.enqueue().result(60) == -signal.SIGTERM
    assert [child.pid for child in worker.children()] == [jobs.noop_task.enqueue().result(60)]


def test_a_handler_can_interrupt_its_own_fork(start_worker):
    start_worker()
    assert jobs.interrupt_fork.enqueue().result(60) == 1


def test_a_task_that_crashes_its_process_is_the_only_one_archived(
    start_worker, journal, count_by_state, sql
):
    calls = [jobs.noop_task.using(max_attempts=2).bind()] * 2500
    tasks = jobs.app.enqueue_many([*calls, jobs.crashing_task.using(max_attempts=3).bind(), *calls])
    worker = start_worker(concurrency=2)
    wait_until(lambda: count_by_state() == {"completed": 5000, "archived": 1}, timeout=100)

    info = tasks[2500].info()
    assert (info.state, [error.reason for error in info.errors]) == ("archived", ["lost"] * 3)
    assert len(journal.read("start")) == 3
    assert worker.log.count("; the next starts in") == 1


def test_a_process_crash_archives_no_prefetched_task(start_worker, journal, count_by_state, sql):
    backlog = [jobs.noop_task.bind()] * 1000
    single_attempt_calls = [jobs.sleep_task.using(max_attempts=1).bind()] * 200
    jobs.app.enqueue_many(
        [*backlog, jobs.crashing_task.using(max_attempts=1).bind(), *single_attempt_calls]
    )
    start_worker(concurrency=1)
    wait_until(lambda: count_by_state() == {"completed": 1200, "archived": 1}, timeout=100)

    assert set(Counter(entry.id for entry in journal.read("start")).values()) == {1}
