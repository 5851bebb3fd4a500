"""The polling loop under all background work."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from pgtasks.errors import DatabaseUnavailable, PgtasksError, RowLockedError

logger = logging.getLogger("pgtasks")

# Polling alone must find work within a second.
MAX_POLL_INTERVAL = 0.9
MIN_POLL_INTERVAL = 0.01
_ERROR_LOG_INTERVAL = 60
_FAST_SCAN_SECONDS = 0.004


class Service:
    """A thread that repeats `run_once`. It survives any error, and reports it in `last_error`."""

    # Appears in thread names, log messages and /healthz.
    name: str

    def __init__(self) -> None:
        self.last_error: str | None = None
        # When the database was last unreachable, by `time.monotonic()`.
        self.last_outage_at = float("-inf")
        self.is_stopped = False
        self._wakeup = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"pgtasks-{self.name}", daemon=True)
        self._poll_interval = MIN_POLL_INTERVAL
        self._error_logged_at = float("-inf")

    @property
    def is_running(self) -> bool:
        """Whether the thread is alive."""
        return self._thread.is_alive()

    def run_once(self) -> float:
        """Do one round of work. Return the seconds to wait for the next, unless woken."""
        raise NotImplementedError

    def start(self) -> None:
        """Start the thread."""
        self._thread.start()

    def wake(self) -> None:
        """End the current wait."""
        self._wakeup.set()

    def reset_poll_interval(self) -> None:
        """Wake, and poll quickly at first: one notification can stand for several commits."""
        self._poll_interval = MIN_POLL_INTERVAL
        self.wake()

    def get_next_poll_interval(self) -> float:
        """Return the poll interval, and double it for the next call."""
        interval = self._poll_interval
        self._poll_interval = min(interval * 2, MAX_POLL_INTERVAL)
        return interval

    def stop(self) -> None:
        """Make the thread exit after its current round."""
        self.is_stopped = True
        self.wake()

    def join(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for the thread to exit."""
        if self.is_running:
            self._thread.join(timeout)

    def clear_error(self) -> None:
        """Record that the service works."""
        if self.last_error:
            logger.info("the %s is working again", self.name)
            self.last_error = None

    def _run(self) -> None:
        retry_delay = MIN_POLL_INTERVAL
        while True:
            self._wakeup.clear()
            if self.is_stopped:
                return
            try:
                delay = self.run_once()
            except RowLockedError:
                delay = MIN_POLL_INTERVAL
            except BaseException as error:
                self._log_error(error)
                time.sleep(retry_delay)
                retry_delay = min(retry_delay * 2, MAX_POLL_INTERVAL / 2)
                continue
            retry_delay = MIN_POLL_INTERVAL
            self.clear_error()
            if delay > 0:
                self._wakeup.wait(delay)

    def _log_error(self, error: BaseException) -> None:
        now = time.monotonic()
        if isinstance(error, DatabaseUnavailable):
            self.last_outage_at = now
        if self.last_error is None or now - self._error_logged_at > _ERROR_LOG_INTERVAL:
            self._error_logged_at = now
            unexpected = None if isinstance(error, PgtasksError) else error
            logger.warning("the %s will try again: %s", self.name, error, exc_info=unexpected)
        self.last_error = f"{self.name}: {type(error).__name__}"


class ScanThrottle:
    """Allows a scan at any time while it is fast, and for a tenth of the time when it is slow.

    An old snapshot anywhere in the database keeps dead entries at the start of an index.
    """

    def __init__(self) -> None:
        self._next_scan_at = 0.0

    @property
    def is_due(self) -> bool:
        """Whether a scan from the start of the index is allowed now."""
        return time.monotonic() >= self._next_scan_at

    @contextmanager
    def time_scan(self) -> Iterator[None]:
        """Measure the scan inside the block, and set the time of the next from its duration."""
        started_at = time.monotonic()
        yield
        duration = time.monotonic() - started_at
        delay = min(9 * duration, MAX_POLL_INTERVAL) if duration > _FAST_SCAN_SECONDS else 0
        self._next_scan_at = started_at + duration + delay
