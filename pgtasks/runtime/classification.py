"""Pure functions from a handler's return value or exception to an outcome."""

import logging
from collections.abc import Iterator

import msgspec

from pgtasks.codec import Codec, encode_untyped
from pgtasks.errors import (
    BadResult,
    ChildFailed,
    InvalidValue,
    OwnershipLost,
    ReplayMismatch,
    WaitTimeout,
    WorkflowError,
)
from pgtasks.model.attempt import ClaimedTask, StopReason
from pgtasks.model.control_flow import Defer, Restart, Retry, SkipRetry, Suspend
from pgtasks.model.failures import create_task_error
from pgtasks.model.limit_pauses import build_deferral
from pgtasks.model.options import load_options
from pgtasks.model.outcomes import INTERRUPTED, Completed, Failed, Outcome, Restarted
from pgtasks.model.task import Reason
from pgtasks.validation import convert_to_seconds

logger = logging.getLogger("pgtasks")

_STOP_ERRORS = {
    StopReason.TIMEOUT: (Reason.TIMEOUT, TimeoutError),
    StopReason.STALLED: (Reason.STALLED, TimeoutError),
    StopReason.EXPIRED: (Reason.EXPIRED, TimeoutError),
    StopReason.LEASE: (Reason.LOST, OwnershipLost),
}

# A retry would fail in the same way, so these archive the task at once.
_FINAL_ERRORS = {
    ChildFailed: Reason.CHILD_FAILED,
    BadResult: Reason.BAD_RESULT,
    WaitTimeout: Reason.TIMEOUT,
    WorkflowError: Reason.WORKFLOW,
}


class ArgumentDecodeError(Exception):
    """Wraps an error from decoding arguments, to tell it from one that the handler raised."""


class Failure(msgspec.Struct, frozen=True):
    """A failed attempt, before its exception is serialized and its backoff is computed."""

    reason: Reason
    error: BaseException
    is_retryable: bool = True
    # Overrides the task's backoff.
    delay: float | None = None
    result: str | None = None
    requires_isolation: bool = False
    # Whether `retry_on` applies: the handler raised `error`, and pgtasks gives it no meaning.
    is_handler_error: bool = False


def classify_return(task: ClaimedTask, codec: Codec, value: object) -> Outcome | Failure:
    """Classify a delivery whose handler returned `value`."""
    stop_reason = task.get_stop_reason(task.ended_at)
    # A handler that has observed a shutdown may have returned early. Any other has finished.
    if stop_reason and (stop_reason is not StopReason.SHUTDOWN or task.stop_observed):
        return classify_stop(stop_reason)
    if task.context and task.context.transactions.error and not _get_suspension(task):
        return Failure(Reason.ROLLED_BACK, task.context.transactions.error)
    if task.context and task.context.has_transactional_completion:
        # If that transaction committed, its completion overrides this outcome.
        message = "the transaction of ctx.complete rolled back"
        error = create_task_error(task.attempt, Reason.ROLLED_BACK, "RolledBack", message)
        return Failed(error, load_options(task.options).get_retry_delay(task.attempt))
    try:
        return _get_suspension(task) or Completed(codec.encode_result(value, allow_objects=True))
    except Exception as error:
        return Failure(Reason.BAD_RESULT, error, is_retryable=False)


def classify_error(
    task: ClaimedTask, error: BaseException, codec: Codec | None = None
) -> Outcome | Failure:
    """Classify a delivery whose handler raised `error`. `codec` is None for a batch handler."""
    if stop_reason := task.get_stop_reason(task.ended_at):
        return classify_stop(stop_reason, error)
    if isinstance(error, ArgumentDecodeError):
        return Failure(Reason.BAD_ARGUMENTS, error.args[0])
    leaves = list(_flatten_exception_group(error))
    if (suspension := _get_suspension(task)) and all(isinstance(e, Suspend) for e in leaves):
        return suspension
    if skip := _find_skip_retry(leaves):
        result = _encode_skip_result(skip)
        return Failure(Reason.SKIP_RETRY, error, is_retryable=False, result=result)
    if isinstance(first := leaves[0], Restart) and all(isinstance(e, Restart) for e in leaves):
        return _get_suspension(task) or _classify_restart(task, codec, first)
    # A subclass of Defer or Retry may set `delay` itself, so it is validated again.
    if len(defers := [leaf for leaf in leaves if isinstance(leaf, Defer)]) == len(leaves):
        defer = next((defer for defer in defers if defer.pause_limit is not None), defers[0])
        seconds = None if defer.delay is None else convert_to_seconds(defer.delay, "Defer's delay")
        return build_deferral(task, seconds, defer.pause_limit)
    for leaf in leaves:
        if isinstance(leaf, ReplayMismatch):
            # During a deploy, another worker's code may match.
            return Failure(Reason.WORKFLOW, error)
        for error_type, reason in _FINAL_ERRORS.items():
            if isinstance(leaf, error_type):
                return Failure(reason, error, is_retryable=False)
        if isinstance(leaf, Retry) and getattr(leaf, "delay", None) is not None:
            delay = convert_to_seconds(leaf.delay, "Retry's delay")
            return Failure(Reason.ERROR, error, delay=delay)
    return Failure(Reason.ERROR, error, is_handler_error=True)


def classify_stop(
    stop_reason: StopReason, cause: BaseException | None = None, *, requires_isolation: bool = False
) -> Outcome | Failure:
    """Classify a delivery that was stopped. The traceback of `cause` shows where."""
    if stop_reason not in _STOP_ERRORS:
        # For a cancelled or lost task, the row overrides this outcome.
        return INTERRUPTED
    reason, error_type = _STOP_ERRORS[stop_reason]
    error = error_type(f"the task {stop_reason.value}")
    error.__traceback__ = None if cause is None else cause.__traceback__
    is_retryable = stop_reason is not StopReason.EXPIRED
    return Failure(reason, error, is_retryable, requires_isolation=requires_isolation)


def _classify_restart(
    task: ClaimedTask, codec: Codec | None, restart: Restart
) -> Outcome | Failure:
    if codec is None:
        message = "Restart cannot be used in a batch handler: use a task declared with @app.task"
        return Failure(Reason.WORKFLOW, WorkflowError(message), is_retryable=False)
    if task.context and task.context.transactions.error:
        return Failure(Reason.ROLLED_BACK, task.context.transactions.error)
    try:
        return Restarted(codec.encode_args(restart.args, restart.kwargs))
    except InvalidValue as error:
        refusal = InvalidValue(f"Restart: {error}").with_traceback(restart.__traceback__)
        return Failure(Reason.BAD_ARGUMENTS, refusal)


def _get_suspension(task: ClaimedTask) -> Outcome | None:
    return task.context.replay.suspension if task.context else None


def _encode_skip_result(skip: SkipRetry) -> str | None:
    """The result of a `SkipRetry` need not have the handler's return type."""
    try:
        return None if skip.result is None else encode_untyped(skip.result, "the result")
    except InvalidValue as error:
        logger.warning("the result of a SkipRetry was not stored: %s", error)
        return None


def _flatten_exception_group(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            yield from _flatten_exception_group(member)
    else:
        yield error


def _find_skip_retry(errors: list[BaseException]) -> SkipRetry | None:
    """Search `errors` and their chains of causes."""
    visited_ids = set()
    for error in errors:
        cause: BaseException | None = error
        while cause is not None and id(cause) not in visited_ids:
            if isinstance(cause, SkipRetry):
                return cause
            visited_ids.add(id(cause))
            cause = cause.__cause__
    return None
