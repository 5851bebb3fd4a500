"""A shop whose tasks commit or roll back with its orders."""

from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from pgtasks import App, Constant, current

app = App()

PRICES_IN_CENTS = {"teapot": 2400, "kettle": 3900, "mug": 900}


class Base(DeclarativeBase):
    """The declarative base of the shop's tables."""


class Order(Base):
    """An order for one item."""

    __tablename__ = "orders"

    id: Mapped[int] = mapped_column(primary_key=True)
    item: Mapped[str]


class OutOfStock(Exception):
    """The ordered item is not available."""


@app.task(name="charge_card", queue="payments", max_attempts=3, backoff=Constant(0.5))
def charge_card(order_id: int, item: str) -> str:
    """Simulate a payment. For a kettle the first attempt fails, to demonstrate a retry."""
    if item == "kettle" and current().attempt == 1:
        raise ConnectionError("the bank did not answer")
    return f"charged {PRICES_IN_CENTS[item] / 100:.2f}"


@app.task(name="send_receipt", queue="mail")
async def send_receipt(order_id: int) -> str:
    """Simulate sending the receipt of `order_id`."""
    return f"receipt {order_id} sent"


def place_order(session: Session, item: str) -> int:
    """Insert an order and enqueue its tasks in the transaction of `session`. Return its id.

    Raises `OutOfStock` after enqueueing, to demonstrate that a rollback discards the tasks.
    """
    order = Order(item=item)
    session.add(order)
    session.flush()
    charge_card.using(session).enqueue(order.id, item)
    send_receipt.using(session).enqueue(order.id)
    if item not in PRICES_IN_CENTS:
        raise OutOfStock(f"the {item} is out of stock")
    return order.id
