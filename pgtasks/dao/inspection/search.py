"""Searching for the tasks that match a filter."""

import functools
import sys
from array import array
from collections.abc import Collection
from string.templatelib import Template

from msgspec.structs import replace

from pgtasks.dao.inspection import filters
from pgtasks.dao.inspection.filters import ActiveFields, Index, TaskFilter, build_condition
from pgtasks.dao.tasks.read import build_task_info, build_task_info_columns
from pgtasks.db.statement import SCHEMA, QueryExecutor, Statement, join_sql
from pgtasks.model.task import TaskInfo

MAX_ID = 2**63 - 1

_RECENT_ROW_COUNT = 2000
_MAX_LISTED_BYTES = 16 * 1024


def _is_oversized(column: Template) -> Template:
    """The stored size is tested first, because it is known without reading the value."""
    limit = _MAX_LISTED_BYTES
    return t"(pg_column_size({column}) > {limit} OR octet_length({column}::text) > {limit})"


# For each field that a listing may omit: the condition, and the value that replaces it.
_OMISSIONS = {
    "args": (t"t.args_size > {_MAX_LISTED_BYTES}", t"NULL"),
    "result": (_is_oversized(t"t.result"), t"NULL"),
    "errors": (_is_oversized(t"t.errors"), t"jsonb_build_array(t.errors -> -1)::text"),
}


@functools.cache
def _build_listing_columns() -> Template:
    """Return the columns of `TaskInfo`, followed by an array of the omitted fields' names."""
    values, names = {}, []
    for name, (oversized, substitute) in _OMISSIONS.items():
        values[name] = t"CASE WHEN {oversized} THEN {substitute} ELSE t.{name:i}::text END"
        names.append(t"CASE WHEN {oversized} THEN {name} END")
    omitted = t"array_remove(ARRAY[{join_sql(t', ', names)}], NULL)"
    return t"{build_task_info_columns(**values)}, {omitted}"


def select_newest_ids(
    db: QueryExecutor, task_filter: TaskFilter, before: int, limit: int
) -> list[int]:
    """Return the `limit` highest matching ids below `before`, in descending order."""

    def select_page(subset: TaskFilter, index: Index | None = None) -> list[int]:
        statement = _build_page_statement(subset.active_fields, index)
        return [id for (id,) in db.run(statement, **subset.params, before=before, limit=limit)]

    ids = select_page(task_filter)
    if len(ids) == limit or task_filter.active_fields & {"id", "parent"}:
        return ids
    states_by_index: dict[Index, list[str]] = {}
    for state in task_filter.states:
        for index in _choose_indexes(replace(task_filter, state=[state])):
            states_by_index.setdefault(index, []).append(state)
    pages = [select_page(replace(task_filter, state=s), i) for i, s in states_by_index.items()]
    return sorted({id for page in pages for id in page}, reverse=True)[:limit]


def select_listed_tasks(
    db: QueryExecutor, task_filter: TaskFilter, ids: list[int]
) -> list[tuple[TaskInfo, list[str]]]:
    """Return the tasks in `ids` that still match, newest first, each with its omitted fields."""
    statement = _build_recheck_statement(task_filter.active_fields, listing=True)
    rows = db.run(statement, **task_filter.params, ids=ids)
    return [(build_task_info(row[:-1]), row[-1]) for row in rows]


def select_matching_ids(
    db: QueryExecutor, task_filter: TaskFilter, ids: Collection[int]
) -> list[int]:
    """Return those of `ids` that match."""
    statement = _build_recheck_statement(task_filter.active_fields, listing=False)
    return [id for (id,) in db.run(statement, **task_filter.params, ids=list(ids))]


def count_tasks(db: QueryExecutor, task_filter: TaskFilter) -> int:
    """Return the exact number of tasks that match."""
    statement = _build_aggregate(_COUNT, task_filter.active_fields, _choose_indexes(task_filter))
    return int(db.run(statement, **task_filter.params)[0][0])


def select_all_matching_ids(db: QueryExecutor, task_filter: TaskFilter) -> array[int]:
    """Return the ids of all matches in one snapshot, ascending, in eight bytes each."""
    statement = _build_aggregate(_PACK_IDS, task_filter.active_fields, _choose_indexes(task_filter))
    ids = array("q", db.run(statement, **task_filter.params)[0][0] or b"")
    if sys.byteorder == "little":
        ids.byteswap()
    return ids


def _choose_indexes(task_filter: TaskFilter) -> tuple[Index, ...]:
    """Return indexes such that each matching task is in exactly one of them."""
    if task_filter.schedule is not None:
        return (filters.BY_SCHEDULE,)
    if _matches_only_tasks_with_errors(task_filter):
        return (filters.BY_REASON if task_filter.queue is None else filters.BY_REASON_AND_QUEUE,)
    retained = (filters.RETAINED_BY_NAME,) if "completed" in task_filter.states else ()
    return (filters.BY_NAME, *retained)


def _matches_only_tasks_with_errors(task_filter: TaskFilter) -> bool:
    """Return whether every match has an error, a reason or more than one attempt."""
    states, error_classes = set(task_filter.states), task_filter.error_class
    if task_filter.reason is not None or (error_classes is not None and "" not in error_classes):
        return True
    if task_filter.min_attempts:
        return task_filter.min_attempts > 1 or states.isdisjoint({"active", "completed"})
    return error_classes is not None and states <= {"retry", "archived", "cancelled"}


def _recheck(fields: ActiveFields) -> Template:
    """Return the condition for rows that are already selected. No index can serve this form."""
    return t"({build_condition(fields)}) IS TRUE"


def _select_by_id(fields: ActiveFields) -> Template | None:
    """Return a query for the matches, if the filter has `id` or `parent`."""
    if not fields & {"id", "parent"}:
        return None
    children = (
        t"ARRAY(SELECT child_id FROM {SCHEMA}.links WHERE parent_id = ANY($parent::bigint[]))"
    )
    ids = t"$id::bigint[]" if "id" in fields else children
    return t"SELECT id FROM {SCHEMA}.tasks WHERE id = ANY({ids}) AND {_recheck(fields)}"


def _select_in_group(fields: ActiveFields, index: Index) -> Template:
    condition = build_condition(fields - {"state", *index.fields})
    return t"SELECT id {index.group_members} AND {condition}"


_COUNT = t"count(*)"
_PACK_IDS = t"string_agg(int8send(id), '' ORDER BY id)"


@functools.lru_cache(maxsize=256)
def _build_aggregate(
    value: Template, fields: ActiveFields, indexes: tuple[Index, ...]
) -> Statement:
    """Return a statement for the aggregate `value` over the ids of all matches."""
    queries = (
        t"""SELECT id FROM {index.list_groups(fields)},
        LATERAL ({_select_in_group(fields, index)} OFFSET 0) AS member"""
        for index in indexes
    )
    matches = _select_by_id(fields) or join_sql(t" UNION ALL ", queries)
    return Statement(t"SELECT {value} FROM ({matches}) AS matches")


@functools.lru_cache(maxsize=256)
def _build_recheck_statement(fields: ActiveFields, *, listing: bool) -> Statement:
    columns, order = (_build_listing_columns(), t"ORDER BY id DESC") if listing else (t"id", t"")
    source = t"{SCHEMA}.tasks t WHERE id = ANY($ids::bigint[])"
    return Statement(t"SELECT {columns} FROM {source} AND {_recheck(fields)} {order}")


@functools.lru_cache(maxsize=256)
def _build_page_statement(fields: ActiveFields, index: Index | None) -> Statement:
    """Return a statement for one page of ids: by id, from the most recent rows, or from `index`."""
    page = t"ORDER BY id DESC LIMIT $limit::int"
    if by_id := _select_by_id(fields):
        return Statement(t"{by_id} AND id < $before::bigint {page}")
    if index is None:
        # Most filters fill a page from the most recent rows, whatever the number of groups.
        return Statement(t"""
            SELECT id FROM (
                SELECT * FROM {SCHEMA}.tasks WHERE id < $before::bigint
                ORDER BY id DESC LIMIT {_RECENT_ROW_COUNT}
            ) AS recent WHERE {_recheck(fields)} {page}
        """)
    # A page of n tasks can only come from the n groups that have the highest maximum ids.
    members = t"{_select_in_group(fields, index)} AND id < $before::bigint {filters.NEWEST_FIRST}"
    return Statement(t"""
        SELECT id FROM (
            SELECT {index.aliases} FROM {index.list_groups(fields)},
            LATERAL ({members} LIMIT 1) AS newest ORDER BY newest.id DESC LIMIT $limit::int
        ) AS top_groups, LATERAL ({members} LIMIT $limit::int) AS member {page}
    """)
