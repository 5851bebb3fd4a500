"""Runs the revisions on a database."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psycopg
from sqlalchemy import Connection
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.expression import ClauseElement, Executable

from pgtasks.db.connection import open_connection
from pgtasks.db.data_source import create_data_source
from pgtasks.db.urls import DEFAULT_SCHEMA, quote_schema
from pgtasks.errors import SchemaError

from . import script
from .script import BASE, downgrade_statements, upgrade_statements


def migrate(url: object, schema: str = DEFAULT_SCHEMA) -> list[str]:
    """Install or upgrade `schema`, and return the revisions applied, oldest first.

    `url` takes the same values as in `App`. The migration runs in one transaction under an advisory
    lock, so concurrent calls are safe. A schema from a newer release is left unchanged.

    Raises `DatabaseUnavailable` if the connection fails, and `SchemaError` if a statement fails.
    """
    statements, source = upgrade_statements(schema), create_data_source(url)
    with translate_database_errors(schema), open_migration_connection(source) as connection:
        if source.role:
            connection.execute(t"SET LOCAL ROLE {source.role:i}")
        if missing := find_missing_revisions(connection, schema) or []:
            for statement in statements:
                connection.execute(statement)
    return missing


def upgrade(connection: Connection, to: str = "head", schema: str = DEFAULT_SCHEMA) -> None:
    """Upgrade `schema` to the revision `to`, in the transaction of `connection`.

    In an Alembic revision, pass `op.get_bind()`; offline mode works too. Revisions that are already
    applied are skipped. Raises `ConfigurationError` if `to` is unknown.
    """
    execute_statements(connection, upgrade_statements(schema, to))


def downgrade(connection: Connection, to: str = BASE, schema: str = DEFAULT_SCHEMA) -> None:
    """Downgrade `schema` to the revision `to`, in the transaction of `connection`.

    The default, "base", drops pgtasks' tables with every task in them. Raises `ConfigurationError`
    if `to` is unknown.
    """
    execute_statements(connection, downgrade_statements(schema, to))


def open_migration_connection(url: object) -> psycopg.Connection[Any]:
    """Open a READ COMMITTED connection with no autocommit and no read timeout."""
    connection = open_connection(create_data_source(url), read_timeout=None)
    connection.autocommit = False
    # After waiting for the migration lock, the transaction must see the holder's commit.
    connection.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
    return connection


def find_missing_revisions(connection: psycopg.Connection[Any], schema: str) -> list[str] | None:
    """Take the migration lock. Return the unapplied revisions, or None for a newer schema."""
    connection.execute(script.build_setup_statement(schema))
    query = f"SELECT version_num FROM {quote_schema(schema)}.alembic_version"
    (current,) = connection.execute(query).fetchone() or (BASE,)
    versions = script.list_versions()
    return versions[versions.index(current) + 1 :] if current in versions else None


@contextmanager
def translate_database_errors(schema: str) -> Iterator[None]:
    """Raise a psycopg error from the block as a one-line `SchemaError`."""
    try:
        yield
    except psycopg.Error as error:
        reason = error.diag.message_primary or str(error).partition("\n")[0]
        raise SchemaError(f"cannot migrate schema {schema!r}: {reason}") from error


def execute_statements(connection: Connection, statements: list[str]) -> None:
    """Execute `statements` without parameter substitution, online or offline."""
    for statement in statements:
        if isinstance(connection, Connection):
            connection.exec_driver_sql(statement, execution_options={"no_parameters": True})
        else:  # Alembic's offline MockConnection, which prints each statement
            connection.execute(_VerbatimSQL(statement))


class _VerbatimSQL(Executable, ClauseElement):
    """SQL in which ":" and "%" are not placeholders."""

    inherit_cache = False

    def __init__(self, text: str) -> None:
        self.text = text


@compiles(_VerbatimSQL)
def _compile_verbatim_sql(element: _VerbatimSQL, *_: Any, **__: Any) -> str:
    return element.text
