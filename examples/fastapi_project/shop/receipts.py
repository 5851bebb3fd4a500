"""Tasks on a router: this module does not import the app."""

from sqlalchemy.ext.asyncio import AsyncSession

from pgtasks import Depends, Router, current

from .database import begin_transaction
from .models import Order

router = Router(queue="receipts")


@router.task
async def write_receipt(order_id: int, session: AsyncSession = Depends(begin_transaction)) -> None:
    order = await session.get_one(Order, order_id, with_for_update=True)
    order.receipts += 1
    # The completion commits with the increment, so a retry never counts a receipt twice.
    await current().acomplete(session)
