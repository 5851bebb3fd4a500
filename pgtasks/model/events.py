"""Task events, and the observers that receive them."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, get_args

import msgspec

from pgtasks.errors import ConfigurationError, TaskError
from pgtasks.model.attempt import ClaimedTask
from pgtasks.model.transitions import Transition, TransitionEventKind

logger = logging.getLogger("pgtasks")

EventKind = Literal["started", TransitionEventKind, "schedule_error"]


class Event(msgspec.Struct, frozen=True, gc=False):
    """One occurrence in a task's life cycle, as passed to the observers of its `kind`.

    A `schedule_error` event has no task: `name` is the schedule's name, and `id` is 0.
    """

    kind: EventKind
    id: int
    name: str
    queue: str
    attempt: int
    # Seconds from ready to started, and from started to ended, if this process ran the attempt.
    wait: float | None = None
    duration: float | None = None
    error: TaskError | None = None
    reason: str | None = None
    # Seconds until the next delivery, for `retry` and `deferred`.
    delay: float | None = None


Observer = Callable[[Event], object]


class Observers:
    """The registered observers of each event kind."""

    def __init__(self) -> None:
        self.by_kind: dict[str, list[Observer]] = {kind: [] for kind in get_args(EventKind)}

    def get_observers(self, kind: object) -> list[Observer]:
        """Return the mutable list of observers of `kind`, or raise `ConfigurationError`."""
        if not isinstance(kind, str) or kind not in self.by_kind:
            raise ConfigurationError(
                f"no event {kind!r}; the event kinds are: {', '.join(self.by_kind)}"
            )
        return self.by_kind[kind]

    def emit(self, events: Iterable[Event]) -> None:
        """Call the observers of each event. An observer's exception is logged, not raised."""
        for event in events:
            for observer in self.by_kind[event.kind]:
                try:
                    observer(event)
                except Exception, SystemExit, asyncio.CancelledError:
                    logger.exception("an observer of %r failed", event.kind)


def build_attempt_event(kind: EventKind, task: ClaimedTask) -> Event:
    """Return the event for a start or a fast-path completion, which have no `Transition`."""
    return Event(kind, task.id, task.name, task.queue, task.attempt, task.wait, task.duration)


def build_transition_events(
    transition: Transition, task: ClaimedTask | None = None
) -> Iterator[Event]:
    """Yield an event for each of `transition.event_kinds`, with the timings of `task` if it ran."""
    row, update = transition.row, transition.update
    wait, duration = (task.wait, task.duration) if task and task.ended_at else (None, None)
    for kind in transition.event_kinds:
        yield Event(
            kind, row.id, row.name, row.queue, row.attempt, wait, duration,
            error=update.error, reason=update.reason, delay=update.delay,
        )  # fmt: skip
