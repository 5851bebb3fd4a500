"""Batches are bounded in bytes as well as rows, and never put a last attempt at risk."""

import psycopg
import pytest

from pgtasks.db.statement import MAX_BATCH_BYTES
from pgtasks.db.urls import build_conninfo
from pgtasks.runtime.claim_policy import ClaimPolicy
from pgtasks.runtime.settings import WorkerSettings
from tests.support.running import run_burst_worker

# With the JSON around them, eight of these fit in a batch and nine do not.
LARGE = "x" * (MAX_BATCH_BYTES // 8 - 100)

# All rows of one statement carry its time.
CLAIMS = "SELECT count(*), sum(args_size) FROM {schema}.tasks GROUP BY started_at"
INSERTS = "SELECT count(*) FROM {schema}.tasks GROUP BY created_at ORDER BY created_at"


@pytest.fixture
def job(app):
    @app.task
    def job(text: str = "") -> None:
        pass

    return job


@pytest.fixture
def claim_policy(app, job):
    return ClaimPolicy(app.db, 1, WorkerSettings(), app.handlers)


def get_ids(tasks):
    return [task.id for task in tasks]


@pytest.mark.parametrize("queues", [["a"], ["a", "b"]])
def test_large_arguments_are_prefetched_within_the_byte_bound(app, job, claim_policy, queues):
    app.enqueue_many([job.using(queue=queue).bind(LARGE) for queue in queues * (12 // len(queues))])
    claimed = claim_policy.claim(free_slots=0, prefetch_count=1000)
    assert len(claimed) == 8
    assert sum(len(delivery.args) for delivery in claimed) <= MAX_BATCH_BYTES
    assert app.inspector.count(state="pending") == 4


def test_every_free_slot_gets_a_task_whatever_its_size(app, job, claim_policy):
    app.enqueue_many([job.bind(LARGE)] * 12)
    assert len(claim_policy.claim(free_slots=10, prefetch_count=1000)) == 10


def test_a_worker_at_full_speed_keeps_the_byte_bound_when_tasks_turn_large(app, job, sql):
    app.enqueue_many([job.bind()] * 2000 + [job.bind(LARGE)] * 20)
    run_burst_worker(app, concurrency=1)
    assert app.inspector.count(state="completed") == 2020
    counts, sizes = zip(*sql(CLAIMS), strict=True)
    assert max(counts) > 1
    assert max(sizes) <= MAX_BATCH_BYTES


@pytest.mark.parametrize("max_attempts", [1, 3])
def test_a_last_attempt_waits_for_a_free_slot_and_keeps_its_position(
    app, job, claim_policy, sql, max_attempts
):
    calls = [job.bind(), job.bind(), job.using(max_attempts=max_attempts).bind(), job.bind()]
    first, second, last, behind = app.enqueue_many(calls)
    sql("UPDATE {schema}.tasks SET attempt = max_attempts - 1 WHERE id = %s", [last.id])

    assert get_ids(claim_policy.claim(free_slots=1, prefetch_count=100)) == get_ids([first, second])
    assert claim_policy.claim(free_slots=0, prefetch_count=100) == []
    assert last.info().state == "pending"
    assert get_ids(claim_policy.claim(free_slots=1)) == [last.id]
    assert get_ids(claim_policy.claim(free_slots=0, prefetch_count=100)) == [behind.id]


def test_a_worker_claims_last_attempts_only_for_its_free_slots(app, job, sql):
    app.enqueue_many([job.using(max_attempts=1).bind()] * 60)
    run_burst_worker(app, concurrency=2)
    assert app.inspector.count(state="completed") == 60
    assert max(count for count, _ in sql(CLAIMS)) <= 2


def test_a_bulk_enqueue_is_split_by_bytes_and_keeps_its_order(app, job, sql):
    handles = app.enqueue_many([job.bind(f"{number:02}{LARGE}") for number in range(20)])
    # A batch ends with the task that fills it.
    assert sql(INSERTS) == [(9,), (9,), (2,)]
    stored = sql("SELECT id, left(args ->> 'text', 2)::int FROM {schema}.tasks ORDER BY id")
    assert stored == list(zip(get_ids(handles), range(20), strict=True))


@pytest.mark.parametrize("own_connection", [False, True])
def test_a_failure_in_a_later_batch_discards_the_earlier_ones(app, job, url, sql, own_connection):
    sql("ALTER TABLE {schema}.tasks ADD CHECK (queue <> 'refused')")
    calls = [job.bind(LARGE)] * 9 + [job.using(queue="refused").bind()]
    with (
        psycopg.connect(build_conninfo(url), autocommit=True) as connection,
        pytest.raises(psycopg.errors.CheckViolation),
    ):
        app.enqueue_many(calls, connection=connection if own_connection else None)
    assert app.inspector.count() == 0


def test_a_last_attempt_goes_before_what_another_queue_prefetches(app, job, claim_policy):
    last = job.using(queue="a", max_attempts=1).enqueue()
    app.enqueue_many([job.using(queue="b").bind()] * 300)
    assert last.id in [delivery.id for delivery in claim_policy.claim(2, 200)[:2]]


def test_metadata_counts_towards_the_bytes_of_a_claim(app, job, claim_policy):
    app.enqueue_many([job.using(metadata={"a": "x" * 60_000}).bind()] * 100)
    assert (
        0
        < sum(len(delivery.metadata) for delivery in claim_policy.claim(1, 200))
        <= MAX_BATCH_BYTES
    )
