from time import monotonic

from django.tasks import task

from benchmarks.timestamps import open_handler_timestamps
from pgtasks.django import app

timestamps = open_handler_timestamps()


@app.task()
def noop(n: int) -> None:
    timestamps[n] = monotonic()


@task  # type: ignore[untyped-decorator]
def native_noop(n: int) -> None:
    timestamps[n] = monotonic()
