"""Copies an app's settings to the same app in a child process."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import msgspec

from pgtasks.client.client import Client
from pgtasks.db.data_source import DataSource
from pgtasks.errors import ConfigurationError


class _FunctionReference(msgspec.Struct, frozen=True):
    """Stands for a URL function, which the child can resolve only after it has loaded the app."""

    name: str
    # Empty for a function that `pickle` rejects, such as a lambda or a closure.
    pickled: bytes

    def resolve(self, declared: object, setting: str) -> Callable[[], object]:
        """Return the function. `declared` is the value of `setting` in the child's own app."""
        with suppress(Exception):
            return cast(Callable[[], object], pickle.loads(self.pickled))
        if callable(declared) and _get_function_name(declared) == self.name:
            return declared
        raise ConfigurationError(
            f"a child process cannot import {self.name}, the app's {setting} function: define it "
            "at module level, or set it when the app's module is imported"
        )


def _get_function_name(function: object) -> str:
    name = getattr(function, "__qualname__", type(function).__qualname__)
    code = getattr(function, "__code__", None)
    return f"{name} (line {code.co_firstlineno})" if code else name


def export_settings(app: Client) -> dict[str, Any]:
    """Return the settings that may have changed since `app` was imported, in picklable form."""
    source, listen_source = app.data_source, app.listen_source
    return {
        "url": _export_url(source.url),
        "listen_url": listen_source and _export_url(listen_source.url),
        "pooler": source.pooler,
        "role": source.role,
        **{name: getattr(app, name) for name in ("schema", "notify", "retention", "pool_size")},
    }


def _export_url(url: str | Callable[[], object]) -> str | _FunctionReference:
    if isinstance(url, str):
        return url
    pickled = b""
    with suppress(Exception):
        pickled = pickle.dumps(url)
    return _FunctionReference(_get_function_name(url), pickled)


def import_settings(app: Client, settings: dict[str, Any]) -> None:
    """Apply the result of the parent's `export_settings` to `app`."""
    for setting in ("url", "listen_url"):
        if isinstance(reference := settings[setting], _FunctionReference):
            settings[setting] = reference.resolve(getattr(app, setting), setting)
    if role := settings.pop("role"):
        settings["url"] = DataSource(settings["url"], role=role)
    app.configure(**settings)
