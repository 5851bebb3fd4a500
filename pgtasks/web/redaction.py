"""Applies the user's `redact` hook to arguments, and hides whatever may derive from them.

A handler can transform a value in any way, so its output is never searched for hidden values. If
the hook hides anything in a workflow, the output of every task in that workflow is hidden.
"""

import copy
import json
import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, quote_plus

from msgspec.structs import replace

from pgtasks.dao.inspection.trees import select_workflow_calls
from pgtasks.db.statement import QueryExecutor
from pgtasks.errors import ChildFailed, TaskError, TaskFailed
from pgtasks.inspector import Finding, ScheduleInfo
from pgtasks.model.keys import KeyKind
from pgtasks.model.task import DeadLetter, Reason, TaskInfo

# Takes a task's name and arguments, and returns the arguments to show.
type Redact = Callable[[str, dict[str, Any]], Any]

HIDDEN = "[hidden]"

# A workflow that exceeds one of these limits is treated as if all of its values were hidden.
MAX_WORKFLOW_TASKS = 1000
_MAX_WORKFLOW_BYTES = 256 * 1024
_MAX_HIDDEN_VALUES = 2000
_MAX_TASKS_PER_PAGE = 5000
# Shorter values, such as a month, equal too many unrelated ones.
_MIN_MATCH_LENGTH = 3

_ADMISSION_KEY_PREFIXES = (KeyKind.LANE, KeyKind.LIMIT, KeyKind.DEBOUNCE, KeyKind.BATCH)
# These errors quote the error of another task, which may be outside the workflow.
_QUOTING_ERROR_CLASSES = (TaskFailed.__name__, ChildFailed.__name__)
# The findings of any other check may quote a key or a database error, and so an argument.
_CHECKS_WITHOUT_VALUES = frozenset(
    {
        "corrupt_schedule",
        "dead_rows",
        "growing_archive",
        "listen",
        "lost_worker",
        "no_worker",
        "paused_queue",
        "schema",
        "unknown_name",
        "unserved_queue",
        "vacuum_held",
    }
)
_STACK_FRAME = re.compile(r'  File "[^"]*", line \d+, in \S+')

logger = logging.getLogger("pgtasks")


@dataclass
class _HiddenValues:
    """What the hook hides in the arguments of one or more tasks."""

    hides_output: bool = False
    # False if some arguments could not be read, so that `texts` may lack a hidden value.
    is_complete: bool = True
    texts: set[str] = field(default_factory=set)

    def add_arguments(self, args: Any, redacted_args: Any) -> None:
        """Record the values of `args` that `redacted_args` does not show."""
        if not isinstance(args, dict) or redacted_args == HIDDEN:
            self.hides_output, self.is_complete = True, False
        elif args != redacted_args:
            self.hides_output = True
            for name, value in args.items():
                shown = redacted_args.get(name) if isinstance(redacted_args, dict) else None
                for text in _iter_hidden_texts(value, shown):
                    if len(self.texts) >= _MAX_HIDDEN_VALUES:
                        self.is_complete = False
                        return
                    if len(text) >= _MIN_MATCH_LENGTH:
                        self.texts |= _list_encodings(text)

    def hide_copies(self, value: Any) -> Any:
        """Return `value` with `HIDDEN` for each scalar or dict key that contains a hidden value."""
        all_text = "\n".join(_iter_hidden_texts(value, None)).casefold()
        patterns = [
            rf"(?<![^\W_]){re.escape(text)}(?![^\W_])"
            if len(text) == _MIN_MATCH_LENGTH
            else re.escape(text)
            for text in self.texts
            if text in all_text
        ]
        return _hide_matches(value, re.compile("|".join(patterns))) if patterns else value


class Redactor:
    """Redacts the tasks and schedules of one request. Without a hook it changes nothing."""

    def __init__(self, hook: Redact | None, db: QueryExecutor) -> None:
        self._hook, self._db = hook, db
        self._workflows: dict[int, _HiddenValues] = {}

    def __bool__(self) -> bool:
        return self._hook is not None

    def redact_task(self, task: TaskInfo) -> TaskInfo:
        """Return `task` with redacted arguments, and without what may derive from hidden values."""
        if self._hook is None:
            return task
        args, hidden = self._redact_call(task.name, task.args, task.id)
        task = replace(
            task,
            args=args,
            errors=[
                _hide_error(error) if hidden.hides_output or _quotes_other_task(error) else error
                for error in task.errors
            ],
            unique_key=task.unique_key and HIDDEN,
            fair_key=task.fair_key and HIDDEN,
            gates=[_hide_key(key) for key in task.gates],
            blocked_on=task.blocked_on and _hide_key(task.blocked_on),
        )
        if not hidden.hides_output:
            return task
        return replace(
            task,
            result=None if task.result is None else HIDDEN,
            progress=_hide_progress(task.progress, hidden),
            metadata={HIDDEN: HIDDEN} if task.metadata else {},
            steps=[replace(step, key=HIDDEN, name=HIDDEN, result=HIDDEN) for step in task.steps],
        )

    def redact_schedule(self, schedule: ScheduleInfo) -> ScheduleInfo:
        """Return `schedule` with redacted arguments and a hidden error."""
        if self._hook is None:
            return schedule
        args = schedule.task and self._redact_call(schedule.task, schedule.args)[0]
        return replace(schedule, args=args, error=schedule.error and HIDDEN)

    def redact_finding(self, finding: Finding) -> Finding:
        """Return `finding`, without its text unless its check is known to quote no values."""
        if self._hook is None or finding.check in _CHECKS_WITHOUT_VALUES:
            return finding
        problem = f"The check `{finding.check}` found a problem, whose details are hidden"
        return replace(finding, problem=problem, fix="See `pgtasks doctor`")

    def _redact_call(
        self, name: str, args: Any, task_id: int | None = None
    ) -> tuple[Any, _HiddenValues]:
        """Return the arguments to show, and what is hidden in the workflow of `task_id`."""
        shown = self._call_hook(name, args)
        hidden = (task_id and self._load_workflow(task_id)) or _HiddenValues()
        hidden.add_arguments(args, shown)
        if not hidden.is_complete:
            return dict.fromkeys(shown, HIDDEN) if isinstance(shown, dict) else HIDDEN, hidden
        if isinstance(shown, dict):
            return dict(zip(shown, hidden.hide_copies(list(shown.values())), strict=True)), hidden
        return hidden.hide_copies(shown), hidden

    def _call_hook(self, name: str, args: Any) -> Any:
        """Return the hook's result for `args`, or `HIDDEN` if they are opaque or it raises."""
        if self._hook is None or _is_opaque(args):
            return HIDDEN
        try:
            prepared = self._redact_dead_letters(args)
            return json.loads(json.dumps(self._hook(name, copy.deepcopy(prepared)), default=str))
        except Exception as error:
            # Only the class, since the message may quote an argument.
            logger.error("redact raised %s for task %r", type(error).__name__, name)
            return HIDDEN

    def _load_workflow(self, task_id: int) -> _HiddenValues:
        """Return what the hook hides in the tasks that exchange values with `task_id`."""
        if task_id in self._workflows:
            return self._workflows[task_id]
        limit = MAX_WORKFLOW_TASKS if len(self._workflows) < _MAX_TASKS_PER_PAGE else 0
        calls = select_workflow_calls(self._db, task_id, limit + 1, _MAX_WORKFLOW_BYTES)
        hidden = _HiddenValues()
        self._workflows |= dict.fromkeys((call.id for call in calls), hidden)
        if len(calls) > limit:
            hidden.add_arguments(None, HIDDEN)
        for call in calls:
            hidden.add_arguments(call.args, self._call_hook(call.name, call.args))
        return hidden

    def _redact_dead_letters(self, value: Any) -> Any:
        """A dead letter carries another task's arguments, and the errors that they caused."""
        if _is_dead_letter(value):
            args, _ = self._redact_call(value["name"], value["args"], value["id"])
            return value | {"args": args, "errors": HIDDEN}
        if isinstance(value, dict):
            return {key: self._redact_dead_letters(item) for key, item in value.items()}
        return list(map(self._redact_dead_letters, value)) if isinstance(value, list) else value


def _hide_error(error: TaskError) -> TaskError:
    """Keep the class, and the frames that precede the first message in the traceback."""
    header, *lines = error.traceback.split("\n")
    frames = []
    for line in lines if header == "Traceback (most recent call last):" else ():
        if not line.startswith("  "):
            break
        if _STACK_FRAME.fullmatch(line):
            frames.append(line)
    traceback = "\n".join([header, *frames]) if frames else ""
    return replace(error, message=error.message and HIDDEN, traceback=traceback)


def _hide_progress(progress: Any, hidden: _HiddenValues) -> Any:
    """Keep the numbers of a progress bar: a bare number, or `done` and `total`."""
    match progress:
        case None:
            return None
        case int() | float() if abs(progress) < 10 ** (_MIN_MATCH_LENGTH - 1):
            return progress
        case int() | float() if hidden.is_complete:
            return hidden.hide_copies(progress)
        case {"done": int() | float() as done, "total": int() | float() as total}:
            return {"done": _hide_progress(done, hidden), "total": _hide_progress(total, hidden)}
    return HIDDEN


def _hide_key(key: str) -> str:
    """Lane, limit and debounce keys are templates over the arguments."""
    return f"{key.partition(':')[0]}:{HIDDEN}" if key.startswith(_ADMISSION_KEY_PREFIXES) else key


def _hide_matches(value: Any, pattern: re.Pattern[str]) -> Any:
    if isinstance(value, list):
        return [_hide_matches(item, pattern) for item in value]
    if isinstance(value, dict):
        if any(pattern.search(key.casefold()) for key in value):
            return HIDDEN
        return {key: _hide_matches(item, pattern) for key, item in value.items()}
    return HIDDEN if pattern.search(str(value).casefold()) else value


def _quotes_other_task(error: TaskError) -> bool:
    return error.reason == Reason.CHILD_FAILED or error.class_name in _QUOTING_ERROR_CLASSES


def _is_opaque(args: Any) -> bool:
    """Return whether `args` is missing or one serialized string, which the hook cannot inspect."""
    return not isinstance(args, dict) or set(args) in ({"$text"}, {"$base64"}, {"$unreadable"})


def _is_dead_letter(value: Any) -> bool:
    return isinstance(value, dict) and set(value) == set(DeadLetter.__struct_fields__)


def _iter_hidden_texts(value: Any, shown: Any) -> Iterator[str]:
    """Yield the scalars and dict keys of `value` that `shown` lacks at the same path."""
    if isinstance(value, dict):
        shown = shown if isinstance(shown, dict) else {}
        for key, item in value.items():
            if key not in shown:
                yield key
            if key != "errors" or not _is_dead_letter(value):
                yield from _iter_hidden_texts(item, shown.get(key))
    elif isinstance(value, list):
        shown = shown if isinstance(shown, list) else []
        for index, item in enumerate(value):
            yield from _iter_hidden_texts(item, shown[index] if index < len(shown) else None)
    elif value != shown and value is not None and not isinstance(value, bool):
        yield str(value)


def _list_encodings(text: str) -> set[str]:
    data = text.encode(errors="replace")
    forms = (text, repr(text)[1:-1], json.dumps(text)[1:-1], quote(data), quote_plus(data))
    return {form.casefold() for form in forms}
