"""The engine, and the provider of sessions that requests and tasks share."""

import os
from collections.abc import AsyncIterator

from sqlalchemy import make_url
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker, create_async_engine

url = make_url(os.environ["DATABASE_URL"]).set(drivername="postgresql+asyncpg")
engine = create_async_engine(url)
sessions = async_sessionmaker(engine)


async def begin_transaction() -> AsyncIterator[AsyncSession]:
    """Yield a session that commits on success, and rolls back on an exception."""
    async with sessions.begin() as session:
        yield session
