"""Runs an adapter: `driver ADAPTER URL install|work|fill N BATCH|latency DELAY...`.

`fill` prints the seconds that it took, and `latency` the time before each enqueue, as JSON.
"""

import asyncio
import importlib
import json
import os
import sys
from time import monotonic
from typing import Protocol

import uvloop


class Adapter(Protocol):
    async def connect(self, url: str) -> None: ...
    async def install(self) -> None: ...
    async def enqueue(self, n: int) -> None: ...
    async def enqueue_many(self, numbers: range) -> None: ...
    async def work(self) -> None: ...


async def enqueue_batches(adapter: Adapter, count: int, batch_size: int) -> float:
    start = monotonic()
    for first in range(0, count, batch_size):
        await adapter.enqueue_many(range(first, min(first + batch_size, count)))
    return monotonic() - start


async def enqueue_with_delays(adapter: Adapter, delays: list[float]) -> list[float]:
    enqueue_times = []
    for n, delay in enumerate(delays):
        await asyncio.sleep(delay)
        enqueue_times.append(monotonic())
        await adapter.enqueue(n)
    return enqueue_times


async def main(name: str, url: str, command: str, *numbers: str) -> None:
    adapter: Adapter = importlib.import_module(f"benchmarks.adapters.{name}").Adapter()
    await adapter.connect(url)
    result: object = None
    match command:
        case "install":
            await adapter.install()
        case "work":
            await adapter.work()
        case "fill":
            result = await enqueue_batches(adapter, *map(int, numbers))
        case "latency":
            result = await enqueue_with_delays(adapter, [float(delay) for delay in numbers])
    print(json.dumps(result), flush=True)
    # Some peers' pools prevent the event loop from closing.
    os._exit(0)


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
