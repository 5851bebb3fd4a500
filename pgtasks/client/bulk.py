"""Reads and validates the calls of a bulk enqueue."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from queue import SimpleQueue
from typing import Any

from pgtasks.client.definition import TaskDefinition
from pgtasks.client.missing_app import MissingApp
from pgtasks.client.task import Call, Enqueuer
from pgtasks.db.statement import MAX_BATCH_BYTES, MAX_BATCH_ROWS
from pgtasks.errors import InvalidOption
from pgtasks.model.new_task import InsertParams

# Small, because the server is idle until the first batch has been read.
_FIRST_BATCH_ROWS = 500


class BulkReader[T]:
    """Reads `calls` in batches for the app's pool, where an invalid call causes a rollback.

    For a caller's connection it reads every call at once, so that none fails after the first SQL.
    """

    def __init__(self, app: Enqueuer, calls: Iterable[Call[T]], connection: Any) -> None:
        self._app = app
        calls = iter(calls)
        first = validate_calls(islice(calls, 1), app)
        self._calls = chain(first, calls)
        if connection is None and first:
            connection = first[0].connection
        self.connection = app.resolve_connection(connection)
        # Whether `first_batch` holds every call.
        self.is_fully_read = self.connection is not None
        self.first_batch = (
            self._validate_batch(self._calls)
            if self.is_fully_read
            else self._read_batch(_FIRST_BATCH_ROWS)
        )
        self.definitions: list[TaskDefinition | None] = []

    def read_batches(self) -> Iterator[list[InsertParams]]:
        """Yield the rows of each batch, and append each call's definition to `definitions`."""
        calls = self.first_batch
        while calls:
            self.definitions += [call.template.definition for call in calls]
            yield self._app.build_insert_params(calls)
            calls = self._read_batch(min(2 * len(calls), MAX_BATCH_ROWS))

    def _read_batch(self, max_rows: int) -> list[Call[T]]:
        calls, byte_count = [], 0
        for call in islice(self._calls, max_rows):
            calls.append(call)
            byte_count += len(call.args) if isinstance(call, Call) else 0
            if byte_count >= MAX_BATCH_BYTES:
                break
        self.is_fully_read = self.is_fully_read or (
            len(calls) < max_rows and byte_count < MAX_BATCH_BYTES
        )
        return self._validate_batch(calls)

    def _validate_batch(self, calls: Iterable[Call[T]]) -> list[Call[T]]:
        calls = validate_calls(calls, self._app)
        for call in calls:
            if call.connection is not None and call.connection is not self.connection:
                raise InvalidOption(
                    f"a call of {call.name} has a different connection from the other calls, "
                    "so they cannot commit together: pass one connection to enqueue_many"
                )
        return calls


def validate_calls[T](calls: Iterable[Call[T]], app: Enqueuer) -> list[Call[T]]:
    """Return `calls` as a list. Raise `InvalidOption` unless each is a `Call` of `app`."""
    calls = list(calls)
    for call in calls:
        if not isinstance(call, Call):
            raise InvalidOption(f"expected a call made with task.bind(...), not {call!r:.80}")
        if call.app is not app:
            if isinstance(call.app, MissingApp):
                raise call.app.create_error()
            raise InvalidOption(f"the task {call.name} belongs to another app")
    return calls


async def consume_in_thread[T, R](consume: Callable[[Iterator[T]], R], items: Iterator[T]) -> R:
    """Run `consume` in a thread while this task iterates `items`. An error here cancels it."""
    loop, item_requested = asyncio.get_running_loop(), asyncio.Event()
    item_queue: SimpleQueue[T | asyncio.CancelledError | None] = SimpleQueue()

    def fetch_item() -> T | None:
        loop.call_soon_threadsafe(item_requested.set)
        if isinstance(item := item_queue.get(), asyncio.CancelledError):
            raise item
        return item

    consumer_future = loop.run_in_executor(None, consume, iter(fetch_item, None))
    consumer_future.add_done_callback(lambda _: item_requested.set())
    try:
        while await item_requested.wait() and not consumer_future.done():
            item_requested.clear()
            item_queue.put(next(items, None))
        return consumer_future.result()
    finally:
        item_queue.put(asyncio.CancelledError())
        consumer_future.cancel()
