"""The HTTP server for /healthz and /metrics."""

import logging
import socket
import socketserver
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from http import HTTPStatus
from typing import Any

from prometheus_client import CollectorRegistry, Metric, MetricsHandler
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from pgtasks.client.client import Client
from pgtasks.errors import ConfigurationError, PgtasksError
from pgtasks.inspector import Inspector, QueueInfo
from pgtasks.worker.metrics import BUCKETS, MetricsAccumulator

_BOUNDS = [floatToGoString(bound) for bound in BUCKETS]  # type: ignore[no-untyped-call]
_TASK_LABELS = ["queue", "task"]
# Seconds that a scrape waits for the database.
_DATABASE_TIMEOUT = 3


class MetricsCollector(Collector):
    """Exports a worker's counts and the state of the queues to Prometheus."""

    def __init__(
        self, app: Client, metrics: MetricsAccumulator, list_problems: Callable[[], list[str]]
    ) -> None:
        self._metrics = metrics
        self._list_problems = list_problems
        # A pool of its own, since handlers may have taken all of the app's.
        self._app = Client(app.data_source, schema=app.schema, pool_size=1)
        self._pending_read: Future[list[QueueInfo]] | None = None

    def close(self) -> None:
        """Close the connection."""
        self._app.close()

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics for one scrape."""
        yield GaugeMetricFamily(
            "pgtasks_worker_healthy",
            "1 when /healthz answers 200.",
            value=not self._list_problems(),
        )
        yield from self._collect_task_metrics()
        queues = self._get_queues()
        yield GaugeMetricFamily(
            "pgtasks_database_up", "1 when the queues could be read.", value=queues is not None
        )
        yield from _build_queue_gauges(queues or [])

    def _get_queues(self) -> list[QueueInfo] | None:
        """Read in one thread at most, so that an unresponsive database cannot block the scrape."""
        if self._pending_read is None or self._pending_read.done():
            self._pending_read = Future()
            threading.Thread(
                target=self._read_queues, args=[self._pending_read], daemon=True
            ).start()
        try:
            return self._pending_read.result(_DATABASE_TIMEOUT)
        except PgtasksError, TimeoutError:
            return None

    def _read_queues(self, future: Future[list[QueueInfo]]) -> None:
        try:
            future.set_result(Inspector(self._app).queues())
        except Exception as error:
            future.set_exception(error)

    def _collect_task_metrics(self) -> Iterator[Metric]:
        events = CounterMetricFamily(
            "pgtasks_task_events",
            "What this worker did with tasks.",
            labels=[*_TASK_LABELS, "event"],
        )
        errors = CounterMetricFamily(
            "pgtasks_schedule_errors", "Times that a schedule could not run.", labels=["schedule"]
        )
        wait = HistogramMetricFamily(
            "pgtasks_task_wait_seconds", "From becoming ready to starting.", labels=_TASK_LABELS
        )
        run = HistogramMetricFamily(
            "pgtasks_task_run_seconds", "In the handler.", labels=_TASK_LABELS
        )
        for (queue, name), task_metrics in sorted(self._metrics.copy_all().items()):
            if not queue:
                errors.add_metric([name], task_metrics.events["schedule_error"])
                continue
            # Zeros too, so that the first failure of a task shows as an increase.
            for kind in ("completed", "retry", "deferred", "rescued", "archived", "cancelled"):
                events.add_metric([queue, name, kind], task_metrics.events[kind])
            for family, histogram in ((wait, task_metrics.wait), (run, task_metrics.run)):
                buckets = list(zip(_BOUNDS, histogram.counts, strict=True))
                family.add_metric([queue, name], buckets, histogram.total)
        yield from (events, errors, wait, run)


def _build_queue_gauges(queues: list[QueueInfo]) -> list[Metric]:
    def create_gauge(name: str, description: str, *labels: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"pgtasks_queue_{name}", description, labels=["queue", *labels])

    tasks = create_gauge("tasks", "Tasks in the database.", "state")
    capped = create_gauge(
        "tasks_capped", "1 when pgtasks_queue_tasks is only a lower bound.", "state"
    )
    wait = create_gauge("oldest_wait_seconds", "How long the oldest pending task has waited.")
    paused = create_gauge("paused", "1 while the queue is paused.")
    for queue in queues:
        for state, count in queue.counts.items():
            tasks.add_metric([queue.name, state], count)
        for state in queue.capped:
            capped.add_metric([queue.name, state], 1)
        wait.add_metric([queue.name], queue.oldest_pending_wait or 0)
        paused.add_metric([queue.name], queue.paused)
    return [tasks, capped, wait, paused]


logger = logging.getLogger("pgtasks")


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True

    def __init__(
        self,
        host: str,
        port: int,
        list_problems: Callable[[], list[str]],
        metrics: MetricsCollector,
    ) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.list_problems = list_problems
        registry = CollectorRegistry()
        registry.register(metrics)
        super().__init__((host.strip("[]"), port), _Handler.factory(registry))

    def handle_error(self, *_: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # a probe that stopped waiting
            logger.exception("cannot answer an HTTP request")


class _Handler(MetricsHandler):
    server: _Server
    timeout = 10

    def do_GET(self) -> None:
        match self.path.partition("?")[0].rstrip("/"):
            case "/metrics":
                super().do_GET()
            case "/healthz":
                list_problems = self.server.list_problems()
                status = HTTPStatus.SERVICE_UNAVAILABLE if list_problems else HTTPStatus.OK
                self._send_text(status, "\n".join(list_problems) or "ok")
            case _:
                self._send_text(HTTPStatus.NOT_FOUND, "a worker serves /healthz and /metrics")

    do_HEAD = do_GET

    def _send_text(self, status: HTTPStatus, text: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(f"{text}\n".encode())


@contextmanager
def serve_health_endpoints(
    host: str, port: int, list_problems: Callable[[], list[str]], metrics: MetricsCollector
) -> Iterator[None]:
    """Serve inside the block. Raise `ConfigurationError` if the address cannot be bound."""
    try:
        server = _Server(host, port, list_problems, metrics)
    except OSError as error:
        raise ConfigurationError(
            f"cannot serve HTTP on {host}:{port}: {error.strerror}; choose another port or host"
        ) from None
    with server, closing(metrics):
        threading.Thread(
            target=server.serve_forever, args=[0.1], name="pgtasks-http", daemon=True
        ).start()
        logger.info("/healthz and /metrics are at %s:%d", host, server.server_address[1])
        try:
            yield
        finally:
            server.shutdown()
