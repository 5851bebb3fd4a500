import psycopg
from sqlalchemy import NullPool, create_engine, select

from pgtasks.dao.tables import tasks_table
from pgtasks.db.urls import build_conninfo

COLUMNS = """
    SELECT relname, attname, format_type(atttypid, atttypmod), attnotnull, attcollation
    FROM pg_attribute JOIN pg_class ON pg_class.oid = attrelid
    WHERE relnamespace = %s::regnamespace AND relname = 'tasks' AND attnum > 0 AND NOT attisdropped
"""
STATES = """
    SELECT typname, enumlabel, enumsortorder FROM pg_enum JOIN pg_type ON pg_type.oid = enumtypid
    WHERE typnamespace = %s::regnamespace
"""


def build_engine(url):
    return create_engine(
        "postgresql+psycopg://",
        creator=lambda: psycopg.connect(build_conninfo(url)),
        poolclass=NullPool,
    )


def read_catalog(connection, schema):
    return {
        str(tuple(row)).replace(schema, "SCHEMA")
        for query in (COLUMNS, STATES)
        for row in connection.exec_driver_sql(query, (schema,))
    }


def test_the_migrations_create_the_declared_columns(url, schema):
    declared = f"{schema}_declared"
    with build_engine(url).connect() as connection:
        connection.exec_driver_sql(f"CREATE SCHEMA {declared}")
        tasks_table(declared).metadata.create_all(connection)
        assert read_catalog(connection, schema) == read_catalog(connection, declared) != set()


def test_users_can_query_tasks_through_sqlalchemy(url, schema, sql):
    sql("""SELECT {schema}.enqueue('send', '{"order_id": 7}')""")
    tasks = tasks_table(schema)
    with build_engine(url).connect() as connection:
        rows = connection.execute(select(tasks.c.args).where(tasks.c.state == "pending"))
        assert rows.scalars().all() == [{"order_id": 7}]
