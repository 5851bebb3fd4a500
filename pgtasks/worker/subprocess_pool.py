"""The subprocesses of one worker process, and which tasks may share one.

A task that is declared `isolated` has a subprocess to itself. A *suspect*, whose earlier attempt
ended with its process, may share one with other suspects. When a shared subprocess dies, its tasks
are refunded and next run in groups of half that size. Only a task that dies alone is charged.
"""

import os
import queue
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path

from pgtasks.client.definition import TaskDefinition
from pgtasks.client.loader import get_configured_app_spec
from pgtasks.errors import ConfigurationError, WorkerLost
from pgtasks.model.attempt import NEVER, ClaimedTask, StopReason
from pgtasks.model.outcomes import INTERRUPTED, NOT_STARTED, Outcome
from pgtasks.runtime.executor import Executor
from pgtasks.runtime.settings import MAX_CONCURRENCY, WorkerSettings
from pgtasks.worker import subprocess_server
from pgtasks.worker.process import ChildProcess
from pgtasks.worker.subprocess_server import Ping, Ready, Result, ShutdownNotice, Start, Stop

# Suspects use this many subprocesses, and suspects from groups that have died as many again.
MAX_SUSPECT_PROCESSES = 4

_IDLE_TIMEOUT = 30
_START_TIMEOUT = 120
_EXIT_TIMEOUT = 2
_MAX_RECORDED_GROUP_SIZES = 10 * MAX_CONCURRENCY

type OutcomeCallback = Callable[[Outcome], None]


class TaskSubprocess:
    """The worker's end of one subprocess. No method blocks on it, except `join`."""

    def __init__(
        self,
        executor: Executor,
        settings: WorkerSettings,
        app_spec: str,
        *,
        on_change: Callable[[], None],
        on_group_exit: Callable[[Sequence[ClaimedTask]], None],
    ) -> None:
        self.app_spec = app_spec
        self.is_ready = False
        self.exit_description: str | None = None
        self.idle_since = time.monotonic()
        # The running tasks, and the most that they allow in this process.
        self.tasks: dict[int, tuple[ClaimedTask, OutcomeCallback]] = {}
        self.max_group_size = 1
        self.runs_suspects = False
        self._executor = executor
        self._on_change = on_change
        self._on_group_exit = on_group_exit
        self._lock = threading.Lock()
        self._outbox: queue.Queue[object] = queue.Queue()
        self._has_shutdown_notice = False
        self._exit_deadline = NEVER
        self._pipe, child_pipe = Pipe()
        with child_pipe:
            fd, module = child_pipe.fileno(), subprocess_server.__name__
            self._process = ChildProcess(module, executor.app, app_spec, settings, fd, [fd])
        self.kill = self._process.kill
        self._receiver = threading.Thread(target=self._receive_messages, daemon=True)
        self._receiver.start()
        threading.Thread(target=self._send_messages, daemon=True).start()

    @property
    def is_available(self) -> bool:
        """Whether the subprocess can take a task."""
        return self.is_ready and not self._process.is_killed and self._exit_deadline == NEVER

    def run_task(self, task: ClaimedTask, max_group_size: int, on_outcome: OutcomeCallback) -> None:
        """Start `task`. Another thread calls `on_outcome` when it ends."""
        with self._lock:
            if is_available := self.is_available:
                previous_size = self.max_group_size if self.tasks else max_group_size
                self.max_group_size = min(previous_size, max_group_size)
                self.runs_suspects = not self._executor.app.handlers[task.name].isolated
                self.tasks[task.id] = (task, on_outcome)
                self._outbox.put(Start(task, use_main_thread=max_group_size == 1))
        if not is_available:
            on_outcome(NOT_STARTED)

    def stop_task(self, task: ClaimedTask) -> None:
        """Kill the subprocess if `task` is alone in it, and otherwise ask the handler to stop."""
        with self._lock:
            if self.tasks.keys() == {task.id}:
                self.kill()
            elif task.id in self.tasks and task.stop_reason:
                self._outbox.put(Stop(task.id, task.stop_reason))

    def send_shutdown_notice(self) -> None:
        """Make `ctx.stopping` true."""
        with self._lock:
            if self.is_available and not self._has_shutdown_notice:
                self._has_shutdown_notice = True
                self._outbox.put(ShutdownNotice())

    def request_exit(self) -> None:
        """Let the subprocess leave its lifespans, and kill it if it takes too long."""
        with self._lock:
            if self._exit_deadline == NEVER and self.exit_description is None:
                is_idle = self.is_ready and not self.tasks
                self._exit_deadline = time.monotonic() + (_EXIT_TIMEOUT if is_idle else 0)
                self._outbox.put(None)

    def join(self) -> None:
        """Wait for the exit."""
        self._receiver.join(2 * _EXIT_TIMEOUT)

    def _send_messages(self) -> None:
        with suppress(OSError, queue.ShutDown):
            while True:
                self._pipe.send(self._outbox.get())

    def _receive_messages(self) -> None:
        start_deadline = time.monotonic() + _START_TIMEOUT
        with suppress(EOFError, OSError):
            # The process is polled, because its forks can keep the pipe open.
            while (has_message := self._pipe.poll(0.1)) or self._process.poll() is None:
                if has_message:
                    self._handle_message(self._pipe.recv())
                now = time.monotonic()
                if now > self._exit_deadline or (now > start_deadline and not self.is_ready):
                    break
        self._handle_exit()

    def _handle_message(self, message: Ready | Ping | Result) -> None:
        if isinstance(message, Ready):
            self.is_ready, self.idle_since = True, time.monotonic()
            self._on_change()
            return
        task, on_outcome = self.tasks[message.task_id]
        task.progress = message.progress
        if isinstance(message, Ping):
            self._executor.record_ping(task)
            return
        task.saved_state, task.has_side_effects = message.saved_state, message.has_side_effects
        task.stream_batch = message.stream_batch
        task.ended_at = self.idle_since = time.monotonic()
        with self._lock:
            del self.tasks[task.id]
        on_outcome(message.outcome)
        self._on_change()

    def _handle_exit(self) -> None:
        # Its tasks may run again only once the whole process group is gone.
        exit_description = self._process.close(0.1)
        with self._lock:
            self.exit_description = exit_description
            group = list(self.tasks.values())
            self.tasks.clear()
            self._outbox.shutdown(immediate=True)
        self._pipe.close()
        if len(group) > 1:
            self._on_group_exit([task for task, _ in group])
        for task, on_outcome in group:
            task.ended_at = time.monotonic()
            # In a group, a task can time out because another one blocks the process.
            if len(group) > 1 and task.stop_reason in (
                None,
                StopReason.TIMEOUT,
                StopReason.STALLED,
            ):
                on_outcome(INTERRUPTED)
            elif task.stop_reason:
                on_outcome(self._executor.build_stop_outcome(task, task.stop_reason))
            else:
                on_outcome(
                    self._executor.build_lost_outcome(task, f"its process {exit_description}")
                )
        self._on_change()


class SubprocessPool:
    """Reuses subprocesses, because each has to import the app. One thread calls its methods."""

    def __init__(
        self,
        executor: Executor,
        settings: WorkerSettings,
        app_spec: str | None,
        on_change: Callable[[], None],
    ) -> None:
        self._executor = executor
        self._settings = settings
        self._on_change = on_change
        self._handlers = executor.app.handlers
        self._app_specs = {
            name: app_spec or _derive_app_spec(definition)
            for name, definition in self._handlers.items()
            if app_spec or definition.isolated
        }
        self.processes: list[TaskSubprocess] = []
        # Each starting process, with the task that fails if it cannot start.
        self._starting: dict[TaskSubprocess, ClaimedTask] = {}
        self._group_sizes: OrderedDict[int, int] = OrderedDict()

    @property
    def is_starting(self) -> bool:
        """Whether a subprocess is still importing the app."""
        return bool(self._starting)

    def get_max_group_size(self, task: ClaimedTask) -> int:
        """Return how many tasks may run in one subprocess if `task` is among them."""
        # A task with `max_attempts=1` must not start twice, so it cannot be refunded.
        # A refunded batch may not form again, so its recorded group size would be lost.
        definition = self._handlers[task.name]
        if definition.isolated or definition.batch or task.max_attempts == 1:
            return 1
        return self._group_sizes.get(task.id, MAX_CONCURRENCY)

    def find_process(self, task: ClaimedTask) -> TaskSubprocess | None:
        """Return a subprocess in which `task` can start now."""
        app_spec, size = self._app_specs[task.name], self.get_max_group_size(task)
        if self._may_use_empty_process(task):
            idle = (p for p in self.processes if p.is_available and not p.tasks)
            return next((process for process in idle if process.app_spec == app_spec), None)
        groups = [
            p
            for p in self._list_groups(task)
            if p.is_available and len(p.tasks) < min(size, p.max_group_size)
        ]
        return min(groups, key=lambda process: len(process.tasks), default=None)

    def start_processes(self, tasks: Sequence[ClaimedTask]) -> dict[ClaimedTask, Exception]:
        """Start subprocesses for waiting `tasks`. Return those whose subprocess could not start."""
        errors: dict[ClaimedTask, Exception] = {}
        for process, task in list(self._starting.items()):
            if process.is_ready:
                del self._starting[process]
                self.processes.append(process)
                self._on_change()
                return errors
            if description := process.exit_description:
                del self._starting[process]
                errors[task] = WorkerLost(
                    f"the process for an isolated task {description} as it started"
                )
        planned_count = 0
        for task in tasks:
            # Imports are CPU-bound, so starting more processes at once only slows each.
            if planned_count == (os.process_cpu_count() or 1):
                break
            if task not in errors and self._may_use_empty_process(task, planned_count):
                planned_count += 1
                try:
                    if planned_count > len(self._starting):
                        self._start_process(task)
                except Exception as error:
                    errors[task] = error
        return errors

    def close_idle_processes(self, *, is_draining: bool) -> None:
        """Close the subprocesses that have been idle for 30 s, or with `is_draining` at all."""
        idle_before = time.monotonic() - (0 if is_draining else _IDLE_TIMEOUT)
        for process in list(self.processes):
            if process.exit_description:
                self.processes.remove(process)
            elif not process.tasks and process.idle_since < idle_before:
                process.request_exit()

    def close(self) -> None:
        """Close every subprocess, and wait for the exits."""
        processes = [*self.processes, *self._starting]
        for process in processes:
            process.request_exit()
        for process in processes:
            process.join()

    def _may_use_empty_process(self, task: ClaimedTask, planned_count: int = 0) -> bool:
        if self._handlers[task.name].isolated:
            return True
        return len(self._list_groups(task)) + planned_count < MAX_SUSPECT_PROCESSES

    def _list_groups(self, task: ClaimedTask) -> list[TaskSubprocess]:
        """Suspects from a group that has died stay apart from the other suspects."""
        is_unsplit = self.get_max_group_size(task) == MAX_CONCURRENCY
        groups = (process for process in self.processes if process.tasks and process.runs_suspects)
        return [
            group for group in groups if (group.max_group_size == MAX_CONCURRENCY) == is_unsplit
        ]

    def _start_process(self, task: ClaimedTask) -> None:
        # An idle process that `task` cannot use makes way, so that processes never outnumber slots.
        app_spec = self._app_specs[task.name]
        for process in self.processes:
            if not process.tasks and process.app_spec != app_spec:
                process.request_exit()
        process = TaskSubprocess(
            self._executor,
            self._settings,
            app_spec,
            on_change=self._on_change,
            on_group_exit=self._split_group,
        )
        self._starting[process] = task

    def _split_group(self, tasks: Sequence[ClaimedTask]) -> None:
        """A task that had been asked to stop is the likely cause, and next runs alone."""
        for task in tasks:
            self._group_sizes[task.id] = 1 if task.stop_reason else len(tasks) // 2
        while len(self._group_sizes) > _MAX_RECORDED_GROUP_SIZES:
            self._group_sizes.popitem(last=False)


def _derive_app_spec(definition: TaskDefinition) -> str:
    """Without `--app`, a subprocess finds the app through the task itself."""
    if definition.is_from_router:
        if app_spec := get_configured_app_spec():
            return app_spec
        raise ConfigurationError(
            f"the isolated task {definition.name} is declared on a Router, so its subprocess "
            "cannot find the app through it: set PGTASKS_APP, or app in [tool.pgtasks]"
        )
    function = definition.function
    module = sys.modules.get(function.__module__)
    spec, file = getattr(module, "__spec__", None), getattr(module, "__file__", None)
    if "<locals>" in function.__qualname__ or not (spec or file):
        raise ConfigurationError(
            f"the isolated task {definition.name} must be defined at the top level of a module, "
            "so that another process can import it"
        )
    return f"{spec.name if spec else Path(str(file)).stem}:{function.__qualname__}"
