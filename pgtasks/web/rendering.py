"""Template rendering, URL building and flash messages."""

import inspect
import secrets
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlencode

import jinja2
from starlette.datastructures import FormData
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from pgtasks.web import template_filters

PACKAGE_DIRECTORY = Path(__file__).parent
_MESSAGE_COOKIE = "pgtasks_message"

templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(PACKAGE_DIRECTORY / "templates"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
templates.filters.update(inspect.getmembers(template_filters, inspect.isfunction))


def build_url(request: Request, path: str, /, **query: Any) -> str:
    """Return the URL of `path` under the mount prefix, omitting `query` values that are `None`."""
    encoded = urlencode({key: value for key, value in query.items() if value is not None}, True)
    return quote(_get_mount_prefix(request) + path) + (f"?{encoded}" if encoded else "")


def get_relative_path(request: Request) -> str:
    """Return the request's path without the mount prefix."""
    return str(request.scope["path"]).removeprefix(_get_mount_prefix(request))


def get_current_url(request: Request) -> str:
    """Return the request's path and query string."""
    query = urlencode(request.query_params.multi_items())
    path = "/" + get_relative_path(request).lstrip("/")
    return build_url(request, path) + (f"?{query}" if query else "")


def get_flash_message(request: Request) -> str:
    """Return the message of the action that redirected here, or "" on an auto-refresh."""
    is_refresh = "x-refresh" in request.headers
    return "" if is_refresh else unquote(request.cookies.get(_MESSAGE_COOKIE, ""))


def get_return_url(request: Request, form: FormData, field: str) -> str:
    """Return the dashboard URL in the `field` or `back` of `form`, or else the home URL."""
    return sanitize_redirect_url(request, str(form.get(field) or form.get("back") or ""))


def render_page(request: Request, template: str, *, status: int = 200, **context: Any) -> Response:
    """Render `template` with `context`. Consume the flash message, except on an auto-refresh."""
    message = get_flash_message(request)
    shared_context = {
        "build_url": partial(build_url, request),
        "current_url": get_current_url(request),
        "read_only": request.app.state.read_only,
        "redacted": request.app.state.redact is not None,
        "can_sign_out": getattr(request.state, "can_sign_out", False),
        # Identifies this rendering, so that a repeated submission of its forms is recognized.
        "page_id": secrets.token_hex(8),
    }
    page = templates.get_template(template).render(
        macros=templates.get_template("macros.html").make_module(shared_context),
        section="/" + get_relative_path(request).lstrip("/").partition("/")[0],
        message=message,
        **shared_context,
        **context,
    )
    # JSON can hold an unpaired surrogate, which UTF-8 cannot.
    response = Response(page.encode(errors="backslashreplace"), status, media_type="text/html")
    if message:
        response.delete_cookie(_MESSAGE_COOKIE, path=build_url(request, "/"))
    return response


def sanitize_redirect_url(request: Request, url: str) -> str:
    """Return `url` if it is under the mount prefix, else the home URL: no open redirects."""
    home = build_url(request, "/")
    is_local = url.startswith(home) and url.isprintable() and not url.startswith(("//", "/\\"))
    return url if is_local else home


def redirect_with_message(request: Request, url: str, message: str) -> Response:
    """Redirect to `url`, with `message` as the flash message of the next page."""
    response = RedirectResponse(url, 303)
    home = build_url(request, "/")
    response.set_cookie(_MESSAGE_COOKIE, quote(message[:300]), max_age=30, path=home, httponly=True)
    return response


def _get_mount_prefix(request: Request) -> str:
    return str(request.scope.get("root_path", "")).rstrip("/")
