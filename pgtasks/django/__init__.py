"""pgtasks in Django: add "pgtasks.django" to INSTALLED_APPS, and declare tasks on its `app`.

`app` is an `App` that enqueues in the current Django transaction. `Backend` and `options` run
`django.tasks` tasks on that app.
"""

# Lazy, because `app` reads the settings, and a settings module may import this package.
lazy from pgtasks.django.application import app
lazy from pgtasks.django.backend import Backend
lazy from pgtasks.django.task import options

__all__ = ["Backend", "app", "options"]
