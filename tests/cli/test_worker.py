import json
import signal
import sys

import pytest

from pgtasks.cli import main
from tests.support.waiting import wait_until

ADD_TASK_SOURCE = """
@app.task(name="add")
def add(a: int, b: int) -> int:
    return a + b
"""

BLOCKING_IMPORT_SOURCE = """
pathlib.Path("importing").touch()
while not os.path.exists("go"):
    try:
        time.sleep(0.01)
    except BaseException:
        pass
"""


def test_a_burst_serves_its_queues_and_logs_json(app, project):
    project.write_app(ADD_TASK_SOURCE)
    served, other = (app.call("add", a=1, b=2).using(queue=q).enqueue() for q in ("b", "c"))
    options = "--burst -q a -q b --lease 1m --shutdown-timeout 5 --log-format JSON"
    worker = project.start_worker(app, *options.split())
    assert worker.wait() == 0
    assert served.result(0) == 3
    assert not other.info().finished
    events = [
        line["event"] for line in map(json.loads, worker.output.splitlines()) if "event" in line
    ]
    assert [(event["kind"], event["id"]) for event in events] == [("completed", served.id)]


def test_a_misspelled_queue_logs_a_warning(app, project):
    project.write_app(ADD_TASK_SOURCE)
    worker = project.start_worker(app, "--burst", "--queues", "defualt,other")
    assert worker.wait() == 0
    assert "'defualt'; did you mean 'default'?" in worker.output
    assert worker.output.count("WARNING") == 1


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_a_hanging_import_cleanly(app, project, signal_number):
    project.write_app(BLOCKING_IMPORT_SOURCE)
    worker = project.start_worker(app)
    wait_until((project.directory / "importing").exists, 60)
    worker.process.send_signal(signal_number)
    assert worker.wait() == 0
    assert worker.output == ""


def test_sigtstp_during_start_up_gives_a_quiet_worker(app, project):
    project.write_app(BLOCKING_IMPORT_SOURCE)
    worker = project.start_worker(app)
    wait_until((project.directory / "importing").exists, 60)
    worker.process.send_signal(signal.SIGTSTP)
    (project.directory / "go").touch()
    wait_until(lambda: [w.status for w in app.inspector.workers()] == ["quiet"], 60)
    assert worker.stop() == 0


@pytest.mark.parametrize("source", ["import absent", "app.task(max_attempts=0)(lambda: 1)"])
def test_an_error_in_the_users_module_keeps_its_traceback(app, project, source):
    project.write_app(source)
    worker = project.start_worker(app)
    assert worker.wait() == 1
    assert 'jobs.py", line 5' in worker.output


def test_a_startup_error_is_one_line(project, url, unreachable_url):
    project.write_app()
    arguments_by_message = {
        "pass --app": [],
        "no database URL": ["--app", "jobs"],
        "127.0.0.1": ["--app", "jobs", "--url", unreachable_url],
        "pgtasks migrate": ["--app", "jobs", "--url", url, "--schema", "absent"],
        "concurrency must be": ["--app", "jobs", "--concurrency", 0],
    }
    for expected_message, arguments in arguments_by_message.items():
        worker = project.start("worker", *arguments)
        assert worker.wait() == 1
        [line] = worker.output.splitlines()
        assert expected_message in line
        assert "hunter2" not in line


def test_a_bad_duration_is_a_usage_error(invoke_cli):
    result = invoke_cli("worker", "--lease", "soon")
    assert result.exit_code == 2
    assert "'soon'" in result.output


def test_main_restores_signal_handlers_and_mask():
    def get_signal_state():
        return signal.getsignal(signal.SIGTERM), signal.pthread_sigmask(signal.SIG_BLOCK, [])

    before = get_signal_state()
    with pytest.raises(SystemExit):
        main(["worker", "--help"])
    assert get_signal_state() == before


@pytest.mark.skipif(sys.platform != "linux", reason="this Python lacks os.memfd_create")
def test_a_worker_needs_no_writable_directory(app, project):
    project.write_app("import tempfile; tempfile.tempdir = 'absent'")
    assert project.start_worker(app, "--burst").wait() == 0
