"""The PGTASKS setting."""

from typing import Any

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured

from pgtasks.client.client import AppSettings

_APP_KEYS = [name.upper() for name in AppSettings.__annotations__ if name != "connection"]
_VALID_KEYS = ["DATABASE", "IMPORTS", *_APP_KEYS]


def _read_setting() -> dict[str, Any]:
    values = {name.upper(): value for name, value in getattr(settings, "PGTASKS", {}).items()}
    for name in values.keys() - _VALID_KEYS:
        valid_keys = ", ".join(_VALID_KEYS)
        raise ImproperlyConfigured(f"PGTASKS has no setting {name!r}; use one of {valid_keys}")
    return values


def get_database_alias() -> str:
    """Return PGTASKS["DATABASE"]. Raise `ImproperlyConfigured` if it is not in DATABASES."""
    name: str = _read_setting().get("DATABASE", "default")
    if name not in settings.DATABASES:
        raise ImproperlyConfigured(f"PGTASKS['DATABASE'] is {name!r}, which is not in DATABASES")
    return name


def get_imports() -> list[str]:
    """Return the module names in PGTASKS["IMPORTS"]."""
    modules = _read_setting().get("IMPORTS", [])
    return [modules] if isinstance(modules, str) else list(modules)


def get_app_settings() -> dict[str, Any]:
    """Return the keys of PGTASKS that are `App` settings, as keyword arguments."""
    return {name.lower(): value for name, value in _read_setting().items() if name in _APP_KEYS}
