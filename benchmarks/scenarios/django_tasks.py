"""Django's two ways to declare a task: `pgtasks.django.app` and `django.tasks`."""

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import django
from django.db import connection, transaction

from benchmarks.harness import BenchmarkContext, Case, Metrics
from benchmarks.scenarios.common import create_migrated_database, measure_seconds

SETTINGS = {"DJANGO_SETTINGS_MODULE": "benchmarks.django_project.settings"}
WORKER = [sys.executable, "-m", "django", "pgtasks", "worker"]
TASKS = {"Django": "noop", "django.tasks": "native_noop"}


@contextmanager
def load_django_task(name: str, url: str) -> Iterator[Any]:
    """Every case has the same URL, so the settings are read once."""
    with patch.dict(os.environ, SETTINGS, PGTASKS_DATABASE_URL=url):
        django.setup()
        with closing(connection):
            yield getattr(importlib.import_module("benchmarks.django_project.tasks"), name)


def measure_drain(name: str, bench: BenchmarkContext) -> Metrics:
    count = bench.scale_count(20_000)
    with create_migrated_database(bench) as database, load_django_task(name, database.url) as task:
        with transaction.atomic():
            seconds = measure_seconds(lambda: [task.enqueue(n) for n in range(count)])
        metrics = bench.measure_drain(database, bench.create_timestamps(count), command=WORKER)
    return metrics | {"enqueued/s": count / seconds, "note": "enqueued one by one"}


DRAINS = [Case(label, partial(measure_drain, name)) for label, name in TASKS.items()]
