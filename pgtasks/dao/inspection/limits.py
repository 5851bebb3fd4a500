"""Listing the limits that are in use. The rows read for a page are bounded."""

from collections.abc import Collection
from itertools import starmap

import msgspec

from pgtasks.dao.flow_control.wait_queues import WAIT_ORDER, WAIT_QUEUE
from pgtasks.dao.fragments import NOW, select_distinct, to_epoch
from pgtasks.db.statement import SCHEMA, QueryExecutor, Statement, dump_json
from pgtasks.model.keys import KeyKind

_KEY_RANGE = t"key >= $first_key::text AND key < {KeyKind.LIMIT.upper_bound}"
_WAITS_IN_RANGE = t"waits_for >= $first_key::text AND waits_for < {KeyKind.LIMIT.upper_bound}"

# A limit that no worker has seen yet has waiting tasks, but no row in `gates`.
_SELECT_KEYS = Statement(t"""
    (SELECT key FROM {SCHEMA}.gates WHERE {_KEY_RANGE} ORDER BY key LIMIT $limit::integer)
    UNION ALL (
        SELECT key FROM {SCHEMA}.limit_overrides
        WHERE {_KEY_RANGE} AND (num_nonnulls(concurrency, rate, per) > 0 OR paused_until > {NOW})
        ORDER BY key LIMIT $limit::integer
    ) UNION ALL (
        SELECT value FROM {select_distinct(t"waits_for", _WAITS_IN_RANGE, ascending=True)} AS keys
        LIMIT $limit::integer
    )
""")

_SELECT_HEAD = t"""
    SELECT {WAIT_QUEUE}, gates FROM {SCHEMA}.tasks
    WHERE waits_for = request.key AND state = 'blocked'
"""
# Only the first task of a wait queue moves to the limit that refuses it. The others stay blocked on
# another of their limits, in a wait queue of the same name.
_SELECT_BLOCKED = t"""
    WITH RECURSIVE heads(wait_queue, keys) AS (
        ({_SELECT_HEAD} ORDER BY 1 LIMIT 1)
        UNION ALL
        SELECT next.* FROM heads,
        LATERAL ({_SELECT_HEAD} AND {WAIT_QUEUE} > heads.wait_queue ORDER BY 1 LIMIT 1) AS next
    )
    SELECT member.run_at FROM heads, unnest(heads.keys) AS other(key), LATERAL (
        SELECT run_at FROM {SCHEMA}.tasks
        WHERE waits_for = other.key AND state = 'blocked' AND {WAIT_QUEUE} = heads.wait_queue
        ORDER BY {WAIT_ORDER}, id LIMIT $cap::integer
    ) AS member
    LIMIT $cap::integer
"""

_SELECT_COUNTS = Statement(t"""
    SELECT request.key, held.running, held.pending + blocked.total,
        {to_epoch(t"{NOW} - least(held.run_at, blocked.run_at)")},
        greatest(held.total, blocked.total) >= $cap::integer, sample.gates, sample.options
    FROM json_array_elements_text($keys::text::json) AS request(key)
    CROSS JOIN LATERAL (
        SELECT count(*), count(*) FILTER (WHERE state = 'active'),
            count(*) FILTER (WHERE state = 'pending'), min(run_at) FILTER (WHERE state = 'pending')
        FROM (
            SELECT task_id FROM {SCHEMA}.key_holders WHERE key = request.key LIMIT $cap::integer
        ) AS holder LEFT JOIN LATERAL (
            SELECT state, run_at FROM {SCHEMA}.tasks WHERE id = holder.task_id OFFSET 0
        ) AS task ON true
    ) AS held(total, running, pending, run_at)
    CROSS JOIN LATERAL (
        SELECT count(*), min(run_at) FROM ({_SELECT_BLOCKED}) AS members
    ) AS blocked(total, run_at)
    LEFT JOIN LATERAL (
        SELECT gates, options FROM {SCHEMA}.tasks WHERE waits_for = request.key
        ORDER BY state, {WAIT_ORDER}, id LIMIT 1
    ) AS sample ON true
""")


class LimitCounts(msgspec.Struct, frozen=True):
    """The tasks of one limit, with the admission keys and options of one that waits for it."""

    key: str
    running: int
    waiting: int
    oldest_wait: float | None
    is_capped: bool
    sample_keys: list[str] | None
    sample_options: str | None


def select_limit_keys(db: QueryExecutor, first_key: str, limit: int) -> list[str]:
    """Return the first `limit` admission keys of limits in use, from `first_key` on."""
    return sorted({key for (key,) in db.run(_SELECT_KEYS, first_key=first_key, limit=limit)})[
        :limit
    ]


def select_limit_counts(db: QueryExecutor, keys: Collection[str], cap: int) -> list[LimitCounts]:
    """Count up to `cap` holders and `cap` blocked tasks for each of `keys`."""
    return list(starmap(LimitCounts, db.run(_SELECT_COUNTS, keys=dump_json(keys), cap=cap)))
