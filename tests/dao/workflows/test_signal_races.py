"""Signals racing the wait, its timeout, a cancel, a rollback and a killed worker."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise

import psycopg
import pytest

from pgtasks import TaskNotFound, current
from pgtasks.migrations import migrate
from tests.support import signal_flow
from tests.support.flow import get_results, run_workers
from tests.support.journal import Journal
from tests.support.running import run_burst_worker
from tests.support.signal_flow import collect_until_negative, number
from tests.support.waiting import wait_until
from tests.support.workers import WorkerGroup

IS_LONG = os.environ.get("PGTASKS_TEST_LONG") == "1"
TASK_COUNT = 60 if IS_LONG else 8
SIGNAL_COUNT = 10


@pytest.fixture
def journal(tmp_path, monkeypatch):
    monkeypatch.setenv("SIGNAL_JOURNAL", str(tmp_path / "journal"))
    return Journal(tmp_path / "journal")


@pytest.fixture
def flow_app(url, schema):
    signal_flow.app.configure(url, schema=schema)
    yield signal_flow.app
    signal_flow.app.close()


def send_numbers(handle, cancel=False):
    """Send 0, 1, ... with random delays and rollbacks. Return the committed values."""
    random_generator, committed = random.Random(handle.id), []
    cancel_index = random_generator.randrange(1, SIGNAL_COUNT) if cancel else None
    with psycopg.connect(signal_flow.app.conninfo) as connection, suppress(TaskNotFound):
        connection.isolation_level = random_generator.choice(list(psycopg.IsolationLevel))
        for value in range(SIGNAL_COUNT):
            # No delay races the start of the next wait, and the longest races its timeout.
            time.sleep(random_generator.choice([0, 0, 0.01, signal_flow.TIMEOUT_SECONDS]))
            if value == cancel_index:
                handle.cancel(connection if handle.id % 2 else None)
                connection.commit()
            assert handle.send_signal(number, value, connection=connection, idempotency_key=value)
            time.sleep(random_generator.uniform(0, 0.01))
            if random_generator.random() < 0.25:
                connection.rollback()
                continue
            connection.commit()
            committed.append(value)
            assert not handle.send_signal(number, 99, idempotency_key=value)
        if not cancel:
            handle.send_signal(number, -1)
    return committed


def send_to_new_tasks(task_count=TASK_COUNT, cancel=False):
    """Return the committed values by handle."""

    def run_sender(_):
        handle = collect_until_negative.enqueue()
        return handle, send_numbers(handle, cancel)

    with ThreadPoolExecutor(8) as pool:
        return dict(pool.map(run_sender, range(task_count)))


def assert_replays_agree(journal, handles):
    for handle in handles:
        deliveries = [entry.values for entry in journal.read("delivery", handle)]
        assert deliveries
        for earlier, later in pairwise(deliveries):
            assert later[: len(earlier)] == earlier


def test_each_committed_signal_is_received_once_and_in_order(flow_app, journal):
    with run_workers(flow_app, 2):
        sent = send_to_new_tasks()
        assert get_results(sent) == list(sent.values())
    assert_replays_agree(journal, sent)


def test_a_signal_that_races_the_start_of_a_wait_without_timeout_resumes_it(app):
    @app.task
    def receive() -> int:
        return current().wait_for_signal("wait", number)

    def run_race(value):
        handle = receive.enqueue()
        time.sleep(random.Random(value).uniform(0, 0.02))
        handle.send_signal(number, value)
        return handle.result(30)

    values = list(range(8 * TASK_COUNT))
    with run_workers(app, 2), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run_race, values)) == values


def test_a_signal_that_races_a_cancel_is_received_or_stays_unread(flow_app, journal):
    with run_workers(flow_app, 2):
        sent = send_to_new_tasks(cancel=True)
        wait_until(lambda: all(handle.info().state == "cancelled" for handle in sent))
        flow_app.inspector.run(id=[handle.id for handle in sent])
        for handle in sent:
            handle.send_signal(number, -1)
        assert get_results(sent) == list(sent.values())
    assert_replays_agree(journal, sent)


def test_killed_workers_lose_and_repeat_no_signal(empty_database, journal, tmp_path):
    migrate(empty_database)
    signal_flow.app.configure(empty_database, schema="pgtasks")
    sent = {}
    with (
        WorkerGroup("tests.support.signal_flow:app", tmp_path) as group,
        ThreadPoolExecutor() as pool,
    ):
        for index in range(10 if IS_LONG else 2):
            worker = group.start(empty_database, lease=1)
            entry_count = len(journal.read())
            sending = pool.submit(send_to_new_tasks, 8)
            journal.wait_for("delivery", count=entry_count + 6 + index)
            worker.kill()
            sent |= sending.result()
    with signal_flow.app.worker(lease=1):
        assert get_results(sent) == list(sent.values())
    signal_flow.app.close()
    assert_replays_agree(journal, sent)


def test_an_isolated_handler_waits_for_signals_and_children(flow_app):
    handle = signal_flow.isolated_workflow.enqueue()
    handle.send_signal(number, 21)
    run_burst_worker(flow_app)
    assert handle.result(0) == [1, 42, 42]
