"""Task discovery, the system check and the signal receivers for test databases."""

import sys
from functools import partial
from importlib import import_module
from typing import Any

from django.apps import apps
from django.core import checks
from django.db import connections
from django.utils.module_loading import autodiscover_modules
lazy from django.db.migrations.loader import MigrationLoader

from pgtasks.dao.testing import truncate_tables
from pgtasks.db.caller_connection import CallerConnectionExecutor
from pgtasks.django import conf
from pgtasks.django.application import app
lazy from pgtasks.django.backend import register_module_tasks
lazy from pgtasks.migrations import migrate


def import_task_modules() -> None:
    """Import each installed app's `tasks` module and the modules in PGTASKS["IMPORTS"]."""
    autodiscover_modules("tasks")
    modules = [import_module(name) for name in conf.get_imports()]
    if "django.tasks" in sys.modules:
        names = [f"{config.name}.tasks" for config in apps.get_app_configs()]
        register_module_tasks([sys.modules[n] for n in names if n in sys.modules] + modules)


def check_database_vendor(**_: Any) -> list[Any]:
    """Return the error pgtasks.E001 if the app's database is not PostgreSQL."""
    if (vendor := connections[app.alias].vendor) == "postgresql":
        return []
    message = f"pgtasks needs PostgreSQL, and DATABASES[{app.alias!r}] is {vendor}."
    hint = "Set PGTASKS['DATABASE'] to the alias of a PostgreSQL database."
    return [checks.Error(message, hint=hint, id="pgtasks.E001")]


def create_test_schema(sender: Any, using: str, plan: Any = None, **_: Any) -> None:
    """Create pgtasks' tables in a test database whose migrations are disabled."""
    # `flush` also sends `post_migrate`, without a `plan`.
    is_test_migration = using == app.alias and app.on_test_database and plan is not None
    if is_test_migration and MigrationLoader.migrations_module(sender.label)[0] is None:
        migrate(app.data_source, app.schema)


def extend_test_flush(connection: Any, **_: Any) -> None:
    """Make `flush`, which ends a `TransactionTestCase`, truncate pgtasks' tables too.

    It sends no signal with `serialized_rollback` or `available_apps`, or without any model.
    """
    if connection.alias != app.alias or "execute_sql_flush" in vars(connection.ops):
        return
    if app.on_test_database:
        connection.ops.execute_sql_flush = partial(_flush_with_tasks, connection)


def _flush_with_tasks(connection: Any, statements: list[str]) -> None:
    type(connection.ops).execute_sql_flush(connection.ops, statements)
    if app.on_test_database:
        truncate_tables(CallerConnectionExecutor(connection, app.schema))
