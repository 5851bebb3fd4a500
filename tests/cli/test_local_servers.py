"""The demo, dev and web commands."""

import shlex
import subprocess
import sys
from contextlib import closing
from urllib.error import HTTPError
from urllib.request import urlopen

import pytest

import pgtasks


def test_the_demo_runs_on_a_private_database(project, unreachable_url):
    demo = project.start("demo", DATABASE_URL=unreachable_url, PGTASKS_DATABASE_URL=unreachable_url)
    assert demo.wait() == 0, demo.output
    assert "rolled back" in demo.output
    assert "3 orders and 6 tasks" in demo.output
    assert "retried after ConnectionError" in demo.output


def test_dev_runs_tasks_and_the_dashboard_and_keeps_its_data(project, unreachable_url):
    project.write_app(f"""
        app.configure({unreachable_url!r}, listen_url={unreachable_url!r})

        @app.task(name="get_url")
        def get_url() -> str:
            return os.environ["DATABASE_URL"]
    """)
    dev = project.start("dev", "--app", "jobs:app", "--web-port", 0, DATABASE_URL=unreachable_url)
    [url] = shlex.split(dev.wait_for_output("PGTASKS_DATABASE_URL=(.+)\n")[1])
    assert shlex.split(dev.wait_for_output(" DATABASE_URL=(.+)\n")[1]) == [url]
    with closing(pgtasks.App(url)) as app:
        first = app.call("get_url").enqueue()
        assert first.result(60) == url
        with urlopen(dev.wait_for_output(r"Dashboard +(\S+)")[1]) as page:
            assert b"<html" in page.read()
        assert dev.stop() == 0
        assert "WARNING" not in dev.output

        restarted = project.start("dev", "--app", "jobs:app", "--web-port", 0)
        restarted.wait_for_output("serving")
        assert first.result(0) == url
        assert restarted.stop() == 0


def test_web_requires_its_token(project, url, schema):
    options = ("--port", 0, "--schema", schema)
    web = project.start("web", *options, DATABASE_URL=url, PGTASKS_WEB_TOKEN="open-sesame")
    with pytest.raises(HTTPError) as error:
        urlopen(web.wait_for_output(r"is at (\S+)\n")[1])
    with error.value as response:
        assert response.code in (401, 403)


def test_a_missing_web_extra_is_reported_before_any_database_error(unreachable_url):
    script = "import sys; sys.modules['jinja2'] = None; from pgtasks.cli import main; main()"
    command = [sys.executable, "-c", script, "web", "--url", unreachable_url]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr == "Error: the dashboard needs jinja2: pip install 'pgtasks[web]'\n"
