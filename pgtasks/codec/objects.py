"""Values with named fields: dataclasses, structs, attrs classes and pydantic models."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any, Literal, get_origin

import msgspec
from msgspec.structs import force_setattr


def is_model(cls: object) -> bool:
    """Return whether `cls` is a pydantic model class."""
    # A program with a model has already imported pydantic, so pgtasks never imports it.
    pydantic = sys.modules.get("pydantic.main")
    return pydantic is not None and isinstance(cls, type) and pydantic.BaseModel in cls.__mro__


def get_fields(value: Any) -> dict[str, Any] | None:
    """Return all attributes of a supported object, declared or not, or None for other values."""
    cls: Any = type(value)
    if (names := get_field_names(cls)) is None:
        if not is_model(cls):
            return None
        names = [*cls.model_fields, *(value.__pydantic_private__ or ())]
    fields = {name: getattr(value, name, msgspec.UNSET) for name in names}
    for name, item in getattr(value, "__dict__", {}).items():
        # Cached properties and dunder attributes are not state.
        if not (name in fields or name[:2] == "__" or hasattr(getattr(cls, name, 0), "__get__")):
            fields[name] = item
    fields.update(getattr(value, "__pydantic_extra__", None) or ())
    return fields


@functools.lru_cache(maxsize=1024)
def get_field_names(cls: Any) -> list[str] | None:
    """Return the field names of a dataclass, struct or attrs class, or None for other classes."""
    if hasattr(cls, "__dataclass_fields__"):
        return [field.name for field in dataclasses.fields(cls)]
    if issubclass(cls, msgspec.Struct):
        return list(cls.__struct_fields__)
    if hasattr(cls, "__attrs_attrs__"):
        return [field.name for field in cls.__attrs_attrs__]
    return None


def build_instance(cls: Any, fields: dict[str, Any]) -> Any:
    """Return an instance of `cls` with `fields`, and with defaults for the other fields."""
    if not hasattr(cls, "__dataclass_fields__"):
        aliases = {field.name: field.alias for field in getattr(cls, "__attrs_attrs__", ())}
        return cls(**{aliases.get(name, name): item for name, item in fields.items()})
    # As in msgspec, `__init__` is bypassed, because it need not take every field.
    instance = object.__new__(cls)
    for field in dataclasses.fields(cls):
        item = fields.get(field.name, field.default)
        if item is dataclasses.MISSING:
            if not callable(field.default_factory):
                raise ValueError(f"Object missing required field `{field.name}`")
            item = field.default_factory()
        object.__setattr__(instance, field.name, item)
    if hasattr(instance, "__post_init__"):
        instance.__post_init__()
    return instance


def update_fields(value: Any, transform: Callable[[Any], Any]) -> None:
    """Apply `transform` to each field in place, even if frozen, without running validators."""
    if is_model(type(value)):
        vars(value).update({name: transform(item) for name, item in vars(value).items()})
        return
    set_field = force_setattr if isinstance(value, msgspec.Struct) else object.__setattr__
    for name, item in (get_fields(value) or {}).items():
        set_field(value, name, transform(item))


def is_hidden(owner: Any, name: str) -> bool:
    """Return whether the field `name` is private or excluded, so error messages must omit it."""
    cls = type(owner)
    declared = cls.model_fields if is_model(cls) else getattr(cls, "__dataclass_fields__", {})
    field = declared.get(name)
    is_visible = getattr(field, "repr", True) and not getattr(field, "exclude", False)
    return name.startswith("_") or not is_visible


def dump_model(model: Any) -> str:
    """Return `model` as JSON, without the defaults that were never set."""
    text: str = model.model_dump_json(
        by_alias=False, round_trip=True, exclude=_find_unset_defaults(model), warnings=False
    )
    return text


def _find_unset_defaults(value: Any) -> dict[Any, Any]:
    """Return the fields to exclude, so that `model_fields_set` is the same in the handler."""
    omitted: dict[Any, Any] = {}
    if isinstance(value, list | tuple):
        children = dict(enumerate(value))
    elif isinstance(value, dict):
        children = value
    elif is_model(type(value)):
        children = vars(value)
        for name, field in type(value).model_fields.items():
            # A Literal may be the discriminator of a union.
            if name in value.model_fields_set or get_origin(field.annotation) is Literal:
                continue
            # Any other factory may return a different value in the worker.
            is_constant = field.default_factory in (list, dict, set)
            if children.get(name) == (field.default_factory() if is_constant else field.default):
                omitted[name] = True
    else:
        return omitted
    for key, child in children.items():
        if not isinstance(child, str | int | float) and (inner := _find_unset_defaults(child)):
            omitted.setdefault(key, inner)
    return omitted
