"""The `retry_on` option: which of a handler's exceptions allow another attempt."""

from pgtasks.errors import DatabaseUnavailable, InvalidOption, OwnershipLost
from pgtasks.model.control_flow import Defer, Retry, Suspend

type ExceptionTypes = tuple[type[BaseException], ...]

# pgtasks' own exceptions, which say nothing about the handler's work.
_ALWAYS_RETRIED = (DatabaseUnavailable, OwnershipLost, Retry, Defer, Suspend)


def validate_retry_on(value: object) -> ExceptionTypes | None:
    """Return `value`, an exception class or a collection of them, as a tuple. None retries all."""
    if value is None:
        return None
    classes = tuple(value) if isinstance(value, list | tuple | set | frozenset) else (value,)
    for cls in classes:
        if not (isinstance(cls, type) and issubclass(cls, BaseException)):
            raise InvalidOption(
                "retry_on must be exception classes, such as (ConnectionError, TimeoutError), "
                f"not {cls!r:.80}"
            )
    return classes


def is_retryable(error: BaseException, retry_on: ExceptionTypes | None) -> bool:
    """Return whether `error` matches `retry_on`. A group matches if all of its members do."""
    if retry_on is None or isinstance(error, retry_on + _ALWAYS_RETRIED):
        return True
    return isinstance(error, BaseExceptionGroup) and all(
        is_retryable(member, retry_on) for member in error.exceptions
    )
