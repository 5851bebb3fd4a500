"""Sets up Django and exports the app: `pgtasks worker --app pgtasks.django.worker:app`."""

import json
import os

import django
from django.apps import apps
from django.conf import settings

from pgtasks.django.management.commands.pgtasks import DATABASE_NAMES_VARIABLE

if not apps.ready:
    for alias, name in json.loads(os.environ.get(DATABASE_NAMES_VARIABLE, "{}")).items():
        settings.DATABASES[alias]["NAME"] = name
    django.setup()

from pgtasks.django.application import app

__all__ = ["app"]
