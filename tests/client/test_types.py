"""What a user's type checker makes of pgtasks. Lines marked `rejected` must be its only errors."""

import json
import re
import sys

import pytest

from tests.support.examples import ROOT, run_python

PROGRAM = """
from collections.abc import AsyncIterator, Iterator
from typing import assert_type

from pgtasks import App, Context, Depends, Handle, Router, Signal, current

app = App()

@app.task
def plain(order_id: int, *, note: str = "") -> str:
    return note

@app.task(queue="mail", max_attempts=3)
async def later(order_id: int) -> float:
    return 1.0

@app.batch_task(max_size=10, max_wait=2, queue="search")
def measure(items: list[str]) -> list[int | Exception]:
    return [len(item) for item in items]

@app.batch_task()
async def discard(items: list[str]) -> None: ...

router = Router(queue="billing")

async def get_prefix() -> AsyncIterator[str]:
    yield ""

@router.task(max_attempts=2)
async def invoice(order_id: int, prefix: str = Depends(get_prefix)) -> str:
    return prefix

def mismatch(prefix: int = Depends(get_prefix)) -> None: ...  # rejected

app.include_router(router, priority=1)
App(defaults={"max_attempts": 5}, routes={"reports.*": {"queue": "slow"}})

@app.middleware
def trace(ctx: Context) -> Iterator[None]:
    yield

def takes_text(ctx: str) -> Iterator[None]:
    yield

async def main() -> None:
    assert_type(plain(1), str)
    assert_type(invoice.using(priority=1).enqueue(1), Handle[str])
    assert_type(next(plain.handle(1).read_stream(after=2)).offset, int)
    assert_type([item.attempt async for item in later.handle(1).aread_stream()], list[int])
    assert_type(app.subscribe("retry", names=[plain, "a.*"])(plain).enqueue(1), Handle[str])
    assert_type(await later(1), float)
    assert_type(plain.enqueue(1, note="x"), Handle[str])
    assert_type(later.using(priority=1).enqueue(1).result(), float)
    assert_type(await (await later.aenqueue(1)).aresult(), float)
    assert_type(app.enqueue_many([plain.bind(1)]), list[Handle[str]])
    assert_type(current().child("a", later.bind(1)), float)
    assert_type(current().gather("b", [plain.bind(1)]), list[str])
    assert_type(measure.using(priority=1).enqueue("a"), Handle[int])
    assert_type(await discard.aenqueue("a"), Handle[None])
    assert_type(await discard(["a"]), None)

    invoice.enqueue("1")  # rejected
    Router(priority="high")  # rejected
    measure.enqueue(["a"])  # rejected
    paid, approved, ctx = Signal("paid", float), Signal("approved"), current()
    assert_type(ctx.wait_for_signal("c", paid, timeout=60), float)
    assert_type(ctx.wait_for_signal("d", Signal("ids", list[int])), list[int])
    started = ctx.start_child("e", later.bind(1))
    assert_type(await ctx.astart_child("f", plain.bind(1), detach=True), Handle[str])
    assert_type(ctx.wait_for_all("g", [started]), list[float])
    assert_type(ctx.wait_for_any("h", [started, started]), tuple[int, float])
    assert_type(ctx.wait_for_any("i", [started, approved])[0], int)
    assert_type(plain.find_handle("7"), Handle[str] | None)
    assert_type(started.send_signal(paid, 1.5, idempotency_key="a"), bool)
    assert_type(await started.asend_signal(approved), bool)

    started.send_signal(paid, "1.5")  # rejected
    started.send_signal("paid", 1.5)  # rejected
    assert_type(current().is_patched("c"), bool)
    assert_type(await current().ais_patched("c"), bool)
    await current().aadd_compensation("d", plain.bind(1))

    current().add_compensation("d", plain)  # rejected
    plain.enqueue("1")  # rejected
    plain.enqueue()  # rejected
    app.subscribe("started")  # rejected
    plain.using(queue="x").enqueue(1, notes="x")  # rejected
    await later.aenqueue("1")  # rejected
    later.bind(None)  # rejected
    plain.using(priority="high")  # rejected
    app.task(priority="high")  # rejected
    app.middleware(takes_text)  # rejected
    wrong: int = plain.enqueue(1).result()  # rejected
"""
REJECTED = {n for n, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# rejected")}


@pytest.mark.timeout(300)
def test_mypy_checks_arguments_and_infers_results(tmp_path):
    (tmp_path / "shop.py").write_text(PROGRAM)
    options = ["--strict", "--follow-imports=silent", f"--cache-dir={ROOT / '.mypy_cache/user'}"]
    output = run_python(tmp_path, "-m", "mypy", *options, "shop.py", code=1, MYPYPATH=ROOT)
    assert set(map(int, re.findall(r"(?m)^shop.py:(\d+): error", output))) == REJECTED, output


@pytest.mark.timeout(300)
def test_pyright_checks_arguments_and_infers_results(tmp_path):
    (tmp_path / "shop.py").write_text(PROGRAM)
    (tmp_path / "pyrightconfig.json").write_text(json.dumps({"extraPaths": [str(ROOT)]}))
    options = ["--outputjson", "--pythonpath", sys.executable]
    output = run_python(
        tmp_path, "-m", "pyright", *options, code=1, PYRIGHT_PYTHON_IGNORE_WARNINGS="1"
    )
    found = json.loads(output[output.index('{\n    "version"') :])["generalDiagnostics"]
    assert {problem["range"]["start"]["line"] + 1 for problem in found} == REJECTED, output
