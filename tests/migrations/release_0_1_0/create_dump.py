"""Write dump.sql: the database that shop.py leaves behind under pgtasks 0.1.0 (commit b29d44a).

Run it with that release installed, `pg_dump` on the PATH, and the URL of an empty database:

    python create_dump.py URL

The table `public.labels` names the tasks, and `public.dump_info` holds the time of the dump.
"""

import multiprocessing
import re
import socket
import subprocess
import sys
import sysconfig
import time
from datetime import UTC, datetime, timedelta
from importlib.metadata import version
from pathlib import Path

import psycopg
import shop
from shop import BANK_LIMIT, ORDER, RATE_LIMIT, app, fail, record, remind, report_failure

import pgtasks
from pgtasks import Constant, Exponential, Linear
from pgtasks.migrations import migrate

DIRECTORY = Path(__file__).resolve().parent
HOUR = 3600
handles = {}


def wait_until(predicate):
    deadline = time.monotonic() + 60
    while not predicate():
        assert time.monotonic() < deadline, "the condition was still false after 60 s"
        time.sleep(0.05)


def enqueue_record(label, **options):
    handles[label] = record.using(**options).enqueue(label)


def enqueue_failure(label, failure_count, **options):
    handles[label] = fail.using(**options).enqueue(label, failure_count)


def store_schedules():
    inspector = app.inspector
    inspector.put_schedule("stored every", shop.poll.bind(), every=HOUR)
    inspector.put_schedule("stored after", shop.poll.using(queue="warehouse").bind(), after=HOUR)
    inspector.put_schedule(
        "stored cron", shop.echo_order.bind(ORDER), cron="30 8 * * *", timezone="Asia/Tokyo"
    )
    inspector.pause_schedule("stored cron")


def store_processed_tasks():
    """Store the tasks that a worker has finished, failed or suspended."""
    handles["typed result"] = shop.echo_order.enqueue(ORDER)
    enqueue_record("retained", retention=timedelta(days=400))
    handles["archived"] = shop.reject.using(dead_letter=report_failure).enqueue()
    enqueue_record("cancelled", delay=HOUR)
    handles["cancelled"].cancel()
    enqueue_failure("resumed", 1, backoff=Constant(HOUR), metadata={"tenant": "acme"})
    for label, backoff in [
        ("constant", Constant(HOUR)),
        ("linear", Linear(HOUR)),
        ("exponential", Exponential(HOUR, cap=1.5 * HOUR)),
    ]:
        enqueue_failure(label, 9, backoff=backoff, max_attempts=3, dead_letter=report_failure)
    handles["deferred"] = shop.defer.using(defer_backoff=Constant(HOUR), max_defers=2).enqueue()
    handles["throttled"] = remind.using(throttle=HOUR).enqueue("throttled", "first")
    handles["replaced"] = remind.using(debounce=0.01).enqueue("replaced", "first")
    handles["replacement"] = remind.using(debounce=HOUR).enqueue("replaced", "second")
    enqueue_failure("lane 1", 1, lane="account", backoff=Constant(HOUR))
    enqueue_record("lane 2", lane="account")
    enqueue_record("lane 3", lane="account", priority=9)
    for number in (1, 2, 3):
        enqueue_record(f"rate {number}", limit=RATE_LIMIT)
    handles["sleeping"] = shop.fulfil.enqueue("sleeping", HOUR)
    handles["gathering"] = shop.fulfil.enqueue("gathering", 0)
    with app.worker("default,mail"):
        wait_until(lambda: handles["gathering"].info().awaiting == 1)
        wait_until(lambda: handles["replaced"].info().id == handles["replacement"].id)
    app.inspector.pause_schedule("declared paused")
    app.inspector.trigger_schedule("declared cron")
    app.worker("default,mail", burst=True).run()
    app.inspector.maintain()


def run_blocking_worker(url):
    shop.block_handlers = True
    app.configure(url)
    app.worker("lost", lease=2).run()


def store_active_tasks(url):
    """Store the tasks that are active when their worker is killed."""
    enqueue_record("lost", queue="lost", backoff=Constant(0))
    enqueue_record("lost once", queue="lost", max_attempts=1)
    enqueue_record("cancelling", queue="lost")
    handles["completing"] = shop.complete_in_transaction.using(queue="lost").enqueue()
    for number in (1, 2, 3, 4):
        enqueue_record(f"bank {number}", queue="lost", limit=BANK_LIMIT, backoff=Constant(0))
    process = multiprocessing.get_context("spawn").Process(target=run_blocking_worker, args=[url])
    process.start()
    try:
        with psycopg.connect(url, autocommit=True) as connection:
            wait_until(lambda: connection.execute("SELECT FROM pgtasks.receipts").rowcount)
        wait_until(lambda: app.inspector.count(state="active") == 6)
        # This outcome stays in the activity table, not yet aggregated into the history.
        shop.echo_order.using(queue="lost").enqueue(ORDER).result(60)
    finally:
        process.kill()
        process.join()
    handles["cancelling"].cancel()


def store_waiting_tasks(connection):
    """Store the tasks that no worker has seen."""
    handles["typed arguments"] = shop.echo_order.enqueue(ORDER)
    enqueue_record("delayed", delay=HOUR)
    enqueue_record("not retained", retention=0)
    deadline = datetime.now(UTC) + timedelta(hours=1)
    enqueue_record("expiring", delay=2 * HOUR, deadline=deadline, dead_letter=report_failure)
    handles["timeout"] = shop.hang.using(timeout=0.05, max_attempts=1).enqueue()
    handles["stalled"] = shop.hang.using(stall_timeout=0.05, max_attempts=1).enqueue()
    app.inspector.pause("paused")
    enqueue_record("low priority", queue="paused", priority=-1)
    enqueue_record("high priority", queue="paused", priority=1)
    handles["unique"] = remind.enqueue("unique", "first")
    handles["unique arguments"] = shop.echo_order.using(unique=True).enqueue(ORDER)
    handles["unique ttl"] = remind.using(unique_ttl=HOUR, delay=9 * HOUR).enqueue("ttl", "first")
    handles["debounced"] = remind.using(debounce=HOUR).enqueue("debounced", "first")
    handles["by name"] = app.call("remind", user="by name", text="first").enqueue()
    handles["duplicate by name"] = app.call("remind", user="unique", text="second").enqueue()
    [task_id] = connection.execute(
        """SELECT pgtasks.enqueue('remind', '{"user": "sql", "text": "first"}', priority => 7)"""
    ).fetchone()
    handles["from sql"] = remind.handle(task_id)


def store_labels(connection):
    connection.execute("CREATE TABLE labels (label text PRIMARY KEY, task_id bigint NOT NULL)")
    for label, handle in handles.items():
        connection.execute("INSERT INTO labels VALUES (%s, %s)", [label, handle.id])
    connection.execute("CREATE TABLE dump_info AS SELECT now() AS dumped_at")


def dump_database(url):
    """Return the output of pg_dump without psql commands, comments, local paths and host name."""
    options = ["--no-owner", "--no-privileges", "--no-toast-compression", "--rows-per-insert=999"]
    dump = subprocess.check_output(["pg_dump", *options, url], text=True)
    dump = re.sub(r"^(--.*|\\.*|SET transaction_timeout.*|)\n", "", dump, flags=re.MULTILINE)
    for directory in (DIRECTORY, Path(pgtasks.__file__).parents[1], sysconfig.get_path("stdlib")):
        dump = dump.replace(f"{directory}/", "")
    return dump.replace(f"'{socket.gethostname()}'", "'worker.example'")


def main(url):
    assert version("pgtasks") == "0.1.0", f"pgtasks {version('pgtasks')} is installed, not 0.1.0"
    migrate(url)
    app.configure(url)
    store_schedules()
    store_processed_tasks()
    store_active_tasks(url)
    with psycopg.connect(url, autocommit=True) as connection:
        store_waiting_tasks(connection)
        store_labels(connection)
    header = "-- Written by create_dump.py under pgtasks 0.1.0. Do not edit.\n"
    (DIRECTORY / "dump.sql").write_text(header + dump_database(url), encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1])
