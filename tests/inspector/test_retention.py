"""Apps that share a schema: a task follows the retention of the apps that declare its name."""

from datetime import timedelta

import pytest

from pgtasks import App, Retention
from pgtasks.testing import advance
from tests.support.running import run_burst_worker
from tests.support.waiting import wait_until

UNBOUNDED = Retention(completed=None, archived=None)
ONE_HOUR = Retention(completed=3600, archived=3600)
ONE_WEEK = Retention(completed=timedelta(weeks=1))


@pytest.fixture
def create_app(url, schema):
    apps = []

    def create(retention, *names, aliases=()):
        apps.append(app := App(url, schema=schema, retention=retention))
        for name in names:
            app.task(name=name, aliases=aliases)(lambda: None)
        return app

    yield create
    for app in apps:
        app.close()


@pytest.mark.parametrize("state", ["completed", "archived", "cancelled"])
def test_a_stopped_app_keeps_its_names_and_aliases(create_app, seed, list_task_ids, state):
    run_burst_worker(create_app(UNBOUNDED, "audit", aliases=["old_audit"]))
    retained_ids = [
        seed(1, state, name=name, age="1 year")[0] for name in ("audit", "old_audit", "undeclared")
    ]
    seed(1, state, name="mail", age="1 year")
    advance(mail := create_app(Retention(), "mail"), timedelta(days=365))
    mail.inspector.maintain()
    assert list_task_ids() == retained_ids


def test_one_app_prunes_for_another_and_undeclared_names_follow_the_longest(
    create_app, seed, list_task_ids
):
    run_burst_worker(create_app(ONE_HOUR, "mail"))
    run_burst_worker(create_app(ONE_WEEK, "audit"))
    seed(1, "completed", name="undeclared", age="8 days")
    retained_ids = seed(1, "completed", name="undeclared", age="6 days")
    seed(1, "completed", name="mail", age="2 h")
    create_app(Retention(), "report").inspector.maintain()
    assert list_task_ids() == retained_ids


def test_a_shared_name_follows_the_longer_retention_until_that_app_is_down_for_a_week(
    create_app, seed, list_task_ids
):
    run_burst_worker(create_app(UNBOUNDED, "shared", "audit"))
    shared_id, audit_id = (seed(1, "completed", name=n, age="2 h")[0] for n in ("shared", "audit"))
    mail = create_app(ONE_HOUR, "shared", "mail")
    mail.inspector.maintain()
    assert list_task_ids() == [shared_id, audit_id]
    advance(mail, timedelta(days=8))
    mail.inspector.maintain()
    assert list_task_ids() == [audit_id]


def test_a_shorter_retention_applies_once_the_old_workers_have_exited(
    create_app, seed, list_task_ids, sql
):
    retained_ids = seed(1, "completed", age="2 h")
    new_release = create_app(ONE_HOUR, "job", "added")
    with create_app(ONE_WEEK, "job").worker():
        wait_until(lambda: sql("TABLE {schema}.retentions") and new_release.inspector.workers())
        new_release.inspector.maintain()
        assert list_task_ids() == retained_ids
    new_release.inspector.maintain()
    assert list_task_ids() == []
    assert sql("SELECT names FROM {schema}.retentions") == [(["added", "job"],)]


def test_a_longer_retention_applies_at_once_and_survives_an_old_workers_restart(
    create_app, seed, list_task_ids, sql
):
    run_burst_worker(old_release := create_app(ONE_HOUR, "job"))
    with create_app(UNBOUNDED, "job").worker():
        wait_until(lambda: sql("SELECT FROM {schema}.retentions WHERE completed = 'Infinity'"))
        wait_until(old_release.inspector.workers)
        retained_ids = seed(1, "completed", age="2 h")
        run_burst_worker(old_release)
        old_release.inspector.maintain()
    assert list_task_ids() == retained_ids


def test_a_removed_task_keeps_its_retention_and_does_not_delay_a_shorter_one(
    create_app, seed, list_task_ids
):
    run_burst_worker(create_app(ONE_WEEK, "job", "removed"))
    run_burst_worker(create_app(ONE_WEEK, "job"))
    retained_ids = seed(1, "completed", name="removed", age="2 h")
    seed(1, "completed", age="2 h")
    create_app(ONE_HOUR, "job").inspector.maintain()
    assert list_task_ids() == retained_ids


def test_a_cap_neither_counts_nor_evicts_another_apps_tasks(create_app, seed, list_task_ids):
    run_burst_worker(create_app(UNBOUNDED, "audit"))
    run_burst_worker(create_app(Retention(max_completed=3), "report"))
    retained_ids = seed(2, "completed", name="audit") + seed(4, "completed", name="report")[1:]
    retained_ids += seed(2, "completed", name="a")[1:] + seed(1, "completed", name="b")
    retained_ids += seed(5, "completed", name="audit")
    create_app(Retention(max_completed=2), "a", "b").inspector.maintain()
    assert list_task_ids() == retained_ids


def test_the_names_of_a_worker_that_has_recorded_nothing_are_kept(
    create_app, seed, list_task_ids, sql
):
    sql(
        "INSERT INTO {schema}.workers (id, host, pid, concurrency, status, lease, names, "
        "schedules, schedules_digest) VALUES (1, '', 1, 1, 'running', '1 h', '{audit}', '{}', '')"
    )
    retained_ids = seed(1, "completed", name="audit", age="2 h")
    create_app(ONE_HOUR, "mail").inspector.maintain()
    assert list_task_ids() == retained_ids


def test_a_consumer_with_zero_retention_keeps_another_apps_tasks(create_app):
    run_burst_worker(audit := create_app(UNBOUNDED, "audit"))
    handle = audit.call("audit").enqueue()
    consumer_app = create_app(Retention(completed=0))
    with consumer_app.consumer("default") as consumer:
        consumer.claim()[0].complete()
    consumer_app.inspector.maintain()
    assert handle.info().state == "completed"


def test_the_retention_of_a_stopped_consumer_is_on_record(app, create_app, seed, list_task_ids):
    with app.consumer("external") as consumer:
        consumer.claim()
    seed(1, "completed", queue="external", age="25 h")
    retained_ids = seed(1, "completed", queue="external", age="23 h")
    create_app(ONE_HOUR, "mail").inspector.maintain()
    assert list_task_ids() == retained_ids
