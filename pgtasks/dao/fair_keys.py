"""Fair groups in indexes, and the weights of fair keys (table `fair_weights`)."""

from collections.abc import Collection
from string.templatelib import Template

from pgtasks.db.statement import SCHEMA, QueryExecutor, Statement, dump_json
from pgtasks.model.fairness import DEFAULT_WEIGHT, KEYED_GROUP_PREFIX, UNKEYED_GROUP

# A column of the indexes `tasks_ready` and `tasks_waiting`, equivalent to `get_fair_group`.
FAIR_GROUP = t"coalesce({KEYED_GROUP_PREFIX} || fair_key, {UNKEYED_GROUP})"

_SET_WEIGHT = Statement(t"""
    INSERT INTO {SCHEMA}.fair_weights (key, weight) VALUES ($key::text, $weight::float8)
    ON CONFLICT (key) DO UPDATE SET weight = excluded.weight
""")
_DELETE_WEIGHT = Statement(t"DELETE FROM {SCHEMA}.fair_weights WHERE key = $key::text")
_SELECT_GROUP_WEIGHTS = Statement(t"""
    SELECT {KEYED_GROUP_PREFIX} || key, weight FROM {SCHEMA}.fair_weights
    WHERE key = ANY(ARRAY(SELECT json_array_elements_text($keys::text::json)))
""")
_SELECT_WEIGHTS = Statement(t"SELECT key, weight FROM {SCHEMA}.fair_weights ORDER BY key")


def select_next_groups(
    condition: Template, group: Template, order: Template, start: Template, limit: Template
) -> Template:
    """Return a query for up to `limit` groups of the tasks that meet `condition`.

    The groups are in descending order, from those below `start` around to `start` itself. A row
    has the group's `name` and `weight`, and the `id` and `run_at` of its newest task. `group` and
    `order` are the index's remaining columns, and `order` is descending: a probe then finds a
    group's newest entry, and not the dead entries at its start.
    """

    def scan_groups(first_bound: Template, next_bound: Template) -> Template:
        select = t"SELECT {group} AS name, id, run_at FROM {SCHEMA}.tasks WHERE {condition}"
        first = t"ORDER BY {group} DESC, {order} LIMIT 1"
        return t"""(
            WITH RECURSIVE scan AS (
                ({select} AND {first_bound} {first})
                UNION ALL
                SELECT following.* FROM scan,
                LATERAL ({select} AND {group} < scan.name AND {next_bound} {first}) AS following
            )
            TABLE scan
        )"""

    has_wrapped = t"{group} >= {start}"
    return t"""
        SELECT groups.*, coalesce(
            (SELECT weight FROM {SCHEMA}.fair_weights WHERE key = substr(groups.name, 2)),
            {DEFAULT_WEIGHT}
        ) AS weight
        FROM (
            {scan_groups(t"{group} < {start}", t"true")}
            UNION ALL {scan_groups(has_wrapped, has_wrapped)}
            LIMIT {limit}
        ) AS groups
    """


def store_fair_weight(db: QueryExecutor, key: str, weight: float) -> None:
    """Set the weight of the stored `key`. The default weight has no row."""
    if weight == DEFAULT_WEIGHT:
        db.run(_DELETE_WEIGHT, key=key)
    else:
        db.run(_SET_WEIGHT, key=key, weight=weight)


def select_group_weights(db: QueryExecutor, keys: Collection[str]) -> dict[str, float]:
    """Return by group the weights of those of `keys` that do not have the default."""
    return dict(db.run(_SELECT_GROUP_WEIGHTS, keys=dump_json(keys))) if keys else {}


def select_fair_weights(db: QueryExecutor) -> dict[str, float]:
    """Return each weight that is not the default, in the order of the keys."""
    return dict(db.run(_SELECT_WEIGHTS))
