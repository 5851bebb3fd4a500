"""`pgtasks demo`."""

import os
import subprocess
import sys
import time
from contextlib import closing

import click
from sqlalchemy import NullPool, create_engine, make_url
from sqlalchemy.orm import Session

from pgtasks.cli.output import create_console, print_message, render_table
from pgtasks.db.urls import URL_VARIABLES
from pgtasks.demo import shop
from pgtasks.embedded import EmbeddedPostgres
from pgtasks.formatting import format_count
from pgtasks.migrations import migrate
from pgtasks.model.task import FINISHED_STATES, State

_UNFINISHED_STATES = set(State) - FINISHED_STATES


@click.command("demo")
def run_demo() -> None:
    """Place orders in a small shop, run their tasks, and show what happened.

    It uses a private database, which it deletes afterwards.
    """
    print_message("Starting a private PostgreSQL", "bold")
    with EmbeddedPostgres() as server, closing(shop.app):
        migrate(server.url)
        shop.app.configure(server.url)
        _print_heading("Placing orders: each one's transaction also enqueues two tasks")
        order_count = _place_orders(server.url)
        _print_heading("Running `pgtasks worker`")
        _run_worker(server.url)
        _print_heading("What happened")
        _print_summary(order_count)
    click.echo()
    print_message(f"The shop's code is in {shop.__file__}")
    print_message("Try your own tasks with: pgtasks dev --app module:app")


def _print_heading(title: str) -> None:
    click.echo()
    print_message(title, "bold")


def _place_orders(url: str) -> int:
    """Place four orders, of which one rolls back. Return the number committed."""
    engine = create_engine(make_url(url).set(drivername="postgresql+psycopg"), poolclass=NullPool)
    shop.Base.metadata.create_all(engine)
    with Session(engine) as session:
        for item in ("teapot", "kettle", "samovar", "mug"):
            try:
                with session.begin():
                    order_id = shop.place_order(session, item)
            except shop.OutOfStock as error:
                print_message(f"  {item:8} rolled back, and its tasks with it: {error}", "yellow")
            else:
                print_message(f"  {item:8} committed as order {order_id}", "green")
        return session.query(shop.Order).count()


def _run_worker(url: str) -> None:
    command = [sys.executable, "-Pm", "pgtasks", "worker", "--app", f"{shop.__name__}:app"]
    environment = os.environ | dict.fromkeys(URL_VARIABLES, url)
    with subprocess.Popen(command, env=environment, stderr=subprocess.STDOUT) as worker:
        try:
            while any(shop.app.inspector.count(state=state) for state in _UNFINISHED_STATES):
                if worker.poll() is not None:
                    raise click.ClickException("the worker exited before all tasks finished")
                time.sleep(0.1)
        finally:
            worker.terminate()


def _print_summary(order_count: int) -> None:
    tasks = sorted(shop.app.inspector.tasks(), key=lambda task: task.id)
    rows = ((t.id, t.name, t.args["order_id"], t.state, t.attempt, t.result) for t in tasks)
    headers = [">id", "task", ">order", "state", ">attempts", "result"]
    create_console().print(render_table(headers, rows, "No tasks."))
    click.echo()
    counts = f"{format_count(order_count, 'order')} and {format_count(len(tasks), 'task')}"
    print_message(f"The database holds {counts}.")
    for task in tasks:
        for error in task.errors:
            print_message(f"Task {task.id} was retried after {error.summary}.")
