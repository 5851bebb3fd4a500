"""Finds the connections that a step's function can reach."""

import functools
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from itertools import chain
from types import BuiltinMethodType, CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

from pgtasks.client.task import Call, Task
from pgtasks.db.adapters import is_connection_type

# These bound the cost of a step whose arguments are large.
_MAX_DEPTH = 5
_MAX_OBJECTS = 200
_MAX_CONTAINER_LENGTH = 32

_LEAF_TYPES = (str, bytes, int, float, type(None), type, ModuleType)
# Their engines, pools and registries lead to the connections of other threads.
_OPAQUE_LIBRARIES = frozenset(
    {"asyncio", "_asyncio", "asyncpg", "django", "logging", "pgtasks", "psycopg_pool", "sqlalchemy"}
)


def find_connections(roots: Iterable[object]) -> list[Any]:
    """Return the connections among `roots` and the objects that they refer to, nearest first."""
    pending = deque((root, 0) for root in roots)
    visited: dict[int, object] = {}
    connections = []
    while pending:
        value, depth = pending.popleft()
        # `isinstance` would read `__class__`, and so evaluate a lazy proxy.
        if issubclass(value_type := type(value), _LEAF_TYPES) or id(value) in visited:
            continue
        visited[id(value)] = value
        if is_connection_type(value_type):
            connections.append(value)
        elif depth < _MAX_DEPTH and len(visited) < _MAX_OBJECTS:
            pending.extend((referent, depth + 1) for referent in _list_referents(value))
    return connections


def _list_referents(value: Any) -> Iterable[object]:
    value_type = type(value)
    if value_type is FunctionType:
        return _iterate_function_referents(value)
    if value_type is BuiltinMethodType:
        return [value.__self__]
    if value_type is ContextVar:
        return [value.get(None)]
    if issubclass(value_type, Task | Call):
        return [value.connection, None if value_type is Call else value.definition.function]
    if value_type in (list, tuple, dict):
        if len(value) > _MAX_CONTAINER_LENGTH:
            return ()
        return list(value.values() if value_type is dict else value)
    if str(value_type.__module__).partition(".")[0] in _OPAQUE_LIBRARIES:
        return ()
    return _iterate_attributes(value)


def _iterate_function_referents(function: FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            yield cell.cell_contents
    yield from function.__defaults__ or ()
    yield from (function.__kwdefaults__ or {}).values()
    # Threads share a module's objects and the connections inside them, so only those that the
    # code names count: `session`, `db.session`, `variable.get()`, or the same in a helper.
    names = _list_names(function.__code__)
    for value in (function.__globals__[name] for name in names if name in function.__globals__):
        candidates = [value]
        if not is_connection_type(type(value)):
            with suppress(Exception):
                candidates += map(object.__getattribute__(value, "__dict__").get, names)
        yield from filter(_may_lead_to_own_connection, candidates)


def _may_lead_to_own_connection(value: object) -> bool:
    if type(value) is FunctionType:
        library = str(value.__module__).partition(".")[0]
        return library not in _OPAQUE_LIBRARIES and library not in sys.stdlib_module_names
    return type(value) in (ContextVar, threading.local) or is_connection_type(type(value))


@functools.lru_cache(maxsize=1024)
def _list_names(code: CodeType) -> tuple[str, ...]:
    """Return the global and attribute names in `code`, and in the functions that it defines."""
    nested = (_list_names(constant) for constant in code.co_consts if type(constant) is CodeType)
    return tuple(dict.fromkeys(chain(code.co_names, *nested)))


def _iterate_attributes(value: object) -> Iterator[object]:
    """Read instance variables and slots, as of a bound method or a partial, but no property."""
    value_type: type = type(value)
    for read_slot in _list_slot_readers(value_type):
        with suppress(AttributeError):
            yield read_slot(value)
    with suppress(Exception):
        yield from list(vars(value).values())


@functools.lru_cache(maxsize=1024)
def _list_slot_readers(value_type: type) -> list[Callable[[object], object]]:
    attributes = (attribute for base in value_type.__mro__ for attribute in vars(base).values())
    return [slot.__get__ for slot in attributes if isinstance(slot, MemberDescriptorType)]
