from collections import Counter
from datetime import timedelta

import psycopg
import pytest

import pgtasks
from pgtasks import App, Constant, Event, InvalidOption, Retention, testing
from tests.support.commands import Project
from tests.support.running import run_burst_worker
from tests.support.waiting import wait_until

KINDS = ("completed", "retry", "rescued", "archived", "cancelled")


def subscribe_recorder(app, *kinds, name="record", **options):
    events = []

    @app.subscribe(*kinds, name=name, **options)
    def record(event: Event) -> None:
        events.append(event)

    return events


def list_changes(events):
    return sorted((event.id, event.kind) for event in events)


@pytest.fixture
def create_app(url, schema):
    """Return a function that creates another app in the schema, with no-op tasks of these names."""
    apps = []

    def create(*names):
        apps.append(app := App(url, schema=schema))
        for name in names:
            app.task(name=name)(lambda: None)
        return app

    yield create
    for app in apps:
        app.close()


def test_a_subscriber_gets_one_task_for_each_change(app, sql):
    events = subscribe_recorder(app, *KINDS)

    @app.task(name="charge", max_attempts=2, backoff=Constant(0))
    def charge(mode: str) -> None:
        if mode == "fail":
            raise ValueError("declined\0" + "é" * 100_000)
        if mode == "transaction":
            with psycopg.connect(app.conninfo) as connection:
                pgtasks.current().complete(connection)

    plain, failing, transactional = (charge.enqueue(m) for m in ("plain", "fail", "transaction"))
    expired = charge.using(deadline=timedelta(milliseconds=1)).enqueue("plain")
    orphaned = charge.enqueue("plain")
    sql(f"""UPDATE {{schema}}.tasks SET state = 'active', token = 1, worker_id = 1, attempt = 1,
        deliveries = 1, started_at = now() WHERE id = {orphaned.id}""")
    with app.worker(), app.worker():
        wait_until(lambda: len(events) >= 7)
    run_burst_worker(app)

    assert list_changes(events) == [
        (plain.id, "completed"),
        (failing.id, "archived"),
        (failing.id, "retry"),
        (transactional.id, "completed"),
        (expired.id, "archived"),
        (orphaned.id, "completed"),
        (orphaned.id, "rescued"),
    ]
    assert app.inspector.count(name="record") == 7
    [archived] = [event for event in events if (event.id, event.kind) == (failing.id, "archived")]
    assert (archived.name, archived.attempt, archived.reason) == ("charge", 2, "error")
    assert archived.error == failing.info().errors[-1]
    assert sql("SELECT max(args_size) < 32768 FROM {schema}.tasks") == [(True,)]


def test_changes_by_the_cli_and_another_app_reach_an_app_that_is_down(app, create_app, tmp_path):
    events = subscribe_recorder(app, "completed", "archived", "cancelled", queue="events")
    run_burst_worker(app)
    other = create_app("report")
    other.configure(retention=Retention(completed=0))
    archived, cancelled, deleted = other.enqueue_many([other.call("report").using(delay=60)] * 3)
    completed = other.call("report").enqueue()

    with Project(tmp_path) as project:
        for action, handle in [("archive", archived), ("cancel", cancelled)]:
            arguments = ("task", action, handle.id, "--schema", app.schema)
            command = project.start(*arguments, PGTASKS_DATABASE_URL=app.conninfo)
            assert command.wait() == 0, command.output
    other.inspector.delete(id=deleted.id)
    run_burst_worker(other)
    run_burst_worker(app, "events")

    assert list_changes(events) == [
        (archived.id, "archived"),
        (cancelled.id, "cancelled"),
        (completed.id, "completed"),
    ]


def test_a_change_that_rolls_back_enqueues_nothing(app, sql):
    subscribe_recorder(app, "cancelled")
    handle = app.call("report").enqueue()
    sql("ALTER TABLE {schema}.tasks ADD CHECK (name <> 'record')")
    with pytest.raises(psycopg.IntegrityError):
        handle.cancel()
    assert (handle.info().state, app.inspector.count()) == ("pending", 1)


def test_names_select_tasks_by_object_name_and_pattern(create_app):
    names = ["mail.send", "mail.retry", "mailxsend", "a_b", "axb", "100%", "1000"]
    app = create_app(*names)
    invoice = app.task(name="invoice", aliases=["bill"])(lambda: None)
    events = subscribe_recorder(app, "completed", names=["mail.*", "a_b", "100%", invoice])
    single_events = subscribe_recorder(app, "completed", name="single", names="axb")
    app.enqueue_many([*map(app.call, names), invoice.bind()])
    testing.drain(app)

    expected_names = ["100%", "a_b", "invoice", "mail.retry", "mail.send"]
    assert sorted(event.name for event in events) == expected_names
    assert [event.name for event in single_events] == ["axb"]


def test_subscribers_and_their_children_cause_no_events(create_app):
    app = create_app("report", "notify")
    events = subscribe_recorder(app, *KINDS)

    @app.subscribe("completed", name="escalate", max_attempts=2, lane="task:{event.id}")
    async def escalate(event):
        pgtasks.current().child("notify", app.call("notify"))
        raise ValueError(event.kind)

    handle = app.call("report").enqueue()
    infos = testing.drain(app, raise_errors=False)

    assert list_changes(events) == [(handle.id, "completed")]
    assert Counter(info.name for info in infos) == dict.fromkeys(
        ["report", "record", "escalate", "notify"], 1
    )
    [escalation] = app.inspector.tasks(name="escalate")
    assert (escalation.attempt, escalation.gates) == (2, [f"lane:task:{handle.id}"])
    assert escalation.errors[-1].message == "completed"


def test_a_cancel_in_the_declaring_process_needs_no_earlier_worker(app):
    events = subscribe_recorder(app, "cancelled")
    handle = app.call("report").enqueue()
    handle.cancel()
    with psycopg.connect(app.conninfo) as connection:
        testing.drain(app, connection)
    assert list_changes(events) == [(handle.id, "cancelled")]


def test_a_replaced_duplicate_is_not_a_cancellation(app):
    events = subscribe_recorder(app, "cancelled", "completed")
    save = app.task(name="save", unique=True, debounce=1)(lambda: None)
    _, last = save.enqueue(), save.enqueue()
    testing.drain(app)
    assert list_changes(events) == [(last.id, "completed")]


def test_a_dropped_subscription_is_deleted_once_the_old_release_has_stopped(create_app):
    old, new = create_app("report", "legacy"), create_app("report", "export")
    subscribe_recorder(old, "completed")
    with old.worker():
        wait_until(old.inspector.list_subscribers)
        run_burst_worker(new)
        assert new.inspector.list_subscribers() == ["record"]
    run_burst_worker(create_app("unrelated"))
    assert new.inspector.list_subscribers() == ["record"]

    new.call("report").enqueue()
    run_burst_worker(new)
    assert (new.inspector.list_subscribers(), new.inspector.count(name="record")) == ([], 0)


def test_an_old_release_keeps_a_new_subscription_for_an_hour(create_app, monkeypatch):
    monkeypatch.setattr("pgtasks.runtime.maintenance._SUBSCRIPTION_INTERVAL", 0.01)
    old, new = create_app("report"), create_app("report")
    subscribe_recorder(new, "completed")
    with old.worker():
        old.call("report").enqueue().result(20)
        run_burst_worker(new)
        for expected_count in range(1, 11):
            old.call("report").enqueue().result(20)
            assert old.inspector.count(name="record") == expected_count
        testing.advance(old, 3601)
        wait_until(lambda: not old.inspector.list_subscribers())


@pytest.mark.parametrize("options", [{}, {"name": "renamed", "aliases": ["record"]}])
def test_two_releases_of_a_subscriber_share_one_task(create_app, options):
    old, new = create_app("report"), create_app("report")
    old_events = subscribe_recorder(old, "completed")
    new_events = subscribe_recorder(new, "completed", "archived", **options)
    with old.worker():
        wait_until(old.inspector.list_subscribers)
        run_burst_worker(new)
        old.call("report").enqueue().result(20)
    run_burst_worker(new)
    assert (len(old_events + new_events), old.inspector.count()) == (1, 2)


def test_an_operator_deletes_the_subscriber_of_a_retired_app(app, create_app):
    subscribe_recorder(app, "cancelled")
    run_burst_worker(app)
    other = create_app()
    assert [other.inspector.delete_subscriber("record") for _ in range(2)] == [True, False]
    other.call("report").enqueue().cancel()
    assert other.inspector.count() == 1


@pytest.mark.parametrize(
    ("expected_message", "declare"),
    [
        ("not 'started'", lambda app: app.subscribe("started")),
        ("not none", lambda app: app.subscribe()),
        ("not <built-in function print>", lambda app: app.subscribe(print)),
        ("names is empty", lambda app: app.subscribe("retry", names=[])),
        ("each of names .* not 7", lambda app: app.subscribe("retry", names=7)),
        ("must take one Event", lambda app: app.subscribe("retry")(lambda: None)),
    ],
)
def test_an_invalid_subscription_is_refused(expected_message, declare):
    with pytest.raises(InvalidOption, match=expected_message):
        declare(App())
