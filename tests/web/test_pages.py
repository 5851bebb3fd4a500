import re
import socket
from datetime import UTC, datetime, timedelta

import pytest

import pgtasks
from pgtasks.inspector import HistoryPoint, Percentiles
from pgtasks.web import charts, template_filters
from tests.support.running import run_burst_worker
from tests.web.support import PAGES, extract_task_ids, extract_text


def test_an_empty_dashboard_says_what_to_do(client):
    for path, expected_message in zip(
        PAGES,
        ["No tasks yet", ".enqueue()", "Nothing has failed", "app.schedule(", "pgtasks worker"],
        strict=True,
    ):
        assert expected_message in extract_text(client.get(path))


def test_an_unreachable_database_gives_503_without_its_password(app, client):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        app.configure(f"postgresql://ada:hunter2@127.0.0.1:{unused.getsockname()[1]}/shop")
        for path in PAGES:
            response = client.get(path)
            assert response.status_code == 503
            assert "cannot be reached" in response.text and "hunter2" not in response.text


def test_a_missing_schema_names_the_fix(app, client):
    app.configure(schema="not_made_yet")
    assert "migrate" in extract_text(client.get("/"))


def test_filters_accept_whitespace_case_and_shorthand(app, client):
    mail = app.call("send", to="ada", n=1).using(queue="mail").enqueue().id
    later = app.call("send", to="bob", n=2).using(delay=60).enqueue().id
    other = app.call("a, b").enqueue().id
    for query, expected in {
        "queue=+mail+&name=&cursor=": [mail],
        "state=Scheduled": [later],
        "state=scheduled,+pending&name=send": [later, mail],
        "name=a,+b": [other],
        f"id=%23{mail},+{other}": [other, mail],
        "args=to+%3D+ada": [mail],
        "args=n%3D2": [later],
        'args={"to":"bob"}': [later],
        "min_attempts=1": [],
    }.items():
        response = client.get(f"/tasks?{query}")
        assert (response.status_code, extract_task_ids(response)) == (200, expected), query


def test_an_invalid_filter_shows_its_error_with_the_form(client):
    for query, expected_message in {
        "state=done": "no state 'done'",
        "id=seven": "must be an integer",
        "args={": "args must be like",
        "cursor=x": "cursor must be",
        "quue=mail": "unknown filter 'quue'",
        "name=%00": "name",
        "args=n%3DNaN": "args",
        "args=" + "[" * 2000: "args must be like",
    }.items():
        response = client.get(f"/tasks?{query}")
        assert response.status_code == 400, query
        assert expected_message in extract_text(response) and 'id="filters"' in response.text


def test_missing_resources_give_404_and_invalid_ids_400(client):
    for path in ("/tasks/7", "/?queue=none", "/schedules?name=none", "/nowhere"):
        assert client.get(path).status_code == 404
    for path in ("/tasks/x", f"/tasks/{10**30}"):
        assert client.get(path).status_code == 400


def test_an_action_with_a_missing_or_unknown_filter_is_rejected(app, client):
    app.call("send").enqueue()
    all_matching = {"scope": "matching"}
    for query, form in [
        ("", all_matching),
        ("?name=send&quue=x", all_matching),
        ("?name=send", {}),
    ]:
        assert client.post(f"/actions/tasks/delete{query}", data=form).status_code == 400
    assert app.inspector.count() == 1


def test_a_selected_task_that_no_longer_matches_is_skipped(app, client):
    handle = app.call("send").enqueue()
    form = {"id": handle.id}
    assert "Nothing changed" in extract_text(
        client.post("/actions/tasks/delete?state=archived", data=form)
    )
    assert handle.info().state == "pending"


def test_tasks_archived_without_an_error_are_a_group_of_their_own(app, client):
    @app.task(name="send", max_attempts=1)
    def send():
        raise OSError

    failed, manually_archived = send.enqueue(), send.using(delay=60).enqueue()
    run_burst_worker(app)
    app.inspector.archive(id=manually_archived.id)
    assert "error_class=%28none%29" in client.get("/failures").text
    assert extract_task_ids(client.get("/tasks?state=archived&error_class=(none)")) == [
        manually_archived.id
    ]
    assert extract_task_ids(client.get("/tasks?error_class=OSError")) == [failed.id]


def test_a_blocked_task_says_what_it_waits_for(app, client):
    @app.task(lane="account:{account}", backoff=pgtasks.Constant(60))
    def sync(account: int):
        raise OSError

    first, second = sync.enqueue(7), sync.enqueue(7)
    unknown = app.call("elsewhere").enqueue()
    run_burst_worker(app)
    assert "Due " in extract_text(client.get(f"/tasks/{first.id}"))
    assert "its turn in the lane account:7" in extract_text(client.get(f"/tasks/{second.id}"))
    assert "a worker that knows elsewhere" in extract_text(client.get(f"/tasks/{unknown.id}"))


def test_large_arguments_do_not_make_large_pages(app, client):
    handle = app.call("send", body="x" * 500_000).enqueue()
    assert len(client.get("/tasks").content) < 20_000
    page = client.get(f"/tasks/{handle.id}")
    assert len(page.content) < 40_000 and "are not shown" in page.text


def test_bars_are_in_proportion_and_one_failure_stays_visible():
    points = [
        HistoryPoint(datetime(2030, 1, 1, 9, minute, tzinfo=UTC), 0, failed, None, None)
        for minute, failed in enumerate([0, 1, 1500, 3000])
    ]
    chart = charts.build_overview_charts(points, "%H:%M")["failed"]
    assert [bar.height for bar in chart.bars] == [0, 1.5, 50, 100]
    assert chart.y_labels == ["3,000", "1,500", "0"]
    assert chart.bars[2].label == "09:02: 1,500"


@pytest.mark.parametrize(
    ("progress", "expected"),
    [(0.25, 0.25), ({"done": 3, "total": 4}, 0.75), ({"done": 0, "total": 0}, None), (40, None)],
)
def test_progress_becomes_a_bar_when_it_is_a_fraction(progress, expected):
    assert template_filters.get_progress_fraction(progress) == expected


@pytest.mark.parametrize("query", ["args=to%3Dbob&args=n%3D1", "min_attempts=9&min_attempts=0"])
def test_a_repeated_filter_does_not_widen_an_action(app, client, query):
    app.call("send", to="ada", n=1).enqueue()
    all_matching = {"scope": "matching"}
    response = client.post(f"/actions/tasks/delete?name=send&{query}", data=all_matching)
    assert app.inspector.count() == 1
    assert "only once" in extract_text(response)


def test_a_long_chain_of_children_has_a_page(app, client, sql):
    app.enqueue_many(app.call("next") for _ in range(400))
    sql("UPDATE {schema}.tasks SET parent_id = nullif(id - 1, 0), family_id = 1")
    sql("INSERT INTO {schema}.links SELECT id - 1, id, 0, 'next', name FROM {schema}.tasks")
    assert "#151" in extract_text(client.get("/tasks/150"))


def test_resuming_an_empty_queue_returns_to_its_page(app, client):
    app.inspector.pause("mail")
    response = client.post("/actions/queue/resume?name=mail", data={"back": "/?queue=mail"})
    assert response.status_code == 200
    assert "Overview / mail" in extract_text(response) and "Resumed" in response.text


def test_a_schedule_shows_its_runs_in_its_own_time_zone(app, client):
    timing = {"cron": "30 18 * * fri", "timezone": "America/Los_Angeles"}
    app.inspector.put_schedule("report", app.call("report"), **timing)
    page = client.get("/schedules?name=report").text
    assert len(re.findall(r"Fri [-\d]+ 18:30:00 P[SD]T", page)) == 5


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [(200, "3m 20s"), (3599.9, "1h"), (47 * 3600, "1d 23h"), (17 * 86400 + 60, "17d")],
)
def test_a_long_duration_keeps_two_units(seconds, expected):
    assert template_filters.format_elapsed(seconds) == expected


def test_a_distant_time_keeps_two_units():
    timestamp = datetime.now(UTC) - timedelta(hours=47)
    assert ">1d 23h ago<" in template_filters.render_time(timestamp)


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [(50, ["1m", "30 s"]), (170, ["4m", "2m"]), (5000, ["2h", "1h"]), (47 * 3600, ["2d", "1d"])],
)
def test_a_duration_axis_has_round_steps(seconds, expected):
    point = HistoryPoint(datetime.now(UTC), 1, 0, Percentiles(seconds, seconds, seconds), None)
    assert charts.build_overview_charts([point], "%H:%M")["wait"].y_labels == [*expected, "0"]
