"""Compensations and restarts across process boundaries."""

from tests.support.flow import wait_for_state
from tests.support.waiting import wait_until
from tests.worker import jobs


def test_the_compensations_of_a_killed_worker_run_once_each_newest_first(
    start_worker, journal, count_by_state
):
    handle = jobs.compensate_and_hang.enqueue()
    worker = start_worker(lease=2)
    journal.wait_for("start")
    worker.kill()
    with jobs.app.worker(lease=2):
        assert wait_for_state(handle, "archived").reason == "lost"
        wait_until(lambda: count_by_state() == {"archived": 1, "completed": 3})
    assert [entry.label for entry in journal.read("revert")] == ["c", "b", "a"]


def test_an_isolated_handler_restarts_and_is_compensated_for_its_last_run(journal, count_by_state):
    handle = jobs.restart_then_fail.enqueue(1)
    with jobs.app.worker():
        wait_until(lambda: count_by_state() == {"archived": 1, "completed": 1})
    assert handle.info().args == {"run_number": 3}
    assert [entry.label for entry in journal.read("revert")] == ["3 True"]
