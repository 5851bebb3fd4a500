"""Exceptions with which a handler chooses what happens to its task."""

from pgtasks.validation import Duration, convert_to_seconds


class SkipRetry(Exception):
    """Archive the task without a retry. It also takes effect as another exception's `__cause__`.

    Args:
        message: The message of the stored error.
        result: A value to store as the archived task's result.
    """

    # The class-level default serves subclasses that override __init__.
    result: object = None

    def __init__(self, message: str = "", result: object = None) -> None:
        super().__init__(message)
        self.result = result


class Retry(Exception):
    """Fail this attempt, and retry after `delay` instead of the task's backoff.

    `delay` is in seconds or a timedelta. An invalid `delay` raises `InvalidOption`.
    """

    def __init__(self, delay: Duration) -> None:
        super().__init__(delay)
        self.delay = convert_to_seconds(delay, "Retry delay")

    def __str__(self) -> str:
        return f"retry in {self.delay:g} s"


class Defer(Exception):
    """Run the task again later without consuming an attempt.

    `delay` is in seconds or a timedelta, and defaults to the task's `defer_backoff`. An invalid
    `delay` raises `InvalidOption`.

    `pause_limit` is the key of one of the task's limits. No worker starts a task under that limit
    for `delay`. Any other key fails the attempt with `InvalidOption`.
    """

    delay: float | None = None
    pause_limit: str | None = None

    def __init__(self, delay: Duration | None = None, pause_limit: str | None = None) -> None:
        super().__init__(delay)
        self.pause_limit = pause_limit
        self.delay = None if delay is None else convert_to_seconds(delay, "Defer delay")


class Restart(Exception):
    """Run the task again from the start, with these arguments and at attempt 1.

    The task keeps its id, options, lane, unique key, `ctx.state` and unread signals. Its steps and
    compensations are deleted. If an enqueue would refuse the arguments, the attempt fails instead.
    """

    def __init__(self, /, *args: object, **kwargs: object) -> None:
        super().__init__(*args)
        self.kwargs = kwargs

    def __str__(self) -> str:
        return "restart with new arguments"


class Suspend(BaseException):
    """Raised by `ctx.child`, `ctx.sleep` and other waits to exit the handler. Do not catch it."""
