"""A worker that has cached a task's steps replays what the database holds."""

from contextlib import suppress

import pytest

from pgtasks import ChildFailed, Restart, Signal, SkipRetry, current
from pgtasks.dao.tasks.claim import QueueQuota, claim_ready_tasks
from pgtasks.dao.workflows.steps import insert_step
from pgtasks.model.attempt import StoredStep
from pgtasks.runtime.step_cache import StepCache
from tests.support.flow import TIMEOUT_SECONDS, run_workers, wait_for_state
from tests.support.waiting import wait_until

STEP_COUNT = 12


@pytest.fixture
def claim_with_steps(app):
    """Return a function that claims a new task, and stores steps of about `size` bytes for it."""

    task = app.task(name="workflow")(lambda: None)

    def claim_with_steps(size):
        task.enqueue()
        quota = QueueQuota("default", 0, 0, 0, 0, quota=1, free=1, bytes=0)
        [claimed] = claim_ready_tasks(app.db, 1, [quota], None)
        for number in range(STEP_COUNT):
            insert_step(app.db, claimed, str(number), StoredStep("step", "", f'"{"x" * size}"'))
        return claimed

    return claim_with_steps


@pytest.mark.parametrize(("from_step", "expected"), [(None, "oonoo"), ("3", "oonnn")])
def test_a_revival_invalidates_cached_steps(app, from_step, expected):
    release = ["o"]

    @app.task
    def get_release(number: int) -> str:
        if number == 2 and release == ["o"]:
            raise SkipRetry
        return release[0]

    @app.task
    def workflow() -> str:
        results = ""
        for number in range(STEP_COUNT):
            with suppress(ChildFailed):
                results += current().child(str(number), get_release.bind(number))
        if release == ["o"]:
            raise SkipRetry
        return results

    handle = workflow.enqueue()
    with app.worker():
        wait_for_state(handle, "archived")
        release[0] = "n"
        app.inspector.run(id=handle.id, from_step=from_step)
        assert handle.result(TIMEOUT_SECONDS) == expected.ljust(STEP_COUNT, expected[-1])


@pytest.mark.parametrize("method", ["child", "gather"])
def test_a_child_that_is_created_again_after_a_revival_is_loaded(app, method):
    failures = [SkipRetry()]

    @app.task(name="fail_once")
    def fail_once() -> None:
        if failures:
            raise failures.pop()

    @app.task(max_attempts=1)
    def workflow() -> None:
        ctx = current()
        for number in range(STEP_COUNT):
            ctx.step(str(number), int)
        getattr(ctx, method)("key", fail_once.bind() if method == "child" else [fail_once.bind()])

    handle = workflow.enqueue()
    with app.worker():
        wait_for_state(handle, "archived")
        app.inspector.delete(name="fail_once")
        app.inspector.run(id=handle.id)
        assert wait_for_state(handle, "completed").deliveries == 4


def test_several_workers_replay_only_the_current_run_of_a_restarted_task(app):
    @app.task
    def identity(number: int) -> int:
        return number

    @app.task(max_attempts=1)
    def workflow(run_number: int) -> int:
        ctx = current()
        results = [ctx.child(str(n), identity.bind(run_number)) for n in range(STEP_COUNT)]
        assert results == [run_number] * STEP_COUNT
        if run_number < 3:
            raise Restart(run_number + 1)
        return run_number

    with run_workers(app, 3):
        assert workflow.enqueue(1).result(TIMEOUT_SECONDS) == 3


def test_the_cache_is_bounded_in_bytes(app, claim_with_steps):
    cache = StepCache(max_bytes=300_000)
    for size in (10_000, 10_000, 10_000, 100_000, 10_000):
        assert len(cache.load_steps(app.db, claim_with_steps(size))) == STEP_COUNT
        assert STEP_COUNT * 10_000 < cache.size <= 300_000


def test_a_delivery_that_has_lost_its_task_caches_nothing(app, claim_with_steps):
    cache, task = StepCache(), claim_with_steps(1)
    task.token += 1
    assert (len(cache.load_steps(app.db, task)), cache.size) == (STEP_COUNT, 0)


def test_steps_that_a_failover_has_lost_are_not_replayed(app, claim_with_steps, sql):
    cache, task = StepCache(), claim_with_steps(1)
    cache.load_steps(app.db, task)
    sql("UPDATE {schema}.steps SET created_at = now(), result = '2' WHERE ordinal > 10")
    assert cache.load_steps(app.db, task)["10"].result == "2"


def test_a_cached_started_child_or_wait_is_loaded_again_until_it_ends(app):
    approved = Signal("approved", int)

    @app.task(queue="slow")
    def get_answer() -> int:
        return 42

    @app.task(max_attempts=1)
    def workflow() -> list[int]:
        ctx = current()
        child = ctx.start_child("child", get_answer.bind())
        values = [ctx.wait_for_signal(str(number), approved) for number in range(STEP_COUNT)]
        return values + ctx.wait_for_all("all", [child])

    handle = workflow.enqueue()
    for number in range(STEP_COUNT):
        handle.send_signal(approved, number)
    with app.worker(["default"]):
        wait_until(lambda: handle.info().blocked_on == "children")
        with app.worker(["slow"]):
            assert handle.result(TIMEOUT_SECONDS) == [*range(STEP_COUNT), 42]
