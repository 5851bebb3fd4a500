"""Conversion of exceptions to `TaskError` values that PostgreSQL can always store."""

import functools
import traceback

from pgtasks.errors import TaskError
from pgtasks.model.task import Reason

MAX_MESSAGE_LENGTH = 2_000
MAX_TRACEBACK_LENGTH = 8_000
_EXECUTOR = "pgtasks.runtime.executor"


def create_task_error(attempt: int, reason: Reason, class_name: str, message: str) -> TaskError:
    """Return the error for a failure that has no exception, such as a timeout."""
    message = _sanitize(message, MAX_MESSAGE_LENGTH)
    return TaskError(attempt=attempt, reason=reason, class_name=class_name, message=message)


def convert_exception(attempt: int, reason: Reason, error: BaseException) -> TaskError:
    """Return `error` as a `TaskError`, with its message and traceback truncated."""
    class_name = _sanitize(type(error).__name__, 200)
    try:
        message = _sanitize(str(error), MAX_MESSAGE_LENGTH)
        formatted = _format_traceback(error, f"{class_name}: {message}")
    except Exception:
        message, formatted = "(the exception could not be printed)", ""
    return TaskError(
        attempt=attempt, reason=reason, class_name=class_name, message=message, traceback=formatted
    )


def _format_traceback(error: BaseException, last_line: str) -> str:
    # The executor's own frames are the same for every task.
    trace = error.__traceback__
    while trace and trace.tb_next and trace.tb_frame.f_globals.get("__name__") == _EXECUTOR:
        trace = trace.tb_next
    chained = error.__cause__ or error.__context__ or isinstance(error, BaseExceptionGroup)
    if chained or hasattr(error, "__notes__"):
        lines = traceback.format_exception(None, error, trace)
        parts = [_sanitize(line, MAX_MESSAGE_LENGTH) for line in lines]
    else:
        # Cached: formatting dominates the cost of a retry, and an outage repeats one stack.
        frames = traceback.walk_tb(trace)
        stack = tuple((f.f_code.co_filename, line, f.f_code.co_name) for f, line in frames)
        parts = [_format_stack(stack), last_line]
    return _sanitize("".join(parts), MAX_TRACEBACK_LENGTH)


@functools.lru_cache(maxsize=256)
def _format_stack(stack: tuple[tuple[str, int, str], ...]) -> str:
    summary = [traceback.FrameSummary(*frame) for frame in stack]
    return "Traceback (most recent call last):\n" + "".join(traceback.format_list(summary))


def _sanitize(text: str, limit: int) -> str:
    """Truncate `text` to `limit` characters, and escape NUL and lone surrogates."""
    text = _truncate(text, limit)
    return _truncate(text.encode(errors="backslashreplace").decode().replace("\0", "\\x00"), limit)


def _truncate(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    kept = limit // 2 - 20
    return f"{text[:kept]} [{len(text) - 2 * kept} characters cut] {text[-kept:]}"


def escape_unprintable(text: str) -> str:
    """Return `text` with line breaks and terminal control characters escaped."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
