"""Admission of blocked tasks at their admission keys: lanes, limits, batch and debounce keys.

A transaction that may change a key's capacity inserts an admission request. Only this job locks a
key, so enqueues and completions never wait for that lock. The table `key_holders` has a row for
each task that a key has admitted. Holders are checked against their tasks, so no slot can leak.
"""

from collections.abc import Collection

from pgtasks.dao.batches import begin_atomic, raise_if_outage, run_batch
from pgtasks.dao.flow_control.batch_keys import request_admission_for_quarantined
from pgtasks.dao.flow_control.item_batches import admit_at_batch_keys, admit_leaders
from pgtasks.dao.flow_control.lanes import admit_at_exclusive_keys
from pgtasks.dao.flow_control.limits import LimitAdmission
from pgtasks.dao.flow_control.requests import (
    Request,
    pop_requests,
    schedule_requests,
    try_lock_keys,
)
from pgtasks.dao.quarantine import BatchJob, release_items
from pgtasks.db.statement import QueryExecutor
from pgtasks.model.keys import KeyKind


def process_admission_requests(db: QueryExecutor, known_names: Collection[str] = ()) -> set[str]:
    """blocked -> pending, or blocked on another key, for one batch of admission requests.

    `known_names` are the task names that this process can resolve. Return the queues of the
    admitted tasks.
    """
    requests: list[Request] = []
    keys_by_id: dict[int, str] = {}
    try:
        with begin_atomic(db) as tx:
            requests = pop_requests(tx)
            return _admit_tasks(tx, requests, known_names, keys_by_id)
    except Exception as error:
        if not requests:
            raise
        raise_if_outage(db, error)
    return _isolate_failure(db, requests, known_names, keys_by_id)


def _admit_tasks(
    tx: QueryExecutor,
    requests: list[Request],
    known_names: Collection[str],
    keys_by_id: dict[int, str],
) -> set[str]:
    """Process `requests`, and add each task that a limit is about to change to `keys_by_id`."""
    keys = {request.key for request in requests}
    limit_keys = set(filter(KeyKind.LIMIT.matches, keys))
    queues: set[str] = set()
    if limit_keys:
        limit_requests = [request for request in requests if request.key in limit_keys]
        queues |= LimitAdmission(tx, keys_by_id).run(limit_requests)
    if batch_keys := set(filter(KeyKind.BATCH.matches, keys)):
        queues |= admit_at_batch_keys(tx, batch_keys, keys_by_id)
    if exclusive_keys := keys - limit_keys - batch_keys:
        queues |= admit_at_exclusive_keys(tx, exclusive_keys, known_names)
    if recovered_keys := {request.key for request in requests if request.has_failed}:
        release_items(tx, BatchJob.ADMISSION, recovered_keys)
    return queues


def _isolate_failure(
    db: QueryExecutor,
    requests: list[Request],
    known_names: Collection[str],
    keys_by_id: dict[int, str],
) -> set[str]:
    """Repeat a failed admission by bisection: of the limits' tasks first, and then of the keys.

    A limit skips a task that fails. A lane or a debounce key cannot, so it is quarantined itself.
    """

    def admit_selected_tasks(tx: QueryExecutor, ids: list[int]) -> set[str]:
        keys = try_lock_keys(tx, {keys_by_id[id] for id in ids})
        batch_keys = set(filter(KeyKind.BATCH.matches, keys))
        queues = admit_leaders(
            tx, {id: keys_by_id[id] for id in ids if keys_by_id[id] in batch_keys}
        )
        limit_keys = keys - batch_keys
        selected = [request for request in requests if request.key in limit_keys]
        return queues | LimitAdmission(tx, {}, only_ids=set(ids)).run(selected)

    def admit_at_selected_keys(tx: QueryExecutor, keys: list[str]) -> set[str]:
        return _admit_tasks(tx, pop_requests(tx, keys), known_names, {})

    task_report = run_batch(db, BatchJob.TASK_ADMISSION, keys_by_id, admit_selected_tasks)
    retries = {(keys_by_id[id], delay) for id, delay in task_report.retry_delays.items()}
    schedule_requests(db, retries)
    request_admission_for_quarantined(db, task_report.retry_delays)
    # The next tasks of these limits may fail too, which must not quarantine a whole limit.
    keys = {request.key for request in requests} - {key for key, _ in retries}
    key_report = run_batch(db, BatchJob.ADMISSION, sorted(keys), admit_at_selected_keys)
    return {*task_report.results, *key_report.results}
