"""The factories of the task app and of the API."""

import os
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request

import pgtasks
from pgtasks.web import dashboard

from . import orders, receipts
from .database import engine, url
from .models import Base


def create_app() -> pgtasks.App:
    tasks = pgtasks.App(url, defaults={"max_attempts": 5})
    tasks.include_router(receipts.router)

    @tasks.lifespan
    async def dispose_engine() -> AsyncIterator[None]:
        yield
        await engine.dispose()

    return tasks


def is_operator(request: Request) -> bool:
    token = os.environ.get("OPERATOR_TOKEN", "").encode()
    cookie = request.cookies.get("operator", "").encode()
    return bool(token) and secrets.compare_digest(cookie, token)


def create_api() -> FastAPI:
    tasks = create_app()

    @asynccontextmanager
    async def run_worker(api: FastAPI) -> AsyncIterator[None]:
        async with engine.begin() as connection:
            await connection.run_sync(Base.metadata.create_all)
        # Async handlers run on this event loop, so they can share the engine.
        async with tasks.worker():
            yield
        await tasks.aclose()

    api = FastAPI(lifespan=run_worker)
    api.state.tasks = tasks
    api.include_router(orders.router)
    api.mount("/tasks", dashboard(tasks, authorize=is_operator))
    return api
