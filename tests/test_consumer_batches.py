"""`claim(fill=True)` and `complete_many`."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from pgtasks import InvalidOption, InvalidValue, Limit, OwnershipLost
from tests.support.triggers import create_trigger
from tests.support.waiting import wait_until


@pytest.fixture
def consumer(app):
    with app.consumer() as consumer:
        yield consumer


@pytest.fixture
def start_filling(consumer):
    """A function that calls `claim(n, fill=True)` in a thread, and returns the future."""
    with ThreadPoolExecutor() as pool:
        yield lambda n: pool.submit(consumer.claim, n, wait=60, fill=True)
        consumer.close()


def enqueue_events(app, count, **options):
    return app.enqueue_many(app.call("event", n=n).using(**options) for n in range(count))


def wait_until_held(sql, count):
    wait_until(lambda: sql("SELECT count(*) FROM {schema}.tasks WHERE token < 0") == [(count,)])


def get_states(handles):
    return [handle.info().state for handle in handles]


def test_fill_waits_for_a_full_batch(app, sql, consumer, start_filling):
    first = enqueue_events(app, 2)
    future = start_filling(3)
    wait_until_held(sql, 2)
    assert not future.done()
    third, fourth = enqueue_events(app, 2)

    deliveries = future.result(20)

    assert [d.id for d in deliveries] == [handle.id for handle in [*first, third]]
    consumer.complete_many(deliveries)
    assert get_states([*first, third, fourth]) == ["completed"] * 3 + ["pending"]


def test_fill_returns_a_partial_batch_whose_timeouts_start_at_the_return(app, consumer):
    handles = enqueue_events(app, 2, timeout=1)
    deliveries = consumer.claim(5, wait=1.1, fill=True)
    consumer.complete_many(deliveries)
    assert get_states(handles) == ["completed"] * 2
    assert consumer.claim(5, fill=True) == []


def test_fill_omits_a_task_that_was_cancelled_during_the_wait(app, sql, start_filling):
    [cancelled] = enqueue_events(app, 1)
    future = start_filling(2)
    wait_until_held(sql, 1)
    cancelled.cancel()
    [other] = enqueue_events(app, 1)
    assert [delivery.id for delivery in future.result(20)] == [other.id]
    assert cancelled.info().state == "cancelled"


def test_closing_during_a_fill_spends_no_attempt(app, sql, consumer, start_filling):
    [handle] = enqueue_events(app, 1, max_attempts=1)
    future = start_filling(2)
    wait_until_held(sql, 1)
    consumer.close()
    assert future.result(20) == []
    assert (handle.info().state, handle.info().attempt) == ("pending", 0)


def test_a_rate_limit_ends_a_fill(app, start_filling):
    enqueue_events(app, 5, limit=Limit("api", rate=2, per=600))
    assert len(start_filling(5).result(20)) == 2


def test_complete_many_stores_results_by_position_in_one_transaction(app, sql, consumer):
    # A unique key takes the general path, and the other tasks the fast path.
    handles = [*enqueue_events(app, 3), *enqueue_events(app, 1, unique="key")]
    completed_ids = []
    app.on("completed")(lambda event: completed_ids.append(event.id))

    consumer.complete_many(consumer.claim(4), results=[0, None, "two", [3]])

    assert [handle.result(0) for handle in handles] == [0, None, "two", [3]]
    assert sql("SELECT count(DISTINCT xmin::text) FROM {schema}.tasks") == [(1,)]
    assert sorted(completed_ids) == [handle.id for handle in handles]


def test_a_refused_row_stores_nothing_and_keeps_the_deliveries(app, sql, consumer):
    handles = [*enqueue_events(app, 2), *enqueue_events(app, 1, unique="key")]
    deliveries = consumer.claim(3)
    drop_trigger = create_trigger(sql, "UPDATE", f"NEW.id = {handles[2].id}")
    with pytest.raises(InvalidValue, match="none of 3 was stored: refused by the test"):
        consumer.complete_many(deliveries)
    assert get_states(handles) == ["active"] * 3

    drop_trigger()
    consumer.complete_many(deliveries)
    assert get_states(handles) == ["completed"] * 3


def test_complete_many_completes_the_others_and_names_a_cancelled_task(app, consumer):
    handles = enqueue_events(app, 3)
    deliveries = consumer.claim(3)
    handles[1].cancel()
    with pytest.raises(OwnershipLost, match=f"1 of 3 .*: task {handles[1].id} was cancelled"):
        consumer.complete_many(deliveries)
    assert get_states(handles) == ["completed", "cancelled", "completed"]


def test_complete_many_refuses_bad_input_and_stores_nothing(app, consumer):
    handles = enqueue_events(app, 2)
    deliveries = consumer.claim(2)
    for arguments, error_type, expected_message in [
        ((deliveries, [1]), InvalidOption, "2 deliveries and 1 results"),
        ((deliveries, "ab"), InvalidOption, "results must be a list"),
        ((deliveries * 2,), InvalidOption, "twice"),
        (([handles[0].id],), InvalidOption, "not a delivery of this consumer"),
        ((deliveries, [1, object()]), InvalidValue, "result"),
    ]:
        with pytest.raises(error_type, match=expected_message):
            consumer.complete_many(*arguments)
    consumer.complete_many([])
    assert get_states(handles) == ["active"] * 2
