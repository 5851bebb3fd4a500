import codecs
import json
from datetime import UTC, datetime, timedelta

import pytest

LINES = '{"to": "zoë\u2028"}\n{"to": "李", "n": 111111111111111111}\n'
ARGS = [{"to": "zoë\u2028"}, {"to": "李", "n": 111111111111111111}]
CRLF_LINES = LINES.replace("\n", "\r\n")


def list_stored_args(app):
    return [task.args for task in reversed(app.inspector.tasks())]


def test_one_task_is_enqueued_with_its_options(app, read_json):
    options = "--queue mail --priority -3 --delay 1h30m --max-attempts 2"
    [enqueued] = read_json("task", "enqueue", "send", '{"name": "x"}', *options.split())
    task = app.inspector.get(enqueued["id"])
    assert (task.name, task.args, task.queue) == ("send", {"name": "x"}, "mail")
    assert (task.priority, task.max_attempts) == (-3, 2)
    assert round((task.run_at - task.created_at) / timedelta(minutes=1)) == 90


def test_run_at_requires_a_timezone(app, run_cli):
    assert (
        "no time zone"
        in run_cli("task", "enqueue", "a", "--run-at", "2099-01-31 09:00", code=2).output
    )
    run_cli("task", "enqueue", "a", "--run-at", "2099-01-31 09:00+01:00")
    assert [task.run_at for task in app.inspector.tasks()] == [datetime(2099, 1, 31, 8, tzinfo=UTC)]


def test_a_duplicate_is_reported(run_cli):
    assert "Enqueued" in run_cli("task", "enqueue", "a", "--unique", "k").output
    assert "already" in run_cli("task", "enqueue", "a", "--unique", "k").output


@pytest.mark.parametrize(
    "data",
    [
        LINES.encode(),
        LINES.strip().encode(),
        CRLF_LINES.encode("utf-8-sig"),
        CRLF_LINES.encode("utf-16"),
        codecs.BOM_UTF16_BE + CRLF_LINES.encode("utf-16-be"),
        ("\n \n" + LINES.replace("\n", " \n\n")).encode(),
        b"".join((line + "\n").encode("utf-8-sig") for line in LINES.split("\n")),
    ],
    ids=["clean", "no-final-newline", "bom", "utf-16", "utf-16-be", "blank-lines", "joined"],
)
def test_a_file_loads_in_each_unicode_encoding_and_line_ending(app, run_cli, project, data):
    (project.directory / "calls.jsonl").write_bytes(data)
    assert "2 tasks" in run_cli("task", "enqueue", "send", "--from", "calls.jsonl").output
    assert list_stored_args(app) == ARGS


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        (b'{"a": 1', "not JSON"),
        (b"[1]", "JSON object"),
        (b'{"a": NaN}', "argument a"),
        (b'{"a": "\\u0000"}', "NUL"),
        (b'{"a": 1, "a": 2}', "twice"),
        (b'{"a": "zo\xeb"}', "UTF-8"),
        (b"[" * 100_000, "128 levels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_line_is_reported_by_number_and_nothing_is_enqueued(
    app, run_cli, line, expected_message
):
    data = b'{"a": 1}\r\n\r\n' + line + b'\r\n{"a": 2}'
    [error] = run_cli(
        "task", "enqueue", "send", "--from", "-", input=data, code=1
    ).output.splitlines()
    assert "line 3" in error
    assert expected_message in error
    assert list_stored_args(app) == []


def test_brackets_in_strings_and_sibling_containers_do_not_count_as_depth(app, run_cli):
    arguments = {"text": '"' + "[" * 500, "rows": [[index] for index in range(500)]}
    run_cli("task", "enqueue", "send", "--from", "-", input=json.dumps(arguments).encode())
    assert [task.args for task in app.inspector.tasks()] == [arguments]


def test_the_task_commits_even_if_the_app_supplies_connections(app, run_cli, project, url):
    project.write_app(f"""
        import psycopg
        app.configure(connection=lambda: psycopg.connect({app.conninfo!r}))
        app.task(name="send")(lambda: None)
    """)
    assert "no task named 'sned'" in run_cli("task", "enqueue", "sned", "--app", "jobs").stderr
    assert list_stored_args(app) == [{}]


@pytest.mark.parametrize("line", ['{"order_id": "seven"}', '{"order": 7}'])
def test_arguments_that_do_not_match_the_signature_are_rejected(app, run_cli, project, line):
    project.write_app("""
        @app.task(name="send")
        def send(order_id: int) -> None: ...
    """)
    command, valid_line = (
        ("task", "enqueue", "send", "--app", "jobs", "--from", "-"),
        '{"order_id": 1}',
    )
    error = run_cli(*command, input=f"{valid_line}\n{line}", code=1).stderr
    assert "line 2" in error
    assert "send(order_id: int)" in error
    run_cli(*command, input=valid_line)
    assert list_stored_args(app) == [{"order_id": 1}]


def test_deadline_is_a_time_or_a_duration(app, run_cli, sql):
    run_cli("task", "enqueue", "a", "--deadline", "2099-01-31T09:00Z")
    run_cli("task", "enqueue", "a", "--deadline", "3600", "--start-timeout", "5m")
    relative, absolute = app.inspector.tasks()
    assert absolute.deadline == datetime(2099, 1, 31, 9, tzinfo=UTC)
    assert relative.deadline - relative.created_at == timedelta(hours=1)
    assert sql("SELECT max(start_deadline - run_at) FROM {schema}.tasks") == [
        (timedelta(minutes=5),)
    ]
    assert "'soon'" in run_cli("task", "enqueue", "a", "--deadline", "soon", code=2).output
