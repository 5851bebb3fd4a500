"""Turns the leaders that a claim has returned into batches."""

import logging
from collections.abc import Mapping
from time import monotonic

from pgtasks.dao.batches import describe_error, raise_if_outage
from pgtasks.dao.tasks.claim_items import claim_batch_items
from pgtasks.db.statement import MAX_BATCH_BYTES, QueryExecutor
from pgtasks.model.admission import START_WINDOW_SECONDS
from pgtasks.model.attempt import ClaimedTask
from pgtasks.model.item_batches import BatchKey, BatchSettings, ClaimedBatch, find_batch_key
from pgtasks.model.keys import get_limit_key

logger = logging.getLogger("pgtasks")

_MAX_CLAIM_SECONDS = 0.25


def claim_batches(
    db: QueryExecutor,
    worker_id: int,
    settings_by_name: Mapping[str, BatchSettings],
    tasks: list[ClaimedTask],
    free_slots: int,
) -> tuple[list[ClaimedTask], list[ClaimedTask]]:
    """Return `tasks` with each leader replaced by its batch, and the tasks to release.

    The other tasks of the claim wait meanwhile, so this is bounded in time. The batches beyond
    `free_slots` are bounded in bytes.
    """
    ready: list[ClaimedTask] = []
    surplus: list[ClaimedTask] = []
    # A limit expects its task to start within its start window, and a plain task should not wait.
    is_urgent = any(
        t.name not in settings_by_name or get_limit_key(t.admission_keys) for t in tasks
    )
    deadline = monotonic() + (START_WINDOW_SECONDS / 2 if is_urgent else _MAX_CLAIM_SECONDS)
    byte_count, has_claimed = 0, False
    for task in tasks:
        if not (settings := settings_by_name.get(task.name)):
            ready.append(task)
            continue
        is_prefetched = len(ready) >= free_slots
        if has_claimed and (
            monotonic() > deadline or (is_prefetched and byte_count >= MAX_BATCH_BYTES)
        ):
            surplus.append(task)
            continue
        has_claimed = True
        items = _claim_items(db, worker_id, task, settings)
        if any(item.id == task.id for item in items):
            ready.append(batch := ClaimedBatch.from_items(items))
            batch.received_at = monotonic()
            byte_count += sum(len(item.args) for item in items) if is_prefetched else 0
        else:
            surplus += [task, *items]
    return ready, surplus


def _claim_items(
    db: QueryExecutor, worker_id: int, leader: ClaimedTask, settings: BatchSettings
) -> list[ClaimedTask]:
    # A task has no batch key if it was enqueued before its handler became a batch handler.
    if not (key := find_batch_key(leader.admission_keys)):
        return [leader]
    try:
        size = min(BatchKey.parse(key).size, settings.max_size)
        return claim_batch_items(db, worker_id, leader, key, size)
    except Exception as error:
        raise_if_outage(db, error)
        logger.warning("%s #%d is released: %s", leader.name, leader.id, describe_error(error))
        return []
