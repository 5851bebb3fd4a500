"""Validation of booleans, integers, names, durations and datetimes.

Each function returns the normalized value or raises `InvalidOption`. `name` is the name of the
option or parameter, for the error message.
"""

import inspect
import re
from datetime import UTC, datetime, timedelta

lazy from pytimeparse2 import parse

from pgtasks.errors import ConfigurationError, InvalidOption

MAX_INTEGER = 2**31 - 1
MAX_NAME_LENGTH = 200


def validate_boolean(value: object, name: str) -> bool:
    """Return `value` if it is a bool. A string such as "no" would otherwise count as true."""
    if not isinstance(value, bool):
        raise InvalidOption(f"{name} must be True or False, not {value!r:.80}")
    return value


def validate_callback(value: object, name: str) -> None:
    """Raise `ConfigurationError` unless a plain call of `value` runs its body."""
    if (
        not callable(value)
        or inspect.iscoroutinefunction(value)
        or inspect.isgeneratorfunction(value)
        or inspect.isasyncgenfunction(value)
    ):
        raise ConfigurationError(
            f"{name} must be a plain `def`, without `async` or `yield`, not {value!r:.80}"
        )


def validate_integer(
    value: object, name: str, *, minimum: int = 1, maximum: int = MAX_INTEGER
) -> int:
    """Return `value` if it is an int, not a bool, from `minimum` to `maximum` inclusive."""
    if isinstance(value, bool) or not isinstance(value, int) or not minimum <= value <= maximum:
        raise InvalidOption(f"{name} must be an integer from {minimum} to {maximum}, not {value!r}")
    return int(value)


def validate_name(value: object, name: str) -> str:
    """Return `value` if it is a printable string with no leading or trailing space."""
    if (
        not isinstance(value, str)
        or not 0 < len(value) <= MAX_NAME_LENGTH
        or not value.isprintable()
        or value != value.strip()
    ):
        raise InvalidOption(
            f"{name} must be 1 to {MAX_NAME_LENGTH} printable characters with no space at either "
            f"end, not {value!r:.80}"
        )
    # A member of a str enum would otherwise format as its name.
    return str.__str__(value)


def validate_queue_name(value: object, name: str = "queue") -> str:
    """Return `value` if it is a valid name that contains no separator of `--queues`."""
    queue = validate_name(value, name)
    if "," in queue or "=" in queue:
        raise InvalidOption(f"{name} cannot contain ',' or '=' (used by --queues): {queue!r}")
    return queue


def validate_task_id(value: object) -> int:
    """Return `value` if it is a positive bigint."""
    return validate_integer(value, "task id", maximum=2**63 - 1)


Duration = float | timedelta

MAX_SECONDS = 100 * 365.25 * 24 * 3600
MAX_TEXT_LENGTH = 100
MIN_DATETIME = datetime(1970, 1, 1, tzinfo=UTC)
END_DATETIME = datetime(9999, 1, 1, tzinfo=UTC)


def convert_to_seconds(value: object, name: str, *, positive: bool = False) -> float:
    """Convert a number or a timedelta to seconds. If `positive`, reject 0."""
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise InvalidOption(f"{name} must be a number of seconds or a timedelta, not {value!r}")
    if not 0 <= seconds <= MAX_SECONDS:  # NaN fails every comparison
        raise InvalidOption(f"{name} must be between 0 seconds and 100 years, not {value!r}")
    if positive and seconds == 0:
        raise InvalidOption(f"{name} must be more than 0 seconds, not {value!r}")
    return float(seconds)


def parse_duration(text: str, name: str) -> float:
    """Convert text such as "1h30m", "90s" or "45" to seconds."""
    if len(text) > MAX_TEXT_LENGTH:
        raise InvalidOption(f"{name} is longer than {MAX_TEXT_LENGTH} characters: {text[:20]!r}...")
    # Consecutive spaces cause catastrophic backtracking in the parser's patterns.
    seconds = parse(" ".join(text.split()))
    if seconds is None or re.search(r"\.\d*\.", text):  # the parser reads "1..5w" as 0
        raise InvalidOption(f"{name} must be a duration such as 45, 90s or 1h30m, not {text!r}")
    return convert_to_seconds(seconds, name)


def validate_aware_datetime(value: object, name: str) -> datetime:
    """Return the aware datetime `value` in UTC."""
    if not isinstance(value, datetime):
        raise InvalidOption(f"{name} must be a datetime with a time zone, not {value!r}")
    if value.utcoffset() is None:
        raise InvalidOption(f"{name} has no time zone: {value}; set tzinfo, such as UTC")
    if not MIN_DATETIME <= value < END_DATETIME:
        raise InvalidOption(f"{name} must be in the years 1970 to 9998, not {value}")
    return value.astimezone(UTC)
