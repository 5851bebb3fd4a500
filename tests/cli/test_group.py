import subprocess
import sys

import click
import pytest

import pgtasks
from pgtasks.cli.group import cli as group


def iter_command_paths(command, path=()):
    if not isinstance(command, click.Group):
        yield path
        return
    context = click.Context(command)
    for name in command.list_commands(context):
        yield from iter_command_paths(command.get_command(context, name), (*path, name))


def test_help_imports_no_slow_library():
    command = [sys.executable, "-X", "importtime", "-m", "pgtasks", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported_modules = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "doctor" in result.stdout
    assert "click" in imported_modules
    assert not imported_modules & {"psycopg", "sqlalchemy", "alembic", "rich", "msgspec"}


def test_every_exported_name_loads():
    assert all(getattr(pgtasks, name) is not None for name in pgtasks.__all__)
    assert not hasattr(pgtasks, "Producer")


def test_every_command_has_help(invoke_cli):
    paths = list(iter_command_paths(group))
    assert ("task", "enqueue") in paths
    for path in paths:
        result = invoke_cli(*path, "--help")
        assert result.exit_code == 0
        assert " ".join(path) in result.output


def test_an_unknown_command_is_a_usage_error(invoke_cli):
    result = invoke_cli("wroker")
    assert result.exit_code == 2
    assert "'worker'" in result.stderr


def test_an_option_before_the_command_gets_a_usage_hint(invoke_cli):
    assert "pgtasks worker --app" in invoke_cli("-A", "shop", "worker").stderr


@pytest.mark.parametrize(
    ("prefix", "expected"),
    [("wor", ["worker", "workers"]), ("task ar", ["archive"]), ("task ls --state re", ["retry"])],
)
def test_the_shell_completes_commands_and_values(project, prefix, expected):
    words = f"pgtasks {prefix}"
    command = project.start(
        _PGTASKS_COMPLETE="bash_complete", COMP_WORDS=words, COMP_CWORD=str(words.count(" "))
    )
    assert command.wait() == 0
    assert command.output.split() == [f"plain,{word}" for word in expected]
