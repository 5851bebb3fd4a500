"""Workflows with signals, in an app that another process can import."""

import os
from pathlib import Path

from pgtasks import App, Constant, Signal, WaitTimeout, current
from tests.support.journal import Journal

app = App()
number = Signal("number", int)
TIMEOUT_SECONDS = 0.15


@app.task
def double(value: int) -> int:
    return 2 * value


@app.task(isolated=True, max_attempts=1)
def isolated_workflow() -> list[int]:
    ctx = current()
    child = ctx.start_child("child", double.bind(ctx.wait_for_signal("first", number)))
    return [*ctx.wait_for_any("any", [number, child]), *ctx.wait_for_all("all", [child])]


@app.task(max_attempts=None, backoff=Constant(0))
def collect_until_negative() -> list[int]:
    """Each delivery writes what it has received, with None for a timeout, to the journal."""
    ctx, values = current(), []
    try:
        while not values or values[-1] != -1:
            try:
                values.append(ctx.wait_for_signal(f"wait {len(values)}", number, TIMEOUT_SECONDS))
            except WaitTimeout:
                values.append(None)
    finally:
        Journal(Path(os.environ["SIGNAL_JOURNAL"])).write("delivery", values=values)
    return [value for value in values[:-1] if value is not None]
