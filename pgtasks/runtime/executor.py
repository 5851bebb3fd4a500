"""Calls a handler inside the app's middleware and lifespans, and returns its outcome."""

import asyncio
import contextvars
import decimal
import inspect
import logging
import traceback
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
)
from time import monotonic, sleep
from typing import Any

from pgtasks.client.client import Client, Lifespan
from pgtasks.client.context import current_attempt, get_or_create_context
from pgtasks.client.definition import TaskDefinition
from pgtasks.client.joined_transactions import JoinedTransactions
from pgtasks.client.stream_writer import StreamFlusher, StreamWriter
from pgtasks.codec.signatures import Args, Kwargs
from pgtasks.dao.workflows.steps import generate_completion_queries, insert_step
from pgtasks.db.caller_transaction import run_coroutine
from pgtasks.db.pool import ConnectionPool
from pgtasks.db.statement import QueryGenerator
from pgtasks.errors import ConfigurationError, DatabaseUnavailable, WorkerLost
from pgtasks.model.attempt import ClaimedTask, StopReason, StoredStep
from pgtasks.model.failures import convert_exception
from pgtasks.model.item_batches import ClaimedBatch
from pgtasks.model.options import load_options
from pgtasks.model.outcomes import NO_RESULT, Failed, Outcome
from pgtasks.model.retry_filter import is_retryable
from pgtasks.model.task import Reason
from pgtasks.runtime.classification import (
    ArgumentDecodeError,
    Failure,
    classify_error,
    classify_return,
    classify_stop,
)
from pgtasks.runtime.dependencies import TaskScope, WorkerScope, capture_error
from pgtasks.runtime.item_batches import build_item_outcomes, classify_batch_return, decode_items
from pgtasks.runtime.providers import build_nodes
from pgtasks.runtime.step_cache import StepCache
from pgtasks.validation import convert_to_seconds

logger = logging.getLogger("pgtasks")

_LOAD_RETRY_DELAY = 0.5


class Executor:
    """Runs handlers, and is the `AttemptStore` of their contexts.

    Call `run` and `arun` in a new `contextvars.Context`, so that no variable outlives a delivery.
    """

    def __init__(self, app: Client) -> None:
        self.app = app
        self.stopping = False
        self._stream_flusher = StreamFlusher(lambda: app.db)
        self._step_cache = StepCache()
        # Where `run` awaits a coroutine.
        self.loop: asyncio.AbstractEventLoop | None = None
        self.worker_scope: WorkerScope | None = None
        # Called for `ctx.ping()`, and with each exception before it is reduced to text.
        self.on_ping: Callable[[ClaimedTask], None] = lambda t: t.update_stop_time(monotonic())
        self.on_error: Callable[[ClaimedTask, BaseException], None] | None = None

    def run(self, task: ClaimedTask) -> Outcome:
        """Call the handler of `task`, sync or async, and block until it ends."""
        try:
            try:
                if (value := self._call_handler(task)) is not None:
                    value = self._wait_for_result(task, value)
            finally:
                if task.context and task.context.transactions.has_unverified:
                    self._end_transactions(task.context.transactions)
        except BaseException as error:
            return self._handle_error(task, error)
        return self._handle_return(task, value)

    async def arun(self, task: ClaimedTask) -> Outcome:
        """Await the async handler of `task`."""
        try:
            if task.may_have_steps:
                await asyncio.to_thread(self._preload_steps, task)
            try:
                value = await self._call_handler(task)
            finally:
                if task.context and task.context.transactions.has_unverified:
                    await task.context.transactions.end_transactions(blocking=False)
        except BaseException as error:
            return self._handle_error(task, error)
        return self._handle_return(task, value)

    def build_outcome(self, task: ClaimedTask, failure: Outcome | Failure) -> Outcome:
        """Serialize the exception of a `Failure` and compute its backoff. An outcome is kept."""
        if type(task) is ClaimedBatch:
            return build_item_outcomes(task, failure, self.build_outcome, self.on_error)
        if not isinstance(failure, Failure):
            return failure
        if self.on_error:
            self.on_error(task, failure.error)
        delay = failure.delay
        if delay is None and self._is_retryable(task, failure):
            delay = self._compute_backoff(task, failure.error)
        error = convert_exception(task.attempt, failure.reason, failure.error)
        return Failed(error, delay, failure.result, failure.requires_isolation)

    def build_stop_outcome(
        self, task: ClaimedTask, reason: StopReason, *, requires_isolation: bool = False
    ) -> Outcome:
        """Return the outcome of a delivery that was ended from outside for `reason`."""
        failure = classify_stop(reason, requires_isolation=requires_isolation)
        return self.build_outcome(task, failure)

    def build_lost_outcome(
        self, task: ClaimedTask, message: str, *, requires_isolation: bool = True
    ) -> Outcome:
        """Return the outcome of a delivery whose process is gone."""
        failure = Failure(Reason.LOST, WorkerLost(message), requires_isolation=requires_isolation)
        return self.build_outcome(task, failure)

    def record_ping(self, task: ClaimedTask) -> None:
        """Renew the `stall_timeout` of a handler that is still allowed to run."""
        if not (task.ended_at or task.stop_reason):
            self.on_ping(task)

    def load_steps(self, task: ClaimedTask) -> dict[str, StoredStep] | None:
        """Return the stored steps of `task`, or None if the database is unavailable."""
        try:
            return self._step_cache.load_steps(self.app.db, task)
        except DatabaseUnavailable:
            # The delay also limits how often a task is released and claimed again.
            sleep(_LOAD_RETRY_DELAY)
        try:
            self.app.db.check()
        except DatabaseUnavailable as error:
            logger.warning("%s #%d is released: %s", task.name, task.id, error)
            return None
        # The database answers, so a second failure is caused by this task and is charged to it.
        return self._step_cache.load_steps(self.app.db, task)

    def save_step(self, task: ClaimedTask, key: str, step: StoredStep) -> bool:
        """Store a step. Return false if the claim is no longer valid."""
        return insert_step(self.app.db, task, key, step)

    def schedule_stream_flush(self, writer: StreamWriter) -> None:
        """Store the buffer soon. A test's connection is left to the handler until it ends."""
        if isinstance(self.app.db, ConnectionPool):
            self._stream_flusher.schedule_flush(writer)

    def generate_completion_queries(
        self, task: ClaimedTask, result: str | None
    ) -> QueryGenerator[str | None]:
        """Return the queries of `ctx.complete`, for the handler's own connection."""
        return generate_completion_queries(task, result)

    def _call_handler(self, task: ClaimedTask) -> Any:
        """Return the handler's result, or for an async handler an awaitable."""
        definition = self.app.handlers[task.name]
        current_attempt.set((self, definition, task))
        try:
            if type(task) is ClaimedBatch:
                args, kwargs = decode_items(self, definition, task)
            else:
                args, kwargs = definition.codec.decode_args(task.args)
        except Exception as error:
            raise ArgumentDecodeError(error) from None
        if not (self.app.middlewares or definition.dependencies):
            return definition.function(*args, **kwargs)
        if definition.is_async:
            return self._await_in_scope(definition, task, args, kwargs)
        value = None  # Middleware may suppress an exception.
        with ExitStack() as stack:
            injected = run_coroutine(self._enter_scope(stack, definition, task))
            value = self._wait_for_result(task, definition.function(*args, **kwargs | injected))
            if (transactions := task.context.transactions).has_unverified:
                run_coroutine(transactions.record_handler_return(blocking=True))
        return value

    async def _await_in_scope(
        self, definition: TaskDefinition, task: ClaimedTask, args: Args, kwargs: Kwargs
    ) -> Any:
        value = None
        async with AsyncExitStack() as stack:
            injected = await self._enter_scope(stack, definition, task)
            value = await definition.function(*args, **kwargs | injected)
            if (transactions := task.context.transactions).has_unverified:
                await transactions.record_handler_return(blocking=False)
        return value

    async def _enter_scope(
        self, stack: ExitStack | AsyncExitStack, definition: TaskDefinition, task: ClaimedTask
    ) -> Kwargs:
        """Enter the middleware and then the providers on `stack`. Return the injected arguments."""
        context = get_or_create_context(self, definition, task)
        scope = TaskScope(stack, self.loop, self.worker_scope)
        for middleware in self.app.middlewares:
            await scope.enter_manager(middleware(context), may_suppress=True)
        if not definition.dependencies:
            return {}
        nodes = build_nodes(definition.dependencies, self.app.dependency_overrides)
        context.transactions.injected_values = scope.values.values()
        return await scope.resolve_arguments(nodes)

    def _preload_steps(self, task: ClaimedTask) -> None:
        """Load the steps of an async handler, whose keyed calls must not block the event loop."""
        get_or_create_context(self, self.app.handlers[task.name], task).replay.get_stored_steps()

    def _end_transactions(self, transactions: JoinedTransactions) -> None:
        if transactions.needs_event_loop:
            self._wait_for_coroutine(transactions.end_transactions(blocking=False))
        else:
            run_coroutine(transactions.end_transactions(blocking=True))

    def _wait_for_result(self, task: ClaimedTask, value: Any) -> Any:
        """Return `value`, or its result if it is a coroutine, as from a sync wrapper."""
        if not inspect.iscoroutine(value):
            return value
        if task.may_have_steps:
            try:
                self._preload_steps(task)
            except BaseException:
                value.close()
                raise
        return self._wait_for_coroutine(value)

    def _wait_for_coroutine(self, value: Any) -> Any:
        if self.loop is None:
            return asyncio.run(value)
        value, error = asyncio.run_coroutine_threadsafe(capture_error(value), self.loop).result()
        if error is not None:
            raise error
        return value

    def _handle_return(self, task: ClaimedTask, value: Any) -> Outcome:
        task.ended_at = now = monotonic()
        if value is None and task.context is None and now <= task.stop_at:
            return NO_RESULT
        codec = self.app.handlers[task.name].codec
        if type(task) is ClaimedBatch:
            return self._end_attempt(task, classify_batch_return(task, codec, value))
        return self._end_attempt(task, classify_return(task, codec, value))

    def _handle_error(self, task: ClaimedTask, error: BaseException) -> Outcome:
        task.ended_at = monotonic()
        if self.on_error:
            self.on_error(task, error)
        try:
            codec = None if type(task) is ClaimedBatch else self.app.handlers[task.name].codec
            classified = classify_error(task, error, codec)
        except Exception as attribute_error:
            # The attributes of an exception are user code too.
            classified = Failure(Reason.ERROR, attribute_error)
        outcome = self._end_attempt(task, classified)
        if not self.on_error:
            _clear_frames(error)
        return outcome

    def _end_attempt(self, task: ClaimedTask, classified: Outcome | Failure) -> Outcome:
        """Build the outcome, and serialize `ctx.state` to be stored with it."""
        outcome = self.build_outcome(task, classified)
        if task.context and task.context.stream:
            task.stream_batch = task.context.stream.close()
        try:
            if task.context:
                task.context.save_state()
        except Exception as error:
            if not isinstance(outcome, Failed):
                return self.build_outcome(task, Failure(Reason.BAD_RESULT, error, False))
            logger.warning("task %d failed, and its state was not saved: %s", task.id, error)
        return outcome

    def _is_retryable(self, task: ClaimedTask, failure: Failure) -> bool:
        if failure.is_handler_error and (definition := self.app.handlers.get(task.name)):
            return failure.is_retryable and is_retryable(failure.error, definition.retry_on)
        return failure.is_retryable

    def _compute_backoff(self, task: ClaimedTask, error: BaseException) -> float | None:
        options, definition = load_options(task.options), self.app.handlers.get(task.name)
        if definition and definition.backoff_function and options.backoff is None:
            try:
                context = get_or_create_context(self, definition, task)
                if (delay := definition.backoff_function(context, error)) is None:
                    return None
                return convert_to_seconds(delay, "a backoff function's result")
            except Exception, SystemExit, asyncio.CancelledError:
                logger.exception("the backoff function of %s failed; using the default", task.name)
        return options.get_retry_delay(task.attempt)


def capture_context() -> Callable[[], contextvars.Context]:
    """Return a function that creates each delivery's context, as a copy of the current one."""
    context, decimal_context = contextvars.Context(), decimal.getcontext().copy()
    # `decimal` mutates its context in place, so a shallow copy would share it among deliveries.
    for variable, value in contextvars.copy_context().items():
        if not isinstance(value, decimal.Context):
            context.run(variable.set, value)
    decimal_context.clear_flags()
    if repr(decimal_context) == repr(decimal.Context()):
        return context.copy

    def create_context() -> contextvars.Context:
        copy = context.copy()
        copy.run(decimal.setcontext, decimal_context.copy())
        return copy

    return create_context


@asynccontextmanager
async def enter_lifespans(lifespans: Iterable[Lifespan]) -> AsyncIterator[WorkerScope]:
    """Enter `lifespans` in order, and inside them the scope for `Executor.worker_scope`."""
    async with AsyncExitStack() as stack:
        for lifespan in lifespans:
            manager = lifespan()
            if isinstance(manager, AbstractAsyncContextManager):
                await stack.enter_async_context(manager)
            elif isinstance(manager, AbstractContextManager):
                stack.enter_context(manager)
            else:
                raise ConfigurationError("a lifespan must yield once, between set-up and clean-up")
        worker_scope = WorkerScope()
        stack.push_async_callback(worker_scope.close)
        yield worker_scope


def _clear_frames(error: BaseException) -> None:
    """Free the handler's locals. Its frames and its exceptions can form a reference cycle."""
    pending: list[BaseException | None] = [error]
    visited_ids = set()
    while pending:
        if (current := pending.pop()) is not None and id(current) not in visited_ids:
            visited_ids.add(id(current))
            traceback.clear_frames(current.__traceback__)
            members = current.exceptions if isinstance(current, BaseExceptionGroup) else ()
            pending += [current.__cause__, current.__context__, *members]
