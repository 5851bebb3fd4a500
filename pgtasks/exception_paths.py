"""Import paths of exception classes, as `django.tasks` results and traces report them."""

import builtins

import pgtasks
from pgtasks import errors


def get_exception_path(exception_class: type[BaseException]) -> str:
    """Return the dotted path of `exception_class`: `pgtasks.NAME` if the package exports it."""
    is_exported = getattr(pgtasks, exception_class.__name__, None) is exception_class
    module_name = "pgtasks" if is_exported else exception_class.__module__
    return f"{module_name}.{exception_class.__qualname__}"


def resolve_exception_path(class_name: str, stored_paths: dict[str, str]) -> str:
    """Return an importable path for the exception class of a stored error.

    `stored_paths` maps class names to paths. The class is looked up by name if its path is absent,
    as for a lost worker, or is inside pgtasks, whose internal modules differ between releases.
    """
    stored_path = stored_paths.get(class_name)
    if stored_path and not stored_path.startswith("pgtasks."):
        return stored_path
    for module in (builtins, pgtasks, errors):
        candidate = getattr(module, class_name, None)
        if isinstance(candidate, type) and issubclass(candidate, BaseException):
            return get_exception_path(candidate)
    return "pgtasks.PgtasksError"
