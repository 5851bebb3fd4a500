"""Converts between `(args, kwargs)` and one dict keyed by parameter name."""

import inspect
import itertools
from collections.abc import Callable, Iterable
from inspect import Parameter
from typing import Any

from pgtasks.codec.decorators import get_all_parameters, get_signature
from pgtasks.codec.injection import remove_injected
from pgtasks.errors import InvalidValue

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class Signature:
    """A function's parameters. `*args` is stored under its name, and `**kwargs` as extra keys."""

    def __init__(self, function: Callable[..., Any]) -> None:
        all_params, self._is_exact = get_all_parameters(function)
        params = remove_injected(all_params)
        self._injected_names = {p.name for p in all_params} - {p.name for p in params}
        self._name = getattr(function, "__name__", type(function).__name__)
        self._declared = params
        self.is_decorated = hasattr(function, "__wrapped__")
        self.extras = next((p for p in params if p.kind is p.VAR_KEYWORD), None)
        if not (self._is_exact or self.extras):
            self.extras = Parameter("_kwargs", Parameter.VAR_KEYWORD)
            params = [*params, self.extras]
        self._signature = _build_signature(params)
        self.parameters = {p.name: p for p in params if p is not self.extras}
        self.defaults = {p.name: p.default for p in params if p.default is not p.empty}
        self._var_positional = next((p.name for p in params if p.kind is p.VAR_POSITIONAL), None)
        if self._var_positional:
            self.defaults[self._var_positional] = ()
        self.required = self.parameters.keys() - self.defaults if self._is_exact else set()
        self.positional = [p.name for p in params if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self._min_positional_count = max(
            (index + 1 for index, p in enumerate(params) if p.kind is p.POSITIONAL_ONLY), default=0
        )
        self.is_regular = not (self.extras or self._var_positional or self._min_positional_count)
        inner = remove_injected(get_signature(function).parameters.values())
        # Whether a decorator supplies, adds or redeclares a parameter.
        self.is_modified = [(p.name, p.kind, p.default is p.empty) for p in params] != [
            (p.name, p.kind, p.default is p.empty) for p in inner
        ]
        # Whether a call that does not say how it was made passes its arguments by position.
        self.prefers_positional = all(
            p.kind is p.POSITIONAL_OR_KEYWORD and p.default is p.empty for p in inner
        )

    def bind_by_name(self, args: Args, kwargs: Kwargs) -> Kwargs:
        """Return the passed arguments by name. Raise `InvalidValue` if they do not match."""
        if self.is_regular:
            named = dict(zip(self.positional, args, strict=False), **kwargs)
            complete = self.required <= named.keys() <= self.parameters.keys()
            if complete and len(named) == len(args) + len(kwargs):
                return named
        if injected := self._injected_names.intersection(kwargs):
            raise self._create_error(f"{min(injected)} is injected by Depends, and is not stored")
        bind = self._signature.bind if self._is_exact else self._signature.bind_partial
        try:
            named = dict(bind(*args, **kwargs).arguments)
        except TypeError as error:
            hint = " (options go in .using(...))" if "unexpected keyword" in str(error) else ""
            raise self._create_error(f"{error}{hint}") from None
        extras = named.pop(self.extras.name, {}) if self.extras else {}
        if conflicts := extras.keys() & self.parameters:
            raise self._create_error(f"the keyword {min(conflicts)!r} is also a parameter's name")
        if self.is_decorated:  # A wrapper sees the order of the keywords.
            return {name: item for name, item in named.items() if name not in kwargs} | kwargs
        return named | extras

    def split_arguments(self, named: Any, positional_count: int = 0) -> tuple[Args, Kwargs]:
        """Return `(args, kwargs)` for `named`: the inverse of `bind_by_name`.

        The first `positional_count` parameters are passed by position, as are those that must be.
        """
        if not isinstance(named, dict):
            raise self._create_error(f"the arguments are a {type(named).__name__}, not an object")
        if missing := self.required - named.keys():
            raise self._create_error(f"missing a required argument: {min(missing)!r}")
        if not self.extras and (unknown := named.keys() - self.parameters):
            raise self._create_error(f"got an unexpected argument {min(unknown)[:80]!r}")
        leading = self.positional
        if not (extra_args := named.pop(self._var_positional, ())):
            requested = list(itertools.takewhile(named.__contains__, leading[:positional_count]))
            required = leading[: self._min_positional_count]
            while required and required[-1] not in named:
                required.pop()
            leading = max(requested, required, key=len)
        return (*(named.pop(name, self.defaults.get(name)) for name in leading), *extra_args), named

    def _create_error(self, reason: str) -> InvalidValue:
        # Defaults stay out of the message, as they may be secrets.
        redacted = [
            p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else ...)
            for p in self._declared
        ]
        signature = str(_build_signature(redacted)).replace("=Ellipsis", "=...")
        return InvalidValue(f"{reason}; pass arguments that fit {self._name}{signature}")


def _build_signature(parameters: Iterable[Parameter]) -> inspect.Signature:
    # A wrapper's parameters followed by those that it forwards need not be a valid declaration.
    return inspect.Signature(list(parameters), __validate_parameters__=False)
