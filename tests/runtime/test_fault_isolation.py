"""One row that a statement cannot write delays no other task and no other job."""

import time
from datetime import UTC, datetime, timedelta

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from pgtasks import (
    ActionRefused,
    App,
    Constant,
    DeadLetter,
    InvalidValue,
    Limit,
    Retention,
    current,
)
from pgtasks.dao.tasks import dead_letters, transition
from pgtasks.db.statement import MAX_BATCH_BYTES
from pgtasks.runtime import maintenance, session
from pgtasks.testing import advance, drain
from tests.support.flow import wait_for_children, wait_for_state
from tests.support.running import run_burst_worker
from tests.support.triggers import create_trigger
from tests.support.waiting import wait_until

OTHER_COUNT = 3


@pytest.fixture
def work(app):
    @app.task(name="work", backoff=Constant(0))
    def work(n: int = 0) -> int:
        return n

    return work


def list_problems(app):
    return [f.problem for f in app.inspector.diagnose() if f.check == "quarantined"]


def wait_for_problem(app, text):
    """Wait until the doctor reports `text` with the trigger's message, and nothing else."""
    wait_until(lambda: any(text in problem for problem in list_problems(app)))
    [problem] = list_problems(app)
    assert "refused by the test" in problem


def assert_other_jobs_run(app, work):
    calls = [
        work.using(delay=0.01).bind(1),
        work.using(lane="unrelated").bind(1),
        app.call("work", n=1),
    ]
    assert [handle.result(20) for handle in app.enqueue_many(calls)] == [1, 1, 1]


def enqueue_around(task, **options):
    """Return the handle of a task to refuse, and those of others in the same batch."""
    handles = [task.using(**options).enqueue(n) for n in range(OTHER_COUNT + 1)]
    return handles.pop(1), handles


def expire_soon():
    return {"delay": 3600, "deadline": datetime.now(UTC) + timedelta(seconds=0.2)}


@pytest.mark.parametrize(
    ("job", "old_state", "get_options", "final_state"),
    [
        ("claim", "pending", dict, "completed"),
        ("outcome write", "active", dict, "completed"),
        ("outcome write", "active", lambda: {"unique": True}, "completed"),
        ("promotion", "scheduled", lambda: {"delay": 0.05}, "completed"),
        ("expiration", "scheduled", expire_soon, "archived"),
    ],
)
def test_refused_transition(app, sql, work, job, old_state, get_options, final_state):
    refused, others = enqueue_around(work, **get_options())
    drop_trigger = create_trigger(
        sql, "UPDATE", f"OLD.id = {refused.id} AND OLD.state = '{old_state}'"
    )
    with app.worker(concurrency=1):
        for handle in others:
            wait_for_state(handle, final_state)
        wait_for_problem(app, f"{job} of task {refused.id} ")
        assert_other_jobs_run(app, work)
        drop_trigger()
        assert wait_for_state(refused, final_state).deliveries <= 1
        assert list_problems(app) == []


def test_refused_option_resolution(app, sql, work):
    refused, *others = app.enqueue_many(app.call("work", n=n) for n in range(OTHER_COUNT + 1))
    drop_trigger = create_trigger(sql, "UPDATE", f"OLD.id = {refused.id}")
    with app.worker():
        assert [handle.result(20) for handle in others] == [1, 2, 3]
        wait_for_problem(app, f"option resolution of task {refused.id} ")
        assert_other_jobs_run(app, work)
        drop_trigger()
        assert refused.result(20) == 0


def test_refused_admission_to_a_lane(app, sql, work):
    others = [work.using(lane=str(n)).enqueue(n) for n in range(OTHER_COUNT + 1)]
    refused = others.pop(1)
    drop_trigger = create_trigger(sql, "UPDATE", f"OLD.id = {refused.id}")
    with app.worker():
        assert [handle.result(20) for handle in others] == [0, 2, 3]
        wait_for_problem(app, "admission of ")
        assert_other_jobs_run(app, work)
        drop_trigger()
        assert refused.result(20) == 1


def test_refused_admission_under_a_shared_limit(app, sql, work):
    refused, others = enqueue_around(work, limit=Limit("shared", concurrency=2))
    create_trigger(sql, "UPDATE", f"OLD.id = {refused.id}")
    with app.worker():
        assert [handle.result(20) for handle in others] == [0, 2, 3]
        wait_for_problem(app, f"task {refused.id} ")


def test_refused_deletion_of_a_debounced_duplicate(app, sql, work):
    refused, _ = (work.using(unique=True, debounce=0.01).enqueue() for _ in range(2))
    create_trigger(sql, "DELETE", f"OLD.id = {refused.id}")
    with app.worker():
        wait_for_problem(app, "admission of ")
        assert_other_jobs_run(app, work)


def test_refused_rescue(app, sql, work):
    refused, others = enqueue_around(work)
    sql("UPDATE {schema}.tasks SET state = 'active', token = 1, worker_id = 1, started_at = now()")
    sql("UPDATE {schema}.tasks SET attempt = 1, deliveries = 1")
    drop_trigger = create_trigger(sql, "UPDATE", f"OLD.id = {refused.id}")
    run_burst_worker(app)
    assert [handle.info().state for handle in others] == ["completed"] * OTHER_COUNT
    wait_for_problem(app, f"task {refused.id} ")
    drop_trigger()
    app.inspector.maintain()
    assert [error.reason for error in refused.info().errors] == ["lost"]


def test_unwritable_row_blocks_no_burst_exit_and_spends_its_attempt(app, sql, work):
    refused, others = enqueue_around(work, max_attempts=1)
    condition = f"OLD.id = {refused.id} AND NEW.finished_at IS NOT NULL"
    drop_trigger = create_trigger(sql, "UPDATE", condition)
    run_burst_worker(app, concurrency=1)
    assert [handle.info().state for handle in others] == ["completed"] * OTHER_COUNT
    assert (refused.info().state, app.inspector.workers()) == ("active", [])
    drop_trigger()
    app.inspector.maintain()
    assert (refused.info().state, refused.info().deliveries) == ("archived", 1)


def test_refused_outcome_beyond_the_bound_stays_in_flight(app, sql, work, monkeypatch):
    monkeypatch.setattr(session, "_MAX_REFUSED_ROWS", 1)
    handles = [work.enqueue(n) for n in range(3)]
    drop_trigger = create_trigger(sql, "UPDATE", "OLD.state = 'active'")
    with app.worker():
        query = "SELECT count(*) FROM {schema}.quarantine WHERE failure_count > 1"
        wait_until(lambda: sql(query) == [(3,)])
        assert len(app.inspector.tasks(state="active")) == 3
        drop_trigger()
        assert [wait_for_state(handle, "completed").deliveries for handle in handles] == [1, 1, 1]


@pytest.mark.parametrize("timeout", ["statement_timeout", "transaction_timeout"])
def test_outcome_that_outlasts_a_server_timeout_fails_its_attempt(app, sql, schema, timeout):
    if timeout == "transaction_timeout" and int(sql("SHOW server_version_num")[0][0]) < 170000:
        pytest.skip("transaction_timeout needs PostgreSQL 17")
    limited = App(make_conninfo(app.conninfo, options=f"-c {timeout}=400"), schema=schema)
    work = limited.task(name="work", backoff=Constant(0))(lambda n: n)
    slow, others = enqueue_around(work)
    condition = f"OLD.id = {slow.id} AND NEW.state = 'completed' AND NEW.attempt = 1"
    create_trigger(sql, "UPDATE", condition, "PERFORM pg_sleep(5)")
    with limited.worker():
        assert [handle.result(20) for handle in (slow, *others)] == [1, 0, 2, 3]
    [error] = slow.info().errors
    assert timeout.replace("_", " ") in error.message
    assert list_problems(app) == []
    limited.close()


def test_refused_progress(app, sql, work, release):
    @app.task
    def report_progress(n: int) -> None:
        current().ping(n + 1)
        release.wait(20)

    refused, others = enqueue_around(report_progress)
    create_trigger(sql, "UPDATE", f"OLD.id = {refused.id} AND NEW.progress IS NOT NULL")
    with app.worker():
        wait_until(lambda: all(handle.info().progress for handle in others))
        wait_for_problem(app, f"progress write of task {refused.id} ")
        assert_other_jobs_run(app, work)
        release.set()


@pytest.mark.parametrize("own_retention", [False, True])
def test_foreign_key_keeps_only_its_task_from_deletion(app, sql, work, own_retention):
    app.configure(retention=Retention(completed=3600 if own_retention else 0))
    referenced, _ = enqueue_around(work, **({"retention": 0} if own_retention else {}))
    sql("CREATE TABLE {schema}.jobs (task_id bigint REFERENCES {schema}.tasks)")
    sql("INSERT INTO {schema}.jobs VALUES (%s)", [referenced.id])
    run_burst_worker(app)
    app.inspector.maintain()
    assert [(task.id, task.state) for task in app.inspector.tasks()] == [
        (referenced.id, "completed")
    ]
    [finding] = app.inspector.diagnose()
    assert f"pruning of task {referenced.id} " in finding.problem
    assert "jobs_task_id_fkey" in finding.problem
    assert (finding.severity, "ON DELETE" in finding.fix) == ("warning", True)
    sql("DELETE FROM {schema}.jobs")
    app.inspector.maintain()
    assert (app.inspector.count(), sql("TABLE {schema}.quarantine")) == (0, [])


@pytest.mark.parametrize(
    ("event", "condition"),
    [
        ("INSERT", "NEW.name = 'notify'"),
        ("UPDATE", "OLD.name = 'parent' AND OLD.state = 'blocked'"),
    ],
    ids=["dead letter", "parent"],
)
def test_refused_side_effect_of_an_outcome(app, sql, work, event, condition):
    @app.task(name="notify")
    def notify(letter: DeadLetter) -> None: ...

    @app.task(max_attempts=1, dead_letter=notify)
    def fail() -> None:
        raise ValueError

    @app.task(name="parent")
    def parent() -> None:
        current().child("child", fail.bind())

    drop_trigger = create_trigger(sql, event, condition)
    handle = parent.enqueue()
    with app.worker():
        [child] = wait_for_children(app, handle, 1)
        wait_for_problem(app, f"outcome write of task {child.id} ")
        assert_other_jobs_run(app, work)
        drop_trigger()
        assert wait_for_state(handle, "archived").reason == "child_failed"
    assert app.inspector.count(name="notify") == 1


def test_refused_child_archives_its_parent(app, sql, work):
    @app.task
    def parent(n: int) -> int:
        return current().child("child", work.bind(n))

    create_trigger(sql, "INSERT", "NEW.name = 'work' AND NEW.args ->> 'n' = '1'")
    refused, others = enqueue_around(parent)
    run_burst_worker(app)
    assert [handle.result(0) for handle in others] == [0, 2, 3]
    assert "refused by the test" in refused.info().errors[0].message


def test_refused_deadlock_victim(app, sql, work):
    @app.task(name="middle")
    def middle(n: int) -> None:
        current().child("child", work.using(lane=str(n)).bind())

    @app.task(lane="{n}")
    def parent(n: int) -> None:
        current().child("child", middle.bind(n))

    refused, others = enqueue_around(parent)
    create_trigger(sql, "UPDATE", f"OLD.id = {refused.id} AND NEW.state = 'archived'")
    with app.worker():
        for handle in others:
            assert wait_for_state(handle, "archived").reason == "workflow"
        wait_for_problem(app, f"deadlock resolution of task {refused.id} ")
        assert_other_jobs_run(app, work)


@pytest.mark.parametrize(
    ("event", "condition", "table"),
    [("INSERT", "NEW.schedule = 'b'", "tasks"), ("UPDATE", "OLD.name = 'b'", "schedules")],
)
def test_refused_schedule(app, sql, work, event, condition, table):
    for name in "abc":
        app.inspector.put_schedule(name, work.bind(), every=3600)
    drop_trigger = create_trigger(sql, event, condition, table=table)
    run_burst_worker(app)
    assert app.inspector.count(state="completed") == 2
    wait_for_problem(app, "firing of schedule 'b' ")
    drop_trigger()
    app.inspector.put_schedule("b", work.bind(1), every=3600)
    assert list_problems(app) == []


def test_refused_statistics_of_one_queue(app, sql, work):
    create_trigger(sql, "INSERT", "NEW.queue = 'b'", table="history")
    app.enqueue_many(work.using(queue=queue).bind() for queue in "abc")
    run_burst_worker(app)
    app.inspector.maintain()
    assert sql("SELECT queue FROM {schema}.activity") == [("b",)]
    wait_for_problem(app, "statistics aggregation of queue 'b' ")


def test_failing_job_backs_off_alone(app, sql, work, monkeypatch):
    call_times = []

    def fail(*args):
        call_times.append(time.monotonic())
        raise MemoryError("refused by the test")

    monkeypatch.setattr(maintenance, "fire_due_schedules", fail)
    app.inspector.put_schedule("job", work.bind(), every=3600)
    with app.worker():
        wait_for_problem(app, "maintenance job 'fire_schedules'")
        assert_other_jobs_run(app, work)
        wait_until(lambda: len(call_times) > 1)
        assert call_times[1] - call_times[0] >= 0.5
        # However often the job has failed, it resumes within seconds.
        sql("UPDATE {schema}.quarantine SET failure_count = 100")
        wait_until(lambda: sql("SELECT failure_count > 100 FROM {schema}.quarantine") == [(True,)])
        monkeypatch.undo()
        wait_until(lambda: not list_problems(app))


@pytest.mark.parametrize("action", ["run", "archive", "cancel", "delete"])
def test_inspector_action_reports_refused_tasks_and_changes_the_others(app, sql, work, action):
    refused, _ = enqueue_around(work, delay=3600)
    create_trigger(sql, "UPDATE", f"OLD.id = {refused.id}")
    with pytest.raises(ActionRefused, match=f"task {refused.id}: refused by the test") as raised:
        getattr(app.inspector, action)(name="work")
    assert (raised.value.changed_count, list(raised.value.errors)) == (OTHER_COUNT, [refused.id])
    assert [task.id for task in app.inspector.tasks(state="scheduled")] == [refused.id]


def test_refusal_in_one_batch_of_an_action_skips_no_later_batch(app, sql, work, monkeypatch):
    monkeypatch.setattr("pgtasks.inspector.inspector._ACTION_BATCH_SIZE", 2)
    refused, others = enqueue_around(work)
    create_trigger(sql, "UPDATE", f"OLD.id = {refused.id}")
    with pytest.raises(ActionRefused) as raised:
        app.inspector.apply_action("cancel", [h.id for h in (refused, *others)], name="work")
    assert raised.value.changed_count == app.inspector.count(state="cancelled") == OTHER_COUNT


def test_deleting_a_parent_reports_its_children_in_bounded_batches(app, work, monkeypatch):
    @app.task
    def parent() -> None:
        current().gather("children", [work.using(delay=3600).bind(n) for n in range(5)])

    monkeypatch.setattr(transition, "MAX_BATCH_ROWS", 2)
    handle, events = parent.enqueue(), []
    drain(app, skip_waits=False)
    child_ids = [child.id for child in wait_for_children(app, handle, 5)]
    app.on("cancelled")(events.append)
    assert app.inspector.delete(id=handle.id) == 1
    assert sorted(event.id for event in events) == child_ids


@pytest.mark.parametrize(
    ("condition", "expected_state"),
    [("NEW.state = 'completed'", "archived"), ("OLD.state = 'active'", "active")],
)
def test_consumer_raises_if_its_completion_is_refused(app, sql, work, condition, expected_state):
    handle = work.enqueue()
    create_trigger(sql, "UPDATE", condition)
    with app.consumer() as consumer:
        [delivery] = consumer.claim()
        with pytest.raises(InvalidValue, match="refused by the test"):
            delivery.complete(1)
    assert handle.info().state == expected_state


def test_drain_on_the_connection_of_a_test_skips_refused_rows(app, sql, work):
    handles = [work.enqueue(n) for n in range(3)]
    create_trigger(sql, "UPDATE", f"OLD.id = {handles[0].id}")
    create_trigger(sql, "UPDATE", f"OLD.id = {handles[1].id} AND NEW.state = 'completed'")
    with psycopg.connect(app.conninfo) as connection:
        drain(app, connection, raise_errors=False)
    assert [handle.info().state for handle in handles] == ["pending", "archived", "completed"]


def test_dead_letters_are_inserted_in_batches_bounded_in_bytes(app, monkeypatch):
    @app.task(name="notify")
    def notify(letter: DeadLetter) -> None: ...

    @app.task(name="upload", dead_letter=notify)
    def upload(body: str) -> None: ...

    batch_sizes, insert_tasks = [], dead_letters.insert_tasks

    def record_batch(tx, entries):
        batch_sizes.append(len(entries))
        return insert_tasks(tx, entries)

    monkeypatch.setattr(dead_letters, "insert_tasks", record_batch)
    app.enqueue_many(upload.bind("x" * (MAX_BATCH_BYTES // 2)) for _ in range(5))
    assert app.inspector.archive(name="upload") == app.inspector.count(name="notify") == 5
    assert batch_sizes == [2, 2, 1]


@pytest.mark.parametrize(
    ("value", "expected_args"),
    [
        ("1e999", None),
        ("9" * 5000, None),
        (r'"\u0000"', None),
        (r'"\ud800"', {}),
        ("[" * 5000 + "]" * 5000, None),
        (f'"{"x" * (8 * 2**20 - 30)}"', {"n": 1, "value": "x" * (8 * 2**20 - 30)}),
        (f'"{"x" * 9 * 2**20}"', {}),
    ],
    ids=["infinite", "long integer", "NUL", "surrogate", "deep", "at the limit", "above the limit"],
)
def test_dead_letter_is_delivered_for_arguments_that_do_not_decode(app, sql, value, expected_args):
    letters = []

    @app.task(max_attempts=1)
    def notify(letter: DeadLetter) -> None:
        letters.append(letter)

    @app.task(max_attempts=1, dead_letter=notify)
    def convert(n: int, value: float) -> None: ...

    handle, args = convert.enqueue(1, 1), f'{{"n": 1, "value": {value}}}'
    sql("UPDATE {schema}.tasks SET args = %s, args_size = %s", [args, len(args)])
    run_burst_worker(app)
    [letter] = letters
    assert (letter.id, letter.reason) == (handle.id, "bad_arguments")
    if expected_args is None:
        assert letter.args["n"] == 1
        assert letter.args["value"].startswith("<not decodable: ")
    else:
        assert letter.args == expected_args


@pytest.mark.parametrize(
    ("job", "old_state"),
    [("promotion", "scheduled"), ("claim", "pending"), ("outcome write", "active")],
)
def test_trigger_that_returns_null_counts_as_a_refusal(app, sql, work, job, old_state):
    skipped, others = enqueue_around(work, delay=0.01, unique=True)
    condition = f"OLD.id = {skipped.id} AND OLD.state = '{old_state}'"
    drop_trigger = create_trigger(sql, "UPDATE", condition, "RETURN NULL")
    with app.worker(concurrency=1):
        assert [handle.result(20) for handle in others] == [0, 2, 3]
        wait_until(lambda: list_problems(app))
        [problem] = list_problems(app)
        assert f"{job} of task {skipped.id} " in problem
        assert "returned NULL" in problem
        assert not work.using(unique=True).enqueue(1).created
        drop_trigger()
        assert wait_for_state(skipped, "completed").deliveries == 1


def test_trigger_that_skips_a_deletion_keeps_the_steps_of_its_task(app, sql):
    app.configure(retention=Retention(completed=1))
    handle = app.task(name="job")(lambda: current().step("one", int)).enqueue()
    drain(app)
    create_trigger(sql, "DELETE", "true", "RETURN NULL")
    advance(app, 2)
    app.inspector.maintain()
    assert len(handle.info().steps) == 1
    assert f"pruning of task {handle.id} " in list_problems(app)[0]
