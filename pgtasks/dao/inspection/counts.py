"""Counts that read a bounded number of rows, and report whether they reached the bound."""

import functools
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import NamedTuple

from pgtasks.dao.inspection import filters
from pgtasks.dao.inspection.filters import ARRAY_PARAMETERS, BY_ERROR, BY_QUEUE, BY_REASON, Index
from pgtasks.db.statement import SCHEMA, QueryExecutor, Statement, join_sql
from pgtasks.model.task import FINISHED_STATES, State

_INITIAL_CAP = 20
# The number of rows that one call may read.
_UNFINISHED_BUDGET = 50_000
_FINISHED_BUDGET = 20_000
# An expression index allows no index-only scan, so each of these rows costs a heap page.
_FAILURE_BUDGET = 5_000

_FAILED_STATES = ["archived", "retry"]

_SELECT_FAILURE_GROUPS = Statement(
    t"SELECT group_state::text, group_name, group_error_class FROM {BY_ERROR.list_groups()}"
)

_SELECT_LATEST_FAILURES = Statement(t"""
    SELECT group_name, group_error_class, latest.*
    FROM unnest($names::text[], $classes::text[]) requested(group_name, group_error_class),
    LATERAL (
        SELECT id, coalesce(errors -> -1 ->> 'message', ''),
            coalesce(finished_at, (errors -> -1 ->> 'time')::timestamptz, updated_at)
        FROM {SCHEMA}.tasks WHERE id = (
            SELECT max((SELECT id {BY_REASON.group_members} {filters.NEWEST_FIRST} LIMIT 1))
            FROM unnest({ARRAY_PARAMETERS["state"]}) AS states(group_state),
            LATERAL {BY_REASON.select_values("reason")} AS reasons(group_reason)
        ) OFFSET 0
    ) AS latest
""")

type GroupKey = tuple[str, ...]


class Count(NamedTuple):
    """A number of tasks, which is a lower bound if `capped` is true."""

    value: int
    capped: bool


class LatestFailure(NamedTuple):
    """The newest archived or retrying task with one name and error class."""

    name: str
    error_class: str
    task_id: int
    message: str
    failed_at: datetime


def count_by_queue(db: QueryExecutor, queues: Sequence[str]) -> dict[GroupKey, Count]:
    """Count the tasks in `queues` by (state, queue)."""

    def count_states(index: Index, states: Iterable[State], budget: int) -> dict[GroupKey, Count]:
        groups = [(state.value, queue) for state in states for queue in queues]
        return _count_within_budget(db, index, groups, budget)

    counts = count_states(BY_QUEUE, set(State) - FINISHED_STATES, _UNFINISHED_BUDGET)
    counts |= count_states(BY_QUEUE, FINISHED_STATES, _FINISHED_BUDGET)
    retained = count_states(filters.RETAINED_BY_QUEUE, [State.COMPLETED], _FINISHED_BUDGET)
    for group, (value, capped) in retained.items():
        counts[group] = Count(counts[group].value + value, counts[group].capped or capped)
    return counts


def count_failures(db: QueryExecutor) -> dict[GroupKey, Count]:
    """Count archived and retrying tasks by (state, name, class of the last error)."""
    groups = db.run(_SELECT_FAILURE_GROUPS, state=_FAILED_STATES)
    return _count_within_budget(db, BY_ERROR, groups, _FAILURE_BUDGET)


def select_latest_failures(db: QueryExecutor, groups: Sequence[GroupKey]) -> list[LatestFailure]:
    """Return the newest failed task of each (name, error class) in `groups`."""
    names, classes = [name for name, _ in groups], [error_class for _, error_class in groups]
    rows = db.run(_SELECT_LATEST_FAILURES, names=names, classes=classes, state=_FAILED_STATES)
    return [LatestFailure(*row) for row in rows]


def _count_within_budget(
    db: QueryExecutor, index: Index, groups: Sequence[GroupKey], budget: int
) -> dict[GroupKey, Count]:
    """Count each group up to `_INITIAL_CAP`, then divide `budget` among the larger groups."""

    def count_up_to(cap: int, keys: Sequence[GroupKey]) -> dict[GroupKey, Count]:
        arrays = {name: [key[i] for key in keys] for i, name in enumerate(("state", *index.fields))}
        rows = db.run(_build_count_statement(index), **arrays, cap=cap)
        return {key: Count(min(n, cap), n > cap) for key, (n,) in zip(keys, rows, strict=True)}

    counts = count_up_to(_INITIAL_CAP, groups)
    large_groups = [group for group, count in counts.items() if count.capped]
    if large_groups and (cap := budget // len(large_groups)) > _INITIAL_CAP:
        # Users see the cap, so round it down to one significant digit.
        counts |= count_up_to(cap - cap % 10 ** (len(str(cap)) - 1), large_groups)
    return counts


@functools.cache
def _build_count_statement(index: Index) -> Statement:
    arrays = join_sql(t", ", [ARRAY_PARAMETERS[field] for field in ("state", *index.fields)])
    return Statement(t"""
        SELECT (SELECT count(*) FROM (SELECT {index.group_members} LIMIT $cap::int + 1) AS members)
        FROM unnest({arrays}) AS requested({index.aliases})
    """)
