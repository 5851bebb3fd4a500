"""Its worker is the real `pgtasks worker` command, so only the producer is here."""

from contextlib import suppress
from typing import Any

from benchmarks.workload import app, noop
from pgtasks import SchemaError
from pgtasks.migrations import migrate


class Adapter:
    task: Any = noop

    async def connect(self, url: str) -> None:
        self.url = url
        app.configure(url=url)
        # The peers connect here too. Before `install` there is no schema to check.
        with suppress(SchemaError):
            app.db.check()

    async def install(self) -> None:
        migrate(self.url)

    async def enqueue(self, n: int) -> None:
        self.task.enqueue(n)

    async def enqueue_many(self, numbers: range) -> None:
        app.enqueue_many(self.task.bind(n) for n in numbers)
