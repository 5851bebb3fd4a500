"""The operation that each of this app's Django migrations runs."""

from typing import Any

from django.db.migrations.operations.base import Operation, OperationCategory

from pgtasks.django.application import app
from pgtasks.migrations import downgrade_statements, upgrade_statements


class UpgradeSchema(Operation):  # type: ignore[misc]
    """Migrates the pgtasks schema between two revisions, in the app's database only."""

    category = OperationCategory.SQL

    def __init__(self, from_revision: str, to_revision: str) -> None:
        self.from_revision = from_revision
        self.to_revision = to_revision

    def describe(self) -> str:
        """Return the description that `migrate --plan` prints."""
        return f"Upgrade the pgtasks schema to {self.to_revision}"

    def state_forwards(self, app_label: str, state: Any) -> None:
        """Leave `state` unchanged: the app has no models."""

    def database_forwards(self, app_label: str, schema_editor: Any, *_: Any) -> None:
        """Upgrade the schema to `to_revision`."""
        _execute_statements(schema_editor, upgrade_statements(app.schema, to=self.to_revision))

    def database_backwards(self, app_label: str, schema_editor: Any, *_: Any) -> None:
        """Downgrade the schema to `from_revision`."""
        _execute_statements(schema_editor, downgrade_statements(app.schema, to=self.from_revision))


def _execute_statements(schema_editor: Any, statements: list[str]) -> None:
    if schema_editor.connection.alias == app.alias:
        for statement in statements:
            schema_editor.execute(statement, params=None)
