"""The retention on record: which app declares which task names, and how long it keeps them.

A row outlives its workers, so an app that is down keeps its tasks. Apps have no identity, so a row
without workers counts as a previous release, and loses the names that another app declares, if that
app declares all of its names or has the same bounds, or if the row has not been renewed for a week.
"""

import hashlib
from string.templatelib import Template
from typing import Any

import msgspec

from pgtasks.dao.fragments import NOW
from pgtasks.db.statement import SCHEMA, SCHEMA_NAME, QueryExecutor, Statement
from pgtasks.model.options import Retention

_RENEWAL_INTERVAL = t"interval '1 hour'"
_SHARED_NAME_TIMEOUT = t"interval '7 days'"
# The migration from 0.1.0 inserts a row without bounds, for the apps that have not started since.
_UPGRADE_ID = "upgrade"
_UPGRADE_TIMEOUT = t"interval '90 days'"

_BOUNDS = t"completed, archived, max_completed, max_archived"
_OWN_BOUNDS = t"""
    $completed::float8, $archived::float8, $max_completed::float8, $max_archived::float8
"""

_IS_SUPERSEDED = t"""
    id <> $retention_id::text AND names && $names::text[]
    AND NOT EXISTS (SELECT FROM {SCHEMA}.workers WHERE id = ANY(worker_ids))
    AND (
        names <@ $names::text[] OR ({_BOUNDS}) = ({_OWN_BOUNDS})
        OR recorded_at < {NOW} - {_SHARED_NAME_TIMEOUT}
    )
"""

# Whether `record_retention` would change more than a recent `recorded_at`.
RECORD_IS_OUTDATED = t"""(
    cardinality($names::text[]) > 0 AND NOT EXISTS (
        SELECT FROM {SCHEMA}.retentions
        WHERE id = $retention_id::text AND names = $names::text[]
            AND $worker_id::bigint = ANY(worker_ids) AND recorded_at > {NOW} - {_RENEWAL_INTERVAL}
    ) OR EXISTS (SELECT FROM {SCHEMA}.retentions WHERE {_IS_SUPERSEDED})
)"""

_LOCK_RETENTIONS = Statement(
    t"SELECT pg_advisory_xact_lock(hashtextextended({SCHEMA_NAME} || 'retention', 0))"
)

_RECORD_RETENTION = Statement(t"""
    WITH superseded AS MATERIALIZED (
        SELECT id, ARRAY(SELECT name FROM unnest(names) name WHERE name <> ALL($names::text[]))
        FROM {SCHEMA}.retentions WHERE {_IS_SUPERSEDED}
    ), deleted AS (
        DELETE FROM {SCHEMA}.retentions r USING superseded s(id, remaining_names)
        WHERE r.id = s.id AND cardinality(remaining_names) = 0
    ), updated AS (
        UPDATE {SCHEMA}.retentions r SET names = remaining_names
        FROM superseded s(id, remaining_names)
        WHERE r.id = s.id AND cardinality(remaining_names) > 0
    )
    INSERT INTO {SCHEMA}.retentions AS r (id, names, {_BOUNDS}, worker_ids)
    VALUES ($retention_id::text, $names::text[], {_OWN_BOUNDS}, ARRAY[$worker_id::bigint])
    ON CONFLICT (id) DO UPDATE SET
        names = excluded.names, recorded_at = {NOW},
        worker_ids = excluded.worker_ids || ARRAY(
            SELECT id FROM {SCHEMA}.workers
            WHERE id = ANY(r.worker_ids) AND id <> $worker_id::bigint
        )
""")


class RetentionDeclaration(msgspec.Struct, frozen=True):
    """What one process knows of retention. Without `names`, nothing is recorded."""

    retention: Retention
    names: list[str] = []
    worker_id: int = 0
    # The queues from which the process takes tasks of any name, or None for all queues.
    consumed_queues: list[str] | None = []

    @property
    def params(self) -> dict[str, Any]:
        """The parameters of this module's fragments."""
        bounds = {k: float("inf" if v is None else v) for k, v in vars(self.retention).items()}
        digest = hashlib.sha256(msgspec.json.encode([self.names, bounds])).hexdigest()[:16]
        return {**msgspec.structs.asdict(self), **bounds, "retention_id": digest}


def record_retention(db: QueryExecutor, declaration: RetentionDeclaration) -> None:
    """Insert or renew the row of `declaration`, and remove its names from superseded rows."""
    if declaration.names:
        with db.transaction() as tx:
            tx.run(_LOCK_RETENTIONS)
            tx.run(_RECORD_RETENTION, **declaration.params)


def select_bounds(name: Template, queue: Template, age_column: str, cap_column: str) -> Template:
    """Return a subquery for the maximum age and the cap of the tasks of `name` in `queue`.

    Each is the longest among the apps that declare `name`, and NULL if there is no bound. If no app
    does, each is the longest on record, unless an app may be about to declare `name`.
    """
    age, cap = t"{age_column:i}", t"{cap_column:i}"
    is_consumed = t"coalesce({queue} = ANY($consumed_queues::text[]), true)"
    return t"""(
        WITH declared AS MATERIALIZED (
            SELECT {age}, {cap} FROM {SCHEMA}.retentions WHERE {name} = ANY(names)
        ), fallback AS (
            SELECT {age}, {cap} FROM {SCHEMA}.retentions WHERE id <> {_UPGRADE_ID}
                OR (recorded_at > {NOW} - {_UPGRADE_TIMEOUT} AND NOT {is_consumed})
            UNION ALL
            SELECT {age}, {cap} FROM (VALUES ({_OWN_BOUNDS})) AS own({_BOUNDS})
            UNION ALL
            SELECT 'Infinity', 'Infinity' FROM {SCHEMA}.workers WHERE {name} = ANY(names)
        )
        SELECT nullif(max({age}), 'Infinity'), nullif(max({cap}), 'Infinity')::bigint
        FROM (TABLE declared UNION ALL SELECT * FROM fallback WHERE NOT EXISTS (TABLE declared)) b
    )"""
