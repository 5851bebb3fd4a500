"""A read timeout for a connection. TCP keepalives miss a silent server if a proxy answers them."""

import os
import socket
import sys
import threading
import weakref
from contextlib import suppress
from typing import Any

import psycopg

_CHECKS_PER_TIMEOUT = 10
# The fields `tcpi_bytes_acked` and `tcpi_bytes_received` of Linux's `struct tcp_info`.
_TCP_INFO_BYTE_COUNTS = slice(120, 136)


class ReadTimeout:
    """A reusable context manager around each round trip on `connection`.

    A monitor thread shuts the socket down if a round trip makes no progress for `timeout` seconds.
    """

    def __init__(self, connection: psycopg.Connection[Any], timeout: float) -> None:
        self._timeout = timeout
        self._round_trip_count = 0
        self._is_waiting = self._has_expired = False
        self._connection = weakref.ref(connection)
        self._stopped = threading.Event()
        # A duplicate, because libpq may close its descriptor and the number may then be reused.
        self._socket = duplicate_socket(connection.fileno())
        self.thread = threading.Thread(target=self._monitor, name="pgtasks-timeout", daemon=True)
        self.thread.start()

    def __enter__(self) -> None:
        self._round_trip_count += 1
        self._is_waiting = True

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self._is_waiting = False
        if self._has_expired and isinstance(error, psycopg.OperationalError):
            raise psycopg.OperationalError(f"no response for {self._timeout:g} s") from None

    def stop(self) -> None:
        """Make the monitor thread exit."""
        self._stopped.set()

    def _monitor(self) -> None:
        # Counting checks, not seconds, excludes the time for which this process was suspended.
        previous_progress, stalled_checks = None, 0
        with self._socket, suppress(OSError):
            while not self._stopped.wait(self._timeout / _CHECKS_PER_TIMEOUT):
                progress = (self._round_trip_count, self._read_byte_counts())
                is_stalled = self._is_waiting and progress == previous_progress
                previous_progress = progress
                stalled_checks = stalled_checks + 1 if is_stalled else 0
                self._has_expired = stalled_checks >= _CHECKS_PER_TIMEOUT
                if self._has_expired:
                    return self._socket.shutdown(socket.SHUT_RDWR)
                if self._connection() is None:
                    return

    def _read_byte_counts(self) -> bytes:
        """Return the transfer counters. Without them, `timeout` limits the whole round trip."""
        if sys.platform == "linux":
            with suppress(OSError):
                info = self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
                return info[_TCP_INFO_BYTE_COUNTS]
        return b""


def duplicate_socket(file_descriptor: int) -> socket.socket:
    """Return a socket object that can be closed without closing `file_descriptor`."""
    return socket.socket(fileno=os.dup(file_descriptor))
