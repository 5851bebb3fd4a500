"""Claiming the other items of a batch whose leader has been claimed."""

from itertools import starmap
from operator import attrgetter
from string.templatelib import Template

from pgtasks.dao.batches import isolate_statement, raise_if_outage, run_batch
from pgtasks.dao.flow_control.batch_keys import request_admission_for_quarantined
from pgtasks.dao.flow_control.item_batches import MAY_JOIN_BATCH
from pgtasks.dao.flow_control.wait_queues import WAIT_ORDER
from pgtasks.dao.fragments import NOW, notify_workers
from pgtasks.dao.quarantine import BatchJob
from pgtasks.dao.tasks.claim import build_claimed_task_columns, generate_token
from pgtasks.db.statement import MAX_BATCH_BYTES, SCHEMA, QueryExecutor, Statement
from pgtasks.model.attempt import ClaimedTask

_FOLLOWERS = t"""
    SELECT id, row_id FROM (
        SELECT id, row_id, sum(size) OVER (ROWS UNBOUNDED PRECEDING) AS total FROM (
            SELECT id, ctid, args_size + coalesce(octet_length(metadata::text), 0)
            FROM {SCHEMA}.tasks
            WHERE waits_for = $key::text AND state = 'blocked' AND {MAY_JOIN_BATCH}
            ORDER BY {WAIT_ORDER}, id LIMIT $count::integer
            FOR UPDATE SKIP LOCKED
        ) AS locked(id, row_id, size)
    ) AS sized
    WHERE total <= $bytes::integer
"""


def _build_claim_statement(selected: Template) -> Statement:
    """The rows of `selected` stop being leaders, so the statement also requests admission."""
    return Statement(t"""
        WITH selected(id, row_id) AS MATERIALIZED ({selected}), released AS (
            DELETE FROM {SCHEMA}.key_holders
            WHERE key = $key::text AND task_id + 0 = ANY(ARRAY(SELECT id FROM selected))
        ), requested AS (
            INSERT INTO {SCHEMA}.knocks (key) VALUES ($key::text) RETURNING {notify_workers(t"''")}
        )
        UPDATE {SCHEMA}.tasks t
        SET state = 'active', waits_for = NULL, token = $token::bigint, worker_id = $worker::bigint,
            attempt = attempt + (state = 'blocked')::integer,
            deliveries = deliveries + (state = 'blocked')::integer,
            started_at = {NOW}, updated_at = {NOW}
        WHERE t.ctid = ANY(ARRAY(SELECT row_id FROM selected))
        RETURNING {build_claimed_task_columns()}
    """)


_CLAIM_BATCH = _build_claim_statement(t"""
    WITH leader AS MATERIALIZED (
        SELECT id, ctid FROM {SCHEMA}.tasks
        WHERE id = $id::bigint AND token = $leader_token::bigint AND cancelling IS NULL
        FOR UPDATE SKIP LOCKED
    )
    TABLE leader UNION ALL SELECT * FROM ({_FOLLOWERS}) AS followers WHERE EXISTS (TABLE leader)
""")
_CLAIM_BY_ID = _build_claim_statement(t"""
    SELECT id, ctid FROM {SCHEMA}.tasks WHERE id = ANY($ids::bigint[])
        AND state::text = 'blocked' AND waits_for IS NOT DISTINCT FROM $key::text
    FOR UPDATE SKIP LOCKED
""")
_SELECT_FOLLOWERS = Statement(_FOLLOWERS)


def claim_batch_items(
    db: QueryExecutor, worker: int, leader: ClaimedTask, key: str, size: int
) -> list[ClaimedTask]:
    """blocked -> active, for the first items at the batch `key`, if `leader` is still claimed.

    Return up to `size` items by id, bounded in bytes and with the leader among them. They share a
    new token, which identifies the batch. An item that makes the statement fail is quarantined.
    """
    byte_count = MAX_BATCH_BYTES - len(leader.args.encode()) - len(leader.metadata or "")
    bounds = {"key": key, "count": size - 1, "bytes": byte_count}
    claim = {"key": key, "worker": worker, "token": generate_token(), "notify": db.notify}
    params = bounds | claim | {"id": leader.id, "leader_token": leader.token}
    try:
        with isolate_statement(db):
            rows = db.run(_CLAIM_BATCH, **params)
    except Exception as error:
        raise_if_outage(db, error)
        with isolate_statement(db):
            rows = db.run(_CLAIM_BATCH, **params | {"count": 0})
        ids = [id for id, _ in db.run(_SELECT_FOLLOWERS, **bounds)] if rows else []
        report = run_batch(
            db, BatchJob.CLAIM, ids, lambda tx, batch: tx.run(_CLAIM_BY_ID, ids=batch, **claim)
        )
        request_admission_for_quarantined(db, report.retry_delays)
        rows = [*rows, *report.results]
    return sorted(starmap(ClaimedTask, rows), key=attrgetter("id"))
