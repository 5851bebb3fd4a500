"""A filter over tasks, and the indexes that can find its matches.

Each index sorts tasks into groups, such as one state of one name in one queue, and each group by
id. A statement probes each group that a filter allows once, so its cost is proportional to the
number of groups and not to the number of tasks.

In SQL, the current group's values have the aliases `group_state`, `group_queue` and so on.
"""

from collections.abc import Collection
from string.templatelib import Template
from typing import Any

import msgspec

from pgtasks.dao.fragments import IN_BROWSE_INDEX, select_distinct
from pgtasks.db.statement import SCHEMA, join_sql
from pgtasks.model.task import State

# The names of the `TaskFilter` fields that exclude some tasks. They determine a statement's text.
type ActiveFields = frozenset[str]

STATE_ARRAY = t"text[]::{SCHEMA}.task_state[]"

_COLUMNS = {
    "state": t"state",
    "queue": t"queue",
    "name": t"name",
    "schedule": t"schedule",
    "reason": t"coalesce(reason, '')",
    "error_class": t"coalesce(errors -> -1 ->> 'class', '')",
}

ARRAY_PARAMETERS = {field: t"{Template('$' + field)}::text[]" for field in _COLUMNS}
ARRAY_PARAMETERS["state"] = t"$state::{STATE_ARRAY}"
_ALIASES = {field: t"{'group_' + field:i}" for field in _COLUMNS}

_CONDITIONS = {
    **{field: t"{column} = ANY({ARRAY_PARAMETERS[field]})" for field, column in _COLUMNS.items()},
    "id": t"id = ANY($id::bigint[])",
    "parent": t"parent_id = ANY($parent::bigint[])",
    "fair_key": t"fair_key = ANY($fair_key::text[])",
    "min_attempts": t"attempt >= $min_attempts::integer",
    "args": t"args::jsonb @> $args::text::jsonb",
}


class TaskFilter(msgspec.Struct, frozen=True):
    """A validated filter. A field that is None matches every task. `args` is JSON text."""

    id: list[int] | None = None
    queue: list[str] | None = None
    state: list[str] | None = None
    name: list[str] | None = None
    parent: list[int] | None = None
    schedule: list[str] | None = None
    reason: list[str] | None = None
    error_class: list[str] | None = None
    fair_key: list[str] | None = None
    min_attempts: int | None = None
    args: str | None = None

    @property
    def states(self) -> list[str]:
        """The states that match."""
        return [state.value for state in State] if self.state is None else self.state

    @property
    def active_fields(self) -> ActiveFields:
        """The names of the fields that exclude some tasks."""
        return frozenset(name for name in _CONDITIONS if getattr(self, name) not in (None, 0, "{}"))

    @property
    def params(self) -> dict[str, Any]:
        """The parameters for a statement that was built from `active_fields`."""
        return {**msgspec.structs.asdict(self), "state": self.states}


def build_condition(fields: ActiveFields) -> Template:
    """Return the condition that a task matches a filter's `fields`."""
    conditions = [_CONDITIONS[name] for name in TaskFilter.__struct_fields__ if name in fields]
    return join_sql(t" AND ", conditions or [t"true"])


class Index(msgspec.Struct, frozen=True):
    """A partial index on `tasks`. The state and then `fields` are the key of a group."""

    predicate: Template
    fields: tuple[str, ...]

    @property
    def aliases(self) -> Template:
        """The list of aliases for a group's key."""
        return join_sql(t", ", [_ALIASES[field] for field in ("state", *self.fields)])

    @property
    def group_members(self) -> Template:
        """FROM and WHERE for a group's tasks. Order by `state, id` to exclude the primary key."""
        return t"FROM {SCHEMA}.tasks WHERE {self._match_group(t'ANY(ARRAY[group_state])')}"

    def list_groups(self, active_fields: Collection[str] = ()) -> Template:
        """Return FROM items for the groups of `$state`. An active field reads its parameter."""
        items = [t"unnest({ARRAY_PARAMETERS['state']}) AS states(group_state)"]
        for field in self.fields:
            requested = t"unnest({ARRAY_PARAMETERS[field]})"
            values = requested if field in active_fields else self.select_values(field)
            items.append(t"LATERAL {values} AS {field + '_values':i}({_ALIASES[field]})")
        return join_sql(t", ", items)

    def select_values(self, field: str) -> Template:
        """Return a subquery for the stored values of `field`, within the key's earlier fields."""
        prefix = Index(self.predicate, self.fields[: self.fields.index(field)])
        return select_distinct(_COLUMNS[field], prefix._match_group(t"group_state"))

    def _match_group(self, state: Template) -> Template:
        equalities = [t"{_COLUMNS[field]} = {_ALIASES[field]}" for field in self.fields]
        return join_sql(t" AND ", [self.predicate, t"state = {state}", *equalities])


_HAS_ERRORS = t"(errors <> '[]' OR reason IS NOT NULL OR attempt > 1)"

BY_QUEUE = Index(IN_BROWSE_INDEX, ("queue",))
BY_NAME = Index(IN_BROWSE_INDEX, ("queue", "name"))
# The tasks that those two exclude: completed tasks with their own `retention` option.
RETAINED_BY_QUEUE = Index(t"keep_until IS NOT NULL", BY_QUEUE.fields)
RETAINED_BY_NAME = Index(RETAINED_BY_QUEUE.predicate, BY_NAME.fields)
BY_SCHEDULE = Index(t"schedule IS NOT NULL", ("schedule", "queue", "name"))
BY_ERROR = Index(_HAS_ERRORS, ("name", "error_class"))
BY_REASON = Index(_HAS_ERRORS, ("name", "error_class", "reason"))
BY_REASON_AND_QUEUE = Index(_HAS_ERRORS, (*BY_REASON.fields, "queue"))

NEWEST_FIRST = t"ORDER BY state DESC, id DESC"
OLDEST_FIRST = t"ORDER BY state, id"
