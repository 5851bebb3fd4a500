"""Where a handler runs: in a thread, on the event loop, or in a subprocess.

A runner takes tasks for its slot until the ready queue is empty. It transfers the slot to
another runner when the next task is of another kind.
"""

import asyncio
import logging
import queue
import threading
from collections.abc import Callable
from functools import partial
from time import monotonic

from pgtasks.model.attempt import ClaimedTask
from pgtasks.runtime.executor import capture_context
from pgtasks.runtime.session import WorkerSession
from pgtasks.worker.slots import Slot, Slots
from pgtasks.worker.subprocess_runner import SubprocessRunner

logger = logging.getLogger("pgtasks")

# Handlers that never await still yield to the event loop this often.
_MAX_LOOP_TURN_SECONDS = 0.005


class Runners:
    """Chooses the runner for each task."""

    def __init__(
        self,
        session: WorkerSession,
        slots: Slots,
        app_spec: str | None,
        may_claim: Callable[[float], bool],
    ) -> None:
        self._handlers = session.app.handlers
        # Only under a supervisor does a crash lead to isolation.
        self._isolates_crashes = app_spec is not None
        self.executor = session.executor
        self.slots = slots
        # Replaced inside the lifespans, so that each delivery inherits what they have set.
        self.create_context = capture_context()
        self.threads = ThreadRunner(self)
        self.event_loop = AsyncRunner(self)
        self.subprocesses = SubprocessRunner(
            session, slots, app_spec, may_claim=may_claim, resume_slot=self._resume_slot
        )

    def is_isolated(self, task: ClaimedTask) -> bool:
        """Return whether `task` runs in a subprocess."""
        if task.requires_isolation and self._isolates_crashes:
            return True
        return self._handlers[task.name].isolated

    def has_async_handler(self, task: ClaimedTask) -> bool:
        """Return whether the handler of `task` is a coroutine function."""
        return self._handlers[task.name].is_async

    def is_async(self, task: ClaimedTask) -> bool:
        """Return whether `task` runs on this process's event loop."""
        return self._handlers[task.name].is_async and not self.is_isolated(task)

    def dispatch_slot(self, slot: Slot, first_ready_task: ClaimedTask) -> None:
        """Pass a new slot to the runner that its first task is likely to need."""
        if self.is_isolated(first_ready_task):
            self._resume_slot(slot)
        else:
            runner = self.event_loop if self.is_async(first_ready_task) else self.threads
            runner.submit_slot(slot, None)

    def transfer_slot(self, slot: Slot, task: ClaimedTask) -> None:
        """Pass `slot` to the runner of `task`, which is the next to run in it."""
        if self.is_isolated(task):
            self.subprocesses.submit_slot(slot, task)
        else:
            (self.event_loop if self.is_async(task) else self.threads).submit_slot(slot, task)

    def _resume_slot(self, slot: Slot) -> None:
        if task := self.slots.pop_next_task(slot):
            self.transfer_slot(slot, task)


class ThreadRunner:
    """Runs sync handlers in threads."""

    def __init__(self, runners: Runners) -> None:
        self._runners = runners
        self._queue: queue.SimpleQueue[tuple[Slot, ClaimedTask | None] | None] = queue.SimpleQueue()
        self._idle_threads = threading.Semaphore(0)

    def submit_slot(self, slot: Slot, task: ClaimedTask | None) -> None:
        """Serve `slot` in a thread, starting with `task` if one is given."""
        self._queue.put((slot, task))
        if not self._idle_threads.acquire(blocking=False):
            try:
                threading.Thread(target=self._run, name="pgtasks-handler", daemon=True).start()
            except RuntimeError as error:
                logger.warning("a slot waits for a free thread: %s", error)

    def close(self) -> None:
        """Make each thread exit once it is idle."""
        self._queue.put(None)

    def _run(self) -> None:
        while request := self._queue.get():
            self._serve_slot(*request)
            del request
            self._idle_threads.release()
        self.close()

    def _serve_slot(self, slot: Slot, task: ClaimedTask | None) -> None:
        runners, slots = self._runners, self._runners.slots
        handlers, run = runners.executor.app.handlers, runners.executor.run
        create_context = runners.create_context
        slot.interrupt = None
        while task := task or slots.pop_next_task(slot):
            definition = handlers[task.name]
            is_plain = not (definition.is_async or definition.isolated or task.requires_isolation)
            if not is_plain and (definition.is_async or runners.is_isolated(task)):
                runners.transfer_slot(slot, task)
                return
            if slots.start_task(slot, task):
                slots.end_task(slot, task, create_context().run(run, task))
            task = None


class AsyncRunner:
    """Runs each async handler in an eager asyncio task."""

    def __init__(self, runners: Runners) -> None:
        self._runners = runners
        self.loop = asyncio.get_running_loop()
        # Tasks that a thread has passed on, and that the event loop has not taken yet.
        self.queued_tasks: set[ClaimedTask] = set()
        self._suspended: dict[ClaimedTask, asyncio.Task[None]] = {}

    def submit_slot(self, slot: Slot, task: ClaimedTask | None) -> None:
        """Serve `slot` on the event loop, starting with `task` if one is given."""
        if task:
            self.queued_tasks.add(task)
        self.loop.call_soon_threadsafe(self._serve_slot, slot, task)

    def _serve_slot(self, slot: Slot, task: ClaimedTask | None) -> None:
        runners, slots, loop = self._runners, self._runners.slots, self.loop
        handlers, create_context = runners.executor.app.handlers, runners.create_context
        yield_at = monotonic() + _MAX_LOOP_TURN_SECONDS
        slot.interrupt = self._request_cancellation
        self.queued_tasks.discard(task)
        while task := task or slots.pop_next_task(slot):
            definition = handlers[task.name]
            is_plain = definition.is_async and not (definition.isolated or task.requires_isolation)
            if not (is_plain or runners.is_async(task)):
                runners.transfer_slot(slot, task)
                return
            if slots.start_task(slot, task):
                coroutine = self._run_handler(slot, task)
                running = asyncio.Task(
                    coroutine, loop=loop, context=create_context(), eager_start=True
                )
                if not running.done():
                    self._suspended[task] = running
                    running.add_done_callback(partial(self._resume_slot, slot, task))
                    return
                if task.ended_at > yield_at:
                    loop.call_soon(self._serve_slot, slot, None)
                    return
            task = None

    async def _run_handler(self, slot: Slot, task: ClaimedTask) -> None:
        runners = self._runners
        runners.slots.end_task(slot, task, await runners.executor.arun(task))

    def _resume_slot(self, slot: Slot, task: ClaimedTask, _: object) -> None:
        del self._suspended[task]
        self._serve_slot(slot, None)

    def _request_cancellation(self, task: ClaimedTask) -> None:
        self.loop.call_soon_threadsafe(self._cancel_handler, task)

    def _cancel_handler(self, task: ClaimedTask) -> None:
        """Runs on the event loop, so the handler is either suspended or has ended."""
        if running := self._suspended.get(task):
            task.stop_observed = True
            running.cancel()
