"""An argument of the public API is either honoured or refused."""

import pytest

from pgtasks import App, PgtasksError, current, testing
from pgtasks.inspector import Thresholds
from pgtasks.web import dashboard


async def async_callback(*arguments): ...


def generator_callback(*arguments):
    yield


@pytest.mark.parametrize(
    ("expected_message", "call"),
    [
        ("burst must be True or False", lambda app: app.worker(burst="no")),
        ("strict must be True or False", lambda app: app.consumer("a", strict="no")),
        ("queue weights", lambda app: app.worker("a=2,b=1", strict=True)),
        ("not a set", lambda app: app.worker({"a", "b"}, strict=True)),
        ("queues must be", lambda app: app.worker(4)),
        ("queue must be", lambda app: app.worker({1: 1})),
        ("http_host", lambda app: app.worker(http_host=None)),
        ("log_level", lambda app: app.worker(log_level=10)),
        ("log_format needs", lambda app: app.worker(log_format="json")),
        ("log_format must", lambda app: app.worker(log_format="xml")),
        ("notify", lambda app: app.configure(notify="false")),
        ("connection", lambda app: app.configure(connection=generator_callback)),
        ("isolated", lambda app: app.task(isolated="no")(print)),
        ("alias", lambda app: app.task(aliases=None)(lambda: None)),
        ("backoff", lambda app: app.task(backoff=async_callback)(lambda: None)),
        ("observer", lambda app: app.on("completed")(generator_callback)),
        ("before_enqueue", lambda app: app.before_enqueue("hook")),
        ("force", lambda app: app.inspector.delete_queue("default", force="no")),
        ("on_progress", lambda app: app.inspector.delete(id=1, on_progress=async_callback)),
        ("thresholds", lambda app: app.inspector.diagnose({"dead_rows": 1})),
        ("dead_rows", lambda app: Thresholds(dead_rows="many")),
        ("skip_waits", lambda app: testing.drain(app, skip_waits="no")),
        ("raise_errors", lambda app: testing.drain(app, raise_errors="no")),
        ("limit", lambda app: testing.drain(app, limit=None)),
        ("cancelled", lambda app: testing.context(cancelled="no").__enter__()),
        ("read_only", lambda app: dashboard(app, authorize=bool, read_only="")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_argument_is_refused_by_name(expected_message, call):
    with pytest.raises(PgtasksError, match=expected_message):
        call(App())


def test_return_exceptions_must_be_a_bool(app):
    @app.task(max_attempts=1)
    def parent() -> None:
        current().gather("children", [], return_exceptions="no")

    parent.enqueue()
    with pytest.raises(PgtasksError, match="return_exceptions"):
        testing.drain(app)
