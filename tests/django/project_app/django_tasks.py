import asyncio
import os
from typing import TYPE_CHECKING

from django.tasks import task

from pgtasks import Constant, SkipRetry, current
from pgtasks.django import app, options
from tests.support.waiting import wait_until

if TYPE_CHECKING:
    from collections.abc import Sequence


class OutOfStock(Exception):
    pass


@task(priority=5)
def echo_arguments(first, second=2, *args, **kwargs):
    return first, second, args, kwargs


@task(takes_context=True)
@options(max_attempts=3, backoff=Constant(0))
async def succeed_on_third_attempt(context, item):
    if context.attempt < 3:
        raise OutOfStock(item)
    result = context.task_result
    return [result.status, len(result.errors), result.args]


@task
def raise_out_of_stock():
    raise OutOfStock("lamp")


@task
@options(max_attempts=1)
def raise_system_exit():
    raise SystemExit("no stock")


@task
def skip_retry():
    raise SkipRetry("invalid order")


@task
def sum_amounts(amounts: Sequence[int]) -> int:
    return sum(amounts)


@task
def return_unstorable_value(kind):
    return {"object": object(), "nan": float("nan")}[kind]


@task
@options(timeout=0.01, max_attempts=1)
async def exceed_timeout():
    await asyncio.Event().wait()


@task
@options(backoff=lambda ctx, error: None)
def fail_without_retry():
    raise OutOfStock("lamp")


@task
@options(max_attempts=1)
def exit_process():
    os._exit(1)


@task
def cancel_itself():
    app.inspector.cancel(id=current().id)
    wait_until(lambda: current().cancelled)


@task
@options(unique="account:{account}")
def update_account(account, note): ...


@task(backend="now")
def run_on_other_backend():
    return "ran"


@task
async def async_noop(): ...
