import base64
import html
import json
import re
from urllib.parse import quote, unquote

import pytest

import pgtasks
from pgtasks import DeadLetter, Limit
from pgtasks.web import redaction
from tests.support.running import run_burst_worker
from tests.web.support import PAGES, extract_text

SECRET = "4242-secret"


def hide_cards(name, args):
    return args | {"card": "***"} if "card" in args else args


def test_a_hidden_argument_shows_on_no_page(app, start_dashboard):
    @app.task
    def handle_dead_letter(letter: DeadLetter):
        return letter.args

    @app.task(name="charge", max_attempts=1, dead_letter=handle_dead_letter)
    def charge(card: str, customer: str, padding: str = ""):
        raise ValueError(f"{card!r} of {customer} was declined")

    @app.task(unique=True, lane="{card}", limit=Limit("{card}", concurrency=1))
    def verify(card: str):
        ctx = pgtasks.current()
        ctx.ping({"checking": card})
        return {card: ctx.step(f"check {card}", lambda: card)}

    @app.task
    def checkout(card: str):
        pgtasks.current().child(f"pay {card}", charge.bind(card, "ada"))

    charge.enqueue(SECRET, "ada", "x" * 200_000)
    verify.using(metadata={"card": SECRET}).enqueue(SECRET)
    checkout.enqueue(SECRET)
    app.inspector.put_schedule("rent", charge.bind(SECRET, "ada"), cron="@yearly")
    run_burst_worker(app)
    detail_paths = [f"/tasks/{task.id}" for task in app.inspector.tasks()]
    paths_with_arguments = [
        "/tasks",
        "/failures",
        "/schedules",
        "/schedules?name=rent",
        *detail_paths,
    ]

    plain, redacted = start_dashboard(), start_dashboard(redact=hide_cards)
    assert len(detail_paths) == 6
    for path in paths_with_arguments:
        assert SECRET in plain.get(path).text, path
    for path in {*paths_with_arguments, *PAGES, "/findings"}:
        response = redacted.get(path)
        assert response.status_code == 200 and SECRET not in response.text, path
    assert 'card="***", customer="ada"' in extract_text(redacted.get("/tasks"))
    assert "charge ValueError [hidden]" in extract_text(redacted.get("/failures"))


def test_hidden_arguments_cannot_be_guessed_with_the_filter(app, start_dashboard):
    handle = app.call("charge", card=SECRET).enqueue()
    client = start_dashboard(redact=hide_cards)
    guess = {"args": f"card={SECRET}"}
    assert 'name="args"' not in client.get("/tasks").text
    assert client.get("/tasks", params=guess).status_code == 400
    cancel = client.post("/actions/tasks/cancel", params=guess, data={"scope": "matching"})
    assert cancel.status_code == 400 and handle.info().state == "pending"


def test_a_hook_that_changes_its_argument_in_place_still_hides_errors(app, start_dashboard):
    @app.task(max_attempts=1)
    def charge(payment: dict[str, str]):
        raise ValueError(payment["card"])

    def redact_in_place(name, args):
        del args["payment"]["card"]
        return args

    handle = charge.enqueue({"card": SECRET})
    run_burst_worker(app)
    page = extract_text(start_dashboard(redact=redact_in_place).get(f"/tasks/{handle.id}"))
    assert "ValueError: [hidden]" in page and SECRET not in page


def test_arguments_that_the_hook_cannot_read_are_hidden(app, start_dashboard):
    @app.task(max_attempts=1, serializer=json)
    def charge(card: str):
        raise ValueError(card)

    handle = charge.enqueue(SECRET)
    run_burst_worker(app)
    client = start_dashboard(redact=hide_cards)
    for path in ("/tasks", "/failures", f"/tasks/{handle.id}"):
        page = client.get(path).text
        assert "ValueError" in page and SECRET not in page, path


def test_a_hook_that_raises_hides_everything(app, start_dashboard, caplog):
    app.call("charge", card=SECRET).enqueue()
    page = start_dashboard(redact=lambda name, args: int(args["card"])).get("/tasks")
    assert "[hidden]" in page.text and SECRET not in page.text
    assert "redact raised ValueError" in caplog.text and SECRET not in caplog.text


def test_arguments_that_python_cannot_read_are_hidden(start_dashboard, sql):
    sql("SELECT {schema}.enqueue('charge', %s::text)", [f'{{"card": "{SECRET}", "n": 1e999}}'])
    assert SECRET in start_dashboard().get("/tasks").text
    assert SECRET not in start_dashboard(redact=hide_cards).get("/tasks").text


def crawl_pages(client):
    """Return the unescaped source of every page that links lead to, by URL."""
    pages, pending = {}, {*PAGES, "/findings"}
    while pending:
        response = client.get(url := pending.pop())
        assert response.status_code == 200, url
        pages[url] = unquote(source := html.unescape(response.text))
        links = re.findall(r'<a [^>]*href="(/[^"#]*)"', source)
        # Combinations of filters list the same tasks again.
        pending |= {link for link in links if "&" not in link and link not in pages}
    return pages


def list_pages_with(text, client):
    return [url for url, source in crawl_pages(client).items() if text in source]


def test_a_hidden_value_shows_on_no_page_of_its_workflow(app, start_dashboard):
    marker = "zq7731"
    secret = f"{marker} \"é'\n<{marker}>"

    @app.task
    def handle_dead_letter(letter: DeadLetter):
        return [letter.args, letter.errors[-1].message]

    @app.task(max_attempts=1)
    def charge(card: str):
        raise ValueError(f"{card!r} {card[:6]} {quote(card)} {json.dumps(card)}")

    @app.task
    def echo(card: dict[str, int]):
        return next(iter(card))

    @app.task(max_attempts=1, dead_letter=handle_dead_letter)
    def notify(text: str, nested: dict[str, list[str]]):
        raise ValueError(text[:6])

    # Its own arguments have nothing to hide.
    @app.task(max_attempts=1)
    def checkout(order_id: int):
        ctx = pgtasks.current()
        value = ctx.child("echo", echo.bind({secret: 1}))
        ctx.ping({"done": 1, "total": 2, "note": value})
        ctx.state["card"] = ctx.step(f"store {value}", lambda: {value: [value]})
        calls = [
            charge.using(metadata={value: value}).bind(value),
            notify.using(lane=marker).bind(f"paid with {value!r}", {value: [quote(value)]}),
        ]
        failures = ctx.gather(f"pay {marker}", calls, return_exceptions=True)
        raise RuntimeError(f"failed: {failures}") from failures[0]

    checkout.enqueue(7)
    app.inspector.put_schedule("rent", app.call("rent", card={secret: 1}, copy=secret), every=1e6)
    run_burst_worker(app)

    assert len(list_pages_with(marker, start_dashboard())) > 10
    client = start_dashboard(redact=hide_cards)
    assert list_pages_with(marker, client) == []
    assert "order_id=7" in extract_text(client.get("/tasks"))


def test_a_transformed_value_is_hidden_and_the_stack_is_not(app, start_dashboard):
    encoded = base64.b64encode(SECRET.encode()).decode()

    @app.task(max_attempts=1)
    def charge(card: str):
        raise ValueError(base64.b64encode(card.encode()))

    handle = charge.enqueue(SECRET)
    run_burst_worker(app)
    page = extract_text(start_dashboard(redact=hide_cards).get(f"/tasks/{handle.id}"))
    assert encoded not in page and "ValueError" in page and ", in charge" in page


@pytest.mark.parametrize(
    ("progress", "expected"),
    [
        (12, "12"),
        ({"done": 12, "total": 500}, '{ "done": 12, "total": 500 }'),
        (9876, '"[hidden]"'),
    ],
)
def test_an_unrelated_equal_number_is_shown(app, start_dashboard, progress, expected):
    @app.task
    def charge(card: dict[str, int], quantity: int):
        pgtasks.current().ping(progress)

    handle = charge.enqueue({"month": 12, "day": 11, "pin": 9876}, 11)
    run_burst_worker(app)
    page = extract_text(start_dashboard(redact=hide_cards).get(f"/tasks/{handle.id}"))
    assert re.search(r"Progress ?(?:\d+%)? ?(.*?) Timeline", page)[1] == expected
    assert '"quantity": 11' in page


@pytest.mark.parametrize("cause", ["deleted child", "too many tasks"])
def test_a_workflow_that_cannot_be_read_is_hidden(app, start_dashboard, monkeypatch, cause):
    echo = app.task(name="echo")(lambda text: text)

    @app.task
    def repeat():
        return pgtasks.current().gather("all", [echo.bind("harmless")] * 3)

    repeat.enqueue()
    run_burst_worker(app)
    client = start_dashboard(redact=hide_cards)
    assert "harmless" in client.get("/tasks/1").text
    if cause == "deleted child":
        app.inspector.delete(id=2)
    else:
        monkeypatch.setattr(redaction, "MAX_WORKFLOW_TASKS", 3)
    assert list_pages_with("harmless", client) == []


def test_a_database_error_that_quotes_arguments_is_hidden(app, start_dashboard, sql):
    sql("""
        CREATE FUNCTION {schema}.refuse() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN RAISE EXCEPTION USING MESSAGE = OLD.args::text; END $$
    """)
    sql("""
        CREATE TRIGGER refuse BEFORE UPDATE ON {schema}.tasks FOR EACH ROW
        WHEN (OLD.id = 1) EXECUTE FUNCTION {schema}.refuse()
    """)
    app.enqueue_many(app.call("charge", card=SECRET) for _ in range(2))
    plain, redacted = start_dashboard(), start_dashboard(redact=hide_cards)
    page = redacted.post("/actions/tasks/cancel", data={"id": [1, 2]}).text
    assert "was applied to 1 task" in page and SECRET not in page

    sql(
        "INSERT INTO {schema}.quarantine VALUES ('pruning', '1', 1, 9, %s, now(), now(), now())",
        [SECRET],
    )
    assert SECRET in plain.get("/findings").text
    page = redacted.get("/findings").text
    assert "quarantined" in page and SECRET not in page
