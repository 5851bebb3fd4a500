"""Queues, schedules, workers, stats and doctor."""

import json
import signal

import pytest

from pgtasks import SkipRetry
from tests.support.running import run_burst_worker
from tests.support.waiting import wait_until


@pytest.fixture
def job(app):
    @app.task(name="job", queue="mail")
    def job(fail: bool = False) -> None:
        if fail:
            raise SkipRetry("no")

    return job


def find_rows(result, first_cell):
    return [
        cells for cells in map(str.split, result.output.splitlines()) if cells[:1] == [first_cell]
    ]


def find_row(result, first_cell):
    [cells] = find_rows(result, first_cell)
    return cells


@pytest.mark.parametrize(
    "command", ["stats", "queue ls", "queue history", "task ls", "schedule ls", "workers", "doctor"]
)
def test_reading_an_empty_database_works_as_text_and_json(invoke_cli, empty_database, command):
    invoke_cli("migrate", "--url", empty_database)
    arguments = [*command.split(), "--url", empty_database]
    assert invoke_cli(*arguments).stdout.strip()
    assert isinstance(json.loads(invoke_cli(*arguments, "--json").stdout), list | dict)


def test_stats_and_history_count_processed_and_failed_tasks(app, run_cli, read_json, job):
    app.enqueue_many([job.bind(), job.bind(), job.bind(True)])
    run_burst_worker(app)
    job.enqueue()
    unfinished, finished = find_rows(run_cli("stats"), "mail")
    assert unfinished[1:6] == ["0", "0", "1", "0", "0"]
    assert finished[1:] == ["2", "1", "0", "3", "1"]
    assert find_row(run_cli("queue", "inspect", "mail"), "completed") == ["completed", "2"]
    for period in (["--days", 2], ["--minutes", 5]):
        points = read_json("queue", "history", "mail", *period)
        assert [sum(p[key] for p in points) for key in ("processed", "failed")] == [3, 1]
        assert len(run_cli("queue", "history", *period).output.splitlines()) == period[1] + 1


def test_watching_follows_changes_until_ctrl_c(app, project, job, url):
    options = ("--watch", "--json", "--interval", "0.1", "--schema", app.schema)
    watch = project.start("stats", *options, DATABASE_URL=url)
    watch.wait_for_output('"queues": \\[\\]')
    job.enqueue()
    watch.wait_for_output('"pending": 1')
    watch.process.send_signal(signal.SIGINT)
    assert watch.wait() == 0


def test_a_queue_is_paused_and_resumed(app, run_cli, job):
    handle = job.enqueue()
    run_cli("queue", "pause", "mail")
    run_burst_worker(app)
    assert find_row(run_cli("queue", "ls"), "mail")[1:5] == ["(paused)", "0", "0", "1"]
    run_cli("queue", "resume", "mail")
    run_burst_worker(app)
    assert handle.info().finished
    assert "is the name right" in run_cli("queue", "pause", "mial").output


def test_removing_a_nonempty_queue_requires_force_and_confirmation(app, run_cli, job):
    job.enqueue()
    assert "no queue" in run_cli("queue", "rm", "mial", "--yes", code=1).stderr
    assert "pending" in run_cli("queue", "rm", "mail", "--yes", code=1).stderr
    assert "1 task?" in run_cli("queue", "rm", "mail", "--force", input="n\n", code=1).stderr
    assert app.inspector.count() == 1
    run_cli("queue", "rm", "mail", "--force", "--yes")
    assert app.inspector.queues() == []


def test_a_schedule_is_paused_resumed_triggered_and_removed(app, run_cli, read_json, job):
    app.inspector.put_schedule("report", job.bind(), cron="0 9 * * *", timezone="Asia/Tokyo")
    ticks = read_json("schedule", "next", "report", "-n", 2)
    assert [tick[10:] for tick in ticks] == ["T00:00:00Z"] * 2
    assert "00:00:00Z" in run_cli("schedule", "next", "report").output
    run_cli("schedule", "pause", "report")
    assert "paused" in find_row(run_cli("schedule", "ls"), "report")
    run_cli("schedule", "resume", "report")
    assert not read_json("schedule", "ls")[0]["paused"]
    run_cli("schedule", "trigger", "report")
    [task] = app.inspector.tasks()
    assert [run["task_id"] for run in read_json("schedule", "history", "report")] == [task.id]
    assert "pending" in run_cli("schedule", "history", "report").output
    run_cli("schedule", "rm", "report", input="y\n")
    assert "report" in run_cli("schedule", "pause", "report", code=1).stderr


def test_a_worker_is_listed_scaled_and_quieted(app, run_cli, read_json, job):
    with app.worker("mail", lease=3) as worker:
        assert find_row(run_cli("workers"), str(worker.id))[2:5] == ["running", "mail", "0/10"]
        run_cli("workers", "scale", worker.id, 3)
        run_cli("workers", "quiet", worker.id)
        wait_until(
            lambda: (
                [(w["status"], w["concurrency"]) for w in read_json("workers")] == [("quiet", 3)]
            )
        )
        assert read_json("stats")["slots"] == 3
    assert "no worker" in run_cli("workers", "quiet", worker.id, code=1).stderr


def test_doctor_names_the_problem_and_its_fix(invoke_cli, empty_database):
    unmigrated = invoke_cli("doctor", "--url", empty_database)
    assert unmigrated.exit_code == 1
    assert "pgtasks migrate" in unmigrated.stdout
    invoke_cli("migrate", "--url", empty_database)
    migrated = invoke_cli("doctor", "--url", empty_database)
    assert (migrated.exit_code, migrated.output) == (0, "No problems found.\n")


def test_next_runs_are_shown_in_the_schedules_time_zone(app, run_cli):
    timing = {"cron": "30 18 * * fri", "timezone": "America/Los_Angeles"}
    app.inspector.put_schedule("report", app.call("report"), **timing)
    output = run_cli("schedule", "next", "report").output
    assert output.count("Fri ") == output.count(" 18:30:00 P") == 5
