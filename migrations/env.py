"""Runs the `alembic` command in this repository: `alembic [-x schema=NAME] upgrade head`."""

import logging

from alembic import context
from alembic.util import CommandError
from sqlalchemy import Connection, NullPool, create_engine

from pgtasks.db.urls import DEFAULT_SCHEMA, get_url_from_environment, validate_schema_name
from pgtasks.errors import PgtasksError
from pgtasks.migrations import apply
from pgtasks.migrations.apply import execute_statements
from pgtasks.migrations.script import build_cleanup_statement, build_do_block, build_setup_statement


def run_revisions(connection: Connection, schema: str) -> None:
    """Run the revisions that the Alembic command selects."""
    context.run_migrations(
        run=lambda templates: execute_statements(connection, [build_do_block(schema, templates)])
    )


def run_offline(schema: str) -> None:
    """Print the SQL of the migration, for `--sql`."""
    context.configure(
        dialect_name="postgresql",
        dialect_opts={"paramstyle": "named"},
        literal_binds=True,
        version_table_schema=schema,
    )
    connection = context.get_bind()
    with context.begin_transaction():
        if context.get_starting_revision_argument() is None:
            # Offline, Alembic creates the version table itself.
            execute_statements(connection, [build_setup_statement(schema, version_table=False)])
        run_revisions(connection, schema)


def run_online(schema: str) -> None:
    """Migrate the database that the environment names."""
    driver = apply.open_migration_connection(get_url_from_environment())
    engine = create_engine("postgresql+psycopg://", creator=lambda: driver, poolclass=NullPool)
    with apply.translate_database_errors(schema), engine.begin() as connection:
        if apply.find_missing_revisions(driver, schema) is None:
            logging.getLogger("alembic").warning("Schema %r is newer than this release.", schema)
            return
        context.configure(connection, version_table_schema=schema)
        run_revisions(connection, schema)
        execute_statements(connection, [build_cleanup_statement(schema)])


def main() -> None:
    """Migrate the schema named by `-x schema=NAME`."""
    if context.config.cmd_opts:  # a program that calls Alembic keeps its own logging
        logging.basicConfig(format="%(message)s")
        logging.getLogger("alembic.runtime.migration").setLevel(logging.INFO)
    schema = context.get_x_argument(as_dictionary=True).get("schema", DEFAULT_SCHEMA)
    try:
        (run_offline if context.is_offline_mode() else run_online)(validate_schema_name(schema))
    except PgtasksError as error:
        raise CommandError(str(error)) from error


main()
