"""Item batches: the tasks that a batch handler receives in one call.

Items that may share a call are blocked on the same batch key. Admission makes one *leader* for each
batch claimable, and the worker that claims the leader then claims the other items.
"""

import hashlib
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from typing import Any, Self

import msgspec
from msgspec.structs import replace

from pgtasks.model.attempt import ClaimedTask
from pgtasks.model.keys import KeyKind, encode_key
from pgtasks.model.limit_costs import LimitRefusedError
from pgtasks.model.new_task import NewTask
from pgtasks.model.options import Options, load_options
from pgtasks.model.outcomes import Completed, Outcome

MAX_BATCH_SIZE = 10_000


class BatchSettings(msgspec.Struct, frozen=True):
    """The validated arguments of `@app.batch_task` that are not task options."""

    max_size: int
    max_wait: float
    group_by: str | None


class BatchKey(msgspec.Struct, frozen=True):
    """A parsed batch key. It has all that admission needs, so that no handler has to be known."""

    # The task name and the rendered `group_by`.
    group: str
    # See `compute_options_digest`.
    options_digest: str
    max_size: int
    max_wait: float
    # The size of the next batch. It is below `max_size` for the items of a batch that has failed.
    size: int

    @classmethod
    def parse(cls, key: str) -> Self:
        """Return the fields of the stored `key`."""
        group, digest, max_size, max_wait, size = key.removeprefix(KeyKind.BATCH).rsplit(",", 4)
        return cls(group, digest, int(max_size), float(max_wait), int(size))

    @property
    def wait(self) -> float:
        """Seconds that a partial batch waits. The items of a failed batch have waited already."""
        return self.max_wait if self.size == self.max_size else 0

    def __str__(self) -> str:
        return KeyKind.BATCH.build_key(",".join(map(str, msgspec.structs.astuple(self))))


class ItemOutcomes(Completed, frozen=True):
    """The outcome of a `ClaimedBatch` whose items have separate outcomes, in their order."""

    outcomes: Sequence[Outcome] = ()


class ClaimedBatch(ClaimedTask, eq=False):
    """One call of a batch handler. Runners treat it as one task, and only its items have rows."""

    items: list[ClaimedTask] = msgspec.field(default_factory=list)
    # The items that the handler receives: those that have decoded and have not expired.
    accepted_items: list[ClaimedTask] | None = None
    # By task id, each `Outcome` or `Failure` that replaces the one of the whole batch.
    classifications: dict[int, Any] = msgspec.field(default_factory=dict)
    # Set by the first write of the outcome.
    unstored_items: list[ClaimedTask] | None = None

    @classmethod
    def from_items(cls, items: list[ClaimedTask]) -> Self:
        """Return the batch of `items`, with the id, token and options of the first."""
        batch = cls(*msgspec.structs.astuple(items[0]))
        batch.items, batch.args = items, ""
        batch.metadata = batch.saved_state = batch.has_side_effects = None
        batch.attempt = max(item.attempt for item in items)
        batch.max_attempts = min(filter(None, (item.max_attempts for item in items)), default=None)
        batch.deadline = batch.deadline and _get_last_deadline(items)
        # Past this time the batch is released, which archives the expired items and no others.
        batch.start_deadline = min(filter(None, (i.start_deadline for i in items)), default=None)
        batch.requires_isolation = any(item.requires_isolation for item in items)
        # Crash recovery finds the token in the row of every item that is still active.
        batch.entry_id = abs(batch.token) if find_batch_key(batch.admission_keys) else 0
        return batch

    @property
    def is_exclusive(self) -> bool:
        """Whether any item is exclusive. The items have the same limits."""
        return max(self.items, key=lambda item: len(item.admission_keys or ())).is_exclusive

    def get_items(self) -> list[ClaimedTask]:
        """Return the items."""
        return self.items

    def copy_times_to_items(self) -> None:
        """Give each item the wait and the duration of the batch, for its events and statistics."""
        for item in self.items:
            item.claimed_at, item.received_at = self.claimed_at, self.received_at
            item.started_at, item.ended_at = self.started_at, self.ended_at

    def get_unstored_items(self) -> list[ClaimedTask]:
        """Return the items whose outcome is not stored yet, each with its part of `outcome`."""
        if self.unstored_items is None:
            self.copy_times_to_items()
            outcome = self.outcome
            outcomes = outcome.outcomes if isinstance(outcome, ItemOutcomes) else None
            for index, item in enumerate(self.items):
                item.outcome, item.args = outcomes[index] if outcomes else outcome, ""
                # `ctx.complete` is the only side effect that a batch can have.
                item.may_have_completion = bool(self.has_side_effects)
            self.unstored_items = self.items
        return self.unstored_items


def _get_last_deadline(items: list[ClaimedTask]) -> float | None:
    deadlines = [item.deadline for item in items if item.deadline]
    return max(deadlines) if len(deadlines) == len(items) else None


def validate_item_options(options: Options) -> None:
    """Raise `InvalidOption` for an option that cannot work for an item of a batch handler."""
    if options.lane is not None:
        raise LimitRefusedError(
            f"lane={options.lane!r:.80} cannot be used with a batch handler: a lane admits one "
            "task at a time, so its items could never share a batch; use group_by, with "
            "limit=Limit(key, concurrency=1) for one batch at a time"
        )
    for limit in options.limits:
        if isinstance(limit.cost, str):
            raise LimitRefusedError(
                f"the cost {limit.cost!r} of Limit({limit.key!r}) cannot be used with a batch "
                "handler: a batch takes one start of each limit, so pass its cost as an integer"
            )


def find_batch_key(admission_keys: Iterable[str] | None) -> str | None:
    """Return the batch key among `admission_keys`, if there is one."""
    return next(filter(KeyKind.BATCH.matches, admission_keys or ()), None)


def compute_options_digest(
    queue: str,
    priority: int,
    fair_key: str | None,
    options: str | None,
    admission_keys: Iterable[str] | None,
) -> str:
    """Return a digest of what a batch's items share: these values, the timeouts and the limits."""
    loaded = load_options(options)
    limit_keys = sorted(filter(KeyKind.LIMIT.matches, admission_keys or ()))
    values = (queue, priority, fair_key, loaded.timeout, loaded.stall_timeout, limit_keys)
    return hashlib.sha256(msgspec.json.encode(values)).hexdigest()[:16]


def add_batch_key(task: NewTask, settings: BatchSettings, group: str | None) -> NewTask:
    """Return `task` with its batch key, which follows its debounce key and precedes its limits."""
    keys = task.admission_keys or ()
    key = BatchKey(
        encode_key(f"{len(task.name)}:{task.name}:{group or ''}"),
        compute_options_digest(task.queue, task.priority, task.fair_key, task.options, keys),
        settings.max_size,
        settings.max_wait,
        settings.max_size,
    )
    keys = tuple(sorted([str(key), *keys], key=_get_admission_order))
    return replace(task, admission_keys=keys, waits_for=keys[0])


def set_fair_key(task: NewTask, fair_key: str) -> NewTask:
    """Return `task` with `fair_key`, and for an item with the batch key that follows from it."""
    task, keys = replace(task, fair_key=fair_key), task.admission_keys or ()
    if not (old_key := find_batch_key(keys)):
        return task
    digest = compute_options_digest(task.queue, task.priority, fair_key, task.options, keys)
    keys = tuple(update_options_digest(key, digest) if key == old_key else key for key in keys)
    return replace(task, admission_keys=keys, waits_for=keys[0])


def _get_admission_order(key: str) -> int:
    return 2 if KeyKind.LIMIT.matches(key) else int(KeyKind.BATCH.matches(key))


def update_options_digest(key: str, digest: str) -> str:
    """Return `key` for an item whose options have changed."""
    return str(replace(BatchKey.parse(key), options_digest=digest))


def resize_batch_key(key: str, size: int | None) -> str:
    """Return `key` for batches of at most `size` items, or if that is `None` of `max_size`."""
    parsed = BatchKey.parse(key)
    return str(replace(parsed, size=max(min(size, parsed.size), 1) if size else parsed.max_size))


def group_claimed_items(
    tasks: Iterable[ClaimedTask], names: Container[str] | None = None
) -> list[ClaimedTask]:
    """Return the active `tasks`, with the items of each batch replaced by their `ClaimedBatch`.

    If `names` is given, only tasks with those names are items.
    """
    grouped: list[ClaimedTask] = []
    items_by_claim: dict[tuple[int, str], list[ClaimedTask]] = defaultdict(list)
    for task in tasks:
        key = find_batch_key(task.admission_keys) if names is None or task.name in names else None
        (items_by_claim[task.token, key] if key else grouped).append(task)
    return [*grouped, *map(ClaimedBatch.from_items, items_by_claim.values())]
