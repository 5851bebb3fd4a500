"""The app of a task whose router is not included."""

from typing import Any

from pgtasks.errors import ConfigurationError


class MissingApp:
    """A placeholder for an app. Any use of it raises `ConfigurationError`."""

    def __init__(self, task_name: str) -> None:
        self._task_name = task_name

    def create_error(self) -> ConfigurationError:
        """Return the error that names the task and the fix."""
        return ConfigurationError(
            f"the task {self._task_name} is declared on a Router that the app has not included: "
            "call app.include_router(router) before the task is bound, enqueued or referred to"
        )

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name) if name.startswith("_") else self.create_error()
