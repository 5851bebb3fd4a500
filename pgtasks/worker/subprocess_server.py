"""The subprocess in which isolated handlers run, and the messages that it exchanges.

The worker sends `Start`, `Stop` and `ShutdownNotice`. The subprocess sends `Ready`, `Ping` and
`Result`, and exits on `None` or at the end of its input.
The worker enforces the time limits.
"""

import asyncio
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection

import msgspec

from pgtasks.model.attempt import NEVER, ClaimedTask, StopReason
from pgtasks.model.outcomes import Outcome
from pgtasks.model.streams import StreamBatch
from pgtasks.runtime.executor import Executor, capture_context, enter_lifespans
from pgtasks.worker.process import initialize_child_process

_MIN_PING_INTERVAL = 0.01


class Start(msgspec.Struct):
    """Run `task`. With `use_main_thread` it is the only task, so it may set signal handlers."""

    task: ClaimedTask
    use_main_thread: bool


class Stop(msgspec.Struct):
    """Ask one of several running handlers to stop."""

    task_id: int
    reason: StopReason


class ShutdownNotice(msgspec.Struct):
    """Make `ctx.stopping` true."""


class Ready(msgspec.Struct):
    """The app is imported, and its lifespans are entered."""


class Ping(msgspec.Struct):
    """A handler has called `ctx.ping()`."""

    task_id: int
    progress: str | None


class Result(msgspec.Struct):
    """An outcome, and the fields of the task that the handler can change."""

    task_id: int
    outcome: Outcome
    saved_state: str | None
    progress: str | None
    has_side_effects: bool | None
    stream_batch: StreamBatch | None


class _TaskServer:
    def __init__(
        self, executor: Executor, pipe: Connection, loop: asyncio.AbstractEventLoop
    ) -> None:
        self._executor = executor
        self._pipe = pipe
        self._loop = loop
        self._send_lock = threading.Lock()
        self._tasks: dict[int, ClaimedTask] = {}
        self._async_tasks: dict[int, asyncio.Task[None]] = {}
        self._pinged_at: dict[int, float] = {}
        self._main_thread_calls: list[Callable[[], None]] = []
        self._end_of_input = asyncio.Event()
        executor.loop, executor.on_ping = loop, self._send_ping

    def run(self) -> None:
        """Run the event loop on the main thread, except while a sync handler needs that thread."""
        loop = self._loop
        serving = loop.create_task(self._serve())
        serving.add_done_callback(lambda _: loop.stop())
        while not serving.done():
            loop.run_forever()
            while self._main_thread_calls:
                loop_thread = threading.Thread(target=loop.run_forever, name="pgtasks-loop")
                loop_thread.start()
                self._main_thread_calls.pop()()
                loop.call_soon_threadsafe(loop.stop)
                loop_thread.join()
        serving.result()

    async def _serve(self) -> None:
        async with enter_lifespans(self._executor.app.lifespans) as worker_scope:
            self._executor.worker_scope = worker_scope
            self._create_context = capture_context()
            threading.Thread(target=self._receive_messages, daemon=True).start()
            self._send_message(Ready())
            await self._end_of_input.wait()

    def _receive_messages(self) -> None:
        with suppress(EOFError, OSError):
            while (message := self._pipe.recv()) is not None:
                self._handle_message(message)
        self._loop.call_soon_threadsafe(self._end_of_input.set)

    def _handle_message(self, message: object) -> None:
        match message:
            case Start(task, use_main_thread):
                task.stop_at = NEVER
                self._tasks[task.id] = task
                self._start_task(task, use_main_thread)
            case Stop(task_id, reason) if stopped_task := self._tasks.get(task_id):
                stopped_task.stop_reason = reason
                self._loop.call_soon_threadsafe(self._cancel_async_task, stopped_task)
            case ShutdownNotice():
                self._executor.stopping = True

    def _start_task(self, task: ClaimedTask, use_main_thread: bool) -> None:
        if self._executor.app.handlers[task.name].is_async:
            self._loop.call_soon_threadsafe(self._create_async_task, task)
        elif use_main_thread:
            self._main_thread_calls.append(partial(self._run_sync, task))
            self._loop.call_soon_threadsafe(self._yield_main_thread)
        else:
            threading.Thread(target=self._run_sync, args=[task], daemon=True).start()

    def _yield_main_thread(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self._loop.stop()

    def _run_sync(self, task: ClaimedTask) -> None:
        self._send_result(task, self._create_context().run(self._executor.run, task))

    def _create_async_task(self, task: ClaimedTask) -> None:
        async def run_async() -> None:
            self._send_result(task, await self._executor.arun(task))

        # Eager, so that the handler has started before a cancellation can reach it.
        context = self._create_context()
        running = asyncio.Task(run_async(), loop=self._loop, context=context, eager_start=True)
        if not running.done():
            self._async_tasks[task.id] = running

    def _cancel_async_task(self, task: ClaimedTask) -> None:
        if not task.ended_at and (running := self._async_tasks.get(task.id)):
            task.stop_observed = True
            running.cancel()

    def _send_ping(self, task: ClaimedTask) -> None:
        if (now := time.monotonic()) - self._pinged_at.get(task.id, 0) > _MIN_PING_INTERVAL:
            self._pinged_at[task.id] = now
            self._send_message(Ping(task.id, task.progress))

    def _send_result(self, task: ClaimedTask, outcome: Outcome) -> None:
        for records in (self._tasks, self._async_tasks, self._pinged_at):
            records.pop(task.id, None)
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        self._send_message(
            Result(
                task.id,
                outcome,
                task.saved_state,
                task.progress,
                task.has_side_effects,
                task.stream_batch,
            )
        )

    def _send_message(self, message: object) -> None:
        with self._send_lock:
            self._pipe.send(message)


def main() -> None:
    """The entry point of a subprocess."""
    app, _, _, fd = initialize_child_process()
    with asyncio.Runner() as runner:
        _TaskServer(Executor(app), Connection(fd), runner.get_loop()).run()
