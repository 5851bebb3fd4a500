"""The HTTP endpoints."""

from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException
from sqlalchemy.ext.asyncio import AsyncSession

from .database import begin_transaction
from .models import Order
from .receipts import write_receipt

router = APIRouter(prefix="/orders")

# With this scope the transaction commits before the response is sent.
Session = Annotated[AsyncSession, Depends(begin_transaction, scope="function")]


@router.post("/{item}")
async def place_order(item: str, session: Session) -> int:
    order = Order(item=item)
    session.add(order)
    await session.flush()
    await write_receipt.using(session).aenqueue(order.id)
    if item == "unicorn":
        raise HTTPException(409, "out of stock")  # the order and its task roll back together
    return order.id


@router.get("/{order_id}/receipts")
async def count_receipts(order_id: int, session: Session) -> int:
    return (await session.get_one(Order, order_id)).receipts
