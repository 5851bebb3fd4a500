"""The app on one of Django's databases."""

import logging
from collections.abc import Iterator
from typing import Any, Unpack, override

from django.db import connections
from django.utils.connection import ConnectionProxy
from psycopg.conninfo import make_conninfo

from pgtasks.app import App
from pgtasks.client.client import AppSettings
from pgtasks.client.context import Context
from pgtasks.db.caller_connection import CallerConnectionExecutor
from pgtasks.db.data_source import DataSource
from pgtasks.db.pool import ConnectionPool, Database
from pgtasks.db.statement import Rows, Statement
from pgtasks.db.urls import LIBPQ_OPTIONS, resolve_parameters
from pgtasks.django import conf
from pgtasks.django.cleanup import is_in_test_case, manage_connections
from pgtasks.errors import ConfigurationError

logger = logging.getLogger("pgtasks")

_ADDRESS_OPTIONS = ("host", "hostaddr", "port", "dbname")


class _NonPersistentPool(ConnectionPool):
    """Keeps no idle connection, which would prevent Django from dropping its test database."""

    @override
    async def arun(self, statement: Statement, /, **params: Any) -> Rows:
        return await Database.arun(self, statement, **params)

    @override
    def _release_session(self, *args: Any) -> None:
        super()._release_session(*args)
        self.close()


class DjangoApp(App):
    """An app that reads `DATABASES` at each use, because Django's test runner mutates it.

    `__init__` loads no database engine, which may import models before Django has loaded its apps.
    """

    def __init__(self) -> None:
        self.alias = conf.get_database_alias()
        # A proxy, so that each thread gets its own connection and with it its transaction.
        self.django_connection = ConnectionProxy(connections, self.alias)
        # The resolved addresses of `url` and of Django's database. Without a `url` they are equal.
        self._addresses: tuple[str, ...] = ("", "")
        super().__init__(connection=self.get_django_connection, **conf.get_app_settings())
        self._original_database_name = self._get_database_name()
        self.middleware(self._manage_connections)

    def configure(self, url: Any = None, **settings: Unpack[AppSettings]) -> None:
        """Change the given settings. A `url` replaces the one from `DATABASES`."""
        super().configure(url, **settings)
        if url is not None:
            self._addresses = tuple(
                _describe_address(conninfo) for conninfo in (self.conninfo, build_django_conninfo())
            )
            self._has_warned = False

    @property
    def on_test_database(self) -> bool:
        """Whether Django's test runner has switched the alias to its test database."""
        return self._get_database_name() != self._original_database_name

    @property
    def data_source(self) -> DataSource:
        """The configured `url`, or else the database and role from `DATABASES`."""
        if self.url is not None:
            return super().data_source
        if (vendor := connections[self.alias].vendor) != "postgresql":
            raise ConfigurationError(
                f"DATABASES[{self.alias!r}] is {vendor}, and pgtasks needs PostgreSQL"
            )
        role = connections.settings[self.alias]["OPTIONS"].get("assume_role")
        return DataSource(build_django_conninfo, self.pooler, role)

    @property
    def db(self) -> Database:
        """The app's pool, or inside a `TestCase` the connection that holds its transaction."""
        if isinstance(self._db, CallerConnectionExecutor):
            return self._db
        if is_in_test_case(connections[self.alias]):
            return CallerConnectionExecutor(self.django_connection, self.schema)
        if self.on_test_database:
            return _NonPersistentPool(self.data_source, self.schema, notify=self.notify)
        return super().db

    def get_django_connection(self) -> Any:
        """Return Django's connection, or `None` if `url` names another database."""
        url_address, django_address = self._addresses
        if url_address == django_address:
            return self.django_connection
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "the URL names %s and DATABASES[%r] names %s, so enqueues do not join Django's "
                "transactions",
                *(url_address, self.alias, django_address),
            )
        return None

    def _manage_connections(self, ctx: Context) -> Iterator[None]:
        with manage_connections(is_draining=isinstance(self._db, CallerConnectionExecutor)):
            yield

    def _get_database_name(self) -> str | None:
        name: str | None = connections.settings[self.alias]["NAME"]
        return name


def build_django_conninfo() -> str:
    """Return the connection string from `DATABASES`. An engine may renew its password each time."""
    parameters = connections[conf.get_database_alias()].get_connection_params()
    return make_conninfo("", **{k: v for k, v in parameters.items() if k in LIBPQ_OPTIONS})


def _describe_address(conninfo: str) -> str:
    """Return the server and database that libpq selects for `conninfo`, without credentials."""
    resolved = resolve_parameters(conninfo)
    address = {"port": "5432", "dbname": resolved.get("user")}
    address |= {key: resolved[key] for key in _ADDRESS_OPTIONS if resolved.get(key)}
    return make_conninfo("", **{key: address.get(key) for key in _ADDRESS_OPTIONS})


app = DjangoApp()
