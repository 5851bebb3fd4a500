"""Lease renewal, and the tasks of a worker whose lease expires."""

import math
import os
import random
import signal
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from pgtasks import App, Limit
from tests.support.journal import compute_peak_concurrency
from tests.support.waiting import wait_until
from tests.support.workers import has_exited
from tests.worker import jobs

LEASE_SECONDS = 1.3


def test_a_handler_that_starves_its_process_for_three_leases_starts_once(start_worker, journal):
    definitions = [jobs.block_event_loop, jobs.exhaust_pool, jobs.block_interpreter]
    tasks = [
        definition.using(queue=str(n)).enqueue(math.ceil(3 * LEASE_SECONDS))
        for n, definition in enumerate(definitions)
    ]
    start_worker(queues="0,1", lease=LEASE_SECONDS)
    start_worker(queues="2", lease=LEASE_SECONDS)
    for task in tasks:
        task.result(60)
    assert [task.info().attempt for task in tasks] == [1, 1, 1]
    assert len(journal.read("start")) == 3


def test_a_worker_that_resumes_after_its_lease_expired_changes_no_row(start_worker, journal, sql):
    actions = ["complete", "fail", "ping", "spawn", "write"]
    tasks = [jobs.stale_attempt_task.enqueue(action) for action in actions]
    frozen_worker = start_worker(lease=LEASE_SECONDS, concurrency=5)
    journal.wait_for("start", count=5)
    frozen_worker.freeze()
    with jobs.app.worker():
        try:
            journal.wait_for("start", count=10)
            rows_query = "SELECT t::text FROM {schema}.tasks t ORDER BY id"
            rows_before = sql(rows_query)
            jobs.release("go")
            frozen_worker.resume()
            journal.wait_for("end", count=5)
            assert frozen_worker.stop() == 0
            assert sql(rows_query) == rows_before
        finally:
            jobs.release("finish")
    assert [task.result(0) for task in tasks] == ["second"] * 5
    assert {tasks[2].id, tasks[4].id} <= {entry.id for entry in journal.read("refused")}


def test_a_frozen_worker_keeps_its_task_if_no_other_worker_rescues_it(start_worker, journal, sql):
    task = jobs.blocking_task.enqueue()
    worker = start_worker(lease=1)
    journal.wait_for("start")
    worker.freeze()
    expired_query = "SELECT heartbeat_at + lease * 1.2 < now() FROM {schema}.workers"
    wait_until(lambda: sql(expired_query) == [(True,)])
    # The process resumes before its supervisor, and so sees an expired lease.
    worker.children()[0].resume()
    jobs.sleep_task.using(delay=0.2).enqueue()
    wait_until(lambda: sql("SELECT 1 FROM {schema}.tasks WHERE state = 'pending'"))
    worker.resume()
    jobs.release()
    task.result(60)
    assert task.info().attempt == 1


def test_a_worker_starts_no_claim_whose_reply_arrives_after_its_lease(
    start_worker, journal, proxy, sql
):
    jobs.release("late-reply")
    task = jobs.blocking_task.enqueue("late-reply")
    proxy.hold_reply(containing=b"late-reply")
    worker = start_worker(url=proxy.url, lease=1, concurrency=1)
    assert proxy.reply_held.wait(60)
    worker.signal(signal.SIGSTOP)
    with jobs.app.consumer() as consumer:
        assert [(d.id, d.attempt) for d in wait_until(consumer.claim)] == [(task.id, 2)]
        worker.signal(signal.SIGCONT)
        # The lease is valid again when the reply arrives.
        wait_until(lambda: len(sql("SELECT 1 FROM {schema}.workers")) == 2)
        proxy.release_reply()
        jobs.noop_task.enqueue().result(60)
        assert journal.read("start") == []


def test_a_consumer_releases_a_claim_whose_reply_arrives_after_its_lease(
    journal, proxy, schema, sql
):
    task = jobs.blocking_task.enqueue("late-reply")
    proxy.hold_reply(containing=b"late-reply")
    with (
        App(proxy.url, schema=schema).consumer(lease=0.5) as slow_consumer,
        ThreadPoolExecutor() as pool,
    ):
        claim_future = pool.submit(slow_consumer.claim)
        assert proxy.reply_held.wait(60)
        overdue_query = "SELECT now() > started_at + interval '0.5 s' FROM {schema}.tasks"
        wait_until(lambda: sql(overdue_query) == [(True,)])
        proxy.release_reply()
        assert claim_future.result() == []
        assert (task.info().state, task.info().attempt) == ("pending", 0)


def test_a_slow_observer_in_the_supervisor_does_not_block_lease_renewal(
    start_worker, journal, tmp_path
):
    (tmp_path / "slow-observer").touch()
    task = jobs.blocking_task.enqueue()
    start_worker()
    os.kill(journal.wait_for("start").pid, signal.SIGKILL)
    wait_until(lambda: task.info().errors)
    # The replacement claims nothing until it has a lease.
    jobs.noop_task.using(priority=1).enqueue().result(20)


def test_exceptions_and_lost_workers_produce_one_dead_letter(start_worker, journal, count_by_state):
    task = jobs.failing_task.using(queue="failing").enqueue()
    with (
        jobs.app.worker("default", lease=LEASE_SECONDS),
        jobs.app.worker("default", lease=LEASE_SECONDS),
    ):
        for attempt in (2, 5):
            worker = start_worker(queues="failing", lease=1)
            journal.wait_for("start", count=attempt)
            worker.kill()
        wait_until(lambda: count_by_state() == {"archived": 1, "completed": 1})
    [letter] = journal.read("letter")
    assert (letter.task_id, letter.reasons) == (
        task.id,
        ["error", "lost", "error", "error", "lost"],
    )
    assert [entry.attempt for entry in journal.read("start")] == [1, 2, 3, 4, 5]


def test_exclusive_handlers_exit_before_the_lease_expires(start_worker, journal, proxy):
    lane_task = jobs.unresponsive_task.using(queue="a", lane="one").enqueue()
    limited = jobs.unresponsive_task.using(queue="b", limit=Limit("one", concurrency=1)).enqueue(
        hold_gil=True
    )
    for queue in "ab":
        start_worker(url=proxy.url, queues=queue, lease=2)
    pids = [journal.wait_for("start", task).pid for task in (lane_task, limited)]
    with jobs.app.worker():
        proxy.drop_traffic()
        for task in (lane_task, limited):
            assert journal.wait_for("start", task, count=2).survivors == []
    assert all(map(has_exited, pids))


def test_lanes_and_limits_hold_through_failures_and_kills(
    start_worker, journal, count_by_state, sql
):
    random_generator = random.Random(1)
    lanes = [str(n % 100) for n in range(400)]
    limit = Limit("three", concurrency=3)
    lane_tasks = jobs.app.enqueue_many(
        jobs.sleep_task.using(lane=lane).bind(0.02, fail_first=random_generator.random() < 0.2)
        for lane in lanes
    )
    limited = jobs.app.enqueue_many([jobs.sleep_task.using(limit=limit).bind(0.02)] * 40)
    worker = start_worker(processes=4, concurrency=2)
    for start_count in (100, 250):
        journal.wait_for("start", count=start_count)
        random_generator.choice(worker.children()).kill()
    wait_until(lambda: count_by_state() == {"completed": 440}, timeout=100)

    timestamps_by_attempt = defaultdict(list)
    for entry in journal.read():
        timestamps_by_attempt[entry.id, entry.attempt].append(entry.timestamp)

    def get_spans(tasks):
        ids = {task.id for task in tasks}
        return sorted(
            (times[0], times[-1] + 1e-9, id)
            for (id, _), times in timestamps_by_attempt.items()
            if id in ids
        )

    for lane in range(100):
        lane_spans = get_spans(lane_tasks[lane::100])
        assert compute_peak_concurrency(span[:2] for span in lane_spans) == 1
        assert [id for *_, id in lane_spans] == sorted(id for *_, id in lane_spans)
    assert 1 < compute_peak_concurrency(span[:2] for span in get_spans(limited)) <= 3
    wait_until(lambda: not sql("SELECT 1 FROM {schema}.key_holders"))
