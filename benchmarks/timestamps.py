"""A memory-mapped file in which handler n records the time at which it ran.

It proves that every task ran, and shows progress without querying the database. Times come from the
monotonic clock, which all processes share. Peers import this module, so it uses only the standard
library.
"""

import mmap
import os
from pathlib import Path

TIMESTAMPS_VARIABLE = "BENCHMARK_TIMESTAMPS"
EMPTY = bytes(8)


class TimestampFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("r+b") as file:
            self._bytes = mmap.mmap(file.fileno(), 0)
        self.times = memoryview(self._bytes).cast("d")
        self._first_empty_offset = 0

    @classmethod
    def create(cls, path: Path, count: int) -> TimestampFile:
        path.unlink(missing_ok=True)
        path.write_bytes(EMPTY * count)
        return cls(path)

    def is_full(self) -> bool:
        if self._first_empty_offset >= 0:
            self._first_empty_offset = self._bytes.find(EMPTY, self._first_empty_offset)
        return self._first_empty_offset < 0

    def list_written(self) -> list[float]:
        return [time for time in self.times if time]


def open_handler_timestamps() -> memoryview[float]:
    """Return the array that this worker's handlers write to, which is empty in a producer."""
    if path := os.environ.get(TIMESTAMPS_VARIABLE):
        return TimestampFile(Path(path)).times
    return memoryview(b"").cast("d")
