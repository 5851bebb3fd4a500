"""The root command group, which loads commands lazily and prints errors on one line."""

from typing import Any, cast
lazy from pkgutil import resolve_name

import click
from click.shell_completion import CompletionItem

# Lazy, so that `pgtasks --help` does not import msgspec.
lazy from pgtasks.errors import PgtasksError
lazy from pgtasks.model.failures import escape_unprintable

# Command name -> ("module:function", summary). A module is imported only to run its command.
_SECTIONS = {
    "Run": {
        "worker": ("worker:run_worker", "Run tasks."),
        "web": ("web:serve_dashboard", "Serve the dashboard."),
        "dev": ("dev:run_dev_server", "Run your app's tasks on a local database."),
        "demo": ("demo:run_demo", "Run an example shop on a temporary database."),
    },
    "Set up": {
        "migrate": ("schema:migrate_schema", "Install or upgrade the schema."),
        "init": ("schema:init_group", "Add pgtasks to a project's Alembic history."),
    },
    "Operate": {
        "stats": ("health:show_stats", "Show a summary of the queues and workers."),
        "doctor": ("health:run_diagnostics", "Report each problem with its fix."),
        "queue": ("queues:queue_group", "List, pause and remove queues."),
        "limit": ("limits:limit_group", "List, override and pause limits."),
        "task": ("tasks:task_group", "Find, enqueue and manage tasks."),
        "schedule": ("schedules:schedule_group", "List, pause and trigger schedules."),
        "weight": ("weights:weight_group", "List and set the weights of fair keys."),
        "workers": ("workers:workers_group", "List, quiet and scale workers."),
    },
}
_COMMANDS = {name: entry for section in _SECTIONS.values() for name, entry in section.items()}


class _LazyGroup(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            if error.possibilities:
                raise
            hint = "Options follow the command, as in: pgtasks worker --app shop:app"
            raise click.UsageError(f"{error.message} {hint}", ctx) from None

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        return cast(click.Command, resolve_name(f"pgtasks.cli.{_COMMANDS[cmd_name][0]}"))

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, section in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{name:10}", entry[1]) for name, entry in section.items()])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        commands = [
            CompletionItem(name, help=summary)
            for name, (_, summary) in _COMMANDS.items()
            if name.startswith(incomplete)
        ]
        return commands + click.Command.shell_complete(self, ctx, incomplete)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except PgtasksError as error:
            raise click.ClickException(escape_unprintable(str(error))) from None


@click.group(
    cls=_LazyGroup,
    # Placeholders, from which click lists the commands and suggests one for a misspelling.
    commands=[click.Command(name) for name in _COMMANDS],
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
        "show_default": True,
    },
)
@click.version_option(package_name="pgtasks", message="pgtasks %(version)s")
def cli() -> None:
    """A task queue in PostgreSQL.

    The database is the one in --url, your app's, or else the one in PGTASKS_DATABASE_URL or
    DATABASE_URL.
    """
