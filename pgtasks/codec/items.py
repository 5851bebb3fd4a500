"""The codec of one item of a batch handler."""

import inspect
from collections import abc
from types import NoneType
from typing import Any, Union, get_args, get_origin

from pgtasks.codec import hints
from pgtasks.codec.calls import Codec
from pgtasks.codec.decorators import get_call_parameters, get_signature
from pgtasks.codec.serializers import Serializer
from pgtasks.errors import InvalidOption

_LIST_TYPES = (list, object, abc.MutableSequence, abc.Sequence, abc.Collection, abc.Iterable)


class _Item:
    """Stands for the element type of the handler's parameter."""


class _Result:
    """Stands for the element type of the handler's return annotation."""


class ItemCodec(Codec):
    """Encodes `{"item": ...}` and one result, by the element types of a batch handler's lists."""

    def __init__(
        self, function: abc.Callable[..., Any], serializer: Serializer | None = None
    ) -> None:
        def handle_item(item: _Item) -> _Result:
            raise NotImplementedError

        handle_item.__name__ = getattr(function, "__name__", type(function).__name__)
        super().__init__(handle_item, serializer)
        self._handler = function
        self._parameter = _find_items_parameter(function)
        if not all(map(_may_be_list, hints.get_members(self._resolve_items()))):
            raise InvalidOption(
                f"a batch handler receives a list, so annotate {self._parameter.name} of "
                f"{handle_item.__name__} as list[...], not as {self._resolve_items()!r}"
            )

    def _resolve_items(self) -> Any:
        hint = hints.resolve(self._parameter.annotation, self._handler)
        return Any if isinstance(hint, hints.Unresolved) else hint

    def _resolve(self, annotation: Any) -> Any:
        is_item = annotation is _Item
        declared = get_signature(self._handler).return_annotation
        hint = hints.resolve(self._parameter.annotation if is_item else declared, self._handler)
        if isinstance(hint, hints.Unresolved):
            return hint
        if get_origin(hint) in (abc.Awaitable, abc.Coroutine):
            hint = (Any, *get_args(hint))[-1]
        lists = [member for member in hints.get_members(hint) if member not in (None, NoneType)]
        elements = [(*get_args(member), Any)[0] for member in lists]
        if not is_item:
            elements = [member for element in elements for member in _remove_exceptions(element)]
        return Union[tuple(elements)] if elements else Any  # noqa: UP007


def _find_items_parameter(function: abc.Callable[..., Any]) -> inspect.Parameter:
    parameters = get_call_parameters(function)[0]
    others = (p for p in parameters[1:] if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    if (
        not parameters
        or parameters[0].kind > inspect.Parameter.VAR_POSITIONAL
        or any(parameter.default is parameter.empty for parameter in others)
    ):
        raise InvalidOption(
            "a batch handler takes one positional parameter, the list of items, not "
            f"({', '.join(p.name for p in parameters)}): put other values in each item"
        )
    return parameters[0]


def _may_be_list(hint: Any) -> bool:
    cls = get_origin(hint) or hint
    return cls is Any or not isinstance(cls, type) or cls in (NoneType, *_LIST_TYPES)


def _remove_exceptions(hint: Any) -> list[Any]:
    """Return the union members of `hint` that can be a stored result."""
    if get_origin(expanded := hints.expand(hint)) is Union:
        return [member for arg in get_args(expanded) for member in _remove_exceptions(arg)]
    return [] if isinstance(expanded, type) and issubclass(expanded, BaseException) else [hint]
