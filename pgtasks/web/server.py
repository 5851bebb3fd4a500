"""Runs the dashboard as a standalone HTTP server."""

import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypedDict, Unpack

import uvicorn

from pgtasks.app import App
from pgtasks.errors import ConfigurationError
from pgtasks.web.access import TokenAuthorizer, authorize_loopback_host, is_loopback
from pgtasks.web.application import dashboard
from pgtasks.web.redaction import Redact
from pgtasks.web.rendering import templates


class Settings(TypedDict, total=False):
    """The keyword arguments of `serve` and `serve_in_background`; see `serve`."""

    host: str
    # 0 selects a free port.
    port: int
    token: str | None
    read_only: bool
    redact: Redact | None


def serve(
    app: App, *, ready: Callable[[str], object] | None = None, **settings: Unpack[Settings]
) -> None:
    """Serve the dashboard of `app` over plain HTTP, and block until interrupted.

    Args:
        app: The app whose database the dashboard shows.
        ready: Called with the dashboard's URL once the port is open.
        host: The address to listen on, by default 127.0.0.1. A non-loopback one requires `token`.
        port: The port, by default 8000. 0 selects a free port.
        token: The access token, which clients send in the sign-in form or as a bearer token.
        read_only: Whether to hide the buttons and reject every action.
        redact: Called as `redact(name, args)`, and returns the arguments to show.

    Raises:
        ConfigurationError: `token` is blank, `host` requires a token, or the port cannot be opened.
    """
    server, listener = _create_server(app, **settings)
    with listener, suppress(KeyboardInterrupt):
        if ready:
            ready(_get_listener_url(listener))
        server.run([listener])


@contextmanager
def serve_in_background(app: App, **settings: Unpack[Settings]) -> Iterator[str]:
    """Serve the dashboard of `app` from a thread during a `with` block, and yield its URL.

    No signal handler is installed. Leaving the block stops the server and closes its port.

    Args:
        app: The app whose database the dashboard shows.
        settings: `host`, `port`, `token`, `read_only` and `redact`, as for `serve`.

    Raises:
        ConfigurationError: `token` is blank, `host` requires a token, or the port cannot be opened.
    """
    server, listener = _create_server(app, **settings)
    with listener:
        url = _get_listener_url(listener)
        thread = threading.Thread(
            target=server.run, args=([listener],), name="pgtasks-web", daemon=True
        )
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()


def _create_server(
    app: App,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    read_only: bool = False,
    redact: Redact | None = None,
) -> tuple[uvicorn.Server, socket.socket]:
    if token is not None and not token.strip():
        raise ConfigurationError("the dashboard's token is blank: give a long random one")
    if token is None and not is_loopback(_strip_brackets(host)):
        raise ConfigurationError(
            f"on {host!r} other machines could reach the dashboard: give it a token,"
            " or keep it on 127.0.0.1"
        )
    authorize = TokenAuthorizer(token) if token else authorize_loopback_host
    config = uvicorn.Config(
        dashboard(app, authorize=authorize, read_only=read_only, redact=redact),
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="warning",
        access_log=False,
        server_header=False,
        timeout_graceful_shutdown=3,
    )
    # Before the port opens, so that the first request does not wait for imports and compilation.
    config.load()
    for name in templates.list_templates():
        templates.get_template(name)
    return uvicorn.Server(config), _open_listener(host, port)


def _strip_brackets(host: str) -> str:
    return host.strip().strip("[]")


def _open_listener(host: str, port: int) -> socket.socket:
    if not 0 <= port <= 65535:
        raise ConfigurationError(f"port must be between 0 and 65535, not {port}")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((_strip_brackets(host), port), family=family)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
        raise ConfigurationError(
            f"the dashboard cannot listen on {host}:{port} ({cause}): choose another host or port"
        ) from None
    # Accepted connections inherit this; without it a page's body waits for its headers' ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _get_listener_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
