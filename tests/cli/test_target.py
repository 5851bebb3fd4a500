"""Selection of the app and the database, and the errors when either is missing."""

import json

import pytest

from tests.support.databases import list_schemas, query_column, run_alembic


def get_error_line(result):
    assert result.exit_code == 1
    [line] = result.output.splitlines()
    return line


def parse_queue_names(result):
    return [queue["name"] for queue in json.loads(result.stdout)]


@pytest.mark.parametrize("command", ["migrate", "stats", "task ls"])
def test_a_missing_url_says_what_to_set(invoke_cli, command):
    assert "PGTASKS_DATABASE_URL" in get_error_line(invoke_cli(*command.split()))


@pytest.mark.parametrize("command", ["migrate", "stats", "web", "task enqueue mail"])
def test_an_unreachable_server_is_named_without_its_password(invoke_cli, unreachable_url, command):
    line = get_error_line(invoke_cli(*command.split(), DATABASE_URL=unreachable_url))
    assert unreachable_url.partition("@")[2] in line
    assert "hunter2" not in line


def test_a_missing_schema_says_what_to_run(invoke_cli, url):
    assert "pgtasks migrate" in get_error_line(
        invoke_cli("stats", "--url", url, "--schema", "absent")
    )


def test_the_app_in_pyproject_supplies_the_schema(invoke_cli, project, app, url):
    app.call("mail").using(queue="mine").enqueue()
    project.write_app(f"app.configure(schema={app.schema!r})")
    (project.directory / "pyproject.toml").write_text('[tool.pgtasks]\napp = "jobs:app"')
    assert parse_queue_names(invoke_cli("queue", "ls", "--json", DATABASE_URL=url)) == ["mine"]


@pytest.mark.parametrize(
    "table", ['pgtasks = "jobs"', 'pgtasks.App = "jobs"', 'pgtasks = {app = "jobs", schema = "x"}']
)
def test_a_misspelled_setting_in_pyproject_is_an_error(invoke_cli, project, url, table):
    (project.directory / "pyproject.toml").write_text(f"[tool]\n{table}")
    assert "takes one key" in get_error_line(invoke_cli("stats", DATABASE_URL=url))


def test_the_apps_url_overrides_the_environment(invoke_cli, project, app, url, unreachable_url):
    app.call("mail").using(queue="mine").enqueue()
    project.write_app(f"app.configure({url!r}, schema={app.schema!r})")
    result = invoke_cli(
        "queue", "ls", "--json", PGTASKS_APP="jobs:app", DATABASE_URL=unreachable_url
    )
    assert parse_queue_names(result) == ["mine"]


def test_a_broken_app_never_sends_a_command_to_another_database(
    invoke_cli, run_cli, project, url, schema
):
    project.write_app("raise RuntimeError('bad deploy')")
    assert run_cli("stats", PGTASKS_APP="jobs").stderr == ""
    with pytest.raises(RuntimeError, match="bad deploy"):
        invoke_cli("stats", "--schema", schema, PGTASKS_APP="jobs", DATABASE_URL=url)


@pytest.mark.parametrize(
    ("spec", "expected_message"),
    [("absent:app", "no module 'absent'"), ("jobs:ap", "did you mean jobs:app"), (":", "module:")],
)
def test_an_invalid_app_spec_is_a_one_line_error(invoke_cli, project, spec, expected_message):
    project.write_app()
    assert expected_message in get_error_line(invoke_cli("stats", "--app", spec))


@pytest.mark.parametrize("spec", ["jobs", "jobs.py:app", "./jobs.py", " jobs : app "])
def test_the_app_spec_accepts_paths_and_whitespace(run_cli, project, spec):
    project.write_app()
    assert "No queues" in run_cli("queue", "ls", "--app", spec).output


def test_migrate_installs_the_schema_once(invoke_cli, empty_database):
    assert "is now at revision" in invoke_cli("migrate", DATABASE_URL=empty_database).output
    assert "up to date" in invoke_cli("migrate", "--url", empty_database).output
    assert list_schemas(empty_database) == ["pgtasks"]


def test_migrate_prints_a_script_without_a_url(invoke_cli, empty_database):
    query_column(empty_database, invoke_cli("migrate", "--sql", "--schema", "My Jobs").stdout)
    assert list_schemas(empty_database) == ["My Jobs"]


def test_init_alembic_writes_a_revision(invoke_cli, project):
    assert "alembic.ini does not exist" in get_error_line(invoke_cli("init", "alembic"))
    run_alembic(project.directory, "", "init", "history")
    output = invoke_cli("init", "alembic").output
    [revision] = project.directory.glob("history/versions/*.py")
    assert revision.name in output
