from time import monotonic

from procrastinate import App, PsycopgConnector

from benchmarks.timestamps import open_handler_timestamps

timestamps = open_handler_timestamps()


async def noop(n: int) -> None:
    timestamps[n] = monotonic()


class Adapter:
    async def connect(self, url: str) -> None:
        self.app = App(connector=PsycopgConnector(conninfo=url, max_size=10))
        self.task = self.app.task(name="noop")(noop)
        await self.app.open_async()

    async def install(self) -> None:
        await self.app.schema_manager.apply_schema_async()

    async def enqueue(self, n: int) -> None:
        await self.task.defer_async(n=n)

    async def enqueue_many(self, numbers: range) -> None:
        await self.task.batch_defer_async(*({"n": n} for n in numbers))

    async def work(self) -> None:
        await self.app.run_worker_async(concurrency=100)
