"""PgBouncer on loopback."""

import os
import re
import shutil
import socket
import subprocess
from contextlib import contextmanager

import pytest
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from pgtasks.db.urls import build_conninfo
from pgtasks.embedded.account import Account
from tests.support.waiting import wait_until

_SETTINGS = """
[databases]
* = host={host} port={port} user={user} password={password}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {listen_port}
unix_socket_dir =
auth_type = any
pool_mode = {pool_mode}
default_pool_size = {pool_size}
"""


def _find_binary():
    if binary := shutil.which("pgbouncer", path=os.environ["PATH"] + os.pathsep + "/usr/sbin"):
        return binary
    fail_or_skip = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    return fail_or_skip("pgbouncer is not installed")


def _supports_prepared_statements(binary):
    version_output = subprocess.run([binary, "--version"], capture_output=True, text=True).stdout
    return tuple(map(int, re.findall(r"\d+", version_output)[:2])) >= (1, 21)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def run_pgbouncer(url, directory, *, prepared_statements=False, pool_mode="transaction"):
    """Yield a connection string that connects to `url` through PgBouncer."""
    binary, port, account = _find_binary(), find_free_port(), Account()
    server = {"port": 5432, "password": "none"} | conninfo_to_dict(build_conninfo(url))
    pool_size = 3 if pool_mode == "transaction" else 20
    settings = _SETTINGS.format(
        **server, listen_port=port, pool_mode=pool_mode, pool_size=pool_size
    )
    if _supports_prepared_statements(binary):
        settings += f"max_prepared_statements = {200 if prepared_statements else 0}\n"
    elif prepared_statements:
        pytest.skip("max_prepared_statements needs PgBouncer 1.21")
    config_path, log_path = directory / "pgbouncer.ini", directory / "pgbouncer.log"
    config_path.write_text(settings)
    with log_path.open("w") as output:
        process = account.spawn([binary, account.grant_access(config_path)], output)
    try:
        wait_until(lambda: "process up" in log_path.read_text())
        yield make_conninfo(build_conninfo(url), host="127.0.0.1", port=port, sslmode="disable")
    finally:
        process.kill()
        process.wait()
