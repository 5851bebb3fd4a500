"""Runs a `django.tasks` function as a handler, with its context and its signals."""

import asyncio
import inspect
import traceback
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from django.tasks import TaskContext, TaskResultStatus
from django.tasks.base import TaskError
from django.tasks.signals import log_task_finished, log_task_started, task_finished, task_started
from django.utils import timezone

from pgtasks.client.context import current, current_attempt
from pgtasks.codec import encode_json, get_signature
from pgtasks.django.cleanup import close_new_connections
from pgtasks.django.results import STORAGE_KEY, create_result, normalize_value, set_attributes
from pgtasks.errors import TaskFailed
from pgtasks.exception_paths import get_exception_path
from pgtasks.model.control_flow import Defer, Restart, SkipRetry
from pgtasks.model.events import Event
from pgtasks.model.task import TaskInfo

# The results that handlers in this process have returned, by task id and attempt, until stored.
# They cannot always be read back, because a retention of 0 deletes the row as it completes.
_returned_results: dict[tuple[int, int], Any] = {}

_LOGGER_REFERENCES = (
    (task_started, weakref.ref(log_task_started)),
    (task_finished, weakref.ref(log_task_finished)),
)


def create_handler(task: Any, read_result: Callable[[int], Any]) -> Callable[..., Any]:
    """Return the pgtasks handler for `task`. `read_result` maps a task id to its `TaskResult`."""

    def run_handler(*args: Any, **kwargs: Any) -> Any:
        is_observed = task.takes_context or _has_custom_receivers()
        attempt = _Attempt(task, read_result(current().id) if is_observed else None)
        task_started.send_robust(**attempt.signal_arguments)
        try:
            return attempt.record_return(attempt.function(*args, **kwargs))
        except (Exception, SystemExit) as error:
            if attempt.record_exception(error):
                task_finished.send_robust(**attempt.signal_arguments)
            raise

    async def run_async_handler(*args: Any, **kwargs: Any) -> Any:
        if task.takes_context or _has_custom_receivers():
            attempt = _Attempt(task, await asyncio.to_thread(read_result, current().id))
            await task_started.asend_robust(**attempt.signal_arguments)
        else:
            attempt = _Attempt(task, None)
            task_started.send_robust(**attempt.signal_arguments)  # logging needs no thread
        try:
            return attempt.record_return(await attempt.function(*args, **kwargs))
        except (Exception, SystemExit) as error:
            if attempt.record_exception(error):
                await task_finished.asend_robust(**attempt.signal_arguments)
            raise

    handler = run_async_handler if inspect.iscoroutinefunction(task.func) else run_handler
    # Django's arguments are plain JSON whatever their annotations say.
    parameters = list(get_signature(task.func).parameters.values())[task.takes_context :]
    unannotated = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    handler.__dict__["__signature__"] = inspect.Signature(unannotated)
    handler.__name__ = task.name
    return handler


def pop_returned_result(event: Event) -> Any | None:
    """Remove and return the result that the attempt of `event` returned in this process."""
    return _returned_results.pop((event.id, event.attempt), None)


def send_success_signal(task: Any, event: Event, read_result: Callable[[int], Any]) -> None:
    """Send `task_finished` for the stored completion that `event` reports."""
    result = pop_returned_result(event)
    if not _has_custom_receivers():
        result = create_result(task, event.id, TaskResultStatus.SUCCESSFUL, [], {})
    elif result is None:
        result = read_result(event.id)
    else:
        set_attributes(result, status=TaskResultStatus.SUCCESSFUL, finished_at=timezone.now())
    with close_new_connections():
        task_finished.send_robust(**_build_signal_arguments(result))


def send_failure_signal(result: Any, info: TaskInfo, backend_state: dict[str, Any]) -> None:
    """Send `task_finished` for an archived or cancelled task, unless its last attempt sent it."""
    # Reviving resets `attempt` to 0, which invalidates "signalled".
    if info.attempt and backend_state.get("signalled") == info.deliveries:
        return
    failure = TaskFailed(info.id, info.name, info.state, info.reason or "", info.errors)
    for error in info.errors[-1:]:
        failure.add_note(error.traceback)
    try:
        raise failure  # Django's own receiver logs the exception that is being handled.
    except TaskFailed:
        with close_new_connections():
            task_finished.send_robust(**_build_signal_arguments(result))


class _Attempt:
    """Updates the `TaskResult` that the signals and the `TaskContext` of one attempt carry."""

    def __init__(self, task: Any, result: Any | None) -> None:
        # `result` is None if only Django's loggers read it, and they need no field of the row.
        self._result = result or create_result(task, current().id, TaskResultStatus.RUNNING, [], {})
        self._is_observed = result is not None
        self.signal_arguments = _build_signal_arguments(self._result)
        self.function = task.func
        if task.takes_context:
            self.function = partial(task.func, TaskContext(task_result=self._result))

    def record_return(self, value: Any) -> Any:
        """Return `value` as JSON, and keep the result for `send_success_signal`."""
        value, ctx = _validate_return_value(value), current()
        _, definition, claim = current_attempt.get()
        # A subprocess receives no event that would remove the entry.
        is_isolated = claim.requires_isolation or (definition and definition.isolated)
        if self._is_observed and not (is_isolated or ctx.has_transactional_completion):
            set_attributes(self._result, _return_value=value)
            _returned_results[ctx.id, ctx.attempt] = self._result
        return value

    def record_exception(self, error: BaseException) -> bool:
        """Record `error`. Return whether it certainly finishes the task."""
        ctx, path = current(), get_exception_path(type(error))
        backend_state = ctx.state.setdefault(STORAGE_KEY, {})
        # A stored error has only the name of its class.
        backend_state.setdefault("classes", {})[type(error).__name__] = path
        is_final = ctx.is_last_attempt and not isinstance(error, Defer | Restart | ExceptionGroup)
        is_final = is_final or any(isinstance(e, SkipRetry) for e in (error, error.__cause__))
        if not is_final or ctx.cancelled or ctx.has_transactional_completion:
            return False
        set_attributes(self._result, status=TaskResultStatus.FAILED, finished_at=timezone.now())
        stack_trace = "".join(traceback.format_exception(error))
        self._result.errors.append(TaskError(exception_class_path=path, traceback=stack_trace))
        backend_state["signalled"] = ctx.deliveries
        return True


def _has_custom_receivers() -> bool:
    """Return whether a receiver other than Django's loggers may read a result.

    No method lists a signal's receivers. An entry in an unknown format counts as a custom one.
    """
    return not all(
        reference in entry for signal, reference in _LOGGER_REFERENCES for entry in signal.receivers
    )


def _build_signal_arguments(result: Any) -> dict[str, Any]:
    return {"sender": type(result.task.get_backend()), "task_result": result}


def _validate_return_value(value: Any) -> Any:
    try:
        encode_json(value := normalize_value(value), "the result")
    except (TypeError, ValueError, RecursionError) as error:
        # The function has succeeded, so a retry would repeat its side effects.
        raise error from SkipRetry("the result cannot be stored")
    return value
