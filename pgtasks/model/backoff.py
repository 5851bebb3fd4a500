"""Backoff policies: the delay before a retry."""

import random
from dataclasses import dataclass
from typing import Literal, get_args

from pgtasks.errors import InvalidOption
from pgtasks.validation import Duration, convert_to_seconds

# Keeps an uncapped backoff inside the range of a timestamp.
_MAX_DELAY_SECONDS = 100 * 365 * 86400.0

BackoffKind = Literal["constant", "linear", "exponential"]


@dataclass(frozen=True)
class Backoff:
    """A stored backoff policy. Create one with `Constant`, `Linear` or `Exponential`."""

    kind: BackoffKind
    base: float
    cap: float | None
    jitter: float

    def __post_init__(self) -> None:
        if self.kind not in (kinds := get_args(BackoffKind)):
            raise InvalidOption(f"backoff kind must be one of {kinds}, not {self.kind!r:.80}")
        self.__dict__.update(
            base=convert_to_seconds(self.base, "backoff base"),
            cap=None if self.cap is None else convert_to_seconds(self.cap, "backoff cap"),
        )
        if type(self.jitter) not in (int, float) or not 0 <= self.jitter <= 1:
            raise InvalidOption(f"jitter must be a fraction from 0 to 1, not {self.jitter!r}")

    def delay(self, attempt: int) -> float:
        """Return the seconds to wait after failed attempt number `attempt`, counted from 1."""
        match self.kind:
            case "constant":
                delay = self.base
            case "linear":
                delay = self.base * attempt
            case "exponential":
                delay = self.base * 2.0 ** min(attempt - 1, 200)
        cap = _MAX_DELAY_SECONDS if self.cap is None else self.cap
        delay = min(delay, cap)
        # The cap narrows the range. Clamping the sample would make many retries simultaneous.
        return random.uniform(delay * (1 - self.jitter), min(delay * (1 + self.jitter), cap))


class _ValidatedBackoff(Backoff):
    def __init__(self, base: Duration, cap: Duration | None = None, jitter: float = 0) -> None:
        """Create a backoff policy.

        Args:
            base: The delay after the first attempt, in seconds or as a timedelta.
            cap: The maximum delay. At the cap, `jitter` only shortens the delay.
            jitter: The fraction, from 0 to 1, by which a delay varies randomly in either direction.

        Raises:
            InvalidOption: A value is out of range.
        """
        # `__post_init__` converts both durations to seconds.
        super().__init__(self.kind, base, cap, jitter)  # type: ignore[arg-type]


class Constant(_ValidatedBackoff):
    """A delay of `base` after every attempt."""

    kind = "constant"


class Linear(_ValidatedBackoff):
    """A delay of `base * attempt`."""

    kind = "linear"


class Exponential(_ValidatedBackoff):
    """A delay of `base * 2 ** (attempt - 1)`."""

    kind = "exponential"


DEFAULT_BACKOFF = Exponential(1, cap=3600, jitter=0.2)
DEFAULT_DEFER_BACKOFF = Exponential(0.2, cap=5)
