"""Coordination between workers: notifications and advisory locks."""

from collections.abc import Iterable

from pgtasks.dao.fragments import notify_workers
from pgtasks.db.statement import SCHEMA_NAME, QueryExecutor, Statement

_NOTIFY = Statement(t"SELECT {notify_workers(t'payload')} FROM unnest($payloads::text[]) payload")

_TRY_LOCK = Statement(
    t"SELECT pg_try_advisory_xact_lock(hashtextextended({SCHEMA_NAME} || $name::text, 0))"
)


def wake_workers(db: QueryExecutor, payloads: Iterable[str] = ("",)) -> None:
    """Notify workers at commit. Each payload is a queue name, or "" for maintenance."""
    if db.notify and (payloads := list(payloads)):
        db.run(_NOTIFY, payloads=payloads, notify=True)


def try_advisory_lock(tx: QueryExecutor, name: str) -> bool:
    """Take this schema's lock `name` until the transaction ends. Return false if it is held."""
    return bool(tx.run(_TRY_LOCK, name=name)[0][0])
