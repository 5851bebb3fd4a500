"""A process's cache of stored steps, with which a replay reads only the steps that are new.

Steps are appended in the order of `ordinal`, and only a suffix or all of them are ever deleted.
So the cached steps are valid if the last of them is still stored, with the same `revision`.
"""

import sys
import threading
from collections import OrderedDict
from itertools import starmap

import msgspec

from pgtasks.dao.workflows.steps import StepVersion, select_steps
from pgtasks.db.statement import QueryExecutor
from pgtasks.model.attempt import ClaimedTask, StoredStep

MAX_CACHE_BYTES = 32 * 2**20

# A shorter workflow is loaded whole, and does not evict a long one.
_MIN_CACHED_STEPS = 8
# The memory of a step or a child's result, apart from its variable-length text.
_OBJECT_BYTES = 600


class _Entry(msgspec.Struct, frozen=True):
    steps: dict[str, StoredStep] = {}
    # The steps that still wait, which each load reads again.
    pending_keys: list[str] = []
    last_version: StepVersion | None = None
    size: int = 0


class StepCache:
    """The steps of recently replayed tasks, up to `max_bytes`. It is thread-safe."""

    def __init__(self, max_bytes: int = MAX_CACHE_BYTES) -> None:
        self._max_bytes = max_bytes
        self._entries: OrderedDict[int, _Entry] = OrderedDict()
        self._lock = threading.Lock()
        self.size = 0

    def load_steps(self, db: QueryExecutor, task: ClaimedTask) -> dict[str, StoredStep]:
        """Return all stored steps of `task`, oldest first, in a dict that the caller may change."""
        entry = self._pop_entry(task.id) or _Entry()
        loaded = select_steps(db, task, entry.last_version, entry.pending_keys)
        steps, size = (entry.steps, entry.size) if loaded.is_incremental else ({}, 0)
        size -= sum(_estimate_size(key, steps[key]) for key in loaded.steps if key in steps)
        size += sum(starmap(_estimate_size, loaded.steps.items()))
        steps |= loaded.steps
        if not loaded.last_version or len(steps) < _MIN_CACHED_STEPS:
            return steps
        pending_keys = [key for key, step in loaded.steps.items() if step.is_pending]
        self._store_entry(task.id, _Entry(steps.copy(), pending_keys, loaded.last_version, size))
        return steps

    def _pop_entry(self, task_id: int) -> _Entry | None:
        with self._lock:
            if entry := self._entries.pop(task_id, None):
                self.size -= entry.size
            return entry

    def _store_entry(self, task_id: int, entry: _Entry) -> None:
        with self._lock:
            if entry.size > self._max_bytes or task_id in self._entries:
                return
            self._entries[task_id] = entry
            self.size += entry.size
            while self.size > self._max_bytes:
                self.size -= self._entries.popitem(last=False)[1].size


def _estimate_size(key: str, step: StoredStep) -> int:
    texts = [key, step.name, step.result, *(step.nested_keys or ())]
    for child in step.children.values():
        texts += [child.name, child.result, child.failure, child.argument_checksums]
    return _OBJECT_BYTES * (1 + len(step.children)) + sum(map(sys.getsizeof, texts))
