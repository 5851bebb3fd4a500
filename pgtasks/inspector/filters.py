"""Validation of the filters that users pass to the inspector."""

from collections.abc import Callable, Iterable, Mapping
from enum import StrEnum
from typing import Any, TypedDict

from pgtasks.codec import encode_json
from pgtasks.dao.inspection.filters import TaskFilter
from pgtasks.errors import InvalidOption
from pgtasks.model.fairness import encode_fair_key
from pgtasks.model.task import Reason, State
from pgtasks.validation import validate_integer, validate_name, validate_task_id

_MAX_ARGS_BYTES = 2**20


class Filter(TypedDict, total=False):
    """A task must match every field, and any one of a field's values. None matches all tasks.

    `parent` is a parent task's id, `error_class` is the class name of the last error, and `args`
    matches by JSON containment.
    """

    id: int | Iterable[int] | None
    queue: str | Iterable[str] | None
    state: str | Iterable[str] | None
    name: str | Iterable[str] | None
    parent: int | Iterable[int] | None
    schedule: str | Iterable[str] | None
    reason: str | Iterable[str] | None
    error_class: str | Iterable[str] | None
    fair_key: str | Iterable[str] | None
    min_attempts: int | None
    args: Mapping[str, Any] | None


def parse_filter(fields: Mapping[str, Any]) -> TaskFilter:
    """Validate the `fields` of a `Filter`. Raises `InvalidOption`."""
    for name in fields.keys() - _VALIDATORS.keys():
        raise InvalidOption(f"unknown filter {name!r}; there are: {', '.join(_VALIDATORS)}")
    return TaskFilter(**{k: _VALIDATORS[k](v, k) for k, v in fields.items() if v is not None})


def normalize_name(value: object, field_name: str) -> str:
    """Strip surrounding whitespace, which no stored name has, and validate the name."""
    return validate_name(value.strip() if isinstance(value, str) else value, field_name)


def _accept_many[T](validate: Callable[[Any, str], T]) -> Callable[[Any, str], list[T]]:
    def validate_all(values: Any, field_name: str) -> list[T]:
        if not isinstance(values, Iterable) or isinstance(values, str | bytes | Mapping):
            values = [values]
        return list(dict.fromkeys(validate(value, field_name) for value in values))

    return validate_all


def _accept_enum[E: StrEnum](enum_type: type[E]) -> Callable[[Any, str], str]:
    def validate(value: object, field_name: str) -> str:
        try:
            return enum_type(str(value).strip().lower()).value
        except ValueError:
            raise InvalidOption(
                f"no {field_name} {value!r:.80}; there are: {', '.join(enum_type)}"
            ) from None

    return validate


def _encode_args(value: object, field_name: str) -> str:
    if not isinstance(value, Mapping):
        raise InvalidOption(
            f"{field_name} must be a dict such as {{'order_id': 7}}, not {value!r:.80}"
        )
    return encode_json(dict(value), field_name, _MAX_ARGS_BYTES)


_validate_ids = _accept_many(lambda value, field_name: validate_task_id(value))

_VALIDATORS: dict[str, Callable[[Any, str], Any]] = {
    "id": _validate_ids,
    "queue": _accept_many(normalize_name),
    "state": _accept_many(_accept_enum(State)),
    "name": _accept_many(normalize_name),
    "parent": _validate_ids,
    "schedule": _accept_many(normalize_name),
    "reason": _accept_many(_accept_enum(Reason)),
    "error_class": _accept_many(lambda v, name: "" if v == "" else normalize_name(v, name)),
    "fair_key": _accept_many(encode_fair_key),
    "min_attempts": lambda value, field_name: validate_integer(value, field_name, minimum=0),
    "args": _encode_args,
}
