"""Manages the ORM connections of a task as Django manages those of a request."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, override

from asgiref.sync import AsyncToSync, SyncToAsync, ThreadSensitiveContext
from django.db import DatabaseError, connections


def is_in_test_case(connection: Any) -> bool:
    """Return whether `connection` is inside the transaction of a Django `TestCase`."""
    return any(block._from_testcase for block in connection.atomic_blocks)


def manage_connections(*, is_draining: bool) -> AbstractContextManager[None]:
    """Return the context of one attempt, which closes unusable and expired ORM connections."""
    if not _is_on_event_loop():
        return _clean_thread_connections()
    # Under `async_to_sync`, as in `drain`, asgiref runs ORM calls on the calling thread.
    if is_draining and (executor := getattr(AsyncToSync.executors, "current", None)):
        _set_connections(executor.submit(connections.all).result())
        return nullcontext()
    return _use_dedicated_orm_thread()


@contextmanager
def close_new_connections() -> Iterator[None]:
    """Close the connections that the block opens, and keep those that the thread already had."""
    already_open = _list_open_connections([])
    try:
        yield
    finally:
        for connection in _list_open_connections(already_open):
            connection.close()


@contextmanager
def _clean_thread_connections() -> Iterator[None]:
    # Only a test's connection is in a transaction before the task, and it must stay open.
    test_connections = [c for c in connections.all(initialized_only=True) if c.in_atomic_block]
    for connection in _list_open_connections(test_connections):
        # The server may have closed the idle connection, which would fail the attempt.
        if not connection.is_usable():
            connection.close()
        connection.close_if_unusable_or_obsolete()
    try:
        with ExitStack() as stack:
            for connection in test_connections:
                stack.enter_context(_roll_back_database_errors(connection))
            yield
    finally:
        for connection in _list_open_connections(test_connections):
            connection.queries_log.clear()
            connection.close_if_unusable_or_obsolete()


class _OrmExecutor(ThreadPoolExecutor):
    """One thread that uses the connections in `wrappers`. It starts with the first call."""

    def __init__(self, wrappers: list[Any]) -> None:
        super().__init__(1, initializer=_set_connections, initargs=(wrappers,))
        self._is_started = False

    @override
    def submit(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        self._is_started = True
        return super().submit(*args, **kwargs)

    def close(self) -> None:
        """Close the connections after the calls that are under way, without waiting."""
        if self._is_started:
            self.submit(connections.close_all)
        self.shutdown(wait=False)


def _set_connections(wrappers: list[Any]) -> None:
    """Set the connections of this thread, or on an event loop those of the current context."""
    for wrapper in wrappers:
        connections[wrapper.alias] = wrapper


@contextmanager
def _use_dedicated_orm_thread() -> Iterator[None]:
    """Run an async handler's ORM calls in a dedicated thread, then close its connections.

    This is `async with ThreadSensitiveContext()` for middleware, which cannot await. The event loop
    and the thread share the connection objects, which hold state such as the current tenant.
    """
    wrappers = [connections.create_connection(alias) for alias in connections]
    for wrapper in wrappers:
        wrapper.inc_thread_sharing()  # until they are closed, which outlasts this block
    executor = _OrmExecutor(wrappers)
    sync_context = ThreadSensitiveContext()  # type: ignore[no-untyped-call,unused-ignore]
    SyncToAsync.context_to_thread_executor[sync_context] = executor
    token = SyncToAsync.thread_sensitive_context.set(sync_context)
    try:
        _set_connections(wrappers)
        yield
    finally:
        SyncToAsync.thread_sensitive_context.reset(token)
        del SyncToAsync.context_to_thread_executor[sync_context]
        executor.close()


@contextmanager
def _roll_back_database_errors(connection: Any) -> Iterator[None]:
    """Roll back to a savepoint after a failed statement, so the test's transaction stays usable."""
    savepoint = connection.savepoint()
    try:
        yield
    except Exception as error:
        if connection.needs_rollback or isinstance(error, DatabaseError):
            connection.set_rollback(False)
            connection.savepoint_rollback(savepoint)
        raise


def _list_open_connections(excluded: list[Any]) -> list[Any]:
    initialized = connections.all(initialized_only=True)
    return [c for c in initialized if c.connection is not None and c not in excluded]


def _is_on_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
