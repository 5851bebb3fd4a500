import asyncio
from dataclasses import dataclass
from time import monotonic
from typing import Any

from awa import AsyncClient

from benchmarks.timestamps import open_handler_timestamps

timestamps = open_handler_timestamps()


@dataclass
class Noop:
    n: int


async def noop(job: Any) -> None:
    timestamps[job.args.n] = monotonic()


class Adapter:
    async def connect(self, url: str) -> None:
        self.client = AsyncClient(url)

    async def install(self) -> None:
        await self.client.migrate()
        await self.client.install_queue_storage()

    async def enqueue(self, n: int) -> None:
        await self.client.insert(Noop(n))

    async def enqueue_many(self, numbers: range) -> None:
        await self.client.enqueue_many_copy([Noop(n) for n in numbers])

    async def work(self) -> None:
        self.client.task(Noop)(noop)
        await self.client.start([{"name": "default", "max_workers": 1000, "claim_batch_size": 512}])
        await asyncio.Event().wait()
