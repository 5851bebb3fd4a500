import json
import re
import runpy

from fastapi.testclient import TestClient

from pgtasks.migrations import migrate
from tests.support.examples import ROOT


def read_words(response):
    """Return the (event id, word) pairs of a response that ends with the task's completion."""
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, last_event = [
        dict(re.findall(r"(?m)^(\w+): (.*)$", block))
        for block in response.text.strip().split("\n\n")
    ]
    assert last_event == {"event": "end", "data": '"completed"'}
    return [(int(event["id"]), json.loads(event["data"])["word"]) for event in events]


def test_the_example_streams_events_and_resumes_from_the_last_event_id(empty_database, monkeypatch):
    migrate(empty_database)
    monkeypatch.setenv("DATABASE_URL", empty_database)
    example = runpy.run_path(ROOT / "examples/streaming_project/main.py", run_name="answers")
    expected_words = [(1, "You"), (2, "asked:"), (3, "why"), (4, "not")]

    with TestClient(example["api"]) as client:
        path = f"/answers/{client.post('/answers', params={'question': 'why not'}).json()}"
        assert read_words(client.get(path)) == expected_words
        for offset in range(5):
            response = client.get(path, headers={"Last-Event-ID": str(offset)})
            assert read_words(response) == expected_words[offset:]
        assert client.get(path, headers={"Last-Event-ID": "-1"}).status_code == 422
        assert client.get("/answers/99").status_code == 404
