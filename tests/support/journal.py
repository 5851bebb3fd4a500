"""A log of handler calls, stored in a file so that it is independent of database faults."""

import json
import os
import time
from types import SimpleNamespace

import pgtasks
from tests.support.waiting import wait_until


class Journal:
    def __init__(self, path):
        self.path = path

    def write(self, event, **details):
        """Append an entry from a handler, in one write so that processes do not interleave."""
        ctx = pgtasks.current()
        entry = {"event": event, "id": ctx.id, "attempt": ctx.attempt, "pid": os.getpid()}
        with open(self.path, "ab", buffering=0) as file:
            file.write(
                json.dumps(entry | {"timestamp": time.monotonic()} | details).encode() + b"\n"
            )

    def read(self, event=None, task=None):
        """Return the entries in write order, filtered by `event` name and `task` handle."""
        lines = self.path.read_text().split("\n")[:-1] if self.path.exists() else []
        entries = (SimpleNamespace(**json.loads(line)) for line in lines)
        return [e for e in entries if event in (None, e.event) and (not task or e.id == task.id)]

    def wait_for(self, event, task=None, count=1):
        """Wait until `count` entries match, and return the last of those."""
        return wait_until(lambda: self.read(event, task)[count - 1 :], timeout=60)[0]


def compute_peak_concurrency(spans):
    """Return the maximum number of overlapping (start, end) pairs in `spans`."""
    active_count = peak_count = 0
    for _, delta in sorted(
        boundary for start, end in spans for boundary in [(start, 1), (end, -1)]
    ):
        active_count += delta
        peak_count = max(peak_count, active_count)
    return peak_count
