"""Deduplication of a form that the browser submits twice, as on a double click."""

import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future

# How long a finished submission still answers its duplicates.
_RETENTION_SECONDS = 2


class SubmissionCache[T]:
    """The running and recently finished submissions of one process."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._results: dict[Hashable, Future[T]] = {}
        self._expiry_times: dict[Hashable, float] = {}

    def run_once(self, key: Hashable, function: Callable[[], T]) -> T:
        """Return the result of `function`, or that of the first call with the same `key`."""
        future: Future[T] = Future()
        with self._lock:
            now = time.monotonic()
            for expired in [item for item, expiry in self._expiry_times.items() if expiry < now]:
                del self._results[expired], self._expiry_times[expired]
            first = self._results.setdefault(key, future)
        if first is future:
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)
            with self._lock:
                self._expiry_times[key] = time.monotonic() + _RETENTION_SECONDS
        return first.result()
