"""Finding the task that holds a unique key or a debounce key."""

from collections.abc import Iterable

from pgtasks.dao.flow_control.wait_queues import REVERSE_WAIT_ORDER
from pgtasks.dao.fragments import NOW
from pgtasks.db.statement import SCHEMA, QueryGenerator, Statement
from pgtasks.model.keys import KeyKind
from pgtasks.model.new_task import NewTask

_SELECT_UNIQUE_HOLDER = Statement(t"""
    SELECT task_id FROM {SCHEMA}.unique_keys
    WHERE key = $key::text AND (expires_at <= {NOW}) IS NOT TRUE
""")

# The newest task that waits at the key replaces the others. If none waits, the admitted one counts.
_SELECT_DEBOUNCE_HOLDER = Statement(t"""
    SELECT id FROM (
        SELECT waiter.id
        FROM unnest(ARRAY['scheduled', 'blocked']::{SCHEMA}.task_state[]) AS states(state),
        LATERAL (
            SELECT id FROM {SCHEMA}.tasks WHERE waits_for = $key::text AND state = states.state
            ORDER BY {REVERSE_WAIT_ORDER}, id DESC LIMIT 1
        ) AS waiter
        UNION ALL
        SELECT task_id FROM {SCHEMA}.key_holders holder WHERE key = $key::text
            AND (SELECT finished_at IS NULL FROM {SCHEMA}.tasks WHERE id = holder.task_id)
    ) AS candidates ORDER BY id DESC LIMIT 1
""")


def generate_holder_queries(tasks: Iterable[NewTask]) -> QueryGenerator[int | None]:
    """Return the id of the task that holds the first held unique or debounce key of `tasks`."""
    for task in tasks:
        queries = [(_SELECT_UNIQUE_HOLDER, task.unique_key)] if task.unique_key else []
        debounce_keys = filter(KeyKind.DEBOUNCE.matches, task.admission_keys or ())
        for statement, key in queries + [(_SELECT_DEBOUNCE_HOLDER, k) for k in debounce_keys]:
            if rows := (yield statement, {"key": key}):
                return int(rows[0][0])
    return None
