import secrets
import socket
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest
from psycopg.conninfo import make_conninfo
from sqlalchemy import NullPool, create_engine, make_url
from sqlalchemy.exc import DBAPIError

from pgtasks import migrations
from pgtasks.db.urls import quote_schema
from pgtasks.errors import ConfigurationError, DatabaseUnavailable, SchemaError
from pgtasks.migrations import head, migrate
from pgtasks.migrations.script import list_versions
from tests.support.databases import list_schemas, query_column, run_alembic

REPOSITORY = Path(__file__).parents[2]
SPECIAL_CHARACTER_SCHEMA = """My "q" 'x' %s :y {z} \\ $function$ $migration$ é"""

MIGRATE_TWICE = """
import sys
from pgtasks.migrations import migrate
print("ready", flush=True)
input()
print(len(migrate(sys.argv[1])), len(migrate(sys.argv[1])))
"""


def enqueue_task(url, schema="pgtasks"):
    return query_column(url, f"SELECT {quote_schema(schema)}.enqueue('send')")[0]


def downgrade_schema(url, schema="pgtasks"):
    engine = create_engine(make_url(url).set(drivername="postgresql+psycopg"), poolclass=NullPool)
    with engine.begin() as connection:
        migrations.downgrade(connection, schema=schema)


def test_one_of_eight_concurrent_migrations_applies_the_revisions(empty_database):
    url = make_conninfo(empty_database, options="-c default_transaction_isolation=serializable")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [
        subprocess.Popen([sys.executable, "-c", MIGRATE_TWICE, url], **pipes) for _ in range(8)
    ]
    assert [process.stdout.readline() for process in processes] == ["ready\n"] * 8
    for process in processes:
        print(file=process.stdin, flush=True)
    applied = sorted(process.communicate()[0] for process in processes)
    assert [process.returncode for process in processes] == [0] * 8
    assert applied == ["0 0\n"] * 7 + [f"{len(list_versions()) - 1} 0\n"]


def test_two_schemas_are_independent(empty_database):
    for schema in ("pgtasks", SPECIAL_CHARACTER_SCHEMA):
        assert migrate(empty_database, schema)[-1] == head()
        assert enqueue_task(empty_database, schema) == 1
    downgrade_schema(empty_database, SPECIAL_CHARACTER_SCHEMA)
    assert list_schemas(empty_database) == ["pgtasks"]
    assert enqueue_task(empty_database) == 2


def test_the_sql_script_is_idempotent(empty_database):
    for task_id in (1, 2):
        query_column(empty_database, migrations.sql(SPECIAL_CHARACTER_SCHEMA))
        assert enqueue_task(empty_database, SPECIAL_CHARACTER_SCHEMA) == task_id
    assert migrate(empty_database, SPECIAL_CHARACTER_SCHEMA) == []


def test_the_alembic_command_upgrades_and_downgrades(empty_database):
    run_alembic(
        REPOSITORY, empty_database, "-x", f"schema={SPECIAL_CHARACTER_SCHEMA}", "upgrade", "head"
    )
    assert migrate(empty_database, SPECIAL_CHARACTER_SCHEMA) == []
    assert enqueue_task(empty_database, SPECIAL_CHARACTER_SCHEMA) == 1
    run_alembic(
        REPOSITORY, empty_database, "-x", f"schema={SPECIAL_CHARACTER_SCHEMA}", "downgrade", "base"
    )
    assert list_schemas(empty_database) == []


def test_the_alembic_command_writes_a_script(empty_database):
    query_column(empty_database, run_alembic(REPOSITORY, "", "upgrade", "head", "--sql"))
    assert migrate(empty_database) == []
    assert enqueue_task(empty_database) == 1


def test_a_newer_schema_is_not_modified(empty_database):
    migrate(empty_database)
    query_column(empty_database, "UPDATE pgtasks.alembic_version SET version_num = '9999'")
    assert migrate(empty_database) == []
    query_column(empty_database, migrations.sql())
    run_alembic(REPOSITORY, empty_database, "upgrade", "head")
    downgrade_schema(empty_database)
    assert query_column(empty_database, "TABLE pgtasks.alembic_version") == ["9999"]
    assert enqueue_task(empty_database) == 1


def test_downgrade_drops_only_objects_that_pgtasks_created(empty_database):
    migrate(empty_database)
    query_column(empty_database, "CREATE TABLE pgtasks.notes AS SELECT 'mine'")
    query_column(empty_database, "CREATE VIEW backlog AS SELECT id FROM pgtasks.tasks")
    with pytest.raises(DBAPIError, match="view backlog depends"):
        downgrade_schema(empty_database)
    query_column(empty_database, "DROP VIEW backlog")
    downgrade_schema(empty_database)
    assert query_column(empty_database, "TABLE pgtasks.notes") == ["mine"]
    query_column(empty_database, "DROP TABLE pgtasks.notes; DROP SCHEMA pgtasks RESTRICT")


def test_owning_the_schema_is_the_only_privilege_needed(empty_database):
    role = f"test_{secrets.token_hex(6)}"
    query_column(empty_database, f"CREATE ROLE {role} LOGIN PASSWORD '{role}'")
    url = make_conninfo(empty_database, user=role, password=role)
    try:
        with pytest.raises(SchemaError, match="permission denied for database"):
            migrate(url)
        query_column(empty_database, f"CREATE SCHEMA pgtasks AUTHORIZATION {role}")
        migrate(url)
        assert enqueue_task(url) == 1
        downgrade_schema(empty_database)
        assert list_schemas(empty_database) == ["pgtasks"]
    finally:
        query_column(empty_database, f"DROP OWNED BY {role}; DROP ROLE {role}")


def test_another_history_in_the_schema_is_refused(empty_database):
    query_column(empty_database, "CREATE TABLE alembic_version AS SELECT '0001' AS version_num")
    with pytest.raises(SchemaError, match="another Alembic history"):
        migrate(empty_database, "public")


def test_a_failed_migration_is_rolled_back(empty_database):
    query_column(empty_database, "CREATE SCHEMA pgtasks; CREATE TABLE pgtasks.workers ()")
    with pytest.raises(SchemaError, match='"workers" already exists'):
        migrate(empty_database)
    with pytest.raises(psycopg.errors.UndefinedTable):
        query_column(empty_database, "TABLE pgtasks.alembic_version")


def test_an_unreachable_server_gives_one_line_without_the_password():
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        with pytest.raises(DatabaseUnavailable, match="PostgreSQL at 127.0.0.1") as caught:
            migrate(f"postgresql://ann:s3cret@127.0.0.1:{bound_socket.getsockname()[1]}/shop")
    assert "s3cret" not in str(caught.value)
    assert "\n" not in str(caught.value)


def test_an_unknown_revision_is_refused():
    with pytest.raises(ConfigurationError, match="no revision '9999'"):
        migrations.upgrade_statements(to="9999")


def test_a_schema_that_would_hide_the_roles_own_tables_is_refused(empty_database):
    [role] = query_column(empty_database, "SELECT current_user")
    query_column(empty_database, "CREATE TABLE tasks AS SELECT 'mine' AS name")
    with pytest.raises(SchemaError, match="ahead of your own tables"):
        migrate(empty_database, role)
    assert query_column(empty_database, "SELECT name FROM tasks") == ["mine"]
    query_column(empty_database, "DROP TABLE tasks")
    assert migrate(empty_database, role)
