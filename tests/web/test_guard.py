import asyncio
import re
import signal
import socket
import subprocess
import sys

import httpx2
import pytest
from starlette.applications import Starlette
from starlette.responses import RedirectResponse
from starlette.routing import Mount

from pgtasks.errors import ConfigurationError
from pgtasks.web import actions, dashboard, serve, serve_in_background
from tests.web.support import PAGES, create_client, extract_text

ACTIONS = [route.path.format(action="cancel", id=1) for route in actions.ROUTES]


@pytest.fixture
def handle(app):
    return app.call("send", to="ada").enqueue()


class InProcessTransport(httpx2.BaseTransport):
    def __init__(self, asgi_app):
        self.asgi = httpx2.ASGITransport(asgi_app)

    def handle_request(self, request):
        async def call():
            response = await self.asgi.handle_async_request(request)
            return response.status_code, response.headers, await response.aread()

        status, headers, content = asyncio.run(call())
        return httpx2.Response(status, headers=headers, content=content)


def create_mounted_client(app, authorize, prefix="/admin/queue"):
    host = Starlette(routes=[Mount(prefix, dashboard(app, authorize=authorize))])
    return create_client("http://localhost", transport=InProcessTransport(host))


def test_mounting_needs_a_callback(app):
    with pytest.raises(TypeError, match="authorize"):
        dashboard(app)
    with pytest.raises(ConfigurationError, match="authorize must be a function"):
        dashboard(app, authorize=None)


async def is_admin(request):
    return request.headers.get("x-user") == "admin"


@pytest.mark.parametrize(
    "authorize",
    [is_admin, lambda request: is_admin(request), lambda r: r.headers.get("x-user") == "admin"],
)
def test_the_callback_authorizes_every_page_and_action(app, handle, authorize):
    client = create_mounted_client(app, authorize)
    for path in (*PAGES, "/findings", f"/tasks/{handle.id}"):
        assert client.get(f"/admin/queue{path}").status_code == 403
        assert client.get(f"/admin/queue{path}", headers={"X-User": "admin"}).status_code == 200
    for path in ACTIONS:
        assert client.post(f"/admin/queue{path}", data={"id": handle.id}).status_code == 403
    assert handle.info().state == "pending"


@pytest.mark.parametrize("return_value", [None, "no", 403, object()])
def test_only_true_authorizes(app, return_value):
    assert (
        create_mounted_client(app, lambda request: return_value).get("/admin/queue/").status_code
        == 403
    )


def test_the_callback_may_return_a_response(app):
    client = create_mounted_client(app, lambda request: RedirectResponse("/login"))
    assert client.get("/admin/queue/", follow_redirects=False).headers["location"] == "/login"


@pytest.mark.parametrize("prefix", ["/admin/queue", "/tasks", "/static"])
def test_links_and_redirects_stay_under_the_prefix(app, handle, prefix):
    client = create_mounted_client(app, lambda request: True, prefix)
    for path in (*PAGES, f"/tasks/{handle.id}"):
        links = re.findall(r'(?:href|src|action|source)="([^#"]+)', client.get(prefix + path).text)
        assert links and all(link.startswith(f"{prefix}/") for link in links)
    assert client.get(f"{prefix}/static/dashboard.css").status_code == 200
    response = client.post(f"{prefix}/actions/tasks/cancel", data={"id": handle.id})
    assert response.url.path == f"{prefix}/" and "Cancelled 1 task." in extract_text(response)
    assert (
        create_mounted_client(app, lambda request: False, prefix).get(f"{prefix}/tasks").status_code
        == 403
    )


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"Origin": "null"},
        {"Origin": "http://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "http://["},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_a_cross_origin_post_is_rejected(client, handle, headers):
    del client.headers["Origin"]
    for path in ACTIONS:
        assert client.post(path, data={"id": handle.id}, headers=headers).status_code == 403
    assert handle.info().state == "pending"


def test_a_proxy_that_rewrites_the_host_does_not_break_actions(client, handle):
    headers = {"Origin": "https://tasks.example", "Sec-Fetch-Site": "same-origin"}
    client.post("/actions/tasks/cancel", data={"id": handle.id}, headers=headers)
    assert handle.info().state == "cancelled"


def test_a_get_is_never_an_action(client, handle):
    assert {client.get(path, params={"id": handle.id}).status_code for path in ACTIONS} == {405}


def test_an_oversized_form_is_refused(client):
    assert client.post(ACTIONS[0], data={"back": "x" * 1_000_000}).status_code == 413


def test_an_action_redirects_only_to_the_dashboard(client, handle):
    for back in ("//other.example", "/\\other.example", "/\t/other.example", "http://a.example/"):
        response = client.post(
            ACTIONS[0], data={"id": handle.id, "back": back}, follow_redirects=False
        )
        assert response.headers["location"] == "/"


def test_read_only_shows_no_buttons_and_refuses_actions(start_dashboard, handle):
    client = start_dashboard(read_only=True)
    for path in (*PAGES, f"/tasks/{handle.id}"):
        assert "/actions/" not in client.get(path).text
    for path in ACTIONS:
        assert "read-only" in client.post(path, data={"id": handle.id}).text
    assert handle.info().state == "pending"


def test_every_response_has_the_csp_header(client):
    for path in ("/", "/nowhere", "/static/dashboard.js"):
        policy = client.get(path).headers["content-security-policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy
    assert client.get("/tasks").headers["cache-control"] == "no-store"


def test_without_a_token_only_loopback_hosts_are_allowed(client):
    def get_status(host):
        return client.get("/workers", headers={"Host": host}).status_code

    assert {get_status(host) for host in ("localhost:9000", "LOCALHOST", "[::1]:80")} == {200}
    assert {get_status(host) for host in ("a.example", "localhost.a.example", "[", "")} == {403}


@pytest.mark.parametrize("host", ["0.0.0.0", "::", ""])
def test_other_addresses_need_a_token(app, host):
    with pytest.raises(ConfigurationError, match="give it a token"):
        serve(app, host=host, port=0)


def test_a_blank_token_is_refused(app):
    with pytest.raises(ConfigurationError, match="blank"):
        serve(app, port=0, token=" ")


def test_a_port_in_use_is_a_clear_error(app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with pytest.raises(ConfigurationError, match="already in use"):
            serve(app, port=listener.getsockname()[1])


def test_signing_in_sets_a_cookie(start_dashboard, handle):
    client = start_dashboard(token="sésame\n")
    assert client.get("/tasks").status_code == 401
    assert client.post(ACTIONS[0], data={"id": handle.id}).status_code == 401
    assert "That is not the token" in client.post("/tasks", data={"token": "wrong"}).text

    page = client.post("/tasks?queue=default", data={"token": " sésame "})
    assert page.status_code == 200 and page.url.query == b"queue=default"
    assert "HttpOnly" in page.history[0].headers["set-cookie"]
    client.post(ACTIONS[0], data={"id": handle.id})
    assert handle.info().state == "cancelled"


def test_a_token_works_as_a_bearer(start_dashboard):
    client = start_dashboard(token="secret")
    assert client.get("/", headers={"Authorization": "bearer secret"}).status_code == 200
    assert client.get("/", headers={"Authorization": "Bearer secre"}).status_code == 401


def test_the_background_server_installs_no_signal_handler_and_frees_its_port(app):
    before = signal.getsignal(signal.SIGINT)
    with serve_in_background(app, port=0) as url, create_client(url) as client:
        assert client.get("/").status_code == 200
        assert signal.getsignal(signal.SIGINT) is before
    with serve_in_background(app, port=client.base_url.port) as second_url:
        assert second_url == url


def test_serve_runs_until_it_is_interrupted(url, schema):
    script = (
        "import signal, sys, pgtasks, pgtasks.web\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "pgtasks.web.serve(pgtasks.App(sys.argv[1], schema=sys.argv[2]), port=0, ready=print)"
    )
    command = [sys.executable, "-uc", script, url, schema]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            with create_client(server.stdout.readline().strip()) as client:
                assert client.get("/").status_code == 200
        finally:
            server.send_signal(signal.SIGINT)
    assert server.returncode == 0
