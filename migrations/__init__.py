"""Installs and upgrades the pgtasks schema. Installed as `pgtasks.migrations`."""

from .apply import downgrade, migrate, upgrade
from .host import include_name, init_alembic
from .script import downgrade_statements, head, sql, upgrade_statements

__all__ = [
    "downgrade",
    "downgrade_statements",
    "head",
    "include_name",
    "init_alembic",
    "migrate",
    "sql",
    "upgrade",
    "upgrade_statements",
]
