"""LISTEN must never stay on a server connection that a transaction pooler shares."""

import logging
from contextlib import ExitStack

import psycopg
import pytest

from tests.support.pgbouncer import run_pgbouncer
from tests.support.waiting import wait_until

SELECT_LISTENERS = "SELECT pid FROM pg_stat_activity WHERE query = 'LISTEN \"' || %s || '\"'"


def list_polling_messages(caplog):
    return [message for message in caplog.messages if "polling without LISTEN" in message]


def list_channels(pooled):
    """Return the channels of all 3 server connections, by holding a transaction on each."""
    with ExitStack() as stack:
        connections = [stack.enter_context(psycopg.connect(pooled)) for _ in range(3)]
        return [row for c in connections for row in c.execute("SELECT pg_listening_channels()")]


def list_findings(app):
    return [finding.check for finding in app.inspector.diagnose()]


@pytest.mark.parametrize("setting", ["url", "listen_url", "pooler"])
def test_behind_a_transaction_pooler_a_worker_polls(app, job, url, tmp_path, caplog, setting):
    caplog.set_level(logging.INFO, "pgtasks")
    with run_pgbouncer(url, tmp_path) as pooled:
        app.configure(**{setting: True if setting == "pooler" else pooled})
        assert "listen" in list_findings(app)
        with app.worker():
            wait_until(lambda: list_polling_messages(caplog))
            job.enqueue(1).result(20)
        assert list_channels(pooled) == []
    assert len(list_polling_messages(caplog)) == 1


def test_behind_a_transaction_pooler_a_consumer_polls(app, url, tmp_path, caplog):
    caplog.set_level(logging.INFO, "pgtasks")
    with run_pgbouncer(url, tmp_path) as pooled:
        app.configure(pooled)
        with app.consumer(["default"]) as consumer:
            app.call("job").using(delay=0.3).enqueue()
            assert len(consumer.claim(1, wait=20)) == 1
            wait_until(lambda: list_polling_messages(caplog))
        assert list_channels(pooled) == []


@pytest.mark.parametrize("setting", ["listen_url", "pooler"])
def test_a_session_pooler_can_listen(app, url, sql, tmp_path, setting):
    with run_pgbouncer(url, tmp_path, pool_mode="session") as pooled:
        app.configure(pooled, **{setting: False if setting == "pooler" else lambda: pooled})
        assert "listen" not in list_findings(app)
        with app.worker():
            wait_until(lambda: sql(SELECT_LISTENERS, [app.schema]))
