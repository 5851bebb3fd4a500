"""The app: a client, with the services that are built on it."""

import functools
import logging
from typing import Any, Unpack

from pgtasks.client.client import Client
from pgtasks.errors import InvalidOption

# Lazy, so that a program that only enqueues does not import the worker.
lazy from pgtasks.consumer import Consumer
lazy from pgtasks.inspector import Inspector
lazy from pgtasks.runtime.settings import Queues, WorkerOptions, WorkerSettings
lazy from pgtasks.worker.in_process import InProcessWorker


class App(Client):
    """Declares tasks, schedules and hooks, and enqueues into one PostgreSQL schema.

    `url` defaults to PGTASKS_DATABASE_URL, then DATABASE_URL. The app connects on first use.
    """

    def worker(self, queues: Queues = None, **options: Unpack[WorkerOptions]) -> InProcessWorker:
        """Return a worker in this process: call its `run()`, or use it in `with` or `async with`.

        `queues` defaults to every queue. Raise `InvalidOption` for a setting that cannot work.
        """
        settings = WorkerSettings.parse(queues, **options)
        if settings.log_format != "text":
            raise InvalidOption("log_format needs `pgtasks worker`: configure logging in your app")
        if settings.log_level:
            logging.getLogger("pgtasks").setLevel(settings.log_level.upper())
        return InProcessWorker(self, settings)

    def consumer(self, queues: Queues = None, **options: Any) -> Consumer:
        """Return a pull consumer, for a loop of your own. `options` are `strict` and `lease`."""
        return Consumer(self, queues, **options)

    @functools.cached_property
    def inspector(self) -> Inspector:
        """The administration API."""
        return Inspector(self)
