"""Terminal rendering of tasks."""

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.text import Text
from rich.tree import Tree

from pgtasks.cli.output import render_fields, render_table, render_text
from pgtasks.errors import TaskError
from pgtasks.formatting import format_json, format_relative_time, truncate_text
from pgtasks.inspector import ListedTask, Page, TreeNode
from pgtasks.model.task import State, TaskInfo

_MAX_VALUE_LENGTH = 2000


def render_task_list(page: Page) -> RenderableType:
    """Render `page` as a table with one row per task."""
    rows = ([t.id, t.name, t.queue, t.state, _format_attempts(t), _render_summary(t)] for t in page)
    headers = [">id", "task", "queue", "state", ">attempt", "~detail"]
    return render_table(headers, rows, "No tasks match.")


def render_task_details(task: TaskInfo) -> RenderableType:
    """Render the fields, steps and errors of `task`. Only the last error has its traceback."""

    def format_value(value: object) -> str | None:
        return None if value is None else truncate_text(format_json(value), _MAX_VALUE_LENGTH)

    values = {
        "id": task.id,
        "task": task.name,
        "state": render_text(task.state).append(" (being cancelled)" if task.cancelling else ""),
        "reason": task.reason,
        "blocked on": task.blocked_on,
        "queue": task.queue,
        "priority": task.priority,
        "attempt": _format_attempts(task),
        "defers": task.defers or None,
        "args": format_value(task.args),
        "result": format_value(task.result),
        "progress": format_value(task.progress),
        "metadata": format_value(task.metadata or None),
        "unique key": task.unique_key,
        "fair key": task.fair_key,
        "keys": ", ".join(task.gates) or None,
        "parent": task.parent_id,
        "schedule": task.schedule,
        "worker": task.worker,
    }
    timestamps = {
        "created": task.created_at,
        "due": task.run_at,
        "started": task.started_at,
        "finished": task.finished_at,
        "deadline": task.deadline,
    }
    for label, timestamp in timestamps.items():
        if timestamp:
            relative_time = format_relative_time(timestamp)
            values[label] = render_text(timestamp).append(f"  {relative_time}", "dim")
    parts: list[RenderableType] = [render_fields(values)]
    if task.steps:
        steps = ([s.key, s.kind, s.name, format_json(s.result)] for s in task.steps)
        parts += ["", render_table(["step", "kind", "name", "~result"], steps, "")]
    for error in task.errors:
        parts += ["", _render_error(error, with_traceback=error is task.errors[-1])]
    return Group(*parts)


def render_workflow_tree(root: TreeNode, selected_id: int) -> Tree:
    """Render the tree under `root`, with the task `selected_id` in bold."""

    def render_node(node: TreeNode) -> Tree:
        name = render_text(f"#{node.id} {node.name}", "bold" if node.id == selected_id else "")
        key = [render_text(node.key, "dim")] if node.key else []
        tree = Tree(Text("  ").join([name, render_text(node.state), *key]))
        tree.children = [render_node(child) for child in node.children]
        if node.omitted:
            tree.add(render_text(f"and {node.omitted:,} more: task ls --parent {node.id}", "dim"))
        return tree

    return render_node(root)


def _format_attempts(task: TaskInfo) -> str:
    return f"{task.attempt}/{task.max_attempts}" if task.max_attempts else str(task.attempt)


def _render_summary(task: ListedTask) -> Text:
    """Render the last error, blocker, due time or arguments, depending on the state."""
    if task.errors and task.state in (State.RETRY, State.ARCHIVED):
        return render_text(truncate_text(task.errors[-1].summary), "red")
    if task.blocked_on:
        return render_text(truncate_text(f"waits for {task.blocked_on}"))
    if task.state == State.SCHEDULED:
        return render_text(f"due {format_relative_time(task.run_at)}")
    arguments = "(large arguments)" if "args" in task.omitted else format_json(task.args)
    return render_text(truncate_text(arguments), "dim")


def _render_error(error: TaskError, *, with_traceback: bool) -> RenderableType:
    title = render_text(f"Attempt {error.attempt} failed ({error.reason})", "bold red")
    body = error.traceback if with_traceback and error.traceback else error.summary
    lines = Text("\n").join(map(render_text, body.rstrip().split("\n")))
    header = Text("  ").join([title, render_text(error.time, "dim")])
    return Group(header, Padding(lines, (0, 0, 0, 2), expand=False))
