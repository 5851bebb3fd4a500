"""Runs a test helper's blocking calls on the thread that owns the test's connection."""

import asyncio
import contextvars
import queue
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, Protocol

lazy from asgiref.sync import async_to_sync, sync_to_async

from pgtasks.app import App
from pgtasks.dao.testing import disable_jit
from pgtasks.db.adapters import get_adapter_class
from pgtasks.db.caller_connection import CallerConnectionExecutor


class Blocking(Protocol):
    """Runs a blocking function outside the event loop."""

    def __call__[T](self, function: Callable[[], T], /) -> Awaitable[T]: ...


type Job[T] = Callable[[Blocking], Awaitable[T]]


def run_sync[T](app: App, connection: Any, job: Job[T]) -> T:
    """Run `job` with its blocking calls on this thread, for thread-local sessions and debuggers."""
    connection = _resolve_connection(app, connection)
    if _is_django(connection):
        return async_to_sync(run_async)(app, connection, job)
    return _run_with_loop_thread(
        lambda run_blocking: _run_job(app, connection, None, run_blocking, job)
    )


async def run_async[T](app: App, connection: Any, job: Job[T]) -> T:
    """Run `job` on the current event loop, with its blocking calls in another thread."""
    connection = _resolve_connection(app, connection)
    if not _is_django(connection):
        return await _run_job(app, connection, asyncio.get_running_loop(), asyncio.to_thread, job)

    def run_blocking(function: Callable[[], Any]) -> Awaitable[Any]:
        return sync_to_async(function)()

    # Django's proxy has one connection per thread, and only one holds the test's transaction.
    thread_connection = await run_blocking(lambda: connection.cursor.__self__)
    thread_connection.inc_thread_sharing()
    try:
        return await _run_job(app, thread_connection, None, run_blocking, job)
    finally:
        thread_connection.dec_thread_sharing()


async def _run_job[T](
    app: App,
    connection: Any,
    loop: asyncio.AbstractEventLoop | None,
    run_blocking: Blocking,
    job: Job[T],
) -> T:
    """Run `job` with the app's queries, including those of handlers, routed to `connection`."""
    if connection is None:
        return await job(run_blocking)
    with app.override_db(CallerConnectionExecutor(connection, app.schema, loop)):
        await run_blocking(lambda: disable_jit(app.db))
        return await job(run_blocking)


def _resolve_connection(app: App, connection: Any) -> Any:
    if (connection := app.resolve_connection(connection)) is None:
        return None
    get_adapter_class(connection)
    # A scoped session would be another session in another thread or asyncio task.
    return connection() if hasattr(connection, "session_factory") else connection


def _is_django(connection: Any) -> bool:
    return any(cls.__module__.startswith("django.") for cls in type(connection).__mro__)


def _run_with_loop_thread[T](main: Callable[[Blocking], Coroutine[Any, Any, T]]) -> T:
    """Run `main` on an event loop in another thread, and its blocking calls on this thread."""
    requests: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
    main_future: Future[T] = Future()

    def run_blocking(function: Callable[[], Any]) -> Awaitable[Any]:
        future: Future[Any] = Future()
        context = contextvars.copy_context()
        requests.put(lambda: _set_future(future, lambda: context.run(function)))
        return asyncio.wrap_future(future)

    def run_loop() -> None:
        _set_future(main_future, lambda: asyncio.run(main(run_blocking)))
        requests.put(None)

    threading.Thread(target=contextvars.copy_context().run, args=[run_loop], daemon=True).start()
    while request := requests.get():
        request()
    return main_future.result()


def _set_future[T](future: Future[T], function: Callable[[], T]) -> None:
    try:
        future.set_result(function())
    except BaseException as error:
        future.set_exception(error)
