"""The names that the manual's Python examples use without defining them."""

# mypy: implicit-reexport
# ruff: noqa: F401

import os
import subprocess
from contextlib import asynccontextmanager
from contextvars import ContextVar
from datetime import timedelta
from decimal import Decimal
from typing import Annotated, Any

import httpx2 as httpx
import pytest
from fastapi import Depends, FastAPI
from sqlalchemy import create_engine, make_url, select
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

import pgtasks
from pgtasks import App, Context, DeadLetter, Defer, Limit, Retention, SkipRetry, current
from pgtasks.testing import advance, context, drain
from pgtasks.web import dashboard

# Declared for mypy only: the examples that use these are not run.
ctx: Context
Order: Any
Invoice: Any
Payment: Any
django: Any
embed: Any
place_order: Any


class Base(DeclarativeBase):
    pass


class Account(Base):
    __tablename__ = "accounts"
    id: Mapped[int] = mapped_column(primary_key=True)
    balance: Mapped[int] = mapped_column(default=0)


url = os.environ["DATABASE_URL"]
engine = create_engine(make_url(url).set(drivername="postgresql+psycopg"))
Base.metadata.create_all(engine)
session = Session(engine)
session.merge(Account(id=1))
session.commit()

app = App(url)
api = FastAPI()
order, user, order_id, zone = Account(id=2), Account(id=1), 1, "Europe/Berlin"
tenant = ContextVar[str | None]("tenant", default=None)
http = ContextVar[httpx.AsyncClient]("http")
alerts: Any = None
transaction: Any = lambda: None  # noqa: E731


async def is_operator(request: object) -> bool:
    return True


def load_items(order_id: int) -> list[str]:
    return ["book"]


def import_events(after: int | None) -> int:
    return 1


def upload(page: int) -> None: ...


@app.task
def send_receipt(order_id: int) -> None:
    if current().is_last_attempt:
        raise SkipRetry("undeliverable")


@app.task
def charge(order_id: int) -> str:
    return "receipt"


@app.task
def pack(item: str) -> str:
    return item


@app.task
def ship(parcels: list[str]) -> str:
    return "shipped"


@app.task
def report() -> None: ...


@app.task
def sync(region: str) -> None: ...


@app.task
def remind(user_id: int) -> None: ...


poll, digest, write_receipt = report, remind, send_receipt
