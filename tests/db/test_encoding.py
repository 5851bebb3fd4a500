"""Databases whose encoding cannot hold Unicode."""

import asyncio
import secrets
from contextlib import closing
from urllib.parse import urlsplit

import pytest

from pgtasks import App, Constant, InvalidValue, SchemaError
from pgtasks.migrations import migrate
from pgtasks.migrations.script import upgrade_statements
from pgtasks.testing.databases import isolated_database
from tests.support.connections import CONNECTION_KINDS, connect
from tests.support.databases import query_column
from tests.support.running import run_until_finished

TEXT = "caf\u00e9 \u201cquoted\u201d"
CREATE_VERSION_TABLE = """
    CREATE SCHEMA pgtasks;
    CREATE TABLE pgtasks.alembic_version (version_num varchar(32) PRIMARY KEY)
"""


@pytest.fixture(scope="module", params=["LATIN1", "SQL_ASCII"])
def encoding(request):
    return request.param


@pytest.fixture(scope="module")
def database_url(url, encoding):
    """A database in `encoding`, with an installation that `migrate` has upgraded."""
    name = f"test_{secrets.token_hex(6)}"
    query_column(url, f"CREATE DATABASE {name} ENCODING '{encoding}' LOCALE 'C' TEMPLATE template0")
    database_url = urlsplit(url)._replace(path=f"/{name}").geturl()
    for statement in (CREATE_VERSION_TABLE, upgrade_statements(to="0001")[-1]):
        query_column(database_url, statement)
    assert migrate(database_url)
    yield database_url
    query_column(url, f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
def app(database_url):
    with closing(App(database_url)) as app:
        yield app


def test_migrate_refuses_a_new_installation_and_doctor_reports_an_old_one(app, encoding):
    with pytest.raises(SchemaError, match=f"encoding is {encoding}.*ENCODING UTF8"):
        migrate(app.url, "second")
    assert ("encoding", "error") in [(f.check, f.severity) for f in app.inspector.diagnose()]


def test_a_test_database_is_utf8(database_url):
    with isolated_database(database_url) as test_url:
        assert query_column(test_url, "SHOW server_encoding") == ["UTF8"]


def test_an_error_with_any_character_keeps_its_retries(app, encoding):
    @app.task(max_attempts=3, backoff=Constant(0))
    def fail() -> None:
        raise ValueError(TEXT)

    errors = run_until_finished(app, fail.enqueue()).errors
    expected = {"LATIN1": "caf\u00e9 \\u201cquoted\\u201d", "SQL_ASCII": TEXT}[encoding]
    assert [error.message for error in errors] == [expected] * 3


def test_the_pool_stores_an_argument_unchanged_or_refuses_it(app, encoding):
    assert app.call("job", text="caf\u00e9").enqueue().info().args == {"text": "caf\u00e9"}
    if encoding == "SQL_ASCII":
        assert app.call("job", text=TEXT).enqueue().info().args == {"text": TEXT}
    else:
        with pytest.raises(InvalidValue, match=r"LATIN1 cannot hold the character '\\u201c'"):
            app.call("job", text=TEXT).enqueue()


@pytest.mark.parametrize("kind", CONNECTION_KINDS)
def test_an_argument_does_not_abort_the_callers_transaction(app, database_url, encoding, kind):
    async def enqueue_both():
        async with connect(kind, f"{database_url}?client_encoding=utf8") as caller:
            async with caller.transaction():
                if encoding == "SQL_ASCII":
                    await caller.enqueue(app.call("job", text=TEXT))
                else:
                    with pytest.raises(InvalidValue, match="cannot hold"):
                        await caller.enqueue(app.call("job", text=TEXT))
                return await caller.enqueue(app.call("job", text="caf\u00e9"))

    assert asyncio.run(enqueue_both()).info().args == {"text": "caf\u00e9"}
