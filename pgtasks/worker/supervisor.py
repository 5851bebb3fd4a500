"""`pgtasks worker`: starts, restarts and kills worker processes, and renews their leases."""

import logging
import signal
import time
from typing import NamedTuple

import msgspec

from pgtasks.client.client import Client
from pgtasks.db.urls import describe_url
from pgtasks.model.attempt import NEVER
from pgtasks.runtime.heartbeat import KILL_EXCLUSIVE
from pgtasks.runtime.settings import WorkerSettings
from pgtasks.worker.crash_recovery import CrashRecoveryService, WorkerProcessRecord
from pgtasks.worker.metrics import receive_metrics
from pgtasks.worker.monitor import Monitor
from pgtasks.worker.process import (
    STOP_SIGNALS,
    ChildProcess,
    debounce_signal_handler,
    ensure_native_threads,
)
from pgtasks.worker.shared_state import RunMode, SharedState, create_shared_file

logger = logging.getLogger("pgtasks")

_INTERVAL = 0.02
# A process whose watchdog has been silent for this long cannot stop its own handlers.
_UNRESPONSIVE_SECONDS = 1.0
_MIN_HANG_SECONDS = 2.0
_MAX_RESTART_DELAY = 10.0
_RECOVERY_TIMEOUT = 5.0
# One that serves, and one that drains.
_MAX_PROCESSES_PER_POSITION = 2

_PAUSE_MODES: dict[int, RunMode] = {signal.SIGTSTP: RunMode.QUIET, signal.SIGCONT: RunMode.RUN}
_MODE_MESSAGES = {
    RunMode.RUN: "claiming again",
    RunMode.QUIET: "quiet: finishing running tasks and claiming no more",
    RunMode.DRAIN: "stopping once running tasks have finished; signal again to stop now",
    RunMode.STOP: "stopping now",
}


class _PendingStart(NamedTuple):
    # From 0 to `processes` - 1. A process and its replacement share the slots of one position.
    position: int
    start_at: float
    concurrency: int
    is_quieted: bool


class _WorkerProcess:
    def __init__(
        self,
        app: Client,
        app_spec: str,
        settings: WorkerSettings,
        monitor: Monitor,
        start: _PendingStart,
    ) -> None:
        self.position = start.position
        registration = settings.build_registration(app.handlers, app.schedules.values())
        with create_shared_file() as file, receive_metrics(monitor.metrics) as metrics_fds:
            self.shared = SharedState(settings.lease, file.fileno())
            self.header = self.shared.header
            self.header.is_quieted = start.is_quieted
            # It has no slot until the supervisor has counted those of its predecessor.
            self.header.reserved_slots = settings.concurrency
            payload, fds = (registration, file.fileno(), metrics_fds), [file.fileno(), *metrics_fds]
            self.process = ChildProcess(
                "pgtasks.worker.worker", app, app_spec, settings, payload, fds
            )
        registration = msgspec.structs.replace(registration, pid=self.process.pid)
        self.record = WorkerProcessRecord(registration, self.shared)
        self.started_at = self._busy_at = time.monotonic()
        self.is_replaced = False
        self.kill_reason: str | None = None

    def is_hung(self, now: float, timeout: float) -> bool:
        """Silence does not count during start and exit, or while a handler may hold the GIL."""
        header, entries = self.header, self.shared.read_entries()
        if not header.last_seen_at or header.exit_deadline or any(e.stop_at for _, e in entries):
            self._busy_at = now
        return bool(now - max(header.last_seen_at, self._busy_at) > timeout)

    def kill(self, reason: str) -> None:
        self.kill_reason = self.kill_reason or reason
        self.process.kill()


class Supervisor:
    """`app_spec` is the `module:attribute` by which the worker processes import `app`."""

    def __init__(self, app: Client, app_spec: str, settings: WorkerSettings) -> None:
        ensure_native_threads()
        self._app = app
        self._app_spec = app_spec
        self._settings = settings
        self._monitor = Monitor(app, settings.http_host, settings.http_port)
        self._recovery = CrashRecoveryService(app, settings)
        self._monitor.subscribe(self._recovery.session.events)
        self._children: list[_WorkerProcess] = []
        self._pending_starts = [
            _PendingStart(position, 0, settings.concurrency, False)
            for position in range(settings.processes)
        ]
        self._run_mode = RunMode.RUN
        self._shutdown_deadline = NEVER
        self._crash_count = 0
        self._has_any_started = False
        self._exit_code = 0
        self._checked_at = self._resumed_at = 0.0

    def run(self) -> int:
        """Serve until a signal stops it, and return the exit code. Call it in the main thread."""
        stop = debounce_signal_handler(self._escalate_shutdown)
        for number in (*STOP_SIGNALS, signal.SIGCONT):
            signal.signal(number, self._set_pause_mode if number in _PAUSE_MODES else stop)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        self._app.db.check()
        self._app.close()
        with self._monitor.serve(self.list_problems):
            self._supervise_processes()
        return self._exit_code

    def list_problems(self) -> list[str]:
        """Return the lines of /healthz: none if the worker is healthy."""
        services = (self._recovery.heartbeat, self._recovery)
        problems = [service.last_error for service in services if service.last_error]
        if self._pending_starts:
            problems.append("a process is waiting to be restarted")
        for child in list(self._children):
            if not child.is_replaced and (
                problem := child.record.get_health_problem(time.monotonic())
            ):
                problems.append(f"process {child.process.pid} {problem}")
        return problems

    def _supervise_processes(self) -> None:
        logger.info(
            "serving %s of %s (tasks known: %d, concurrency: %d, processes: %d)",
            ", ".join(self._settings.queues or ["every queue"]),
            describe_url(self._app.conninfo),
            len(set(self._app.handlers.values())),
            self._settings.concurrency,
            self._settings.processes,
        )
        self._recovery.start()
        logged_mode = self._run_mode
        try:
            while self._children or (self._pending_starts and self._run_mode < RunMode.DRAIN):
                if logged_mode != (logged_mode := self._run_mode):
                    logger.info(_MODE_MESSAGES[logged_mode])
                self._check_processes(time.monotonic())
                time.sleep(_INTERVAL)
        finally:
            for child in self._children:
                child.process.close()
                self._recovery.recover_process(
                    child.record, "was killed because its supervisor failed"
                )
            self._recovery.close(_RECOVERY_TIMEOUT)
        logger.info("stopped")

    def _escalate_shutdown(self) -> None:
        self._run_mode = self._run_mode.escalate_shutdown()

    def _set_pause_mode(self, number: int, _: object) -> None:
        if self._run_mode < RunMode.DRAIN:
            self._run_mode = _PAUSE_MODES[number]

    def _check_processes(self, now: float) -> None:
        if now - self._checked_at > _UNRESPONSIVE_SECONDS:
            # The worker processes were probably paused too, so their silence proves nothing.
            self._resumed_at = now
        self._checked_at = now
        delay = self._run_mode.get_shutdown_delay(self._settings.shutdown_timeout)
        self._shutdown_deadline = min(self._shutdown_deadline, now + delay)
        for child in list(self._children):
            if (exit_code := child.process.poll()) is None:
                self._check_process(child, now)
            else:
                self._reap_process(child, exit_code, now)
        for start in list(self._pending_starts):
            is_full = len(self._list_processes(start.position)) >= _MAX_PROCESSES_PER_POSITION
            if start.start_at <= now and not is_full and self._run_mode < RunMode.DRAIN:
                settings = msgspec.structs.replace(self._settings, concurrency=start.concurrency)
                child = _WorkerProcess(self._app, self._app_spec, settings, self._monitor, start)
                self._recovery.heartbeat.add(child.record)
                self._children.append(child)
                self._pending_starts.remove(start)

    def _list_processes(self, position: int) -> list[_WorkerProcess]:
        return [child for child in self._children if child.position == position]

    def _check_process(self, child: _WorkerProcess, now: float) -> None:
        header, read_entries = child.header, child.shared.read_entries
        if header.run_mode < RunMode.DRAIN or self._run_mode > header.run_mode:
            header.run_mode = self._run_mode
        others = [other for other in self._list_processes(child.position) if other is not child]
        header.has_predecessor = bool(others)
        header.reserved_slots = sum(other.header.occupied_slots for other in others)
        self._has_any_started |= header.last_seen_at > 0
        if header.is_recycling:
            self._schedule_replacement(child, now)
        is_unresponsive = now - max(header.last_seen_at, self._resumed_at) > _UNRESPONSIVE_SECONDS
        shutdown_margin = 0.5 if is_unresponsive and not header.exit_deadline else 15
        if 0 < header.exit_deadline < now:
            child.kill("was stopped to end a handler that would not stop")
        elif now > self._shutdown_deadline + shutdown_margin:
            child.record.was_shut_down = True
            child.kill("did not shut down in time")
        elif is_unresponsive and any(
            e.is_overdue(now - _UNRESPONSIVE_SECONDS) for _, e in read_entries()
        ):
            child.kill("was killed because a handler overran its time and held the interpreter")
        elif child.shared.lease.is_below(KILL_EXCLUSIVE, now) and any(
            entry.is_exclusive and entry.stop_at for _, entry in read_entries()
        ):
            child.kill("was killed because it could not renew its lease")
        elif is_unresponsive and child.is_hung(now, max(self._settings.lease, _MIN_HANG_SECONDS)):
            child.kill("was killed because it hung outside any handler")

    def _reap_process(self, child: _WorkerProcess, exit_code: int, now: float) -> None:
        header = child.header
        self._children.remove(child)
        # Its tasks may run again only once its whole process group is gone.
        exit_description = child.process.close()
        exit_description = child.kill_reason or exit_description
        was_planned = bool(header.exit_deadline)
        child.record.was_shut_down |= was_planned and header.run_mode >= RunMode.DRAIN
        has_crashed = bool(header.last_seen_at) and not was_planned
        self._recovery.recover_process(child.record, exit_description, has_crashed=has_crashed)
        is_finished = self._run_mode >= RunMode.DRAIN or (was_planned and header.is_out_of_work)
        consequence = ""
        # SIGKILL comes from outside, and does not show that the app is broken.
        if exit_code != -signal.SIGKILL and not (header.last_seen_at or self._has_any_started):
            consequence = ", so the worker could not start"
            self._exit_code, self._run_mode = 1, max(self._run_mode, RunMode.DRAIN)
        elif not (child.is_replaced or is_finished):
            was_stable = was_planned or now - child.started_at > _MAX_RESTART_DELAY
            self._crash_count = 0 if was_stable else self._crash_count + 1
            delay = min(0.05 * (2 ** min(self._crash_count, 10) - 1), _MAX_RESTART_DELAY)
            self._schedule_replacement(child, now + delay)
            consequence = f"; the next starts in {delay:.2f} s"
        if exit_code or not was_planned:
            logger.warning("process %d %s%s", child.process.pid, exit_description, consequence)

    def _schedule_replacement(self, child: _WorkerProcess, start_at: float) -> None:
        """The replacement keeps the concurrency and status that an operator has set."""
        if not child.is_replaced:
            child.is_replaced = True
            concurrency = child.record.registration.concurrency
            self._pending_starts.append(
                _PendingStart(child.position, start_at, concurrency, child.header.is_quieted)
            )
