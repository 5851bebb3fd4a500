"""The example project plus this app. The `cases_*` modules run under Django's test runner."""

from settings import *  # noqa: F403
from settings import DATABASES, INSTALLED_APPS

INSTALLED_APPS += ["project_app"]
DATABASES["default"]["CONN_MAX_AGE"] = None
PGTASKS = {"SCHEMA": "Task %s", "IMPORTS": ["project_app.django_tasks"]}
TASKS = {
    "default": {
        "BACKEND": "pgtasks.django.Backend",
        "QUEUES": ["default", "mail"],
        "OPTIONS": {"max_attempts": 2},
    },
    "now": {"BACKEND": "django.tasks.backends.immediate.ImmediateBackend"},
}
