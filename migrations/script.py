"""The revisions as SQL that is valid for any current version.

Each revision checks the version table before it runs. So one list of statements serves a live
connection, a script for psql and another project's migration, and needs none of Alembic's
global `op` and `context`, which that project may be using.
"""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from textwrap import dedent

from alembic.script import Script, ScriptDirectory
from psycopg.sql import quote

from pgtasks.db.urls import DEFAULT_SCHEMA, quote_schema
from pgtasks.errors import ConfigurationError

BASE = "base"
SCRIPT_DIRECTORY = Path(__file__).parent

_LOCK = "PERFORM pg_advisory_xact_lock(hashtextextended('pgtasks migrate ' || {channel}, 0))"

# Only a new installation is refused: an existing one must remain upgradable.
_CHECK_ENCODING = """
    IF getdatabaseencoding() <> 'UTF8'
        AND to_regtype(quote_ident({channel}) || '.task_state') IS NULL THEN
        RAISE USING MESSAGE = 'the database encoding is ' || getdatabaseencoding()
            || ', which cannot hold Unicode; use a database created with ENCODING UTF8';
    END IF
"""

# CREATE SCHEMA IF NOT EXISTS would need the CREATE privilege even when the schema exists.
# A schema named after the role goes to the front of its search_path, where it would hide the role's
# own `tasks` or `alembic_version` and receive its new tables.
_CREATE_SCHEMA = """
    IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = {channel}) THEN
        CREATE SCHEMA {schema};
        COMMENT ON SCHEMA {schema} IS 'Created by pgtasks';
        IF current_schema() = {channel} AND EXISTS (
            SELECT FROM pg_tables WHERE schemaname = ANY(current_schemas(false))
        ) THEN
            RAISE USING MESSAGE = 'it would come first in the search_path of role ' || current_user
                || ', ahead of your own tables; give pgtasks a schema with another name';
        END IF;
    END IF
"""

_CREATE_VERSION_TABLE = """
    IF to_regclass(quote_ident({channel}) || '.alembic_version') IS NULL THEN
        CREATE TABLE {schema}.alembic_version (
            version_num varchar(32) CONSTRAINT alembic_version_pkc PRIMARY KEY
        );
    ELSIF to_regtype(quote_ident({channel}) || '.task_state') IS NULL
        AND EXISTS (SELECT FROM {schema}.alembic_version) THEN
        RAISE USING MESSAGE = 'it holds another Alembic history; give pgtasks a schema of its own';
    END IF
"""

# The schema is dropped only if pgtasks created it and it contains no other objects.
_CLEANUP = """
    IF NOT EXISTS (SELECT FROM {schema}.alembic_version) THEN
        DROP TABLE {schema}.alembic_version;
        IF obj_description(quote_ident({channel})::regnamespace, 'pg_namespace')
            = 'Created by pgtasks' THEN
            BEGIN
                DROP SCHEMA {schema};
            EXCEPTION WHEN dependent_objects_still_exist THEN
                NULL;
            END;
        END IF;
    END IF
"""

_VERSION = f"coalesce((SELECT version_num FROM {{schema}}.alembic_version), '{BASE}')"


def list_revisions() -> list[Script]:
    """Return the revision scripts, oldest first."""
    return _load_revisions(SCRIPT_DIRECTORY)


@cache
def _load_revisions(directory: Path) -> list[Script]:
    return list(ScriptDirectory(directory).walk_revisions())[::-1]


def list_versions() -> list[str]:
    """Return "base" followed by each revision id of this release, oldest first."""
    return [BASE, *(script.revision for script in list_revisions())]


def head() -> str:
    """Return the id of the newest revision of this release."""
    return list_versions()[-1]


def sql(schema: str = DEFAULT_SCHEMA) -> str:
    """Return a SQL script that installs or upgrades `schema` in one transaction.

    The script is idempotent, and is generated without a database connection.
    """
    statements = ["BEGIN ISOLATION LEVEL READ COMMITTED", *upgrade_statements(schema), "COMMIT"]
    return ";\n\n".join(statements) + ";\n"


def upgrade_statements(schema: str = DEFAULT_SCHEMA, to: str = "head") -> list[str]:
    """Return the statements that upgrade `schema` from any version to the revision `to`.

    Execute them in one transaction, without parameters. Raises `ConfigurationError` if `to` is
    unknown.
    """
    steps = zip(list_versions(), list_revisions()[: _get_version_index(to)], strict=False)
    statements = [
        _build_revision_statement(schema, previous, script.revision, script.module.UPGRADE)
        for previous, script in steps
    ]
    return [build_setup_statement(schema), *statements]


def downgrade_statements(schema: str = DEFAULT_SCHEMA, to: str = BASE) -> list[str]:
    """Return the statements that downgrade `schema` from any version to the revision `to`.

    Execute them in one transaction, without parameters. Raises `ConfigurationError` if `to` is
    unknown.
    """
    steps = list(zip(list_versions(), list_revisions(), strict=False))[_get_version_index(to) :][
        ::-1
    ]
    statements = [
        _build_revision_statement(schema, script.revision, previous, script.module.DOWNGRADE)
        for previous, script in steps
    ]
    return [build_setup_statement(schema), *statements, build_cleanup_statement(schema)]


def build_setup_statement(schema: str, *, version_table: bool = True) -> str:
    """Return SQL that takes the migration lock and creates the schema and its version table."""
    table = [_CREATE_VERSION_TABLE] if version_table else []
    return build_do_block(schema, [_LOCK, _CHECK_ENCODING, _CREATE_SCHEMA, *table])


def build_cleanup_statement(schema: str) -> str:
    """Return SQL that drops the version table and the schema if no revision is applied."""
    return build_do_block(schema, [_CLEANUP])


def build_do_block(schema: str, templates: Iterable[str]) -> str:
    """Return one DO statement with `templates`, formatted for `schema`."""
    names = {"schema": quote_schema(schema), "channel": quote(schema).strip()}
    padding = "_" * len(schema) if "$" in schema else ""  # so the name cannot end a dollar quote
    body = "".join(
        dedent(template).strip().replace("$function$", f"$function{padding}$").format(**names)
        + ";\n"
        for template in templates
    )
    return f"DO $migration{padding}$ BEGIN\n{body}END $migration{padding}$"


def _build_revision_statement(schema: str, before: str, after: str, templates: list[str]) -> str:
    insert_version = f"INSERT INTO {{schema}}.alembic_version VALUES ('{after}')"
    return build_do_block(
        schema,
        [
            f"IF {_VERSION} <> '{before}' THEN RETURN; END IF",
            *templates,
            "DELETE FROM {schema}.alembic_version",
            *([] if after == BASE else [insert_version]),
        ],
    )


def _get_version_index(version: str) -> int:
    try:
        return list_versions().index(head() if version == "head" else version)
    except ValueError:
        raise ConfigurationError(
            f"this release of pgtasks has no revision {version!r}; its newest is {head()!r}"
        ) from None
