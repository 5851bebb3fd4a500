"""Several workers and producers on one database."""

import multiprocessing
from contextlib import ExitStack

import pytest

from tests.support.waiting import wait_until
from tests.worker import jobs


@pytest.mark.parametrize("backlog_size", [0, 3000])
def test_four_one_slot_workers_take_one_long_task_each(journal, sql, backlog_size):
    jobs.app.enqueue_many([jobs.noop_task.bind()] * backlog_size + [jobs.blocking_task.bind()] * 4)
    with ExitStack() as stack:
        try:
            for count in range(1, 5):
                stack.enter_context(jobs.app.worker(concurrency=1))
                journal.wait_for("start", count=count)
            owners_query = "SELECT worker_id FROM {schema}.tasks WHERE name = %s AND attempt = 1"
            assert len(set(sql(owners_query, [jobs.blocking_task.name]))) == 4
        finally:
            jobs.release()


def test_an_unknown_name_uses_no_attempt_and_waits_for_a_worker_that_registers_it(
    start_worker, app
):
    @app.task(name="newer", priority=9)
    def newer_task() -> str:
        return "ran"

    tasks = [newer_task.enqueue(), app.call("newer").enqueue()]
    registered_task = jobs.noop_task.enqueue()
    assert start_worker(burst=True, concurrency=1).wait() == 0
    assert registered_task.info().state == "completed"
    assert [(task.info().state, task.info().attempt) for task in tasks] == [("pending", 0)] * 2

    app.worker(burst=True).run()
    assert [task.result(0) for task in tasks] == ["ran"] * 2


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_children_and_their_parent_all_enqueue(journal, count_by_state):
    jobs.noop_task.enqueue()
    fork_context = multiprocessing.get_context("fork")
    children = [fork_context.Process(target=jobs.noop_task.enqueue, daemon=True) for _ in range(4)]
    for child in children:
        child.start()
    wait_until(lambda: [child.exitcode for child in children] == [0] * 4)
    jobs.noop_task.enqueue()
    assert count_by_state() == {"pending": 6}
