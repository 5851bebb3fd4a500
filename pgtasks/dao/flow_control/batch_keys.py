"""Changes to the batch keys of tasks, outside admission."""

from collections.abc import Mapping

from pgtasks.dao.fragments import NOW, has_key_kind
from pgtasks.db.statement import SCHEMA, QueryExecutor, Statement, dump_json
from pgtasks.model.keys import KeyKind

_BATCH_KEY = t"""(
    SELECT key FROM unnest(gates) AS key WHERE {has_key_kind(t"key", KeyKind.BATCH)} LIMIT 1
)"""

_REPLACE_KEYS = Statement(t"""
    WITH changes AS MATERIALIZED (
        SELECT key::bigint AS task_id, value COLLATE "C" AS new_key,
            (SELECT {_BATCH_KEY} FROM {SCHEMA}.tasks WHERE id = change.key::bigint) AS old_key
        FROM json_each_text($keys::text::json) AS change
    ), updated AS (
        UPDATE {SCHEMA}.tasks SET gates = array_replace(gates, old_key, new_key),
            waits_for = CASE WHEN waits_for = old_key THEN new_key ELSE waits_for END
        FROM changes WHERE id = ANY(ARRAY[task_id])
    )
    INSERT INTO {SCHEMA}.knocks (key) SELECT DISTINCT old_key FROM changes
""")

_REQUEST_ADMISSION = Statement(t"""
    INSERT INTO {SCHEMA}.knocks (key, due_at)
    SELECT DISTINCT batch_key, {NOW} + delay * interval '1 s'
    FROM json_each_text($delays::text::json) AS task,
        unnest(ARRAY[0, task.value::float8]) AS delay,
        LATERAL (
            SELECT {_BATCH_KEY} FROM {SCHEMA}.tasks WHERE id = task.key::bigint OFFSET 0
        ) AS item(batch_key)
    WHERE batch_key IS NOT NULL
""")


def replace_batch_keys(tx: QueryExecutor, keys_by_id: Mapping[int, str]) -> None:
    """Give each locked item another batch key, and request admission at its former one."""
    if keys_by_id:
        tx.run(_REPLACE_KEYS, keys=dump_json(keys_by_id))


def request_admission_for_quarantined(db: QueryExecutor, delays: Mapping[int, float]) -> None:
    """Check the batch keys of quarantined tasks now, and again after each task's delay.

    A quarantined task can neither lead nor join a batch.
    """
    if delays:
        db.run(_REQUEST_ADMISSION, delays=dump_json(delays))
