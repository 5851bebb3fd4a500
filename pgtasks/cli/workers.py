"""`pgtasks workers`."""

from collections.abc import Sequence

import click
from rich.console import RenderableType

from pgtasks.app import App
from pgtasks.cli.output import json_option, print_message, print_result, render_table, render_text
from pgtasks.cli.target import pass_app
from pgtasks.formatting import format_duration, truncate_text
from pgtasks.inspector import WorkerInfo
from pgtasks.runtime.settings import MAX_CONCURRENCY

_STATUS_STYLES = {"running": "green", "lost": "bold red"}


class _DefaultToListGroup(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not ctx.resilient_parsing and not {*self.commands, *ctx.help_option_names} & {*args[:1]}:
            args = ["ls", *args]
        return super().parse_args(ctx, args)


@click.group("workers", cls=_DefaultToListGroup)
def workers_group() -> None:
    """List, quiet and scale workers. With no command, list them."""


@workers_group.command("ls")
@pass_app
@json_option
def list_workers(app: App, as_json: bool) -> None:
    """List the worker processes."""
    print_result(app.inspector.workers(), as_json, _render_workers)


@workers_group.command("quiet")
@click.argument("ids", type=int, nargs=-1, required=True)
@pass_app
def quiet_workers(app: App, ids: tuple[int, ...]) -> None:
    """Make workers finish their tasks and claim no more."""
    for id in ids:
        app.inspector.quiet(id)
        print_message(f"Worker {id} will finish its tasks and claim no more.")


@workers_group.command("scale")
@click.argument("id", type=int)
@click.argument("concurrency", type=click.IntRange(1, MAX_CONCURRENCY))
@pass_app
def scale_worker(app: App, id: int, concurrency: int) -> None:
    """Change how many tasks a worker runs at a time."""
    app.inspector.scale(id, concurrency)
    print_message(f"Worker {id} will run {concurrency} at a time.")


def _render_workers(workers: Sequence[WorkerInfo]) -> RenderableType:
    rows = (
        [
            worker.id,
            f"{worker.host}:{worker.pid}",
            render_text(worker.status, _STATUS_STYLES.get(worker.status, "yellow")),
            ", ".join(worker.queues) if worker.queues else render_text("all", "dim"),
            f"{len(worker.running)}/{worker.concurrency}",
            f"{format_duration(worker.heartbeat_age)} ago",
            truncate_text(" ".join(f"#{task.id}" for task in worker.running), 30) or None,
        ]
        for worker in workers
    )
    headers = [">id", "host:pid", "status", "queues", ">busy", ">heartbeat", "tasks"]
    return render_table(headers, rows, "No worker is running.")
