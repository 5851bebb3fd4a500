import socket
from contextlib import closing
from http.client import HTTPConnection

import pytest
from prometheus_client.parser import text_string_to_metric_families

from pgtasks import App, ConfigurationError, SkipRetry
from pgtasks.embedded import EmbeddedPostgres
from pgtasks.migrations import migrate
from tests.support.commands import Project
from tests.support.waiting import wait_until


def http_get(port, path):
    with closing(HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def get_metric(port, name, **labels):
    """Return the sum of the samples that match `labels`, or `None` if there are none."""
    values = [
        sample.value
        for family in text_string_to_metric_families(http_get(port, "/metrics")[1])
        for sample in family.samples
        if sample.name == f"pgtasks_{name}" and labels.items() <= sample.labels.items()
    ]
    return sum(values) if values else None


@pytest.fixture
def get_logged_port(caplog):
    """A function that returns the HTTP port that an in-process worker logged."""
    caplog.set_level("INFO", "pgtasks")
    return lambda: next(r.args[-1] for r in caplog.records if "/healthz" in r.msg)


@pytest.fixture
def project(tmp_path):
    with Project(tmp_path) as project:
        yield project


def test_an_in_process_worker_serves_health_and_metrics(app, get_logged_port):
    name = 'a "job"\\'

    @app.task(name=name)
    def sample_task(fail: bool = False) -> None:
        if fail:
            raise SkipRetry("no")

    app.enqueue_many(
        [
            sample_task.bind(),
            sample_task.bind(),
            sample_task.bind(True),
            sample_task.using(queue="idle").bind(),
        ]
    )
    with app.worker("default", http_port=0):
        port = get_logged_port()
        wait_until(lambda: get_metric(port, "task_run_seconds_count", task=name) == 3)
        assert get_metric(port, "task_events_total", event="completed") == 2
        assert get_metric(port, "task_events_total", event="archived") == 1
        assert get_metric(port, "queue_tasks", queue="idle", state="pending") == 1
        assert get_metric(port, "queue_oldest_wait_seconds", queue="idle") > 0
        wait_until(lambda: http_get(port, "/healthz") == (200, "ok\n"))
        assert http_get(port, "/")[0] == 404
    with pytest.raises(ConnectionRefusedError):
        http_get(port, "/healthz")


def test_metrics_accumulate_across_process_restarts(app, project):
    project.write_app("""
        app.task(name="quick")(lambda: os.getpid())
        app.task(name="fatal", max_attempts=1)(lambda: os._exit(1))
    """)
    worker = project.start_worker(app, "--http-port", 0, "--processes", 2, "--max-tasks", 150)
    port = int(worker.wait_for_output(r"/metrics are at \S+:(\d+)\n")[1])
    handles = app.enqueue_many(app.call("quick") for _ in range(400))
    wait_until(lambda: get_metric(port, "task_events_total", event="completed") == 400, 60)
    assert len({handle.result(0) for handle in handles}) > 1
    app.call("fatal").enqueue()
    wait_until(lambda: get_metric(port, "task_events_total", task="fatal", event="archived"), 60)
    assert get_metric(port, "task_events_total", event="rescued") == 1
    assert get_metric(port, "task_events_total", event="completed") == 400
    assert get_metric(port, "task_wait_seconds_count", task="quick") == 400
    assert worker.stop() == 0


def test_a_database_outage_fails_the_health_check_and_preserves_metrics(project):
    project.write_app('app.task(name="quick")(lambda: None)')
    with EmbeddedPostgres() as server, closing(App(server.url)) as app:
        migrate(server.url)
        app.call("quick").enqueue()
        worker = project.start_worker(app, "--http-port", 0, "--lease", 3)
        port = int(worker.wait_for_output(r"/metrics are at \S+:(\d+)\n")[1])
        wait_until(lambda: get_metric(port, "task_events_total"), 60)
        server.stop()
        wait_until(lambda: "DatabaseUnavailable" in http_get(port, "/healthz")[1])
        assert http_get(port, "/healthz")[0] == 503
        assert (get_metric(port, "database_up"), get_metric(port, "worker_healthy")) == (0, 0)
        assert get_metric(port, "task_events_total") == 1
        server.start()
        wait_until(lambda: http_get(port, "/healthz")[0] == 200, 60)
        assert get_metric(port, "database_up") == 1


def test_a_port_in_use_is_reported_in_one_line(app, project):
    project.write_app()
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        port = occupied_socket.getsockname()[1]
        worker = project.start_worker(app, "--http-port", port)
        with pytest.raises(ConfigurationError, match="already in use"):
            app.worker(http_port=port).run()
        assert worker.wait() == 1
    [line] = worker.output.splitlines()
    assert f"127.0.0.1:{port}" in line
