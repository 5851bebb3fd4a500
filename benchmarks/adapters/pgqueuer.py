from time import monotonic

import asyncpg
from pgqueuer import AsyncpgDriver, Job, Queries, QueueManager

from benchmarks.timestamps import open_handler_timestamps

timestamps = open_handler_timestamps()


async def noop(job: Job) -> None:
    timestamps[int(job.payload)] = monotonic()


class Adapter:
    async def connect(self, url: str) -> None:
        self.queries = Queries(AsyncpgDriver(await asyncpg.connect(url)))

    async def install(self) -> None:
        await self.queries.install()

    async def enqueue(self, n: int) -> None:
        await self.queries.enqueue("noop", b"%d" % n)

    async def enqueue_many(self, numbers: range) -> None:
        count = len(numbers)
        await self.queries.enqueue(["noop"] * count, [b"%d" % n for n in numbers], [0] * count)

    async def work(self) -> None:
        manager = QueueManager(self.queries)
        manager.entrypoint("noop")(noop)
        await manager.run(batch_size=128, max_concurrent_tasks=256)
