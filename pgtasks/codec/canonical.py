"""Canonical JSON, which is identical for equal values. Unique keys derive from it."""

from collections.abc import Mapping, Set
from typing import Any

import msgspec

from pgtasks.codec.objects import get_fields, is_model
from pgtasks.codec.values import decode_json
from pgtasks.codec.wire import SCALARS


def _convert_to_text(value: Any) -> str:
    """Convert a type that msgspec does not know, such as a URL or a path."""
    cls: Any = type(value)
    if cls.__str__ is object.__str__ and cls.__repr__ is object.__repr__:
        raise TypeError(f"the text of a {cls.__name__} is its address")
    return str(value)


_dump = msgspec.json.Encoder(enc_hook=_convert_to_text, order="sorted").encode


def canonicalize_json(text: str) -> str:
    """Return the JSON `text` with sorted keys and no whitespace."""
    return _dump(decode_json(text)).decode()


def canonicalize_value(value: Any) -> str:
    """Return `value` as JSON with sorted keys and sorted sets, or raise `TypeError`."""
    return _dump(_normalize(value)).decode()


def _normalize(value: Any) -> Any:
    if type(value) in SCALARS:
        return value
    if isinstance(value, Mapping):
        return {_normalize_key(key): _normalize(item) for key, item in value.items()}
    if isinstance(value, Set):
        return sorted(map(_normalize, value), key=_get_sort_key)
    if isinstance(value, list | tuple):
        return [_normalize(item) for item in value]
    if is_model(type(value)):
        return _normalize(value.model_dump(round_trip=True, warnings=False))
    if (fields := get_fields(value)) is None:
        return value
    if isinstance(value, msgspec.Struct) and (config := value.__struct_config__).tag_field:
        fields[config.tag_field] = config.tag
    return _normalize({name: item for name, item in fields.items() if item is not msgspec.UNSET})


def _normalize_key(key: Any) -> str:
    return key if type(key) is str else canonicalize_value(key).strip('"')


def _get_sort_key(item: Any) -> tuple[int, Any]:
    return (0, item) if type(item) in (int, float) else (1, _dump(item))
