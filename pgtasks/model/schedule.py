"""Schedule definitions, and the schedule records that users read."""

import hashlib
from datetime import datetime
from typing import Any

import msgspec

from pgtasks.errors import InvalidOption
from pgtasks.model.cron import validate_unambiguous_cron
from pgtasks.model.new_task import InsertParams, NewTask
from pgtasks.model.task import State
from pgtasks.model.timing import Timing, TimingOptions
from pgtasks.validation import validate_name


class Schedule(msgspec.Struct, frozen=True):
    """A validated schedule definition."""

    name: str
    timing: Timing
    # The row of each run, as JSON.
    call: str
    # The same row with sorted sets and dict keys, which is identical in every process.
    canonical_call: str

    @classmethod
    def declare(
        cls, name: str, params: InsertParams, canonical_params: InsertParams, options: TimingOptions
    ) -> Schedule:
        """Return a schedule that inserts `params` on each tick. Raises `InvalidOption`."""
        for option in options.keys() - TimingOptions.__optional_keys__:
            valid_options = ", ".join(TimingOptions.__annotations__)
            raise InvalidOption(f"unknown option {option!r}; valid options: {valid_options}")
        timing = Timing.declare(**options)
        # `Timing` accepts the following, because a stored schedule may have them.
        if timing.cron is not None:
            validate_unambiguous_cron(timing.cron)
        if options.get("cron") is None and timing.timezone != "UTC":
            raise InvalidOption(
                f"timezone ({timing.timezone}) has no effect on every and after, which count "
                "elapsed time: remove it, or use cron"
            )
        if timing.after is not None and timing.missed != "latest":
            raise InvalidOption(f"missed={timing.missed!r} has no effect on after: remove it")
        if params[0].run_at or params[0].deadline:
            raise InvalidOption(
                "a scheduled call cannot have run_at or deadline as a datetime: use start_at or "
                "delay, and a timedelta as the deadline"
            )
        name = validate_name(name, "schedule name")
        return cls(name, timing, _dump_call(params), _dump_call(canonical_params))

    @property
    def fingerprint(self) -> str:
        """A stored hash of the timing and the call, which detects a changed definition."""
        return self._hash_definition(self.canonical_call)

    @property
    def stored_fingerprints(self) -> set[str]:
        """The fingerprints that this definition may have in a row. 0.1.0 hashed `call` itself."""
        return {self.fingerprint, self._hash_definition(self.call)}

    def _hash_definition(self, call: str) -> str:
        return hashlib.sha256(f"{self.timing.dumps()}{call}".encode()).hexdigest()[:16]


def _dump_call(params: InsertParams) -> str:
    task, args = params
    return msgspec.json.encode(msgspec.structs.replace(task, args=args)).decode()


class ScheduleInfo(msgspec.Struct, frozen=True):
    """A stored schedule and its status."""

    name: str
    # Such as "every 1h30m" or "0 9 * * mon (Asia/Tokyo)".
    timing: str
    # These three are None when the stored schedule cannot be read, and `error` says why.
    task: str | None
    queue: str | None
    args: Any
    error: str | None
    paused: bool
    # Declared in code, not made by `put_schedule`.
    declared: bool
    # Declared once, but by no live worker, so it does not fire.
    orphaned: bool
    next_run_at: datetime | None
    last_run_at: datetime | None
    running_id: int | None
    runs: int
    # The IANA time zone of a cron expression.
    timezone: str = "UTC"


class ScheduleRun(msgspec.Struct, frozen=True):
    """One run in a schedule's history."""

    number: int
    task_id: int
    scheduled_for: datetime
    enqueued_at: datetime
    # None once the task has been pruned.
    state: State | None
    finished_at: datetime | None


load_call = msgspec.json.Decoder(NewTask).decode
