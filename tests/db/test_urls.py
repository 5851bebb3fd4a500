import traceback

import psycopg
import pytest
from hypothesis import given, seed
from hypothesis import strategies as st
from psycopg.conninfo import conninfo_to_dict
from pydantic import PostgresDsn
from sqlalchemy import URL, make_url

from pgtasks.db.urls import (
    build_conninfo,
    describe_url,
    get_url_from_environment,
    validate_schema_name,
)
from pgtasks.errors import ConfigurationError

EXPECTED_PARAMETERS = {
    "user": "ann",
    "password": "s3cret",
    "host": "db",
    "port": "6432",
    "dbname": "shop",
}


def parse_url(url):
    return conninfo_to_dict(build_conninfo(url))


@pytest.mark.parametrize(
    "raw_url",
    [
        "postgresql://ann:s3cret@db:6432/shop",
        "postgres://ann:s3cret@db:6432/shop",
        "PostgreSQL+AsyncPG://ann:s3cret@db:6432/shop?prepared_statement_cache_size=0",
        ' "postgresql+psycopg2://ann:s3cret@db:6432/shop"\r\n',
        "postgresql://db:6432/shop?user=ann&password=s3cret",
        "host=db port=6432 dbname=shop user=ann password='s3cret'",
        make_url("postgresql+psycopg://ann:s3cret@db:6432/shop"),
        PostgresDsn("postgresql+asyncpg://ann:s3cret@db:6432/shop"),
        "postgres://ann:s3cret@db:6432/shop?supa=base-pooler.x",
    ],
)
def test_every_form_names_the_same_database(raw_url):
    assert parse_url(raw_url) == EXPECTED_PARAMETERS
    assert describe_url(raw_url) == "db:6432/shop"


@pytest.mark.parametrize(
    "raw_url", ["postgresql://a:1,b:2/shop", "postgresql+psycopg:///shop?host=a:1&host=b:2"]
)
def test_several_hosts_keep_their_ports(raw_url):
    assert describe_url(raw_url) == "a:1,b:2/shop"


@pytest.mark.parametrize(
    ("raw_url", "key", "value"),
    [
        ("postgresql+asyncpg://db/shop?ssl=true", "sslmode", "require"),
        ("postgresql+asyncpg://db/shop?ssl=verify-full", "sslmode", "verify-full"),
        ("postgresql://db/shop?sslmode=verify-full&ssl=true", "sslmode", "verify-full"),
        ("postgresql://db/shop?ssl=true&sslmode=verify-full", "sslmode", "verify-full"),
        ("postgresql://[::1]:5432/shop", "host", "::1"),
        ("postgresql:///shop?host=/run/postgresql", "host", "/run/postgresql"),
        ("postgresql://db/shop?options=-c+jit%3Doff", "options", "-c jit=off"),
        (
            "postgresql://db/shop?options=-c+a.b%3DGMT+5+-c+c.d=1",
            "options",
            "-c a.b=GMT+5 -c c.d=1",
        ),
        ("postgresql://db/shop?password=a+b", "password", "a+b"),
        ("postgresql+psycopg://db/shop?password=a+b%2B", "password", "a b+"),
        (URL.create("postgresql", query={"sslrootcert": "/a b+c"}), "sslrootcert", "/a b+c"),
        ("postgres://ann:pw@//cloudsql/p:eu:i/shop", "host", "/cloudsql/p:eu:i"),
        ("postgres://ann:pw@//cloudsql/p:eu:i/shop", "dbname", "shop"),
        ("postgres://ann:pw@/shop?host=/cloudsql/p:eu:i", "host", "/cloudsql/p:eu:i"),
        ("postgresql+pg8000:///shop?unix_sock=/cloudsql/i/.s.PGSQL.5432", "host", "/cloudsql/i"),
        ("postgresql://db:5432/shop?user=ann@corp", "user", "ann@corp"),
        ("postgresql://ann@corp:pw@db/shop", "user", "ann@corp"),
        ("postgresql://ann:p@ss@db/shop", "password", "p@ss"),
        ("postgresql://ann:a/b?c#d%@db/shop", "password", "a/b?c#d%"),
    ],
)
def test_unusual_parts_are_parsed(raw_url, key, value):
    assert parse_url(raw_url)[key] == value


@seed(1)
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1))
def test_any_password_survives_a_sqlalchemy_url(password):
    url = URL.create("postgresql+asyncpg", "ann", password, "db", 6432, "shop")
    assert parse_url(url) == EXPECTED_PARAMETERS | {"password": password}


@pytest.mark.parametrize(
    "raw_url",
    [
        "mysql://ann:s3cret@db/shop",
        "ann:s3cret@db/shop",
        "postgresql://ann:s3cret/shop",
        "postgresql://ann:s3cret@//shop",
        "postgresql://ann:s3cret@[db/shop",
        "postgresql://ann:s3cret@db/shop?colour=red",
        "postgresql://ann:s3cret%00@db/shop",
        "postgresql://ann:s3cret%ab@db/shop",
        "postgresql://ann:my@very/s3cret@db/shop",
        "postgresql://db/shop?password=my&s3cret",
        "host=db password=my s3cret",
        b"postgresql://ann:s3cret@db/shop",
        " ",
    ],
)
def test_a_bad_url_is_refused_without_showing_the_password(raw_url):
    with pytest.raises(ConfigurationError, match="database URL") as caught:
        build_conninfo(raw_url)
    assert "s3cret" not in "".join(traceback.format_exception(caught.value))


def test_a_sqlalchemy_url_connects(url):
    with psycopg.connect(
        build_conninfo(make_url(url).set(drivername="postgresql+asyncpg"))
    ) as session:
        assert session.execute("SELECT 1").fetchone() == (1,)


def test_the_pgtasks_variable_takes_precedence_over_database_url(monkeypatch):
    with pytest.raises(ConfigurationError, match="set PGTASKS_DATABASE_URL or DATABASE_URL"):
        get_url_from_environment()
    monkeypatch.setenv("DATABASE_URL", "dbname=general")
    monkeypatch.setenv("PGTASKS_DATABASE_URL", "")
    assert get_url_from_environment() == "dbname=general"
    monkeypatch.setenv("PGTASKS_DATABASE_URL", "dbname=ours")
    assert get_url_from_environment() == "dbname=ours"


@pytest.mark.parametrize("name", ["", None, "a\0b", "\ud800", "é" * 32, "pg_tasks"])
def test_invalid_schema_names_are_refused(name):
    with pytest.raises(ConfigurationError, match="schema"):
        validate_schema_name(name)
