"""Tasks with several limits, on four worker processes that are killed."""

import os
import signal
import time
from collections import defaultdict

from tests.support.flow import TIMEOUT_SECONDS
from tests.support.journal import compute_peak_concurrency
from tests.support.waiting import wait_until
from tests.support.workers import WorkerGroup
from tests.worker import jobs
from tests.worker.limited_jobs import (
    API_CONCURRENCY,
    TENANT_CONCURRENCY,
    call_api,
    noop,
    receive_429,
)


def enqueue_for_tenants(count):
    return jobs.app.enqueue_many(call_api.bind(f"t{n % 5}", 1 + n % 3) for n in range(count))


def wait_until_completed(handles):
    ids = [handle.id for handle in handles]
    wait_until(lambda: jobs.app.inspector.count(id=ids, state="completed") == len(ids), 60)


def end_leases(sql, pids):
    """Skip the wait for the leases of killed processes. A short lease would fail under load."""
    sql("UPDATE {schema}.uptime SET since = since - interval '1 h'")
    sql("UPDATE {schema}.workers SET lease = '0' WHERE pid = ANY(%s)", [pids])


def compute_peaks(journal, kill_times):
    """Return the peak of each limit. A killed run ends at its kill."""
    end_times = {(e.id, e.attempt, e.pid): e.timestamp for e in journal.read("end")}
    spans = defaultdict(list)
    for start in journal.read("start"):
        end_time = end_times.get((start.id, start.attempt, start.pid)) or kill_times[start.pid]
        span = (start.timestamp, max(end_time, start.timestamp))
        spans[start.tenant].append(span)
        spans["api"] += [span] * start.cost
    return {key: compute_peak_concurrency(key_spans) for key, key_spans in spans.items()}


def test_limits_and_pauses_hold_across_workers_and_kills(url, sql, journal, tmp_path):
    inspector, kill_times = jobs.app.inspector, {}
    with WorkerGroup("tests.worker.limited_jobs:app", tmp_path) as group:
        workers = [group.start(url, concurrency=3) for _ in range(4)]
        wait_until(lambda: len(inspector.workers()) == 4, 60)

        # A full tenant, whose tasks have the lowest ids, delays no other. Kills free their slots.
        full = jobs.app.enqueue_many([call_api.bind("full", marker="go")] * 20)
        journal.wait_for("start", count=TENANT_CONCURRENCY)
        others = enqueue_for_tenants(60)
        victim_pid = journal.wait_for("start").pid
        journal.wait_for("start", count=10)
        kill_times[victim_pid] = time.monotonic()
        os.kill(victim_pid, signal.SIGKILL)
        journal.wait_for("start", count=30)
        kill_times = dict.fromkeys(workers[0].freeze(), time.monotonic()) | kill_times
        workers[0].kill()
        end_leases(sql, list(kill_times))
        wait_until_completed(others)
        assert inspector.count(id=[handle.id for handle in full], state="completed") == 0
        jobs.release()
        wait_until_completed(full)

        # A pause stops every worker. Running tasks finish, and tasks without the limit run.
        held = jobs.app.enqueue_many([call_api.bind("held", marker="paused")] * 12)
        journal.wait_for("start", held[1])
        refused = receive_429.enqueue("refused")
        wait_until(lambda: refused.info().defers, TIMEOUT_SECONDS)
        start_count = len(journal.read("start"))
        backlog = enqueue_for_tenants(20)
        jobs.release("paused")
        wait_until_completed(held[:TENANT_CONCURRENCY])
        wait_until(lambda: inspector.list_limits(prefix="api")[0].waiting == 30, TIMEOUT_SECONDS)
        wait_until_completed([noop.enqueue() for _ in range(8)])
        assert inspector.count(name=call_api.name, state="blocked") == 30
        assert len(journal.read("start")) == start_count
        inspector.resume_limit("api")
        wait_until_completed(held + backlog)

    peaks = compute_peaks(journal, kill_times)
    assert TENANT_CONCURRENCY < peaks.pop("api") <= API_CONCURRENCY
    assert max(peaks.values()) == TENANT_CONCURRENCY
    assert any(error.reason == "lost" for error in full[0].info().errors + full[1].info().errors)
