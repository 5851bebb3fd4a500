"""Turns a handler's dependencies into a checked tree of providers, without calling any."""

import functools
import inspect
from collections.abc import Callable, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import msgspec

from pgtasks.codec.decorators import get_all_parameters, get_signature
from pgtasks.codec.injection import (
    Dependency,
    Scope,
    find_dependencies,
    get_provider_name,
    validate_provider,
)
from pgtasks.errors import ConfigurationError


class ProviderNode(msgspec.Struct, frozen=True):
    """A provider, after overrides, with the nodes of its own injected parameters."""

    provider: Any
    scope: Scope
    # Calls the provider. For a generator function it returns a context manager.
    call: Callable[..., Any]
    # Whether a context manager that `call` returns is the provider's to enter and exit.
    owns_result: bool
    arguments: dict[str, ProviderNode]


def build_nodes(
    dependencies: Mapping[str, Dependency],
    overrides: Mapping[Any, Any],
    chain: tuple[Any, ...] = (),
    parent_scope: Scope = "task",
) -> dict[str, ProviderNode]:
    """Return the node of each parameter. `chain` has the providers that lead to `dependencies`.

    Raises `ConfigurationError` for a cycle, a missing provider, or a scope that is too short.
    """
    nodes = {}
    for name, dependency in dependencies.items():
        provider = overrides.get(dependency.provider, dependency.provider)
        if provider is not dependency.provider:
            validate_provider(provider, f"the override of {get_provider_name(dependency.provider)}")
        if provider in chain:
            names = " -> ".join(map(get_provider_name, (*chain[chain.index(provider) :], provider)))
            if provider is not dependency.provider:
                names += f", which overrides {get_provider_name(dependency.provider)}"
            raise ConfigurationError(f"dependency cycle: {names}")
        if parent_scope == "worker" and dependency.scope == "task":
            raise ConfigurationError(
                f"the provider {get_provider_name(chain[-1])} has scope='worker', and would "
                f"outlive its parameter {name}={dependency!r}: give that scope='worker' too"
            )
        call, owns_result, own_dependencies = _inspect_provider(provider)
        arguments = build_nodes(own_dependencies, overrides, (*chain, provider), dependency.scope)
        nodes[name] = ProviderNode(provider, dependency.scope, call, owns_result, arguments)
    return nodes


@functools.lru_cache(maxsize=1024)
def _inspect_provider(provider: Any) -> tuple[Callable[..., Any], bool, dict[str, Dependency]]:
    if not callable(provider):
        return lambda: provider, True, {}
    parameters = get_all_parameters(provider)[0]
    for parameter in parameters:
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        is_fastapi = type(parameter.default).__module__ == "fastapi.params"
        if is_fastapi or (parameter.default is parameter.empty and not is_variadic):
            raise ConfigurationError(
                f"parameter {parameter.name} of the provider {get_provider_name(provider)} has no "
                "provider: give it a pgtasks.Depends(...) default, or replace the provider in "
                "app.dependency_overrides"
            )
    dependencies = find_dependencies(provider, parameters)
    function = inspect.unwrap(provider.func if type(provider) is functools.partial else provider)
    for candidate in (provider, type(provider).__call__):
        if inspect.isasyncgenfunction(candidate):
            return asynccontextmanager(provider), True, dependencies
        if inspect.isgeneratorfunction(candidate):
            return contextmanager(provider), True, dependencies
    # A function may return a shared client or session, which one task must not close.
    annotation = str(get_signature(provider).return_annotation)
    return provider, not inspect.isroutine(function) or "ContextManager" in annotation, dependencies
