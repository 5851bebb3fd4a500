"""Batch handlers on real workers: timing, time limits, cancellation, shutdown and crashes."""

import asyncio
import time

import psycopg

from pgtasks import Constant, Limit, current
from tests.support.flow import ConcurrencyTracker, get_results, run_workers, wait_for_state
from tests.support.waiting import wait_until
from tests.worker import jobs


def enqueue_items(app, task, items):
    return app.enqueue_many(task.bind(item) for item in items)


def test_a_trickle_of_200_items_runs_in_at_most_three_batches(app):
    sizes = []

    @app.batch_task(max_size=500, max_wait=2)
    def count_items(items: list[int]) -> None:
        sizes.append(len(items))

    with run_workers(app, 3):
        handles, started_at = [], time.monotonic()
        for n in range(200):
            time.sleep(max(started_at + n / 100 - time.monotonic(), 0))
            handles.append(count_items.enqueue(n))
        get_results(handles)
    assert sum(sizes) == 200
    assert len(sizes) <= 3
    first = handles[0].info()
    assert (first.started_at - first.created_at).total_seconds() >= 2


def test_workers_divide_a_backlog_into_full_batches_under_a_limit(app):
    batches, tracker = [], ConcurrencyTracker()

    @app.batch_task(max_size=25, max_wait=600, limit=Limit("api", concurrency=2))
    def record_items(items: list[int]) -> None:
        with tracker():
            batches.append(items)
            time.sleep(0.005)

    enqueue_items(app, record_items, range(500))
    with run_workers(app, 3):
        wait_until(lambda: app.inspector.count(state="completed") == 500)
    assert sorted(item for batch in batches for item in batch) == list(range(500))
    assert [len(batch) for batch in batches] == [25] * 20
    assert tracker.peak[None] <= 2


def test_a_batch_that_times_out_is_halved(app):
    @app.batch_task(max_size=4, timeout=0.3, max_attempts=3, backoff=Constant(0.01))
    async def hang_on_zero(items: list[int]) -> None:
        if 0 in items:
            await asyncio.sleep(600)

    handles = enqueue_items(app, hang_on_zero, range(4))
    with app.worker():
        assert wait_for_state(handles[0], "archived").reason == "timeout"
        get_results(handles[1:])


def test_a_batch_is_stopped_only_when_every_item_is_cancelled(app, release):
    @app.batch_task(max_size=2, group_by="{item[0]}")
    async def wait_for_release(items: list[str]) -> None:
        while not release.is_set():
            await asyncio.sleep(0.01)

    handles = enqueue_items(app, wait_for_release, ["a1", "a2", "b1", "b2"])
    # The short lease makes the worker audit its claims while the batches run.
    with app.worker(concurrency=2, lease=3):
        wait_until(lambda: app.inspector.count(state="active") == 4)
        for handle in handles[:3]:
            handle.cancel()
        wait_for_state(handles[0], "cancelled")
        wait_for_state(handles[1], "cancelled")
        time.sleep(1.2)
        release.set()
        assert wait_for_state(handles[3], "completed").deliveries == 1
        wait_for_state(handles[2], "cancelled")


def test_a_shutdown_releases_a_running_batch_whole(app):
    sizes = []

    @app.batch_task(max_size=3, max_wait=600)
    async def hang_once(items: list[int]) -> None:
        sizes.append(len(items))
        await asyncio.sleep(600 if len(sizes) == 1 else 0)

    handles = enqueue_items(app, hang_once, range(3))
    with app.worker(shutdown_timeout=0):
        wait_until(lambda: sizes)
    with app.worker():
        get_results(handles)
    assert sizes == [3, 3]
    assert {handle.info().attempt for handle in handles} == {1}


def test_a_locked_item_delays_only_its_own_outcome(app, url, schema):
    with psycopg.connect(url) as connection:

        @app.batch_task(max_size=3, unique=True)
        def lock_last_item(items: list[int]) -> None:
            id = current().items[-1].id
            connection.execute(f"SELECT FROM {schema}.tasks WHERE id = {id} FOR UPDATE")

        handles = enqueue_items(app, lock_last_item, range(3))
        with app.worker():
            get_results(handles[:2])
            assert handles[2].info().state == "active"
            connection.rollback()
            assert wait_for_state(handles[2], "completed").deliveries == 1


def test_an_item_that_kills_its_process_among_a_thousand_is_archived_alone(
    start_worker, sql, count_by_state
):
    sql("CREATE TABLE {schema}.written (n integer)")
    items = [-1 if n == 617 else n for n in range(1000)]
    handles = enqueue_items(jobs.app, jobs.write_rows_or_exit, items)
    start_worker(concurrency=2)

    wait_until(lambda: count_by_state() == {"completed": 999, "archived": 1}, 80)

    assert [error.reason for error in handles[617].info().errors] == ["lost"] * 3
    assert sql("SELECT n FROM {schema}.written ORDER BY n") == [(n,) for n in items if n >= 0]


def test_a_rescue_halves_the_batch_of_a_lost_worker(start_worker, journal):
    handles = enqueue_items(jobs.app, jobs.blocking_batch, range(6))
    worker = start_worker(lease=1)
    assert journal.wait_for("start").size == 6
    worker.kill()
    jobs.release()
    start_worker(lease=1)

    assert [handle.result(60) for handle in handles] == list(range(6))
    assert [entry.size for entry in journal.read("start")] == [6, 3, 3]
    assert {error.reason for handle in handles for error in handle.info().errors} == {"lost"}
