import logging
from time import monotonic

from chancy import Chancy, Queue, Worker, job

from benchmarks.timestamps import open_handler_timestamps

timestamps = open_handler_timestamps()
QUEUE = Queue("default", concurrency=1000, executor=Chancy.Executor.Async, eager_polling=True)


@job()
async def noop(n: int) -> None:
    timestamps[n] = monotonic()


class Adapter:
    async def connect(self, url: str) -> None:
        self.chancy = await Chancy(url, log=logging.getLogger("quiet")).__aenter__()

    async def install(self) -> None:
        await self.chancy.migrate()
        await self.chancy.declare(QUEUE)

    async def enqueue(self, n: int) -> None:
        await self.chancy.push(noop.job.with_kwargs(n=n))

    async def enqueue_many(self, numbers: range) -> None:
        async for _ in self.chancy.push_many([noop.job.with_kwargs(n=n) for n in numbers]):
            pass

    async def work(self) -> None:
        worker = Worker(self.chancy)
        worker.send_outgoing_interval = 0.05  # By default outcomes wait up to a second.
        async with worker:
            await worker.wait_for_shutdown()
