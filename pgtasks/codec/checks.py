"""Locates the part of a value that cannot be stored, or that a round trip would change."""

import contextlib
import functools
import math
import re
import reprlib
from collections import abc, defaultdict, deque
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any, Literal, get_args, get_origin
from uuid import UUID

from pgtasks.codec.hints import get_field_hints, get_members, is_typed_dict
from pgtasks.codec.objects import get_fields, is_hidden, is_model
from pgtasks.codec.pydantic_types import is_pydantic_type
from pgtasks.codec.wire import MAX_DEPTH, SCALARS, dump, has_plain_types
from pgtasks.codec.zones import get_tag
from pgtasks.errors import InvalidValue

_SECRET = re.compile("passw|secret|token|credential|authorization|(api|private).?key", re.I)
_LEAVES = (str, int, float, bytes, date, time, timedelta, Decimal, UUID, Enum, PurePath)
# For two values of one of these types, == is a sufficient comparison.
_ATOMS = SCALARS | {bytes, date, timedelta, UUID}
_SUBSTITUTABLE: tuple[type, ...] = (
    *(str, int, float, list, tuple, dict, set, frozenset, date, datetime, UUID, PurePath),
    *(abc.MutableSequence, abc.MutableSet),
    *(abc.Iterable, abc.Collection, abc.Sequence, abc.Mapping, abc.MutableMapping, abc.Set),
)
_ABSENT = object()
# Sentinel keys for the annotations of all keys and all items of a container.
_KEYS, _ITEMS = object(), object()


class ValueMismatchError(Exception):
    """Raised for the invalid part of a value. Each enclosing level prepends to its `path`."""

    def __init__(self, value: Any, problem: str = "") -> None:
        self.value = value
        self.problem = problem
        self.path = ""
        self.hidden = False

    def prepend_key(self, key: Any) -> ValueMismatchError:
        """Prepend `[key]` to the path, and return self."""
        self.path = f"[{reprlib.repr(key)}]{self.path}"
        return self

    def prepend_field(self, owner: Any, name: Any) -> ValueMismatchError:
        """Prepend the field `name` of `owner` to the path, and return self."""
        self.path = f".{name}{self.path}"
        self.hidden |= is_hidden(owner, name)
        return self

    def to_invalid_value(self, label: str, fallback: str = "") -> InvalidValue:
        """Return the public error, with the value omitted if it may be a secret."""
        description = f"the {type(self.value).__name__}"
        # Only leaves are shown: a container may hold a secret anywhere.
        secret = self.hidden or _SECRET.search(label + self.path)
        if not secret and (self.value is None or isinstance(self.value, _LEAVES)):
            with contextlib.suppress(ValueError):  # An int with too many digits to print.
                description += f" {_truncate(repr(self.value))}"
        location = label + _truncate(self.path, 120)
        return InvalidValue(f"{location}: {description} {self.problem or fallback}")


def _truncate(text: str, width: int = 80) -> str:
    return text if len(text) <= width else f"{text[:width]}..."


def visit_values(value: Any, check: abc.Callable[[Any], None], depth: int = 0) -> None:
    """Call `check` on `value` and, recursively, on its keys, items and fields."""
    _check_depth(value, depth)
    check(value)
    items: abc.Iterable[tuple[Any, Any]]
    fields = None
    if isinstance(value, abc.Mapping):
        items = ((key, part) for key, item in value.items() for part in (key, item))
    elif isinstance(value, list | tuple | set | frozenset | deque):
        items = enumerate(value)
    else:
        items = (fields := get_fields(value) or {}).items()
    for key, item in items:
        try:
            visit_values(item, check, depth + 1)
        except ValueMismatchError as error:
            raise error.prepend_field(value, key) if fields else error.prepend_key(key) from None


def check_storable(value: Any) -> None:
    """Reject a scalar that PostgreSQL's JSON cannot store under any annotation."""
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueMismatchError(value, "is not a finite number; pass None or a string")
    if isinstance(value, str):
        if "\0" in value:
            raise ValueMismatchError(value, "contains NUL, which PostgreSQL rejects; pass bytes")
        if not value.isascii() and re.search("[\ud800-\udfff]", value):
            raise ValueMismatchError(value, "contains a lone surrogate; remove it or pass bytes")
    elif isinstance(value, int) and value.bit_length() > 14_000:
        try:
            dump(value * 10)
        except ValueError:
            raise ValueMismatchError(value, "has too many digits; pass it as bytes") from None
    elif isinstance(value, datetime) and get_tag(value) is None:
        raise ValueMismatchError(value, "has an unnamed time zone; use a ZoneInfo or UTC")
    elif hasattr(value, "get_secret_value"):
        raise ValueMismatchError(value, "would be stored masked; pass a reference to the secret")


def _check_depth(value: Any, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueMismatchError(
            value, f"is nested over {MAX_DEPTH} levels deep or in a cycle; flatten it"
        )


def compare_values(sent: Any, received: Any, hints: list[Any], depth: int = 0) -> None:
    """Raise `ValueMismatchError` unless `received` equals `sent`, with types as `hints` allow."""
    _check_depth(sent, depth)
    cls: type = type(sent)
    if cls is not type(received):
        if not _is_allowed_conversion(sent, received, hints):
            raise ValueMismatchError(sent, _explain_ambiguity(sent, received, hints))
    elif cls in _ATOMS:
        if sent != received:
            raise ValueMismatchError(sent)
        return
    elif cls in (list, dict) and _is_same_json(sent, received, depth):
        return

    if isinstance(received, _LEAVES):
        if not _is_same_leaf(sent, received):
            raise ValueMismatchError(sent)
    elif (fields := get_fields(sent)) is not None:
        received_fields = get_fields(received) or {}
        field_hints = _get_field_hints(next((h for h in hints if get_origin(h) is cls), cls))
        for name, item in fields.items():
            other = received_fields.get(name, _ABSENT)
            if type(item) is type(other) and type(item) in _ATOMS and item == other:
                continue
            try:
                compare_values(item, other, field_hints.get(name, []), depth + 1)
            except ValueMismatchError as mismatch:
                raise mismatch.prepend_field(sent, name) from None
    elif isinstance(received, abc.Mapping | abc.Sequence | abc.Set):
        item_hints = _get_item_hints(hints)
        for key, item, other, is_key in _zip_items(sent, received):
            allowed = item_hints[_KEYS] if is_key else item_hints.get(key) or item_hints[_ITEMS]
            try:
                compare_values(item, other, allowed, depth + 1)
            except ValueMismatchError as mismatch:
                mismatch.problem = mismatch.problem or _explain_ambiguity(sent, received, hints)
                raise mismatch.prepend_key(key) from None
        if len(sent) != len(received):
            raise ValueMismatchError(sent, _explain_ambiguity(sent, received, hints))
        for name in ("maxlen", "default_factory") if cls is type(received) else ():
            if getattr(sent, name, None) != getattr(received, name, None):
                raise ValueMismatchError(sent, f"would lose its {name}; pass a list or a dict")
    elif sent != received:
        raise ValueMismatchError(sent)


def _explain_ambiguity(sent: Any, received: Any, hints: list[Any]) -> str:
    """Return the problem if `sent` was decoded as another member of its union, or else ""."""
    members = [
        dict if is_typed_dict(member) else get_origin(member) or member
        for hint in hints
        for member in (map(type, get_args(hint)) if get_origin(hint) is Literal else [hint])
    ]
    classes = [cls for cls in members if cls is type(sent) or cls in _SUBSTITUTABLE]
    # A type such as pydantic's `AwareDatetime` is not the class of its values.
    match_count = sum(
        cls is Any or (is_pydantic_type(cls) and not is_model(cls)) for cls in members
    )
    match_count += sum(isinstance(sent, cls) for cls in classes)
    is_same_type = type(sent) is type(received)
    if len(members) < 2 or match_count < (2 if is_same_type else 1) or isinstance(sent, bool):
        return ""
    is_named = not is_same_type and received is not _ABSENT
    other = f"the member {type(received).__name__}" if is_named else "another member"
    return (
        f"has the same JSON as {other} of its union, so the two cannot be told apart; "
        "remove one from the union, or use classes with distinct Literal fields"
    )


def _is_same_json(sent: Any, received: Any, depth: int) -> bool:
    return has_plain_types([received], depth) and sent == received and has_plain_types([sent])


def _zip_items(sent: Any, received: Any) -> abc.Iterator[tuple[Any, Any, Any, bool]]:
    """Yield (index or key, sent item, received item, whether the item is a mapping key)."""
    if isinstance(received, abc.Sequence):
        for index, (item, other) in enumerate(zip(sent, received, strict=False)):
            yield index, item, other, False
        return
    keys = {key: key for key in received}
    for index, key in enumerate(sent):
        if isinstance(received, abc.Mapping):
            yield key, key, keys.get(key, _ABSENT), True
            yield key, sent[key], received[key], False
        else:
            yield index, key, keys.get(key, _ABSENT), False


def _is_same_leaf(sent: Any, received: Any) -> bool:
    if isinstance(received, Decimal):
        return str(sent) == str(received)
    if isinstance(received, datetime) and sent.tzinfo is received.tzinfo is UTC:
        return bool(sent == received)
    if isinstance(received, datetime | time):
        if get_tag(sent) != get_tag(received):
            return False
        # In an ambiguous DST hour, == is false across time zones even for the same instant.
        return bool(
            sent.utcoffset() == received.utcoffset()
            and (sent.tzinfo is None) == (received.tzinfo is None)
            and sent.replace(tzinfo=None) == received.replace(tzinfo=None)
        )
    return bool(sent == received)


def _is_allowed_conversion(sent: Any, received: Any, hints: list[Any]) -> bool:
    """Return whether `hints` accept both types, as `Sequence` accepts list and tuple."""
    declared = [get_origin(hint) or hint for hint in hints]
    if isinstance(sent, bool) or type(sent) in declared:
        return False
    if isinstance(sent, int) and type(received) is float:
        return float in declared
    if isinstance(sent, str | bytes) and not isinstance(received, str | bytes):
        return False
    if get_fields(sent) is not None or (isinstance(received, tuple) and isinstance(sent, list)):
        return False
    if getattr(sent, "__dict__", None) and not isinstance(sent, Enum | UUID):
        return False
    origins = [dict if is_typed_dict(cls) else cls for cls in declared]
    if not declared or Any in declared or object in declared:
        origins += [str, int, float, list, dict]
    return any(
        cls in origins and isinstance(sent, cls) and isinstance(received, cls)
        for cls in _SUBSTITUTABLE
    )


def _get_item_hints(hints: list[Any]) -> dict[Any, list[Any]]:
    """Return a container's annotations by index or key, so that each applies only to its item."""
    item_hints: dict[Any, list[Any]] = defaultdict(list)
    for hint in hints:
        cls, args = get_origin(hint) or hint, [get_members(arg) for arg in get_args(hint)]
        entries: abc.Iterable[tuple[Any, list[Any]]]
        if is_typed_dict(cls):
            entries = [(_KEYS, [str]), *_get_field_hints(hint).items()]
        elif hasattr(cls, "_fields"):
            entries = enumerate(_get_field_hints(hint).values())
        elif cls is tuple and [...] not in args:
            entries = enumerate(args)
        elif cls is not tuple and len(args) == 2:
            entries = zip((_KEYS, _ITEMS), args, strict=True)
        else:
            entries = zip([_ITEMS], args, strict=False)
        for key, allowed in entries:
            item_hints[key] += allowed
    return item_hints


def _get_field_hints(hint: Any) -> dict[str, list[Any]]:
    # Only a class is cached: type arguments may be unhashable.
    return _get_class_members(hint) if isinstance(hint, type) else _get_field_members(hint)


def _get_field_members(hint: Any) -> dict[str, list[Any]]:
    return {name: get_members(field) for name, field in (get_field_hints(hint) or {}).items()}


_get_class_members = functools.lru_cache(maxsize=1024)(_get_field_members)
