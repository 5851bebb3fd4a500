"""Memory that a worker process shares with its supervisor.

The worker records each task as it starts, with no call that could block or need another thread.
So the supervisor knows which tasks ran, and until when they may run, even if the process dies or
never releases the GIL again.
"""

import ctypes
import mmap
import tempfile
import threading
from collections.abc import Iterator
from enum import IntEnum
from typing import IO, NamedTuple

from pgtasks.model.attempt import ClaimedTask, StopReason
from pgtasks.runtime.heartbeat import STOP_CLAIMING, Lease

# The maximum number of tasks that one process holds.
MAX_ENTRIES = 2**15

_STOP_REASONS = list(StopReason)
_MFD_CLOEXEC = 1
_LEASE_OFFSET = 120
_ENTRIES_OFFSET = 128
_SIZE = _ENTRIES_OFFSET + MAX_ENTRIES * (8 + 8 + 1 + 1)


class RunMode(IntEnum):
    """What a worker has been asked to do, in order of severity."""

    RUN = 0
    QUIET = 1
    DRAIN = 2
    STOP = 3

    def escalate_shutdown(self) -> RunMode:
        """Return the mode after one more request to stop."""
        return RunMode.STOP if self >= RunMode.DRAIN else RunMode.DRAIN

    def get_shutdown_delay(self, shutdown_timeout: float) -> float:
        """Return the seconds that running handlers have left once this mode is set."""
        return {RunMode.DRAIN: shutdown_timeout, RunMode.STOP: 0}.get(self, float("inf"))


class Header(ctypes.Structure):
    """The state of the process. Times are `time.monotonic()`, which all processes share."""

    _fields_ = (
        # Written by the supervisor.
        ("run_mode", ctypes.c_int),
        # The slots of the draining process that this one replaces, and whether there is one.
        ("reserved_slots", ctypes.c_int),
        ("has_predecessor", ctypes.c_bool),
        # Written by the worker.
        ("occupied_slots", ctypes.c_int),
        ("last_seen_at", ctypes.c_double),
        ("is_healthy", ctypes.c_bool),
        ("is_recycling", ctypes.c_bool),
        ("is_out_of_work", ctypes.c_bool),
        ("is_quieted", ctypes.c_bool),
        ("concurrency", ctypes.c_int),
        ("exit_deadline", ctypes.c_double),
    )


class Entry(NamedTuple):
    """A task that has started, and whose outcome is not stored yet."""

    # Zero once the handler has ended.
    stop_at: float
    stop_at_reason: StopReason
    is_exclusive: bool

    def is_overdue(self, now: float) -> bool:
        """Return whether the handler is still running at `now`, past its stop time."""
        return 0 < self.stop_at <= now


def create_shared_file() -> IO[bytes]:
    """Return a file to map, in memory if possible: a container may have no writable directory."""
    # Through libc, because some builds of Python leave out `os.memfd_create`.
    memfd_create = getattr(ctypes.CDLL(None), "memfd_create", None)
    if memfd_create and (fd := memfd_create(b"pgtasks-state", _MFD_CLOEXEC)) >= 0:
        file: IO[bytes] = open(fd, "wb", buffering=0)  # noqa: SIM115
    else:
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
    file.write(bytes(_SIZE))
    return file


class SharedState:
    """Maps the file `fd`, or private memory for a worker with no supervisor."""

    def __init__(self, lease_duration: float, fd: int = -1) -> None:
        memory = mmap.mmap(fd, _SIZE)
        self.header = Header.from_buffer(memory)
        self.lease = Lease(lease_duration, ctypes.c_double.from_buffer(memory, _LEASE_OFFSET))
        entries = memoryview(memory)[_ENTRIES_OFFSET:]
        self.ids = entries[: MAX_ENTRIES * 8].cast("q")
        self.stop_times = entries[MAX_ENTRIES * 8 : MAX_ENTRIES * 16].cast("d")
        self._stop_reasons = entries[MAX_ENTRIES * 16 : MAX_ENTRIES * 17]
        self._exclusive_flags = entries[MAX_ENTRIES * 17 :]
        # Held to clear entries, and to write to an entry from outside its slot.
        self.entry_lock = threading.Lock()

    def may_claim(self, now: float) -> bool:
        """Return whether the run mode and the lease allow a claim."""
        header = self.header
        is_paused = header.run_mode != RunMode.RUN or header.is_quieted or header.is_recycling
        return not (is_paused or self.lease.is_below(STOP_CLAIMING, now))

    def request_drain(self) -> None:
        """Stop claiming and exit once running tasks have ended."""
        self.header.run_mode = max(self.header.run_mode, RunMode.DRAIN)

    def write_entry(self, task: ClaimedTask) -> None:
        """Record that `task` starts."""
        self._exclusive_flags[task.entry_index] = bool(task.admission_keys) and task.is_exclusive
        self.write_stop_time(task)
        self.ids[task.entry_index] = task.entry_id or task.id

    def write_stop_time(self, task: ClaimedTask) -> None:
        """Update the stop time of a running task."""
        self._stop_reasons[task.entry_index] = _STOP_REASONS.index(task.stop_at_reason)
        self.stop_times[task.entry_index] = task.stop_at

    def clear_entry(self, index: int) -> None:
        """Reset an entry for reuse."""
        self.ids[index] = self._stop_reasons[index] = self._exclusive_flags[index] = 0

    def read_entries(self) -> Iterator[tuple[int, Entry]]:
        """Yield the id and entry of each task that has started."""
        for index, id in enumerate(self.ids):
            if id:
                reason = _STOP_REASONS[self._stop_reasons[index]]
                yield id, Entry(self.stop_times[index], reason, bool(self._exclusive_flags[index]))
