"""The dashboard: `dashboard(app, authorize=...)` to mount, or `serve(app)` to run on its own."""

from pgtasks.errors import ConfigurationError

try:
    from pgtasks.web.application import dashboard
    from pgtasks.web.server import serve, serve_in_background
except ModuleNotFoundError as error:
    raise ConfigurationError(
        f"the dashboard needs {error.name}: pip install 'pgtasks[web]'"
    ) from error

__all__ = ["dashboard", "serve", "serve_in_background"]
