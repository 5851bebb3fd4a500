"""Locating and importing the user's app."""

import ast
import importlib
import inspect
import os
import sys
import tomllib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from pgtasks.client.client import Client
from pgtasks.client.router import Router
from pgtasks.client.task import Task
from pgtasks.codec import get_signature
from pgtasks.errors import ConfigurationError


def get_configured_app_spec() -> str | None:
    """Return the app spec from PGTASKS_APP, or else `[tool.pgtasks]` in ./pyproject.toml."""
    if spec := os.environ.get("PGTASKS_APP", "").strip():
        return spec
    project = Path("pyproject.toml")
    try:
        settings = tomllib.loads(project.read_text("utf-8-sig")) if project.is_file() else {}
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise ConfigurationError(f"cannot read pyproject.toml: {error}") from None
    match settings:
        case {"tool": {"pgtasks": {"app": str(spec), **extra}}} if spec.strip() and not extra:
            return spec
        case {"tool": {"pgtasks": table}} if table != {}:
            # Ignoring a misspelled key would send commands to the wrong database.
            raise ConfigurationError(
                '[tool.pgtasks] in pyproject.toml takes one key, as in app = "shop.tasks:app", '
                f"not {table!r:.80}"
            )
    return None


def load_app(spec: str) -> Client:
    """Import the app `module:attribute`, with the working directory on `sys.path`.

    The attribute defaults to `app`. `module:create_app()` calls a factory, with literal arguments
    if there are any. Raises `ConfigurationError` if `spec` names no app or task.
    """
    name, _, attribute = (part.strip() for part in spec.partition(":"))
    name = name.removesuffix(".py").removeprefix("./").replace("/", ".")
    if not all(name.split(".")):
        raise ConfigurationError(f"the app must be given as module:attribute, not {spec!r}")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise ConfigurationError(
            f"cannot import the app {spec!r}: no module {error.name!r} is installed or in "
            f"{os.getcwd()}; name it as module:attribute, such as shop.tasks:app"
        ) from None
    path = attribute or "app"
    target: object = module
    for part in path.partition("(")[0].strip().split("."):
        target = getattr(target, part, None)
    if "(" in path:
        return _call_factory(_bind_factory(target, f"{name}:{path}"), f"{name}:{path}")
    target = target.app if isinstance(target, Task) else target
    if not isinstance(target, Client):
        apps = [f"{name}:{key}" for key, value in vars(module).items() if isinstance(value, Client)]
        hint = f"did you mean {apps[0]}?" if apps else "the module has none"
        if isinstance(target, Router):
            hint = "it is a Router: name the app that includes it"
        elif inspect.isfunction(target):
            hint = f"to call an app factory, write '{name}:{path}()'"
        raise ConfigurationError(f"{name}:{path} is not a pgtasks App; {hint}")
    return target


def _bind_factory(factory: Any, spec: str) -> Callable[[], object]:
    """Return `factory` with the literal arguments that `spec` gives it."""
    if not callable(factory) or inspect.iscoroutinefunction(factory):
        raise ConfigurationError(
            f"the app factory {spec} must be a plain `def` that exists, not {factory!r:.80}"
        )
    try:
        call: Any = ast.parse(spec.partition(":")[2], mode="eval").body
        args = [ast.literal_eval(node) for node in call.args]
        kwargs = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
        get_signature(factory).bind(*args, **kwargs)
    except (AttributeError, SyntaxError, TypeError, ValueError) as error:
        raise ConfigurationError(
            f"cannot call the app factory {spec}: {error}; pass its arguments as literals, as in "
            "create_app('production')"
        ) from None
    return partial(factory, *args, **kwargs)


def _call_factory(factory: Callable[[], object], spec: str) -> Client:
    if not isinstance(app := factory(), Client):
        raise ConfigurationError(f"the app factory {spec} returned {app!r:.80}, not a pgtasks App")
    return app
