"""The chaos run's compensated workflow, and the audit of its compensations."""

import time

from pgtasks import SkipRetry, current

ORDER_NAME, REVERT_NAME = "compensated_order", "revert_order_step"
STEP_COUNT = 3

# The numbers of an order's compensations, in the order in which they finished.
_WRONG_COMPENSATIONS = """
    SELECT id FROM (SELECT * FROM pgtasks.tasks WHERE name = %(order)s) AS orders FULL JOIN (
        SELECT (args ->> 'order_id')::bigint AS id,
            array_agg((args ->> 'number')::integer ORDER BY finished_at) AS numbers
        FROM pgtasks.tasks WHERE name = %(revert)s GROUP BY 1
    ) AS compensations USING (id)
    WHERE CASE args ->> 'ending'
        WHEN 'completed' THEN numbers IS NULL ELSE numbers = %(numbers)s::integer[]
    END IS NOT TRUE
"""


def declare_tasks(app, record_span, **options):
    """Return the workflow. The audit of lanes checks that its compensations do not overlap."""

    @app.task(name=REVERT_NAME, **options)
    def revert_order_step(order_id: int, number: int) -> None:
        with record_span(f"compensation {order_id}"):
            time.sleep(0.01)

    @app.task(name=ORDER_NAME, **options)
    def compensated_order(batch: int, ending: str) -> None:
        ctx = current()
        for number in range(STEP_COUNT):
            ctx.add_compensation(f"revert {number}", revert_order_step.bind(ctx.id, number))
            ctx.step(f"step {number}", time.sleep, 0.01)
        if ending == "archived":
            raise SkipRetry("permanent failure")
        if ending == "cancelled":
            compensated_order.handle(ctx.id).cancel()

    return compensated_order


def build_call(task, batch, random_generator):
    return task.bind(batch, random_generator.choice(["completed", "archived", "cancelled"]))


def run_checks(query):
    numbers = list(reversed(range(STEP_COUNT)))
    parameters = {"order": ORDER_NAME, "revert": REVERT_NAME, "numbers": numbers}
    return {
        "each compensation enqueued once, and run in order": query(_WRONG_COMPENSATIONS, parameters)
    }
