"""When a schedule fires: cron, fixed rate or fixed delay, and the catch-up policy."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from itertools import islice, takewhile
from typing import Literal, TypedDict, cast, get_args
from zoneinfo import ZoneInfo

from pgtasks.errors import InvalidOption
from pgtasks.model.cron import (
    CACHE_SIZE,
    get_latest_tick,
    get_next_tick,
    normalize_cron,
    normalize_timezone,
)
from pgtasks.validation import Duration, convert_to_seconds, parse_duration, validate_aware_datetime

Missed = Literal["latest", "all", "skip"]

MIN_PERIOD = 0.001
# Workers always see a tick late. missed="skip" still fires a tick that is at most this late.
MISSED_TICK_TOLERANCE = timedelta(seconds=10)


class TimingOptions(TypedDict, total=False):
    """The keyword arguments of `App.schedule`."""

    cron: str | None
    every: Duration | None
    after: Duration | None
    timezone: str | ZoneInfo
    start_at: datetime | None
    missed: Missed
    overlap: bool


@dataclass(frozen=True)
class Timing:
    """A validated timing. Exactly one of `cron`, `every` and `after` is set."""

    cron: str | None
    every: float | None
    after: float | None
    timezone: str
    start_at: datetime | None
    missed: Missed
    overlap: bool

    @classmethod
    def declare(
        cls,
        *,
        cron: str | None = None,
        every: Duration | None = None,
        after: Duration | None = None,
        timezone: str | ZoneInfo = "UTC",
        start_at: datetime | None = None,
        missed: str = "latest",
        overlap: bool = False,
    ) -> Timing:
        """Validate and normalize the arguments of `App.schedule`. Raises `InvalidOption`."""
        kinds = {"cron": cron, "every": every, "after": after}
        specified = [name for name, value in kinds.items() if value is not None]
        if len(specified) != 1:
            got = " and ".join(specified) or "none"
            raise InvalidOption(f"a schedule needs exactly one of cron, every and after; got {got}")
        if not isinstance(overlap, bool):
            raise InvalidOption(f"overlap must be True or False, not {overlap!r}")
        if overlap and after is not None:
            raise InvalidOption("after cannot be combined with overlap=True; use every")
        if cron is not None:
            if not isinstance(cron, str):
                raise InvalidOption(f"cron must be text such as '0 9 * * *', not {cron!r}")
            prefix, keyword, period = cron.strip().lower().partition("@every")
            if keyword and not prefix:
                cron, every = None, parse_duration(period.strip(), "@every")
        return cls(
            cron=None if cron is None else normalize_cron(cron),
            every=None if every is None else _validate_period(every, "every"),
            after=None if after is None else _validate_period(after, "after"),
            timezone=normalize_timezone(timezone),
            start_at=None if start_at is None else validate_aware_datetime(start_at, "start_at"),
            missed=_validate_missed_policy(missed),
            overlap=overlap,
        )

    def dumps(self) -> str:
        """Return the stored JSON, which is identical for equivalent definitions."""
        fields = {name: value for name, value in asdict(self).items() if value is not None}
        return json.dumps(fields, sort_keys=True, default=datetime.isoformat)

    @staticmethod
    @lru_cache(CACHE_SIZE)
    def loads(text: str) -> Timing:
        """Parse the stored JSON. Raises `InvalidOption` if `text` is invalid."""
        try:
            fields = {**json.loads(text)}
            if fields.get("start_at") is not None:
                fields["start_at"] = datetime.fromisoformat(fields["start_at"])
            return Timing.declare(**fields)
        except (ValueError, TypeError, RecursionError) as error:
            raise InvalidOption(f"stored timing {text!r:.200} is not valid: {error}") from None

    def describe(self) -> str:
        """Return a summary, such as "every 1h30m" or "0 9 * * mon (Asia/Tokyo)"."""
        if self.every is not None:
            return f"every {_format_period(self.every)}"
        if self.after is not None:
            return f"{_format_period(self.after)} after each run"
        return f"{self.cron} ({self.timezone})"

    def first(self, now: datetime) -> datetime:
        """Return the first run of a schedule that is created at `now`."""
        now = now.astimezone(UTC)
        start = self.start_at or now
        if self.cron is not None:
            # A tick that falls on start_at counts.
            return get_next_tick(self.cron, self.timezone, max(now, start - timedelta.resolution))
        if self.every is not None and start < now:
            return now + (start - now) % timedelta(seconds=self.every)
        return max(start, now)

    def advance(
        self, due: datetime, now: datetime, limit: int = 100
    ) -> tuple[list[datetime], datetime | None]:
        """Return up to `limit` ticks to enqueue at `now`, oldest first, and the next run.

        `due` is the stored next run. With `after`, the next run is None until the task finishes.
        """
        due, now = due.astimezone(UTC), now.astimezone(UTC)
        if due > now or limit < 1:
            return [], due
        if self.after is not None:
            return [due], None
        if self.missed == "all":
            ticks = list(
                takewhile(lambda tick: tick <= now, islice(self._iterate_ticks(due), limit))
            )
            return ticks, self._get_next_tick(ticks[-1])
        latest = self._get_latest_tick(due, now)
        skipped = self.missed == "skip" and now - latest > MISSED_TICK_TOLERANCE
        return [] if skipped else [latest], self._get_next_tick(latest)

    def list_upcoming_runs(self, next_run: datetime | None, count: int) -> list[datetime]:
        """Return up to `count` runs from `next_run`. With `after`, only `next_run` is known."""
        if next_run is None:
            return []
        return list(islice(self._iterate_ticks(next_run.astimezone(UTC)), count))

    def _iterate_ticks(self, tick: datetime) -> Iterator[datetime]:
        yield tick
        while self.after is None:
            tick = self._get_next_tick(tick)
            yield tick

    def _get_next_tick(self, tick: datetime) -> datetime:
        if self.cron is not None:
            return get_next_tick(self.cron, self.timezone, tick)
        assert self.every is not None
        return tick + timedelta(seconds=self.every)

    def _get_latest_tick(self, due: datetime, now: datetime) -> datetime:
        if self._get_next_tick(due) > now:
            return due
        if self.cron is not None:
            return get_latest_tick(self.cron, self.timezone, now.replace(microsecond=0))
        assert self.every is not None
        return now - (now - due) % timedelta(seconds=self.every)


def _validate_period(value: Duration, name: str) -> float:
    period = convert_to_seconds(value, name, positive=True)
    if period < MIN_PERIOD:
        raise InvalidOption(f"{name} must be at least {MIN_PERIOD} seconds, not {value!r}")
    return round(period, 6)  # the database keeps microseconds


def _validate_missed_policy(value: object) -> Missed:
    if (policy := str(value).strip().lower()) in get_args(Missed):
        return cast(Missed, policy)
    raise InvalidOption(f"missed must be 'latest', 'all' or 'skip', not {value!r}")


def _format_period(period: float) -> str:
    """Format `period` in the syntax of `@every`."""
    text = ""
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        amount, period = divmod(period, size)
        text += f"{amount:.0f}{unit}" if amount else ""
    return text + (f"{round(period, 6):.8g}s" if period else "")
