"""Encodes and decodes a result: by its annotation, or else in the described form."""

import contextlib
from collections import abc
from typing import Any, Union, get_args, get_origin

from pgtasks.codec import hints
from pgtasks.codec.described import decode_described, encode_described, get_plain_text, is_described
from pgtasks.codec.values import ValueType
from pgtasks.codec.wire import has_plain_types
from pgtasks.errors import InvalidValue

_LABEL = "result"


class ResultType:
    """The codec for one return annotation.

    If `is_binding` is false, as under a decorator, a result need not match the annotation.
    """

    def __init__(self, hint: Any, *, is_binding: bool = True) -> None:
        self._value_type = ValueType(hint)
        self._described_hint = hint if is_binding else Any

    def encode(self, value: Any, *, allow_objects: bool = False) -> str:
        """Return `value` as JSON, or raise `InvalidValue`. See `encode_described`."""
        try:
            return self._value_type.encode(value, _LABEL)
        except InvalidValue as error:
            try:
                if not _is_instance(value, self._described_hint):
                    raise
            except RecursionError:  # A cycle under a recursive alias.
                raise error from None
        return encode_described(value, _LABEL, allow_objects=allow_objects)

    def decode(self, text: str) -> Any:
        """Return the value that `encode` stored as `text`, or raise `InvalidValue`."""
        if not is_described(text):
            return self._value_type.decode(text, _LABEL)
        try:
            value = decode_described(text, _LABEL)
        except InvalidValue:
            # The function may have gained an annotation that names the class.
            with contextlib.suppress(InvalidValue):
                value = self._value_type.decode(get_plain_text(text), _LABEL)
                if not has_plain_types([value]):
                    return value
            raise
        if _is_instance(value, self._described_hint):
            return value
        return self._value_type.decode(get_plain_text(text), _LABEL)


_UNANNOTATED = ResultType(Any)


def decode_untyped_result(text: str | None) -> Any:
    """Decode the result of a call by name, for which no annotation is available."""
    return None if text is None else _UNANNOTATED.decode(text)


def _is_instance(value: Any, hint: Any) -> bool:
    """Return whether `value` certainly has the type `hint`. False for a hint with constraints."""
    if hint is Any or isinstance(hint, hints.Unresolved):
        return True
    cls, args = get_origin(hint) or hint, get_args(hint)
    if cls is Union:
        return any(_is_instance(value, arg) for arg in args)
    if (expanded := hints.expand(hint)) is not hint:
        return _is_instance(value, expanded)
    if hints.is_typed_dict(cls) and isinstance(value, dict):
        fields = hints.get_field_hints(hint) or {}
        return cls.__required_keys__ <= value.keys() <= fields.keys() and all(
            _is_instance(item, fields[name]) for name, item in value.items()
        )
    if not isinstance(cls, type) or not _is_subclass(type(value), cls):
        return False
    if not args:
        return type(value) is cls or cls is object or isinstance(value, abc.Collection)
    if cls is tuple and ... not in args:
        return len(value) == len(args) and all(map(_is_instance, value, args, strict=True))
    if isinstance(value, abc.Mapping) and len(args) == 2:
        return all(_is_instance(item, tuple[args]) for item in value.items())  # type: ignore[valid-type]
    return isinstance(value, abc.Collection) and all(_is_instance(item, args[0]) for item in value)


def _is_subclass(cls: type, base: type) -> bool:
    try:
        return issubclass(cls, base)
    except TypeError:  # A protocol, or a TypedDict.
        return False
