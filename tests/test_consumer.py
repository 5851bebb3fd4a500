import gc
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from pgtasks import ConfigurationError, Constant, InvalidOption, InvalidValue, OwnershipLost
from tests.support.waiting import wait_until


@pytest.fixture
def consumer(app):
    with app.consumer("default") as consumer:
        yield consumer


def assert_stale(delivery, expected_message):
    for name in ("complete", "fail", "defer", "archive", "ping"):
        with pytest.raises(OwnershipLost, match=expected_message):
            getattr(delivery, name)()


def test_claims_declared_undeclared_and_sql_tasks_in_priority_order(app, sql, consumer):
    @app.task(name="declared", priority=5)
    def declared(n: int) -> int: ...

    app.call("by_name", n=1).enqueue()
    sql("""SELECT {schema}.enqueue('in_sql', '{"n": 2}', priority => 9)""")
    handle = declared.enqueue(3)
    app.call("declared", n=4).enqueue()

    deliveries = consumer.claim(10)

    assert [(d.name, d.args["n"], d.queue, d.attempt) for d in deliveries] == [
        ("in_sql", 2, "default", 1),
        ("declared", 3, "default", 1),
        ("declared", 4, "default", 1),
        ("by_name", 1, "default", 1),
    ]
    deliveries[1].complete(9)
    assert handle.result() == 9
    assert_stale(deliveries[1], "already has an outcome")


def test_leaves_other_queues_for_a_worker_that_declares_the_name(app, consumer):
    handle = app.call("mail").using(queue="mail").enqueue()
    assert consumer.claim(1) == []
    assert consumer.next_due() is None
    assert handle.info().blocked_on == "handler:mail"


def test_fills_a_claim_from_several_queues(app):
    for queue in "aaaab":
        app.call("t").using(queue=queue).enqueue()
    with app.consumer("b,a", strict=True) as consumer:
        assert [d.queue for d in consumer.claim(4)] == list("baaa")


def test_fail_uses_an_attempt_and_defer_does_not(app, consumer):
    handle = app.call("t").using(max_attempts=2, backoff=Constant(0)).enqueue()
    consumer.claim()[0].defer(0)
    consumer.claim()[0].fail(ValueError("first"))
    [last] = consumer.claim()
    assert (last.attempt, last.deliveries, last.defers) == (2, 3, 1)
    last.fail("second")
    info = handle.info()
    assert info.state == "archived"
    assert [error.summary for error in info.errors] == ["ValueError: first", "Exception: second"]


def test_archive_finalizes_the_task_without_a_retry(app, consumer):
    handle = app.call("t").enqueue()
    consumer.claim()[0].archive("no such order")
    assert (handle.info().state, handle.info().errors[0].message) == ("archived", "no such order")


def test_next_due_follows_a_retry(app, consumer):
    handle = app.call("t").enqueue()
    assert consumer.next_due() == handle.info().run_at
    consumer.claim()[0].fail("later", delay=3600)
    info = handle.info()
    assert consumer.next_due() == info.run_at == info.updated_at + timedelta(hours=1)
    assert consumer.claim() == []


def test_waits_for_a_new_task_and_for_a_delayed_one(app, consumer):
    with ThreadPoolExecutor() as pool:
        claim_future = pool.submit(consumer.claim, 1, wait=60)
        handle = app.call("t").using(delay=0.2).enqueue()
        assert [d.id for d in claim_future.result()] == [handle.id]
    assert handle.info().started_at >= handle.info().run_at


def test_a_lane_delivers_one_task_at_a_time(app, consumer):
    ids = [app.call("t").using(lane="x").enqueue().id for _ in range(2)]
    for id in ids:
        [delivery] = consumer.claim(5)
        assert delivery.id == id
        delivery.complete()


def test_a_timeout_fails_the_attempt_and_makes_the_delivery_stale(app, consumer):
    handle = app.call("t").using(timeout=0.5, backoff=Constant(3600)).enqueue()
    [delivery] = consumer.claim()
    wait_until(lambda: handle.info().state == "retry")
    before = handle.info()
    assert_stale(delivery, "timeout")
    assert handle.info() == before
    assert before.errors[0].reason == "timeout"


def test_a_task_past_its_deadline_is_not_delivered(app, consumer):
    handle = app.call("t").using(deadline=datetime(2020, 1, 1, tzinfo=UTC)).enqueue()
    assert consumer.claim() == []
    assert handle.info().reason == "expired"


@pytest.mark.parametrize("call", ["ping", "complete"])
def test_a_cancelled_delivery_raises_ownership_lost(app, consumer, call):
    handle = app.call("t").enqueue()
    [delivery] = consumer.claim()
    delivery.ping({"done": 1})
    assert handle.info().progress == {"done": 1}
    handle.cancel()
    with pytest.raises(OwnershipLost, match="cancelled"):
        getattr(delivery, call)()
    assert handle.info().state == "cancelled"


def test_a_delivery_claimed_by_another_worker_changes_no_row(app, sql, consumer):
    handle = app.call("t").enqueue()
    [delivery] = consumer.claim()
    sql("UPDATE {schema}.tasks SET token = token - 1, worker_id = 7")
    sql("""
        INSERT INTO {schema}.workers
        SELECT 7, host, pid, queues, 1, status, '1 h', now(), now(), names, '{}', ''
        FROM {schema}.workers
    """)
    before = handle.info()
    assert_stale(delivery, "another worker")
    assert handle.info() == before


def test_closing_releases_deliveries_without_an_outcome(app, sql):
    handle = app.call("t").enqueue()
    consumer = app.consumer()
    [delivery] = consumer.claim()
    consumer.close()
    assert (handle.info().state, handle.info().attempt) == ("pending", 0)
    assert sql("SELECT id FROM {schema}.workers") == []
    assert_stale(delivery, "was released")
    with pytest.raises(ConfigurationError, match="closed"):
        consumer.claim()


def test_closing_archives_a_task_that_may_start_only_once(app):
    handle = app.call("t").using(max_attempts=1).enqueue()
    with app.consumer() as consumer:
        consumer.claim()
    assert (handle.info().state, handle.info().reason) == ("archived", "interrupted")


def test_closing_retries_after_a_lost_connection(app, sql):
    handle = app.call("t").using(max_attempts=1).enqueue()
    sql("""
        CREATE SEQUENCE {schema}.writes;
        CREATE FUNCTION {schema}.terminate_connection() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            PERFORM pg_terminate_backend(pg_backend_pid()) WHERE nextval('{schema}.writes') = 1;
            RETURN NEW;
        END $$;
        CREATE TRIGGER terminate_connection BEFORE UPDATE ON {schema}.tasks FOR EACH ROW
        WHEN (OLD.state = 'active') EXECUTE FUNCTION {schema}.terminate_connection()
    """)
    with app.consumer() as consumer:
        consumer.claim()
    assert (handle.info().state, handle.info().reason) == ("archived", "interrupted")


def test_the_tasks_of_a_garbage_collected_consumer_are_rescued(app, consumer):
    handle = app.call("t").using(backoff=Constant(0)).enqueue()
    assert app.consumer(lease=1).claim()
    gc.collect()
    [delivery] = consumer.claim(wait=30)
    assert (delivery.attempt, handle.info().errors[0].reason) == (2, "lost")


def test_threads_that_share_a_consumer_get_each_task_once(app, consumer):
    handles = app.enqueue_many(app.call("t") for _ in range(60))

    def consume_tasks(_):
        ids = []
        while batch := consumer.claim(4):
            for delivery in batch:
                delivery.complete()
                ids.append(delivery.id)
        return ids

    with ThreadPoolExecutor(4) as pool:
        completed_ids = [id for ids in pool.map(consume_tasks, range(4)) for id in ids]
    assert sorted(completed_ids) == [handle.id for handle in handles]


def test_a_claim_whose_reply_was_lost_is_released(app, sql):
    app.call("t").using(max_attempts=1).enqueue()
    with app.consumer(lease=1.5) as consumer:
        consumer.next_due()
        sql("""
            UPDATE {schema}.tasks SET state = 'active', token = 1, attempt = 1, deliveries = 1,
                started_at = now(), worker_id = (SELECT id FROM {schema}.workers)
        """)
        assert [delivery.attempt for delivery in consumer.claim(wait=30)] == [1]


def test_invalid_input_is_refused_and_the_delivery_stays_valid(app, consumer):
    handle = app.call("t").enqueue()
    with pytest.raises(InvalidOption, match="burst"):
        app.consumer(burst=True)
    with pytest.raises(InvalidOption, match="not 0"):
        consumer.claim(0)
    [delivery] = consumer.claim()
    with pytest.raises(InvalidValue):
        delivery.complete(float("nan"))
    delivery.complete({"ok": True})
    assert handle.result() == {"ok": True}


def test_a_consumer_without_registered_tasks_prunes_only_its_own_queues(app, sql):
    for queue in ("served", "unserved"):
        app.call("old").using(queue=queue).enqueue()
    sql(
        "UPDATE {schema}.tasks SET state = 'completed', waits_for = NULL,"
        " created_at = now() - interval '2 days', finished_at = now() - interval '2 days'"
    )
    with app.consumer("served") as consumer:
        consumer.claim(1)
        wait_until(lambda: len(sql("SELECT queue FROM {schema}.tasks")) < 2)
    assert sql("SELECT queue FROM {schema}.tasks") == [("unserved",)]
