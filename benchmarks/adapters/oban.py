import asyncio
from time import monotonic
from typing import Any

from oban import Job, Oban, schema, worker

from benchmarks.timestamps import open_handler_timestamps

timestamps = open_handler_timestamps()


@worker()
class Noop:
    async def process(self, job: Job) -> None:
        timestamps[job.args["n"]] = monotonic()


def create_job(n: int) -> Any:
    return Noop.new({"n": n})  # type: ignore[attr-defined]


class Adapter:
    async def connect(self, url: str) -> None:
        self.pool = await Oban.create_pool(url)
        self.oban = Oban(pool=self.pool)

    async def install(self) -> None:
        await schema.install(self.pool)

    async def enqueue(self, n: int) -> None:
        await self.oban.enqueue(create_job(n))

    async def enqueue_many(self, numbers: range) -> None:
        await self.oban.enqueue_many([create_job(n) for n in numbers])

    async def work(self) -> None:
        async with Oban(pool=self.pool, queues={"default": 256}):
            await asyncio.Event().wait()
