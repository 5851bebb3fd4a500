from typing import Any

from benchmarks.adapters import pgtasks
from benchmarks.workload import sync_noop


class Adapter(pgtasks.Adapter):
    task: Any = sync_noop
