"""One worker process: builds its services, and starts and stops them in order."""

import asyncio
import gc
import logging
import os
import signal
import sys
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager

from pgtasks.client.client import Client
from pgtasks.dao.workers import WorkerRegistration
from pgtasks.model.attempt import ClaimedTask
from pgtasks.model.outcomes import Completed
from pgtasks.runtime.executor import capture_context, enter_lifespans
from pgtasks.runtime.listener import Listener
from pgtasks.runtime.maintenance import CleanupService, Maintenance, Role
from pgtasks.runtime.service import Service
from pgtasks.runtime.session import WorkerSession
from pgtasks.runtime.settings import WorkerSettings
from pgtasks.worker.claimer import Claimer
from pgtasks.worker.metrics import send_metrics
from pgtasks.worker.outcome_writer import OutcomeWriter
from pgtasks.worker.process import initialize_child_process
from pgtasks.worker.runners import Runners
from pgtasks.worker.scheduler import SchedulerService
from pgtasks.worker.shared_state import SharedState
from pgtasks.worker.slots import InFlightTasks, Slots
from pgtasks.worker.watchdog import Watchdog

logger = logging.getLogger("pgtasks")

# One connection each for the claimer, the outcome writer, the scheduler and the cleanup service.
_POOL_SIZE = 4


class Worker:
    """Its host renews its lease and sets its run mode, through `shared`.

    `app_spec` says how another process imports the app. Only a supervised worker has one.
    """

    def __init__(
        self,
        app: Client,
        settings: WorkerSettings,
        registration: WorkerRegistration,
        shared: SharedState,
        app_spec: str | None = None,
    ) -> None:
        if not app.handlers:
            logger.warning(
                "the app has no tasks, so this worker runs none: "
                "import the modules that declare them before it starts"
            )
        loop = asyncio.get_running_loop()
        self._header = shared.header
        self._db = app.create_pool(_POOL_SIZE, settings.read_timeout)
        self.session = session = WorkerSession(app, self._db, settings, registration, shared.lease)
        self.drained = asyncio.Event()
        self.in_flight = InFlightTasks(shared)
        self._writer = OutcomeWriter(session, self.in_flight, self._handle_stored_outcomes)
        slots = Slots(
            session,
            shared,
            on_acquire=lambda slot, task: self._runners.dispatch_slot(slot, task),
            on_release=lambda: self._claimer.notify_free_slot(),
            on_outcome=self._writer.submit,
        )
        session.executor.loop, session.executor.on_ping = loop, slots.record_ping
        self._runners: Runners = Runners(session, slots, app_spec, shared.may_claim)
        self._claimer: Claimer = Claimer(
            session,
            shared,
            slots,
            self.in_flight,
            count_unstored=self._writer.count_queued,
            is_maintenance_idle=lambda: self._scheduler.is_idle(),
        )
        maintenance = Maintenance(
            session, Role.WORKER, lambda: max(s.last_outage_at for s in self._database_services)
        )
        self._cleanup = CleanupService(maintenance)
        self._scheduler: SchedulerService = SchedulerService(
            session,
            shared,
            slots,
            maintenance,
            on_work=self._claimer.notify_work,
            on_scale=self._claimer.wake,
            on_dead_worker=self._cleanup.request_rescue,
        )
        self._listener = Listener(
            app,
            self._db,
            settings.read_timeout,
            on_connect=self._poll_now,
            on_work=self._claimer.notify_work,
            on_maintenance=self._scheduler.reset_poll_interval,
        )
        self._watchdog = Watchdog(
            settings,
            shared,
            self._runners,
            self.in_flight,
            self._claimer,
            is_supervised=app_spec is not None,
            on_tick=self._handle_tick,
            on_mode_change=self._scheduler.wake,
            on_drained=lambda: loop.call_soon_threadsafe(self.drained.set),
        )
        self._database_services: list[Service] = [
            self._writer,
            self._scheduler,
            self._cleanup,
            self._claimer,
        ]

    @asynccontextmanager
    async def serve(self) -> AsyncIterator[None]:
        """Run the services inside the app's lifespans. Await `drained` before leaving the block."""
        async with enter_lifespans(self.session.app.lifespans) as worker_scope:
            self.session.executor.worker_scope = worker_scope
            self._runners.create_context = capture_context()
            for service in (
                *self._database_services,
                self._runners.subprocesses,
                self._listener,
                self._watchdog,
            ):
                service.start()
            try:
                yield
            finally:
                await asyncio.to_thread(self._stop_services)

    def count_ended_tasks(self) -> int:
        """Return how many handlers have ended."""
        return self._runners.slots.ended_count

    def close(self) -> None:
        """Stop storing outcomes, and close the connections."""
        self._writer.stop()
        self._writer.join(1)
        self._db.close()

    def _stop_services(self) -> None:
        for service in (
            self._watchdog,
            self._claimer,
            self._listener,
            self._cleanup,
            self._scheduler,
        ):
            service.stop()
        self._runners.subprocesses.close()
        self._runners.threads.close()
        self._cleanup.join(1)
        self._scheduler.join(1)
        self.session.events.flush_log(force=True)
        # A handler that ignores its stop request may still produce an outcome.
        if not self.in_flight:
            self.close()

    def _handle_tick(self, now: float) -> None:
        services = (*self._database_services, self._watchdog)
        self._header.is_healthy = not any(service.last_error for service in services)
        self.session.events.flush_log()

    def _handle_stored_outcomes(self, tasks: Sequence[ClaimedTask]) -> None:
        """Poll for the work that these outcomes have created, without waiting for NOTIFY."""
        if any(
            t.has_side_effects or t.admission_keys or type(t.outcome) is not Completed
            for t in tasks
        ):
            self._poll_now()
        elif self.session.settings.burst:
            self._claimer.wake()

    def _poll_now(self) -> None:
        self._scheduler.reset_poll_interval()
        self._claimer.reset_poll_interval()


class GarbageCollector(Service):
    """Frees the reference cycles that handlers leave, which an idle process would keep."""

    name = "collector"

    def __init__(self, count_ended_tasks: Callable[[], int]) -> None:
        super().__init__()
        self._count_ended_tasks = count_ended_tasks
        self._ended_count = 0

    def run_once(self) -> float:
        """Collect once a second after handlers have ended, for at most 0.5% of the time."""
        started_at = time.monotonic()
        if self._ended_count != (ended_count := self._count_ended_tasks()):
            self._ended_count = ended_count
            gc.collect()
        return max(1, 200 * (time.monotonic() - started_at))


def main() -> None:
    """The entry point of a worker process under the supervisor."""
    app, app_spec, settings, (registration, state_fd, metrics_fds) = initialize_child_process()
    shared = SharedState(settings.lease, state_fd)
    os.close(state_fd)
    # Batches create thousands of short-lived objects, none of them in a reference cycle.
    gc.set_threshold(50_000)
    # Each statement needs the GIL several times, and must not wait 5 ms for it behind handlers.
    sys.setswitchinterval(0.0005)
    signal.signal(signal.SIGTERM, lambda *_: shared.request_drain())

    async def serve() -> None:
        worker = Worker(app, settings, registration, shared, app_spec)
        GarbageCollector(worker.count_ended_tasks).start()
        with send_metrics(worker.session.events, metrics_fds):
            async with worker.serve():
                await worker.drained.wait()

    asyncio.run(serve())
