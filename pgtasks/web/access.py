"""Authorization for the standalone server: a loopback Host header, or an access token."""

import hashlib
import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from pgtasks.web.guard import validate_form_request
from pgtasks.web.rendering import get_current_url, get_relative_path, get_return_url, render_page


def is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback address or "localhost"."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().removesuffix(".") == "localhost"


def authorize_loopback_host(request: Request) -> bool:
    """Return True if the Host header is a loopback name, and raise 403 otherwise.

    This prevents DNS rebinding: a site can resolve its name to 127.0.0.1, but cannot change Host.
    """
    try:
        host = urlsplit("//" + request.headers.get("host", "")).hostname
    except ValueError:
        host = None
    if not host or not is_loopback(host):
        raise HTTPException(403, "Without a token, the Host must be localhost or 127.0.0.1.")
    return True


class TokenAuthorizer:
    """An `authorize` callback that accepts a bearer token, or a sign-in form and its cookie."""

    def __init__(self, token: str) -> None:
        self._token_digest = _hash_token(token)
        # Cookies ignore ports, so two dashboards on one host need different names.
        self._cookie_name = f"pgtasks_{self._token_digest[:4]}"

    async def __call__(self, request: Request) -> bool | Response:
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        has_cookie = self._matches_digest(request.cookies.get(self._cookie_name, ""))
        has_bearer = scheme.lower() == "bearer" and self._matches_digest(_hash_token(bearer))
        path = get_relative_path(request)
        is_action = path.startswith("/actions/")
        if (has_cookie or has_bearer) and (request.method != "POST" or is_action):
            request.state.can_sign_out = has_cookie
            return True
        return_url, submitted = get_current_url(request), None
        if request.method == "POST":
            validate_form_request(request)
            async with request.form(max_files=0) as form:
                submitted = form.get("token")
                if is_action or path == "/sign-out":
                    return_url = get_return_url(request, form, "back")
            response = RedirectResponse(return_url, 303)
            if path == "/sign-out":
                response.delete_cookie(self._cookie_name)
                return response
            if isinstance(submitted, str) and self._matches_digest(_hash_token(submitted)):
                name, secure = self._cookie_name, request.url.scheme == "https"
                response.set_cookie(name, self._token_digest, httponly=True, secure=secure)
                return response
        page = render_page(
            request,
            "sign_in.html",
            status=401,
            invalid_token=submitted is not None,
            return_url=return_url,
            is_action=is_action,
        )
        page.headers["WWW-Authenticate"] = "Bearer"
        return page

    def _matches_digest(self, digest: str) -> bool:
        return hmac.compare_digest(digest.encode(), self._token_digest.encode())


def _hash_token(token: str) -> str:
    """Return the digest that the cookie holds, so that the browser never stores `token`."""
    key = token.strip().encode(errors="replace")
    return hmac.new(key, b"pgtasks dashboard", hashlib.sha256).hexdigest()
