"""Deadlock detection: cycles of tasks that wait for each other through children and keys.

Concurrent transactions can complete a cycle without seeing each other, so the wait-for graph is
searched periodically and not in each transaction.
"""

from collections import Counter, defaultdict
from graphlib import CycleError, TopologicalSorter
from itertools import chain

import msgspec

from pgtasks.dao.batches import run_batch
from pgtasks.dao.flow_control.wait_queues import WAITS_FOR_LIMIT
from pgtasks.dao.fragments import has_key_kind
from pgtasks.dao.notifications import try_advisory_lock
from pgtasks.dao.quarantine import BatchJob, is_not_quarantined
from pgtasks.dao.tasks.lock import try_lock_tasks
from pgtasks.dao.tasks.transition import apply_transitions
from pgtasks.db.statement import SCHEMA, QueryExecutor, Statement
from pgtasks.model.failures import create_task_error
from pgtasks.model.keys import KeyKind
from pgtasks.model.task import Reason
from pgtasks.model.transitions import Transition, build_archival

_MAX_CYCLES = 100
_MAX_DESCRIBED_EDGES = 10

_HAS_KEY = t"(unique_key IS NOT NULL OR NOT {has_key_kind(t'gates[1]', KeyKind.LIMIT)})"

# Children alone form a tree, so every cycle has a parent that holds a key. From those parents, this
# follows each blocked task to its children or its key's holder. Limit holders are never blocked.
# A wait that a signal or a timeout can end has no edges.
_SELECT_WAIT_FOR_GRAPH = Statement(t"""
    WITH RECURSIVE edges(waiter, id, awaiting, key, has_key) AS (
        SELECT NULL::bigint, id, awaiting, waits_for, true FROM {SCHEMA}.tasks
        WHERE family_id IS NOT NULL AND finished_at IS NULL AND awaiting > 0 AND {_HAS_KEY}
        UNION
        SELECT edges.id, t.id, t.awaiting, t.waits_for, t.has_key
        FROM edges, LATERAL (
            SELECT child_id FROM {SCHEMA}.links
            WHERE edges.awaiting > 0 AND parent_id = edges.id AND ending IS NULL AND is_awaited
                AND (
                    SELECT timeout_at IS NULL AND blocked_on = 'children' FROM {SCHEMA}.waits
                    WHERE task_id = edges.id
                ) IS NOT FALSE
            UNION ALL
            SELECT task_id FROM {SCHEMA}.key_holders WHERE key_holders.key = edges.key
        ) AS awaited(id), LATERAL (
            SELECT id, awaiting, waits_for, {_HAS_KEY} IS TRUE AS has_key FROM {SCHEMA}.tasks
            WHERE id = awaited.id AND state::text = 'blocked' AND {WAITS_FOR_LIMIT} IS NOT TRUE
                -- A revived task stays in `key_holders` until the next admission at that key.
                AND (array_position(gates, waits_for) <= array_position(gates, edges.key))
                    IS NOT TRUE
            OFFSET 0
        ) AS t
    )
    SELECT waiter, id, key, has_key, (SELECT awaiting FROM {SCHEMA}.waits WHERE task_id = edges.id)
    FROM edges WHERE waiter IS NOT NULL
""")

_SELECT_UNQUARANTINED = Statement(t"""
    SELECT id FROM unnest($ids::bigint[]) id WHERE {is_not_quarantined(BatchJob.DEADLOCK, t"id")}
""")


class _Waiter(msgspec.Struct, frozen=True):
    id: int
    # The admission key that blocks the task, or `None` for a parent that awaits its children.
    key: str | None
    has_key: bool


def resolve_deadlocks(db: QueryExecutor) -> list[Transition]:
    """blocked -> archived, for the newest parent that holds a key in each cycle."""
    if not (cycles := find_cycles(db)):
        return []
    victim_ids = [id for (id,) in db.run(_SELECT_UNQUARANTINED, ids=list(cycles))]
    return run_batch(db, BatchJob.DEADLOCK, victim_ids, _archive_victims).results


def _archive_victims(tx: QueryExecutor, ids: list[int]) -> list[Transition]:
    # Search again under the lock, so that no second task of a resolved cycle is archived.
    cycles = find_cycles(tx) if try_advisory_lock(tx, "deadlocks") else {}
    rows, _ = try_lock_tasks(tx, cycles.keys() & ids)
    archivals = []
    for row in (row for row in rows.values() if row.awaiting):
        message = _describe_cycle(cycles[row.id])
        error = create_task_error(row.attempt, Reason.WORKFLOW, "WorkflowError", message)
        archivals.append(build_archival(row, Reason.WORKFLOW, error))
    return apply_transitions(tx, archivals)


def find_cycles(db: QueryExecutor) -> dict[int, list[_Waiter]]:
    """Return each cycle, keyed by and starting at its victim. Each task waits for the next."""
    tasks: dict[int, _Waiter] = {}
    waiters: dict[int, list[int]] = defaultdict(list)
    # The number of unfinished children of each task that is in `wait_for_any`.
    any_counts: dict[int, int] = {}
    for waiter, id, key, has_key, any_count in db.run(_SELECT_WAIT_FOR_GRAPH):
        if any_count:
            any_counts[id] = any_count
        tasks[id] = _Waiter(id, key, has_key)
        waiters[id].append(waiter)
    cycles: dict[int, list[_Waiter]] = {}
    while len(cycles) < _MAX_CYCLES and (
        ids := _find_cycle(_remove_live_tasks(waiters, any_counts))
    ):
        cycle = [tasks[id] for id in ids]
        victim = max(cycle, key=lambda task: (task.has_key and not task.key, task.id))
        start = cycle.index(victim)
        cycles[victim.id] = cycle[start:] + cycle[:start]
        del waiters[victim.id]
    return cycles


def _remove_live_tasks(
    waiters: dict[int, list[int]], any_counts: dict[int, int]
) -> dict[int, list[int]]:
    """Return `waiters` without the tasks that can finish. One live child ends a `wait_for_any`."""
    if not any_counts:
        return waiters
    edge_counts = Counter(chain.from_iterable(waiters.values()))
    # A child that is not in the graph is not blocked.
    live_ids = [id for id in waiters if edge_counts[id] < any_counts.get(id, 1)]
    remaining = dict(waiters)
    while live_ids:
        for waiter in remaining.pop(live_ids.pop(), ()):
            edge_counts[waiter] -= 1
            if waiter in any_counts or not edge_counts[waiter]:
                live_ids.append(waiter)
    return remaining


def _find_cycle(waiters: dict[int, list[int]]) -> list[int]:
    try:
        TopologicalSorter(waiters).prepare()
    except CycleError as error:
        return list(error.args[1][:-1])
    return []


def _describe_cycle(cycle: list[_Waiter]) -> str:
    edges = [
        f"needs {task.key!r}, held by task {next_task.id}"
        if task.key
        else f"awaits task {next_task.id}"
        for task, next_task in zip(cycle, [*cycle[1:], cycle[0]], strict=True)
    ]
    if len(edges) > _MAX_DESCRIBED_EDGES:
        edges[_MAX_DESCRIBED_EDGES // 2 : -_MAX_DESCRIBED_EDGES // 2] = ["waits for ..."]
    return (
        f"task {cycle[0].id} is deadlocked, because it {', which '.join(edges)}: "
        "give children different lanes and keys from the tasks that await children"
    )
