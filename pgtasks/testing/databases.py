"""A database for one test."""

import functools
import os
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from urllib.parse import quote, urlencode

from psycopg.conninfo import conninfo_to_dict

from pgtasks.client.client import Client
from pgtasks.dao.testing import create_temporary_database
from pgtasks.db.urls import DEFAULT_SCHEMA, build_conninfo
from pgtasks.migrations import migrate

_URL_VARIABLE = "PGTASKS_DATABASE_URL"


@contextmanager
def isolated_database(server: str) -> Iterator[str]:
    """Create a temporary database on `server`, redirect every app to it, and yield its URL."""
    name = f"pgtasks_test_{secrets.token_hex(6)}"
    parameters = {
        key: str(value) for key, value in conninfo_to_dict(build_conninfo(server)).items()
    }
    url = _format_url(parameters | {"dbname": name})

    @functools.cache
    def migrate_schema(schema: str) -> str:
        migrate(url, schema)
        return build_conninfo(url)

    with (
        create_temporary_database(build_conninfo(server), name),
        _redirect_apps(url, migrate_schema),
    ):
        for schema in {DEFAULT_SCHEMA, *(app.schema for app in list(Client.instances))}:
            migrate_schema(schema)
        yield url


def _format_url(parameters: dict[str, str]) -> str:
    """Return a URL with a host part, which parsers such as pydantic's and Django's require."""
    query, authority = dict(parameters), ""
    if user := query.pop("user", ""):
        password = query.pop("password", "")
        authority = f"{quote(user, safe='')}{password and ':' + quote(password, safe='')}@"
    host = query.get("host", "")
    # Only in the query do all drivers accept a socket directory or several hosts.
    if host and not re.search("[/,@]", host):
        authority += f"[{host}]" if ":" in query.pop("host") else host
        authority += f":{port}" if (port := query.pop("port", "")) else ""
    url = f"postgresql://{authority}/{query.pop('dbname')}"
    return f"{url}?{urlencode(query, quote_via=quote)}" if query else url


@contextmanager
def _redirect_apps(url: str, get_conninfo: Callable[[str], str]) -> Iterator[None]:
    """Redirect every app, including those created in the block, and child processes to `url`."""
    previous_url, previous_override = os.environ.get(_URL_VARIABLE), Client.conninfo_override
    os.environ[_URL_VARIABLE] = url
    try:
        _set_conninfo_override(get_conninfo)
        yield
    finally:
        os.environ.pop(_URL_VARIABLE, None)
        if previous_url is not None:
            os.environ[_URL_VARIABLE] = previous_url
        _set_conninfo_override(previous_override)


def _set_conninfo_override(override: Callable[[str], str] | None) -> None:
    Client.conninfo_override = override
    for app in list(Client.instances):
        app.configure()  # Discards the pool, which is connected to the previous database.
