"""Reports what has happened to tasks to observers, the log and metrics."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from pgtasks.model.attempt import ClaimedTask
from pgtasks.model.events import Event, Observers, build_attempt_event, build_transition_events
from pgtasks.model.failures import escape_unprintable
from pgtasks.model.task import Reason
from pgtasks.model.transitions import Transition

logger = logging.getLogger("pgtasks")

_LOG_LEVELS = {
    "completed": logging.INFO,
    "deferred": logging.INFO,
    "cancelled": logging.INFO,
    "retry": logging.WARNING,
    "rescued": logging.WARNING,
    "archived": logging.ERROR,
    "schedule_error": logging.ERROR,
}

# Further lines of one kind in the same second are replaced by one line with their count.
_MAX_LINES_PER_SECOND = 20

# Receives a whole batch: the tasks that completed on the fast path, and the events of the others.
type BatchListener = Callable[[Sequence[ClaimedTask], Sequence[Event]], None]


class TaskTraceback(Exception):
    """The `exc_info` of a logged failure: the traceback as text, which references no frame."""


class EventDispatcher:
    """The one path by which events reach `observers`, `listeners` and the log."""

    def __init__(self, observers: Observers) -> None:
        self.listeners: list[BatchListener] = []
        self.started_observers = observers.by_kind["started"]
        self._observers = observers
        self._lock = threading.Lock()
        self._line_counts: Counter[tuple[str, int]] = Counter()
        self._window_started_at = time.monotonic()

    def dispatch_start(self, task: ClaimedTask) -> None:
        """Report that the handler of `task` is about to run."""
        _enable_logger()
        task.copy_times_to_items()
        self._observers.emit([build_attempt_event("started", item) for item in task.get_items()])

    def dispatch_outcomes(
        self,
        completed: Sequence[ClaimedTask],
        transitions: Sequence[Transition],
        tasks: Sequence[ClaimedTask],
    ) -> None:
        """Report the stored outcomes of `tasks`, which supply the wait and run times."""
        by_claim = {(task.id, task.token): task for task in tasks} if transitions else {}
        events = [
            event
            for t in transitions
            for event in build_transition_events(t, by_claim.get((t.row.id, t.row.token or 0)))
        ]
        self.dispatch(events, completed)

    def dispatch_transitions(self, transitions: Sequence[Transition]) -> None:
        """Report transitions that no delivery in this process caused."""
        self.dispatch_outcomes((), transitions, ())

    def dispatch(self, events: Sequence[Event], completed: Sequence[ClaimedTask] = ()) -> None:
        """Report `events`, and the completion of each task in `completed`."""
        _enable_logger()
        for listener in self.listeners:
            listener(completed, events)
        # A busy worker completes too many tasks to build events that no observer reads.
        if self._observers.by_kind["completed"]:
            self._observers.emit(_build_completion_events(completed))
        self._observers.emit(events)
        self.flush_log()
        line_count = self._reserve_lines("completed", logging.INFO, len(completed))
        for event in _build_completion_events(completed[:line_count]):
            _log_event(event, logging.INFO)
        for event in events:
            level = logging.INFO if event.reason == Reason.MANUAL else _LOG_LEVELS[event.kind]
            if self._reserve_lines(event.kind, level, 1):
                _log_event(event, level)

    def flush_log(self, *, force: bool = False) -> None:
        """Once a second has passed, or with `force`, log the number of omitted lines."""
        _enable_logger()
        with self._lock:
            if not force and time.monotonic() - self._window_started_at < 1:
                return
            line_counts, self._line_counts = self._line_counts, Counter()
            self._window_started_at = time.monotonic()
        for (kind, level), count in line_counts.items():
            if count > _MAX_LINES_PER_SECOND:
                logger.log(level, "and %d more: %s", count - _MAX_LINES_PER_SECOND, kind)

    def _reserve_lines(self, kind: str, level: int, requested: int) -> int:
        if logger.isEnabledFor(logging.DEBUG):
            return requested
        with self._lock:
            available = max(_MAX_LINES_PER_SECOND - self._line_counts[kind, level], 0)
            self._line_counts[kind, level] += requested
        return min(available, requested)


def _enable_logger() -> None:
    """Undo `disable_existing_loggers`, the default of `dictConfig` and `fileConfig`."""
    logger.disabled = False


def _build_completion_events(tasks: Sequence[ClaimedTask]) -> Iterable[Event]:
    return (build_attempt_event("completed", task) for task in tasks)


def _log_event(event: Event, level: int) -> None:
    if not logger.isEnabledFor(level):
        return
    match event.kind:
        case "completed":
            summary = "completed" + (
                f" in {event.duration * 1000:.1f} ms" if event.duration else ""
            )
        case "retry":
            summary = f"failed attempt {event.attempt}, next in {event.delay or 0:.1f} s"
        case "deferred":
            summary = f"deferred for {event.delay or 0:.1f} s"
        case "rescued":
            summary = f"rescued from attempt {event.attempt}"
        case "schedule_error":
            summary = "is a schedule that cannot run"
        case kind:
            summary = f"{kind} ({event.reason})"
    subject = escape_unprintable(f"{event.name} #{event.id}" if event.id else event.name)
    cause = escape_unprintable(f": {event.error.summary}") if event.error else ""
    path, line, function, _ = logger.findCaller()
    args, extra = (subject, summary, cause), {"task_event": event}
    record = logger.makeRecord(
        logger.name, level, path, line, "%s %s%s", args, None, function, extra
    )
    if event.error and event.error.traceback.count("\n") > 1:
        # Indented and escaped, so that an exception's message cannot imitate a log line.
        lines = event.error.traceback.splitlines()
        record.exc_text = "\n".join(f"    {escape_unprintable(line)}" for line in lines)
        # `logging.Formatter` prints `exc_text`. Structured formatters read only `exc_info`.
        record.exc_info = (TaskTraceback, TaskTraceback(f"\n{record.exc_text}"), None)
    logger.handle(record)
