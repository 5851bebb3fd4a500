"""The chaos run's signals: each batch has a receiver, and signals those of the latest batches."""

from collections import defaultdict
from contextlib import suppress

from pgtasks import Constant, Signal, TaskNotFound, WaitTimeout, current

NAME = "receive_signals"
RECEIVER_COUNT = 3
TIMEOUT_SECONDS = 1.5

batch_number = Signal("batch number", int)
# The receivers that each batch's transaction has signalled, whether or not it then committed.
_receiver_ids = defaultdict(list)

_OUTCOMES = """
    SELECT json_build_array(id, result, ARRAY(
        SELECT value FROM pgtasks.signals WHERE task_id = tasks.id ORDER BY id
    ), coalesce(child_count, 0))
    FROM pgtasks.tasks LEFT JOIN (
        SELECT parent_id AS id, count(*) AS child_count FROM pgtasks.tasks GROUP BY 1
    ) AS children USING (id)
    WHERE name = %(name)s
"""


def declare_handler(app):
    options = {"max_attempts": None, "backoff": Constant(0.05)}

    @app.task(name="started_child", **options)
    def started_child() -> None: ...

    @app.task(name=NAME, unique="{number}", **options)
    def receive_signals(number: int) -> list[int]:
        """Return the values that arrive before the first timeout."""
        ctx, values = current(), []
        child = ctx.start_child("child", started_child.bind())
        with suppress(WaitTimeout):
            while True:
                values.append(ctx.wait_for_signal(f"{len(values)}", batch_number, TIMEOUT_SECONDS))
        ctx.wait_for_any("child's end", [child])
        return values

    return receive_signals


def send_signals(task, batch, connection):
    """In the transaction of `batch`, enqueue its receiver, and send each signal twice."""
    task.using(connection).enqueue(batch)
    for number in range(batch, batch - RECEIVER_COUNT, -1):
        with suppress(TaskNotFound):
            if handle := task.find_handle(number, connection):
                options = {"connection": connection, "idempotency_key": batch}
                handle.send_signal(batch_number, batch, **options)
                _receiver_ids[batch].append(handle.id)
                handle.send_signal(batch_number, batch, **options)


def run_checks(query, committed_batches):
    expected_values = defaultdict(list)
    for batch in sorted(committed_batches):
        for id in _receiver_ids[batch]:
            expected_values[id].append(batch)
    outcomes = query(_OUTCOMES, {"name": NAME})
    values = {id: (received or []) + unread for id, received, unread, _ in outcomes}
    return {
        "every committed signal received once and in order, or unread": [
            id for id in {*values, *expected_values} if values.get(id) != expected_values[id]
        ],
        "one child for each start_child": [id for id, *_, count in outcomes if count != 1],
        "no wait outlives its task": query("SELECT task_id FROM pgtasks.waits"),
    }
