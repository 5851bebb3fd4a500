import json
import socket
import sys

import pytest
from click.testing import CliRunner

from pgtasks.cli.group import cli as group
from tests.support.commands import Project


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working directory, which is on `sys.path` so that in-process commands import jobs.py."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    with Project(tmp_path) as project:
        yield project
    sys.modules.pop("jobs", None)


@pytest.fixture
def invoke_cli(project):
    """Runs a command in this process."""

    def run(*arguments, input=None, **environment):
        argv = list(map(str, arguments))
        return CliRunner().invoke(group, argv, input, environment, catch_exceptions=False)

    return run


@pytest.fixture
def run_cli(invoke_cli, url, schema):
    """Runs a command on the test's schema, and checks its exit code."""

    def run(*arguments, code=0, **options):
        result = invoke_cli(*arguments, "--url", url, "--schema", schema, **options)
        assert result.exit_code == code, result.output
        return result

    return run


@pytest.fixture
def read_json(run_cli):
    return lambda *arguments, **options: json.loads(run_cli(*arguments, "--json", **options).stdout)


@pytest.fixture
def unreachable_url():
    """A URL whose loopback port is bound but not listening, so it refuses connections."""
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        yield f"postgresql://me:hunter2@127.0.0.1:{unused_socket.getsockname()[1]}/shop"
