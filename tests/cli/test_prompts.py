import io

import pytest

import pgtasks
from tests.support.running import run_burst_worker


class DelayedAnswer(io.BytesIO):
    """Standard input that calls `before_answer` when the prompt first reads from it."""

    def __init__(self, before_answer):
        super().__init__(b"y\n")
        self.before_answer = before_answer

    def read1(self, size=-1):
        if size and self.tell() == 0:
            self.before_answer()
        return super().read1(size)


@pytest.fixture
def parent(app):
    child = app.task(name="child", queue="other", delay=3600)(lambda: None)

    @app.task(name="parent")
    def parent():
        pgtasks.current().gather("children", [child.bind()] * 3)

    return parent.enqueue()


def test_a_task_enqueued_during_the_prompt_is_not_deleted(app, run_cli):
    app.enqueue_many([app.call("send")] * 2)
    answer = DelayedAnswer(app.call("send").enqueue)
    assert "Deleted 2 tasks" in run_cli("task", "delete", "--name", "send", input=answer).output
    assert [task.id for task in app.inspector.tasks()] == [3]


def test_a_queue_that_gains_a_task_during_the_prompt_is_kept(app, run_cli):
    app.call("send").enqueue()
    answer = DelayedAnswer(app.call("send").enqueue)
    result = run_cli("queue", "rm", "default", "--force", input=answer, code=1)
    assert "new tasks, such as 2, so nothing was deleted" in result.stderr
    assert app.inspector.count() == 2


@pytest.mark.parametrize(
    "command",
    [("task", "delete", 1), ("task", "archive", 1), ("queue", "rm", "default", "--force")],
)
def test_the_prompt_names_the_descendants(app, run_cli, parent, command):
    run_burst_worker(app)
    result = run_cli(*command, input="n\n", code=1)
    assert "also cancels 3 unfinished descendants: child (3)." in result.stderr
    assert parent.info().state == "blocked"


def test_descendants_created_during_the_prompt_cause_another(app, run_cli, parent):
    answer = DelayedAnswer(lambda: run_burst_worker(app))
    result = run_cli("task", "delete", "--name", "parent", input=answer, code=1)
    assert "3 unfinished descendants" in result.stderr
    assert parent.info().state == "blocked"
