"""`pgtasks schedule`."""

from collections.abc import Callable, Sequence
from datetime import datetime
from functools import partial

import click
from rich.console import Group, RenderableType
from rich.text import Text

from pgtasks.app import App
from pgtasks.cli.output import (
    json_option,
    print_message,
    print_result,
    render_number,
    render_table,
    render_text,
)
from pgtasks.cli.prompts import require_confirmation, yes_option
from pgtasks.cli.target import Command, pass_app
from pgtasks.formatting import format_local_time, format_relative_time
from pgtasks.inspector import ScheduleInfo, ScheduleRun


@click.group("schedule")
def schedule_group() -> None:
    """List, pause and trigger schedules."""


def _register_command(name: str) -> Callable[[Command], click.Command]:
    """Register the subcommand `name`, which receives the app and a schedule's name."""
    return lambda callback: schedule_group.command(name)(click.argument("name")(pass_app(callback)))


@schedule_group.command("ls")
@pass_app
@json_option
def list_schedules(app: App, as_json: bool) -> None:
    """List the schedules."""
    print_result(app.inspector.schedules(), as_json, _render_schedules)


@_register_command("history")
@json_option
def show_history(app: App, name: str, as_json: bool) -> None:
    """Show a schedule's latest runs."""
    render = partial(_render_runs, app.inspector.schedule(name).timezone)
    print_result(app.inspector.schedule_history(name), as_json, render)


@_register_command("next")
@click.option("--count", "-n", default=5, help="The number of runs to show.")
@json_option
def show_next_runs(app: App, name: str, count: int, as_json: bool) -> None:
    """Show when a schedule will run."""
    render = partial(_render_ticks, app.inspector.schedule(name).timezone)
    print_result(app.inspector.next_runs(name, count), as_json, render)


@_register_command("pause")
def pause_schedule(app: App, name: str) -> None:
    """Stop a schedule from firing."""
    app.inspector.pause_schedule(name)
    print_message(f"Paused schedule {name!r}.")


@_register_command("resume")
def resume_schedule(app: App, name: str) -> None:
    """Resume a schedule from its next tick."""
    app.inspector.resume_schedule(name)
    print_message(f"Resumed schedule {name!r}.")


@_register_command("trigger")
def trigger_schedule(app: App, name: str) -> None:
    """Enqueue an extra run now."""
    print_message(f"Enqueued task {app.inspector.trigger_schedule(name)}.")


@_register_command("rm")
@yes_option
def remove_schedule(app: App, name: str, yes: bool) -> None:
    """Remove a schedule and its history. Its tasks stay."""
    info = app.inspector.schedule(name)
    if not yes:
        require_confirmation(f"Remove schedule {info.name!r} and its history?")
    app.inspector.delete_schedule(name)
    print_message(f"Removed schedule {info.name!r}.")


def _render_schedules(schedules: Sequence[ScheduleInfo]) -> RenderableType:
    rows = []
    for info in schedules:
        next_run = info.next_run_at and format_relative_time(info.next_run_at)
        status, run_count = _render_status(info), render_number(info.runs)
        rows.append([info.name, info.task, info.timing, status, next_run, run_count])
    headers = ["schedule", "task", "timing", "status", "next", ">runs"]
    errors = [render_text(f"{info.name}: {info.error}", "red") for info in schedules if info.error]
    table = render_table(headers, rows, "No schedules: workers store them at startup.")
    return Group(table, *errors)


def _render_status(info: ScheduleInfo) -> Text:
    if info.error:
        return render_text("failing", "bold red")
    if info.paused or info.orphaned:
        return render_text("paused" if info.paused else "orphaned", "yellow")
    return render_text("on", "green")


def _render_runs(timezone: str, runs: Sequence[ScheduleRun]) -> RenderableType:
    pruned = render_text("pruned", "dim")
    rows = (
        [
            r.number,
            r.task_id,
            format_local_time(r.scheduled_for, timezone),
            r.state or pruned,
            r.finished_at,
        ]
        for r in runs
    )
    headers = [">run", ">task", "scheduled for", "state", "finished"]
    return render_table(headers, rows, "No runs yet.")


def _render_ticks(timezone: str, ticks: Sequence[datetime]) -> RenderableType:
    rows = ([format_local_time(t, timezone), t, format_relative_time(t)] for t in ticks)
    return render_table(
        [timezone, "UTC", ""], rows, "No run is planned: see `pgtasks schedule ls`."
    )
