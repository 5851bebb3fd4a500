"""Connects a worker to /healthz and /metrics."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from pgtasks.client.client import Client
from pgtasks.client.event_dispatcher import EventDispatcher
from pgtasks.worker.metrics import MetricsAccumulator
lazy from pgtasks.worker.health_server import MetricsCollector, serve_health_endpoints


class Monitor:
    """Without a port it does nothing, and imports no HTTP server."""

    def __init__(self, app: Client, host: str, port: int | None) -> None:
        self._app = app
        self._host = host
        self._port = port
        self.metrics = None if port is None else MetricsAccumulator()

    def subscribe(self, events: EventDispatcher) -> None:
        """Count the events of a dispatcher in this process."""
        if self.metrics:
            events.listeners.append(self.metrics.record_batch)

    def serve(self, list_problems: Callable[[], list[str]]) -> AbstractContextManager[None]:
        """Serve both endpoints inside the block."""
        if self._port is None or self.metrics is None:
            return nullcontext()
        collector = MetricsCollector(self._app, self.metrics, list_problems)
        return serve_health_endpoints(self._host, self._port, list_problems, collector)
