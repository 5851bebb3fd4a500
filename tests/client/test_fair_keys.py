"""How a task gets its fair key, and how operators see keys and weights."""

import pytest

import pgtasks
from pgtasks import InvalidOption, testing
from tests.support.fairness import declare_job, enqueue_backlogs


@pytest.fixture
def job(app):
    return declare_job(app, [])


def get_keys(handles):
    return [handle.info().fair_key for handle in handles]


def test_a_declared_key_is_a_template_and_an_override_is_literal(job):
    calls = [job, job.using(fair_key="{tenant}"), job.using(fair_key=None), job.using(delay=60)]

    assert get_keys(call.enqueue("acme") for call in calls) == ["acme", "{tenant}", None, "acme"]


def test_calls_by_name_and_from_sql_get_the_declared_key(app, sql, job):
    handles = [
        app.call("job", tenant="acme").enqueue(),
        app.call("job", tenant="acme").using(fair_key="explicit").enqueue(),
        app.call("job", tenant="acme").using(fair_key=None).enqueue(),
        app.call("job").enqueue(),
    ]
    [(id,)] = sql("""SELECT {schema}.enqueue('job', '{"tenant": "from sql"}')""")
    testing.drain(app, raise_errors=False)

    assert get_keys(handles) == ["acme", "explicit", None, "{tenant}"]
    assert app.inspector.get(id).fair_key == "from sql"


def test_a_consumer_uses_the_key_of_a_call_by_name(app):
    app.enqueue_many([app.call("job", key=k).using(fair_key=k) for k in "aaaaaabb"])
    with app.consumer() as consumer:
        assert sorted(delivery.args["key"] for delivery in consumer.claim(4)) == list("aabb")


def test_children_inherit_the_key_unless_they_have_one(app, job):
    @app.task(name="leaf")
    def leaf() -> None: ...

    @app.task(name="branch")
    def branch() -> None:
        pgtasks.current().gather("leaves", [leaf.bind(), app.call("leaf")])

    @app.task(name="root", fair_key="acme")
    def root() -> None:
        calls = [branch.bind(), job.bind("typed"), app.call("job", tenant="by name")]
        pgtasks.current().gather("children", calls)

    root.enqueue()

    assert sorted((info.name, info.fair_key) for info in testing.drain(app)) == [
        ("branch", "acme"),
        ("job", "by name"),
        ("job", "typed"),
        ("leaf", "acme"),
        ("leaf", "acme"),
        ("root", "acme"),
    ]


@pytest.mark.parametrize("key", ["ünïcode, 100%", "~", "x" * 5000, "line\nbreak"])
def test_any_key_can_be_filtered_and_weighted(app, job, key):
    enqueue_backlogs(app, job, **{key: 8, "other": 8})
    [stored_key] = {task.fair_key for task in app.inspector.tasks(fair_key=key)}
    app.inspector.set_fair_weight(key, 3)

    assert app.inspector.count(fair_key=[stored_key, "unused"]) == 8
    assert app.inspector.list_fair_weights() == {stored_key: 3}
    with app.consumer() as consumer:
        assert [delivery.args["tenant"] for delivery in consumer.claim(8)].count(key) == 6


def test_the_default_weight_is_not_stored(app):
    for key, weight in [("b", 2), ("a", 0.5), ("c", 5), ("b", 7), ("c", 1)]:
        app.inspector.set_fair_weight(key, weight)

    assert list(app.inspector.list_fair_weights().items()) == [("a", 0.5), ("b", 7)]


@pytest.mark.parametrize("weight", [0, -1, 1001, float("nan"), True, "3", None])
def test_an_invalid_weight_is_refused(weight):
    with pytest.raises(InvalidOption, match=r"weight must be a number from 0\.001 to 1000"):
        pgtasks.App("postgresql:///unused").inspector.set_fair_weight("acme", weight)


def test_an_invalid_key_is_refused(app, job):
    with pytest.raises(InvalidOption, match=r"fair_key '\{typo\}' uses"):
        app.task(fair_key="{typo}")(lambda tenant: None)
    with pytest.raises(InvalidOption, match="fair_key must be text"):
        job.using(fair_key=" ")
    with pytest.raises(InvalidOption, match="key must be text"):
        app.inspector.set_fair_weight(None, 2)


def test_the_oldest_wait_covers_every_key(app, sql, job):
    handles = [job.enqueue(tenant) for tenant in "abc"]
    sql("UPDATE {schema}.tasks SET run_at = run_at - interval '1 h' WHERE id = %s", [handles[1].id])

    assert app.inspector.queue("default").oldest_pending_wait >= 3600
