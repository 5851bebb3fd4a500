"""The call of a batch handler: its argument, and the outcome of each of its items."""

from collections.abc import Callable
from time import monotonic

from msgspec.structs import replace

from pgtasks.client.batch_context import BatchContext, validate_results
from pgtasks.client.context import AttemptStore
from pgtasks.client.definition import TaskDefinition
from pgtasks.codec import Codec
from pgtasks.codec.signatures import Args, Kwargs
from pgtasks.errors import BadResult, InvalidValue
from pgtasks.model.attempt import ClaimedTask, StopReason
from pgtasks.model.item_batches import ClaimedBatch, ItemOutcomes
from pgtasks.model.options import load_options
from pgtasks.model.outcomes import INTERRUPTED, NO_RESULT, Completed, Failed, Outcome
from pgtasks.model.task import Reason
from pgtasks.runtime.classification import Failure, classify_error, classify_return, classify_stop


def decode_items(
    store: AttemptStore, definition: TaskDefinition, batch: ClaimedBatch
) -> tuple[Args, Kwargs]:
    """Return the handler's arguments, and create its context.

    An item that has expired or does not decode gets its failure here, and is left out. Raise
    `InvalidValue` if no item remains.
    """
    database_time = batch.claimed_at + monotonic() - batch.received_at
    values, batch.accepted_items = [], []
    for item in batch.items:
        if item.deadline and item.deadline <= database_time:
            batch.classifications[item.id] = classify_stop(StopReason.EXPIRED)
            continue
        try:
            args, kwargs = definition.codec.decode_args(item.args)
        except Exception as error:
            batch.classifications[item.id] = Failure(Reason.BAD_ARGUMENTS, error)
        else:
            values.append(args[0] if args else kwargs["item"])
            batch.accepted_items.append(item)
    if not values:
        raise InvalidValue("no item of the batch can run")
    batch.context = BatchContext(store, definition, batch, batch.accepted_items)
    return (values,), {}


def classify_batch_return(batch: ClaimedBatch, codec: Codec, value: object) -> Outcome | Failure:
    """Classify a batch whose handler returned `value`, and record its results by position."""
    items, classified = batch.accepted_items or [], classify_return(batch, codec, None)
    if not isinstance(classified, Completed):
        for index, error in batch.context.completion_errors.items():
            batch.classifications[items[index].id] = _classify_result(items[index], codec, error)
        return classified
    try:
        results = validate_results(value, len(items))
    except BadResult as error:
        return Failure(Reason.BAD_RESULT, error, is_retryable=False)
    for item, result in zip(items, results, strict=True):
        if result is not None:
            batch.classifications[item.id] = _classify_result(item, codec, result)
    return NO_RESULT


def build_item_outcomes(
    batch: ClaimedBatch,
    classified: Outcome | Failure,
    build_outcome: Callable[[ClaimedTask, Outcome | Failure], Outcome],
    on_error: Callable[[ClaimedTask, BaseException], None] | None,
) -> Outcome:
    """Return the outcome of each item: its own classification, or else that of the whole batch."""
    if not (batch.classifications or isinstance(classified, Failure | Failed)):
        return classified
    size = len(batch.accepted_items or batch.items)
    has_cancelled_item = batch.context is not None and batch.context.has_cancelled_item
    # The items share a delay, so that they are due together and form batches again.
    shared: dict[tuple[str | None, int, int | None], Outcome] = {}
    outcomes = []
    for item in batch.items:
        key = (item.options, item.attempt, item.max_attempts)
        if (own := batch.classifications.get(item.id)) is not None:
            outcomes.append(build_outcome(item, own))
        elif has_cancelled_item and item.max_attempts != 1:
            outcomes.append(INTERRUPTED)
        elif key in shared:
            if on_error and isinstance(classified, Failure):
                on_error(item, classified.error)
            outcomes.append(shared[key])
        else:
            shared[key] = _apply_batch_size(build_outcome(item, classified), item, size)
            outcomes.append(shared[key])
    batch.classifications = {}
    return ItemOutcomes(outcomes=outcomes)


def _classify_result(item: ClaimedTask, codec: Codec, result: object) -> Outcome | Failure:
    if not isinstance(result, BaseException):
        return classify_return(item, codec, result)
    try:
        return classify_error(item, result)
    except Exception as attribute_error:
        return Failure(Reason.ERROR, attribute_error)


def _apply_batch_size(outcome: Outcome, item: ClaimedTask, size: int) -> Outcome:
    """Return the outcome of `item`, if `outcome` is that of its whole batch of `size` items."""
    if not isinstance(outcome, Failed):
        return outcome
    outcome = replace(outcome, error=replace(outcome.error, attempt=item.attempt), batch_size=size)
    # One item may have caused a final failure, which then must not archive the others.
    may_be_one_item = size > 1 and outcome.error.reason not in (Reason.EXPIRED, Reason.WORKFLOW)
    if outcome.delay is None and may_be_one_item and item.attempt != item.max_attempts:
        delay = load_options(item.options).get_retry_delay(item.attempt)
        return replace(outcome, delay=delay, result=None)
    return outcome
