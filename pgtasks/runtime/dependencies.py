"""Enters middleware and providers around a handler, or for the life of a worker process."""

import asyncio
import contextvars
import inspect
import logging
import threading
from collections.abc import AsyncIterator, Awaitable, Coroutine, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    contextmanager,
)
from typing import Any

from pgtasks.codec.injection import MANAGER_TYPES, get_provider_name
from pgtasks.db.caller_transaction import run_coroutine
from pgtasks.errors import ConfigurationError
from pgtasks.runtime.providers import ProviderNode

logger = logging.getLogger("pgtasks")


class TaskScope:
    """Enters context managers, sync or async, on `stack`.

    With an `ExitStack` no method suspends, and async managers run on `loop` in another thread.
    """

    def __init__(
        self, stack: ExitStack | AsyncExitStack, loop: Any, worker_scope: WorkerScope | None
    ) -> None:
        self._stack = stack
        self._is_blocking = isinstance(stack, ExitStack)
        self._loop = loop
        self._worker_scope = worker_scope
        # The value of each provider with scope="task" that has been resolved.
        self.values: dict[Any, Any] = {}

    async def enter_manager(self, manager: Any, *, may_suppress: bool) -> Any:
        """Enter `manager` and return its value. It exits with the stack."""
        if isinstance(self._stack, ExitStack):
            if not isinstance(manager, AbstractContextManager):
                manager = _enter_on_loop(manager, self._loop)
        elif isinstance(manager, AbstractAsyncContextManager):

            async def exit_manager(*exception: Any) -> bool:
                return bool(await manager.__aexit__(*exception)) and may_suppress

            value = await manager.__aenter__()
            self._stack.push_async_exit(exit_manager)
            return value
        value = manager.__enter__()
        self._stack.push(lambda *exception: bool(manager.__exit__(*exception)) and may_suppress)
        return value

    async def resolve_arguments(self, nodes: Mapping[str, ProviderNode]) -> dict[str, Any]:
        """Return the value of each parameter. Parameters with the same provider share one."""
        arguments = {}
        for name, node in nodes.items():
            if node.scope == "worker":
                assert self._worker_scope
                future = self._worker_scope.get_future(node)
                if not (self._is_blocking or future.done()):
                    await asyncio.wrap_future(future)
                arguments[name] = future.result()
                continue
            if node.provider not in self.values:
                self.values[node.provider] = await self.enter_provider(node)
            arguments[name] = self.values[node.provider]
        return arguments

    async def enter_provider(self, node: ProviderNode) -> Any:
        """Call the provider of `node` and return its value.

        It cannot suppress the handler's exception, which would complete a task that has failed.
        """
        result = node.call(**await self.resolve_arguments(node.arguments))
        if isinstance(result, MANAGER_TYPES) and (
            node.owns_result or type(result).__name__.endswith("ContextManager")
        ):
            return await self.enter_manager(result, may_suppress=False)
        if inspect.iscoroutine(result):
            return await self.enter_manager(_provide_result(result), may_suppress=False)
        return result


class WorkerScope:
    """Resolves each provider with scope="worker" on first use, and keeps it until `close`.

    Each has a thread, so that a slow provider blocks only the tasks that need it, and no task's
    cancellation or context variables reach it. Create the scope on the handlers' event loop.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.copy_context()
        self._lock = threading.Lock()
        self._futures: dict[Any, Future[Any]] = {}
        # In the order of entry: the event that makes a provider exit, and its thread.
        self._entered: list[tuple[threading.Event, threading.Thread]] = []
        self._is_closed = False

    def get_future(self, node: ProviderNode) -> Future[Any]:
        """Return the future value of `node`. After a failure, the next call starts again."""
        with self._lock:
            if self._is_closed:
                name = get_provider_name(node.provider)
                raise ConfigurationError(f"the provider {name} has exited with its worker")
            if (future := self._futures.get(node.provider)) is None:
                future = Future()
                future.set_running_or_notify_cancel()  # A waiter can then not cancel it.
                threading.Thread(
                    target=self._hold_provider,
                    args=(node, future),
                    name="pgtasks-provider",
                    daemon=True,
                    context=self._context.copy(),
                ).start()
                self._futures[node.provider] = future
            return future

    async def close(self) -> None:
        """Exit the providers, in reverse order of entry."""
        with self._lock:
            self._is_closed = True
        for exit_requested, thread in reversed(self._entered):
            exit_requested.set()
            await asyncio.to_thread(thread.join)

    def _hold_provider(self, node: ProviderNode, future: Future[Any]) -> None:
        exit_requested = threading.Event()
        try:
            with ExitStack() as stack:
                value = run_coroutine(TaskScope(stack, self._loop, self).enter_provider(node))
                with self._lock:
                    if self._is_closed:
                        exit_requested.set()
                    else:
                        self._entered.append((exit_requested, threading.current_thread()))
                future.set_result(value)
                exit_requested.wait()
        except BaseException as error:
            if future.done():
                logger.exception("the provider %s failed to exit", get_provider_name(node.provider))
                return
            with self._lock:
                del self._futures[node.provider]
            future.set_exception(error)


async def capture_error(awaitable: Awaitable[Any]) -> tuple[Any, BaseException | None]:
    """Return (result, exception). A `SystemExit` that left an asyncio task would stop the loop."""
    try:
        return await awaitable, None
    except BaseException as error:
        return None, error


@asynccontextmanager
async def _provide_result(coroutine: Coroutine[Any, Any, Any]) -> AsyncIterator[Any]:
    yield await coroutine


@contextmanager
def _enter_on_loop(
    manager: AbstractAsyncContextManager[Any], loop: asyncio.AbstractEventLoop
) -> Iterator[Any]:
    """From a thread, enter and exit `manager` in one asyncio task, as cancel scopes require.

    The block sees the context variables that `manager` has set.
    """
    entered: Future[tuple[Any, contextvars.Context]] = Future()
    block_error: Future[BaseException | None] = Future()
    block_error.set_running_or_notify_cancel()

    async def hold_manager() -> None:
        async with manager as value:
            entered.set_result((value, contextvars.copy_context()))
            if (error := await asyncio.wrap_future(block_error)) is not None:
                raise error

    def wait_for_exit() -> None:
        if (error := exited.result()[1]) is not None:
            raise error

    exited: Future[Any] = asyncio.run_coroutine_threadsafe(capture_error(hold_manager()), loop)
    wait([entered, exited], return_when=FIRST_COMPLETED)
    if not entered.done():
        wait_for_exit()
    value, context = entered.result()
    current = contextvars.copy_context()
    tokens = [
        variable.set(new_value)
        for variable, new_value in context.items()
        if variable not in current or current[variable] is not new_value
    ]
    try:
        yield value
    except BaseException as error:
        block_error.set_result(error)
    else:
        block_error.set_result(None)
    for token in tokens:
        token.var.reset(token)
    wait_for_exit()
