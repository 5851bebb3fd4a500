"""Parsing of the task filter from a URL's query string."""

import json
from typing import Any

from starlette.requests import Request

from pgtasks.errors import InvalidOption
from pgtasks.inspector import Filter

# Names may hold commas, so multiple values are passed by repeating the parameter.
_NAME_FIELDS = ("queue", "name", "schedule", "error_class")
_ENUM_FIELDS = ("state", "reason")
_ID_FIELDS = ("id", "parent")
# The `error_class` that matches tasks without an error, since an empty field means no filter.
NO_ERROR = "(none)"

type Query = dict[str, list[str]]


def parse_query(request: Request) -> Query:
    """Return the values of each non-blank query parameter other than `cursor`."""
    query: Query = {}
    for field, value in request.query_params.multi_items():
        if field == "cursor" or not value.strip():
            continue
        if field in _ENUM_FIELDS + _ID_FIELDS:
            query.setdefault(field, []).extend(value.lower().replace(",", " ").split())
        else:
            query.setdefault(field, []).append(value.strip())
    return query


def build_filter(request: Request, query: Query) -> dict[str, Any]:
    """Convert `query` to the inspector's filter arguments.

    An unknown or invalid field raises `InvalidOption`, because ignoring it would widen an action.
    """
    filter: dict[str, Any] = {}
    for field, values in query.items():
        if field == "error_class":
            filter[field] = ["" if value == NO_ERROR else value for value in values]
        elif field in _NAME_FIELDS + _ENUM_FIELDS:
            filter[field] = values
        elif field == "fair_key":
            if request.app.state.redact is not None:
                raise InvalidOption("fair keys are redacted here, and a search would reveal them")
            filter[field] = values
        elif field in _ID_FIELDS:
            filter[field] = [parse_integer(value, field) for value in values]
        elif field in ("min_attempts", "args") and len(values) > 1:
            raise InvalidOption(f"{field} can be given only once, not as {values!r:.80}")
        elif field == "min_attempts":
            filter[field] = parse_integer(values[0], field)
        elif field == "args":
            filter[field] = _parse_args_filter(request, values[0])
        else:
            valid_fields = ", ".join(Filter.__annotations__)
            raise InvalidOption(f"unknown filter {field!r:.80}; the filters are: {valid_fields}")
    return filter


def parse_integer(text: object, field_name: str) -> int:
    """Parse `text`, which may start with "#". `InvalidOption` names `field_name`."""
    try:
        return int(str(text).strip().removeprefix("#"))
    except ValueError:
        raise InvalidOption(f"{field_name} must be an integer, not {text!r:.80}") from None


def _parse_args_filter(request: Request, text: str) -> Any:
    if request.app.state.redact is not None:
        raise InvalidOption("arguments are redacted here, and searching them would reveal them")
    if text.startswith("{") or "=" not in text:
        try:
            return json.loads(text)
        except ValueError, RecursionError:
            raise InvalidOption(
                f'args must be like order_id=7 or {{"order_id": 7}}, not {text!r:.80}'
            ) from None
    name, _, value = (part.strip() for part in text.partition("="))
    try:
        return {name: json.loads(value)}
    except ValueError, RecursionError:
        return {name: value}
