"""Claiming pending tasks."""

import secrets
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from itertools import starmap
from string.templatelib import Template

import msgspec

from pgtasks.dao.batches import isolate_statement, run_batch
from pgtasks.dao.fair_keys import FAIR_GROUP
from pgtasks.dao.flow_control.batch_keys import request_admission_for_quarantined
from pgtasks.dao.fragments import NOW, build_select_list, select_distinct, to_epoch
from pgtasks.dao.quarantine import BatchJob, is_not_quarantined
from pgtasks.dao.tasks.lock import raise_if_skipped
from pgtasks.dao.workflows.requests import has_no_cancel_request
from pgtasks.db.statement import SCHEMA, QueryExecutor, Rows, Statement, dump_json
from pgtasks.model.attempt import ClaimedTask
from pgtasks.validation import MAX_INTEGER


class QueueCursor(msgspec.Struct, frozen=True, gc=False):
    """A position in a queue, which ascends by `rank`, fair `group`, `ready_at` and `id`.

    `rank` is the negated priority.
    """

    rank: int = -MAX_INTEGER
    ready_at: float = 0.0
    id: int = 0
    group: str = ""


class QueueQuota(msgspec.Struct, frozen=True, gc=False):
    """A request for up to `quota` tasks of `queue`, from a cursor up to `max_rank`."""

    queue: str
    rank: int
    ready_at: float
    id: int
    max_rank: int
    quota: int
    # The number of free slots. The rest of the quota is prefetched, up to `bytes` in total.
    free: int
    bytes: int
    group: str = ""


# Returns the SELECT list for `ClaimedTask`. The fields from `entry_index` on are not columns.
build_claimed_task_columns = partial(
    build_select_list,
    ClaimedTask,
    args=t"t.args::text",
    enqueued_at=to_epoch(t"t.created_at"),
    ready_at=to_epoch(t"t.run_at"),
    claimed_at=to_epoch(t"t.started_at"),
    metadata=t"t.metadata::text",
    saved_state=t"t.saved_state::text",
    deadline=to_epoch(t"t.deadline"),
    start_deadline=to_epoch(t"t.start_deadline"),
    requires_isolation=t"t.suspect",
    admission_keys=t"t.gates",
    has_paused_limit=t"""CASE WHEN t.gates IS NOT NULL THEN (
        SELECT true FROM {SCHEMA}.limit_overrides
        WHERE key = ANY(t.gates) AND paused_until > {NOW} LIMIT 1
    ) END""",
    scheduled_for=to_epoch(t"t.scheduled_for"),
    has_side_effects=t"""unique_key IS NOT NULL OR family_id IS NOT NULL OR schedule IS NOT NULL
        OR (t.deliveries > 1 AND (
            SELECT true FROM {SCHEMA}.steps WHERE task_id = t.id LIMIT 1
        ) IS NOT NULL)""",
    entry_index=None,
)

IN_SERVED_QUEUES = t"($queues::text[] IS NULL OR queue = ANY($queues::text[]))"

_IS_READY = t"state = 'pending' AND waits_for IS NULL"
# A worker skips the task names that it has not registered, and does not lock their rows.
IS_CLAIMABLE = t"""{_IS_READY} AND queue = request.queue
    AND ($names::text IS NULL OR (SELECT $names::text::jsonb) ? name)
    AND {is_not_quarantined(BatchJob.CLAIM, t"id")} AND {has_no_cancel_request(t"id")}"""
_FROM_CURSOR = t"""(-priority, {FAIR_GROUP}, run_at, id)
    >= (request.rank, request.group, to_timestamp(request.ready_at), request.id)"""
_FROM_CURSOR_IN_GROUP = t"""-priority = request.rank AND {FAIR_GROUP} = request.group
    AND (run_at, id) >= (to_timestamp(request.ready_at), request.id)"""
_CLAIM_ORDER = t"ORDER BY -priority, {FAIR_GROUP}, run_at, id"
_CURSOR_COLUMNS = t'queue text, rank integer, ready_at float8, id bigint, "group" text'


def is_unpaused(queue: Template) -> Template:
    """Return the condition that `queue` is not paused."""
    return t"(SELECT true FROM {SCHEMA}.paused_queues WHERE queue = {queue}) IS NULL"


def _build_first_ready_statement(requests: Template, condition: Template) -> Statement:
    """Select the first claimable task that meets `condition`, for each queue in `requests`."""
    return Statement(t"""
        SELECT request.queue, first_ready.* FROM {requests}, LATERAL (
            SELECT -priority, {to_epoch(t"run_at")}, id, {FAIR_GROUP} FROM {SCHEMA}.tasks
            WHERE {IS_CLAIMABLE} AND {condition} {_CLAIM_ORDER} LIMIT 1
        ) AS first_ready
        WHERE {is_unpaused(t"request.queue")}
    """)


_SELECT_FIRST_READY_IN_ALL_QUEUES = _build_first_ready_statement(
    t"{select_distinct(t'queue', _IS_READY)} AS request(queue)", t"true"
)
_CURSORS = t"json_to_recordset($cursors::text::json) AS request({_CURSOR_COLUMNS})"
_SELECT_FIRST_READY_FROM_CURSORS = _build_first_ready_statement(_CURSORS, _FROM_CURSOR)
_SELECT_FIRST_READY_IN_GROUPS = _build_first_ready_statement(_CURSORS, _FROM_CURSOR_IN_GROUP)


def _select_candidates(in_range: Template, is_accepted: Template) -> Template:
    """Lock the first tasks `in_range` for each quota, and select those that fit it."""
    # A task on its last attempt gets a size above any byte budget, so it is never prefetched.
    return t"""
        SELECT candidate.ctid
        FROM json_to_recordset($quotas::text::json) AS request(
            {_CURSOR_COLUMNS}, max_rank integer, quota integer, free integer, bytes integer
        ), LATERAL (
            SELECT ctid, count(*) OVER cumulative AS position, sum(size) OVER cumulative AS total,
                count(fair_key) OVER cumulative AS keyed_count
            FROM (
                SELECT ctid, fair_key,
                    CASE WHEN attempt + 1 >= max_attempts THEN {MAX_INTEGER} ELSE args_size
                        + coalesce(octet_length(metadata::text), 0)
                        + coalesce(octet_length(saved_state::text), 0)
                    END
                FROM {SCHEMA}.tasks WHERE {IS_CLAIMABLE} AND {in_range}
                {_CLAIM_ORDER} LIMIT request.quota
                FOR UPDATE SKIP LOCKED
            ) AS locked(ctid, fair_key, size)
            WINDOW cumulative AS (ROWS UNBOUNDED PRECEDING)
        ) AS candidate
        WHERE {is_unpaused(t"request.queue")} AND {is_accepted}
            AND (position <= request.free OR total <= request.bytes)
    """


_CANDIDATES = {
    False: _select_candidates(
        t"{_FROM_CURSOR} AND -priority <= request.max_rank", t"(keyed_count = 0 OR position = 1)"
    ),
    True: _select_candidates(_FROM_CURSOR_IN_GROUP, t"true"),
}


def _build_claim_statement(candidates: Template) -> Statement:
    # The UPDATE scans all ctids once: a join would start a scan, with a system call, for each row.
    return Statement(t"""
        WITH selected AS ({candidates})
        UPDATE {SCHEMA}.tasks t
        SET state = 'active', token = $token::bigint, worker_id = $worker::bigint,
            attempt = attempt + 1, deliveries = deliveries + 1,
            started_at = {NOW}, updated_at = {NOW}
        WHERE t.ctid = ANY(ARRAY(TABLE selected))
        RETURNING {build_claimed_task_columns()}
    """)


# The statements by the argument `by_group`.
_CLAIM_TASKS = {key: _build_claim_statement(select) for key, select in _CANDIDATES.items()}
_SELECT_CANDIDATE_IDS = {
    key: Statement(t"""
        WITH selected AS ({select})
        SELECT id FROM {SCHEMA}.tasks WHERE ctid = ANY(ARRAY(TABLE selected))
    """)
    for key, select in _CANDIDATES.items()
}
_FROM_READY_IDS = t"""FROM {SCHEMA}.tasks
    WHERE id = ANY($ids::bigint[]) AND state::text = 'pending' AND waits_for IS NULL
    FOR UPDATE SKIP LOCKED"""
_LOCK_BY_ID = Statement(t"SELECT id {_FROM_READY_IDS}")
_CLAIM_BY_ID = _build_claim_statement(t"SELECT ctid {_FROM_READY_IDS}")

_SELECT_NEXT_DUE_TIME = Statement(t"""
    SELECT {to_epoch(t"run_at")} FROM {SCHEMA}.tasks t
    WHERE state <= 'retry' AND {IN_SERVED_QUEUES} AND {is_unpaused(t"t.queue")}
    ORDER BY run_at LIMIT 1
""")


def encode_task_names(names: Collection[str] | None) -> str | None:
    """Encode a worker's task names as the `names` argument of a claim. `None` means all names."""
    return None if names is None else dump_json(dict.fromkeys(names, 0))


def select_first_ready_tasks(
    db: QueryExecutor, starts: Mapping[str, QueueCursor] | None, names: str | None
) -> dict[str, QueueCursor]:
    """Return each queue's first claimable task from its cursor in `starts`, if there is one.

    If `starts` is `None`, search every queue from its beginning.
    """
    if starts is None:
        rows = db.run(_SELECT_FIRST_READY_IN_ALL_QUEUES, names=names)
    else:
        cursors = [{"queue": queue, **msgspec.structs.asdict(starts[queue])} for queue in starts]
        rows = db.run(_SELECT_FIRST_READY_FROM_CURSORS, cursors=dump_json(cursors), names=names)
    return {queue: QueueCursor(*position) for queue, *position in rows}


def select_first_ready_in_groups(
    db: QueryExecutor, queue: str, starts: Collection[QueueCursor], names: str | None
) -> list[QueueCursor]:
    """Return the first claimable task from each of `starts`, within that one's rank and group."""
    cursors = dump_json([{"queue": queue, **msgspec.structs.asdict(start)} for start in starts])
    rows = db.run(_SELECT_FIRST_READY_IN_GROUPS, cursors=cursors, names=names) if starts else []
    return [QueueCursor(*position) for _, *position in rows]


def claim_ready_tasks(
    db: QueryExecutor,
    worker: int,
    shares: Sequence[QueueQuota],
    names: str | None,
    by_group: bool = False,
) -> list[ClaimedTask]:
    """pending -> active, in queues that are not paused. Return the tasks in claim order.

    Locked rows are skipped, so a result below the quota does not mean that the queue is empty.
    With `by_group`, each quota is confined to its rank and fair group. Otherwise a quota ends
    before the first task with a fair key, or with that task if no other precedes it.
    """
    params = {"worker": worker, "token": generate_token(), "names": names}
    with isolate_statement(db):
        rows = db.run(_CLAIM_TASKS[by_group], quotas=dump_json(shares), **params)
    return _sort_claimed_tasks(rows)


def claim_with_bisection(
    db: QueryExecutor,
    worker: int,
    shares: Sequence[QueueQuota],
    names: str | None,
    by_group: bool = False,
) -> list[ClaimedTask]:
    """Like `claim_ready_tasks`, after that has failed: quarantine the rows that cause an error."""
    rows = db.run(_SELECT_CANDIDATE_IDS[by_group], quotas=dump_json(shares), names=names)
    ids = [id for (id,) in rows]
    params = {"worker": worker, "token": generate_token()}

    def claim_by_id(tx: QueryExecutor, batch: list[int]) -> Rows:
        locked_ids = [id for (id,) in tx.run(_LOCK_BY_ID, ids=batch)]
        rows = tx.run(_CLAIM_BY_ID, ids=locked_ids, **params)
        raise_if_skipped(tx, locked_ids, (ClaimedTask(*row).id for row in rows))
        return rows

    report = run_batch(db, BatchJob.CLAIM, ids, claim_by_id)
    request_admission_for_quarantined(db, report.retry_delays)
    return _sort_claimed_tasks(report.results)


def generate_token() -> int:
    """Return a random fencing token, because ids and counters can repeat after a failover."""
    return secrets.randbits(62) + 2**62


def _sort_claimed_tasks(rows: Rows) -> list[ClaimedTask]:
    tasks = starmap(ClaimedTask, rows)
    return sorted(tasks, key=lambda task: (-task.priority, task.ready_at, task.id))


def select_next_due_time(db: QueryExecutor, queues: list[str] | None) -> float | None:
    """Return the Unix time at which the first delayed task in `queues` is due."""
    return next((due_at for (due_at,) in db.run(_SELECT_NEXT_DUE_TIME, queues=queues)), None)
