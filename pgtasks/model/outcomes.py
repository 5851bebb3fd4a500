"""How a delivery can turn out. `transitions` says what each outcome does to the task."""

import msgspec

from pgtasks.errors import TaskError
from pgtasks.model.new_task import InsertParams


class Completed(msgspec.Struct, frozen=True, gc=False):
    result: str | None = None


class Failed(msgspec.Struct, frozen=True):
    error: TaskError
    # Seconds until the next attempt, if one is left. None archives the task now.
    delay: float | None = None
    result: str | None = None
    # The task may have taken its process down, so its next attempts run isolated.
    requires_isolation: bool = False
    # The number of items in the batch, if the failure is that of a whole batch.
    batch_size: int | None = None


class Deferred(msgspec.Struct, frozen=True):
    delay: float | None
    # The admission key of a limit to pause for `delay`.
    paused_key: str | None = None


class Slept(msgspec.Struct, frozen=True):
    key: str
    delay: float


class Spawned(msgspec.Struct, frozen=True):
    key: str
    kind: str
    name: str
    # By position among the step's calls.
    children: dict[int, InsertParams]
    # By which a replay can tell that the calls have changed places.
    checksums: str | None = None
    # By position: the checksums by which a replay detects a changed argument.
    argument_checksums: dict[int, str] = {}
    # The step keys of the started children that the parent also awaits.
    awaited_keys: list[str] = []


class WaitTarget(msgspec.Struct, frozen=True, omit_defaults=True):
    """One source of a wait: the name of a signal, or the step key of a started child."""

    index: int
    signal: str | None = None
    child: str | None = None

    @property
    def description(self) -> str:
        """The source and its index, for an error message."""
        source = f"signal {self.signal!r}" if self.signal else f"child {self.child!r}"
        return f"{source if self.signal or self.child else 'no source'} at index {self.index}"


class Waiting(msgspec.Struct, frozen=True):
    """The handler waits for the first of `targets`."""

    key: str
    kind: str
    targets: list[WaitTarget]
    # The timeout, as seconds from now or as a Unix time.
    delay: float | None = None
    until: float | None = None

    @property
    def blocked_on(self) -> str:
        """The value of `TaskInfo.blocked_on` during the wait."""
        names = dict.fromkeys(target.signal for target in self.targets if target.signal)
        return f"signal:{','.join(names)}" if names else "children"


class Restarted(msgspec.Struct, frozen=True):
    # The encoded arguments of the next run.
    args: str


class Released(msgspec.Struct, frozen=True):
    started: bool


Outcome = Completed | Failed | Deferred | Slept | Spawned | Waiting | Restarted | Released

NO_RESULT = Completed()
NOT_STARTED = Released(started=False)
INTERRUPTED = Released(started=True)
