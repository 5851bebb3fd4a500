"""The chaos run's batch handler: its items, and the audit of the rows that it writes."""

import time

import psycopg

from pgtasks import Constant, current

NAME = "write_item_effects"
ITEM_COUNT = 6

_MISCOUNTED = """
    SELECT id FROM (
        SELECT id, 1 AS delta FROM pgtasks.tasks WHERE name = %(name)s AND state = 'completed'
        UNION ALL SELECT task_id, -1 FROM item_effects
    ) AS deltas GROUP BY id HAVING sum(delta) <> 0
"""
_WRONG_RESULTS = """
    SELECT id FROM pgtasks.tasks WHERE name = %(name)s AND (
        state = 'completed' AND result::text = args ->> 'item'
    ) IS NOT TRUE
"""


def declare_handler(app):
    @app.batch_task(name=NAME, max_size=20, max_wait=0.2, max_attempts=None, backoff=Constant(0.05))
    def write_item_effects(items: list[int]) -> list[int] | None:
        """Insert a row for each item and complete. A negative item fails its first batch."""
        ctx = current()
        with psycopg.connect(app.conninfo, connect_timeout=2) as connection:
            ids = [item.id for item in ctx.items]
            connection.execute("INSERT INTO item_effects SELECT unnest(%s::bigint[])", [ids])
            time.sleep(0.05)
            ctx.complete(connection, results=items)
            if any(n < 0 and item.attempt == 1 for n, item in zip(items, ctx.items, strict=True)):
                raise ValueError("transient failure")
        return None

    return write_item_effects


def build_calls(task, random_generator):
    numbers = [random_generator.randrange(-1, 99) for _ in range(ITEM_COUNT)]
    return [task.bind(number) for number in numbers]


def run_checks(query, committed_batches):
    parameters = {"name": NAME}
    [count] = query("SELECT count(*) FROM pgtasks.tasks WHERE name = %(name)s", parameters)
    expected_count = ITEM_COUNT * len(committed_batches)
    return {
        "no batch item lost": [f"{count} of {expected_count}"] * (count != expected_count),
        "every batch item has its own result": query(_WRONG_RESULTS, parameters),
        "no batch item's write doubled or missing": query(_MISCOUNTED, parameters),
    }
