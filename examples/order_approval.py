"""An order that reserves stock, waits for a person's approval, and releases the stock otherwise.

Set PGTASKS_DATABASE_URL, run `pgtasks migrate`, then `python examples/order_approval.py`.
"""

from dataclasses import dataclass
from datetime import timedelta

import psycopg

from pgtasks import App, Signal, SkipRetry, current

app = App()


@dataclass
class Decision:
    reviewer: str
    is_approved: bool


decided = Signal("decided", Decision)


def reserve_stock(order_id: int) -> None:
    print(f"order {order_id}: stock reserved")


@app.task
def release_stock(order_id: int) -> None:
    print(f"order {order_id}: stock released")


@app.task
def ship_order(order_id: int) -> str:
    return f"parcel-{order_id}"


@app.task(unique="{order_id}")
def fulfil_order(order_id: int) -> str:
    ctx = current()
    # A rejection, an uncaught WaitTimeout and a cancel all run this compensation.
    ctx.add_compensation("release stock", release_stock.bind(order_id))
    ctx.step("reserve stock", reserve_stock, order_id)
    decision = ctx.wait_for_signal("approval", decided, timeout=timedelta(days=3))
    if not decision.is_approved:
        raise SkipRetry(f"rejected by {decision.reviewer}")
    return ctx.child("ship", ship_order.bind(order_id))


def submit_decision(order_id: int, decision: Decision, form_id: str) -> bool:
    """What the approval form's endpoint does. Return false if the form was submitted before."""
    with psycopg.connect(app.conninfo) as connection:
        if not (handle := fulfil_order.find_handle(order_id, connection)):
            raise LookupError(f"order {order_id} is not open")
        # The signal commits with whatever else the endpoint writes on this connection.
        return handle.send_signal(decided, decision, connection=connection, idempotency_key=form_id)


if __name__ == "__main__":
    approved, rejected = fulfil_order.enqueue(1), fulfil_order.enqueue(2)
    app.worker(burst=True, concurrency=1).run()
    print(f"order 1 waits for {approved.info().blocked_on}")
    submit_decision(1, Decision("Ada", is_approved=True), form_id="a")
    submit_decision(2, Decision("Ada", is_approved=False), form_id="b")
    app.worker(burst=True).run()
    print(f"order 1: {approved.result(0)}")
    print(f"order 2: {rejected.info().errors[-1].message}")
    app.close()
