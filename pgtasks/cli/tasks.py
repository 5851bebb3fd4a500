"""`pgtasks task`."""

from functools import partial
from typing import Any

import click

from pgtasks.app import App
from pgtasks.cli import task_views
from pgtasks.cli.enqueue import enqueue_task
from pgtasks.cli.output import json_option, print_message, print_result
from pgtasks.cli.parameters import JSON_OBJECT, TASK_ID, split_commas
from pgtasks.cli.prompts import confirm_action, show_progress, yes_option
from pgtasks.cli.target import combine_options, pass_app
from pgtasks.cli.task_signal import send_signal
from pgtasks.formatting import describe_descendants, describe_unchanged_tasks, format_count
from pgtasks.inspector.inspector import Action, create_not_found_error
from pgtasks.model.task import State, TaskInfo

_list_option = partial(click.option, multiple=True, callback=split_commas, metavar="LIST")
_filter_options = combine_options(
    _list_option("--queue", "-q", help="In these queues."),
    _list_option(
        "--state",
        "-s",
        help=f"Any of {', '.join(State)}.",
        shell_complete=lambda _, __, prefix: [s.value for s in State if s.startswith(prefix)],
    ),
    click.option("--name", multiple=True, help="With this task name."),
    click.option("--parent", type=TASK_ID, multiple=True, help="Children of this task."),
    click.option("--schedule", multiple=True, help="Created by this schedule."),
    _list_option("--reason", help="Such as timeout or expired."),
    click.option("--error-class", multiple=True, help="With a last error of this class."),
    click.option("--fair-key", multiple=True, help="With this fair key."),
    click.option("--min-attempts", type=int, help="With at least this many attempts."),
    click.option("--args", type=JSON_OBJECT, help="With arguments that contain this object."),
)


@click.group("task", commands=[enqueue_task, send_signal])
def task_group() -> None:
    """Find, enqueue and manage tasks."""


@task_group.command("ls")
@pass_app
@_filter_options
@click.option("--limit", "-n", default=50, help="Tasks on a page.")
@click.option("--cursor", type=TASK_ID, help="Continue below this id.")
@json_option
def list_tasks(app: App, limit: int, cursor: int | None, as_json: bool, **options: Any) -> None:
    """List tasks, newest first."""
    page = app.inspector.tasks(limit=limit, cursor=cursor, **_build_filter(options))
    print_result(page, as_json, task_views.render_task_list)
    if page.next_cursor:
        print_message(f"There are more: add --cursor {page.next_cursor}", "dim", stderr=True)


@task_group.command("show")
@click.argument("id", type=TASK_ID)
@pass_app
@json_option
def show_task(app: App, id: int, as_json: bool) -> None:
    """Show a task with its steps and errors."""
    print_result(_require_task(app, id), as_json, task_views.render_task_details)


@task_group.command("tree")
@click.argument("id", type=TASK_ID)
@pass_app
@json_option
def show_tree(app: App, id: int, as_json: bool) -> None:
    """Show the workflow tree that a task belongs to."""
    print_result(
        app.inspector.tree(id), as_json, lambda root: task_views.render_workflow_tree(root, id)
    )


def _add_action(action: Action, result_template: str, summary: str, *extra_options: Any) -> None:
    @task_group.command(action, help=f"{summary}\n\nGive ids, filters or both.")
    @click.argument("id", type=TASK_ID, nargs=-1)
    @pass_app
    @_filter_options
    @combine_options(*extra_options)
    @yes_option
    def run_action(app: App, yes: bool, from_step: str | None = None, **options: Any) -> None:
        if not (filter := _build_filter(options)):
            raise click.UsageError("give task ids or a filter, such as --state archived")
        # With ids and no other filter, a missing task or an inapplicable action is an error.
        explicit_tasks = []
        if filter.keys() == {"id"}:
            explicit_tasks = [_require_task(app, id) for id in {*filter["id"]}]
            # The id of a debounced task resolves to the task that replaced it.
            filter["id"] = [info.id for info in explicit_tasks]
        preview = app.inspector.preview_action(action, **filter)
        if not preview.ids:
            if explicit_tasks:
                states = ", ".join(f"task {info.id} is {info.state}" for info in explicit_tasks)
                raise click.ClickException(f"nothing to {action}: {states}")
            print_message(f"No tasks to {action}.")
            return
        if from_step is not None:
            count = app.inspector.run(from_step=from_step, **filter)
            print_message(result_template.format(format_count(count, "task")))
            return
        # `run` and `cancel` are defined to include descendants; for the others it is a side effect.
        has_side_effect = preview.descendants and action in ("archive", "delete")
        if not yes and (len(explicit_tasks) != 1 or has_side_effect):
            question = f"{action.title()} {format_count(len(preview.ids), 'task')}?"
            preview = confirm_action(app.inspector, action, filter, preview, question)
        elif preview.descendants:
            print_message(describe_descendants(action, preview))
        with show_progress(action.title()) as on_progress:
            report = app.inspector.apply_action(
                action, preview.ids, on_progress=on_progress, **filter
            )
        print_message(result_template.format(format_count(report.changed_count, "task")))
        for sentence in describe_unchanged_tasks(action, report):
            print_message(sentence, "yellow")
        if (inapplicable_count := len(explicit_tasks) - len(preview.ids)) > 0:
            skipped = format_count(inapplicable_count, "task")
            print_message(f"Left {skipped} that `{action}` does not apply to now.", "yellow")


_add_action(
    "run",
    "Made {} due.",
    "Make delayed tasks due; revive archived and cancelled ones.",
    click.option(
        "--from-step", metavar="KEY", help="Run this step of one task again, and all later steps."
    ),
)
_add_action("archive", "Archived {}.", "Archive waiting tasks.")
_add_action("cancel", "Cancelled {}.", "Cancel unfinished tasks and their descendants.")
_add_action("delete", "Deleted {}.", "Delete tasks that are not running.")


def _build_filter(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value not in (None, ())}


def _require_task(app: App, id: int) -> TaskInfo:
    if info := app.inspector.get(id):
        return info
    raise create_not_found_error(id)
