"""`Depends`: the default of a parameter that the worker supplies, and that is never stored."""

import inspect
from collections.abc import AsyncIterator, Callable, Coroutine, Hashable, Iterable, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncContextDecorator,
    ContextDecorator,
)
from inspect import Parameter
from typing import Any, Literal, overload

from pgtasks.errors import InvalidOption

type Scope = Literal["task", "worker"]
type Manager[T] = AbstractAsyncContextManager[T] | AbstractContextManager[T]

MANAGER_TYPES = (AbstractAsyncContextManager, AbstractContextManager)


class Dependency:
    """What `Depends` returns at run time."""

    __slots__ = ("provider", "scope")

    def __init__(self, provider: Any, scope: Scope) -> None:
        self.provider = provider
        self.scope = scope

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in self.__slots__:
            raise AttributeError(name)
        raise AttributeError(
            f"{self!r} has no attribute {name!r}: a direct call injects nothing, so pass this "
            "argument, or enqueue the task and use pgtasks.testing.drain"
        )

    def __repr__(self) -> str:
        return f"Depends({get_provider_name(self.provider)})"


@overload
def Depends[T](provider: type[T], scope: Scope = "task") -> T: ...
@overload
def Depends[T](provider: Callable[..., AsyncIterator[T]], scope: Scope = "task") -> T: ...
@overload
def Depends[T](provider: Callable[..., Iterator[T]], scope: Scope = "task") -> T: ...
@overload
def Depends[T](provider: Callable[..., Coroutine[Any, Any, T]], scope: Scope = "task") -> T: ...
@overload
def Depends[T](provider: Callable[..., Manager[T]] | Manager[T], scope: Scope = "task") -> T: ...
@overload
def Depends[T](provider: Callable[..., T], scope: Scope = "task") -> T: ...
def Depends(provider: Any = None, scope: Scope = "task") -> Any:
    """Mark a parameter of a handler or a provider as injected: `session=Depends(get_session)`.

    Args:
        provider: A function, a generator function that yields once, or a context manager, sync or
            async. Its own parameters may have `Depends` defaults.
        scope: "task" resolves the provider once for each delivery, and exits it before the outcome
            is decided. "worker" resolves it on first use, once for each process.

    Raises:
        InvalidOption: `provider` is missing or unsuitable, or `scope` is unknown.
    """
    if scope not in ("task", "worker"):
        raise InvalidOption(f"Depends: scope must be 'task' or 'worker', not {scope!r:.80}")
    return Dependency(validate_provider(provider, "the provider of Depends"), scope)


def validate_provider(provider: object, field_name: str) -> object:
    """Return `provider`. Raise `InvalidOption` unless it can be resolved more than once."""
    is_used_once = isinstance(provider, ContextDecorator | AsyncContextDecorator) and hasattr(
        provider, "gen"
    )
    is_provider = callable(provider) or isinstance(provider, MANAGER_TYPES)
    if is_used_once or not (is_provider and isinstance(provider, Hashable)):
        raise InvalidOption(
            f"{field_name} must be a hashable function or a reusable context manager, not "
            f"{provider!r:.80}: pass a function without calling it, as in Depends(get_session)"
        )
    return provider


def get_provider_name(provider: object) -> str:
    """Return the name of `provider` for a message. Its `repr` could contain a password."""
    return getattr(provider, "__qualname__", None) or type(provider).__qualname__


def remove_injected(parameters: Iterable[Parameter]) -> list[Parameter]:
    """Return the parameters that a caller passes. Those after an injected one are keyword-only."""
    passed, follows_injected = [], False
    for parameter in parameters:
        if type(parameter.default) is Dependency:
            follows_injected = True
        elif follows_injected and parameter.kind is Parameter.POSITIONAL_OR_KEYWORD:
            passed.append(parameter.replace(kind=Parameter.KEYWORD_ONLY))
        else:
            passed.append(parameter)
    return passed


def find_dependencies(function: object, parameters: list[Parameter]) -> dict[str, Dependency]:
    """Return the injected `parameters` of `function`. Raise `InvalidOption` for a misplaced one."""
    has_var_positional = any(p.kind is Parameter.VAR_POSITIONAL for p in parameters)
    for parameter in parameters:
        markers = inspect.getattr_static(parameter.annotation, "__metadata__", ())
        if isinstance(markers, tuple) and any(type(marker) is Dependency for marker in markers):
            fix = "Depends must be its default, not part of Annotated[...]"
        elif type(parameter.default) is not Dependency:
            continue
        elif parameter.kind < Parameter.POSITIONAL_OR_KEYWORD + has_var_positional:
            fix = "it is injected by keyword, so declare it after `/` and after `*args`"
        else:
            continue
        raise InvalidOption(f"parameter {parameter.name} of {get_provider_name(function)}: {fix}")
    return {p.name: p.default for p in parameters if type(p.default) is Dependency}
