"""An engine that imports a model, and keeps the current tenant in the connection object."""

import django.contrib.contenttypes.models  # noqa: F401
from django.db.backends.postgresql import base


class DatabaseWrapper(base.DatabaseWrapper):
    tenant = "public"

    def create_cursor(self, name=None):
        self.connection.execute("SELECT set_config('shop.tenant', %s, false)", [self.tenant])
        return super().create_cursor(name)
