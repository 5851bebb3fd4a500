"""Terminal output. Every value that may come from a user is escaped by `render_text`."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

import click
import msgspec
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from pgtasks.formatting import format_timestamp
from pgtasks.model.failures import escape_unprintable
from pgtasks.model.task import State

STATE_STYLES = {
    State.SCHEDULED: "blue",
    State.RETRY: "yellow",
    State.PENDING: "cyan",
    State.BLOCKED: "magenta",
    State.ACTIVE: "bold green",
    State.COMPLETED: "green",
    State.ARCHIVED: "red",
    State.CANCELLED: "dim",
}
# Piped output is neither wrapped nor truncated, so that grep sees whole lines.
_UNLIMITED_WIDTH = 10_000

type _Rows = Iterable[Sequence[object]]

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def create_console(*, stderr: bool = False) -> Console:
    """Create a console that interprets no markup, and wraps lines only on a terminal."""
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _UNLIMITED_WIDTH
    return console


def print_message(message: str, style: str = "", *, stderr: bool = False) -> None:
    """Print `message` as one escaped line."""
    create_console(stderr=stderr).print(render_text(message, style), soft_wrap=True)


def print_result(value: Any, as_json: bool, view: Callable[[Any], RenderableType]) -> None:
    """Print `value` as JSON if `as_json` is true, and otherwise print `view(value)`."""
    if as_json:
        # Escaping all but ASCII also keeps C1 control characters from the terminal.
        click.echo(json.dumps(msgspec.to_builtins(value), indent=2))
    else:
        create_console().print(view(value))


def render_text(value: object, style: str = "") -> Text:
    """Render `value` with unprintable characters escaped. `None` becomes a dash."""
    match value:
        case Text():
            return value
        case None:
            return Text("-", "dim")
        case State():
            return Text(value, STATE_STYLES[value])
        case datetime():
            return Text(format_timestamp(value, "Z"), style)
    return Text(escape_unprintable(str(value)), style)


def render_number(value: int, style: str = "") -> Text:
    """Render `value` with thousands separators, dimmed if it is zero."""
    return Text(f"{value:,}", style if value else "dim")


def render_table(headers: Sequence[str], rows: _Rows, empty_message: str) -> RenderableType:
    """Render `rows` as a table, or `empty_message` if there are none.

    The header prefix ">" right-aligns a column, and "~" truncates the last column to fit.
    """
    table = Table(box=None, pad_edge=False, header_style="bold")
    for header in headers:
        if header.startswith("~"):
            table.add_column(header[1:], overflow="ellipsis")
        elif header.startswith(">"):
            table.add_column(header[1:], justify="right", no_wrap=True)
        else:
            table.add_column(header, overflow="fold")
    for row in rows:
        cells = [render_text(value) for value in row]
        cells[-1].no_wrap = headers[-1].startswith("~") or None
        table.add_row(*cells)
    return table if table.row_count else Text(empty_message, "dim")


def render_fields(values: Mapping[str, object]) -> Table:
    """Render `values` as a grid of labels and values, omitting those that are `None`."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, value in values.items():
        if value is not None:
            table.add_row(render_text(label), render_text(value))
    return table
