"""`pgtasks dev`."""

import os
import shlex
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from pgtasks.app import App
from pgtasks.cli.output import print_message
from pgtasks.cli.parameters import PORT
from pgtasks.cli.signals import exit_on_signal
from pgtasks.cli.target import Target, app_option, require_app_spec
from pgtasks.cli.worker import run_supervisor, worker_options
from pgtasks.db.urls import URL_VARIABLES
from pgtasks.embedded import EmbeddedPostgres
from pgtasks.errors import ConfigurationError
from pgtasks.migrations import migrate
from pgtasks.runtime.settings import WorkerSettings
lazy from pgtasks.web import serve_in_background


@click.command("dev")
@app_option
@click.option(
    "--folder",
    "data_directory",
    type=click.Path(file_okay=False, path_type=Path),
    default=".pgtasks",
    help="The database's data directory.",
)
@click.option("--web-port", type=PORT, default=8321, metavar="PORT", help="The dashboard's port.")
@worker_options
def run_dev_server(
    spec: str | None, data_directory: Path, web_port: int, queues: tuple[str, ...], **options: Any
) -> None:
    """Run your app's tasks on a local database, with the dashboard.

    The database is private and keeps its data between runs. It overrides the database URL of the
    app and of the environment.
    """
    exit_on_signal()
    settings = WorkerSettings.parse(queues or None, **options)
    spec = require_app_spec(spec)
    with EmbeddedPostgres(data_directory) as server, ExitStack() as stack:
        # Set before the import, because the app's module may create engines from these variables.
        os.environ.update(dict.fromkeys(URL_VARIABLES, server.url))
        app, _ = Target(spec, server.url).load_worker_app()
        migrate(server.url, app.schema)
        print_message(f"Database   {server.directory}")
        print_message(f"Dashboard  {_start_dashboard(stack, app, web_port)}")
        print_message("To enqueue from another terminal:")
        for variable in URL_VARIABLES:
            print_message(f"  export {variable}={shlex.quote(server.url)}", "bold")
        exit_code = run_supervisor(app, spec, settings)
    sys.exit(exit_code)


def _start_dashboard(stack: ExitStack, app: App, port: int) -> str:
    """Return the dashboard's URL, or why it is off, such as a missing `web` extra."""
    try:
        return stack.enter_context(serve_in_background(app, port=port))
    except ConfigurationError as error:
        return f"is off: {error}"
