"""The app of `test_several_limits.py`."""

import time

from pgtasks import Defer, Limit, current
from tests.worker.jobs import SHORT_BACKOFF, app, record_call, wait_for_release

TENANT_CONCURRENCY = 2
API_CONCURRENCY = 8
LIMITS = [
    Limit("tenant:{tenant}", concurrency=TENANT_CONCURRENCY),
    Limit("api", concurrency=API_CONCURRENCY, cost="{cost}"),
]


@app.task(limit=LIMITS, backoff=SHORT_BACKOFF)
def call_api(tenant: str, cost: int = 1, marker: str | None = None) -> None:
    """Run until `marker` is released, or else for 30 ms."""
    record_call("start", tenant=tenant, cost=cost)
    wait_for_release(marker) if marker else time.sleep(0.03)
    record_call("end")


@app.task(limit=LIMITS, isolated=True)
def receive_429(tenant: str, cost: int = 1) -> None:
    if not current().defers:
        raise Defer(600, pause_limit="api")


@app.task(name="unlimited")
def noop() -> None: ...
