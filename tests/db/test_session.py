"""The translation of the server's errors."""

import asyncio

import psycopg
import pytest

from pgtasks import SchemaError
from tests.support.connections import CONNECTION_KINDS, connect
from tests.support.triggers import create_trigger


def test_a_trigger_on_a_missing_table_is_not_a_missing_migration(job, sql, url):
    async def enqueue_on(kind):
        async with connect(kind, url, autocommit=True) as caller:
            await caller.enqueue(job.bind(1))

    create_trigger(sql, "INSERT", "true", action="INSERT INTO missing_audit VALUES (1)")
    with pytest.raises(psycopg.errors.UndefinedTable, match="missing_audit"):
        job.enqueue(1)
    for kind in CONNECTION_KINDS:
        with pytest.raises(Exception, match="missing_audit") as caught:
            asyncio.run(enqueue_on(kind))
        assert not isinstance(caught.value, SchemaError), kind
