"""The table `subscriptions`, and the tasks that transitions enqueue for its subscribers.

A row outlives its workers, so an app that is down misses no event. Apps have no identity, so a
worker counts as a later release of a row's app if it declares that subscriber, or at least half of
the app's other tasks. It deletes the rows that it does not declare once their workers are gone.
"""

import hashlib
from collections.abc import Collection, Iterable, Sequence

import msgspec

from pgtasks.dao.fragments import NOW
from pgtasks.dao.tasks.insert import insert_tasks
from pgtasks.db.statement import SCHEMA, QueryExecutor, Statement, dump_json, split_into_batches
from pgtasks.model.events import Event, build_transition_events
from pgtasks.model.new_task import NewTask, build_new_task_by_name
from pgtasks.model.subscriptions import SUBSCRIPTION_KINDS, Subscription
from pgtasks.model.task import Reason
from pgtasks.model.transitions import Transition

_RENEWAL_INTERVAL = t"interval '10 minutes'"
# A worker that started before a row was declared may be the earlier release, so it waits this long.
_UNRENEWED_TIMEOUT = t"interval '1 hour'"
_EVENT_BYTES = 1000

HAS_SUBSCRIPTIONS = t"EXISTS (SELECT FROM {SCHEMA}.subscriptions)"

# For `tasks t`. The array is computed once for each statement.
HAS_NO_COMPLETION_SUBSCRIBER = t"""t.name NOT LIKE ALL (ARRAY(
    SELECT unnest(name_patterns) FROM {SCHEMA}.subscriptions WHERE 'completed' = ANY(kinds)
))"""

# Sorted, so that concurrent calls cannot deadlock.
_UPSERT_SUBSCRIPTIONS = Statement(t"""
    INSERT INTO {SCHEMA}.subscriptions AS s
        (name, digest, aliases, parameter, queue, kinds, name_patterns, app_names, worker_ids)
    SELECT *, array_remove($app_names::text[], name), ARRAY(
        SELECT id FROM {SCHEMA}.workers WHERE id = $worker_id::bigint
    )
    FROM json_to_recordset($subscriptions::text::json) AS declared(
        name text, digest text, aliases text[], parameter text, queue text, kinds text[],
        name_patterns text[]
    )
    WHERE NOT EXISTS (
        SELECT FROM {SCHEMA}.subscriptions WHERE (name, digest) = (declared.name, declared.digest)
            AND renewed_at > {NOW} - {_RENEWAL_INTERVAL} AND NOT EXISTS (
                SELECT FROM {SCHEMA}.workers WHERE id = $worker_id::bigint AND id <> ALL(worker_ids)
            )
    )
    ORDER BY name
    ON CONFLICT (name, digest) DO UPDATE SET
        app_names = excluded.app_names, renewed_at = {NOW},
        declared_at = CASE WHEN excluded.worker_ids <@ s.worker_ids THEN s.declared_at
            ELSE {NOW} END,
        worker_ids = ARRAY(
            SELECT id FROM {SCHEMA}.workers WHERE id = ANY(s.worker_ids || excluded.worker_ids)
        )
""")

_DELETE_SUPERSEDED = Statement(t"""
    DELETE FROM {SCHEMA}.subscriptions WHERE ctid = ANY(ARRAY(
        SELECT s.ctid FROM {SCHEMA}.subscriptions s, {SCHEMA}.workers w
        WHERE w.id = $worker_id::bigint AND digest <> ALL($digests::text[])
            AND (w.started_at > declared_at OR renewed_at < {NOW} - {_UNRENEWED_TIMEOUT})
            AND NOT EXISTS (SELECT FROM {SCHEMA}.workers WHERE id = ANY(worker_ids))
            AND w.names IS NOT NULL AND (name = ANY(w.names) OR (
                SELECT 2 * count(*) FILTER (WHERE app_name = ANY(w.names)) >= greatest(count(*), 1)
                FROM unnest(app_names) AS app_name
            ))
        FOR UPDATE OF s SKIP LOCKED
    ))
""")

_DELETE_BY_NAME = Statement(
    t"DELETE FROM {SCHEMA}.subscriptions WHERE name = $name::text RETURNING name"
)

_SELECT_SUBSCRIBERS = Statement(t"SELECT DISTINCT name FROM {SCHEMA}.subscriptions ORDER BY name")

# During a deploy a subscriber has several rows, of which the latest that matches is used. The error
# is read back, because it has its time, and is escaped for the database's encoding.
_SELECT_MATCHES = Statement(t"""
    WITH versions AS MATERIALIZED (
        SELECT name, parameter, queue, kinds, name_patterns, declared_at FROM {SCHEMA}.subscriptions
        WHERE name <> ALL(ARRAY(SELECT unnest(aliases) FROM {SCHEMA}.subscriptions))
    )
    SELECT event.index, matched.subscribers,
        (SELECT (errors -> -1)::text FROM {SCHEMA}.tasks WHERE id = event.id AND event.has_error)
    FROM json_to_recordset($events::text::json)
        AS event(index integer, id bigint, kind text, name text, root_id bigint, has_error boolean),
    LATERAL (
        SELECT array_agg(ARRAY[name, parameter COLLATE "C", queue]) FROM (
            SELECT DISTINCT ON (name) * FROM versions
            WHERE event.kind = ANY(kinds) AND event.name LIKE ANY(name_patterns)
            ORDER BY name, declared_at DESC
        ) AS latest
    ) AS matched(subscribers)
    WHERE matched.subscribers IS NOT NULL
        AND NOT ARRAY[event.name, (SELECT name FROM {SCHEMA}.tasks WHERE id = event.root_id)]
            && ARRAY(SELECT unnest(aliases || name) FROM {SCHEMA}.subscriptions)
""")


def record_subscriptions(
    db: QueryExecutor,
    subscriptions: Collection[Subscription],
    app_names: Iterable[str],
    worker_id: int | None,
) -> None:
    """Insert or renew `subscriptions`, declared by an app whose tasks are `app_names`."""
    if subscriptions:
        rows = [{**msgspec.structs.asdict(s), "digest": _compute_digest(s)} for s in subscriptions]
        params = {"app_names": sorted(set(app_names)), "worker_id": worker_id}
        db.run(_UPSERT_SUBSCRIPTIONS, subscriptions=dump_json(rows), **params)


def delete_superseded_subscriptions(
    db: QueryExecutor, subscriptions: Collection[Subscription], worker_id: int
) -> None:
    """Delete the rows that the release of `worker_id`, which has `subscriptions`, supersedes."""
    digests = list(map(_compute_digest, subscriptions))
    db.run(_DELETE_SUPERSEDED, digests=digests, worker_id=worker_id)


def delete_subscription(db: QueryExecutor, name: str) -> bool:
    """Delete every row of the subscriber `name`. Return whether it had one."""
    return bool(db.run(_DELETE_BY_NAME, name=name))


def select_subscriber_names(db: QueryExecutor) -> list[str]:
    """Return the names of the subscribers on record, sorted."""
    return [name for (name,) in db.run(_SELECT_SUBSCRIBERS)]


def enqueue_subscribers(tx: QueryExecutor, transitions: Sequence[Transition]) -> None:
    """Insert one task for each event of the written `transitions` and each of its subscribers.

    A deleted task causes no event, nor does a subscriber's task or a descendant of one.
    """
    sized = (
        ((event, transition.row.root_id), _get_event_size(event))
        for transition in transitions
        if transition.update.reason != Reason.DELETED
        for event in build_transition_events(transition)
        if event.kind in SUBSCRIPTION_KINDS
    )
    new_tasks: dict[tuple[str, str], NewTask] = {}
    for batch in split_into_batches(sized):
        keys = [
            {"index": index, "id": event.id, "kind": event.kind, "name": event.name}
            | {"root_id": root_id, "has_error": event.error is not None}
            for index, (event, root_id) in enumerate(batch)
        ]
        entries = []
        for index, subscribers, error in tx.run(_SELECT_MATCHES, events=dump_json(keys)):
            fields = msgspec.structs.asdict(batch[index][0])
            fields["error"] = error and msgspec.Raw(error)
            for name, parameter, queue in subscribers:
                if (name, queue) not in new_tasks:
                    new_tasks[name, queue] = build_new_task_by_name(name, {"queue": queue})
                entries.append((new_tasks[name, queue], dump_json({parameter: fields})))
        insert_tasks(tx, entries)


def _get_event_size(event: Event) -> int:
    return _EVENT_BYTES + (len(event.error.message + event.error.traceback) if event.error else 0)


def _compute_digest(subscription: Subscription) -> str:
    return hashlib.sha256(msgspec.json.encode(subscription)).hexdigest()[:16]
