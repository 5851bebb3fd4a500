"""The ASGI app: its routes, the order of its guards, and its error pages."""

from http import HTTPStatus

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Receive, Scope, Send

from pgtasks.app import App
from pgtasks.errors import (
    ActionRefused,
    ConfigurationError,
    DatabaseUnavailable,
    PgtasksError,
    SchemaError,
)
from pgtasks.validation import validate_boolean
from pgtasks.web import actions, pages
from pgtasks.web.guard import (
    Authorize,
    add_security_headers,
    authorize_request,
    validate_form_request,
)
from pgtasks.web.redaction import HIDDEN, Redact
from pgtasks.web.rendering import PACKAGE_DIRECTORY, get_relative_path, render_page
from pgtasks.web.submissions import SubmissionCache


def dashboard(
    app: App, *, authorize: Authorize, read_only: bool = False, redact: Redact | None = None
) -> ASGIApp:
    """Return the dashboard of `app` as an ASGI app, which can be mounted under any prefix.

    Args:
        app: The app whose database the dashboard shows. Queries use its connection pool.
        authorize: Called with the Starlette `Request` of every page and action; sync or async.
            `True` allows the request, a `Response` is sent instead, and anything else gives 403.
        read_only: Whether to hide the buttons and reject every action.
        redact: Called as `redact(name, args)`, and returns the arguments to show. If it hides
            a value, the error messages, results, steps and metadata of that workflow are hidden.

    Raises:
        ConfigurationError: `authorize` or `redact` is not callable.
    """
    if not callable(authorize):
        raise ConfigurationError(
            f"authorize must be a function that takes the request and returns True to admit it,"
            f" not {authorize!r:.80}"
        )
    if redact is not None and not callable(redact):
        raise ConfigurationError(f"redact must be a function (name, args), not {redact!r:.80}")
    validate_boolean(read_only, "read_only")
    asgi_app = Starlette(
        routes=[
            *pages.ROUTES,
            *actions.ROUTES,
            Mount("/static", StaticFiles(directory=PACKAGE_DIRECTORY / "static")),
        ],
        middleware=[Middleware(_guard_requests, authorize=authorize, read_only=read_only)],
        exception_handlers=dict.fromkeys((HTTPException, PgtasksError, Exception), _render_error),
    )
    asgi_app.state.app = app
    asgi_app.state.read_only = read_only
    asgi_app.state.redact = redact
    asgi_app.state.submissions = SubmissionCache()
    return add_security_headers(asgi_app)


def _guard_requests(routes: ASGIApp, /, *, authorize: Authorize, read_only: bool) -> ASGIApp:
    """Wrap `routes` in the checks of authorization, `read_only` and CSRF, in that order."""

    async def check_request(request: Request) -> Response | None:
        is_read = request.method in ("GET", "HEAD")
        if is_read and get_relative_path(request).startswith("/static/"):
            return None  # the sign-in and error pages need the stylesheet
        if response := await authorize_request(request, authorize):
            return response
        if not is_read:
            if read_only:
                raise HTTPException(403, "This dashboard is read-only.")
            validate_form_request(request)
        return None

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        response = None
        if scope["type"] == "http":
            request = Request(scope, receive)
            try:
                response = await check_request(request)
            except HTTPException as error:
                response = _render_error(request, error)
        await (response or routes)(scope, receive, send)

    return respond


def _render_error(request: Request, error: Exception) -> Response:
    detail = str(error)
    match error:
        case HTTPException():
            status, heading = error.status_code, HTTPStatus(error.status_code).phrase.capitalize()
            detail = "There is no such page." if status == 404 else error.detail
        case DatabaseUnavailable():
            status, heading = 503, "The database cannot be reached"
        case SchemaError() | ConfigurationError():
            status, heading = 503, "The database is not ready"
        case ActionRefused():
            status, heading = 409, "The database refused some tasks"
            if request.app.state.redact is not None:
                # A trigger's or constraint's message may quote the row.
                causes = dict.fromkeys(error.errors, HIDDEN)
                detail = str(ActionRefused(error.args[0], error.changed_count, causes))
        case PgtasksError() if isinstance(error, LookupError):
            status, heading = 404, "Not found"
        case PgtasksError():
            status, heading = 400 if isinstance(error, ValueError) else 409, "The request failed"
        case _:
            status, heading, detail = 500, "Internal server error", "See the server's log."
    retryable = status == 503 and request.method == "GET"
    context = {"heading": heading, "detail": detail, "retryable": retryable}
    return render_page(request, "error.html", status=status, **context)
