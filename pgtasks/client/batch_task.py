"""Declaring a batch handler."""

from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, Protocol, overload

from pgtasks.client.definition import TaskDefinition
from pgtasks.client.task import Task
from pgtasks.codec.items import ItemCodec
from pgtasks.model.item_batches import MAX_BATCH_SIZE, BatchSettings, validate_item_options
from pgtasks.model.keys import validate_key, validate_template
from pgtasks.model.options import Options
from pgtasks.validation import Duration, convert_to_seconds, validate_integer

DEFAULT_MAX_SIZE = 100
DEFAULT_MAX_WAIT = 1

# What a batch handler returns: the result of each item, or its exception.
# pyright removes only an exact member from `T`, so `Exception` is listed too.
type Results[T] = Sequence[T | Exception | BaseException]
type Coroutines[T] = Coroutine[Any, Any, T]


class BatchTask[Item, Returned, T](Task[[Item], Returned, T]):
    """A function registered with `@app.batch_task`. `enqueue` and `bind` take one item."""

    def __call__(self, items: list[Item], /, **kwargs: Any) -> Returned:  # type: ignore[override]
        """Call the function directly with a list of items, without enqueueing them."""
        result: Returned = self.definition.function(items, **kwargs)
        return result


class BatchTaskDecorator(Protocol):
    """The type of `app.batch_task(...)`."""

    @overload
    def __call__[Item](
        self, function: Callable[[list[Item]], Coroutines[None]], /
    ) -> BatchTask[Item, Coroutines[None], None]: ...
    @overload
    def __call__[Item, T](
        self, function: Callable[[list[Item]], Coroutines[Results[T]]], /
    ) -> BatchTask[Item, Coroutines[Results[T]], T]: ...
    @overload
    def __call__[Item](
        self, function: Callable[[list[Item]], None], /
    ) -> BatchTask[Item, None, None]: ...
    @overload
    def __call__[Item, T](
        self, function: Callable[[list[Item]], Results[T]], /
    ) -> BatchTask[Item, Results[T], T]: ...
    @overload
    def __call__[Item, T](
        self, function: Callable[[list[Item]], Coroutines[Results[T] | None]], /
    ) -> BatchTask[Item, Coroutines[Results[T] | None], T | None]: ...
    @overload
    def __call__[Item, T](
        self, function: Callable[[list[Item]], Results[T] | None], /
    ) -> BatchTask[Item, Results[T] | None, T | None]: ...


class BatchDefinition(TaskDefinition):
    """A registered batch handler. Its `codec` is that of one item."""

    codec_class = ItemCodec

    def __init__(
        self,
        function: Callable[..., Any],
        /,
        max_size: int = DEFAULT_MAX_SIZE,
        max_wait: Duration = DEFAULT_MAX_WAIT,
        group_by: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(function, **options)
        if group_by is not None:
            validate_template(validate_key(group_by, "group_by"), "group_by", self.codec.parameters)
        self.batch = BatchSettings(
            validate_integer(max_size, "max_size", maximum=MAX_BATCH_SIZE),
            float(convert_to_seconds(max_wait, "max_wait")),
            group_by,
        )

    def _apply_options(self, options: Mapping[str, Any]) -> None:
        super()._apply_options(options)
        validate_item_options(Options(**self.declared))
