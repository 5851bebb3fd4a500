"""The pgtasks backend for `django.tasks`."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from types import ModuleType
from typing import Any, NamedTuple

from django.apps import apps
from django.core import checks
from django.tasks import TaskResultStatus, base, task_backends
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist
from django.tasks.signals import task_enqueued
from django.utils import timezone
from msgspec.structs import replace

import pgtasks
from pgtasks.codec import decode_json
from pgtasks.dao.tasks.read import select_saved_state, select_task_info
from pgtasks.db.caller_connection import CallerConnectionExecutor
from pgtasks.db.statement import QueryExecutor
from pgtasks.django import results
from pgtasks.django.application import app
from pgtasks.django.attempts import (
    create_handler,
    pop_returned_result,
    send_failure_signal,
    send_success_signal,
)
from pgtasks.django.results import STORAGE_KEY, set_attributes
from pgtasks.django.task import Task
from pgtasks.errors import InvalidOption
from pgtasks.model.events import Event
from pgtasks.model.new_task import dump_metadata
from pgtasks.model.options import merge_options
from pgtasks.model.task import TaskInfo

_AppTask = pgtasks.Task[..., Any, Any]


class _Registration(NamedTuple):
    django_task: Any
    app_task: _AppTask


# By module path. A task name from a row is looked up here, and never imported.
_registry: dict[str, _Registration] = {}


class Backend(BaseTaskBackend):  # type: ignore[misc]
    """Runs `django.tasks` tasks on `pgtasks.django.app`.

    Name it in the TASKS setting, as `"BACKEND": "pgtasks.django.Backend"`. `OPTIONS` holds default
    pgtasks options for the tasks declared on the backend. It supports priorities, `run_after`,
    async tasks, results and `takes_context`.
    """

    task_class = Task
    supports_defer = True
    supports_async_task = True
    supports_get_result = True
    supports_priority = True

    def validate_task(self, task: Any) -> None:
        """Validate and register `task`. Django calls this when a task is declared."""
        super().validate_task(task)
        self.register(task)

    def register(self, task: Any) -> None:
        """Register `task` with the app. Raise `InvalidTask` if one of its options is invalid."""
        name = task.module_path
        if (existing := _registry.get(name)) and existing.django_task.func is task.func:
            return
        if existing:  # its module was reloaded
            for registered_name in existing.app_task.definition.names:
                del app.handlers[registered_name]
        declared_options = {
            **self._get_default_options(),
            **getattr(task.func, "pgtasks_options", {}),
            **getattr(task, "declared", {}),
        }
        for option, parameter in (("queue", "queue_name"), ("priority", "priority")):
            if option in declared_options:
                raise InvalidTask(f"{name}: set the {option} with @task({parameter}=...)")
        handler = create_handler(task, _read_pooled_result)
        try:
            register = app.task(name=name, **_get_queue_and_priority(task), **declared_options)
            _registry[name] = _Registration(task, register(handler))
        except InvalidOption as error:
            raise InvalidTask(f"{name}: {error}") from None

    def enqueue(self, task: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Enqueue `task` in the current Django transaction, and return its `TaskResult`.

        If a unique key deduplicates the call, the result is that of the existing task, and
        `task_enqueued` is not sent.
        """
        self.validate_task(task)
        args, kwargs = results.normalize_value(args), results.normalize_value(kwargs)
        app_task = _registry[task.module_path].app_task
        is_cacheable = task.run_after is None and not getattr(task, "overrides", None)
        configure = _configure_task_cached if is_cacheable else _configure_task
        call = configure(app_task, task, self.alias, len(args)).bind(*args, **kwargs)
        enqueued_at = datetime.now(UTC)
        handle = _add_enqueue_time(call, enqueued_at).enqueue()
        if not handle.created:
            # The existing task may have another name, or be invisible to this transaction.
            with suppress(TaskResultDoesNotExist):
                return self.get_result(str(handle.id))
        result = results.create_result(task, handle.id, TaskResultStatus.READY, args, kwargs)
        local_time = results.convert_to_local_time(enqueued_at)
        set_attributes(result, backend=self.alias, enqueued_at=local_time)
        if handle.created:
            task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> Any:
        """Return the `TaskResult` for `result_id`, as the current Django transaction sees it.

        Raises `TaskResultDoesNotExist` if there is no such row, or if this process has not imported
        its task.
        """
        text = str(result_id).strip()
        if not (text.isdecimal() and len(text) <= 18):
            raise TaskResultDoesNotExist(result_id)
        if (connection := app.get_django_connection()) is None:
            return _read_pooled_result(int(text))
        return _read_result(CallerConnectionExecutor(connection, app.schema), int(text))

    def check(self, **kwargs: Any) -> Iterator[Any]:
        """Yield pgtasks.E002 if the app is not installed, and pgtasks.E003 for invalid OPTIONS."""
        if not apps.is_installed("pgtasks.django"):
            message = f"TASKS[{self.alias!r}] uses pgtasks, which is not installed."
            hint = "Add 'pgtasks.django' to INSTALLED_APPS."
            yield checks.Error(message, hint=hint, id="pgtasks.E002")
        try:
            pgtasks.App().task(name="check", **self._get_default_options())(lambda **kwargs: None)
        except InvalidOption as error:
            yield checks.Error(f"TASKS[{self.alias!r}]['OPTIONS']: {error}", id="pgtasks.E003")

    def _get_default_options(self) -> dict[str, Any]:
        return {name.lower(): value for name, value in self.options.items()}


def _configure_task(app_task: _AppTask, task: Any, alias: str, positional_count: int) -> _AppTask:
    call_metadata = {"backend": alias, "positional": positional_count}
    options = {**_get_queue_and_priority(task), "metadata": {STORAGE_KEY: call_metadata}}
    if task.run_after is not None:
        # Without USE_TZ, Django's datetimes are naive and in TIME_ZONE.
        is_naive = timezone.is_naive(task.run_after)
        options["run_at"] = timezone.make_aware(task.run_after) if is_naive else task.run_after
        call_metadata["run_after"] = task.run_after.isoformat()
    return app_task.using(**merge_options(getattr(task, "overrides", {}), options))


# Not used with `run_after` or overrides, where equal cache keys can differ, such as 1 and True.
_configure_task_cached = functools.lru_cache(maxsize=1024)(_configure_task)


def _add_enqueue_time(call: pgtasks.Call[Any], enqueued_at: datetime) -> pgtasks.Call[Any]:
    """Store the time that `enqueue` reports, so that `get_result` returns an equal result."""
    metadata = decode_json(call.row.metadata or "{}")
    metadata[STORAGE_KEY]["enqueued_at"] = enqueued_at.isoformat()
    return replace(call, row=replace(call.row, metadata=dump_metadata(metadata)))


def register_module_tasks(modules: list[ModuleType]) -> None:
    """Register tasks declared on other backends, which `using(backend=...)` can enqueue here."""
    tasks = [v for m in modules for v in vars(m).values() if issubclass(type(v), base.Task)]
    backends = [b for b in task_backends.all() if isinstance(b, Backend)] if tasks else []
    for task in tasks if backends else ():
        backends[0].register(task)


@app.on("completed")
def _signal_completed_task(event: Event) -> None:
    if registration := _find_registration(event.name):
        send_success_signal(registration.django_task, event, _read_pooled_result)


@app.on("archived")
@app.on("cancelled")
def _signal_failed_task(event: Event) -> None:
    info = select_task_info(app.db, event.id) if _find_registration(event.name) else None
    if info and info.finished:
        backend_state = _read_backend_state(app.db, info)
        send_failure_signal(_build_result(info, backend_state), info, backend_state)


# An attempt that has returned can still fail, as after its timeout.
for _event_kind in ("retry", "rescued", "archived", "cancelled"):
    app.on(_event_kind)(pop_returned_result)


def _find_registration(name: str) -> _Registration | None:
    definition = app.handlers.get(name)
    return _registry.get(definition.name) if definition else None


def _read_pooled_result(id: int) -> Any:
    return _read_result(app.db, id)


def _read_result(db: QueryExecutor, id: int) -> Any:
    if not (info := select_task_info(db, id)) or not _find_registration(info.name):
        raise TaskResultDoesNotExist(str(id))
    return _build_result(info, _read_backend_state(db, info))


def _read_backend_state(db: QueryExecutor, info: TaskInfo) -> dict[str, Any]:
    """Return the data that failed attempts stored in the task's saved state."""
    saved_state = select_saved_state(db, info.id) if info.errors or info.reason else {}
    return dict(saved_state.get(STORAGE_KEY, {}))


def _build_result(info: TaskInfo, backend_state: dict[str, Any]) -> Any:
    definition, call_metadata = app.handlers[info.name], info.metadata.get(STORAGE_KEY, {})
    # Changed without validation, because an operator may have moved the row to any queue.
    task = _registry[definition.name].django_task.using()
    set_attributes(task, queue_name=info.queue, priority=info.priority)
    if call_metadata.get("backend") in task_backends.settings:
        set_attributes(task, backend=call_metadata["backend"])
    if "run_after" in call_metadata:
        set_attributes(task, run_after=datetime.fromisoformat(call_metadata["run_after"]))
    return results.convert_task_info(task, definition, info, backend_state.get("classes", {}))


def _get_queue_and_priority(task: Any) -> dict[str, Any]:
    return {"queue": task.queue_name, "priority": int(task.priority)}
