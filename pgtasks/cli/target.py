"""Selection of the app and the database from --app, --url and --schema."""

import functools
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import click

from pgtasks.app import App
from pgtasks.client.loader import get_configured_app_spec, load_app
from pgtasks.errors import ConfigurationError, PgtasksError

type Command = Callable[..., None]

app_option = click.option(
    "--app",
    "-A",
    "spec",
    metavar="MODULE:NAME",
    help="Your app. Default: PGTASKS_APP, or [tool.pgtasks] in pyproject.toml.",
)
_TARGET_OPTIONS = (
    app_option,
    click.option("--url", metavar="URL", help="The database, overriding the app's."),
    click.option("--schema", metavar="NAME", help="The schema. Default: the app's, or pgtasks."),
)


@dataclass(frozen=True)
class Target:
    """The values of --app, --url and --schema."""

    spec: str | None = None
    url: str | None = None
    schema: str | None = None

    def load_worker_app(self) -> tuple[App, str]:
        """Return the user's app and its import spec, for a command that runs handlers."""
        spec = require_app_spec(self.spec)
        return self._configure_app(_import_app(spec)), spec

    def resolve_app(self) -> App:
        """Return the app for a command that needs only a database.

        A configured app is imported unless --url is given, so that the default database is the
        one that workers use.
        """
        if self.spec:
            return self._configure_app(_import_app(self.spec))
        if self.url is not None or not (spec := get_configured_app_spec()):
            return self._configure_app(App())
        return self._configure_app(_import_app(spec))

    def _configure_app(self, app: App) -> App:
        app.configure(self.url, schema=app.schema if self.schema is None else self.schema)
        if self.url is not None:
            app.configure(listen_url=None, pooler=None)  # they describe the app's own database
        click.get_current_context().call_on_close(app.close)
        return app


def require_app_spec(spec_option: str | None) -> str:
    """Return `spec_option` or the configured spec. Raise `ConfigurationError` if neither is set."""
    if spec := spec_option or get_configured_app_spec():
        return spec
    raise ConfigurationError(
        "no app: pass --app module:name, set PGTASKS_APP, "
        "or set app under [tool.pgtasks] in pyproject.toml"
    )


def pass_target(command: Command) -> Command:
    """Add --app, --url and --schema to `command`, and pass them as a `Target`."""

    @functools.wraps(command)
    def wrapper(*, spec: str | None, url: str | None, schema: str | None, **options: Any) -> None:
        command(Target(spec, url, schema), **options)

    return combine_options(*_TARGET_OPTIONS)(wrapper)


def pass_app(command: Command) -> Command:
    """Add --app, --url and --schema to `command`, and pass `Target.resolve_app()`."""

    @functools.wraps(command)
    def wrapper(target: Target, /, **options: Any) -> None:
        command(target.resolve_app(), **options)

    return pass_target(wrapper)


def combine_options(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    """Return one decorator that applies `options` in the order listed."""

    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _import_app(spec: str) -> App:
    try:
        return cast(App, load_app(spec))
    except PgtasksError as error:
        # An error raised while the user's module or app factory executes needs its traceback.
        names = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
        if "<module>" in names or "_call_factory" in names[:-1]:
            traceback.print_exception(error)
            raise click.exceptions.Exit(1) from None
        raise
