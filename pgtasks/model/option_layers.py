"""The layers of a task's declared options: defaults, router, decorator and routes.

A layer keeps `dead_letter` as a task, because the queue of that task depends on the layers too.
"""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import reduce
from typing import Any

from pgtasks.errors import InvalidOption
from pgtasks.model.backoff import Backoff
from pgtasks.model.options import UPDATABLE_OPTIONS, merge_options, validate_options
from pgtasks.model.retry_filter import validate_retry_on
from pgtasks.validation import validate_callback

type Layer = dict[str, Any]

_BY_NAME_ROUTE_OPTIONS = UPDATABLE_OPTIONS - {"fair_key", "dead_letter"}


def is_backoff_function(value: object) -> bool:
    """Return whether the `backoff` option `value` is a function, which no row can store."""
    return callable(value) and not isinstance(value, Backoff | type)


def validate_declared_options(options: Mapping[str, Any]) -> Layer:
    """Return the `DeclaredOptions` in `options` normalized, or raise `InvalidOption`."""
    stored, unstored = dict(options), {}
    if is_backoff_function(stored.get("backoff")):
        unstored["backoff"] = stored.pop("backoff")
        validate_callback(unstored["backoff"], "a backoff function")
    if "retry_on" in stored:
        unstored["retry_on"] = validate_retry_on(stored.pop("retry_on"))
    if "dead_letter" in stored:
        unstored["dead_letter"] = stored["dead_letter"]
    return validate_options(stored) | unstored


def validate_layer(options: object, field_name: str) -> Layer:
    """As `validate_declared_options`, for a dict of options that an error calls `field_name`."""
    if not isinstance(options, Mapping) or not all(isinstance(name, str) for name in options):
        raise InvalidOption(
            f"{field_name} must be a dict of options, such as {{'queue': 'mail'}}, "
            f"not {options!r:.80}"
        )
    try:
        return validate_declared_options(options)
    except InvalidOption as error:
        raise InvalidOption(f"{field_name}: {error}") from None


def validate_routes(routes: object, field_name: str) -> dict[str, Layer]:
    """Return the options of each name pattern in `routes` normalized, or raise `InvalidOption`."""
    if not isinstance(routes, Mapping) or not all(isinstance(name, str) for name in routes):
        raise InvalidOption(
            f"{field_name} must map task names to options, such as "
            f"{{'reports.*': {{'queue': 'slow'}}}}, not {routes!r:.80}"
        )
    return {name: validate_layer(routes[name], f"{field_name}[{name!r}]") for name in routes}


def find_route(routes: Mapping[str, Layer], name: str) -> Layer:
    """Return the options under exactly `name`, or else under the first pattern that matches it."""
    if name in routes:
        return routes[name]
    return next((routes[pattern] for pattern in routes if fnmatchcase(name, pattern)), {})


def get_by_name_route(routes: Mapping[str, Layer], name: str) -> Layer:
    """Return the options of the route of `name` that need no handler, unlike a key template."""
    return {
        option: value
        for option, value in find_route(routes, name).items()
        if option in _BY_NAME_ROUTE_OPTIONS and not is_backoff_function(value)
    }


def merge_layers(name: str, *layers: Mapping[str, Any]) -> Layer:
    """Return the options of the task `name`. A later layer overrides an earlier one."""
    merged: Layer = reduce(merge_options, layers, {})
    # A dead-letter task that inherited itself would enqueue itself without end.
    if getattr(merged.get("dead_letter"), "name", None) == name:
        del merged["dead_letter"]
    return merged
