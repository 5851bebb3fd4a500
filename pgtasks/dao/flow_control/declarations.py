"""The table `declared_keys`: what each handler's decorator means for unresolved calls by name."""

from collections.abc import Mapping
from string.templatelib import Template

from pgtasks.db.statement import SCHEMA, QueryExecutor, Statement, dump_json
from pgtasks.model.keys import get_lane_prefix
from pgtasks.model.options import Options

# Sorted, so that concurrent calls cannot deadlock.
_UPSERT_DECLARATIONS = Statement(t"""
    INSERT INTO {SCHEMA}.declared_keys (name, lane_prefix, is_debounced)
    SELECT * FROM json_to_recordset($declarations::text::json)
        AS declared(name text, lane_prefix text, is_debounced boolean)
    WHERE (
        SELECT (lane_prefix, is_debounced)
            IS NOT DISTINCT FROM (declared.lane_prefix, declared.is_debounced)
        FROM {SCHEMA}.declared_keys WHERE name = declared.name
    ) IS NOT TRUE
    ORDER BY name
    ON CONFLICT (name) DO UPDATE
    SET lane_prefix = excluded.lane_prefix, is_debounced = excluded.is_debounced
""")


def is_declared_debounced(task_name: Template) -> Template:
    """Return a condition that is true if a worker has declared `task_name` with `debounce`."""
    return t"(SELECT is_debounced FROM {SCHEMA}.declared_keys d WHERE d.name = {task_name})"


def store_declarations(db: QueryExecutor, options_by_name: Mapping[str, Options]) -> None:
    """Insert or update the row of each task name."""
    declarations = [
        {
            "name": name,
            "lane_prefix": options.lane and get_lane_prefix(options.lane),
            "is_debounced": options.debounce is not None,
        }
        for name, options in options_by_name.items()
    ]
    db.run(_UPSERT_DECLARATIONS, declarations=dump_json(declarations))
