"""Overrides and pauses of limits (table `limit_overrides`), which admission reads.

`key` is the limit's name, as rendered for a task. A change takes back the admission of the limit's
pending tasks, so it applies to every task that no worker has claimed.
"""

from collections.abc import Collection, Iterable

from pgtasks.dao.flow_control.limit_states import select_overrides, select_unstarted_ids
from pgtasks.dao.flow_control.requests import schedule_requests
from pgtasks.dao.flow_control.wait_queues import revoke_admission
from pgtasks.dao.fragments import NOW
from pgtasks.dao.notifications import wake_workers
from pgtasks.db.statement import SCHEMA, QueryExecutor, Statement
from pgtasks.errors import InvalidOption
from pgtasks.model.admission import LimitOverride
from pgtasks.model.keys import KeyKind, encode_key, is_hashed_key, validate_key
from pgtasks.model.outcomes import Deferred, Outcome
from pgtasks.validation import Duration, convert_to_seconds, validate_integer

_SET_VALUES = Statement(t"""
    INSERT INTO {SCHEMA}.limit_overrides AS stored (key, concurrency, rate, per)
    VALUES ($key::text, $concurrency::integer, $rate::integer, $per::float8)
    ON CONFLICT (key) DO UPDATE SET
        concurrency = coalesce(excluded.concurrency, stored.concurrency),
        rate = coalesce(excluded.rate, stored.rate), per = coalesce(excluded.per, stored.per)
    RETURNING true
""")

_RESET_VALUES = Statement(t"""
    UPDATE {SCHEMA}.limit_overrides SET concurrency = NULL, rate = NULL, per = NULL
    WHERE key = $key::text AND num_nonnulls(concurrency, rate, per) > 0 RETURNING true
""")

_PAUSE = Statement(t"""
    INSERT INTO {SCHEMA}.limit_overrides AS stored (key, paused_until)
    VALUES ($key::text, coalesce({NOW} + $seconds::float8 * interval '1 s', 'infinity'))
    ON CONFLICT (key) DO UPDATE
    SET paused_until = greatest(excluded.paused_until, stored.paused_until)
    RETURNING true
""")

_RESUME = Statement(t"""
    UPDATE {SCHEMA}.limit_overrides SET paused_until = NULL
    WHERE key = $key::text AND paused_until > {NOW} RETURNING true
""")

_DELETE_UNUSED = Statement(t"""
    DELETE FROM {SCHEMA}.limit_overrides WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM {SCHEMA}.limit_overrides
        WHERE key = ANY($keys::text[]) AND num_nonnulls(concurrency, rate, per) = 0
            AND (paused_until > {NOW}) IS NOT TRUE
        FOR UPDATE SKIP LOCKED
    ))
""")


def set_limit(
    db: QueryExecutor,
    key: str,
    *,
    concurrency: int | None = None,
    rate: int | None = None,
    per: Duration | None = None,
) -> None:
    """Override the given values of the limit `key`. Its other values stay as they are."""
    if concurrency is None and rate is None and per is None:
        raise InvalidOption(f"set_limit({key!r}) changes nothing: pass concurrency, rate or per")
    _change_limit(
        db,
        _SET_VALUES,
        key,
        concurrency=None if concurrency is None else validate_integer(concurrency, "concurrency"),
        rate=None if rate is None else validate_integer(rate, "rate"),
        per=None if per is None else convert_to_seconds(per, "per", positive=True),
    )


def reset_limit(db: QueryExecutor, key: str) -> bool:
    """Return the limit `key` to its declared values. Return whether it had an override."""
    return _change_limit(db, _RESET_VALUES, key)


def pause_limit(db: QueryExecutor, key: str, duration: Duration | None = None) -> None:
    """Admit no task at the limit `key` for `duration`, or until resumed. No pause is shortened."""
    seconds = None if duration is None else convert_to_seconds(duration, "duration")
    _change_limit(db, _PAUSE, key, seconds=seconds)


def store_deferral_pauses(tx: QueryExecutor, outcomes: Iterable[Outcome]) -> None:
    """Pause the limit that each deferral in `outcomes` names, in the transaction that stores it."""
    delays: dict[str, float] = {}
    for outcome in outcomes:
        if isinstance(outcome, Deferred) and (key := outcome.paused_key) and outcome.delay:
            delays[key] = max(delays.get(key, 0), outcome.delay)
    # Sorted, so that two transactions cannot deadlock.
    for key, seconds in sorted(delays.items()):
        _apply_change(tx, _PAUSE, key, seconds=seconds)


def resume_limit(db: QueryExecutor, key: str) -> bool:
    """End the pause of the limit `key`. Return whether it was paused."""
    return _change_limit(db, _RESUME, key)


def select_override(db: QueryExecutor, key: str) -> LimitOverride | None:
    """Return the stored override and pause of the limit `key`, if there is one."""
    return next(iter(select_overrides(db, [_build_admission_key(key)]).values()), None)


def delete_unused_overrides(tx: QueryExecutor, admission_keys: Collection[str]) -> None:
    """Delete the rows of `admission_keys` that have neither a value nor a pause in effect."""
    if admission_keys:
        tx.run(_DELETE_UNUSED, keys=list(admission_keys))


def _build_admission_key(key: str) -> str:
    key = validate_key(key, "the limit's key")
    # `list_limits` shows a long or unprintable key in its encoded form.
    return KeyKind.LIMIT.build_key(key if is_hashed_key(key) else encode_key(key))


def _change_limit(db: QueryExecutor, statement: Statement, key: str, **values: object) -> bool:
    admission_key = _build_admission_key(key)
    with db.transaction() as tx:
        return _apply_change(tx, statement, admission_key, **values)


def _apply_change(
    tx: QueryExecutor, statement: Statement, admission_key: str, **values: object
) -> bool:
    if not tx.run(statement, key=admission_key, **values):
        return False
    revoke_admission(tx, dict.fromkeys(select_unstarted_ids(tx, admission_key), admission_key))
    schedule_requests(tx, [(admission_key, 0)])
    wake_workers(tx)
    return True
