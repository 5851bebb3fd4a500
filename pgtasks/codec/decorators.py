"""Derives the parameters that a function has for its callers, under `functools.wraps` decorators.

`inspect.signature` reports the parameters of the innermost function. A wrapper may supply some of
them and add its own, which its source shows. Where the source is unavailable, or the wrapper
modifies `kwargs`, the parameters are inexact: arguments may be missing or unknown.
"""

import ast
import contextlib
import inspect
import itertools
from annotationlib import Format
from collections.abc import Callable
from inspect import Parameter
from tokenize import TokenError
from types import FunctionType
from typing import Any

from pgtasks.codec import hints
from pgtasks.codec.injection import remove_injected

# Functions and logger methods that do not modify a dict passed to them.
_READING_FUNCTIONS = {"debug", "info", "warning", "error", "exception", "log", "print"}
_READING_FUNCTIONS |= {"dict", "len", "repr", "sorted", "str"}


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature of `function`. An undefined name becomes a `ForwardRef`."""
    try:
        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    except ValueError:  # Some builtins have no signature.
        return inspect.signature(lambda *args, **kwargs: None)


def get_call_parameters(function: Any) -> tuple[list[Parameter], bool]:
    """Return the parameters that a caller of `function` passes, and whether they are exact."""
    parameters, is_exact = get_all_parameters(function)
    return remove_injected(parameters), is_exact


def get_all_parameters(function: Any) -> tuple[list[Parameter], bool]:
    """As `get_call_parameters`, with the parameters that `Depends` injects."""
    wrapped = getattr(function, "__wrapped__", None)
    declared = getattr(function, "__signature__", None)
    # `wraps` copies the `__signature__` of the wrapped function, which says nothing of the wrapper.
    if wrapped is None or declared is not getattr(wrapped, "__signature__", None):
        return list(get_signature(function).parameters.values()), True
    if inspect.ismethod(function):
        parameters, is_exact = get_all_parameters(function.__func__)
        return parameters[bool(_get_positional(parameters)) :], is_exact
    parameters, is_exact = get_all_parameters(wrapped)
    if not inspect.isfunction(function):
        return parameters, is_exact and not inspect.isfunction(type(function).__call__)
    wrapper = _Wrapper(function)
    return wrapper.merge_parameters(parameters), is_exact and wrapper.is_exact


class _Wrapper:
    """A wrapper's own parameters, and the arguments that it passes to the wrapped function."""

    def __init__(self, function: Any) -> None:
        self._function = function
        self._parameters = list(_get_code_signature(function).parameters.values())
        self._definition = _parse_definition(function)
        kinds = {parameter.kind: parameter.name for parameter in self._parameters}
        self._args_name = kinds.get(Parameter.VAR_POSITIONAL)
        self._kwargs_name = kinds.get(Parameter.VAR_KEYWORD)
        self._calls = self._find_calls()
        calls = list(map(_get_explicit_arguments, self._calls))
        # The arguments before `*args` and the keywords, each with its expression as source text.
        self._leading, self._keywords = calls[0] if calls else ([], {})
        is_known = bool(calls) and all(
            (len(leading), keywords.keys()) == (len(self._leading), self._keywords.keys())
            for leading, keywords in calls
        )
        if not is_known:
            self._keywords = {}
            if not calls or any(len(leading) != len(self._leading) for leading, _ in calls):
                self._leading = [p.name for p in _get_positional(self._parameters)]
        is_variadic = bool(self._args_name or self._kwargs_name)
        self.is_exact = not is_variadic or (is_known and not self._may_modify_arguments())

    def merge_parameters(self, inner: list[Parameter]) -> list[Parameter]:
        """Return the wrapper's parameters, with `*args` and `**kwargs` expanded from `inner`."""
        by_name = {p.name: p for p in inner if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        by_position = dict(zip(self._leading, _get_positional(inner), strict=False))
        by_keyword = {text: by_name[k] for k, text in self._keywords.items() if k in by_name}
        own = []
        for parameter in self._parameters:
            if parameter.name in (self._args_name, self._kwargs_name):
                continue
            target = (by_name | by_keyword | by_position).get(parameter.name)
            annotation = target.annotation if target else self._get_annotation(parameter.name)
            own.append(parameter.replace(annotation=annotation))
            is_renamed = target and not any(p.name == target.name for p in self._parameters)
            if is_renamed and parameter.name in by_position:
                # The argument is stored under the name that the wrapped function gives it.
                name = by_position[parameter.name].name
                own[-1] = own[-1].replace(name=name, kind=Parameter.POSITIONAL_ONLY)
        consumed = {p.name for p in (*own, *_get_positional(inner)[: len(self._leading)])}
        forwarded, has_positions = [], bool(self._args_name)
        for parameter in (p for p in inner if p.name not in consumed):
            kind = parameter.kind
            if parameter.name in self._keywords:
                has_positions = False
            elif kind == Parameter.POSITIONAL_OR_KEYWORD and not has_positions:
                if self._kwargs_name:
                    forwarded.append(parameter.replace(kind=Parameter.KEYWORD_ONLY))
            elif kind == Parameter.POSITIONAL_OR_KEYWORD and not self._kwargs_name:
                forwarded.append(parameter.replace(kind=Parameter.POSITIONAL_ONLY))
            elif has_positions if kind <= Parameter.VAR_POSITIONAL else self._kwargs_name:
                forwarded.append(parameter)
        # A stable sort that keeps the order of the positional parameters.
        return sorted(own + forwarded, key=lambda p: max(p.kind, p.POSITIONAL_OR_KEYWORD))

    def _find_calls(self) -> list[ast.Call]:
        """Return the calls of the wrapped function. `run(wrapped, *args)` counts as one."""
        if self._definition is None:
            return []
        function, wrapped = self._function, self._function.__wrapped__
        code = function.__code__
        names = {name for name in code.co_names if function.__globals__.get(name) is wrapped}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                if cell.cell_contents is wrapped:
                    names.add(name)
        calls = []
        for call in (node for node in ast.walk(self._definition) if isinstance(node, ast.Call)):
            has_starred = any(isinstance(arg, ast.Starred) for arg in call.args)
            for index, node in enumerate((call.func, *call.args)):
                if isinstance(node, ast.Name) and node.id in names and (index == 0 or has_starred):
                    calls.append(ast.Call(node, call.args[index:], call.keywords))
        return calls

    def _may_modify_arguments(self) -> bool:
        """Return false if the wrapper only reads `args` and `kwargs`, and forwards just those."""
        for call in self._calls:
            starred = [ast.unparse(arg) for arg in call.args if isinstance(arg, ast.Starred)]
            unpacked = [ast.unparse(keyword.value) for keyword in call.keywords if not keyword.arg]
            if starred and [*starred, ast.unparse(call.args[-1])] != [f"*{self._args_name}"] * 2:
                return True
            if unpacked not in ([], [self._kwargs_name]):
                return True
        assert self._definition
        for parent in ast.walk(self._definition):
            for node in ast.iter_child_nodes(parent):
                if not isinstance(node, ast.Name):
                    continue
                if node.id in (self._args_name, self._kwargs_name) and _is_write(node):
                    return True
                if node.id == self._kwargs_name and not _is_read_only(parent):
                    return True
        return False

    def _get_annotation(self, name: str) -> Any:
        """Read an annotation from the source, since `wraps` has replaced `__annotations__`."""
        for node in ast.walk(self._definition.args) if self._definition else ():
            if isinstance(node, ast.arg) and node.arg == name and node.annotation:
                hint = hints.evaluate(ast.unparse(node.annotation), self._function.__globals__, {})
                return Parameter.empty if isinstance(hint, hints.Unresolved) else hint
        return Parameter.empty


def _get_explicit_arguments(call: ast.Call) -> tuple[list[str], dict[str, str]]:
    leading = itertools.takewhile(lambda arg: not isinstance(arg, ast.Starred), call.args)
    keywords = {item.arg: ast.unparse(item.value) for item in call.keywords if item.arg}
    return list(map(ast.unparse, leading)), keywords


def _get_positional(parameters: list[Parameter]) -> list[Parameter]:
    return [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]


def _get_code_signature(function: Any) -> inspect.Signature:
    """Return the signature of the code of `function`, ignoring what `wraps` has copied to it."""
    bare = FunctionType(function.__code__, {}, closure=function.__closure__)
    bare.__defaults__, bare.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    return inspect.signature(bare)


def _parse_definition(function: Any) -> ast.FunctionDef | ast.AsyncFunctionDef | None:
    try:
        source = inspect.getsource(function.__code__)
        # The `if` makes an indented definition valid without changing its multi-line strings.
        module = ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
    except OSError, SyntaxError, TokenError:
        return None
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            return node if node.name == function.__code__.co_name else None
    return None


def _is_write(node: ast.Name | ast.Subscript) -> bool:
    return not isinstance(node.ctx, ast.Load)


def _is_read_only(parent: ast.AST) -> bool:
    """Return whether the expression `parent` cannot modify the dict that is its operand."""
    match parent:
        case ast.keyword(arg=None) | ast.Compare() | ast.FormattedValue() | ast.Tuple():
            return True
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
            return name in _READING_FUNCTIONS
        case ast.Attribute(attr="get" | "items" | "keys" | "values"):
            return True
    return isinstance(parent, ast.Subscript) and not _is_write(parent)
