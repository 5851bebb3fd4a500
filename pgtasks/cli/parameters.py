"""Click parameter types and callbacks."""

from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any

import click

from pgtasks.cli.json_lines import parse_arguments
from pgtasks.validation import parse_duration, validate_aware_datetime, validate_task_id


class _ParsedType(click.ParamType[Any]):
    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value.strip()) if isinstance(value, str) else value
        except ValueError as error:
            self.fail(str(error), param, ctx)


def _parse_task_id(value: str) -> int:
    digits = value.removeprefix("#")  # logs write ids as #42
    return validate_task_id(int(digits) if digits.isdecimal() else value)


def _parse_timestamp(value: str) -> datetime:
    return validate_aware_datetime(datetime.fromisoformat(value.upper()), "the value")


def _parse_deadline(value: str) -> datetime | timedelta:
    if value[:4].isdecimal() and value[4:5] == "-":
        return _parse_timestamp(value)
    return timedelta(seconds=parse_duration(value, "the value, unless a time,"))


DEADLINE = _ParsedType("time|duration", _parse_deadline)
DURATION = _ParsedType("duration", lambda value: parse_duration(value, "the value"))
TIMESTAMP = _ParsedType("time", _parse_timestamp)
JSON_OBJECT = _ParsedType("json", parse_arguments)
TASK_ID = _ParsedType("id", _parse_task_id)
PORT = click.IntRange(0, 65535)


def split_commas(_: object, __: object, values: tuple[str, ...]) -> tuple[str, ...]:
    """Split each of `values` at commas.

    An empty item is kept and rejected later, because dropping it could widen a filter.
    """
    return tuple(item for value in values for item in value.strip().rstrip(",").split(","))
