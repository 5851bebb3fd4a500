from django.db import connection, transaction

from pgtasks import current
from pgtasks.django import app
from shop.models import Invoice


@app.task(queue="billing")
def write_invoice(order_id: int) -> None:
    # The invoice and the task's completion commit together, so there is exactly one.
    with transaction.atomic():
        Invoice.objects.create(order_id=order_id)
        current().complete(connection)
