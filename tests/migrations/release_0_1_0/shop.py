"""The application that wrote dump.sql under pgtasks 0.1.0, and that reads it in the tests.

Both releases import this module, so it uses the public API only. A change to a task's name,
signature or options, or to a schedule, needs a new dump: see create_dump.py.
"""

import asyncio
import enum
import threading
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

import psycopg

from pgtasks import App, DeadLetter, Defer, Limit, SkipRetry, current

app = App()

# The label of each handler call and step call in this process, in order.
calls: list[str] = []
# Set only in the worker that create_dump.py kills, to keep its tasks active.
block_handlers = False


class Currency(enum.Enum):
    EUR = "eur"


@dataclass(frozen=True)
class Order:
    id: UUID
    total: Decimal
    currency: Currency
    placed_at: datetime
    signature: bytes
    tags: frozenset[str]
    size: tuple[int, float]


ORDER = Order(
    UUID(int=7),
    Decimal("19.90"),
    Currency.EUR,
    datetime(2030, 1, 1, 9, tzinfo=ZoneInfo("Europe/Berlin")),
    b"\x00\xff",
    frozenset({"gift", "\N{SNOWMAN}"}),
    (2, 0.5),
)
BANK_LIMIT = Limit("bank", concurrency=2)
RATE_LIMIT = Limit("api", rate=2, per=3600)


@app.task(name="record")
def record(label: str) -> str:
    calls.append(label)
    if block_handlers:
        threading.Event().wait()
    return label


@app.task(name="echo_order")
def echo_order(order: Order) -> Order:
    assert order == ORDER
    return order


@app.task(name="remind", unique="{user}", queue="mail", priority=3)
def remind(user: str, text: str) -> str:
    return text


@app.task(name="fail")
def fail(label: str, failure_count: int) -> dict:
    """Fail the first `failure_count` attempts, and count the attempts in `ctx.state`."""
    ctx = current()
    ctx.state["attempts"] = ctx.state.get("attempts", 0) + 1
    ctx.ping({"percent": 40})
    if ctx.attempt <= failure_count:
        raise ConnectionError(f"{label}: attempt {ctx.attempt}")
    calls.append(label)
    return {"state": ctx.state, "metadata": ctx.metadata}


@app.task(name="reject")
def reject() -> None:
    raise SkipRetry("card declined")


@app.task(name="defer")
def defer() -> None:
    raise Defer()


@app.task(name="hang")
async def hang() -> None:
    await asyncio.Event().wait()


@app.task(name="report_failure", queue="alerts")
def report_failure(letter: DeadLetter) -> tuple[int, str]:
    return letter.id, letter.reason


@app.task(name="complete_in_transaction")
def complete_in_transaction() -> Decimal:
    with psycopg.connect(app.conninfo) as connection:
        current().complete(connection, Decimal("5.00"))
    record("after ctx.complete")
    return Decimal(0)


def load_order(label: str) -> Order:
    calls.append(label)
    return ORDER


@app.task(name="fulfil")
def fulfil(label: str, sleep_seconds: int) -> list[str]:
    ctx = current()
    assert ctx.step("load", load_order, f"{label}: load") == ORDER
    assert ctx.child("echo", echo_order.bind(ORDER)) == ORDER
    ctx.sleep("cool off", sleep_seconds)
    parcels = [
        record.bind(f"{label}: first parcel"),
        reject.bind(),
        record.using(queue="warehouse").bind(f"{label}: last parcel"),
    ]
    first, failure, last = ctx.gather("pack", parcels, return_exceptions=True)
    return [first, failure.reason, last, ctx.step("ship", record, f"{label}: ship")]


@app.task(name="poll")
def poll() -> int:
    """Return the number of runs of this schedule, counted in `ctx.state`."""
    state = current().state
    state["cursor"] = state.get("cursor", 0) + 1
    return state["cursor"]


app.schedule("declared every", poll.bind(), every=3600, missed="all", overlap=True)
app.schedule("declared after", poll.using(priority=2, timeout=60).bind(), after=3600)
app.schedule(
    "declared cron",
    poll.using(lane="reports", limit=Limit("reports", rate=100), metadata={"by": "cron"}).bind(),
    cron="* * * * *",
    timezone="Europe/Berlin",
    start_at=datetime(2020, 1, 1, tzinfo=UTC),
)
app.schedule("declared paused", remind.bind("all", "daily"), cron="0 9 * * *", missed="skip")
