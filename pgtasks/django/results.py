"""Converts stored tasks to `django.tasks` results."""

from datetime import datetime
from enum import Enum
from typing import Any

from django.conf import settings
from django.tasks import TaskResult, TaskResultStatus
from django.tasks.base import TaskError
from django.utils import timezone
from django.utils.json import normalize_json

from pgtasks.client.definition import TaskDefinition
from pgtasks.codec import encode_json, get_signature
from pgtasks.errors import InvalidValue
from pgtasks.exception_paths import resolve_exception_path
from pgtasks.model.task import State, TaskInfo

# The key of the backend's data in a task's metadata and in its saved state.
STORAGE_KEY = "django"

_STATUSES = {
    State.ACTIVE: TaskResultStatus.RUNNING,
    State.COMPLETED: TaskResultStatus.SUCCESSFUL,
    State.ARCHIVED: TaskResultStatus.FAILED,
    State.CANCELLED: TaskResultStatus.FAILED,
}


def create_result(task: Any, id: int, status: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return a `TaskResult` with no attempts, enqueued now."""
    return TaskResult(
        task=task,
        id=str(id),
        status=status,
        enqueued_at=timezone.now(),
        started_at=None,
        last_attempted_at=None,
        finished_at=None,
        args=args,
        kwargs=kwargs,
        backend=task.backend,
        errors=[],
        worker_ids=[],
    )


def convert_task_info(
    task: Any, definition: TaskDefinition, info: TaskInfo, class_paths: dict[str, str]
) -> Any:
    """Return the `TaskResult` of `info`. `class_paths` maps exception names to import paths."""
    status = _STATUSES.get(info.state, TaskResultStatus.READY)
    result = create_result(task, info.id, status, *_restore_arguments(definition, info))
    # Django counts attempts by this list, and only the latest worker is stored.
    worker_ids = [""] * info.attempt
    if worker_ids and info.worker:
        worker_ids[-1] = str(info.worker)
    errors = [
        TaskError(
            exception_class_path=resolve_exception_path(error.class_name, class_paths),
            traceback=(error.traceback or error.summary).removesuffix("\n") + "\n",
        )
        for error in info.errors
    ]
    timestamp = info.metadata.get(STORAGE_KEY, {}).get("enqueued_at")
    enqueued_at = convert_to_local_time(
        datetime.fromisoformat(timestamp) if timestamp else info.created_at
    )
    # The producer's clock may be ahead of the database's.
    started_at, finished_at = (
        time and max(convert_to_local_time(time), enqueued_at)
        for time in (info.started_at, info.finished_at)
    )
    set_attributes(
        result,
        enqueued_at=enqueued_at,
        started_at=started_at,
        last_attempted_at=started_at,
        finished_at=finished_at,
        errors=errors,
        worker_ids=worker_ids,
        _return_value=info.result,
    )
    return result


def normalize_value(value: Any) -> Any:
    """Return `value` in Django's JSON form, with choices and safe strings as built-in types."""
    return _unwrap_subclasses(normalize_json(value))


def _unwrap_subclasses(value: Any) -> Any:
    match value:
        case dict():
            return {_unwrap_subclasses(k): _unwrap_subclasses(v) for k, v in value.items()}
        case list():
            return list(map(_unwrap_subclasses, value))
        case Enum():
            return value.value
        case str():
            return str.__str__(value)
    return value


def set_attributes(instance: Any, **attributes: Any) -> None:
    """Set attributes of a frozen dataclass instance, as Django's own backends do."""
    for name, value in attributes.items():
        object.__setattr__(instance, name, value)


def convert_to_local_time(timestamp: datetime | None) -> Any:
    """Return `timestamp` as Django would: without USE_TZ, naive and in TIME_ZONE."""
    if timestamp and timestamp.tzinfo and not settings.USE_TZ:
        return timezone.make_naive(timestamp, timezone.get_default_timezone())
    return timestamp


def _restore_arguments(definition: TaskDefinition, info: TaskInfo) -> tuple[Any, Any]:
    """Split the arguments, which are stored by name, into the caller's `args` and `kwargs`."""
    try:
        args, kwargs = definition.codec.decode_args(encode_json(info.args, "arguments"))
    except InvalidValue:
        return [], info.args
    signature = get_signature(definition.function)
    bound = signature.bind(*args, **kwargs)
    positional_count = info.metadata.get(STORAGE_KEY, {}).get("positional", len(args))
    names, values = list(signature.parameters)[positional_count:], bound.args[positional_count:]
    by_keyword = zip(names, values, strict=False)
    return list(bound.args[:positional_count]), dict(by_keyword) | bound.kwargs
