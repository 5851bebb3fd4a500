"""`pgtasks web`."""

from functools import partial

import click

from pgtasks.app import App
from pgtasks.cli.output import print_message
from pgtasks.cli.parameters import PORT
from pgtasks.cli.target import pass_app
lazy from pgtasks.web import serve


@click.command("web")
@pass_app
@click.option("--host", default="127.0.0.1", help="A non-loopback address requires --token.")
@click.option("--port", type=PORT, default=8000, metavar="PORT")
@click.option("--token", envvar="PGTASKS_WEB_TOKEN", show_envvar=True, help="The access token.")
@click.option("--read-only", is_flag=True, help="Allow no changes.")
def serve_dashboard(app: App, host: str, port: int, token: str | None, read_only: bool) -> None:
    """Serve the dashboard."""
    # Resolving the lazy import first reports a missing `web` extra before any database error.
    run_server = partial(serve, app, host=host, port=port, token=token, read_only=read_only)
    app.db.check()
    run_server(ready=lambda url: print_message(f"The dashboard is at {url}"))
