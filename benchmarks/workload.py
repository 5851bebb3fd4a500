"""The pgtasks app under test, at default settings. Handler n writes `timestamps[n]`."""

import asyncio
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

import psycopg

from benchmarks.timestamps import open_handler_timestamps
from pgtasks import App, Constant, Limit, Retry, Signal, current

app = App()
timestamps = open_handler_timestamps()
thread_local = threading.local()
resume = Signal("resume")


@app.task()
async def noop(n: int) -> None:
    timestamps[n] = monotonic()


@app.task()
def sync_noop(n: int) -> None:
    timestamps[n] = monotonic()


@app.task(isolated=True)
def isolated(n: int) -> None:
    timestamps[n] = monotonic()


@app.task()
async def receive_payload(n: int, payload: str) -> None:
    timestamps[n] = monotonic()


@app.task()
async def return_result(n: int) -> dict[str, int]:
    timestamps[n] = monotonic()
    return {"n": n, "square": n * n}


@app.task(unique=True)
async def unique(n: int) -> None:
    timestamps[n] = monotonic()


@app.task(unique=True, debounce=0.001)
async def debounced(n: int) -> None:
    timestamps[n] = monotonic()


@app.task()
def complete_in_transaction(n: int) -> None:
    if not hasattr(thread_local, "connection"):
        thread_local.connection = psycopg.connect(app.conninfo)
    current().complete(thread_local.connection)
    thread_local.connection.commit()
    timestamps[n] = monotonic()


@app.batch_task(max_size=500)
async def record_items(items: list[int]) -> None:
    for n in items:
        timestamps[n] = monotonic()


@app.batch_task(max_size=500)
def insert_items(items: list[int]) -> None:
    if not hasattr(thread_local, "connection"):
        thread_local.connection = psycopg.connect(app.conninfo)
    thread_local.connection.execute("INSERT INTO written SELECT unnest(%s::integer[])", [items])
    current().complete(thread_local.connection)
    thread_local.connection.commit()
    for n in items:
        timestamps[n] = monotonic()


@app.task(lane="lane:{key}")
async def in_lane(n: int, key: int) -> None:
    timestamps[n] = monotonic()


@app.task(limit=Limit("limit:{key}", concurrency=2))
async def limited(n: int, key: int) -> None:
    timestamps[n] = monotonic()


@app.task(limit=[Limit("tenant:{key}", concurrency=2), Limit("shared", rate=10**9)])
async def with_two_limits(n: int, key: int) -> None:
    timestamps[n] = monotonic()


@app.task(fair_key="tenant:{key}")
async def fair(n: int, key: int) -> None:
    timestamps[n] = monotonic()


@app.task(backoff=Constant(0))
async def fail_once(n: int) -> None:
    attempt = current().attempt
    timestamps[2 * n + attempt - 1] = monotonic()
    if attempt == 1:
        raise ValueError("the first attempt fails")


@app.task()
async def hold_lane() -> None:
    raise Retry(3600)


@app.task()
async def increment_counter() -> None:
    timestamps[0] += 1


@app.task()
async def async_sleep(n: int, seconds: float) -> None:
    await asyncio.sleep(seconds)
    timestamps[n] = monotonic()


@contextmanager
def record_span(n: int) -> Iterator[None]:
    timestamps[2 * n] = monotonic()
    yield
    timestamps[2 * n + 1] = monotonic()


@app.task()
async def record_sleep(n: int, seconds: float) -> None:
    with record_span(n):
        await asyncio.sleep(seconds)


@app.task()
def sync_record_sleep(n: int, seconds: float) -> None:
    with record_span(n):
        time.sleep(seconds)


@app.task()
async def fan_out(children: int) -> None:
    """Children write the first timestamps; the last two are the parent's start and end."""
    timestamps[children] = timestamps[children] or monotonic()
    current().gather("children", [noop.bind(n) for n in range(children)])
    timestamps[children + 1] = monotonic()


@app.task()
async def await_child(n: int) -> None:
    current().child("child", noop.bind(2 * n))
    timestamps[2 * n + 1] = monotonic()


@app.task()
async def loop_over_children(children: int) -> None:
    for n in range(children):
        current().child(f"child {n}", noop.bind(n))


@app.task()
async def await_signal(n: int) -> None:
    current().wait_for_signal("resume", resume)
    timestamps[n] = monotonic()


@app.task()
def run_steps(steps: int) -> list[int]:
    """Returns the position of the WAL after each step."""
    positions = []
    with psycopg.connect(os.environ["PGTASKS_DATABASE_URL"], autocommit=True) as connection:
        for n in range(steps):
            current().step(f"step {n}", lambda: os.urandom(50).hex())
            rows = connection.execute("SELECT pg_current_wal_insert_lsn() - '0/0'").fetchall()
            positions.append(int(rows[0][0]))
            timestamps[n] = monotonic()
    return positions


@app.task()
async def hang_on_first_attempt() -> None:
    """Record the process id and hang. The second attempt records the time."""
    if not timestamps[0]:
        timestamps[0] = os.getpid()
        await asyncio.sleep(600)
    timestamps[1] = monotonic()


@app.task()
async def write_times(count: int, seconds: float) -> None:
    for _ in range(count):
        await asyncio.sleep(seconds)
        current().write_stream(monotonic())


@app.task()
async def return_time(seconds: float) -> float:
    await asyncio.sleep(seconds)
    return monotonic()
