"""Reads annotations: resolves deferred names, and expands aliases and type parameters."""

import annotationlib
import contextlib
import functools
import inspect
import sys
import typing
from collections.abc import Iterable
from types import NoneType, SimpleNamespace
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec

from pgtasks.codec.objects import get_field_names, is_model
from pgtasks.codec.wire import PLAIN

_QUALIFIERS = (typing.Required, typing.NotRequired, typing.ReadOnly, typing.Final)


class Unresolved(typing.NamedTuple):
    """An annotation that names something absent at run time. Its values must be plain JSON."""

    reason: str


def resolve(annotation: Any, function: Any) -> Any:
    """Evaluate one annotation of `function`. Return `Unresolved` if the evaluation fails."""
    if annotation is inspect.Parameter.empty:
        return Any
    function = inspect.unwrap(function)
    while isinstance(function, functools.partial):
        function = inspect.unwrap(function.func)
    if not inspect.isroutine(function):
        function = inspect.unwrap(type(function).__call__)
    local = _get_type_parameters(function)
    for index, cell in enumerate(getattr(function, "__closure__", None) or ()):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            local[function.__code__.co_freevars[index]] = cell.cell_contents
    return evaluate(annotation, getattr(function, "__globals__", {}), local)


def evaluate(annotation: Any, scope: dict[str, Any], local: dict[str, Any]) -> Any:
    """Evaluate the deferred names in `annotation`. Return `Unresolved` if that fails."""
    holder = SimpleNamespace(__annotations__={"it": annotation})
    try:
        return typing.get_type_hints(holder, scope, local, include_extras=True)["it"]
    except Exception as error:
        return Unresolved(str(error))


def is_alias(hint: Any) -> bool:
    """Return whether `hint` is a `type` alias, with or without type arguments."""
    # typing_extensions may define its own class.
    return type(get_origin(hint) or hint).__name__ == "TypeAliasType"


def is_typed_dict(cls: Any) -> bool:
    """Return whether `cls` is a `TypedDict` of typing or of typing_extensions."""
    return isinstance(cls, type) and hasattr(cls, "__required_keys__")


def expand(hint: Any) -> Any:
    """Return what an alias, `NewType`, type variable or qualifier stands for, or else `hint`."""
    if is_alias(hint):
        alias = get_origin(hint) or hint
        try:
            value = _evaluate_member(alias.__value__, alias)
        except Exception:  # It names something absent at run time.
            return Any
        return _substitute(value, _bind_type_arguments(hint))
    if isinstance(hint, typing.NewType):
        return hint.__supertype__
    if isinstance(hint, typing.TypeVar):
        try:
            return _evaluate_member(hint.__bound__ or Union[hint.__constraints__ or Any], hint)  # noqa: UP007
        except Exception:
            return Any
    if get_origin(hint) in _QUALIFIERS:
        return get_args(hint)[0]
    return NoneType if hint is None else str if hint is typing.LiteralString else hint


def get_members(hint: Any, expanding: tuple[Any, ...] = ()) -> list[Any]:
    """Return the union members of `hint`, with aliases and wrappers removed."""
    origin = get_origin(hint)
    if origin is Union:
        return [member for arg in get_args(hint) for member in get_members(arg, expanding)]
    if origin is Annotated:
        return get_members(get_args(hint)[0], expanding)
    if (expanded := expand(hint)) is hint:
        return [hint]
    return [] if hint in expanding else get_members(expanded, (*expanding, hint))


def get_field_hints(hint: Any) -> dict[str, Any] | None:
    """Return the annotations of the fields of a class, or None if it has no declared fields.

    Type arguments are applied, and an annotation that does not resolve is `Any`.
    """
    cls = get_origin(hint) or hint
    if not isinstance(cls, type) or (fields := _get_class_hints(cls)) is None:
        return None
    arguments = _bind_type_arguments(hint)
    return {k: _substitute(v, arguments) for k, v in fields.items()} if arguments else fields


@functools.lru_cache(maxsize=1024)
def _get_class_hints(cls: Any) -> dict[str, Any] | None:
    if is_model(cls):
        return {name: field.annotation for name, field in cls.model_fields.items()}
    names: Iterable[str] | None = get_field_names(cls)
    if issubclass(cls, tuple):
        names = getattr(cls, "_fields", None)
    if names is None and not is_typed_dict(cls):
        return None
    declared: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        for parent in vars(base).get("__orig_bases__", ()):
            arguments = _bind_type_arguments(parent)
            declared = {name: _substitute(hint, arguments) for name, hint in declared.items()}
        annotations = annotationlib.get_annotations(base, format=annotationlib.Format.FORWARDREF)
        declared |= {name: _evaluate_member(hint, base) for name, hint in annotations.items()}
    return declared if names is None else {name: declared.get(name, Any) for name in names}


def _evaluate_member(annotation: Any, owner: Any) -> Any:
    """Evaluate an annotation in the class, alias or type variable `owner`, or return `Any`."""
    scope = getattr(sys.modules.get(owner.__module__), "__dict__", {})
    # A global takes precedence over a field's default of the same name, as in `date: "date"`.
    members = vars(owner) if isinstance(owner, type) else {}
    local = {name: member for name, member in members.items() if name not in scope}
    hint = evaluate(
        annotation, scope, local | {owner.__name__: owner} | _get_type_parameters(owner)
    )
    return Any if isinstance(hint, Unresolved) else hint


def _get_type_parameters(owner: Any) -> dict[str, Any]:
    return {parameter.__name__: parameter for parameter in getattr(owner, "__type_params__", ())}


def _bind_type_arguments(hint: Any) -> dict[Any, Any]:
    parameters = getattr(get_origin(hint), "__parameters__", ())
    if not isinstance(parameters, tuple):
        return {}
    return dict(zip(parameters, get_args(hint), strict=False))


def _substitute(hint: Any, arguments: dict[Any, Any]) -> Any:
    if isinstance(hint, typing.TypeVar):
        return arguments.get(hint, hint)
    if arguments and get_origin(hint) and (parameters := getattr(hint, "__parameters__", ())):
        return hint[tuple(arguments.get(parameter, parameter) for parameter in parameters)]
    return hint


def is_plain(hint: Any) -> bool:
    """Return whether `hint` contains only JSON's native types."""
    origin = get_origin(hint)
    if origin in (Union, list, dict):
        return all(map(is_plain, get_args(hint)))
    return origin is Literal or hint is Any or (isinstance(hint, type) and hint in PLAIN)


def describe(hint: Any) -> str:
    """Return `hint` as text for an error message."""
    text = hint.__name__ if isinstance(hint, type) else str(hint).replace("typing.", "")
    return text if len(text) <= 120 else f"{text[:120]}..."


def make_optional(hint: Any) -> Any:
    """Return `hint | None`, unless `hint` is `Any` or unresolved."""
    return hint if hint is Any or isinstance(hint, Unresolved) else Union[hint, NoneType]  # noqa: UP007


def get_constraints(hint: Any) -> list[msgspec.Meta]:
    """Return msgspec's metadata in the `Annotated` type `hint`."""
    return [item for item in hint.__metadata__ if isinstance(item, msgspec.Meta)]
