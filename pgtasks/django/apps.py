"""The Django application. Django's scan of this module would resolve any lazy import in it."""

from django.apps import AppConfig
from django.core import checks
from django.db.backends.signals import connection_created
from django.db.models.signals import post_migrate

from pgtasks.django.startup import (
    check_database_vendor,
    create_test_schema,
    extend_test_flush,
    import_task_modules,
)


class PgtasksConfig(AppConfig):  # type: ignore[misc]
    """The configuration that Django loads for "pgtasks.django" in INSTALLED_APPS."""

    name = "pgtasks.django"
    label = "pgtasks"

    def ready(self) -> None:
        """Register the system check and the test database hooks, and import the task modules."""
        checks.register(check_database_vendor)
        post_migrate.connect(create_test_schema, sender=self)
        connection_created.connect(extend_test_flush)
        import_task_modules()
