"""Checks of a finished run. Each returns a list of violations."""

from collections import Counter, defaultdict
from itertools import pairwise

from tests.chaos import compensations, fair_keys, item_batches, jobs, signals, streams
from tests.chaos.cluster import CONCURRENCY
from tests.support.journal import compute_peak_concurrency

# Each slot can have a subprocess, and an idle one that is exiting.
_MAX_SUBPROCESSES = 2 * CONCURRENCY
# The supervisor, two worker processes, and for each slot its handler's own and one from the pool.
_MAX_CONNECTIONS = 2 + 2 * 5 + 2 * CONCURRENCY

_UNFINISHED = "SELECT id FROM pgtasks.tasks WHERE finished_at IS NULL"

_STORED = """
    SELECT json_build_array(args -> 'batch', name, count(*)) FROM (
        SELECT args::jsonb, name FROM pgtasks.tasks
    ) AS tasks WHERE args ? 'batch' GROUP BY args -> 'batch', name
"""

_WRONG_FINAL_STATES = """
    SELECT id FROM pgtasks.tasks WHERE finished_at IS NOT NULL AND (
        state::text <> CASE
            WHEN name IN (%(failing)s, %(timing_out)s) THEN 'archived'
            WHEN name = %(cancelled)s THEN 'cancelled'
            WHEN name = %(refused)s AND args ->> 'state' = 'completed' THEN state::text
            WHEN name = %(compensated)s THEN args ->> 'ending'
            ELSE 'completed'
        END
        OR name = %(failing)s AND attempt <> 2
        OR name = %(flaky)s AND attempt < 3
        OR name LIKE '%%bulk' AND result::text IS DISTINCT FROM args ->> 'batch'
    )
"""

# Each completed writer has one effect, and each archived task one dead letter.
_MISCOUNTED = """
    SELECT id FROM (
        SELECT id, 1 AS delta FROM pgtasks.tasks WHERE name = %(name)s AND finished_at IS NOT NULL
        UNION ALL SELECT id, -1 FROM ({}) AS actual(id)
    ) AS deltas GROUP BY id HAVING sum(delta) <> 0
"""
_EFFECTS = "SELECT task_id FROM effects"
_LETTERS = """
    SELECT (args -> 'letter' ->> 'id')::bigint FROM pgtasks.tasks WHERE name = %(dead_letter)s
"""

# A suspension is a delivery that uses no attempt. A parent resumed early has more than one.
_WRONG_PARENTS = """
    SELECT id FROM pgtasks.tasks parent LEFT JOIN (
        SELECT parent_id AS id, count(*), max(finished_at) AS last_finished_at FROM pgtasks.tasks
        WHERE parent_id IS NOT NULL GROUP BY 1
    ) AS children USING (id)
    WHERE name = %(parent)s AND (
        count = %(count)s AND last_finished_at <= finished_at
        AND deliveries - attempt = 1 AND result::jsonb = %(result)s::jsonb
    ) IS NOT TRUE
"""


class Audit:
    def __init__(self, cluster, producers, journal):
        self._query = cluster.query
        self._freezes = cluster.freezes
        self._resources = cluster.resources
        self._producers = producers
        self._journal = journal
        self._batches = set(self._query("SELECT batch FROM batches"))
        self._stored = defaultdict(Counter)
        for batch, name, count in self._query(_STORED):
            self._stored[batch][name] = count
        self._runs = self._group_runs_by_admission_key()

    def run_checks(self):
        failing_name, flaky_name = jobs.failing_task.name, jobs.flaky_task.name
        dead_letter_name = jobs.discard_dead_letter.name
        expected_children = {
            "count": jobs.CHILD_COUNT,
            "result": str(list(range(jobs.CHILD_COUNT))),
        }
        task_names = {
            "failing": failing_name,
            "flaky": flaky_name,
            "compensated": compensations.ORDER_NAME,
            "timing_out": jobs.ignore_timeout.name,
            "cancelled": jobs.ignore_cancellation.name,
            "refused": jobs.refused_task.name,
        }
        query, resources = self._query, self._resources
        return {
            "no committed task lost": self._find_lost_batches(),
            "no rolled-back task stored or run": self._find_uncommitted_batches(),
            "no task left active or waiting": query(_UNFINISHED),
            "every task has its expected final state": query(_WRONG_FINAL_STATES, task_names),
            "no ctx.complete write doubled or missing": query(
                _MISCOUNTED.format(_EFFECTS), {"name": jobs.write_effect.name}
            ),
            "one dead letter for each archived task": query(
                _MISCOUNTED.format(_LETTERS),
                {"name": failing_name, "dead_letter": dead_letter_name},
            ),
            "no parent stuck or resumed early": query(
                _WRONG_PARENTS, {"parent": jobs.parent.name, **expected_children}
            ),
            **streams.run_checks(query, failing_name),
            **compensations.run_checks(query),
            **item_batches.run_checks(query, self._batches),
            **signals.run_checks(query, self._batches),
            **fair_keys.run_checks(query),
            "no lane overlap": [
                lane for lane in self._list_lanes() if self._compute_peak_concurrency(lane) > 1
            ],
            **jobs.several_limits.run_checks(query, self._runs, self._journal),
            "no lane reordering": self._find_reordered_tasks(),
            "no limit exceeded": self._find_limit_violations(),
            "every task in a lane or a limit ran": self._find_unrecorded_tasks(),
            "no leaked slot or stuck lane": query(
                "SELECT key FROM pgtasks.gates UNION SELECT key FROM pgtasks.key_holders"
            ),
            "handlers within --concurrency": _list_above(
                self._compute_peak_handlers(), CONCURRENCY
            ),
            "at most two worker processes": _list_above(resources.peak_worker_processes, 2),
            "subprocesses within the slots": _list_above(
                resources.peak_subprocesses, _MAX_SUBPROCESSES
            ),
            "connections within the stated bound": _list_above(
                resources.peak_connections, _MAX_CONNECTIONS
            ),
        }

    def _find_lost_batches(self):
        return [
            batch
            for producer in self._producers
            for batch in producer.committed | (producer.in_doubt & self._batches)
            if batch not in self._batches or self._stored.get(batch) != producer.sizes[batch]
        ]

    def _find_uncommitted_batches(self):
        rolled_back = set().union(*(producer.rolled_back for producer in self._producers))
        seen = self._stored.keys() | {entry.batch for entry in self._journal.read("write")}
        return sorted(seen - (self._batches - rolled_back))

    def _group_runs_by_admission_key(self):
        """Return each admission key's runs as (start, end, task id), sorted by start.

        A run that was killed ends at its last entry, and one that was frozen at the freeze:
        nothing can stop a paused process from running briefly after SIGCONT.
        """
        end_times = {
            (e.admission_key, e.started_at, e.id, e.pid): e.timestamp
            for e in self._journal.read("span")
        }
        runs = defaultdict(list)
        for (admission_key, started_at, id, pid), end in end_times.items():
            freezes = [
                frozen_at
                for frozen_at, pids in self._freezes
                if pid in pids and frozen_at > started_at
            ]
            runs[admission_key].append((started_at, min([end, *freezes]), id))
        return {admission_key: sorted(spans) for admission_key, spans in runs.items()}

    def _list_lanes(self):
        return sorted(self._runs.keys() - {jobs.LIMIT.key, None})

    def _compute_peak_concurrency(self, admission_key):
        return compute_peak_concurrency(run[:2] for run in self._runs.get(admission_key, ()))

    def _compute_peak_handlers(self):
        """By supervisor. A handler that hangs runs until its process was last seen alive."""
        spans = {(e.pid, e.id, e.started_at): e.timestamp for e in self._journal.read("span")}
        for entry in self._journal.read("hang"):
            last_seen_at = self._resources.last_seen_at.get(entry.pid, 0)
            spans[entry.pid, entry.id, entry.timestamp] = max(last_seen_at, entry.timestamp)
        spans_by_supervisor = defaultdict(list)
        for (pid, _, started_at), ended_at in spans.items():
            if supervisor_pid := self._resources.supervisor_pids.get(pid):
                spans_by_supervisor[supervisor_pid].append((started_at, ended_at))
        return {pid: compute_peak_concurrency(s) for pid, s in spans_by_supervisor.items()}

    def _find_reordered_tasks(self):
        return [
            f"{lane}: {later} after {earlier}"
            for lane in self._list_lanes()
            for (*_, earlier), (*_, later) in pairwise(self._runs[lane])
            if later < earlier
        ]

    def _find_limit_violations(self):
        peak = self._compute_peak_concurrency(jobs.LIMIT.key)
        return [f"peak concurrency {peak}"] if peak > jobs.MAX_CONCURRENCY else []

    def _find_unrecorded_tasks(self):
        constrained_ids = self._query(
            "SELECT id FROM pgtasks.tasks WHERE gates IS NOT NULL AND NOT gates[1] ^@ 'batch:'"
        )
        return sorted(
            set(constrained_ids) - {id for runs in self._runs.values() for *_, id in runs}
        )


def _list_above(peaks, maximum):
    return [f"{peak} under supervisor {pid}" for pid, peak in peaks.items() if peak > maximum]
