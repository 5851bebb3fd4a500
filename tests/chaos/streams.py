"""The chaos run's streaming task and subscriber, and the audit of their rows."""

from pgtasks import Constant, Event, current

WRITER_NAME, SUBSCRIBER_NAME = "write_items", "receive_event"

# A task has a retry or a rescue for each attempt but its last, and one event for its final state.
_MISCOUNTED_EVENTS = """
    WITH sources AS (SELECT * FROM pgtasks.tasks WHERE name = ANY(%(sources)s))
    SELECT DISTINCT id FROM (
        SELECT id, generate_series(1, attempt - 1) AS attempt, 'failed' AS kind, 1 AS delta
        FROM sources
        UNION ALL SELECT id, attempt, state::text, 1 FROM sources
        UNION ALL
        SELECT event.id, event.attempt,
            CASE WHEN kind IN ('retry', 'rescued') THEN 'failed' ELSE kind END, -1
        FROM pgtasks.tasks subscriber,
            json_to_record(subscriber.args -> 'event') AS event(id bigint, attempt int, kind text)
        WHERE subscriber.name = %(subscriber)s AND (kind <> 'rescued' OR NOT EXISTS (
            SELECT FROM sources WHERE (id, attempt) = (event.id, event.attempt)
        ))
    ) AS deltas GROUP BY id, attempt, kind HAVING sum(delta) <> 0
"""

# A lost attempt repeats what it wrote after the last stored step.
_WRONG_STREAMS = """
    SELECT id FROM pgtasks.tasks, LATERAL (
        SELECT count(*) = max(position) AND string_agg(value::text, '' ORDER BY position)
            ~ '^1+(23?)*23$' AS is_expected
        FROM pgtasks.stream_items WHERE task_id = id
    ) AS stream WHERE name = %(writer)s AND is_expected IS NOT TRUE
"""


def declare_handlers(app, failing_task):
    options = {"max_attempts": None, "backoff": Constant(0.05)}

    @app.task(name=WRITER_NAME, **options)
    def write_items(batch: int) -> None:
        ctx = current()
        ctx.write_stream(1)
        ctx.sleep("pause", 0.05)
        ctx.write_stream(2)
        if ctx.attempt == 1:
            raise ValueError("transient failure")
        ctx.write_stream(3)

    kinds = ("completed", "retry", "rescued", "archived")

    @app.subscribe(*kinds, names=[write_items, failing_task], name=SUBSCRIBER_NAME, **options)
    def receive_event(event: Event) -> None:
        pass

    return write_items


def run_checks(query, failing_name):
    sources = [WRITER_NAME, failing_name]
    parameters = {"sources": sources, "subscriber": SUBSCRIBER_NAME, "writer": WRITER_NAME}
    return {
        "one subscriber task for each event": query(_MISCOUNTED_EVENTS, parameters),
        "no stream has a gap or a replayed write": query(_WRONG_STREAMS, parameters),
    }
