"""A `django.tasks` task that also carries pgtasks' options."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Unpack

from django.tasks import base

from pgtasks.model.options import DeclaredOptions, merge_options, validate_options

_DJANGO_FIELDS = {field.name for field in fields(base.Task)}
_DJANGO_USING_PARAMETERS = ("priority", "queue_name", "run_after", "backend")


def options[F: Callable[..., Any]](**kwargs: Unpack[DeclaredOptions]) -> Callable[[F], F]:
    """Declare pgtasks options, such as `timeout` or `lane`, for a `django.tasks` function.

    Put the decorator below `@task`, or it raises `TypeError`. It takes the options of `App.task`
    except `queue` and `priority`, which `@task` sets. Other backends ignore the options.
    """

    def attach_options(function: F) -> F:
        if isinstance(function, base.Task):
            raise TypeError("put @options(...) below @task, not above it")
        function.__dict__["pgtasks_options"] = kwargs
        return function

    return attach_options


@dataclass(frozen=True, kw_only=True, init=False)
class Task(base.Task):  # type: ignore[misc]
    """The `django.tasks.Task` that `@task` creates on the pgtasks backend."""

    # From the decorator, where keys are templates, and from `using`, where they are literal.
    declared: Mapping[str, Any] = field(hash=False)
    overrides: Mapping[str, Any] = field(compare=False)  # a stored result's task has none

    def __init__(self, **kwargs: Any) -> None:
        django_arguments = {name: kwargs.pop(name) for name in kwargs.keys() & _DJANGO_FIELDS}
        object.__setattr__(self, "overrides", kwargs.pop("overrides", {}))
        object.__setattr__(self, "declared", kwargs.pop("declared", kwargs))
        base.Task.__init__(self, **django_arguments)

    def using(self, **kwargs: Any) -> Task:
        """Return a copy with other Django attributes or pgtasks options.

        Raises `InvalidOption` for an unknown or invalid pgtasks option, and `InvalidTask` for a
        queue, priority or `run_after` that Django rejects.
        """
        django_arguments = {
            name: kwargs.pop(name) for name in _DJANGO_USING_PARAMETERS if name in kwargs
        }
        if "queue" in kwargs:
            django_arguments["queue_name"] = kwargs.pop("queue")
        validate_options(kwargs)
        changed = replace(self, overrides=merge_options(self.overrides, kwargs))
        task: Task = base.Task.using(changed, **django_arguments)
        return task
