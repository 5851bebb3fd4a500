"""The codec of one function: its arguments and its result."""

import contextlib
import re
import typing
from collections import abc
from functools import cached_property
from typing import Any, get_args, get_origin

import msgspec
from msgspec import UNSET, to_builtins
from msgspec.structs import astuple

from pgtasks.codec import hints, zones
from pgtasks.codec.canonical import canonicalize_json, canonicalize_value
from pgtasks.codec.decoders import build_decoder
from pgtasks.codec.decorators import get_call_parameters, get_signature
from pgtasks.codec.results import ResultType
from pgtasks.codec.serializers import Serializer, canonicalize_serialized, deserialize, serialize
from pgtasks.codec.signatures import Args, Kwargs, Signature
from pgtasks.codec.values import ValueType, create_decode_error, encode_json, join_arguments
from pgtasks.codec.wire import MAX_PAYLOAD, SCALARS, dump_builtin, has_nul, has_plain_types
from pgtasks.errors import InvalidValue

_split_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
# A decorator can tell positional arguments from keywords, so the stored arguments of a decorated
# function record how many were positional: as that many spaces, after a tab that follows the "{".
# A `json` column preserves whitespace and every parser ignores it, so the object gains no key.
_CALL_SHAPE = re.compile(r"\{\t( *)")


def _add_call_shape(text: str, args: Args) -> str:
    return "{\t" + " " * len(args) + text[1:]


class _ArgumentStruct:
    """A signature as a struct, so that binding, checking and decoding all happen in C."""

    def __init__(self, signature: Signature, types: dict[str, ValueType]) -> None:
        def build_fields(names: abc.Iterable[str]) -> list[Any]:
            return [
                (name, types[name].hint, msgspec.NODEFAULT if name in signature.required else UNSET)
                for name in names
            ]

        keyword_only = [name for name in signature.parameters if name not in signature.positional]
        base = msgspec.defstruct("Keywords", build_fields(keyword_only), kw_only=True)
        self.bind = msgspec.defstruct(
            "Arguments",
            build_fields(signature.positional),
            bases=(base,),
            forbid_unknown_fields=True,
        )
        self.decode = build_decoder(self.bind)
        declared = [value_type.hint for value_type in types.values()]
        self.is_plain = all(map(hints.is_plain, declared))
        self.is_scalar = self.is_plain and all(
            member in SCALARS for hint in declared for member in hints.get_members(hint)
        )
        self.is_positional = signature.prefers_positional
        self.is_decorated = signature.is_decorated
        self.has_no_keyword_only = not keyword_only


class Codec:
    """Encodes and decodes the arguments and result of `function`, or raises `InvalidValue`.

    Annotations are resolved on first use, when their forward references have been defined.
    """

    def __init__(
        self, function: abc.Callable[..., Any], serializer: Serializer | None = None
    ) -> None:
        self._function = function
        self._serializer = serializer

    @cached_property
    def parameters(self) -> tuple[str, ...]:
        """The names of the parameters that a caller passes."""
        return tuple(parameter.name for parameter in get_call_parameters(self._function)[0])

    def encode_args(self, args: Args, kwargs: Kwargs) -> str:
        """Return a JSON object of the passed arguments, keyed by parameter name."""
        struct = self._struct
        # The struct does not keep the order of keywords, which a decorator can see.
        if struct is not None and struct.is_plain and not (struct.is_decorated and kwargs):
            try:
                sent = struct.bind(*args, **kwargs)
                data = dump_builtin(sent)
                if (
                    len(data) <= MAX_PAYLOAD
                    and struct.decode(data) == sent
                    and (struct.is_scalar or has_plain_types((*args, *kwargs.values())))
                    and not has_nul(text := data.decode())
                ):
                    return _add_call_shape(text, args) if struct.is_decorated else text
            except Exception:
                pass  # The general path accepts more, and explains what it rejects.
        named = self._signature.bind_by_name(args, kwargs)
        if self._serializer is not None:
            text = serialize(self._serializer, named, "arguments")
        else:
            text = join_arguments(
                {k: self._get_type(k).encode(item, f"argument {k}") for k, item in named.items()}
            )
        return _add_call_shape(text, args) if self._signature.is_decorated else text

    def decode_args(self, text: str) -> tuple[Args, Kwargs]:
        """Return the arguments for `function(*args, **kwargs)`."""
        struct = self._struct
        if struct is not None and struct.is_decorated and (shape := _CALL_SHAPE.match(text)):
            with contextlib.suppress(Exception):  # The general path explains what it rejects.
                values, count = astuple(struct.decode(text)), len(shape[1])
                is_present = [item is not UNSET for item in values]
                if (
                    struct.has_no_keyword_only
                    and all(is_present[:count])
                    and sum(is_present) == count
                ):
                    return values[:count], {}
        elif struct is not None:
            try:
                received = struct.decode(text)
            except Exception as error:
                if not zones.has_tags(text.encode()):
                    raise create_decode_error("arguments", error) from None
                _, named = self._signature.split_arguments(self._decode_named(text))
                received = struct.bind(**named)
            if struct.is_positional:
                return astuple(received), {}
            if struct.is_scalar:
                return (), to_builtins(received)
            pairs = zip(received.__struct_fields__, astuple(received), strict=True)
            return (), {name: item for name, item in pairs if item is not UNSET}
        signature, positional_count = self._signature, 0
        if self._serializer is not None:
            named = deserialize(self._serializer, text, "arguments")
        else:
            named = self._decode_named(text)
            positional_count = len(signature.positional) if signature.prefers_positional else 0
        if shape := _CALL_SHAPE.match(text):
            positional_count = len(shape[1])
        return signature.split_arguments(named, positional_count)

    def decode_passed_args(self, text: str) -> Kwargs:
        """Return the arguments in `text` by parameter name, without defaults."""
        return self._signature.bind_by_name(*self.decode_args(text))

    def get_named_arguments(self, args: Args, kwargs: Kwargs) -> Kwargs:
        """Return the arguments by parameter name, including defaults."""
        return self._signature.defaults | self._signature.bind_by_name(args, kwargs)

    def canonicalize_args(self, args: Args, kwargs: Kwargs) -> str:
        """Return JSON that is identical for equal calls, in any process.

        An argument equal to its default is omitted, so a new optional parameter changes no key.
        """
        defaults = self._signature.defaults
        passed = {
            name: item
            for name, item in sorted(self._signature.bind_by_name(args, kwargs).items())
            if item is not defaults.get(name, UNSET)
        }
        serialized = {name: self._canonicalize(name, item) for name, item in passed.items()}
        omitted = self._canonical_defaults
        return join_arguments({k: text for k, text in serialized.items() if text != omitted.get(k)})

    def resolve_result_type(self) -> None:
        """Read the return annotation now, so that an error in it precedes the function's call."""
        _ = self._result

    def encode_result(self, value: Any, *, allow_objects: bool = False) -> str | None:
        """Return `value` as JSON from which `decode_result` returns an equal value, or None.

        With `allow_objects`, an instance of a class that no annotation names is stored too, and
        `decode_result` raises for it.
        """
        if value is None:
            return None
        if self._serializer is not None:
            return serialize(self._serializer, value, "result")
        return self._result.encode(value, allow_objects=allow_objects)

    def decode_result(self, text: str | None) -> Any:
        """Return the value that `encode_result` stored as `text`."""
        if text is None:
            return None
        if self._serializer is not None:
            return deserialize(self._serializer, text, "result")
        return self._result.decode(text)

    def _decode_named(self, text: str) -> Kwargs:
        try:
            parts = _split_object(text)
        except (ValueError, RecursionError) as error:
            raise create_decode_error("arguments", error) from None
        return {
            name: self._get_type(name).decode(bytes(raw), f"argument {name}")
            for name, raw in parts.items()
        }

    def _canonicalize(self, name: str, value: Any) -> str:
        """Serialize `value` after a round trip, so that 1 and 1.0 are the same float."""
        label = f"argument {name}"
        if self._serializer is not None:
            with contextlib.suppress(InvalidValue):
                return canonicalize_json(encode_json(value, label))
            return canonicalize_serialized(self._serializer, value, label)
        value_type = self._get_type(name)
        text = value_type.encode(value, label)
        try:
            return canonicalize_value(value_type.decode(text, label))
        except TypeError:  # Only its annotation defines the JSON form of this value.
            return canonicalize_json(text)

    @cached_property
    def _canonical_defaults(self) -> dict[str, str]:
        serialized = {}
        for name, default in self._signature.defaults.items():
            with contextlib.suppress(InvalidValue):  # A sentinel, which no stored value equals.
                serialized[name] = self._canonicalize(name, default)
        return serialized

    def _get_type(self, name: str) -> ValueType:
        return self._types.get(name) or self._extras

    @cached_property
    def _signature(self) -> Signature:
        return Signature(self._function)

    @cached_property
    def _struct(self) -> _ArgumentStruct | None:
        signature = self._signature
        if self._serializer is None and signature.is_regular and not signature.is_modified:
            return _ArgumentStruct(signature, self._types)
        return None

    @cached_property
    def _types(self) -> dict[str, ValueType]:
        types = {}
        if extras := self._signature.extras:
            hint = hints.resolve(extras.annotation, self._function)
            if get_origin(hint) is typing.Unpack:
                fields = hints.get_field_hints(get_args(hint)[0]) or {}
                types = {name: ValueType(hints.expand(field)) for name, field in fields.items()}
        for name, parameter in self._signature.parameters.items():
            hint = self._resolve(parameter.annotation)
            if parameter.kind is parameter.VAR_POSITIONAL:
                hint = tuple[Any if isinstance(hint, hints.Unresolved) else hint, ...]  # type: ignore
            elif parameter.default is None:
                hint = hints.make_optional(hint)
            types[name] = ValueType(hint)
        return types

    @cached_property
    def _extras(self) -> ValueType:
        extras = self._signature.extras
        return ValueType(self._resolve(extras.annotation) if extras else Any)

    @cached_property
    def _result(self) -> ResultType:
        if isinstance(self._function, type):
            return ResultType(self._function)
        hint = self._resolve(get_signature(self._function).return_annotation)
        if get_origin(hint) in (abc.Awaitable, abc.Coroutine):
            hint = (Any, *get_args(hint))[-1]
        return ResultType(hint, is_binding=not hasattr(self._function, "__wrapped__"))

    def _resolve(self, annotation: Any) -> Any:
        hint = hints.resolve(annotation, self._function)
        forwarded = isinstance(hint, typing.ParamSpecArgs | typing.ParamSpecKwargs)
        return Any if forwarded or get_origin(hint) is typing.Unpack else hint
