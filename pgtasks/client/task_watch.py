"""The wait between two reads of a task: for a notification, with polling as the fallback."""

import asyncio
import math
import threading
import time
from contextlib import suppress
from typing import Self

import psycopg

from pgtasks.client.watch_listener import WatchListener
from pgtasks.dao.watches import FINISHED_PREFIX, STREAM_PREFIX, mark_watched
from pgtasks.db.pool import ConnectionPool, Database
from pgtasks.errors import DatabaseUnavailable, RowLockedError
from pgtasks.validation import Duration, convert_to_seconds

_MIN_POLL_INTERVAL = 0.002
_MAX_POLL_INTERVAL = 0.5
# A task that was just enqueued is about to be claimed, and a claim would skip its row while
# `mark_watched` has it locked. So the first waits only poll.
_POLL_ONLY_SECONDS = 0.01


class TaskWatch:
    """Use it in a `with` block, and call `wait` after each read that found nothing new.

    `wait` returns when the task may have finished, or with `include_stream` has a new item.
    """

    def __init__(
        self,
        db: Database,
        listener: WatchListener,
        timeout: Duration | None,
        *,
        include_stream: bool = False,
    ) -> None:
        self._db = db
        self._listener = listener
        self._timeout = math.inf if timeout is None else convert_to_seconds(timeout, "timeout")
        self._prefixes = [FINISHED_PREFIX, STREAM_PREFIX] if include_stream else [FINISHED_PREFIX]
        self._expected_change = "written to its stream" if include_stream else "finished"
        # A test's connection commits nothing, so it sends no notification.
        self._can_listen = db.notify and isinstance(db, ConnectionPool)
        self._payloads: list[str] = []
        # The listener's session in which the task was marked as watched.
        self._marked_session: object | None = None
        self._wakeup = threading.Event()
        self._async_wakeup: tuple[asyncio.AbstractEventLoop, asyncio.Event] | None = None
        self._created_at = self._started_at = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._listener.remove_callback(self._payloads, self._wake)

    def restart_timeout(self) -> None:
        """Count the timeout, and the growth of the poll interval, from now."""
        self._started_at = time.monotonic()

    def wait(self, task_id: int) -> None:
        """Block until the task should be read again. Raise `TimeoutError` after the timeout."""
        if not (self._register(task_id) and self._mark_watched(task_id)):
            self._wakeup.wait(self._get_poll_interval())
        self._wakeup.clear()

    async def await_change(self, task_id: int) -> None:
        """The async form of `wait`."""
        if self._async_wakeup is None:
            self._async_wakeup = asyncio.get_running_loop(), asyncio.Event()
        wakeup = self._async_wakeup[1]
        if not (self._register(task_id) and await asyncio.to_thread(self._mark_watched, task_id)):
            with suppress(TimeoutError):
                async with asyncio.timeout(self._get_poll_interval()):
                    await wakeup.wait()
        wakeup.clear()

    def _register(self, task_id: int) -> bool:
        """Check the timeout, and subscribe to `task_id`. Return whether to mark the task now."""
        now = time.monotonic()
        if now - self._started_at >= self._timeout:
            raise TimeoutError(
                f"task {task_id} has not {self._expected_change} after {self._timeout:g} s"
            )
        if not self._can_listen or now - self._created_at < _POLL_ONLY_SECONDS:
            return False
        # The id changes when a duplicate replaces the task.
        if (payloads := [f"{prefix}{task_id}" for prefix in self._prefixes]) != self._payloads:
            self._listener.remove_callback(self._payloads, self._wake)
            self._listener.add_callback(payloads, self._wake)
            self._payloads, self._marked_session = payloads, None
        self._listener.start()
        return self._listener.session not in (None, self._marked_session)

    def _mark_watched(self, task_id: int) -> bool:
        """Return whether the task is marked. The caller must then read it again before waiting."""
        session = self._listener.session
        try:
            if is_marked := mark_watched(self._db, task_id):
                self._marked_session = session
        except psycopg.Error, DatabaseUnavailable, RowLockedError:
            # For example, the role has no UPDATE privilege. The next read reports an outage.
            is_marked = self._can_listen = False
        return is_marked

    def _get_poll_interval(self) -> float:
        """Return the maximum while notifications arrive, or else a fifth of the elapsed time."""
        elapsed, session = time.monotonic() - self._started_at, self._listener.session
        is_notified = session is not None and session is self._marked_session
        interval = math.inf if is_notified else max(elapsed / 5, _MIN_POLL_INTERVAL)
        return max(min(interval, _MAX_POLL_INTERVAL, self._timeout - elapsed), 0)

    def _wake(self) -> None:
        self._wakeup.set()
        if self._async_wakeup:
            loop, wakeup = self._async_wakeup
            with suppress(RuntimeError):  # The loop was closed without closing this reader.
                loop.call_soon_threadsafe(wakeup.set)
