"""Acquiring and releasing unique keys outside an enqueue."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import msgspec

from pgtasks.dao.fragments import NOW, to_epoch
from pgtasks.db.statement import SCHEMA, QueryExecutor, Statement, dump_json
from pgtasks.errors import RowLockedError
from pgtasks.model.new_task import NewTask
from pgtasks.model.transitions import LockedTaskRow

# Each key that an open transaction holds costs lock timeouts, which delay other jobs.
_MAX_LOCKED_KEYS = 3

# A throttled key outlives its task: it is inserted again, to expire when the throttle ends.
# A locked key has expired already, and a caller is replacing it.
_RELEASE_KEYS = Statement(t"""
    WITH released AS (
        DELETE FROM {SCHEMA}.unique_keys WHERE ctid = ANY(ARRAY(
            SELECT held.ctid
            FROM json_to_recordset($keys::text::json) AS finished(key text, id bigint), LATERAL (
                SELECT ctid FROM {SCHEMA}.unique_keys
                WHERE key = finished.key AND task_id = finished.id
                FOR UPDATE SKIP LOCKED
            ) AS held
        ))
        RETURNING key, task_id, throttled_until
    )
    INSERT INTO {SCHEMA}.unique_keys
    SELECT key, task_id, throttled_until, throttled_until FROM released
    WHERE throttled_until > {NOW}
""")

# Returns the seconds that remain of the key's throttle.
_DELETE_KEY = Statement(t"""
    DELETE FROM {SCHEMA}.unique_keys WHERE key = $key::text AND task_id = $id::bigint
    RETURNING {to_epoch(t"throttled_until - {NOW}")}
""")

_ACQUIRE_KEY = Statement(t"""
    SELECT {SCHEMA}.take_key($key::text, $id::bigint, NULL, $throttle::float8)
""")

_DELETE_KEYS = Statement(t"""
    DELETE FROM {SCHEMA}.unique_keys
    USING json_to_recordset($keys::text::json) AS task(old_key text, id bigint)
    WHERE key = ANY(ARRAY[task.old_key]) AND task_id = task.id
""")

_ACQUIRE_KEYS = Statement(t"""
    SELECT id, {SCHEMA}.take_key(new_key, id, ttl, throttle)
    FROM json_to_recordset($keys::text::json)
        AS task(id bigint, new_key text, ttl float8, throttle float8)
    WHERE new_key IS NOT NULL
""")

_SELECT_LOCK_TIMEOUT = Statement(t"SELECT current_setting('lock_timeout')")
_SET_LOCK_TIMEOUT = Statement(t"SELECT set_config('lock_timeout', $timeout::text, true)")

_CREATE_SAVEPOINT = Statement(t"SAVEPOINT unique_key")
_ROLL_BACK_TO_SAVEPOINT = Statement(t"ROLLBACK TO unique_key")
_RELEASE_SAVEPOINT = Statement(t"RELEASE unique_key")


class KeyChange(msgspec.Struct, frozen=True):
    """The unique key that an existing task holds, and the one that it needs instead."""

    id: int
    old_key: str | None
    new_key: str | None
    ttl: float | None
    throttle: float | None


def use_short_key_timeout(
    tx: QueryExecutor, tasks: Iterable[NewTask]
) -> AbstractContextManager[None]:
    """In the block, raise `RowLockedError` if another transaction locks a key of `tasks`."""
    return _use_short_lock_timeout(tx) if any(task.unique_key for task in tasks) else nullcontext()


def release_unique_keys(tx: QueryExecutor, rows: Iterable[LockedTaskRow]) -> None:
    """Release the unique keys that the finished tasks in `rows` hold."""
    if keys := [{"key": row.unique_key, "id": row.id} for row in rows if row.unique_key]:
        tx.run(_RELEASE_KEYS, keys=dump_json(keys))


def reacquire_unique_key(tx: QueryExecutor, key: str, task_id: int) -> int:
    """Acquire `key` for a revived task, keeping its remaining throttle. Return the holder id."""
    deleted = tx.run(_DELETE_KEY, key=key, id=task_id)
    throttle = deleted[0][0] if deleted else None
    return int(tx.run(_ACQUIRE_KEY, key=key, id=task_id, throttle=throttle)[0][0])


def replace_unique_keys(tx: QueryExecutor, changes: Sequence[KeyChange]) -> dict[int, int | None]:
    """Apply `changes` in order. Return the holder id of each task's new key, or else its own id.

    The holder is `None` if another transaction locks the key. After `_MAX_LOCKED_KEYS` such keys
    the remaining tasks are omitted.
    """
    holder_ids: dict[int, int | None] = {}
    locked_keys: set[str | None] = set()
    remaining, size = list(changes), len(changes)
    while remaining and len(locked_keys) < _MAX_LOCKED_KEYS:
        if (acquired := _try_replace_keys(tx, remaining[:size])) is not None:
            holder_ids |= acquired
            remaining, size = remaining[size:], 2 * size
        elif min(size, len(remaining)) > 1:
            size = 1
        else:
            first, key = remaining[0], remaining[0].new_key
            locked_keys.add(key or first.old_key)
            holder_ids |= {
                c.id: None for c in remaining if c is first or (key and c.new_key == key)
            }
            remaining = [change for change in remaining if change.id not in holder_ids]
    return holder_ids


def _try_replace_keys(tx: QueryExecutor, changes: list[KeyChange]) -> dict[int, int] | None:
    """Apply all of `changes`, or return `None` and apply none if one of the keys is locked."""
    holder_ids = {change.id: change.id for change in changes}
    if not (keyed := [change for change in changes if change.old_key or change.new_key]):
        return holder_ids
    tx.run(_CREATE_SAVEPOINT)
    try:
        with _use_short_lock_timeout(tx):
            tx.run(_DELETE_KEYS, keys=dump_json([change for change in keyed if change.old_key]))
            holder_ids.update(tx.run(_ACQUIRE_KEYS, keys=dump_json(keyed)))
    except RowLockedError:
        tx.run(_ROLL_BACK_TO_SAVEPOINT)
        tx.run(_RELEASE_SAVEPOINT)
        return None
    tx.run(_RELEASE_SAVEPOINT)
    return holder_ids


@contextmanager
def _use_short_lock_timeout(tx: QueryExecutor) -> Iterator[None]:
    [(previous_timeout,)] = tx.run(_SELECT_LOCK_TIMEOUT)
    tx.run(_SET_LOCK_TIMEOUT, timeout="20ms")
    yield
    tx.run(_SET_LOCK_TIMEOUT, timeout=previous_timeout)
