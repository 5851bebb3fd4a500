"""Watched tasks: those whose result or stream a client waits for. Only they send notifications.

The flag is a column of the task's row, and whoever reads it holds a lock that conflicts with
setting it. So either the writer sees the flag, or the client's next read sees the write.
"""

from string.templatelib import Template

from pgtasks.db.statement import SCHEMA, QueryExecutor, Statement

# All schemas share the channel. A notification for another schema's task causes one extra read.
WATCH_CHANNEL = "pgtasks.watches"
# A payload is one of these prefixes and a task id.
FINISHED_PREFIX = "finished:"
STREAM_PREFIX = "stream:"

# The asynchronous commit keeps the row lock short, because claims skip a locked row. A crash that
# loses the flag also disconnects the listener, after which the client sets the flag again.
_MARK_WATCHED = Statement(t"""
    WITH marked AS (
        UPDATE {SCHEMA}.tasks SET is_watched = true WHERE id = (
            SELECT id FROM {SCHEMA}.tasks WHERE id = $id::bigint AND is_watched IS NULL
            FOR NO KEY UPDATE SKIP LOCKED
        ) RETURNING set_config('synchronous_commit', 'off', true)
    )
    SELECT is_watched OR EXISTS (TABLE marked) FROM {SCHEMA}.tasks WHERE id = $id::bigint
""")


def notify_watchers(condition: Template, prefix: str = FINISHED_PREFIX) -> Template:
    """Return an expression that notifies if `condition` holds for `t`, a locked, watched row."""
    return t"""CASE WHEN t.is_watched AND {condition}
        THEN pg_notify({WATCH_CHANNEL}, {prefix} || t.id) IS NOT NULL END"""


def mark_watched(db: QueryExecutor, id: int) -> bool:
    """Set `is_watched`, unless the row is locked. Return whether the flag is set."""
    return db.run(_MARK_WATCHED, id=id) == [(True,)]
