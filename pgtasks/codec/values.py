"""Encodes and decodes one value under one annotation."""

import contextlib
import functools
import re
from collections.abc import Callable, Mapping
from datetime import datetime, time
from typing import Any

import msgspec

from pgtasks.codec import hints, zones
from pgtasks.codec.checks import ValueMismatchError, check_storable, compare_values, visit_values
from pgtasks.codec.decoders import build_decoder, has_pydantic_types, make_decodable
from pgtasks.codec.objects import get_fields
from pgtasks.codec.pydantic_types import build_adapter
from pgtasks.codec.wire import (
    DESCRIBED_PREFIX,
    MAX_PAYLOAD,
    check_size,
    dump,
    has_nul,
    has_plain_types,
    load,
)
from pgtasks.errors import InvalidValue

_JSON_HINT = "pass only dicts with str keys, lists, strings, numbers, booleans and None"


class ValueType:
    """The codec for one annotation. Encoding verifies each value with a round trip.

    In this package, `label` names a value in error messages, such as "argument order_id".
    """

    def __init__(self, hint: Any) -> None:
        if isinstance(hint, hints.Unresolved):
            self._problem = (
                f"is not plain JSON, and its annotation cannot be resolved ({hint.reason}); "
                "define or import the type at module level, outside TYPE_CHECKING"
            )
            hint = Any
        elif hint is Any:
            self._problem = f"is not plain JSON; {_JSON_HINT}, or annotate it where possible"
        else:
            self._problem = (
                f"would not arrive unchanged as {hints.describe(hint)}; "
                "pass exactly the annotated type, with nothing that its JSON form leaves out, "
                "or change the annotation"
            )
        self._declared_hint = hint
        self.hint = make_decodable(hint)
        self._members = hints.get_members(hint)
        self._decode = build_decoder(self.hint)

    def encode(self, value: Any, label: str, limit: int = MAX_PAYLOAD) -> str:
        """Return `value` as at most `limit` bytes of JSON, or raise `InvalidValue`."""
        if isinstance(value, str | bytes | list | dict):
            check_size(len(value), label, limit)
        try:
            return self.encode_verified(value, label, limit)
        except ValueMismatchError as error:
            raise error.to_invalid_value(label, self._problem) from None

    def encode_verified(self, value: Any, label: str = "value", limit: int = MAX_PAYLOAD) -> str:
        """Like `encode`, but raise `ValueMismatchError`, so that the caller can extend its path."""
        try:
            return self._encode_with(dump, value, label, limit)
        except ValueMismatchError:
            # An annotation may define its own JSON form, as with pydantic's `PlainSerializer`.
            with contextlib.suppress(Exception):
                if self._dump_with_pydantic:
                    return self._encode_with(self._dump_with_pydantic, value, label, limit)
            raise

    @functools.cached_property
    def _dump_with_pydantic(self) -> Callable[[Any], bytes] | None:
        if not has_pydantic_types(self._declared_hint):
            return None
        dump_json = build_adapter(self._declared_hint).dump_json
        return functools.partial(dump_json, by_alias=False, round_trip=True, warnings=False)

    def _encode_with(self, dump: Callable[[Any], bytes], value: Any, label: str, limit: int) -> str:
        try:
            data = dump(value)
            check_size(len(data), label, limit)
            text = data.decode()
            if type(value) is str and self.hint in (str, Any) and "\0" not in value:
                return text
            if has_nul(text):
                raise ValueError("it contains NUL")
            try:
                compare_values(value, self._decode(data), self._members)
            except ValueMismatchError:
                if (tagged := _add_timezone_tags(value, data)) == data:
                    raise
                check_size(len(tagged), label, limit)
                compare_values(value, self._read(tagged), self._members)
                return tagged.decode()
        except InvalidValue:
            raise
        except Exception as error:
            visit_values(value, check_storable)  # These causes have more helpful messages.
            if isinstance(error, ValueMismatchError):
                raise
            raise _locate_mismatch(value, str(error), self._problem) from None
        return text

    def decode(self, text: str | bytes, label: str) -> Any:
        """Return the value for the JSON `text`, or raise `InvalidValue`."""
        try:
            return self._read(text)
        except Exception as error:
            raise create_decode_error(label, error) from None

    def _read(self, text: str | bytes) -> Any:
        try:
            return self._decode(text)
        except msgspec.ValidationError:
            data, tags = zones.remove_tags(text.encode() if isinstance(text, str) else text)
            if not tags:
                raise
        return zones.restore_timezones(tags, self._decode(data))


def _add_timezone_tags(value: Any, data: bytes) -> bytes:
    """Return `data`, the JSON of `value`, with a time zone tag on each datetime that needs one."""
    timestamps: dict[str, datetime | time] = {}

    def collect(part: Any) -> None:
        if isinstance(part, datetime | time):
            duplicate = timestamps.setdefault(part.isoformat(), part)
            if zones.get_tag(duplicate) != zones.get_tag(part):
                raise ValueMismatchError(part, "also occurs in another zone; pass one in UTC")

    visit_values(value, collect)
    return zones.add_tags(data, timestamps.values())


def create_decode_error(label: str, error: Exception) -> InvalidValue:
    """Return the error for a stored value that does not match its annotation."""
    return InvalidValue(
        f"cannot read the stored {label}: {str(error)[:300]}; "
        "check that the sender and this process agree on the handler's signature"
    )


def _locate_mismatch(value: Any, reason: str, problem: str) -> ValueMismatchError:
    """Return a mismatch for the deepest value on the path in msgspec's error message `reason`."""
    # Each enclosing decoder has appended its own part of the path.
    summary, *paths = reason.split(" - at `$")
    path = "".join(reversed(paths))
    parents: list[tuple[Any, Any]] = []
    for name, index in re.findall(r"\.(\w+)|\[(\d+|\.\.\.)\]", path):
        parts = value if isinstance(value, Mapping) else get_fields(value)
        if index.isdigit() and isinstance(value, list | tuple) and int(index) < len(value):
            parents.append((None, int(index)))
            value = value[int(index)]
        elif parts and name in parts:
            parents.append((value, name))
            value = parts[name]
        else:
            break
    if summary.startswith("Invalid enum value"):
        summary = "not one of the allowed values"  # The original quotes the value.
    error = ValueMismatchError(value, problem.replace(";", f" ({summary[:300]});", 1))
    for owner, key in reversed(parents):
        error = error.prepend_key(key) if owner is None else error.prepend_field(owner, key)
    return error


_JSON = ValueType(Any)


def encode_json(value: Any, label: str, limit: int = MAX_PAYLOAD) -> str:
    """Encode a value made of JSON's native types, or raise `InvalidValue` naming `label`."""
    return _JSON.encode(value, label, limit)


def decode_json(text: str | bytes) -> Any:
    """Decode plain JSON, or raise `InvalidValue`. A described result gives its plain value."""
    try:
        is_described = isinstance(text, str) and text.startswith(DESCRIBED_PREFIX)
        value = load(text)
        return value.get("value") if is_described else value
    except (ValueError, RecursionError) as error:
        raise InvalidValue(f"cannot read the text as JSON: {error}") from None


def join_arguments(encoded: Mapping[str, str]) -> str:
    """Return one JSON object from arguments that are already encoded."""
    fields = [f"{encode_json(name, 'argument name')}:{text}" for name, text in encoded.items()]
    text = f"{{{','.join(fields)}}}"
    check_size(len(text) if text.isascii() else len(text.encode()), "arguments")
    return text


def encode_untyped_args(kwargs: Mapping[str, Any]) -> str:
    """Encode the arguments of a call by name, for which no annotations are available."""
    return join_arguments(
        {
            name: encode_untyped(item, f"argument {name}", _check_decodable)
            for name, item in kwargs.items()
        }
    )


def encode_untyped(value: Any, label: str, check: Callable[[Any], None] = check_storable) -> str:
    """Encode `value` without an annotation. `check` validates each nested value."""
    try:
        try:
            data = dump(value)
        except Exception as error:
            visit_values(value, check_storable)
            raise ValueMismatchError(value, f"cannot be stored ({error}); {_JSON_HINT}") from None
        check_size(len(data), label)
        text = data.decode()
        if has_nul(text):
            visit_values(value, check_storable)
            raise ValueMismatchError(value, "contains NUL, which PostgreSQL rejects; remove it")
        if has_plain_types([value]) and load(data) == value:
            return text
        visit_values(value, check)
        return _add_timezone_tags(value, data).decode()
    except ValueMismatchError as error:
        raise error.to_invalid_value(label, "would not arrive unchanged; pass plain JSON") from None


def _check_decodable(value: Any) -> None:
    """Reject a value that loses data even when it is decoded as its own type."""
    check_storable(value)
    if isinstance(value, Mapping):
        if len(load(dump(dict.fromkeys(value)))) < len(value):
            raise ValueMismatchError(value, "has keys that are the same in JSON; use one key type")
    elif isinstance(value, datetime):
        get_value_type(datetime).encode_verified(value)
    elif getattr(value, "__parameters__", None):
        pass  # Only the handler knows the type arguments of a generic class.
    elif isinstance(value, time) or get_fields(value) is not None:
        get_value_type(type(value)).encode_verified(value)


get_value_type: Callable[[type], ValueType] = functools.lru_cache(maxsize=1024)(ValueType)
