import re

import pytest

from pgtasks import SkipRetry, current
from tests.support.running import run_burst_worker, run_until_finished

MARKUP_AND_ESCAPES = "[bold]x[/nope] :smile: \x1b]0;title\x07 \x9b31m"


@pytest.fixture
def job(app):
    @app.task(name="[red]job")
    def job(fail: str = "") -> None:
        if fail:
            raise SkipRetry(fail)

    return job


def list_states(app):
    return [task.state for task in reversed(app.inspector.tasks())]


def test_ls_filters_and_pages(app, run_cli, read_json, job):
    a, b, c = (job.using(queue=queue).enqueue(queue).id for queue in "abc")

    def list_ids(*arguments):
        return [task["id"] for task in read_json("task", "ls", *arguments)]

    assert list_ids("--queue", "a, b", "--state", "Pending,retry") == [b, a]
    assert list_ids("--args", '{"fail": "c"}') == [c]
    assert list_ids("--state", "archived") == []
    cursor = re.search(r"--cursor (\d+)", run_cli("task", "ls", "-n", 2).stderr)[1]
    assert list_ids("--cursor", cursor) == [a]


def test_show_prints_the_error_and_its_traceback(app, run_cli, read_json, job):
    id = job.enqueue("no stock").id
    run_burst_worker(app)
    output = run_cli("task", "show", f"#{id}").output
    assert "archived" in output
    assert "SkipRetry: no stock" in output
    assert __file__ in output
    assert read_json("task", "show", id)["errors"][0]["message"] == "no stock"


@pytest.mark.parametrize("command", ["show", "tree", "run", "archive", "cancel", "delete"])
def test_an_unknown_id_fails(run_cli, command):
    assert "no task 404" in run_cli("task", command, 404, code=1).stderr


def test_tree_shows_the_workflow_tree_from_any_task(app, run_cli, read_json, job):
    @app.task(name="parent")
    def parent() -> None:
        current().gather("parts", [job.bind(), job.bind()])

    root = run_until_finished(app, parent.enqueue())
    child = read_json("task", "tree", root.id)["children"][0]["id"]
    lines = run_cli("task", "tree", child).output.splitlines()
    assert [("parent" in line, "[red]job" in line) for line in lines] == [
        (True, False),
        (False, True),
        (False, True),
    ]
    assert "gather" in run_cli("task", "show", root.id).output


@pytest.mark.parametrize("color_environment", [{"NO_COLOR": "1"}, {}])
def test_markup_and_control_characters_are_escaped_on_a_terminal(
    app, run_cli, job, color_environment
):
    id = job.using(queue="[/queue]").enqueue(MARKUP_AND_ESCAPES).id
    run_burst_worker(app)
    terminal = {
        "FORCE_COLOR": "1",
        "TERM": "xterm",
        "COLUMNS": "200",
        "NO_COLOR": None,
    } | color_environment
    for command in (["ls"], ["show", id]):
        output = run_cli("task", *command, **terminal).output
        assert ("\x1b[31m" in output) == (not color_environment)
        plain = re.sub("\x1b\\[[0-9;]*m", "", output)
        assert plain.replace("\n", "").isprintable()
        assert all(text in plain for text in ("[red]job", "[/queue]", "[bold]x[/nope] :smile:"))
    assert run_cli("task", "show", id, "--json").output.replace("\n", "").isprintable()


def test_unencodable_characters_are_backslash_escaped(app, project, job, url):
    id = job.enqueue("李").id
    show = project.start(
        "task", "show", id, "--schema", app.schema, DATABASE_URL=url, PYTHONIOENCODING="ascii"
    )
    assert show.wait() == 0
    assert r"\u674e" in show.output


@pytest.mark.parametrize("answer", ["n\n", "\n", ""])
def test_a_bulk_action_shows_its_count_and_requires_confirmation(app, run_cli, job, answer):
    app.enqueue_many([job.bind(), job.bind()])
    result = run_cli("task", "delete", "--queue", "default", input=answer, code=1)
    assert "Delete 2 tasks?" in result.stderr
    assert list_states(app) == ["pending", "pending"]


def test_actions_change_the_tasks_that_match(app, run_cli, job):
    first, *_ = app.enqueue_many(job.using(queue=queue).bind() for queue in "aab")
    assert "Archived 2 tasks" in run_cli("task", "archive", "-q", "a", input="y\n").output
    assert list_states(app) == ["archived", "archived", "pending"]
    run_cli("task", "run", first.id)
    assert list_states(app) == ["pending", "archived", "pending"]
    run_cli("task", "cancel", "--state", "pending", "--yes")
    assert list_states(app) == ["cancelled", "archived", "cancelled"]
    run_cli("task", "delete", "--state", "cancelled", "--yes")
    assert list_states(app) == ["archived"]


def test_an_inapplicable_action_reports_the_state(app, run_cli, job):
    id = job.enqueue().id
    run_burst_worker(app)
    assert f"task {id} is completed" in run_cli("task", "cancel", id, code=1).stderr
    assert "No tasks" in run_cli("task", "cancel", "--queue", "default").output


@pytest.mark.parametrize(
    ("arguments", "code"),
    [([], 2), (["--queue", ""], 1), (["-s", "pending", "-q", ","], 1), (["--args", "{}"], 1)],
)
def test_an_empty_filter_never_matches_all_tasks(app, run_cli, job, arguments, code):
    job.enqueue()
    run_cli("task", "delete", "--yes", *arguments, code=code)
    assert list_states(app) == ["pending"]


def test_run_explains_a_compensated_task_and_revives_it_from_a_step(app, run_cli, job):
    @app.task
    def order() -> None:
        current().add_compensation("release stock", job.bind())
        raise SkipRetry

    id = order.enqueue().id
    run_burst_worker(app)
    assert "'release stock'" in run_cli("task", "run", id, code=1).output
    output = run_cli("task", "run", "--state", "archived", "--yes").output
    assert "Could not revive 1 task whose workflow was compensated" in output
    assert "'release stock'" in run_cli("task", "run", id, "--from-step", "x", code=1).output
    assert "Made 1 task due" in run_cli("task", "run", id, "--from-step", "release stock").output
    assert (app.inspector.get(id).state, app.inspector.get(id).steps) == ("pending", [])
