"""A custom engine, and a database for the queue that has no models."""

from settings import *  # noqa: F403
from settings import DATABASES, INSTALLED_APPS


class Router:
    def allow_migrate(self, db, app_label, **hints):
        return db == ("queue" if app_label == "pgtasks" else "default")


INSTALLED_APPS += ["django.contrib.contenttypes"]
DATABASES["default"]["ENGINE"] = "project_app.tenant_engine"
DATABASES["queue"] = DATABASES["default"] | {"NAME": DATABASES["default"]["NAME"] + "_queue"}
DATABASE_ROUTERS = [Router()]
PGTASKS = {"DATABASE": "queue"}
