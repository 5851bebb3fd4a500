"""Workflows that are in progress while their code changes."""

from contextlib import closing

import pytest

from pgtasks import App, current
from pgtasks.testing import context, drain
from tests.support.flow import get_results


@pytest.fixture
def new_app(url, schema):
    with closing(App(url, schema=schema)) as new_app:
        yield new_app


def test_is_patched_is_false_only_in_runs_that_had_passed_it(app, new_app):
    def run_workflow(is_new):
        ctx = current()
        ctx.step("outer", lambda: ctx.step("inner", int))
        ctx.sleep("before", 3600)
        answers = [ctx.is_patched("tax"), ctx.is_patched("tax")] if is_new else []
        ctx.sleep("after", 3600)
        ctx.sleep("last", 3600)
        return [*answers, ctx.is_patched("mail")]

    workflow = app.task(name="workflow")(lambda: run_workflow(False))
    new_app.task(name="workflow")(lambda: run_workflow(True))
    passed = workflow.enqueue()
    drain(app, skip_waits=False)
    app.inspector.run(id=passed.id)
    not_passed = workflow.enqueue()
    drain(app, skip_waits=False)
    unstarted = workflow.enqueue()
    drain(new_app)
    assert get_results([passed, not_passed, unstarted]) == [
        [False, False, True],
        [True, True, True],
        [True, True, True],
    ]


def test_a_removed_patch_does_not_make_a_later_one_false(app):
    @app.task
    async def workflow() -> bool:
        ctx = current()
        if ctx.deliveries == 1:
            await ctx.ais_patched("removed")
        ctx.sleep("wait", 1)
        return await ctx.ais_patched("added")

    handle = workflow.enqueue()
    drain(app)
    assert handle.result(0) is True


def test_is_patched_is_true_without_a_database():
    with context() as ctx:
        assert ctx.is_patched("tax") is True


def test_a_rolling_deploy_that_renames_a_child_and_adds_a_step_fails_no_attempt(app, new_app):
    releases_by_task = {}

    def declare_release(release, child_name, aliases):
        @release.task(name=child_name, aliases=aliases)
        def double(number: int) -> int:
            return 2 * number

        @release.task(name="workflow", max_attempts=1)
        def workflow() -> int:
            ctx = current()
            releases_by_task.setdefault(ctx.id, []).append(child_name)
            if release is new_app:
                ctx.step("added", int)
            return sum(ctx.child(str(number), double.bind(number)) for number in range(10))

        return workflow

    workflow = declare_release(app, "old", [])
    declare_release(new_app, "new", ["old"])
    handles = [workflow.enqueue() for _ in range(8)]
    with app.worker(concurrency=1), new_app.worker(concurrency=1):
        assert get_results(handles) == [90] * 8
    histories = [" ".join(releases) for releases in releases_by_task.values()]
    for handover in ("old new", "new old"):
        assert any(handover in history for history in histories)
