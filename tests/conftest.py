"""Every test gets a schema of its own on a real PostgreSQL."""

import os
import secrets
import threading
from urllib.parse import urlsplit

import psycopg
import pytest

import pgtasks
from pgtasks.db.urls import build_conninfo, quote_schema
from pgtasks.embedded import EmbeddedPostgres
from pgtasks.migrations import migrate

TEST_SETTINGS = ("PGTASKS_TEST_", "PGTASKS_POSTGRES_VERSION")


def pytest_configure():
    """Unset the connection variables, so that no test or subprocess uses a developer's database."""
    prefixes = ("DATABASE_URL", "PGTASKS_" if os.environ.get("PGTASKS_TEST_URL") else "PG")
    for name in list(os.environ):
        if name.startswith(prefixes) and not name.startswith(TEST_SETTINGS):
            del os.environ[name]


@pytest.fixture(scope="session")
def url():
    if configured_url := os.environ.get("PGTASKS_TEST_URL"):
        yield configured_url
    elif os.environ.get("PGTASKS_TEST_CONTAINER") == "1":
        from testcontainers.community.postgres import PostgresContainer

        version = os.environ.get("PGTASKS_POSTGRES_VERSION", "18")
        with PostgresContainer(f"postgres:{version}", driver=None) as container:
            yield container.get_connection_url()
    else:
        # fsync only matters if the machine itself fails, and is most of a migration's time.
        with EmbeddedPostgres(settings={"max_connections": 300, "fsync": "off"}) as server:
            yield server.url


@pytest.fixture
def schema(url):
    name = f"test_{secrets.token_hex(6)}"
    migrate(url, name)
    yield name
    with psycopg.connect(build_conninfo(url), autocommit=True) as connection:
        connection.execute("SET lock_timeout = '10s'")  # a leaked transaction fails its test
        connection.execute(f"DROP SCHEMA IF EXISTS {name} CASCADE")


@pytest.fixture
def app(url, schema):
    app = pgtasks.App(url, schema=schema)
    yield app
    app.close()


@pytest.fixture
def sql(url, schema):
    """Execute a statement in autocommit and return its rows. `{schema}` is the test's schema."""
    with psycopg.connect(build_conninfo(url), autocommit=True) as connection:

        def execute_statement(statement, parameters=None):
            cursor = connection.execute(
                statement.replace("{schema}", quote_schema(schema)), parameters
            )
            return cursor.fetchall() if cursor.description is not None else []

        yield execute_statement


@pytest.fixture
def empty_database(url):
    """The URL of a new, empty database."""
    name = f"test_{secrets.token_hex(6)}"
    with psycopg.connect(build_conninfo(url), autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
        yield urlsplit(url)._replace(path=f"/{name}").geturl()
        connection.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture(params=["READ_COMMITTED", "REPEATABLE_READ"])
def caller(request, url, schema):
    """A factory of application connections without autocommit, at each isolation level."""
    connections = []

    def connect():
        connection = psycopg.connect(build_conninfo(url))
        connection.isolation_level = psycopg.IsolationLevel[request.param]
        connections.append(connection)
        return connection

    yield connect
    for connection in connections:
        connection.close()


@pytest.fixture
def release():
    """An event that handlers wait on. The test or the teardown sets it."""
    event = threading.Event()
    yield event
    event.set()
