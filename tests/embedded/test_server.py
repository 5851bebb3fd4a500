import os
import subprocess
import sys
from pathlib import Path

import psutil
import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from pgtasks.embedded import EmbeddedPostgres
from pgtasks.errors import ConfigurationError, DatabaseUnavailable
from pgtasks.migrations import migrate
from tests.support.replication import promote_standby, run_standby
from tests.support.waiting import wait_until

PARENT_SCRIPT = """
from pgtasks.embedded import EmbeddedPostgres
with EmbeddedPostgres() as server:
    print(server.directory, flush=True)
    input()
"""


def query_value(server, statement):
    with psycopg.connect(server.url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchone()[0] if cursor.description else None


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    home.chmod(0o700)  # inaccessible to the server's account, like root's home
    with EmbeddedPostgres(home / "my database", settings={"work_mem": "5MB"}) as server:
        yield server


def test_the_server_is_durable_and_applies_settings(server):
    assert query_value(server, "SHOW fsync") == "on"
    assert query_value(server, "SHOW work_mem") == "5MB"


def test_the_server_listens_on_loopback_only_and_requires_a_password(server):
    assert query_value(server, "SHOW listen_addresses") == "127.0.0.1"
    assert query_value(server, "SHOW unix_socket_directories") == ""
    with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
        psycopg.connect(server.url, password="wrong")


def test_data_and_url_survive_a_crash(server):
    url = server.url
    query_value(server, "CREATE TABLE kept AS SELECT 7")
    server.crash()
    with pytest.raises(psycopg.OperationalError):
        psycopg.connect(url)
    server.start()
    assert "automatic recovery" in server.log.read_text()
    assert (server.url, query_value(server, "TABLE kept")) == (url, 7)


def test_a_directory_is_locked_by_one_server_at_a_time(server):
    with pytest.raises(ConfigurationError, match="already in use"):
        EmbeddedPostgres(server.directory).start()
    query_value(server, "CREATE TABLE inherited AS SELECT 8")
    server.stop()
    with EmbeddedPostgres(server.directory) as second_server:
        assert (second_server.url, query_value(second_server, "TABLE inherited")) == (server.url, 8)
    server.start()


def test_libpq_variables_affect_neither_the_server_nor_its_url(server, monkeypatch, tmp_path):
    server.stop()
    monkeypatch.setenv("PGDATA", str(tmp_path))
    monkeypatch.setenv("PGUSER", "someone")
    monkeypatch.setenv("PGSSLMODE", "require")
    monkeypatch.setenv("PGOPTIONS", "-c default_transaction_read_only=on")
    server.start()
    assert query_value(server, "SHOW transaction_read_only") == "off"


def test_a_promoted_standby_has_the_data_and_accepts_writes(server):
    with run_standby(server) as standby:
        query_value(server, "CREATE TABLE streamed AS SELECT 9 AS n")
        wait_until(lambda: query_value(standby, "SELECT to_regclass('streamed')"))
        multi_host_url = make_conninfo(
            server.url, host="127.0.0.1,127.0.0.1", port=f"{standby.port},{server.port}"
        )
        assert migrate(multi_host_url), (
            "of several hosts, a migration takes the one that accepts writes"
        )
        promote_standby(standby)
        assert query_value(standby, "UPDATE streamed SET n = n + 1 RETURNING n") == 10
    assert not standby.directory.exists()


def test_killing_the_parent_process_leaves_no_server_and_no_files():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", PARENT_SCRIPT], **pipes) as parent:
        directory = Path(os.fsdecode(parent.stdout.readline().strip()))
        postgres = psutil.Process(int((directory / "data/postmaster.pid").read_text().split()[0]))
        parent.kill()
    wait_until(lambda: not directory.exists())
    wait_until(lambda: has_exited(postgres))


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_failed_start_reports_the_cause():
    with pytest.raises(DatabaseUnavailable, match="no_such_setting"):
        with EmbeddedPostgres(settings={"no_such_setting": 1}):
            pass


def test_data_of_another_version_is_refused(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/PG_VERSION").write_text("16\n")
    with pytest.raises(ConfigurationError, match="PostgreSQL 16, not 14"):
        EmbeddedPostgres(tmp_path, version=14).start()


@pytest.mark.parametrize("version", [13, "latest", "15.2"])
def test_an_unusable_version_is_refused(version):
    with pytest.raises(ConfigurationError, match="major version, 14 or later"):
        EmbeddedPostgres(version=version)


def test_a_directory_with_other_files_is_not_modified(tmp_path):
    (tmp_path / "password").write_text("mine")
    with pytest.raises(ConfigurationError, match="holds other files"), EmbeddedPostgres(tmp_path):
        pass
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]
