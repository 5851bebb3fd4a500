"""Builds the decoder of an annotation.

msgspec decodes what it supports. Each other part of the annotation is replaced by a placeholder
class, whose reader converts plain JSON to the part's type.
"""

import contextlib
import functools
import re
import typing
from collections import Counter, OrderedDict, abc, defaultdict, deque
from enum import Enum
from pathlib import PurePath
from types import NoneType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec

from pgtasks.codec import hints
from pgtasks.codec.objects import build_instance, is_model
from pgtasks.codec.pydantic_types import (
    build_adapter,
    has_own_json_form,
    is_pydantic_type,
    run_validator,
)
from pgtasks.codec.wire import TEXT_TYPES, dump, load

type Reader = abc.Callable[[Any], Any]

_MAPPINGS = (dict, frozendict, abc.Mapping, abc.MutableMapping)
_CONTAINERS = (
    *(list, tuple, set, frozenset, *_MAPPINGS),
    *(abc.Collection, abc.Sequence, abc.MutableSequence, abc.Set, abc.MutableSet),
)
_CONVERTED_CONTAINERS = (abc.Iterable, deque, OrderedDict, defaultdict, Counter)


class _Placeholder(type):
    """Replaces an annotation that msgspec does not support, and decodes its values with `read`."""

    read: Reader

    def __instancecheck__(cls, instance: object) -> bool:
        return True


def build_decoder(hint: Any) -> abc.Callable[[str | bytes], Any]:
    """Return a function that decodes JSON as `hint`, which is a result of `make_decodable`."""
    return msgspec.json.Decoder(hint, dec_hook=_decode_custom).decode


def make_decodable(hint: Any) -> Any:
    """Return an equivalent of `hint` that msgspec accepts. An unsupported type fails on use."""
    return _HintConverter().convert(hint)


def has_pydantic_types(hint: Any) -> bool:
    """Return whether `hint` contains a type or a constraint of pydantic, other than a model."""
    return any(is_pydantic_type(part) and not is_model(part) for part in _iter_parts(hint, []))


class _HintConverter:
    """Converts one annotation. Readers are built on first use, so a recursive type is finite."""

    def __init__(self) -> None:
        # A list, because `Annotated` metadata may be unhashable.
        self._placeholders: list[tuple[Any, _Placeholder]] = []

    def convert(self, hint: Any) -> Any:
        origin, args = get_origin(hint), get_args(hint)
        with contextlib.suppress(Exception):  # The placeholder reports the error for each value.
            if all(map(_is_supported, _iter_parts(hint, []))) and _is_accepted(hint):
                return hint
            if origin is Union:
                converted = Union[tuple(map(self.convert, args))]  # type: ignore[valid-type]  # noqa: UP007
            elif origin in _MAPPINGS:
                converted = origin[self._convert_key(args[0]), self.convert(args[1])]
            elif origin in _CONTAINERS:
                converted = origin[tuple(arg if arg is ... else self.convert(arg) for arg in args)]
            elif origin is Annotated and not is_pydantic_type(hint):
                converted = Annotated[self.convert(args[0]), ..., *hints.get_constraints(hint)]
            else:
                return self._get_placeholder(hint)
            if _is_accepted(converted):
                return converted
        return self._get_placeholder(hint)

    def _convert_key(self, hint: Any) -> Any:
        if hint is not bool and self.convert(hint) is hint and get_origin(hint) is not Union:
            return hint
        return _create_placeholder(functools.partial(_read_key, self._build_reader(hint)))

    def _get_placeholder(self, hint: Any) -> _Placeholder:
        for known_hint, placeholder in self._placeholders:
            if known_hint == hint:
                return placeholder
        get_reader = functools.cache(lambda: self._build_custom_reader(hint))
        placeholder = _create_placeholder(lambda value: get_reader()(value))
        self._placeholders.append((hint, placeholder))
        return placeholder

    def _build_reader(self, hint: Any) -> Reader:
        converted = self.convert(hint)
        if isinstance(converted, _Placeholder):
            return converted.read
        decode = build_decoder(converted)
        return lambda value: decode(dump(value))

    def _build_custom_reader(self, hint: Any) -> Reader:
        """Return the reader of an annotation that msgspec cannot decode at its top level."""
        cls, args = get_origin(hint) or hint, get_args(hint)
        if is_pydantic_type(hint):
            return self._build_pydantic_reader(hint)
        if (expanded := hints.expand(hint)) is not hint:
            return self._build_reader(expanded)
        if cls is Annotated and not hints.get_constraints(hint):
            return self._build_reader(args[0])
        if cls is Union:
            return functools.partial(_read_union, hint, list(map(self._build_reader, args)))
        if cls is Literal or (isinstance(cls, type) and issubclass(cls, Enum)):
            members: Any = args or cls
            choices = [(load(dump(member)), member) for member in members]
            return functools.partial(_read_choice, choices)
        if cls in _CONVERTED_CONTAINERS:
            return self._build_container_reader(cls, *args)
        if (fields := hints.get_field_hints(hint)) is not None:
            # A Literal may be the tag of a union. Reading it first rejects other members early.
            names = sorted(fields, key=lambda name: get_origin(fields[name]) is not Literal)
            readers = {name: self._build_reader(fields[name]) for name in names}
            return functools.partial(_read_object, cls, readers)
        raise TypeError(f"{hints.describe(hint)} cannot be decoded from JSON")

    def _build_pydantic_reader(self, hint: Any) -> Reader:
        if get_origin(hint) is Annotated:
            base = get_args(hint)[0]
            # The items and fields of `base` are checked by their own readers.
            outer: Any = get_origin(base) if get_origin(base) in _CONTAINERS else base
            if hints.is_alias(base) or not (is_model(base) or hints.get_field_hints(base) is None):
                outer = Any
            with contextlib.suppress(Exception):  # Some metadata needs the complete type.
                validator = build_adapter(Annotated[outer, *hint.__metadata__])
                if has_own_json_form(build_adapter(outer)) or not has_own_json_form(validator):
                    # Constraints keep msgspec's stored form, which for bytes is not pydantic's.
                    read = self._build_reader(Annotated[base, ..., *hints.get_constraints(hint)])
                    return lambda value: run_validator(validator.validate_python, read(value))
        adapter = build_adapter(hint)
        return lambda value: run_validator(adapter.validate_json, dump(value))

    def _build_container_reader(self, cls: Any, first: Any = Any, second: Any = Any) -> Reader:
        if cls in (abc.Iterable, deque):
            read = self._build_reader(list[first])
            return read if cls is abc.Iterable else lambda value: deque(read(value))
        read = self._build_reader(dict[first, second])
        if cls is defaultdict:
            return lambda value: defaultdict(get_origin(second) or second, read(value))
        return lambda value: cls(read(value))


def _create_placeholder(read: Reader) -> _Placeholder:
    return _Placeholder("Custom", (), {"read": staticmethod(read)})


def _iter_parts(hint: Any, visited: list[Any]) -> abc.Iterator[Any]:
    """Yield `hint` and the annotations inside it. An alias or class is expanded once."""
    yield hint
    origin, args = get_origin(hint), get_args(hint)
    if origin is Literal or is_model(hint):
        return
    parts = list(args[:1] if origin is Annotated else args)
    if (cls := origin or hint) not in visited:
        if (expanded := hints.expand(hint)) is not hint:
            parts.append(expanded)
        elif fields := hints.get_field_hints(hint):
            parts += fields.values()
        if len(parts) > len(args):
            visited.append(cls)
    for part in parts:
        yield from _iter_parts(part, visited)


def _is_supported(part: Any) -> bool:
    """Return false for a part that msgspec would accept but not decode or check as it should."""
    cls, args = get_origin(part) or part, get_args(part)
    if is_pydantic_type(part):
        return is_model(part)
    if hints.is_alias(part):  # msgspec cannot expand a recursive alias.
        inner_parts = _iter_parts(hints.expand(part), [cls])
        return not args and not any((get_origin(inner) or inner) is cls for inner in inner_parts)
    if cls is Literal:
        return all(type(arg) in (str, int, bool, NoneType) for arg in args)
    if cls in _MAPPINGS and args:
        return args[0] is not bool and get_origin(args[0]) is not Union
    return cls not in (typing.ReadOnly, *_CONVERTED_CONTAINERS)


def _is_accepted(hint: Any) -> bool:
    try:
        build_decoder(hint)
    except Exception:
        return False
    return True


def _decode_custom(hint: Any, value: Any) -> Any:
    if isinstance(hint, _Placeholder):
        return hint.read(value)
    if is_model(hint):
        return run_validator(hint.model_validate_json, dump(value), hint.__name__)
    cls = get_origin(hint) or hint
    if isinstance(value, cls):
        return value
    if isinstance(value, str) and cls is re.Pattern:
        return re.compile(value)
    is_text = isinstance(value, str) and issubclass(cls, (PurePath, *TEXT_TYPES))
    if is_text or (type(value) in (str, int, float) and issubclass(cls, type(value))):
        try:
            return cls(value)
        except Exception:  # Its message may quote the value.
            raise ValueError(f"Expected `{hints.describe(hint)}`") from None
    raise TypeError(f"{hints.describe(hint)} has no JSON form")


def _read_key(read: Reader, key: str) -> Any:
    """JSON keys are strings, so a number or a boolean is stored as its text."""
    try:
        return read(key)
    except ValueError, TypeError:
        return read(load(key))


def _read_choice(choices: list[tuple[Any, Any]], value: Any) -> Any:
    for plain, choice in choices:
        if plain == value and isinstance(plain, bool) == isinstance(value, bool):
            return choice
    raise ValueError("not one of the allowed values")


def _read_union(hint: Any, readers: list[Reader], value: Any) -> Any:
    """Decode `value` as the first matching member. The sender has verified the round trip."""
    candidates = []
    for read in readers:
        with contextlib.suppress(ValueError, TypeError):
            candidates.append(read(value))
    if not candidates:
        raise ValueError(f"Expected `{hints.describe(hint)}`")
    if len(candidates) > 1:
        # Decoding ignores unknown fields, so prefer a member that keeps them all.
        data = dump(value)
        for candidate in candidates:
            with contextlib.suppress(TypeError):
                if dump(candidate) == data:
                    return candidate
    return candidates[0]


def _read_object(cls: Any, readers: dict[str, Reader], value: Any) -> Any:
    stored, fields = _get_stored_fields(cls, value), {}
    for name, read in readers.items():
        if name in stored:
            try:
                fields[name] = read(stored[name])
            except (ValueError, TypeError) as error:
                raise ValueError(f"{error} - at `$.{name}`") from None
    if not hints.is_typed_dict(cls):
        return build_instance(cls, fields)
    if missing := cls.__required_keys__ - fields.keys():
        raise ValueError(f"Object missing required field `{min(missing)}`")
    return {name: fields[name] for name in stored if name in fields}


def _get_stored_fields(cls: Any, value: Any) -> Any:
    """Return the fields in the plain JSON `value` of an instance of `cls`, by attribute name."""
    config = getattr(cls, "__struct_config__", None)
    is_array = config.array_like if config else issubclass(cls, tuple)
    if not isinstance(value, list if is_array else dict):
        raise ValueError(f"Expected `{'array' if is_array else 'object'}`")
    if config is None:
        return dict(zip(cls._fields, value, strict=False)) if is_array else value
    names = dict(zip(cls.__struct_encode_fields__, cls.__struct_fields__, strict=True))
    if is_array:
        keys = [config.tag_field, *names] if config.tag_field else names
        value = dict(zip(keys, value, strict=False))
    if value.get(config.tag_field, config.tag) != config.tag:
        raise ValueError(f"Expected the tag of `{cls.__name__}`")
    return {name: value[key] for key, name in names.items() if key in value}
