"""A confirmed action changes only what its confirmation counted."""

import random
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

import pgtasks
from pgtasks.web import task_ids
from tests.support.running import run_burst_worker
from tests.web.support import extract_text, submit_confirmation

ALL_MATCHING = {"scope": "matching"}


@pytest.fixture
def parent(app):
    """A pending task. When it runs, it blocks on two children, which have three children each."""
    leaf = app.task(name="leaf", delay=3600)(lambda: None)

    @app.task(name="branch")
    def branch():
        pgtasks.current().gather("leaves", [leaf.bind()] * 3)

    @app.task(name="root")
    def root():
        pgtasks.current().gather("branches", [branch.bind()] * 2)

    return root.enqueue()


def test_tasks_that_match_only_after_the_question_are_left_alone(app, client, url):
    connection = psycopg.connect(url)
    older = app.call("send").using(delay=60).enqueue()
    uncommitted = app.call("send").using(connection).enqueue()
    changed, *counted = app.enqueue_many(app.call("send") for _ in range(3))
    question = client.post("/actions/tasks/delete?state=pending", data=ALL_MATCHING)
    assert "Delete 3 tasks?" in question.text

    connection.commit()
    connection.close()
    app.inspector.run(id=older.id)
    app.inspector.archive(id=changed.id)
    newer = app.enqueue_many(app.call("send") for _ in range(40))
    page = extract_text(submit_confirmation(client, question))
    assert f"Deleted {len(counted)} tasks. Left 1 task that delete no longer applies to." in page
    remaining_ids = {task.id for task in app.inspector.tasks()}
    assert remaining_ids == {handle.id for handle in (older, uncommitted, changed, *newer)}


@pytest.mark.parametrize("action", ["archive", "cancel", "delete"])
def test_the_question_names_the_descendants_of_a_parent(app, client, parent, action):
    run_burst_worker(app)
    question = client.post(f"/actions/tasks/{action}", data={"id": parent.id})
    assert "also cancels 8 unfinished descendants: leaf (6), branch (2)." in question.text
    assert app.inspector.count(state="cancelled") == 0
    submit_confirmation(client, question)
    assert app.inspector.count(state="cancelled", name=["leaf", "branch"]) == 8


def test_descendants_that_match_are_counted_once(app, client, parent):
    run_burst_worker(app)
    page = client.post("/actions/tasks/cancel?state=blocked", data=ALL_MATCHING).text
    assert "Cancel 3 tasks?" in page and "6 unfinished descendants: leaf (6)." in page


def test_a_revival_names_the_failed_descendants(app, client, parent):
    run_burst_worker(app)
    parent.cancel()
    question = client.post("/actions/tasks/run", data={"id": parent.id})
    assert "also revives 8 failed descendants" in question.text


def test_descendants_created_after_the_question_cause_another(app, client, parent):
    question = client.post("/actions/tasks/delete", data={"id": parent.id})
    run_burst_worker(app)
    question = submit_confirmation(client, question)
    assert "8 unfinished descendants" in question.text and parent.info().state == "blocked"
    assert "Deleted 1 task." in submit_confirmation(client, question).text


def test_a_form_submitted_twice_acts_once_and_reports_that(app, client):
    app.enqueue_many(app.call("send") for _ in range(900))
    question = client.post("/actions/tasks/delete?name=send", data=ALL_MATCHING)
    client.follow_redirects = False
    with ThreadPoolExecutor() as pool:
        responses = pool.map(submit_confirmation, [client] * 2, [question] * 2)
    assert {r.cookies["pgtasks_message"] for r in responses} == {"Deleted%20900%20tasks."}


def test_taken_unique_keys_are_reported_with_their_count(app, client):
    send = app.task(name="send", unique=True)(lambda number: None)
    app.enqueue_many(send.bind(number) for number in range(3))
    app.inspector.archive(name="send")
    app.enqueue_many(send.bind(number) for number in range(2))
    question = client.post("/actions/tasks/run?state=archived", data=ALL_MATCHING)
    page = submit_confirmation(client, question).text
    assert "Queued 1 task. Could not revive 2 tasks whose unique key" in page


def test_a_question_covers_only_the_ids_that_fit_its_form(app, client, monkeypatch):
    monkeypatch.setattr(task_ids, "MAX_ID_COUNT", 2)
    *_, newest = app.enqueue_many(app.call("send") for _ in range(3))
    question = client.post("/actions/tasks/delete?name=send", data=ALL_MATCHING)
    assert "Delete the oldest 2 of 3 tasks?" in question.text
    submit_confirmation(client, question)
    assert [task.id for task in app.inspector.tasks()] == [newest.id]


def test_ids_survive_encoding():
    ids = [*sorted(random.Random(0).sample(range(1, 10**6), 10_000)), 2**63 - 1]
    assert task_ids.decode_ids(task_ids.encode_ids(ids)) == ids


@pytest.mark.parametrize("text", ["", "é", task_ids.encode_ids(range(1, 100))[:-8]])
def test_invalid_counted_ids_change_nothing(app, client, text):
    app.call("send").enqueue()
    form = ALL_MATCHING | {"counted_ids": text}
    assert client.post("/actions/tasks/delete?name=send", data=form).status_code == 400
    assert app.inspector.count() == 1


def test_reviving_a_compensated_task_says_why_it_is_refused(app, client):
    release = app.task(name="release")(lambda: None)

    @app.task(name="order")
    def order():
        pgtasks.current().add_compensation("release", release.bind())
        raise pgtasks.SkipRetry

    id = order.enqueue().id
    run_burst_worker(app)
    page = client.post("/actions/tasks/run", data={"id": id})
    assert f"task {id} was compensated" in extract_text(page)
    question = client.post("/actions/tasks/run?state=archived", data=ALL_MATCHING)
    assert "1 task whose workflow was compensated" in submit_confirmation(client, question).text
