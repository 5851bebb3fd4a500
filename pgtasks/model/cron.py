"""Cron expressions: validation, and their ticks in a time zone.

croniter finds the matching local times. This module converts them to UTC by Debian cron's daylight
saving time (DST) rules, because croniter fires a fixed time twice when DST ends.
"""

import re
from bisect import bisect_left
from copy import copy
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cache, lru_cache
from itertools import cycle
from zoneinfo import ZoneInfo, available_timezones

lazy from croniter import CroniterBadDateError, croniter

from pgtasks.errors import InvalidOption

SECOND = timedelta(seconds=1)
MAX_LENGTH = 1000
CACHE_SIZE = 32_768

SHORTHANDS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}


@dataclass(frozen=True)
class _Field:
    name: str
    low: int
    high: int
    names: tuple[str, ...] = ()

    def normalize_item(self, item: str) -> str:
        """Return the canonical form of a list item, with names for months and weekdays."""
        item = re.sub(r"\b0+(?=\d)", "", item)
        if self.name in ("second", "minute", "hour"):
            item = re.sub(r"^0/", "*/", item)
        if self is _WEEKDAY and re.fullmatch(r"\dl", item):
            return f"l{item[0]}"  # croniter's syntax for "last Friday"
        if self is _WEEKDAY:
            item = re.sub(r"^(0|sun)-7\b", "0-6", item)  # the whole week, unlike "7-0"
        for number, name in zip(range(self.low, self.high + 1), cycle(self.names)):
            item = re.sub(rf"(?<![/#])\b{number}\b", name, item)
        # croniter reads "9-9" as the whole field, where cron reads it as 9.
        return re.sub(r"^(\w+)-\1(/[1-9]\d*)?$", r"\1", item)

    def is_descending(self, start: str, end: str) -> bool:
        """Return whether a normalized range wraps around. One that ends on Sunday ends on 7."""
        if start in self.names and end in self.names:
            return end != "sun" and self.names.index(start) > self.names.index(end)
        return start.isdecimal() and end.isdecimal() and int(start) > int(end)


_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_WEEKDAYS = ("sun", "mon", "tue", "wed", "thu", "fri", "sat")
_DAY = _Field("day of month", 1, 31)
_WEEKDAY = _Field("day of week", 0, 7, _WEEKDAYS)
_FIELDS = (
    _Field("second", 0, 59),
    _Field("minute", 0, 59),
    _Field("hour", 0, 23),
    _DAY,
    _Field("month", 1, 12, _MONTHS),
    _WEEKDAY,
)


def normalize_timezone(value: object) -> str:
    """Return the IANA name for `value`, a `ZoneInfo` or a case-insensitive name."""
    key = str(value).strip().lower()
    if key == "utc":  # avoids scanning the time zone database
        return "UTC"
    if key not in _load_timezone_names():
        raise InvalidOption(f"unknown timezone {value!r}; use an IANA name such as 'Europe/Berlin'")
    return _load_timezone_names()[key]


@cache
def _load_timezone_names() -> dict[str, str]:
    # "localtime" would mean something else on each worker's machine.
    return {name.lower(): name for name in available_timezones() - {"localtime"}}


@lru_cache(CACHE_SIZE)
def normalize_cron(text: str) -> str:
    """Return the canonical form of `text`. Raise `InvalidOption` if it can never fire."""
    if len(text) > MAX_LENGTH:
        raise InvalidOption(f"cron is longer than {MAX_LENGTH} characters: {text[:20]!r}...")
    expression = re.sub(r"\s*,\s*", ",", text.strip().lower())
    if re.match(r"(cron_)?tz\s*=", expression):
        raise InvalidOption(f"cron {text!r} has a time zone prefix: pass timezone= instead")
    if expression.startswith("@") and expression not in SHORTHANDS:
        raise InvalidOption(f"cron {text!r} is not one of {', '.join(SHORTHANDS)} or '@every 1h'")
    parts = SHORTHANDS.get(expression, expression).split()
    if len(parts) not in (5, 6):
        raise InvalidOption(
            f"cron {text!r} needs 5 fields (minute, hour, day of month, month, day of week), "
            f"or 6 with seconds first, but has {len(parts)}"
        )
    try:
        parts = list(map(_normalize_field, _FIELDS, _add_seconds_field(parts), strict=True))
        _validate_days(parts)
    except InvalidOption as error:
        raise InvalidOption(f"cron {text!r}: {error}") from None
    return " ".join(parts).removeprefix("0 ")


def validate_unambiguous_cron(expression: str) -> None:
    """Raise `InvalidOption` if cron dialects disagree on a normalized `expression`.

    This is apart from `normalize_cron`, so that a stored schedule with such a form keeps firing.
    """
    for field, part in zip(_FIELDS, _add_seconds_field(expression.split()), strict=True):
        for item in part.split(","):
            subject = f"cron {expression!r}: the {field.name} field has {item!r}"
            if field is _WEEKDAY and (match := re.fullmatch(r"(\w+)/(\d+)", item)):
                raise InvalidOption(
                    f"{subject}, a step without a range; list the days, or write a range such as "
                    f"mon-fri/{match[2]}"
                )
            if (match := re.match(r"(\w+)-(\w+)", item)) and field.is_descending(*match.groups()):
                first, last = field.names[:: len(field.names) - 1] or (field.low, field.high)
                raise InvalidOption(
                    f"{subject}, a descending range, which Debian cron never matches; write two "
                    f"ranges, such as {match[1]}-{last},{first}-{match[2]}"
                )


def _add_seconds_field(parts: list[str]) -> list[str]:
    return parts if len(parts) == 6 else ["0", *parts]


@lru_cache(CACHE_SIZE)
def _normalize_field(field: _Field, text: str) -> str:
    items = [field.normalize_item(item) for item in text.split(",")]
    subject = f"the {field.name} field {text!r}"
    if any(re.match(r"[hr]\b", item) for item in items):
        raise InvalidOption(f"{subject} is random or hashed; workers must agree, so pass a value")
    if field is _DAY and "lw" in items:
        raise InvalidOption(f"{subject} has LW; use 31W for the last weekday of the month")
    length = len(field.names) or field.high - field.low + 1
    if any(int(step) > length for step in re.findall(r"/(\d+)", text)):
        raise InvalidOption(f"{subject} has a step longer than the field; use every= instead")
    part = ",".join(items)
    try:
        _compile(" ".join(part if other is field else "*" for other in _FIELDS))
    except ValueError:
        names = f" or {field.names[0]}-{field.names[-1]}" if field.names else ""
        raise InvalidOption(
            f"{subject} must be *, values in {field.low}-{field.high}{names}, ranges or steps"
        ) from None
    return "*" if part == "?" else part


def _validate_days(parts: list[str]) -> None:
    *_, day, month, weekday = parts
    if "*" not in (day, weekday) and ("w" in day or re.search("[#l]", weekday)):
        # Cron dialects disagree on whether both fields must match then, or either.
        raise InvalidOption("with W, # or a last weekday, day of month or day of week must be *")
    try:
        _find_next_match(" ".join(parts), datetime(2000, 1, 1))
    except InvalidOption:
        raise InvalidOption(f"the day of month {day!r} never occurs in month {month!r}") from None


@lru_cache(CACHE_SIZE)
def get_next_tick(expression: str, timezone: str, timestamp: datetime) -> datetime:
    """Return the first tick of a normalized `expression` after `timestamp`, in UTC.

    A fixed time, whose minute and hour do not start with *, fires exactly once: at its first
    occurrence if a DST transition repeats it, and at the transition if one skips it. Any other
    expression fires at every matching local time.
    """
    tz = ZoneInfo(timezone)
    _, minute, hour, *_ = _add_seconds_field(expression.split())
    fixed = not (minute.startswith("*") or hour.startswith("*"))
    timestamp = timestamp.astimezone(UTC).replace(microsecond=0)
    local_time = _to_local(timestamp, tz)
    tick = _find_tick(expression, tz, fixed, local_time, timestamp)

    _, repeated = _to_utc_candidates(local_time, tz)
    if repeated > timestamp and not fixed:  # earlier local times are about to repeat
        transition = _find_transition(timestamp, repeated, tz)
        if tick >= transition:
            before = transition - SECOND
            return _find_tick(expression, tz, fixed, _to_local(transition, tz) - SECOND, before)
    return tick


@lru_cache(CACHE_SIZE)
def get_latest_tick(expression: str, timezone: str, timestamp: datetime) -> datetime:
    """Return the last tick at or before `timestamp`, by bisection over `get_next_tick`."""
    lookback = SECOND
    while (low := get_next_tick(expression, timezone, timestamp - lookback)) > timestamp:
        lookback *= 8
    high = timestamp
    while get_next_tick(expression, timezone, low) <= timestamp:
        middle = low + (high - low) / 2
        if (tick := get_next_tick(expression, timezone, middle)) <= timestamp:
            low = tick
        else:
            high = middle
    return low


def _find_tick(
    expression: str, tz: ZoneInfo, fixed: bool, local_time: datetime, after: datetime
) -> datetime:
    """Return the first tick that is later than both `local_time` and the instant `after`."""
    while True:
        local_time = _find_next_match(expression, local_time)
        first, second = _to_utc_candidates(local_time, tz)
        if first > second:  # a DST gap skips this local time
            transition = _find_transition(second, first, tz)
            if fixed:
                return transition
            local_time = _to_local(transition, tz) - SECOND
        elif first > after:
            return first
        elif fixed:  # the repeated local times have already fired
            local_time = _to_local(_find_transition(first, second, tz) - SECOND, tz)
        else:
            return second


def _to_local(timestamp: datetime, tz: ZoneInfo) -> datetime:
    return timestamp.astimezone(tz).replace(tzinfo=None, fold=0)


def _to_utc_candidates(local_time: datetime, tz: ZoneInfo) -> tuple[datetime, datetime]:
    """Return `local_time` in UTC with fold 0 and 1, which differ only around a transition."""
    first, second = (local_time.replace(tzinfo=tz, fold=fold).astimezone(UTC) for fold in (0, 1))
    return first, second


def _find_transition(before: datetime, after: datetime, tz: ZoneInfo) -> datetime:
    """Return the instant between `before` and `after` at which the UTC offset changes."""
    old_offset = before.astimezone(tz).utcoffset()

    def has_new_offset(elapsed: int) -> bool:
        return (before + elapsed * SECOND).astimezone(tz).utcoffset() != old_offset

    seconds = range((after - before) // SECOND)
    return before + bisect_left(seconds, True, key=has_new_offset) * SECOND


def _find_next_match(expression: str, local_time: datetime) -> datetime:
    try:
        # A croniter keeps its position, so threads cannot share one.
        match: datetime = copy(_compile(expression)).get_next(datetime, start_time=local_time)
    except CroniterBadDateError:
        raise InvalidOption(f"cron {expression!r} has no tick after {local_time}") from None
    return match


@lru_cache(CACHE_SIZE)
def _compile(expression: str) -> croniter:
    # As in a crontab, both day fields must match when either starts with *, otherwise one.
    return croniter(expression, second_at_beginning=True, implement_cron_bug=True)
