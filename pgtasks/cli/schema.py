"""`pgtasks migrate` and `pgtasks init`."""

import click

import pgtasks.migrations as migrations
from pgtasks.app import App
from pgtasks.cli.target import pass_app
from pgtasks.db.urls import describe_url


@click.command("migrate")
@pass_app
@click.option("--sql", is_flag=True, help="Print the SQL script without connecting.")
def migrate_schema(app: App, sql: bool) -> None:
    """Install or upgrade the schema. The command is idempotent and safe to run concurrently."""
    if sql:
        click.echo(migrations.sql(app.schema), nl=False)
        return
    applied = migrations.migrate(app.data_source, app.schema)
    status = f"is now at revision {applied[-1]}" if applied else "is up to date"
    click.echo(f"Schema {app.schema!r} of {describe_url(app.conninfo)} {status}.")


@click.group("init")
def init_group() -> None:
    """Add pgtasks to a project."""


@init_group.command("alembic")
@pass_app
@click.option(
    "--config", "-c", default="alembic.ini", type=click.Path(), help="Your Alembic configuration."
)
@click.option("--head", metavar="REVISION", help="The head to extend, such as shop@head.")
def write_alembic_revision(app: App, config: str, head: str | None) -> None:
    """Write a revision that installs or upgrades pgtasks into your own Alembic history."""
    path = migrations.init_alembic(config, app.schema, head)
    click.echo(f"The revision is in {path}\nApply it with: alembic upgrade heads")
