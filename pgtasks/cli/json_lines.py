"""Parsing of task arguments from one JSON object or a JSON Lines file."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

from pgtasks.codec.wire import MAX_DEPTH
from pgtasks.errors import InvalidValue

# Not `splitlines`, which also breaks at characters that JSON allows inside a string.
_LINE_END = re.compile(r"\r*\n|\r")
_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"?')
_BRACKET = re.compile(r"[][{}]")
# The object of arguments and an empty innermost container do not count toward MAX_DEPTH.
_MAX_BRACKET_DEPTH = MAX_DEPTH + 2
_FORMAT_HINT = 'write a task\'s arguments on one line, as in {"order_id": 1}'


def parse_arguments(source: str) -> dict[str, Any]:
    """Parse `source` as a JSON object. Raise `InvalidValue` if it is anything else."""
    _validate_depth(source)
    try:
        value = json.loads(source, object_pairs_hook=_reject_duplicate_keys)
    except json.JSONDecodeError as error:
        raise InvalidValue(
            f"{source!r:.60} is not JSON ({error.msg} at column {error.colno}); {_FORMAT_HINT}"
        ) from None
    except ValueError as error:
        raise InvalidValue(str(error)) from None
    if not isinstance(value, dict):
        raise InvalidValue(f"{source!r:.60} is not a JSON object; {_FORMAT_HINT}")
    return value


def read_calls[T](data: bytes, bind: Callable[[dict[str, Any]], T]) -> Iterator[T]:
    """Yield `bind(arguments)` for each non-blank line. `InvalidValue` names the line number."""
    for line_number, line in enumerate(_LINE_END.split(_decode_file(data)), 1):
        # Concatenated files have a byte order mark at the start of each part.
        if line := line.lstrip("\ufeff").strip():
            try:
                yield bind(parse_arguments(line))
            except InvalidValue as error:
                raise _create_line_error(line_number, str(error)) from None


def _validate_depth(source: str) -> None:
    """Reject deep nesting before parsing, because the parser's own limit varies by platform."""
    if source.count("[") + source.count("{") <= _MAX_BRACKET_DEPTH:
        return
    brackets = _BRACKET.finditer(_STRING.sub("", source))
    depths = accumulate(1 if bracket[0] in "[{" else -1 for bracket in brackets)
    if any(depth > _MAX_BRACKET_DEPTH for depth in depths):
        raise InvalidValue(f"the JSON is nested over {MAX_DEPTH} levels deep; flatten it")


def _decode_file(data: bytes) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line_number = error.object[: error.start].count(b"\n") + 1
        raise _create_line_error(line_number, "not valid Unicode; save the file as UTF-8") from None


def _create_line_error(line_number: int, reason: str) -> InvalidValue:
    return InvalidValue(f"line {line_number}: {reason}. Nothing was enqueued.")


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise InvalidValue(f"the key {key!r:.80} is given twice")
    return values
