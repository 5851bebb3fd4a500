"""Delegates pydantic's types and constraints to its `TypeAdapter`.

A program that uses them has already imported pydantic, so pgtasks never imports it.
"""

import functools
import sys
from collections.abc import Callable
from typing import Annotated, Any, get_origin

_METADATA_PACKAGES = ("pydantic", "annotated_types")


def is_pydantic_type(hint: Any) -> bool:
    """Return whether pydantic defines `hint` itself, or some of its `Annotated` metadata."""
    if "pydantic" not in sys.modules:
        return False
    if get_origin(hint) is Annotated:
        return any(_has_schema(item) or _is_from_pydantic(item) for item in hint.__metadata__)
    origin = get_origin(hint) or hint
    return _has_schema(origin) or _is_from_pydantic(origin)


def _has_schema(value: Any) -> bool:
    return hasattr(value, "__get_pydantic_core_schema__")


def _is_from_pydantic(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).partition(".")[0] in _METADATA_PACKAGES


def build_adapter(hint: Any) -> Any:
    """Return the `TypeAdapter` of `hint`, which checks a class unknown to it with `isinstance`."""
    pydantic = sys.modules["pydantic"]
    try:
        return pydantic.TypeAdapter(hint)
    except pydantic.PydanticSchemaGenerationError:
        # A dataclass at the top level would reject `config`.
        return pydantic.TypeAdapter(Annotated[hint, ...], config={"arbitrary_types_allowed": True})


_get_class_adapter: Callable[[type], Any] = functools.lru_cache(maxsize=1024)(build_adapter)


def simplify_instance(value: Any) -> Any:
    """Return an instance of one of pydantic's types, such as a URL, as plain JSON."""
    return _get_class_adapter(type(value)).dump_python(value, mode="json", round_trip=True)


def has_own_json_form(adapter: Any) -> bool:
    """Return whether the type of `adapter` defines its JSON form, as `Base64Bytes` does."""
    return "serialization" in adapter.core_schema or adapter.core_schema["type"] == "json"


def run_validator(validate: Callable[..., Any], value: Any, *location: str) -> Any:
    """Call a validation method of pydantic. Raise `ValueError` without quoting the input."""
    try:
        return validate(value, by_name=True)
    except sys.modules["pydantic_core"].ValidationError as error:
        first = error.errors()[0]  # The error's own text quotes the input, secrets included.
        path = ".".join(map(str, (*location, *first["loc"])))
        raise ValueError(f"{path}: {first['msg']}" if path else first["msg"]) from None
