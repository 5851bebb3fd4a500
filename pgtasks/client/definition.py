"""Task definitions, their registry, and the templates from which calls are built."""

import copy
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from pgtasks.codec import Codec, Serializer, canonicalize_json, decode_json
from pgtasks.codec.decorators import get_all_parameters, get_call_parameters
from pgtasks.codec.injection import find_dependencies
from pgtasks.errors import InvalidOption, InvalidValue
from pgtasks.model.item_batches import BatchSettings, add_batch_key, validate_item_options
from pgtasks.model.keys import render_template, validate_template
from pgtasks.model.limit_costs import render_limits
from pgtasks.model.new_task import NewTask, apply_keys, build_new_task, build_new_task_by_name
from pgtasks.model.option_layers import is_backoff_function, validate_declared_options
from pgtasks.model.options import (
    BackoffFunction,
    Options,
    merge_options,
    validate_option_combination,
    validate_options,
)
from pgtasks.validation import validate_boolean, validate_name

_METHOD_FIX = "declare the task as a function or a static method, and pass it an id"


class TaskDefinition:
    """A registered function, with its codec and the arguments of its `@app.task` decorator."""

    codec_class = Codec
    # Set for a batch handler.
    batch: BatchSettings | None = None
    # Whether the handler's module can be imported without the app.
    is_from_router = False

    def __init__(
        self,
        function: Callable[..., Any],
        /,
        name: str | None = None,
        aliases: Iterable[str] = (),
        isolated: bool = False,
        serializer: Serializer | None = None,
        **options: Any,
    ) -> None:
        _validate_function(function)
        if serializer is not None and not all(hasattr(serializer, m) for m in ("dumps", "loads")):
            raise InvalidOption(f"serializer must have dumps and loads methods: {serializer!r}")
        self.function = function
        self.dependencies = find_dependencies(function, get_all_parameters(function)[0])
        self.is_async = inspect.iscoroutinefunction(function)
        self.isolated = validate_boolean(isolated, "isolated")
        self.serializer = serializer
        self.codec = self.codec_class(function, serializer)
        if serializer is None:
            _reject_method(function)
        self.name = validate_name(_derive_name(function) if name is None else name, "task name")
        aliases = (
            [aliases] if isinstance(aliases, str) or not isinstance(aliases, Iterable) else aliases
        )
        self.names = {self.name, *(validate_name(alias, "alias") for alias in aliases)}
        # The name that the task has when its module runs as a script in a namespace package.
        self.script_name = _derive_name(function, as_script=True) if name is None else self.name

        self._apply_options(validate_declared_options(options))

    def with_options(self, options: Mapping[str, Any]) -> Self:
        """Return a copy that has the validated `options` in place of this definition's."""
        definition = copy.copy(self)
        try:
            definition._apply_options(options)
        except InvalidOption as error:
            raise InvalidOption(f"task {self.name}: {error}") from None
        return definition

    def _apply_options(self, options: Mapping[str, Any]) -> None:
        self.options, stored = options, dict(options)
        self.backoff_function: BackoffFunction | None = None
        if is_backoff_function(stored.get("backoff")):
            self.backoff_function = stored.pop("backoff")
        self.retry_on = stored.pop("retry_on", None)
        if target := stored.get("dead_letter"):
            stored["dead_letter"] = target.to_dead_letter_target()
        self.declared = stored
        declared = Options(**self.declared)
        templates = [*get_key_options(declared).items()]
        for limit in declared.limits:
            templates += [("limit", limit.key), ("Limit.cost", str(limit.cost))]
        for option, template in templates:
            validate_template(template, option, self.codec.parameters)


class TaskRegistry(dict[str, TaskDefinition]):
    """An app's task definitions, by name, alias and unambiguous script name."""

    def __init__(self) -> None:
        self._script_names: set[str] = set()

    def get_batch_settings(self) -> dict[str, BatchSettings]:
        """Return the settings of each batch handler, by name."""
        return {name: definition.batch for name, definition in self.items() if definition.batch}

    def add(self, definition: TaskDefinition) -> None:
        """Register `definition`. Raise `InvalidOption` if its name or an alias is taken."""
        for name in definition.names:
            if name in self and name in self[name].names:
                raise InvalidOption(f"two tasks are named {name!r}: pass another name= to one")
        self.update(dict.fromkeys(definition.names, definition))
        # Same-named modules in two namespace packages share a script name, which is then removed.
        name = definition.script_name
        if name not in self._script_names:
            self._script_names.add(name)
            self.setdefault(name, definition)
        elif name in self and name not in self[name].names:
            del self[name]


def get_key_options(options: Options) -> dict[str, str]:
    """Return the string keys of `unique`, `lane` and `fair_key`, by option name."""
    keys = {"unique": options.unique, "lane": options.lane, "fair_key": options.fair_key}
    return {option: key for option, key in keys.items() if isinstance(key, str)}


def _validate_function(function: object) -> None:
    if isinstance(function, classmethod):
        raise InvalidOption(f"{function.__qualname__} is a class method: {_METHOD_FIX}")
    if not callable(function):
        raise InvalidOption(
            f"@app.task takes a function, not {function!r}: pass options by keyword, as in "
            "@app.task(name=...)"
        )
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise InvalidOption(f"{function!r} is a generator, so its body would never run")


def _reject_method(function: Any) -> None:
    """Raise `InvalidOption` for a function in a class body whose `self` cannot be stored."""
    scope = getattr(function, "__qualname__", "").rpartition(".")[0]
    if not inspect.isfunction(function) or not scope or scope.endswith(">"):
        return
    for parameter in get_call_parameters(function)[0][:1]:
        if parameter.name in ("self", "cls") and parameter.annotation is parameter.empty:
            raise InvalidOption(
                f"{function.__qualname__} is a method, and a worker would have no {parameter.name} "
                f"to call it with: {_METHOD_FIX}"
            )


def _derive_name(function: Callable[..., Any], *, as_script: bool = False) -> str:
    if not hasattr(function, "__qualname__"):
        raise InvalidOption(f"{function!r} has no __qualname__: pass @app.task(name=...)")
    name = function.__module__
    module = sys.modules.get(name)
    spec, file = getattr(module, "__spec__", None), getattr(module, "__file__", None)
    if spec and not as_script:
        name = spec.name
    elif file and (as_script or name in ("__main__", "__mp_main__")):
        name = _derive_module_name(Path(file).resolve())
    return f"{name}.{function.__qualname__}"


def _derive_module_name(file: Path) -> str:
    parts = [] if file.stem == "__init__" else [file.stem]
    for directory in file.parents:
        if not (directory / "__init__.py").exists():
            break
        parts.insert(0, directory.name)
    return ".".join(parts)


class CallTemplate:
    """A task's name and options: a call without its arguments and connection.

    If `definition` is None this is a call by name, and a worker applies the declared options.
    """

    __slots__ = ("definition", "has_keys", "name", "options", "overrides", "row")

    def __init__(
        self,
        name: str,
        definition: TaskDefinition | None,
        overrides: Mapping[str, Any] | None = None,
    ) -> None:
        self.name = name
        self.definition = definition
        # Keys from `using()` are literal text; those from the decorator are templates.
        self.overrides = overrides or {}
        merged = merge_options(definition.declared if definition else {}, self.overrides)
        self.options = options = Options(**merged)
        self.row = (build_new_task if definition else build_new_task_by_name)(name, merged)
        self.has_keys = bool(
            options.unique
            or options.lane
            or options.limit
            or options.fair_key
            or (definition and definition.batch)
        )

    def using(self, options: Mapping[str, Any]) -> CallTemplate:
        """Return a template with `options` validated and applied."""
        if not options:
            return self
        overrides = merge_options(self.overrides, validate_options(options))
        template = CallTemplate(self.name, self.definition, overrides)
        validate_option_combination(template.options)
        if self.definition and self.definition.batch:
            validate_item_options(template.options)
        return template

    def build_row(self, args: str, *, is_fallback: bool = False) -> NewTask:
        """Return the row for the encoded `args`, with key templates rendered.

        `is_fallback` is for a stored call that does not fit. Its `group_by` is not rendered.
        """
        if not self.has_keys:
            return self.row
        row = self._apply_keys(args)
        if not (batch := self.definition and self.definition.batch):
            return row
        group = batch.group_by
        if not is_fallback:
            validate_item_options(self.options)
            group = group and render_template(group, "group_by", self._get_named_args(args))
        return add_batch_key(row, batch, group)

    def _apply_keys(self, args: str) -> NewTask:
        keys, limits = get_key_options(self.options), self.options.limits
        templates = [option for option in keys if option not in self.overrides]
        has_literal_keys = "limit" in self.overrides
        needs_arguments = templates or any(
            not has_literal_keys or isinstance(limit.cost, str) for limit in limits
        )
        arguments = self._get_named_args(args) if needs_arguments else {}
        keys |= {option: render_template(keys[option], option, arguments) for option in templates}
        if self.options.unique is True:
            keys["unique"] = self._canonicalize_args(args)
        return apply_keys(
            self.row,
            unique=keys.get("unique"),
            debounced=self.options.debounce is not None,
            lane=keys.get("lane"),
            fair_key=keys.get("fair_key"),
            limits=render_limits(limits, arguments, has_literal_keys=has_literal_keys),
        )

    # Keys derive from the stored arguments, so that producers and workers agree on them.

    def _get_named_args(self, args: str) -> Any:
        if self.definition and (decoded := _try_decode(self.definition.codec, args)):
            return self.definition.codec.get_named_arguments(*decoded)
        return decode_json(args)

    def _canonicalize_args(self, args: str) -> str:
        if self.definition and (decoded := _try_decode(self.definition.codec, args)):
            return self.definition.codec.canonicalize_args(*decoded)
        return canonicalize_json(args)


def _try_decode(codec: Codec, args: str) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    try:
        return codec.decode_args(args)
    except InvalidValue:
        return None
