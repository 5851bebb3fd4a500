"""The context of a running batch handler."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NoReturn

from pgtasks.client.context import AttemptStore, Context, ItemInfo
from pgtasks.client.definition import TaskDefinition
from pgtasks.dao.workflows.steps import generate_item_completion_queries
from pgtasks.db.statement import QueryGenerator
from pgtasks.errors import BadResult, InvalidValue, WorkflowError
from pgtasks.model.attempt import ClaimedTask

# Every other public member of `Context` stores or reads something of one task.
_SUPPORTED_MEMBERS = {
    "acomplete", "args", "cancelled", "complete", "items", "metadata", "ping", "stopping",
    "flush_stream", "save_state",
}  # fmt: skip


class BatchContext(Context):
    """`id` is that of one item, `attempt` is the highest of all, and `metadata` is empty."""

    def __init__(
        self,
        store: AttemptStore,
        definition: TaskDefinition,
        batch: ClaimedTask,
        items: list[ClaimedTask],
    ) -> None:
        super().__init__(store, definition, batch)
        self._codec = definition.codec
        self._items = items
        self.is_last_attempt = any(item.attempt == item.max_attempts for item in items)
        # The exceptions among the results of `complete`, by position.
        self.completion_errors: dict[int, BaseException] = {}
        # Whether `complete` has raised because an item was cancelled.
        self.has_cancelled_item = False

    @cached_property
    def args(self) -> dict[str, Any]:
        """A decoded copy of the handler's list, under the key "items"."""
        return {"items": [self._codec.decode_passed_args(i.args)["item"] for i in self._items]}

    @cached_property
    def items(self) -> list[ItemInfo]:
        """The task of each item, in the order of the handler's list."""
        return [ItemInfo.from_task(item) for item in self._items]

    def ping(self, progress: Any = None) -> None:
        """Renew the `stall_timeout` of the batch."""
        if progress is not None:
            _refuse_member("ping(progress)")
        super().ping()

    def _generate_result_queries(self, result: Any, results: Any) -> QueryGenerator[str | None]:
        results = validate_results(result if results is None else results, len(self._items))
        errors = {i: value for i, value in enumerate(results) if isinstance(value, BaseException)}
        encoded = {}
        for index, item in enumerate(self._items):
            try:
                if index not in errors:
                    encoded[item.id] = self._codec.encode_result(results[index])
            except InvalidValue as error:
                raise BadResult(f"ctx.complete: results[{index}]: {error}") from None
        self.has_transactional_completion = self._task.has_side_effects = True
        self.completion_errors = errors
        queries = generate_item_completion_queries(self._task.token, encoded)
        transaction_id, self.has_cancelled_item = yield from queries
        return transaction_id

    def _describe_task(self) -> str:
        return f"the batch of task {self.id}, or one of its items,"

    def __repr__(self) -> str:
        return f"<Context of a batch of {len(self._items)} items of {self.name}>"


def validate_results(results: object, item_count: int) -> Sequence[Any]:
    """Return a result for each item. Raise `BadResult` unless `results` is such a list, or None."""
    if results is None:
        return [None] * item_count
    if not isinstance(results, list | tuple):
        raise BadResult(
            "the results of a batch must be None or a list with a value for each item, not "
            f"{type(results).__name__}"
        )
    if len(results) != item_count:
        raise BadResult(
            f"the batch has {item_count} items and {len(results)} results: give one result or "
            "exception for each item, in the same order"
        )
    return results


def _refuse_member(name: str) -> NoReturn:
    raise WorkflowError(
        f"ctx.{name} cannot be used in a batch handler: it belongs to one task, and a retry puts "
        "the items into other batches; use it in a task declared with @app.task"
    )


def _create_refusal(name: str) -> property:
    return property(lambda _: _refuse_member(name))


for _name in vars(Context).keys() - _SUPPORTED_MEMBERS:
    if not _name.startswith("_"):
        setattr(BatchContext, _name, _create_refusal(_name))
