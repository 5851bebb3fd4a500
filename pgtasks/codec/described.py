r"""The stored form of a result whose annotation cannot restore it, such as an unannotated tuple.

    {"\u0024type":["tuple","uuid",null],"value":["0b1e...",7]}

`value` is ordinary JSON. `$type` describes it: null for plain JSON, a name from `_SCALAR_TYPES`, or
a container's name followed by one description per item, or by one for all items. Decoding looks
names up in the tables of this module only.

The `$` is written as an escape sequence, which no encoder of this package emits and a `json` column
preserves. So a user's own `{"$type": ...}` is never taken for this form.
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence, Set
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from itertools import cycle
from typing import Any
from uuid import UUID

import msgspec

from pgtasks.codec.checks import ValueMismatchError, check_storable, visit_values
from pgtasks.codec.objects import get_fields
from pgtasks.codec.values import create_decode_error, encode_json, encode_untyped, get_value_type
from pgtasks.codec.wire import (
    DESCRIBED_PREFIX,
    MAX_PAYLOAD,
    SCALARS,
    TEXT_TYPES,
    check_size,
    dump,
    load,
)
from pgtasks.errors import InvalidValue

# A subclass precedes its base class.
_SCALAR_TYPES: dict[str, type] = {
    cls.__name__.lower(): cls
    for cls in (datetime, date, time, timedelta, UUID, Decimal, bytes, bytearray, *TEXT_TYPES)
}
_COLLECTION_TYPES: dict[str, Any] = {
    cls.__name__: cls for cls in (list, tuple, set, frozenset, deque)
}
_MAPPING_TYPES: dict[str, Any] = {cls.__name__: cls for cls in (dict, frozendict)}
# Another container, such as a SQLAlchemy row, is stored as the built-in one if the two are equal.
_EQUIVALENT_TYPES: dict[type, Any] = {Mapping: dict, Set: set, Sequence: tuple}
# The description of an instance of a user's class, which only an annotation can restore.
_OBJECT = "object"
_FIX = "annotate the function's return type"


class _Described(msgspec.Struct):
    description: Any = msgspec.field(name="$type")
    value: msgspec.Raw


_decode_described = msgspec.json.Decoder(_Described).decode


def encode_described(value: Any, label: str, *, allow_objects: bool = False) -> str:
    """Return `value` in the described form, or raise `InvalidValue`.

    With `allow_objects`, a dataclass, model or enum member is stored although it is not restorable.
    """
    try:
        visit_values(value, check_storable)
        description, plain = _describe(value, label, allow_objects)
    except ValueMismatchError as error:
        raise error.to_invalid_value(label, f"cannot be stored unchanged; {_FIX}") from None
    text = f'{DESCRIBED_PREFIX}{dump(description).decode()},"value":{encode_json(plain, label)}}}'
    check_size(len(text.encode()), label)
    return text


def is_described(text: str) -> bool:
    """Return whether the JSON `text` is in the described form."""
    return text.startswith(DESCRIBED_PREFIX)


def get_plain_text(text: str) -> bytes:
    """Return the JSON of the value in the described form `text`."""
    return bytes(_decode_described(text).value)


def decode_described(text: str, label: str) -> Any:
    """Return the value in the described form `text`, or raise `InvalidValue`."""
    try:
        stored = _decode_described(text)
        return _restore(stored.description, load(stored.value), label)
    except InvalidValue:
        raise
    except Exception as error:
        raise create_decode_error(label, error) from None


def _describe(value: Any, label: str, allow_objects: bool) -> tuple[Any, Any]:
    """Return the description of `value`, and `value` as plain JSON."""
    if type(value) in SCALARS or isinstance(value, str | int | float):
        return None, value
    for name, cls in _SCALAR_TYPES.items():
        if isinstance(value, cls):
            return name, load(get_value_type(cls).encode_verified(value))
    if isinstance(value, Enum) or get_fields(value) is not None:
        if not allow_objects:
            raise ValueMismatchError(value)
        return _OBJECT, load(encode_untyped(value, label))

    def describe_items(
        name: str, items: Any, collect: Callable[[list[Any]], Any]
    ) -> tuple[Any, Any]:
        descriptions, plain_items = [], []
        for key, item in items:
            try:
                description, plain = _describe(item, label, allow_objects)
            except ValueMismatchError as error:
                raise error.prepend_key(key) from None
            descriptions.append(description)
            plain_items.append(plain)
        if all(description == descriptions[0] for description in descriptions):
            descriptions = descriptions[:1]
        is_plain = name in ("list", "dict") and not any(descriptions)
        return None if is_plain else [name, *descriptions], collect(plain_items)

    # The attributes of a subclass's instance would be lost.
    if not getattr(value, "__dict__", None):
        for name, cls in _COLLECTION_TYPES.items():
            if isinstance(value, cls):
                return describe_items(name, enumerate(value), list)
        for name, cls in _MAPPING_TYPES.items():
            if isinstance(value, cls) and all(isinstance(key, str) for key in value):
                return describe_items(
                    name, value.items(), lambda items: dict(zip(value, items, strict=True))
                )
            if isinstance(value, cls):
                return describe_items(name + "_items", enumerate(value.items()), list)
        for abstract, builtin in _EQUIVALENT_TYPES.items():
            if isinstance(value, abstract) and _is_equal_to_copy(value, builtin):
                return _describe(builtin(value), label, allow_objects)
    raise ValueMismatchError(value, "has no JSON form; return other data, or use a serializer")


def _is_equal_to_copy(value: Any, builtin: Callable[[Any], Any]) -> bool:
    try:
        return len(value) <= MAX_PAYLOAD and bool(value == builtin(value))
    except Exception:  # An item is not hashable, or `==` is elementwise.
        return False


def _restore(description: Any, plain: Any, label: str) -> Any:
    if description is None:
        return plain
    if description == _OBJECT:
        raise InvalidValue(f"the stored {label} is an instance of a class; {_FIX} to read it")
    if isinstance(description, str):
        return get_value_type(_SCALAR_TYPES[description]).decode(dump(plain), label)
    name, *descriptions = description
    plain_items = plain.values() if name in _MAPPING_TYPES else plain
    items = [
        _restore(item_description, item, label)
        for item_description, item in zip(cycle(descriptions), plain_items)
    ]
    if name in _COLLECTION_TYPES:
        return _COLLECTION_TYPES[name](items)
    if name in _MAPPING_TYPES:
        return _MAPPING_TYPES[name](zip(plain, items, strict=True))
    return _MAPPING_TYPES[name.removesuffix("_items")](items)
