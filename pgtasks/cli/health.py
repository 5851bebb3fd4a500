"""`pgtasks stats` and `pgtasks doctor`."""

import json
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

import click
import msgspec
from rich.console import Group, RenderableType
from rich.live import Live

from pgtasks.app import App
from pgtasks.cli import queues
from pgtasks.cli.output import create_console, json_option, print_result, render_fields, render_text
from pgtasks.cli.parameters import DURATION
from pgtasks.cli.target import pass_app
from pgtasks.errors import DatabaseUnavailable
from pgtasks.formatting import format_count
from pgtasks.inspector import Finding, QueueInfo

_MIN_INTERVAL_SECONDS = 0.1


class Stats(msgspec.Struct):
    """The output of `pgtasks stats`. The field names are the keys of its JSON."""

    queues: list[QueueInfo]
    # These three count only workers whose leases have not expired.
    workers: int
    slots: int
    running: int


@click.command("stats")
@pass_app
@click.option("--watch", "-w", is_flag=True, help="Refresh until Ctrl-C; --json gives JSON Lines.")
@click.option("--interval", type=DURATION, default="2s", help="The refresh interval.")
@json_option
def show_stats(app: App, watch: bool, interval: float, as_json: bool) -> None:
    """Show a summary of the queues and workers."""
    if not watch:
        print_result(_read_stats(app), as_json, _render_stats)
        return
    console, interval = create_console(), max(interval, _MIN_INTERVAL_SECONDS)
    with suppress(KeyboardInterrupt):
        if console.is_terminal and not as_json:
            view = _render_stats(_read_stats(app))
            with Live(view, console=console, auto_refresh=False) as live:
                while True:
                    time.sleep(interval)
                    live.update(_render_stats_or_error(app), refresh=True)
        while True:
            if as_json:
                click.echo(json.dumps(msgspec.to_builtins(_read_stats(app))))
            else:
                console.print(_render_stats(_read_stats(app)), "")
            time.sleep(interval)


@click.command("doctor")
@pass_app
@json_option
def run_diagnostics(app: App, as_json: bool) -> None:
    """Report each problem with its fix. Exits with 1 if there is any."""
    findings = app.inspector.diagnose()
    print_result(findings, as_json, _render_findings)
    sys.exit(1 if findings else 0)


def _read_stats(app: App) -> Stats:
    live = [worker for worker in app.inspector.workers() if worker.status != "lost"]
    slots = sum(worker.concurrency for worker in live)
    return Stats(app.inspector.queues(), len(live), slots, sum(len(w.running) for w in live))


def _render_stats(stats: Stats) -> RenderableType:
    workers = render_text("No worker is running.", "yellow")
    if stats.workers:
        workers = render_text(
            f"{format_count(stats.workers, 'worker')} with {format_count(stats.slots, 'slot')}, "
            f"holding {format_count(stats.running, 'task')}."
        )
    finished = [queues.render_counts(stats.queues, finished=True), ""] if stats.queues else []
    return Group(queues.render_counts(stats.queues), "", *finished, workers)


def _render_stats_or_error(app: App) -> RenderableType:
    try:
        return _render_stats(_read_stats(app))
    except DatabaseUnavailable as error:
        return render_text(f"Trying again: {error}", "red")


def _render_findings(findings: Sequence[Finding]) -> RenderableType:
    if not findings:
        return render_text("No problems found.", "green")
    sections: list[RenderableType] = []
    for finding in findings:
        style = "red" if finding.severity == "error" else "yellow"
        fields = {f"{finding.severity:7}": render_text(finding.problem, style), "fix": finding.fix}
        sections += [render_fields(fields), ""]
    return Group(*sections, render_text(f"{format_count(len(findings), 'problem')} found."))
