"""A worker inside the user's own process."""

import asyncio
import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Self

from pgtasks.client.client import Client
from pgtasks.errors import ConfigurationError
from pgtasks.runtime.settings import WorkerSettings
from pgtasks.worker.crash_recovery import CrashRecoveryService, WorkerProcessRecord
from pgtasks.worker.monitor import Monitor
from pgtasks.worker.process import debounce_signal_handler, ensure_native_threads
from pgtasks.worker.shared_state import RunMode, SharedState
from pgtasks.worker.worker import Worker

logger = logging.getLogger("pgtasks")

_LOOP_CLOSE_TIMEOUT = 1.0
_RECOVERY_TIMEOUT = 5.0


class InProcessWorker:
    """What `app.worker()` returns. Call `run()`, or use it in `with` or `async with`.

    It has no supervisor, so it cannot kill a handler that ignores a stop request. That task stays
    active, under a lease that is still renewed, until the handler returns or the process exits.
    """

    def __init__(self, app: Client, settings: WorkerSettings) -> None:
        if settings.processes > 1 or settings.max_tasks or settings.max_memory:
            raise ConfigurationError(
                "processes, max_tasks and max_memory need a supervisor: use `pgtasks worker`"
            )
        ensure_native_threads()
        self._app = app
        self._settings = settings
        self._shared = SharedState(settings.lease)
        self._record: WorkerProcessRecord | None = None
        self._serve_task: asyncio.Task[None] | None = None
        self._result: Future[None] = Future()
        self.id = 0

    def run(self) -> None:
        """Serve until `stop()`, SIGTERM or SIGINT, or with `burst` until there is no work."""
        with self._handle_stop_signals(), self:
            while not self._result.done():
                wait([self._result], timeout=0.5)

    def stop(self) -> None:
        """Begin a graceful shutdown, from any thread. A second call interrupts running handlers."""
        header = self._shared.header
        header.run_mode = RunMode(header.run_mode).escalate_shutdown()

    def problems(self) -> list[str]:
        """Return the lines of /healthz: none if the worker is healthy."""
        problem = (
            self._record.get_health_problem(time.monotonic()) if self._record else "is starting"
        )
        return [f"the worker {problem}"] if problem else []

    async def wait(self) -> None:
        """Inside `async with`, wait until the worker has stopped, as a burst does by itself."""
        if self._serve_task:
            await asyncio.shield(self._serve_task)

    def __enter__(self) -> Self:
        """Serve in a background thread, with an event loop of its own."""
        ready: Future[None] = Future()
        result: Future[None] = Future()
        self._result = result

        async def serve() -> None:
            # The result is set here, because closing the loop waits for every async handler.
            try:
                await self._serve(lambda: ready.set_result(None))
            except BaseException as error:
                (result if ready.done() else ready).set_exception(error)
            else:
                result.set_result(None)

        self._thread = threading.Thread(
            target=asyncio.run, args=[serve()], name="pgtasks-worker", daemon=True
        )
        self._thread.start()
        if ready.exception():
            self._join_thread(ready)
        return self

    def __exit__(self, *_: object) -> None:
        self._shared.request_drain()
        self._join_thread(self._result)

    async def __aenter__(self) -> Self:
        """Serve with async handlers and lifespans on the running event loop."""
        ready = asyncio.get_running_loop().create_future()
        self._serve_task = asyncio.create_task(self._serve(lambda: ready.set_result(None)))
        await asyncio.wait([ready, self._serve_task], return_when=asyncio.FIRST_COMPLETED)
        if not ready.done():
            await self._serve_task
        return self

    async def __aexit__(self, *_: object) -> None:
        self._shared.request_drain()
        await self.wait()

    def _join_thread(self, result: Future[None]) -> None:
        """Closing an event loop starts a thread, which fails once the interpreter is exiting."""
        wait([result])
        self._thread.join(_LOOP_CLOSE_TIMEOUT)
        result.result()

    async def _serve(self, on_ready: Callable[[], None]) -> None:
        await asyncio.to_thread(self._app.db.check)
        monitor = Monitor(self._app, self._settings.http_host, self._settings.http_port)
        with monitor.serve(self.problems):
            await self._run_worker(monitor, on_ready)

    async def _run_worker(self, monitor: Monitor, on_ready: Callable[[], None]) -> None:
        app, settings = self._app, self._settings
        if self.id:
            self._shared = SharedState(settings.lease)
        registration = settings.build_registration(app.handlers, app.schedules.values())
        self.id = registration.id
        self._record = record = WorkerProcessRecord(registration, self._shared)
        worker = Worker(app, settings, registration, self._shared)
        recovery = CrashRecoveryService(app, settings)
        monitor.subscribe(worker.session.events)
        monitor.subscribe(recovery.session.events)
        recovery.heartbeat.add(record)
        recovery.start()
        try:
            while not (record.lease.is_acquired or recovery.heartbeat.last_error):
                await asyncio.sleep(0.002)
            async with worker.serve():
                on_ready()
                await worker.drained.wait()
        finally:
            thread = threading.Thread(
                target=_unregister_worker, args=[worker, recovery, record], daemon=True
            )
            thread.start()
            if not worker.in_flight:
                await asyncio.to_thread(thread.join)

    @contextmanager
    def _handle_stop_signals(self) -> Iterator[None]:
        is_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGTERM, signal.SIGINT) if is_main_thread else ()
        stop = debounce_signal_handler(self.stop)
        previous_handlers = {number: signal.signal(number, stop) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)


def _unregister_worker(
    worker: Worker, recovery: CrashRecoveryService, record: WorkerProcessRecord
) -> None:
    if count := len(worker.in_flight):
        logger.warning("%d tasks stay active until their outcomes are stored", count)
    while worker.in_flight:
        time.sleep(0.02)
    worker.close()
    record.was_shut_down = True
    recovery.recover_process(record, "stopped")
    recovery.close(_RECOVERY_TIMEOUT)
