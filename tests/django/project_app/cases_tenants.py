import asyncio

from django.contrib.contenttypes.models import ContentType
from django.db import connection
from django.db.models.expressions import RawSQL
from django.test import TestCase, TransactionTestCase

from pgtasks.django import app
from pgtasks.testing import drain

TENANTS = ["acme", "globex", "initech"]


@app.middleware
def set_tenant(ctx):
    connection.tenant = ctx.metadata.get("tenant", "public")
    try:
        yield
    finally:
        connection.tenant = "public"


@app.task(max_attempts=1)
async def select_tenant(is_concurrent: bool) -> str:
    if is_concurrent:
        await barrier.wait()
    setting = RawSQL("current_setting('shop.tenant')", [])
    return await ContentType.objects.values_list(setting, flat=True).afirst()


barrier = asyncio.Barrier(len(TENANTS))


def enqueue_for_each_tenant(is_concurrent):
    return [select_tenant.using(metadata={"tenant": t}).enqueue(is_concurrent) for t in TENANTS]


class DrainTests(TestCase):
    databases = "__all__"

    def test_async_orm_calls_use_the_tenant_of_the_middleware(self):
        enqueue_for_each_tenant(is_concurrent=False)
        assert [task.result for task in drain(app)] == TENANTS


class WorkerTests(TransactionTestCase):
    databases = "__all__"

    def test_concurrent_async_handlers_each_use_their_own_tenant(self):
        handles = enqueue_for_each_tenant(is_concurrent=True)
        app.worker(burst=True).run()
        assert [handle.result() for handle in handles] == TENANTS
