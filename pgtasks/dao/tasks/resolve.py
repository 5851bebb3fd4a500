"""Option resolution: applying a handler's declared options to tasks enqueued by name or in SQL."""

from collections.abc import Callable, Collection, Mapping

import msgspec

from pgtasks.dao.batches import run_batch
from pgtasks.dao.flow_control.requests import insert_requests_for_blocked
from pgtasks.dao.flow_control.unique_keys import KeyChange, replace_unique_keys
from pgtasks.dao.flow_control.wait_queues import WAIT_ORDER
from pgtasks.dao.fragments import NOW, choose_waiting_state, has_key_kind, select_distinct
from pgtasks.dao.notifications import try_advisory_lock, wake_workers
from pgtasks.dao.quarantine import BatchJob, is_not_quarantined
from pgtasks.dao.round_robin import MIN_SHARE, limit_group_bytes, select_tasks_round_robin
from pgtasks.dao.tasks.claim import IN_SERVED_QUEUES
from pgtasks.dao.tasks.deadlines import compute_deadline, compute_start_deadline
from pgtasks.dao.tasks.lock import try_lock_tasks
from pgtasks.dao.tasks.option_errors import record_option_errors
from pgtasks.dao.tasks.transition import apply_transitions, replace_duplicates
from pgtasks.db.statement import SCHEMA, QueryExecutor, Statement, dump_json
from pgtasks.model.compensation import retain_compensation_lane
from pgtasks.model.failures import create_task_error
from pgtasks.model.keys import KeyKind
from pgtasks.model.new_task import NewTask
from pgtasks.model.options import Options
from pgtasks.model.task import Reason
from pgtasks.model.transitions import LockedTaskRow, Transition, build_archival

# Workers of every version must use the same advisory lock name.
_RESOLUTION_LOCK = "stamp"
_BATCH_SIZE = 1000
_UNRESOLVED_STATES = ("scheduled", "pending")

# A locked unique key is retried with backoff. While a task is unresolved, `defers` counts tries.
_RETRY_DELAY = t"0.1 * 1.5 ^ least(coalesce(defers, 0), 20) * interval '1 s'"
_IS_RETRY_DUE = t"(defers IS NULL OR state = 'pending' OR updated_at + {_RETRY_DELAY} <= {NOW})"

_MAY_RESOLVE = is_not_quarantined(BatchJob.RESOLUTION, t"id")

_IS_HANDLER_KEY = t"""waits_for >= {KeyKind.HANDLER.value}
    AND waits_for < {KeyKind.HANDLER.upper_bound} AND state <= 'pending'"""
# The distinct `waits_for` values of all unresolved tasks, and of those that can be resolved now.
ALL_UNRESOLVED_KEYS = select_distinct(t"waits_for", _IS_HANDLER_KEY)
UNRESOLVED_KEYS = select_distinct(
    t"waits_for", t"{_IS_HANDLER_KEY} AND {_IS_RETRY_DUE} AND {_MAY_RESOLVE}"
)
# The task name in a row of `UNRESOLVED_KEYS AS unresolved`.
UNRESOLVED_NAME = t"substr(unresolved.value, {len(KeyKind.HANDLER) + 1})"

# The predicate and the second column of the index `tasks_unresolved`.
IN_UNRESOLVED_INDEX = t"""
    coalesce(state = 'pending' AND {has_key_kind(t"waits_for", KeyKind.HANDLER)}, false)
"""
EXPLICIT_LANE = t"""CASE
    WHEN {has_key_kind(t"gates[1]", KeyKind.LANE)} THEN gates[1]
    WHEN {has_key_kind(t"gates[2]", KeyKind.LANE)} THEN gates[2] ELSE ''
END"""

_NAMES_AND_STATES = t"""unnest($names::text[]) AS handler(task_name),
    unnest(ARRAY['scheduled', 'pending']::{SCHEMA}.task_state[]) AS states(state)"""
_WAITS_FOR_HANDLER = t"""waits_for = {KeyKind.HANDLER.value} || handler.task_name
    AND state = states.state AND {_MAY_RESOLVE}"""
_SIZE = t"args_size + coalesce(octet_length(metadata::text), 0)"

_SELECT_OLDEST = Statement(t"""
    SELECT id, size, task_name FROM {_NAMES_AND_STATES}, LATERAL (
        SELECT id, {_SIZE} AS size FROM {SCHEMA}.tasks
        WHERE {_WAITS_FOR_HANDLER} AND {_IS_RETRY_DUE}
        ORDER BY {WAIT_ORDER}, id LIMIT $share::integer
    ) AS waiting
""")

_SELECT_SHARES = select_tasks_round_robin(
    t"id, {_SIZE}, queue || ',' || name",
    t"{IN_UNRESOLVED_INDEX} AND name = handler.task_name AND {EXPLICIT_LANE} = ''",
    _MAY_RESOLVE,
    order=t"id",
    limit=t"$share::integer",
)
_SELECT_BY_QUEUE = Statement(t"""
    SELECT shares.* FROM unnest($names::text[]) AS handler(task_name),
    LATERAL ({_SELECT_SHARES}) AS shares
""")

_SELECT_ARGUMENTS = Statement(t"""
    SELECT id, args::text, metadata::text FROM {SCHEMA}.tasks WHERE id = ANY($ids::bigint[])
    ORDER BY id
""")

# From then on the task holds up only the lane in `lane_key`, and no lane if that is empty.
_STORE_FAILED_LANES = Statement(t"""
    UPDATE {SCHEMA}.quarantine SET lane_key = lanes.value
    FROM json_each_text($lanes::text::json) AS lanes
    WHERE job = {BatchJob.RESOLUTION.value} AND item = ANY(ARRAY[lanes.key])
""")

# A declared delay or debounce counts from the enqueue, unless the producer set `run_at`.
_DUE_AT = t"""coalesce(CASE WHEN t.run_at = t.created_at THEN
    coalesce(s.run_at, t.run_at + s.delay * interval '1 s')
END, t.run_at)"""
_DECLARED_DEADLINE = compute_deadline(t"s.deadline", t"t.created_at", t"s.deadline_seconds")
_START_DEADLINE = compute_start_deadline(
    _DUE_AT, t"t.created_at", t"t.scheduled_for", t"s.start_timeout"
)

_APPLY_OPTIONS = Statement(t"""
    WITH resolved AS (
        UPDATE {SCHEMA}.tasks t SET
            queue = s.queue, priority = s.priority, max_attempts = s.max_attempts,
            options = s.options, metadata = s.metadata::json, unique_key = s.unique_key,
            gates = s.gates, waits_for = s.waits_for, start_deadline = {_START_DEADLINE},
            deadline = coalesce(t.deadline, {_DECLARED_DEADLINE}),
            fair_key = coalesce(s.fair_key, t.fair_key),
            costs = s.costs, defers = NULL, updated_at = {NOW},
            (run_at, state) = (
                SELECT due_at, {choose_waiting_state(t"due_at", t"s.waits_for", t"s.gates")}
                FROM {_DUE_AT} AS due_at
            )
        FROM json_to_recordset($tasks::text::json) AS s(
            id bigint, queue text, priority integer, max_attempts integer, options text,
            metadata text, unique_key text, gates text[], waits_for text, deadline timestamptz,
            run_at timestamptz, delay float8, deadline_seconds float8, start_timeout float8,
            costs integer[], fair_key text
        )
        WHERE t.id = ANY(ARRAY[s.id])
        RETURNING t.id, t.queue, t.priority, t.state, t.waits_for, t.gates, t.options
    )
    {insert_requests_for_blocked(t"resolved")}
""")

# A pending unresolved task holds up lanes, so a task whose unique key is locked is delayed.
_POSTPONE_RESOLUTION = Statement(t"""
    UPDATE {SCHEMA}.tasks t
    SET state = 'scheduled', run_at = greatest({_DUE_AT}, {NOW} + {_RETRY_DELAY}),
        defers = coalesce(defers, 0) + 1, updated_at = {NOW}
    FROM json_to_recordset($tasks::text::json) AS s(id bigint, run_at timestamptz, delay float8)
    WHERE t.id = ANY(ARRAY[s.id])
""")

_SELECT_IN_SERVED_QUEUES = Statement(t"""
    SELECT id FROM {_NAMES_AND_STATES}, LATERAL (
        SELECT id FROM {SCHEMA}.tasks WHERE {_WAITS_FOR_HANDLER} AND {IN_SERVED_QUEUES}
        ORDER BY {WAIT_ORDER}, id LIMIT {_BATCH_SIZE}
    ) AS waiting
""")

# A scheduled task stays scheduled even if it is due, because promotion notifies the workers.
_RESOLVE_WITHOUT_HANDLER = Statement(t"""
    WITH resolved AS (
        UPDATE {SCHEMA}.tasks SET waits_for = gates[1], updated_at = {NOW}, state = CASE state
            WHEN 'pending' THEN {choose_waiting_state(NOW, t"gates[1]", t"gates")} ELSE state
        END
        WHERE ctid = ANY(ARRAY(
            SELECT ctid FROM {SCHEMA}.tasks
            WHERE id = ANY($ids::bigint[]) AND state::text IN ('scheduled', 'pending')
                AND {has_key_kind(t"coalesce(waits_for, '')", KeyKind.HANDLER)}
            FOR UPDATE SKIP LOCKED
        ))
        RETURNING id, queue, priority, state, waits_for, gates, options
    ), requested AS ({insert_requests_for_blocked(t"resolved")})
    SELECT id FROM resolved
""")

# Maps a row, its arguments and its metadata to the task that a typed enqueue would have inserted,
# and to the error that such an enqueue would have raised for the task's limits.
type OptionResolver = Callable[[LockedTaskRow, str, str | None], tuple[NewTask, Exception | None]]


def resolve_options(
    db: QueryExecutor, options_by_name: Mapping[str, Options], declare: OptionResolver
) -> tuple[set[str], list[Transition]]:
    """unresolved -> scheduled, blocked or pending, for one batch of tasks with these names.

    Each name has an equal share of the batch. A task whose declared unique key is taken is deleted
    as a duplicate, and one that its limits refuse is archived. Return the queues of the resolved
    tasks, and the archivals.
    """
    share = max(_BATCH_SIZE // max(len(options_by_name), 1), MIN_SHARE)
    oldest = sorted(db.run(_SELECT_OLDEST, names=list(options_by_name), share=share))
    sizes = limit_group_bytes(oldest)
    # The order of a lane or a debounce key is the order of ids, whatever the queues.
    unordered_names = [
        name for name, options in options_by_name.items() if not (options.lane or options.debounce)
    ]
    if unordered_names and len(oldest) >= share:
        sizes |= limit_group_bytes(db.run(_SELECT_BY_QUEUE, names=unordered_names, share=share))
    tasks: dict[int, NewTask] = {}
    report = run_batch(
        db,
        BatchJob.RESOLUTION,
        sorted(sizes),
        lambda tx, ids: _resolve_tasks(tx, ids, declare, tasks),
        get_size=sizes.__getitem__,
    )
    if report.failures:
        lanes = {id: _get_lane_key(tasks.get(id)) for id in report.failures}
        db.run(_STORE_FAILED_LANES, lanes=dump_json(lanes))
    queues = {result for result in report.results if isinstance(result, str)}
    return queues, [result for result in report.results if isinstance(result, Transition)]


def resolve_without_handler(
    db: QueryExecutor, names: Collection[str], queues: list[str] | None
) -> int:
    """Resolve one batch of tasks with the options that they were enqueued with. Return the count.

    This is for consumers, which have no handlers. Tasks outside `queues` stay unresolved.
    """

    def resolve_tasks(tx: QueryExecutor, ids: list[int]) -> list[int]:
        is_locked = try_advisory_lock(tx, _RESOLUTION_LOCK)
        return tx.run(_RESOLVE_WITHOUT_HANDLER, ids=ids) if is_locked else []

    rows = db.run(_SELECT_IN_SERVED_QUEUES, names=list(names), queues=queues)
    ids = sorted(id for (id,) in rows)
    return len(run_batch(db, BatchJob.RESOLUTION, ids, resolve_tasks).results)


def _resolve_tasks(
    tx: QueryExecutor, ids: list[int], declare: OptionResolver, tasks: dict[int, NewTask]
) -> list[str | Transition]:
    """Resolve `ids` in ascending order, and add their declared rows to `tasks`."""
    if not try_advisory_lock(tx, _RESOLUTION_LOCK):
        return []
    rows, _ = try_lock_tasks(tx, ids)
    ids = [row.id for row in rows.values() if row.handler_key and row.state in _UNRESOLVED_STATES]
    record_option_errors(tx, [rows[id] for id in ids])
    changes, archivals = [], []
    for id, args, metadata in tx.run(_SELECT_ARGUMENTS, ids=ids):
        task, error = declare(rows[id], args, metadata)
        task = retain_compensation_lane(task, rows[id].admission_keys)
        tasks[id] = msgspec.structs.replace(task, id=id)
        if error:
            archivals.append(_build_refusal(rows[id], task, error))
            continue
        old_key = rows[id].unique_key
        changes.append(KeyChange(id, old_key, task.unique_key, task.unique_ttl, task.throttle))
    resolved, duplicates, postponed = [], [], []
    for id, holder_id in replace_unique_keys(tx, changes).items():
        if holder_id is None:
            postponed.append(tasks[id])
        elif holder_id == id:
            resolved.append(tasks[id])
        else:
            duplicates.append((rows[id], holder_id))
    tx.run(_APPLY_OPTIONS, tasks=dump_json(resolved))
    if postponed:
        tx.run(_POSTPONE_RESOLUTION, tasks=dump_json(postponed))
    replace_duplicates(tx, duplicates)
    queues = {task.queue for task in resolved}
    wake_workers(tx, queues)
    return [*queues, *apply_transitions(tx, archivals)]


def _build_refusal(row: LockedTaskRow, task: NewTask, error: Exception) -> Transition:
    """unresolved -> archived, with the declared dead letter. A revival resolves the task again."""
    task_error = create_task_error(0, Reason.BAD_ARGUMENTS, "InvalidOption", str(error))
    declared_row = msgspec.structs.replace(row, options=task.options)
    return build_archival(declared_row, Reason.BAD_ARGUMENTS, task_error)


def _get_lane_key(task: NewTask | None) -> str:
    return next(filter(KeyKind.LANE.matches, (task and task.admission_keys) or ()), "")
