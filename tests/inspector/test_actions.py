from datetime import UTC, datetime, timedelta

import psycopg
import pytest

import pgtasks
from pgtasks.db.urls import build_conninfo
from pgtasks.errors import InvalidOption, InvalidValue, KeyTaken, TaskBusy, TaskNotFound
from tests.support.running import run_burst_worker

STATES = ["scheduled", "retry", "pending", "completed", "archived", "cancelled"]


@pytest.mark.parametrize("action", ["run", "archive", "cancel", "delete"])
@pytest.mark.parametrize("filter", [{}, {"queue": None}, {"args": {}}, {"min_attempts": 0}])
def test_an_action_needs_a_filter(action, filter):
    with pytest.raises(InvalidOption, match="needs a filter"):
        getattr(pgtasks.App().inspector, action)(**filter)


def test_a_missing_value_does_not_widen_an_action(inspector, seed, list_task_ids):
    retained_ids = seed(2, queue="mail")
    with pytest.raises(InvalidOption, match="id=None"):
        inspector.delete(id=None, queue="mail")
    assert list_task_ids() == retained_ids


@pytest.mark.parametrize(
    ("action", "count", "expected_states"),
    [
        ("run", 4, ["pending"] * 3 + ["completed"] + ["pending"] * 2),
        ("archive", 3, ["archived"] * 3 + STATES[3:]),
        ("cancel", 3, ["cancelled"] * 3 + STATES[3:]),
        ("delete", 6, []),
    ],
)
def test_an_action_changes_only_the_states_that_it_accepts(
    inspector, seed, action, count, expected_states
):
    for state in STATES:
        seed(1, state)
    [other_id] = seed(1, "retry", queue="other")
    assert inspector.affected(action, queue="default") == count
    assert getattr(inspector, action)(queue="default") == count
    assert [task.state for task in inspector.tasks(queue="default")][::-1] == expected_states
    assert inspector.get(other_id).state == "retry"


def test_a_revived_task_keeps_its_id_and_errors(app, inspector, divide):
    handle = divide.enqueue(0)
    run_burst_worker(app)
    assert inspector.run(id=handle.id) == 1
    assert (handle.info().attempt, len(handle.info().errors)) == (0, 1)
    run_burst_worker(app)
    assert (handle.info().state, len(handle.info().errors)) == ("archived", 2)


def test_a_bulk_action_reports_progress_and_ignores_later_tasks(inspector, seed):
    seed(2500)
    reports = []

    def record_progress(done, total):
        reports.append((done, total, inspector.count(state="cancelled")))
        seed(1)

    assert inspector.cancel(state="pending", on_progress=record_progress) == 2500
    assert reports == [(1000, 2500, 1000), (2000, 2500, 2000), (2500, 2500, 2500)]
    assert inspector.count(state="pending") == 3


def test_a_task_that_stops_matching_during_the_action_is_skipped(inspector, seed, list_task_ids):
    last = seed(1001, "archived")[-1]
    assert inspector.delete(state="archived", on_progress=lambda *_: inspector.run(id=last)) == 1000
    assert list_task_ids() == [last]


def test_a_taken_key_raises_for_one_task_and_stops_no_others(inspector, divide):
    handles = [divide.using(unique=True).enqueue(n) for n in range(9)]
    inspector.archive(name="divide")
    holder = divide.using(unique=True).enqueue(4)
    with pytest.raises(KeyTaken, match=f"task {holder.id} holds"):
        inspector.run(id=handles[4].id)
    assert inspector.run(state="archived") == 8
    assert [task.id for task in inspector.tasks(state="archived")] == [handles[4].id]


def test_observers_receive_the_events_of_an_action(app, inspector, seed):
    cancelled_ids = []
    app.on("cancelled")(lambda event: cancelled_ids.append(event.id))
    ids = seed(2)
    inspector.cancel(id=ids)
    assert cancelled_ids == ids


def test_a_running_task_is_neither_deleted_nor_updated(app, inspector, divide):
    handle = divide.enqueue(1)
    with app.consumer() as consumer:
        consumer.claim(1)
        assert inspector.delete(id=handle.id) == inspector.archive(id=handle.id) == 0
        with pytest.raises(TaskBusy, match="is running"):
            inspector.update(handle.id, priority=1)


def test_an_action_does_not_wait_for_an_open_enqueue(url, inspector, divide):
    divide.enqueue(1)
    with psycopg.connect(build_conninfo(url)) as connection:
        divide.using(connection).enqueue(2)
        assert inspector.delete(name="divide") == 1
    assert inspector.count() == 1


@pytest.mark.parametrize("by_name", [False, True])
def test_updated_options_override_the_declared_ones(app, inspector, divide, by_name):
    call = app.call("divide", by=0) if by_name else divide.bind(0)
    handle = call.using(metadata={"kept": 1}).enqueue()
    inspector.update(
        handle.id,
        queue="slow",
        priority=3,
        max_attempts=2,
        backoff=pgtasks.Constant(600),
        metadata={"added": 2},
    )
    run_burst_worker(app)
    task = handle.info()
    assert (task.queue, task.priority, task.state) == ("slow", 3, "retry")
    assert task.metadata == {"kept": 1, "added": 2}
    assert task.run_at - task.updated_at == timedelta(seconds=600)


def test_update_postpones_and_advances(app, inspector, divide):
    handle, later = divide.enqueue(1), datetime(2100, 1, 1, tzinfo=UTC)
    task = inspector.update(handle.id, run_at=later)
    assert (task.state, task.run_at) == ("scheduled", later)
    assert inspector.update(handle.id, priority=1).run_at == later
    assert inspector.update(handle.id, delay=0).state == "pending"


@pytest.mark.parametrize("options", [{"lane": "a"}, {"limit": pgtasks.Limit("a", concurrency=1)}])
def test_a_postponed_task_does_not_block_its_admission_key_forever(app, inspector, divide, options):
    handles = [divide.using(**options).enqueue(n) for n in (1, 2, 3)]
    inspector.maintain()
    for handle in handles[:2]:
        inspector.update(handle.id, delay=3600)
    run_burst_worker(app)
    assert [handle.info().attempt for handle in handles[:2]] == [0, 0]
    inspector.run(state="scheduled")
    run_burst_worker(app)
    assert inspector.count(state="completed") == 3


def test_a_task_that_changes_queue_while_it_waits_at_a_limit_still_runs(app, inspector, divide):
    limited = divide.using(limit=pgtasks.Limit("a", concurrency=1))
    *_, last = [limited.enqueue(n) for n in (1, 2, 3)]
    inspector.maintain()
    assert inspector.update(last.id, queue="other").state == "blocked"
    run_burst_worker(app)
    assert inspector.count(state="completed") == 3


def test_update_preserves_metadata_that_it_cannot_decode(inspector, sql):
    [(id,)] = sql("""SELECT {schema}.enqueue('send', metadata => '{"n": 1e999}')""")
    inspector.update(id, priority=1)
    with pytest.raises(InvalidValue):
        inspector.update(id, metadata={"added": 2})
    assert sql("SELECT metadata::text FROM {schema}.tasks") == [('{"n": 1e999}',)]


def test_update_rejects_invalid_changes(inspector, seed):
    [retrying], [done] = seed(1, "retry", attempt=3, error="E"), seed(1, "completed")
    for id, options, message in [
        (retrying, {"lane": "a", "priority": 1}, "lane cannot change"),
        (retrying, {"max_attempts": 3, "priority": 1}, "has had 3 attempts"),
        (retrying, {"priorty": 1}, "did you mean priority"),
        (retrying, {}, "needs an option"),
        (done, {"priority": 1}, "is completed"),
    ]:
        with pytest.raises(InvalidOption, match=message):
            inspector.update(id, **options)
    assert inspector.get(retrying).priority == 0
    with pytest.raises(TaskNotFound):
        inspector.update(done + 1, priority=1)
