"""The limits that this process's handlers have just paused."""

from collections.abc import Iterable


class PausedLimits:
    """Stops prefetched tasks, and those claimed before the pause is stored. It is thread-safe.

    A pause is kept for at most `max_seconds`. From then on, only the stored pause applies.
    """

    def __init__(self, max_seconds: float) -> None:
        self._max_seconds = max_seconds
        self._end_times: dict[str, float] = {}

    def add(self, key: str, seconds: float, now: float) -> None:
        """Pause the admission key `key`, and forget the pauses that have ended."""
        end_times = self._end_times
        for other_key, end_time in end_times.copy().items():
            if end_time <= now:
                end_times.pop(other_key, None)
        end_times[key] = max(end_times.get(key, 0), now + min(seconds, self._max_seconds))

    def includes_any(self, keys: Iterable[str], now: float) -> bool:
        """Return whether one of `keys` is paused at `now`."""
        return bool(self._end_times) and any(self._end_times.get(key, 0) > now for key in keys)
