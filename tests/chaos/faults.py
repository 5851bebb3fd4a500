"""The faults. Each takes the cluster and the target machine, and returns when the fault ends."""

import time
from contextlib import suppress

import psutil

from tests.chaos import jobs
from tests.chaos.cluster import CONCURRENCY, LEASE_SECONDS, MACHINE_COUNT
from tests.support.waiting import wait_until

FAULT_INTERVAL_SECONDS = 0.7
LEASE_EXPIRY_SECONDS = LEASE_SECONDS + 1.5

_WRITING = """
    SELECT t.id FROM pgtasks.tasks t JOIN pgtasks.workers w ON w.id = t.worker_id
    WHERE state = 'active' AND keep_until IS NULL AND name = %s AND pid = ANY(%s)
        AND now() - t.started_at BETWEEN '0.1 s' AND '0.3 s'
"""
_FINISHED = "SELECT id FROM pgtasks.tasks WHERE id = ANY(%s) AND finished_at IS NOT NULL"


def kill_process(cluster, machine):
    for process in machine.worker.children():
        with suppress(psutil.NoSuchProcess):
            process.kill()


def kill_machine(cluster, machine):
    machine.worker.kill()
    machine.boot()


def freeze_briefly(cluster, machine):
    with cluster.freeze_machine(machine):
        time.sleep(LEASE_SECONDS / 3)


def freeze_until_lease_expires(cluster, machine):
    """Freeze a writer until another worker completes its task, which tests the claim token."""
    pids = [process.pid for process in machine.worker.children()]
    writers = _try_wait_until(2, lambda: cluster.query(_WRITING, [jobs.write_effect.name, pids]))
    with cluster.freeze_machine(machine):
        time.sleep(LEASE_EXPIRY_SECONDS)
        _try_wait_until(8, lambda: not writers or cluster.query(_FINISHED, [writers]))


def _try_wait_until(seconds, predicate):
    with suppress(AssertionError):
        return wait_until(predicate, seconds)


def drop_connections(cluster, machine):
    machine.network.close_connections()
    cluster.producers_network.close_connections()


def partition_network(cluster, machine):
    machine.network.drop_traffic()
    time.sleep(LEASE_EXPIRY_SECONDS)
    machine.network.restore()


def time_out_unresponsive_handlers(cluster, machine):
    with cluster.open_app() as app:
        for _ in range(3):
            app.enqueue_many([jobs.ignore_timeout.using(priority=1).bind()] * MACHINE_COUNT)
            time.sleep(0.6)


def cancel_unresponsive_handlers(cluster, machine):
    with cluster.open_app() as app:
        tasks = app.enqueue_many([jobs.ignore_cancellation.using(priority=1).bind()] * CONCURRENCY)
        _try_wait_until(3, lambda: all(task.info().state == "active" for task in tasks))
        for task in tasks:
            task.cancel()
            time.sleep(0.15)


def refuse_rows(cluster, machine):
    """Enqueue tasks whose promotion, claim or completion fails until the end of the run."""
    with cluster.open_app() as app:
        task = jobs.refused_task.using(delay=0.1)
        app.enqueue_many(task.bind(state, "error") for state in ("pending", "active", "completed"))


def exceed_statement_timeout(cluster, machine):
    """Enqueue a task whose completion outlasts `statement_timeout` until the end of the run."""
    with cluster.open_app():
        jobs.refused_task.using(max_attempts=2).enqueue("completed", "timeout")


def limit_connections(cluster, machine):
    """Refuse new connections, while one machine has lost those that it had."""
    cluster.query(f"ALTER ROLE worker CONNECTION LIMIT {3 * MACHINE_COUNT}")
    machine.network.close_connections()
    time.sleep(LEASE_EXPIRY_SECONDS)
    cluster.query("ALTER ROLE worker CONNECTION LIMIT -1")


def crash_database(cluster, machine):
    cluster.primary.crash()
    cluster.primary.start()


def promote_standby(cluster, machine):
    cluster.fail_over()


# Each fault's sampling weight and approximate duration in seconds.
_FAULTS = {
    freeze_until_lease_expires: (10, LEASE_EXPIRY_SECONDS + 1),
    kill_process: (22, 0),
    kill_machine: (12, 0),
    freeze_briefly: (12, LEASE_SECONDS / 3),
    partition_network: (8, LEASE_EXPIRY_SECONDS),
    drop_connections: (28, 0),
    time_out_unresponsive_handlers: (7, 1.8),
    cancel_unresponsive_handlers: (7, 1.5),
    refuse_rows: (3, 0),
    exceed_statement_timeout: (3, 0),
    limit_connections: (5, LEASE_EXPIRY_SECONDS),
    crash_database: (7, 2),
    promote_standby: (0, 1),
}


def plan_faults(count, random_generator):
    """Return `count` faults that cover every kind if possible, with at most one promotion."""
    required_faults = list(_FAULTS)[:count]
    weights = [weight for weight, _ in _FAULTS.values()]
    sampled_faults = random_generator.choices(
        list(_FAULTS), weights, k=count - len(required_faults)
    )
    index = len(sampled_faults) * 2 // 3
    return sampled_faults[:index] + required_faults + sampled_faults[index:]


def estimate_duration(faults):
    return FAULT_INTERVAL_SECONDS + sum(
        FAULT_INTERVAL_SECONDS + _FAULTS[fault][1] for fault in faults
    )
