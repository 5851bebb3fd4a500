"""The inspector's methods for limits, and their result types."""

import asyncio
import math
from collections.abc import Iterable
from datetime import UTC, datetime

import msgspec

from pgtasks.client.client import Client
from pgtasks.dao.flow_control import limit_states, overrides
from pgtasks.dao.inspection.limits import LimitCounts, select_limit_counts, select_limit_keys
from pgtasks.errors import InvalidOption
from pgtasks.model.admission import LimitOverride, LimitState, get_limit_keys
from pgtasks.model.keys import KeyKind
from pgtasks.model.options import load_options
from pgtasks.validation import Duration, validate_integer

_MAX_PAGE_SIZE = 1000
# The limits of one page share this many counted tasks.
_MAX_COUNTED_TASKS = 100_000


class LimitValues(msgspec.Struct, frozen=True):
    """The declared or the overriding values of a limit. None is a value that is not set."""

    concurrency: int | None = None
    rate: int | None = None
    per: float | None = None


class LimitInfo(msgspec.Struct, frozen=True):
    """The current state of a limit.

    Attributes:
        concurrency: The value in effect, as are `rate` and `per`.
        declared: The values that tasks declare, or None while no task uses the limit.
        override: The values of `set_limit`, if there are any.
        paused_until: The end of the pause, or None if it has no end or there is no pause.
        running: The number of active tasks, whatever their costs.
        waiting: The number of due tasks that this limit holds back, or has admitted but no worker
            has claimed.
        oldest_wait: The seconds that the oldest of the counted waiting tasks has waited.
        capped: Whether `running` and `waiting` are lower bounds.
    """

    key: str
    concurrency: int | None
    rate: int | None
    per: float
    declared: LimitValues | None
    override: LimitValues | None
    paused: bool
    paused_until: datetime | None
    running: int
    waiting: int
    oldest_wait: float | None
    capped: bool


class LimitPage(list[LimitInfo]):
    """Limits, by key. `next_cursor` selects the next page, and is None on the last page."""

    def __init__(self, limits: Iterable[LimitInfo] = (), next_cursor: str | None = None) -> None:
        super().__init__(limits)
        self.next_cursor = next_cursor


class LimitMethods:
    """The part of `Inspector` for limits. `key` is a limit's key as rendered for a task."""

    _app: Client

    def list_limits(
        self, *, prefix: str = "", limit: int = 50, cursor: str | None = None
    ) -> LimitPage:
        """Return up to `limit` (at most 1,000) limits that have tasks, an override or a pause.

        Their keys start with `prefix`. Pass the page's `next_cursor` as `cursor` for the next page.
        """
        validate_integer(limit, "limit", maximum=_MAX_PAGE_SIZE)
        for name, text in (("prefix", prefix), ("cursor", "" if cursor is None else cursor)):
            if not (isinstance(text, str) and text.isprintable()):
                raise InvalidOption(f"{name} must be printable text, not {text!r:.80}")
        db, build_key = self._app.db, KeyKind.LIMIT.build_key
        keys = select_limit_keys(db, build_key(max(prefix, cursor or "")), limit + 1)
        keys = [key for key in keys if key.startswith(build_key(prefix))]
        next_cursor = keys.pop().removeprefix(KeyKind.LIMIT) if len(keys) > limit else None
        now, _ = limit_states.select_time_and_slots(db)
        states = limit_states.select_states(db, keys)
        stored_overrides = limit_states.select_overrides(db, keys)
        infos = (
            _build_info(counts, states.get(counts.key), stored_overrides.get(counts.key), now)
            for counts in select_limit_counts(db, keys, _MAX_COUNTED_TASKS // max(len(keys), 1))
        )
        return LimitPage(infos, next_cursor)

    def set_limit(
        self,
        key: str,
        *,
        concurrency: int | None = None,
        rate: int | None = None,
        per: Duration | None = None,
    ) -> None:
        """Override the given values until `reset_limit`, also for the tasks that already wait.

        The other values stay as they are. No running task is stopped. A task whose cost exceeds the
        new value starts once the limit is unused. The limit need not be in use yet.
        """
        overrides.set_limit(self._app.db, key, concurrency=concurrency, rate=rate, per=per)

    def reset_limit(self, key: str) -> bool:
        """Restore the declared values, and keep any pause. Return whether there was an override."""
        return overrides.reset_limit(self._app.db, key)

    def pause_limit(self, key: str, duration: Duration | None = None) -> None:
        """Start no task under the limit for `duration`, or until `resume_limit`.

        A longer pause that is in effect is not shortened. No running task is stopped.
        """
        overrides.pause_limit(self._app.db, key, duration)

    def resume_limit(self, key: str) -> bool:
        """End the limit's pause, also one from `Defer`. Return whether it was paused."""
        return overrides.resume_limit(self._app.db, key)

    async def alist_limits(
        self, *, prefix: str = "", limit: int = 50, cursor: str | None = None
    ) -> LimitPage:
        """The async form of `list_limits`."""
        return await asyncio.to_thread(self.list_limits, prefix=prefix, limit=limit, cursor=cursor)

    async def aset_limit(
        self,
        key: str,
        *,
        concurrency: int | None = None,
        rate: int | None = None,
        per: Duration | None = None,
    ) -> None:
        """The async form of `set_limit`."""
        await asyncio.to_thread(self.set_limit, key, concurrency=concurrency, rate=rate, per=per)

    async def areset_limit(self, key: str) -> bool:
        """The async form of `reset_limit`."""
        return await asyncio.to_thread(self.reset_limit, key)

    async def apause_limit(self, key: str, duration: Duration | None = None) -> None:
        """The async form of `pause_limit`."""
        await asyncio.to_thread(self.pause_limit, key, duration)

    async def aresume_limit(self, key: str) -> bool:
        """The async form of `resume_limit`."""
        return await asyncio.to_thread(self.resume_limit, key)


def _build_info(
    counts: LimitCounts, state: LimitState | None, stored: LimitOverride | None, now: float
) -> LimitInfo:
    stored = stored or LimitOverride()
    declared = _get_declared_values(counts, state)
    override = LimitValues(stored.concurrency, stored.rate, stored.per)
    pause_end = stored.paused_until or 0
    return LimitInfo(
        key=counts.key.removeprefix(KeyKind.LIMIT),
        concurrency=override.concurrency or declared.concurrency,
        rate=override.rate or declared.rate,
        per=override.per or declared.per or 1,
        declared=None if declared == LimitValues() else declared,
        override=None if override == LimitValues() else override,
        paused=pause_end > now,
        paused_until=datetime.fromtimestamp(pause_end, UTC) if now < pause_end < math.inf else None,
        running=counts.running,
        waiting=counts.waiting,
        oldest_wait=counts.oldest_wait,
        capped=counts.is_capped,
    )


def _get_declared_values(counts: LimitCounts, state: LimitState | None) -> LimitValues:
    """Return the values that admission has stored, or else those of a waiting task."""
    if state and (state.concurrency or state.rate):
        return LimitValues(state.concurrency, state.rate, state.per)
    limits = load_options(counts.sample_options).limits
    for key, limit in zip(get_limit_keys(counts.sample_keys), limits, strict=False):
        if key == counts.key:
            return LimitValues(limit.concurrency, limit.rate, limit.per)
    return LimitValues()
