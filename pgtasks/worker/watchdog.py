"""Enforces timeouts and shutdown. It does no database I/O, so no outage can delay it."""

import logging
import time
from collections.abc import Callable

import psutil

from pgtasks.model.attempt import NEVER, ClaimedTask, StopReason
from pgtasks.runtime.heartbeat import STOP_EXCLUSIVE
from pgtasks.runtime.service import Service
from pgtasks.runtime.settings import WorkerSettings
from pgtasks.worker.claimer import Claimer
from pgtasks.worker.runners import Runners
from pgtasks.worker.shared_state import RunMode, SharedState
from pgtasks.worker.slots import InFlightTasks

logger = logging.getLogger("pgtasks")

_INTERVAL = 0.025
# How long the last outcomes may take to be stored, once handlers have been asked to stop.
_FINAL_WRITE_TIMEOUT = 3.0
# How long the process may take to exit, with and without a handler that ignores its stop request.
_FORCED_EXIT_TIMEOUT = 0.5
_CLEAN_EXIT_TIMEOUT = 10.0


class Watchdog(Service):
    """Stops overdue handlers, recycles the process, and decides when the worker has drained."""

    name = "watchdog"

    def __init__(
        self,
        settings: WorkerSettings,
        shared: SharedState,
        runners: Runners,
        in_flight: InFlightTasks,
        claimer: Claimer,
        *,
        is_supervised: bool,
        on_tick: Callable[[float], None],
        on_mode_change: Callable[[], None],
        on_drained: Callable[[], object],
    ) -> None:
        super().__init__()
        self._settings = settings
        self._header = shared.header
        self._lease = shared.lease
        self._runners = runners
        self._slots = runners.slots
        self._in_flight = in_flight
        self._claimer = claimer
        self._is_supervised = is_supervised
        self._on_tick = on_tick
        self._on_mode_change = on_mode_change
        self._on_drained = on_drained
        self._process = psutil.Process()
        self._run_mode = RunMode.RUN
        self._shutdown_deadline = NEVER
        self._was_lease_expired = False
        self._stuck_tasks: set[ClaimedTask] = set()
        # When the event loop was sent a probe that it has not run yet.
        self._loop_probed_at: float | None = None

    def run_once(self) -> float:
        """Check every time limit once."""
        header, now = self._header, time.monotonic()
        header.last_seen_at = now
        self._read_run_mode(now)
        if (is_lease_expired := self._lease.has_expired(now)) and not self._was_lease_expired:
            logger.warning("the lease has run out, so other workers may take over running tasks")
        self._was_lease_expired = is_lease_expired
        running = self._stop_overdue_tasks(now)
        if self._slots.update_capacity():
            self._claimer.wake()
        self._claimer.release_stale_tasks(now)
        if (
            self._is_supervised
            and not header.is_recycling
            and (reason := self._get_recycle_reason())
        ):
            logger.warning("replacing this process: %s", reason)
            self._slots.close()
            header.is_recycling = True
        if self._run_mode >= RunMode.DRAIN or header.is_recycling or header.is_out_of_work:
            self._exit_if_drained(now, running)
        self._on_tick(now)
        return _INTERVAL

    def _read_run_mode(self, now: float) -> None:
        if (run_mode := RunMode(self._header.run_mode)) != self._run_mode:
            self._run_mode = run_mode
            self._runners.executor.stopping = run_mode >= RunMode.DRAIN
            delay = run_mode.get_shutdown_delay(self._settings.shutdown_timeout)
            self._shutdown_deadline = min(self._shutdown_deadline, now + delay)
            self._on_mode_change()

    def _stop_overdue_tasks(self, now: float) -> list[ClaimedTask]:
        running = self._slots.list_running()
        is_lease_ending = self._lease.is_below(STOP_EXCLUSIVE, now)
        for slot, task in running:
            if task.stop_reason:
                continue
            if reason := task.get_stop_reason(now):
                self._slots.stop_task(slot, task, reason)
            elif now >= self._shutdown_deadline:
                self._slots.stop_task(slot, task, StopReason.SHUTDOWN)
            elif is_lease_ending and task.is_exclusive:
                self._slots.stop_task(slot, task, StopReason.LEASE)
        stuck_tasks = {task for _, task in running if self._is_stuck(task, now)}
        for task in list(filter(self._runners.is_isolated, stuck_tasks)):
            self._runners.subprocesses.kill_process(task)
            stuck_tasks.remove(task)
        for task in stuck_tasks - self._stuck_tasks:
            description = task.stop_at_reason.value
            logger.warning("%s #%d %s, and has not stopped", task.name, task.id, description)
        self._stuck_tasks = stuck_tasks
        return [task for _, task in running]

    def _is_stuck(self, task: ClaimedTask, now: float) -> bool:
        """A handler that is likely to observe its stop request gets a longer grace period."""
        if not (reason := task.stop_reason):
            return False
        may_observe = self._runners.has_async_handler(task) or reason is StopReason.CANCELLED
        return now - task.stop_at > (
            2.0 if may_observe and reason is not StopReason.SHUTDOWN else 0.5
        )

    def _get_recycle_reason(self) -> str | None:
        max_tasks, max_memory = self._settings.max_tasks, self._settings.max_memory
        if self._run_mode >= RunMode.DRAIN:
            return None
        # Beside a draining predecessor no replacement can start, so this process keeps serving
        # until it could exit at once.
        is_only_stuck = len(self._in_flight) <= len(self._stuck_tasks)
        if self._stuck_tasks and (is_only_stuck or not self._header.has_predecessor):
            return "a handler ignores its stop request, and a thread cannot be killed"
        if max_tasks and self._claimer.count_accepted() >= max_tasks and not self._in_flight:
            return f"it has run {max_tasks} tasks"
        if max_memory and self._slots.ended_count:
            megabytes = self._process.memory_info().rss // 2**20
            if megabytes > max_memory:
                return f"it uses {megabytes} MB"
        return None

    def _exit_if_drained(self, now: float, running: list[ClaimedTask]) -> None:
        self._claimer.stop()
        # Read in this order, so that no concurrent claim or outcome hides a running task.
        is_claiming, in_flight_count = self._claimer.is_running, len(self._in_flight)
        blocked = {task for task in self._stuck_tasks if not task.ended_at}
        if blocked and self._is_event_loop_blocked(now):
            blocked.update(
                filter(self._runners.is_async, running), self._runners.event_loop.queued_tasks
            )
        is_drained = not is_claiming and in_flight_count <= len(blocked)
        if is_drained or now > self._shutdown_deadline + _FINAL_WRITE_TIMEOUT:
            self.stop()
            self._header.exit_deadline = now + (
                _FORCED_EXIT_TIMEOUT if blocked else _CLEAN_EXIT_TIMEOUT
            )
            self._on_drained()

    def _is_event_loop_blocked(self, now: float) -> bool:
        if (probed_at := self._loop_probed_at) is None:
            self._loop_probed_at = probed_at = now
            self._runners.event_loop.loop.call_soon_threadsafe(self._acknowledge_probe)
        return now - probed_at > 1

    def _acknowledge_probe(self) -> None:
        self._loop_probed_at = None
