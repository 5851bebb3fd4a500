"""python -m tests.chaos [--tasks N] [--faults N] [--seed N]"""

import argparse
import math
import random
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from tests.chaos import faults, jobs
from tests.chaos.audit import Audit
from tests.chaos.cluster import Cluster
from tests.chaos.producer import Producer
from tests.support.journal import Journal
from tests.support.waiting import wait_until

PRODUCER_COUNT = 2
BATCHES_PER_SECOND = 8
STALL_TIMEOUT_SECONDS = 60

_BACKLOG_SIZE = """
    SELECT (SELECT count(*) FROM pgtasks.gates) + (SELECT count(*) FROM pgtasks.key_holders) + (
        SELECT count(*) FROM pgtasks.tasks
        WHERE state < 'completed' AND keep_until IS NULL AND name <> %s
    )
"""
_REFUSED_IDS = "SELECT id FROM pgtasks.tasks WHERE name = %s AND finished_at IS NULL"
_ACCEPT_ALL_ROWS = """
    CREATE OR REPLACE FUNCTION refuse_transition() RETURNS trigger LANGUAGE plpgsql
    AS 'BEGIN RETURN NEW; END';
    UPDATE pgtasks.quarantine SET retry_at = now()
"""
_TOTALS = """
    SELECT json_build_array(count(*), count(*) FILTER (WHERE errors @> '[{"reason": "lost"}]'))
    FROM pgtasks.tasks
"""


def produce_with_faults(cluster, task_count, plan, seed):
    seconds, stop = faults.estimate_duration(plan), threading.Event()
    batch_count = math.ceil(seconds * BATCHES_PER_SECOND / PRODUCER_COUNT)
    size = math.ceil(task_count / batch_count / PRODUCER_COUNT)
    producers = [
        Producer(n, cluster.producers_network.url, seed, stop) for n in range(PRODUCER_COUNT)
    ]
    random_generator, started = random.Random(seed), time.monotonic()
    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(producer.run, batch_count, size, seconds) for producer in producers]
        try:
            for number, fault in enumerate(plan, 1):
                time.sleep(faults.FAULT_INTERVAL_SECONDS * random_generator.uniform(0.5, 1.5))
                name = fault.__name__.replace("_", " ")
                print(f"{time.monotonic() - started:6.1f} s  fault {number}: {name}", flush=True)
                fault(cluster, random_generator.choice(cluster.machines))
                cluster.finish_booting()
            for future in futures:
                future.result(seconds + STALL_TIMEOUT_SECONDS)
        finally:
            stop.set()
            cluster.producers_network.close_connections()
    return producers


def wait_for_empty_backlog(cluster, ignored_name=""):
    """Wait until the backlog is empty or stops shrinking, and return its size."""
    smallest_size, deadline = math.inf, math.inf
    while (
        backlog_size := cluster.query(_BACKLOG_SIZE, [ignored_name])[0]
    ) and time.monotonic() < deadline:
        if backlog_size < smallest_size:
            smallest_size, deadline = backlog_size, time.monotonic() + STALL_TIMEOUT_SECONDS
        # Counting a large backlog would otherwise take a core from the workers.
        time.sleep(0.25 if backlog_size < 1000 else 2)
    return backlog_size


def check_refused_rows(cluster):
    """Check the run while the trigger still refuses its rows, then remove the trigger."""
    backlog_size = wait_for_empty_backlog(cluster, jobs.refused_task.name)
    refused_ids = cluster.query(_REFUSED_IDS, [jobs.refused_task.name])
    with cluster.open_app() as app:
        problems = " ".join(finding.problem for finding in app.inspector.diagnose())
    # The replacement takes no table lock, unlike DROP TRIGGER.
    cluster.query(_ACCEPT_ALL_ROWS)
    return {
        "other tasks finish beside the refused rows": [backlog_size] if backlog_size else [],
        "doctor reports the refused rows": refused_ids * ("the trigger refuses" not in problems),
    }


def run_chaos(task_count, fault_count, seed, directory):
    """Run the workload and the faults, print the report, and return whether the audit passed."""
    started, journal = time.monotonic(), Journal(directory / "journal")
    plan = faults.plan_faults(fault_count, random.Random(seed))
    with ExitStack() as stack:
        cluster = Cluster(stack, directory, journal)
        producers = produce_with_faults(cluster, task_count, plan, seed)
        wait_until(cluster.finish_booting, timeout=STALL_TIMEOUT_SECONDS)
        findings = check_refused_rows(cluster)
        wait_for_empty_backlog(cluster)
        findings |= Audit(cluster, producers, journal).run_checks()
        workers = [machine.worker for machine in cluster.machines]
        findings["every worker survived, and stops cleanly"] = [
            worker.pid for worker in workers if not worker.running or worker.stop()
        ]
        resources = cluster.resources
        [(stored_count, rescued_count)] = cluster.query(_TOTALS)

    fault_counts = Counter(fault.__name__.replace("_", " ") for fault in plan)
    print(f"\nSeed {seed}, {time.monotonic() - started:.0f} s")
    print(
        f"{len(plan)} faults:", ", ".join(f"{count} {kind}" for kind, count in fault_counts.items())
    )
    print(f"{stored_count:,} tasks, of which {rescued_count:,} lost an attempt with their worker")
    print(
        f"{sum(len(p.committed) for p in producers):,} transactions committed,",
        f"{sum(len(p.rolled_back) for p in producers):,} rolled back,",
        f"{sum(len(p.in_doubt) for p in producers):,} in doubt",
    )
    print(
        f"Peaks under one supervisor: {max(resources.peak_worker_processes.values())} worker",
        f"processes, {max(resources.peak_subprocesses.values())} subprocesses,",
        f"{max(resources.peak_connections.values())} connections\n",
    )
    for check, violations in findings.items():
        print(
            f"FAILED  {check}: {len(violations)}, such as {violations[:5]}"
            if violations
            else f"ok      {check}"
        )
    return not any(findings.values())


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos")
    parser.add_argument("--tasks", type=int, default=1_000_000, help="minimum tasks to commit")
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    # SystemExit unwinds the stack, which stops the workers and the servers.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    # The proxies share this process with the producers.
    sys.setswitchinterval(0.0005)
    directory = Path(tempfile.mkdtemp(prefix="pgtasks-chaos-"))
    if not run_chaos(arguments.tasks, arguments.faults, arguments.seed, directory):
        sys.exit(f"\nThe workers' logs and the journal are in {directory}")
    shutil.rmtree(directory)


if __name__ == "__main__":
    main()
