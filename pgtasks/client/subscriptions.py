"""Building the subscription of a function that `@app.subscribe` decorates."""

import inspect
from collections.abc import Iterable
from typing import Any

from pgtasks.client.task import Task
from pgtasks.codec import get_signature
from pgtasks.errors import InvalidOption
from pgtasks.model.events import Event
from pgtasks.model.subscriptions import Subscription

type TaskNames = str | Task[..., Any, Any] | Iterable[str | Task[..., Any, Any]] | None


def list_task_names(names: TaskNames) -> list[Any] | None:
    """Return `names` as a list, with each task replaced by its name and aliases."""
    if names is None:
        return None
    items = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    return [
        name
        for item in items
        for name in (item.definition.names if isinstance(item, Task) else [item])
    ]


def annotate_event_parameter(function: Any) -> None:
    """Annotate a first parameter that has no annotation, which would receive a dict."""
    if inspect.isfunction(target := inspect.unwrap(function)):
        for parameter in list(get_signature(target).parameters.values())[:1]:
            if parameter.annotation is parameter.empty:
                target.__annotations__[parameter.name] = Event


def build_subscription(
    task: Task[..., Any, Any], kinds: list[str], name_patterns: list[str]
) -> Subscription:
    """Return the subscription of `task`. Raise `InvalidOption` unless it can take an `Event`."""
    definition = task.definition
    if len(parameters := definition.codec.parameters) != 1 or definition.serializer:
        raise InvalidOption(
            f"the subscriber {task.name} must take one Event and have no serializer"
        )
    aliases, queue = sorted(definition.names - {task.name}), task.template.options.queue
    return Subscription(task.name, aliases, parameters[0], queue, kinds, name_patterns)
