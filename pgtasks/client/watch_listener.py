"""The LISTEN connection that an app's waiting handles share in one process."""

import logging
import os
import socket
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from contextlib import closing, suppress

from pgtasks.dao.watches import WATCH_CHANNEL
from pgtasks.db.connection import Connection
from pgtasks.db.listen import PooledListenError, receive_notifications
from pgtasks.db.pool import wait_for_thread_exit
from pgtasks.db.read_timeout import ReadTimeout, duplicate_socket

logger = logging.getLogger("pgtasks")

READ_TIMEOUT = 10
_IDLE_TIMEOUT = 30
_RECONNECT_DELAY = 2
_JOIN_TIMEOUT = 0.2

type Callback = Callable[[], None]


class WatchListener:
    """Calls the callbacks of each notification's payload, and all of them when it (dis)connects.

    A thread listens from the first `add_callback` until no callback has existed for 30 seconds.
    """

    def __init__(self, connect: Callable[[], Connection]) -> None:
        self._connect = connect
        self._reset()
        _listeners.add(self)

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._callbacks: dict[str, set[Callback]] = {}
        self._thread: threading.Thread | None = None
        self._connection: Connection | None = None
        self._next_start_at = self._last_used_at = 0.0
        # Differs for each connection, and is None while notifications are not received.
        self.session: object | None = None

    def add_callback(self, payloads: Iterable[str], callback: Callback) -> None:
        """Call `callback` on the listener's thread for each notification among `payloads`."""
        with self._lock:
            for payload in payloads:
                self._callbacks.setdefault(payload, set()).add(callback)

    def remove_callback(self, payloads: Iterable[str], callback: Callback) -> None:
        """Undo `add_callback`."""
        with self._lock:
            self._last_used_at = time.monotonic()
            for payload in payloads:
                self._callbacks.get(payload, set()).discard(callback)
                if not self._callbacks.get(payload):
                    self._callbacks.pop(payload, None)

    def start(self) -> None:
        """Start the thread, unless it is running or has failed recently."""
        with self._lock, suppress(RuntimeError):
            if self._thread is None and time.monotonic() >= self._next_start_at:
                thread = threading.Thread(target=self._run, name="pgtasks-watches", daemon=True)
                thread.start()
                self._thread = thread

    def close(self) -> None:
        """Disconnect. A handle that waits again, or is still waiting, reconnects."""
        with self._lock:
            thread, self._thread, self.session, self._next_start_at = self._thread, None, None, 0
            if self._connection and not self._connection.closed:
                # This ends the thread's wait at once. The thread closes the connection.
                with suppress(Exception), duplicate_socket(self._connection.fileno()) as duplicate:
                    duplicate.shutdown(socket.SHUT_RDWR)
            self._connection = None
        if thread:
            thread.join(_JOIN_TIMEOUT)

    def _run(self) -> None:
        delay = 0.0
        try:
            self._listen()
        except PooledListenError as reason:
            logger.debug("handles poll without LISTEN, because %s", reason)
            delay = float("inf")
        except Exception as error:
            logger.debug("handles poll until LISTEN works again: %s", error)
            delay = _RECONNECT_DELAY
        with self._lock:
            if self._is_current_thread():
                self._thread = self.session = None
                self._next_start_at = time.monotonic() + delay
            self._run_callbacks(list(self._callbacks))

    def _listen(self) -> None:
        with closing(self._connect()) as connection:
            try:
                for payload in receive_notifications(connection, WATCH_CHANNEL, READ_TIMEOUT):
                    with self._lock:
                        is_idle = time.monotonic() > self._last_used_at + _IDLE_TIMEOUT
                        if not self._is_current_thread() or (is_idle and not self._callbacks):
                            return
                        if self.session is None:
                            self._connection, self.session = connection, object()
                            self._run_callbacks(list(self._callbacks))
                        if payload:
                            self._run_callbacks([payload])
            finally:
                with self._lock:
                    if self._connection is connection:
                        self._connection = None

    def _is_current_thread(self) -> bool:
        return self._thread is threading.current_thread()

    def _run_callbacks(self, payloads: list[str]) -> None:
        # A copy, because the garbage collector can close a reader on this thread.
        for callback in [c for payload in payloads for c in list(self._callbacks.get(payload, ()))]:
            callback()


def _close_idle_listeners() -> None:
    """End the threads that would make `os.fork` warn, unless a handle is waiting."""
    for listener in list(_listeners):
        if listener._thread and not listener._callbacks:
            threads = [listener._thread]
            if (connection := listener._connection) and isinstance(
                connection.read_timeout, ReadTimeout
            ):
                threads.append(connection.read_timeout.thread)
            listener.close()
            for thread in threads:
                thread.join(_JOIN_TIMEOUT)
            wait_for_thread_exit(threads)


def _reset_listeners() -> None:
    """A forked child neither uses nor closes its parent's connections."""
    for listener in list(_listeners):
        listener._reset()


_listeners = weakref.WeakSet[WatchListener]()
os.register_at_fork(before=_close_idle_listeners, after_in_child=_reset_listeners)
