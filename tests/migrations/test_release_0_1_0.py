"""A database that pgtasks 0.1.0 wrote migrates to head, and its work runs to the right result.

release_0_1_0/create_dump.py shows how each labelled task was stored.
"""

import json
from contextlib import closing
from datetime import timedelta
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

import psycopg
import pytest

from pgtasks import App, PgtasksError, Retention, TaskFailed
from pgtasks.migrations import migrate
from pgtasks.migrations.script import downgrade_statements
from pgtasks.testing import advance, drain
from tests.migrations.release_0_1_0 import shop
from tests.migrations.release_0_1_0.shop import ORDER, app, echo_order, remind
from tests.support.databases import query_column
from tests.support.running import run_burst_worker
from tests.support.waiting import wait_until

DUMP = Path(shop.__file__).with_name("dump.sql")
HOUR = 3600
FINGERPRINTS = "SELECT name, fingerprint, superseded FROM pgtasks.schedules ORDER BY name"


def shift_stored_times(connection):
    """Make the dump one to two minutes old, so that its worker's lease has expired.

    The offset is whole minutes, which keeps cron ticks and history rows on minute boundaries.
    """
    [offset] = connection.execute("""
        SELECT extract(epoch FROM date_trunc('minute', now() - dumped_at))::bigint - 60
        FROM public.dump_info
    """).fetchone()
    for table, column in connection.execute("""
        SELECT table_name, column_name FROM information_schema.columns
        WHERE table_schema = 'pgtasks' AND data_type = 'timestamp with time zone'
    """):
        connection.execute(
            f"UPDATE pgtasks.{table} SET {column} = {column} + %s * interval '1 s'", [offset]
        )
    connection.execute("""
        UPDATE pgtasks.history SET starts_at = (
            SELECT date_trunc('day', min(starts_at), 'UTC') FROM pgtasks.history
            WHERE period = 'minute'
        ) WHERE period = 'day'
    """)
    for key, text in connection.execute("SELECT key, ledger FROM pgtasks.gates"):
        state = json.loads(text)
        for task_id in state.get("holders", ()):
            state["holders"][task_id] += offset
        for rate_window_entry in state.get("spent", ()):
            rate_window_entry[0] += offset
        if "alarm" in state:
            state["alarm"] += offset
        connection.execute(
            "UPDATE pgtasks.gates SET ledger = %s WHERE key = %s", [json.dumps(state), key]
        )


@pytest.fixture
def ids(empty_database):
    """Load and migrate the dump, point `shop.app` at it, and return the task id of each label."""
    with psycopg.connect(empty_database) as connection:
        connection.execute(DUMP.read_text(encoding="utf-8"))
        shift_stored_times(connection)
        task_ids = dict(connection.execute("SELECT label, task_id FROM public.labels").fetchall())
    migrate(empty_database)
    app.configure(empty_database)
    shop.calls.clear()
    yield task_ids
    app.close()


def get_outcomes(ids, labels):
    """Return the state of each labelled task, with its reason or else its result."""
    tasks = {label: app.inspector.get(ids[label]) for label in labels}
    return {label: (task.state, task.reason or task.result) for label, task in tasks.items()}


def list_calls(prefix):
    return [label for label in shop.calls if label.startswith(prefix)]


def test_stored_tasks_results_and_history_are_readable(ids, empty_database):
    inspector = app.inspector
    states = {"scheduled", "retry", "pending", "blocked", "active"}
    states |= {"completed", "archived", "cancelled"}
    assert {task.state for task in inspector.tasks(limit=100)} == states
    assert echo_order.handle(ids["typed result"]).result(0) == ORDER
    with pytest.raises(TaskFailed, match="card declined"):
        shop.reject.handle(ids["archived"]).result(0)

    retrying = inspector.get(ids["resumed"])
    assert (retrying.metadata, retrying.progress) == ({"tenant": "acme"}, {"percent": 40})
    [error] = retrying.errors
    assert (error.class_name, error.message) == ("ConnectionError", "resumed: attempt 1")
    assert "raise ConnectionError" in error.traceback
    steps = inspector.get(ids["gathering"]).steps
    assert [step.key for step in steps] == ["load", "echo", "cool off", "pack"]
    assert len(inspector.tree(ids["gathering"]).children) == 4
    assert [queue.name for queue in inspector.queues() if queue.paused] == ["paused"]

    # A rescue would add the lost worker's attempts to the history.
    query_column(empty_database, "UPDATE pgtasks.workers SET lease = '1 hour'")
    inspector.maintain()
    for points in (inspector.history("default"), inspector.history_by_minute("default")):
        assert sum(point.failed for point in points) == 7
        assert any(point.run for point in points)
    assert sum(point.processed for point in inspector.history("lost")) == 1


def test_stored_keys_refuse_duplicates_until_they_expire(ids):
    duplicates = {
        "unique": remind.enqueue("unique", "duplicate"),
        "unique arguments": echo_order.using(unique=True).enqueue(ORDER),
        "unique ttl": remind.enqueue("ttl", "duplicate"),
        "throttled": remind.using(throttle=HOUR).enqueue("throttled", "duplicate"),
    }
    for label, handle in duplicates.items():
        assert (handle.id, handle.created) == (ids[label], False), label

    remind.using(debounce=1).enqueue("debounced", "second")
    advance(app, HOUR)
    assert remind.enqueue("ttl", "new").created
    drain(app, queues="mail")
    for label in ("debounced", "replaced", "replacement"):
        assert remind.handle(ids[label]).result(0) == "second", label

    assert remind.using(throttle=HOUR).enqueue("throttled", "new").created


def test_the_tasks_of_a_lost_worker_are_rescued(ids):
    expected = {
        "lost": ("completed", "lost"),
        "lost once": ("archived", "lost"),
        "cancelling": ("cancelled", "cancelled"),
        "completing": ("completed", "5.00"),
    }
    bank_labels = [f"bank {number}" for number in (1, 2, 3, 4)]
    expected |= {label: ("completed", label) for label in bank_labels}
    assert app.inspector.count(state="active") == 6
    with app.worker("lost", lease=2):
        wait_until(lambda: all(app.inspector.get(ids[label]).finished for label in expected))
    assert get_outcomes(ids, expected) == expected
    assert sorted(shop.calls) == [*bank_labels, "lost"]
    assert shop.complete_in_transaction.handle(ids["completing"]).result(0) == Decimal("5.00")


def test_waiting_tasks_run_with_their_stored_options(ids):
    inspector = app.inspector
    run_burst_worker(app)
    expected = {
        "timeout": ("archived", "timeout"),
        "stalled": ("archived", "stalled"),
        "by name": ("completed", "first"),
        "from sql": ("completed", "first"),
        "gathering": (
            "completed",
            ["gathering: first parcel", "skip_retry", "gathering: last parcel", "gathering: ship"],
        ),
        "delayed": ("scheduled", None),
        "sleeping": ("scheduled", None),
        "debounced": ("scheduled", None),
        "lane 2": ("blocked", None),
        "rate 3": ("blocked", None),
        "high priority": ("pending", None),
    }
    assert get_outcomes(ids, expected) == expected
    assert echo_order.handle(ids["typed arguments"]).result(0) == ORDER
    assert list_calls("gathering") == ["gathering: last parcel", "gathering: ship"]
    assert "not retained" in shop.calls
    assert inspector.get(ids["not retained"]) is None
    from_sql = inspector.get(ids["from sql"])
    assert (from_sql.queue, from_sql.priority) == ("mail", 7)

    advance(app, HOUR + 60)
    run_burst_worker(app)
    for label, hours in {"constant": 1, "linear": 2, "exponential": 1.5}.items():
        task = inspector.get(ids[label])
        assert (task.attempt, task.run_at - task.updated_at) == (2, timedelta(hours=hours)), label
    assert (inspector.get(ids["deferred"]).defers, inspector.get(ids["deferred"]).attempt) == (2, 0)

    inspector.resume("paused")
    drain(app, raise_errors=False)
    expected = {
        "resumed": ("completed", {"state": {"attempts": 2}, "metadata": {"tenant": "acme"}}),
        "constant": ("archived", "error"),
        "deferred": ("archived", "max_defers"),
        "expiring": ("archived", "expired"),
        "delayed": ("completed", "delayed"),
        "rate 3": ("completed", "rate 3"),
        "sleeping": (
            "completed",
            ["sleeping: first parcel", "skip_retry", "sleeping: last parcel", "sleeping: ship"],
        ),
    }
    assert get_outcomes(ids, expected) == expected
    assert "sleeping: load" not in shop.calls
    assert list_calls("lane") == ["lane 1", "lane 2", "lane 3"]
    assert list_calls(("high", "low")) == ["high priority", "low priority"]
    assert len(shop.calls) == len(set(shop.calls))
    assert dict(task.result for task in inspector.tasks(name="report_failure")) == {
        ids["archived"]: "skip_retry",
        ids["expiring"]: "expired",
        **{ids[label]: "error" for label in ("constant", "linear", "exponential")},
    }


def test_an_unresolved_call_by_name_is_dropped_as_a_duplicate(ids):
    app.inspector.pause("mail")  # keeps the holder of the key unfinished
    run_burst_worker(app, "default,mail")
    assert remind.handle(ids["duplicate by name"]).info().id == ids["unique"]


def test_a_stored_retention_outlasts_the_default(ids):
    advance(app, timedelta(days=399))
    app.inspector.maintain()
    assert app.inspector.get(ids["typed result"]) is None
    assert app.inspector.get(ids["retained"]).result == "retained"


def test_an_app_that_starts_first_prunes_no_task_of_another_for_90_days(ids, empty_database):
    query_column(empty_database, "DELETE FROM pgtasks.workers")
    with closing(App(empty_database, retention=Retention(completed=0, archived=0))) as other:
        other.task(name="other")(lambda: None)
        advance(other, timedelta(days=89))
        other.inspector.maintain()
        assert all(app.inspector.get(ids[label]) for label in ("typed result", "archived"))
        advance(other, timedelta(days=2))
        other.inspector.maintain()
    assert app.inspector.get(ids["typed result"]) is None


def test_a_consumer_prunes_its_queues_right_after_the_migration(ids, empty_database):
    query_column(empty_database, "DELETE FROM pgtasks.workers")
    with closing(App(empty_database, retention=Retention(completed=0))) as other:
        with other.consumer("default"):
            wait_until(lambda: app.inspector.get(ids["typed result"]) is None)


def test_schedules_keep_their_fingerprints_state_and_history(ids, empty_database):
    inspector = app.inspector
    with psycopg.connect(empty_database, autocommit=True) as connection:
        fingerprints = connection.execute(FINGERPRINTS).fetchall()
        next_run_at = inspector.schedule("declared every").next_run_at
        run_burst_worker(app, "default,warehouse")
        assert connection.execute(FINGERPRINTS).fetchall() == fingerprints
    assert inspector.schedule("declared every").next_run_at == next_run_at
    assert [(s.error, s.orphaned) for s in inspector.schedules()] == [(None, False)] * 7

    advance(app, HOUR + 1)
    run_burst_worker(app, "default,warehouse")
    for name in ("declared every", "declared after", "stored every", "stored after"):
        runs = sorted(inspector.schedule_history(name), key=lambda run: run.number)
        assert [inspector.get(run.task_id).result for run in runs] == [1, 2], name
    cursors = [task.result for task in inspector.tasks(schedule="declared cron", state="completed")]
    assert cursors[-2:] == [2, 1]

    paused = {s.name: s.runs for s in inspector.schedules() if s.paused}
    assert paused == {"declared paused": 0, "stored cron": 0}
    inspector.resume_schedule("stored cron")
    tick = inspector.next_runs("stored cron", 2)[-1].astimezone(ZoneInfo("Asia/Tokyo"))
    assert (tick.hour, tick.minute) == (8, 30)
    handle = echo_order.handle(inspector.trigger_schedule("stored cron"))
    run_burst_worker(app, "default")
    assert handle.result(0) == ORDER


def test_holders_and_spent_rate_survive_a_downgrade_and_another_upgrade(ids, empty_database):
    def read_admission_state():
        holders = "SELECT key || task_id FROM pgtasks.key_holders ORDER BY 1"
        limits = """SELECT (key, concurrency, rate, per, held_cost, rate_window[1][2])::text
            FROM pgtasks.gates ORDER BY 1"""
        return query_column(empty_database, holders), query_column(empty_database, limits)

    holders = [("lane:account", "lane 1"), ("limit:bank", "bank 1"), ("limit:bank", "bank 2")]
    expected = (
        [f"{key}{ids[label]}" for key, label in holders],
        ["(limit:api,,2,3600,0,2)", "(limit:bank,2,,1,2,)"],
    )
    assert read_admission_state() == expected
    with psycopg.connect(empty_database, autocommit=True) as connection:
        for statement in downgrade_statements(to="0001"):
            connection.execute(statement)
        connection.execute("UPDATE pgtasks.workers SET lease = '1 hour'")
        with pytest.raises(PgtasksError, match="0.1.0 hold a lease .* stop them"):
            migrate(empty_database)
        connection.execute("DELETE FROM pgtasks.workers")
    migrate(empty_database)
    assert read_admission_state() == expected
