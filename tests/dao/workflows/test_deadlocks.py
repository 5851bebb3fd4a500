"""Deadlock resolution archives one parent in each wait-for cycle, and the others continue."""

import threading
import time

import pytest

from pgtasks import current
from pgtasks.dao.tasks.transition import apply_transitions
from pgtasks.dao.workflows.deadlocks import find_cycles
from pgtasks.runtime.maintenance import Maintenance
from pgtasks.testing import advance, drain
from tests.support.flow import TIMEOUT_SECONDS, list_nonempty_tables, run_workers
from tests.support.running import run_burst_worker
from tests.support.waiting import wait_until


@pytest.fixture
def bind_chain(app):
    """Return a function that binds a task with the first options, its child with the next, etc."""

    @app.task(name="member")
    def member(descendant_options: list[dict], width: int) -> None:
        if descendant_options:
            current().gather("children", [bind_chain(*descendant_options)] * width)

    def bind_chain(options, *descendant_options, width=1):
        return member.using(**options).bind(list(descendant_options), width)

    return bind_chain


def get_workflow_errors(app):
    assert app.inspector.count(state=["blocked", "pending", "scheduled"]) == 0
    return {task.id: task.errors[-1].message for task in app.inspector.tasks(reason="workflow")}


def build_lane_options(*names):
    return [{"lane": name} if name else {} for name in names]


def test_a_child_in_its_parents_lane_is_never_created(app, bind_chain):
    parent = bind_chain(*build_lane_options("a", "a")).enqueue()
    run_burst_worker(app)
    assert f"needs 'lane:a', which task {parent.id} holds" in get_workflow_errors(app)[parent.id]
    assert app.inspector.count() == 1


@pytest.mark.parametrize(
    "lane_chains",
    [
        [("a", None, "a")],
        [("a", "b"), ("b", "a")],
        [("a", None, "b"), ("b", "c"), ("c", None, None, "a")],
    ],
)
def test_the_newest_parent_in_a_cycle_of_lanes_is_archived(app, sql, bind_chain, lane_chains):
    *older, newest = app.enqueue_many(
        bind_chain(*build_lane_options(*names), width=3) for names in lane_chains
    )
    run_burst_worker(app)
    [(id, message)] = get_workflow_errors(app).items()
    assert id == newest.id
    assert all(f"needs 'lane:{names[0]}'" in message for names in lane_chains)
    assert all(handle.info().state == "completed" for handle in older)
    assert list_nonempty_tables(sql, ["gates", "key_holders", "knocks"]) == []


@pytest.mark.parametrize("committed", [True, False])
def test_a_burst_goes_on_when_its_cleanup_resolves_a_deadlock(
    app, bind_chain, monkeypatch, committed
):
    resolve_deadlocks, apply, applied = (
        Maintenance.resolve_deadlocks,
        apply_transitions,
        threading.Event(),
    )

    def apply_slowly(tx, *args, **options):
        transitions = apply(tx, *args, **options)
        if threading.current_thread().name == "rival":
            applied.set()
            time.sleep(0.3)
        return transitions

    def resolve_after_other_thread(maintenance):
        if threading.current_thread().name == "pgtasks-claimer" and not applied.is_set():
            rival = threading.Thread(target=resolve_deadlocks, args=[maintenance], name="rival")
            rival.start()
            wait_until(lambda: not rival.is_alive() or (applied.is_set() and not committed))
        return resolve_deadlocks(maintenance)

    monkeypatch.setattr("pgtasks.dao.workflows.deadlocks.apply_transitions", apply_slowly)
    monkeypatch.setattr(Maintenance, "resolve_deadlocks", resolve_after_other_thread)
    older, newest = app.enqueue_many(
        [bind_chain(*build_lane_options("a", "b")), bind_chain(*build_lane_options("b", "a"))]
    )
    run_burst_worker(app)
    assert get_workflow_errors(app).keys() == {newest.id}
    assert older.info().state == "completed"


def test_running_workers_also_resolve_the_cycles_of_tasks_queued_earlier_in_the_lanes(
    app, bind_chain
):
    calls = [
        bind_chain(*build_lane_options("a", "b")),
        *[bind_chain(*build_lane_options("b", "a"))] * 3,
    ]
    first, *competitors = app.enqueue_many(calls)
    with run_workers(app, 2):
        first.result(TIMEOUT_SECONDS)
    assert get_workflow_errors(app).keys() == {handle.id for handle in competitors}


def test_a_cycle_can_include_a_debounce_key(app, bind_chain):
    debounced = {"unique": "key", "debounce": 60}
    parent = bind_chain({"lane": "a"}, {"queue": "late"}, debounced).enqueue()
    holder = bind_chain(debounced | {"lane": "a"}).enqueue()
    drain(app, queues="default")
    assert holder.info().blocked_on == "lane:a"
    drain(app, raise_errors=False)
    assert "needs 'debounce:" in get_workflow_errors(app)[parent.id]
    assert holder.info().state == "completed"


@pytest.mark.parametrize("declared", [{"lane": "a"}, {"unique": True}])
def test_a_child_by_name_can_declare_the_key_that_its_parent_holds(app, declared):
    @app.task(name="again", **declared)
    def await_itself() -> None:
        current().child("again", app.call("again"))

    parent = await_itself.enqueue()
    run_burst_worker(app)
    assert get_workflow_errors(app).keys() == {parent.id}


@pytest.mark.parametrize("count", [1, 2, 30])
def test_one_of_the_unique_tasks_that_await_each_other_is_archived(app, count):
    @app.task(unique=True)
    def await_next(number: int) -> None:
        current().child("next", await_next.bind((number + 1) % count))

    *_, newest = app.enqueue_many(map(await_next.bind, range(count)))
    run_burst_worker(app)
    assert len(get_workflow_errors(app)[newest.id]) < 500
    assert app.inspector.count(reason="child_failed") == count - 1


def test_a_parent_that_was_archived_for_a_cycle_can_be_revived(app, bind_chain):
    _, newest = app.enqueue_many(
        [bind_chain(*build_lane_options("a", "b")), bind_chain(*build_lane_options("b", "a"))]
    )
    run_burst_worker(app)
    app.inspector.run(id=newest.id)
    run_burst_worker(app)
    assert newest.info().state == "completed"


def test_a_long_wait_is_not_a_cycle(app, bind_chain):
    last = {"lane": "c", "queue": "late"}
    calls = [
        bind_chain(*build_lane_options("a", "b")),
        bind_chain({"lane": "b"}, last),
        bind_chain(*build_lane_options("a", "b")),
    ]
    handles = app.enqueue_many(calls)
    run_burst_worker(app, "default")
    assert [handle.info().state for handle in handles] == ["blocked"] * 3
    run_burst_worker(app)
    assert get_workflow_errors(app) == {}


def test_a_revived_task_has_no_wait_for_edge_to_itself(app, bind_chain):
    parent = bind_chain({"lane": "a"}, {"lane": "b", "queue": "late"}).enqueue()
    other = bind_chain({"lane": "c"}, {"lane": "a"}).enqueue()
    run_burst_worker(app, "default")
    parent.cancel()
    app.inspector.run(id=parent.id)
    assert find_cycles(app.db) == {}
    run_burst_worker(app)
    assert [parent.info().state, other.info().state] == ["completed"] * 2


def test_a_cancelled_parent_does_not_keep_its_lane_from_the_task_that_it_awaited(app, bind_chain):
    shared = {"unique": "key", "queue": "late"}
    awaited = bind_chain(shared, {"lane": "a"}).enqueue()
    parent = bind_chain({"lane": "a"}, shared).enqueue()
    run_burst_worker(app, "default")
    parent.cancel()
    run_burst_worker(app)
    assert awaited.info().state == "completed"


def test_a_unique_key_that_has_expired_is_free_for_a_child(app, bind_chain):
    parent = bind_chain({"unique": "key", "unique_ttl": 60}, {"unique": "key"}).enqueue()
    advance(app, 61)
    run_burst_worker(app)
    assert parent.info().state == "completed"
