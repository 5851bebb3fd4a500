"""`pgtasks queue`."""

from collections.abc import Sequence
from datetime import UTC

import click
from rich.console import Group, RenderableType
from rich.text import Text

from pgtasks.app import App
from pgtasks.cli.output import (
    STATE_STYLES,
    json_option,
    print_message,
    print_result,
    render_fields,
    render_number,
    render_table,
    render_text,
)
from pgtasks.cli.prompts import confirm_action, show_progress, yes_option
from pgtasks.cli.target import pass_app
from pgtasks.formatting import format_count, format_duration
from pgtasks.inspector import HistoryPoint, Percentiles, QueueInfo
from pgtasks.model.task import FINISHED_STATES, State

_NO_QUEUES_MESSAGE = "No queues yet: one appears with its first task."


@click.group("queue")
def queue_group() -> None:
    """List, pause and remove queues."""


@queue_group.command("ls")
@pass_app
@json_option
def list_queues(app: App, as_json: bool) -> None:
    """List the queues with their unfinished tasks."""
    print_result(app.inspector.queues(), as_json, render_counts)


@queue_group.command("inspect")
@click.argument("name")
@pass_app
@json_option
def show_queue(app: App, name: str, as_json: bool) -> None:
    """Show one queue."""
    print_result(app.inspector.queue(name), as_json, _render_details)


@queue_group.command("history")
@click.argument("name", required=False)
@pass_app
@click.option("--days", type=int, help="A row for each of this many UTC days. Default: 7.")
@click.option("--minutes", type=int, help="A row for each of this many minutes.")
@json_option
def show_history(
    app: App, name: str | None, days: int | None, minutes: int | None, as_json: bool
) -> None:
    """Show the throughput and latency of one queue, or of all queues."""
    if minutes is None:
        points, time_format = app.inspector.history(name, 7 if days is None else days), "%Y-%m-%d"
    elif days is None:
        points, time_format = app.inspector.history_by_minute(name, minutes), "%H:%M"
    else:
        raise click.UsageError("give --days or --minutes, not both")
    print_result(points, as_json, lambda points: _render_history(points, time_format))


@queue_group.command("pause")
@click.argument("names", nargs=-1, required=True)
@pass_app
def pause_queues(app: App, names: tuple[str, ...]) -> None:
    """Start no more tasks in these queues. They still accept tasks."""
    existing_names = {info.name for info in app.inspector.queues()}
    for name in names:
        app.inspector.pause(name)
        warning = "" if name.strip() in existing_names else " It has no tasks: is the name right?"
        print_message(f"Paused queue {name!r}.{warning}")


@queue_group.command("resume")
@click.argument("names", nargs=-1, required=True)
@pass_app
def resume_queues(app: App, names: tuple[str, ...]) -> None:
    """Resume paused queues."""
    for name in names:
        app.inspector.resume(name)
        print_message(f"Resumed queue {name!r}.")


@queue_group.command("rm")
@click.argument("name")
@pass_app
@click.option("--force", is_flag=True, help="Delete waiting and archived tasks too.")
@yes_option
def remove_queue(app: App, name: str, force: bool, yes: bool) -> None:
    """Remove a queue with its tasks and its history."""
    name = app.inspector.queue(name).name
    ids = None
    if not yes:
        preview = app.inspector.preview_action("delete", queue=name)
        question = f"Remove queue {name!r} and its {format_count(len(preview.ids), 'task')}?"
        ids = confirm_action(app.inspector, "delete", {"queue": name}, preview, question).ids
    with show_progress("Deleting") as on_progress:
        count = app.inspector.delete_queue(name, force, ids=ids, on_progress=on_progress)
    print_message(f"Removed queue {name!r} and {format_count(count, 'task')}.")


def render_counts(queues: Sequence[QueueInfo], *, finished: bool = False) -> RenderableType:
    """Render each queue's task counts in the unfinished states, or in the `finished` ones."""
    states = [state for state in State if (state in FINISHED_STATES) == finished]
    columns = [*states, *(["processed today", "failed today"] if finished else ["oldest wait"])]
    rows = []
    for queue in queues:
        fields = _build_fields(queue)
        rows.append([queue.name if finished else fields["queue"], *map(fields.get, columns)])
    table = render_table(["queue", *(f">{column}" for column in columns)], rows, _NO_QUEUES_MESSAGE)
    return _add_capped_footnote(table, queues, set(states))


def _add_capped_footnote(
    view: RenderableType, queues: Sequence[QueueInfo], states: set[State]
) -> RenderableType:
    if any(states.intersection(queue.capped) for queue in queues):
        return Group(view, render_text("+ means at least: counting stopped there.", "dim"))
    return view


def _build_fields(queue: QueueInfo) -> dict[str, object]:
    wait, silence = queue.oldest_pending_wait, format_duration(queue.silent_for or 0)
    return {
        "queue": render_text(queue.name).append(" (paused)" if queue.paused else "", "bold yellow"),
        **{state.value: _render_count(queue, state) for state in State},
        "oldest wait": None if wait is None else format_duration(wait),
        "longest silent": queue.silent_task and f"task {queue.silent_task}, for {silence}",
        "processed today": render_number(queue.processed_today),
        "failed today": render_number(queue.failed_today, "red"),
    }


def _render_details(queue: QueueInfo) -> RenderableType:
    return _add_capped_footnote(render_fields(_build_fields(queue)), [queue], set(State))


def _render_history(points: Sequence[HistoryPoint], time_format: str) -> RenderableType:
    def format_percentiles(percentiles: Percentiles | None) -> list[str | None]:
        if percentiles is None:
            return [None, None]
        return [format_duration(percentiles.p50), format_duration(percentiles.p99)]

    rows = (
        [
            point.starts_at.astimezone(UTC).strftime(time_format),
            render_number(point.processed),
            render_number(point.failed, "red"),
            *format_percentiles(point.wait),
            *format_percentiles(point.run),
        ]
        for point in points
    )
    headers = ["UTC", ">processed", ">failed", ">wait p50", ">wait p99", ">run p50", ">run p99"]
    return render_table(headers, rows, "No history.")


def _render_count(queue: QueueInfo, state: State) -> Text:
    suffix = "+" if state in queue.capped else ""
    return render_number(queue.counts[state], STATE_STYLES[state]).append(suffix)
