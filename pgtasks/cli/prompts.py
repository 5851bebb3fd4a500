"""The confirmation prompt and the progress bar of bulk actions."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click
from rich.progress import MofNCompleteColumn, Progress

from pgtasks.cli.output import create_console
from pgtasks.formatting import describe_descendants
from pgtasks.inspector import ActionPreview, Inspector
from pgtasks.inspector.inspector import Action
from pgtasks.model.failures import escape_unprintable

yes_option = click.option("--yes", "-y", is_flag=True, help="Skip the confirmation prompt.")


def require_confirmation(question: str) -> None:
    """Prompt with `question`. Raise `ClickException` unless the answer is yes."""
    try:
        confirmed = click.confirm(escape_unprintable(question), err=True)
    except click.Abort:
        click.echo(err=True)
        raise click.ClickException(
            "no answer, so nothing changed; --yes skips the prompt"
        ) from None
    if not confirmed:
        raise click.ClickException("nothing changed")


def confirm_action(
    inspector: Inspector,
    action: Action,
    filter: dict[str, Any],
    preview: ActionPreview,
    question: str,
) -> ActionPreview:
    """Confirm `preview`, again if it has gained descendants meanwhile. Return its latest form."""
    while True:
        require_confirmation(f"{question} {describe_descendants(action, preview)}".strip())
        confirmed, preview = preview, inspector.preview_action(action, preview.ids, **filter)
        preview = ActionPreview(confirmed.ids, preview.descendants)
        if preview.descendant_count <= confirmed.descendant_count:
            return preview


@contextmanager
def show_progress(description: str) -> Iterator[Callable[[int, int], None]]:
    """Show a transient progress bar on a terminal. Yield its `(done, total)` callback."""
    console = create_console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
