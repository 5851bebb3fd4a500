"""Checks on every request: authorization, CSRF protection and security headers."""

import inspect
from collections.abc import Awaitable, Callable
from urllib.parse import urlsplit

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

type Authorize = Callable[[Request], bool | Response | Awaitable[bool | Response]]

# A confirmation carries task ids. This is within nginx's default limit for a request body.
MAX_FORM_BYTES = 1_000_000

SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self';"
        " connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    # Not no-referrer, under which browsers send `Origin: null` with a form.
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def add_security_headers(app: ASGIApp) -> ASGIApp:
    """Wrap `app` so that every response has `SECURITY_HEADERS` and a Cache-Control header."""

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(SECURITY_HEADERS)
                # Static files may be cached and revalidated; pages contain user data.
                headers["Cache-Control"] = "no-cache" if "etag" in headers else "no-store"
            await send(message)

        await app(scope, receive, send_with_headers)

    return respond


async def authorize_request(request: Request, authorize: Authorize) -> Response | None:
    """Call `authorize`. Return `None` if it returns True, or the response that it returns.

    Any other return value raises 403, so that a mistaken one fails closed.
    """
    result = await run_in_threadpool(authorize, request)
    if inspect.isawaitable(result):
        result = await result
    if isinstance(result, Response):
        return result
    if result is not True:
        raise HTTPException(403, "You are not allowed to use this dashboard.")
    return None


def validate_form_request(request: Request) -> None:
    """Raise `HTTPException` unless the POST is same-origin and within `MAX_FORM_BYTES`."""
    if not _is_same_origin(request):
        raise HTTPException(403, "Actions are accepted only from the dashboard's own pages.")
    length = request.headers.get("content-length", "0")
    if "transfer-encoding" in request.headers or not length.isdecimal():
        raise HTTPException(411, "A form must state its length.")
    if int(length) > MAX_FORM_BYTES:
        raise HTTPException(413, f"A form may have at most {MAX_FORM_BYTES:,} bytes.")


def _is_same_origin(request: Request) -> bool:
    # Pages cannot forge either header. The first survives a proxy that rewrites Host, but
    # browsers send it only over HTTPS and to loopback.
    if site := request.headers.get("sec-fetch-site"):
        return site == "same-origin"
    try:
        origin = urlsplit(request.headers.get("origin", "")).netloc
    except ValueError:
        return False
    return bool(origin) and origin.lower() == request.headers.get("host", "").lower()
