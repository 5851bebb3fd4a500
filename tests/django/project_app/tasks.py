from asgiref.sync import sync_to_async
from django.db import IntegrityError, connection, transaction
from shop.models import Order

from pgtasks import current
from pgtasks.django import app


@app.task(max_attempts=1)
def create_order(item: str) -> tuple[int, int]:
    """Returns its connection's pid and the length of the query log."""
    Order.objects.create(item=item)
    return connection.connection.info.backend_pid, len(connection.queries_log)


@app.task(max_attempts=1)
async def create_order_async(item: str) -> int:
    await current().astep("order", sync_to_async(lambda: Order.objects.create(item=item).id))
    return await Order.objects.acount()


@app.task
def violate_constraint_once() -> None:
    Order.objects.create(item=None if current().attempt == 1 else "second try")


@app.task
def wrap_integrity_error() -> None:
    try:
        violate_constraint_once()
    except IntegrityError as error:
        raise ValueError("no item") from error


@app.task(max_attempts=1)
def roll_back_completion() -> None:
    with transaction.atomic():
        Order.objects.create(item="roll_back_completion")
        current().complete(connection)
        raise KeyError


@app.task(max_attempts=1)
def create_order_in_step() -> None:
    with transaction.atomic():
        current().step("order", lambda: Order.objects.create(item="lamp").id)
        create_order.enqueue("follow-up")
        current().sleep("sleep", 0)


@app.batch_task(max_attempts=1, max_wait=60)
def create_orders(items: list[str]) -> list[int] | None:
    with transaction.atomic():
        orders = Order.objects.bulk_create(Order(item=item) for item in items)
        current().complete(connection, results=[order.id for order in orders])
    return None
