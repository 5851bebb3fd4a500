"""A row that is about to be inserted."""

import math
from collections.abc import Mapping, Set
from datetime import datetime
from typing import Any

import msgspec

from pgtasks.codec import encode_json
from pgtasks.model import keys
from pgtasks.model.options import (
    MAX_METADATA_BYTES,
    RUN_TIME_OPTIONS,
    Options,
    dump_options,
    get_by_name_options,
)

# The JSON keys of a stored schedule, which are also the column names.
_STORED_NAMES = {"admission_keys": "gates", "root_id": "family_id"}


class NewTask(msgspec.Struct, frozen=True, omit_defaults=True, gc=False, rename=_STORED_NAMES):
    """The column values of a task to insert. A schedule stores one as JSON."""

    name: str
    queue: str
    priority: int
    max_attempts: int | None
    options: str | None = None
    metadata: str | None = None
    run_at: datetime | None = None
    delay: float | None = None
    deadline: datetime | None = None
    # A deadline in seconds from the insert.
    deadline_seconds: float | None = None
    start_timeout: float | None = None
    waits_for: str | None = None
    admission_keys: tuple[str, ...] | None = None
    # The cost at each limit key, unless all are 1.
    costs: tuple[int, ...] | None = None
    unique_key: str | None = None
    unique_ttl: float | None = None
    throttle: float | None = None
    parent_id: int | None = None
    root_id: int | None = None
    schedule: str | None = None
    scheduled_for: datetime | None = None
    saved_state: str | None = None
    fair_key: str | None = None
    id: int | None = None
    args: str = ""


# Many calls share one row and differ in their encoded arguments, which keeps bulk enqueue cheap.
InsertParams = tuple[NewTask, str]


def build_new_task(
    name: str, explicit_options: Mapping[str, Any], stored_names: Set[str] = RUN_TIME_OPTIONS
) -> NewTask:
    """Return the columns that do not depend on the arguments."""
    options = Options(**explicit_options)
    # The `debounce` of a call by name may exceed the declared `debounce_max_wait`.
    debounce = min(options.debounce or 0, options.debounce_max_wait or math.inf)
    return NewTask(
        name,
        options.queue,
        options.priority,
        options.max_attempts,
        options=dump_options(explicit_options, stored_names),
        metadata=dump_metadata(options.metadata),
        run_at=options.run_at,
        delay=debounce or options.delay,
        deadline=options.deadline if isinstance(options.deadline, datetime) else None,
        deadline_seconds=options.deadline if isinstance(options.deadline, float) else None,
        start_timeout=options.start_timeout,
        unique_ttl=options.unique_ttl,
        throttle=options.throttle,
    )


def build_new_task_by_name(name: str, explicit_options: Mapping[str, Any]) -> NewTask:
    """Return a row that is blocked until a worker applies the handler's declared options."""
    task = build_new_task(name, explicit_options, get_by_name_options(explicit_options))
    return msgspec.structs.replace(task, waits_for=keys.KeyKind.HANDLER.build_key(name))


def apply_keys(
    task: NewTask,
    *,
    unique: str | None,
    debounced: bool,
    lane: str | None,
    limits: Mapping[str, int],
    fair_key: str | None = None,
) -> NewTask:
    """Return `task` with its unique key, fair key, and debounce, lane and limit admission keys.

    `limits` has the cost at each limit.
    """
    admission_keys = []
    unique_key = None
    if unique is not None:
        # The length prefix distinguishes name "a", key "b:c" from name "a:b", key "c".
        scoped_key = f"{len(task.name)}:{task.name}:{unique}"
        if debounced:
            admission_keys.append(keys.KeyKind.DEBOUNCE.build_key(keys.encode_key(scoped_key)))
        else:
            unique_key = keys.encode_key(scoped_key)
    if lane is not None:
        admission_keys.append(keys.KeyKind.LANE.build_key(keys.encode_key(lane)))
    for limit in limits:
        admission_keys.append(keys.KeyKind.LIMIT.build_key(keys.encode_key(limit)))
    return msgspec.structs.replace(
        task,
        unique_key=unique_key,
        fair_key=None if fair_key is None else keys.encode_key(fair_key),
        admission_keys=tuple(admission_keys) or None,
        costs=tuple(limits.values()) if sum(limits.values()) > len(limits) else None,
        waits_for=task.waits_for or (admission_keys[0] if admission_keys else None),
    )


def dump_metadata(metadata: Mapping[str, Any] | None) -> str | None:
    """Return the JSON for the `metadata` column, or None if `metadata` is empty."""
    return encode_json(metadata, "metadata", MAX_METADATA_BYTES) if metadata else None
