"""A worker stays within its settings after cancellations, timeouts and crashes."""

import asyncio
import decimal
import gc
import os
import subprocess
import sys
from collections import Counter

import pytest

from pgtasks.testing import drain
from pgtasks.worker.subprocess_pool import MAX_SUSPECT_PROCESSES
from tests.support.running import run_burst_worker
from tests.support.waiting import wait_until
from tests.worker import jobs

# The long variant is the size at which one process for each suspect would exhaust a machine.
SUSPECT_COUNT = 5000 if os.environ.get("PGTASKS_TEST_LONG") == "1" else 24


def test_draining_processes_count_against_the_slots_and_processes(start_worker, journal):
    stuck_task = jobs.counting_task.using(timeout=0.1)
    long_calls = [jobs.blocking_task.bind(), stuck_task.bind(jobs.HANG_SECONDS)]
    *_, last = jobs.app.enqueue_many(long_calls * 3 + [stuck_task.bind(jobs.HANG_SECONDS)] * 2)
    worker = start_worker(concurrency=3, lease=12)

    # The first process drains with all three slots occupied, so its replacement has none.
    wait_until(lambda: len(jobs.app.inspector.workers()) == 2, timeout=60)
    wait_until(
        lambda: sum(w.heartbeat_at > w.started_at for w in jobs.app.inspector.workers()) == 2
    )
    assert len(journal.read("start")) == 3

    jobs.release()
    process_counts = set()
    wait_until(lambda: process_counts.add(len(worker.children())) or last.info().finished, 90)
    assert max(process_counts) == 2
    assert max(entry.running for entry in journal.read("count")) <= 3


def test_a_replacement_serves_with_the_free_slots_and_is_not_replaced_meanwhile(
    start_worker, journal
):
    stuck_call = jobs.counting_task.using(timeout=0.1).bind(jobs.HANG_SECONDS)
    jobs.app.enqueue_many([jobs.blocking_task.bind(), stuck_call])
    worker = start_worker(concurrency=5)
    worker.wait_for_log("replacing this process")
    jobs.app.enqueue_many([jobs.blocking_task.bind(), stuck_call])
    wait_until(lambda: worker.log.count("has not stopped") == 2, timeout=60)

    tasks = jobs.app.enqueue_many([jobs.counting_task.bind(0.05)] * 5)
    for task in tasks:
        task.result(60)
    assert max(entry.running for entry in journal.read("count")) == 5
    assert len(worker.children()) == 2

    jobs.release()
    wait_until(lambda: jobs.app.inspector.count(state="archived") == 2, timeout=60)


@pytest.mark.timeout(600)
def test_suspects_share_a_few_processes_and_only_the_cause_is_charged(start_worker, journal):
    neighbours = jobs.app.enqueue_many(
        [jobs.suspect_task.using(max_attempts=2).bind()] * SUSPECT_COUNT
    )
    group_size = SUSPECT_COUNT + 1
    cause = jobs.suspect_task.using(max_attempts=3).enqueue(True, group_size)
    worker = start_worker(concurrency=group_size)
    process_counts = set()

    def sample_until(predicate):
        def sample():
            process_counts.add(len(worker.list_descendants()))
            return predicate()

        wait_until(sample, timeout=500)

    # A third start of a neighbour shows that its shared process has died too.
    sample_until(lambda: len(journal.read("start")) > 2 * group_size)
    jobs.release()
    sample_until(lambda: jobs.app.inspector.count(state=["completed", "archived"]) == group_size)

    assert [error.reason for error in cause.info().errors] == ["lost"] * 3
    outcomes = Counter((info.state, info.attempt) for info in (n.info() for n in neighbours))
    assert outcomes == {("completed", 2): SUSPECT_COUNT}
    assert max(process_counts) <= 1 + 2 * MAX_SUSPECT_PROCESSES


def test_cancelling_one_suspect_leaves_the_others_in_its_process_running(
    start_worker, journal, sql
):
    tasks = jobs.app.enqueue_many([jobs.suspect_task.bind()] * 2 * MAX_SUSPECT_PROCESSES)
    sql("UPDATE {schema}.tasks SET suspect = true")
    start_worker()
    last_start = journal.wait_for("start", count=len(tasks))
    jobs.suspect_task.handle(last_start.id).cancel()
    wait_until(lambda: jobs.app.inspector.count(state="cancelled"))
    jobs.release()
    wait_until(lambda: jobs.app.inspector.count(state="completed") == len(tasks) - 1)
    assert len(journal.read("start")) == len(tasks)


@pytest.mark.parametrize("task", [jobs.time_out_with_payload, jobs.fail_with_payload])
def test_the_locals_of_a_failed_handler_are_freed_without_the_collector(journal, task):
    handle = task.enqueue()
    gc.disable()
    try:
        run_burst_worker(jobs.app)
        assert (handle.info().state, jobs.count_payloads()) == ("archived", 0)
    finally:
        gc.enable()


def test_an_idle_worker_frees_the_reference_cycles_of_its_handlers(start_worker):
    start_worker()
    jobs.leave_payload_in_cycle.enqueue().result(60)
    wait_until(lambda: jobs.count_payloads.enqueue().result(60) == 0, timeout=10)


@pytest.mark.parametrize("run", [run_burst_worker, drain])
@pytest.mark.parametrize("app_precision", [28, 12])
def test_each_delivery_starts_with_the_apps_decimal_context(app, run, app_precision):
    @app.lifespan
    def set_precision():
        with decimal.localcontext(prec=app_precision):
            yield

    def swap_precision() -> int:
        precision, decimal.getcontext().prec = decimal.getcontext().prec, 3
        return precision

    async def async_swap_precision() -> int:
        await asyncio.sleep(0)
        return swap_precision()

    tasks = [app.task(swap_precision), app.task(async_swap_precision)]
    handles = app.enqueue_many(task.bind() for task in tasks * 2)
    run(app)
    assert [handle.result(0) for handle in handles] == [app_precision] * 4


def test_a_worker_without_tasks_logs_a_warning(app, caplog):
    run_burst_worker(app)
    assert [r.levelname for r in caplog.records if "has no tasks" in r.message] == ["WARNING"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["-m", "pgtasks", "worker", "--app", "green"],
        ["-c", "import green; green.app.worker().run()"],
    ],
    ids=["command", "in-process"],
)
def test_a_worker_under_gevent_exits_with_a_message_that_names_it(url, tmp_path, arguments):
    source = (
        f"from gevent import monkey; monkey.patch_all(); import pgtasks; app = pgtasks.App({url!r})"
    )
    (tmp_path / "green.py").write_text(source)
    process = subprocess.run(
        [sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True, timeout=60
    )
    assert process.returncode == 1
    assert "gevent's monkey patching" in process.stderr.splitlines()[-1]
