"""Transactions that run concurrently with an admission."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psycopg
import pytest
from msgspec.structs import replace

from pgtasks import Limit
from pgtasks.dao.flow_control import wait_queues
from pgtasks.dao.flow_control.admission import process_admission_requests
from pgtasks.dao.tasks.claim import QueueQuota, claim_ready_tasks
from pgtasks.dao.tasks.finalize import store_outcomes
from pgtasks.db.urls import build_conninfo
from pgtasks.model.outcomes import NO_RESULT, Deferred
from pgtasks.testing import drain
from tests.support.flow import get_results
from tests.support.running import run_burst_worker
from tests.support.triggers import create_trigger
from tests.support.waiting import wait_until


@pytest.fixture
def job(app):
    return app.task(name="job")(lambda: None)


@pytest.fixture
def other_connection(url):
    with psycopg.connect(build_conninfo(url)) as connection:
        yield connection


@pytest.fixture
def pause_admission(app, monkeypatch):
    """Pause an admission after it has read the holders, and before it reads the blocked tasks."""
    select_candidates = wait_queues.select_candidates

    @contextmanager
    def pause_admission():
        paused, resumed = threading.Event(), threading.Event()

        def wait_and_select_candidates(*args):
            monkeypatch.undo()
            paused.set()
            resumed.wait()
            return select_candidates(*args)

        monkeypatch.setattr(wait_queues, "select_candidates", wait_and_select_candidates)
        with ThreadPoolExecutor() as pool:
            admitted = pool.submit(process_admission_requests, app.db)
            try:
                wait_until(paused.is_set)
                yield
            finally:
                resumed.set()
            admitted.result()

    return pause_admission


def claim_task(app):
    quota = QueueQuota("default", 0, 0, 0, max_rank=0, quota=1, free=1, bytes=0)
    [delivery] = claim_ready_tasks(app.db, 1, [quota], None)
    return delivery


def store_outcome(app, delivery, outcome):
    assert not store_outcomes(app.db, [replace(delivery, outcome=outcome)]).retry_tasks


def get_states(*handles):
    return [handle.info().state for handle in handles]


def test_a_locked_waiter_is_not_overtaken_and_needs_no_new_request(
    app, schema, job, other_connection
):
    first, second = app.enqueue_many([job.using(lane="lane").bind()] * 2)
    other_connection.execute(f"SELECT FROM {schema}.tasks WHERE id = %s FOR UPDATE", [first.id])
    process_admission_requests(app.db)
    assert get_states(first, second) == ["blocked", "blocked"]
    other_connection.rollback()
    wait_until(lambda: process_admission_requests(app.db))
    assert get_states(first, second) == ["pending", "blocked"]


def test_a_holder_deferred_during_an_admission_counts_two_starts(app, job, pause_admission):
    limited = job.using(limit=Limit("api", rate=2, per=3600))
    first = limited.enqueue()
    process_admission_requests(app.db)
    delivery, second = claim_task(app), limited.enqueue()
    with pause_admission():
        store_outcome(app, delivery, Deferred(0))
    process_admission_requests(app.db)
    assert get_states(first, second) == ["pending", "blocked"]


def test_an_admission_skips_a_locked_key_and_keeps_its_request(app, job, pause_admission):
    limited = job.using(limit=Limit("api", concurrency=1))
    first = limited.enqueue()
    with pause_admission():
        second = limited.using(limit=Limit("api", concurrency=2)).enqueue()
        others = [job.using(lane=f"lane {number}").enqueue() for number in range(3)]
        process_admission_requests(app.db)
        assert get_states(first, second) == ["blocked", "blocked"]
        # Keys share locks, so one lane in 512 has to wait as well.
        assert "pending" in get_states(*others)
    third = limited.using(limit=Limit("api", concurrency=2)).enqueue()
    process_admission_requests(app.db)
    assert get_states(first, second, third) == ["pending", "pending", "blocked"]


def test_a_holder_that_completes_during_an_admission_frees_its_slot(app, job, pause_admission):
    limited = job.using(limit=Limit("api", concurrency=2))
    limited.enqueue()
    process_admission_requests(app.db)
    delivery, waiters = claim_task(app), app.enqueue_many([limited.bind()] * 3)
    with pause_admission():
        store_outcome(app, delivery, NO_RESULT)
    process_admission_requests(app.db)
    assert get_states(*waiters) == ["pending", "pending", "blocked"]


@pytest.mark.parametrize(
    ("flood_key", "options"),
    [
        ("'lane:hot'", {}),
        ("'lane:z' || number", {"queue": "other"}),
        ("'lane:z' || number", {"priority": 1}),
    ],
)
def test_a_flood_of_requests_delays_no_other_key(app, sql, job, flood_key, options):
    sql(f"""
        INSERT INTO {{schema}}.knocks (key, queue)
        SELECT {flood_key}, 'default' FROM generate_series(1, 7000) AS number
    """)
    handle = job.using(lane="a", **options).enqueue()
    process_admission_requests(app.db)
    assert get_states(handle) == ["pending"]


def test_an_unresolved_task_holds_up_only_the_lanes_that_it_can_belong_to(app, job):
    app.task(name="post", lane="account:{number}")(lambda number: None)
    run_burst_worker(app)
    app.call("post", number=1).enqueue()
    app.call("job").using(lane="explicit").enqueue()
    handles = [job.using(lane=lane).enqueue() for lane in ("account:2", "explicit", "other")]
    process_admission_requests(app.db, ["post", "job"])
    assert get_states(*handles) == ["blocked", "blocked", "pending"]


def test_a_task_whose_resolution_fails_holds_up_only_its_own_lane(app, sql):
    post = app.task(name="post", lane="account:{number}")(lambda number: None)
    refused = app.call("post", number=1).enqueue()
    create_trigger(sql, "UPDATE", f"OLD.id = {refused.id}")
    same_lane, other_lane = post.enqueue(1), post.enqueue(2)
    with app.worker():
        other_lane.result(20)
    assert get_states(refused, same_lane) == ["pending", "blocked"]


def test_a_task_that_a_trigger_refuses_stops_only_itself_and_its_lane(app, sql, job):
    limited = app.enqueue_many([job.using(limit=Limit("api", concurrency=1)).bind()] * 3)
    in_lanes = [job.using(lane=lane).enqueue() for lane in "aab"]
    drop_trigger = create_trigger(sql, "UPDATE", f"OLD.id IN ({limited[0].id}, {in_lanes[0].id})")
    with app.worker():
        get_results([*limited[1:], in_lanes[2]])
    assert get_states(limited[0], *in_lanes[:2]) == ["blocked"] * 3
    drop_trigger()
    drain(app)
    assert get_states(*limited, *in_lanes) == ["completed"] * 6
