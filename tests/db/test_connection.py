"""Opening connections: libpq's precedence, read-only servers, roles and URL functions."""

import asyncio
import threading
from contextlib import closing

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from pydantic import PostgresDsn

from pgtasks import App, ConfigurationError, DatabaseUnavailable
from pgtasks.db.connection import open_connection
from pgtasks.db.data_source import DataSource
from pgtasks.db.statement import Statement
from pgtasks.db.urls import build_conninfo, describe_url
from pgtasks.embedded import EmbeddedPostgres
from pgtasks.migrations import migrate
from pgtasks.testing.databases import isolated_database
from tests.support.databases import query_column
from tests.support.pgbouncer import run_pgbouncer
from tests.support.replication import promote_standby, run_standby
from tests.support.waiting import wait_until


def get_parameters(conninfo, *names):
    with closing(open_connection(DataSource(conninfo), None)) as connection:
        options = {option.keyword.decode(): option.val for option in connection.pgconn.info}
        [(application_name,)] = connection.execute("SHOW application_name")
    return [application_name, *(options[name].decode() for name in names)]


def test_defaults_yield_to_variables_then_a_service_file_then_the_url(url, tmp_path, monkeypatch):
    names, conninfo = ("connect_timeout", "keepalives_idle"), build_conninfo(url)
    assert get_parameters(conninfo, *names) == ["pgtasks", "5", "10"]

    monkeypatch.setenv("PGAPPNAME", "variable")
    monkeypatch.setenv("PGCONNECT_TIMEOUT", "21")
    assert get_parameters(conninfo, *names) == ["variable", "21", "10"]

    service = conninfo_to_dict(conninfo) | {"application_name": "service"}
    service |= {"connect_timeout": 22, "keepalives_idle": 32}
    (tmp_path / "services").write_text(
        "[shop]\n" + "".join(f"{k}={v}\n" for k, v in service.items())
    )
    monkeypatch.setenv("PGSERVICEFILE", str(tmp_path / "services"))
    monkeypatch.setenv("PGHOST", str(tmp_path))
    assert get_parameters("service=shop", *names) == ["service", "22", "32"]
    assert describe_url("service=shop") == describe_url(url)

    explicit = "service=shop application_name=url connect_timeout=23"
    assert get_parameters(explicit, *names) == ["url", "23", "32"]
    with pytest.raises(DatabaseUnavailable, match='service "typo" not found'):
        get_parameters("service=typo")


def test_a_read_only_host_is_refused_unless_the_user_accepts_it(app, url, monkeypatch):
    app.configure(make_conninfo(build_conninfo(url), options="-c default_transaction_read_only=on"))
    with pytest.raises(DatabaseUnavailable, match="read-only"):
        app.inspector.count()
    with pytest.raises(DatabaseUnavailable, match="read-only"):
        asyncio.run(app.call("job").aenqueue())
    monkeypatch.setenv("PGTARGETSESSIONATTRS", "any")
    assert app.inspector.count() == 0


def test_a_standby_behind_a_pooler_is_used_once_it_is_promoted(tmp_path):
    with EmbeddedPostgres(settings={"fsync": "off"}) as primary:
        migrate(primary.url)
        with (
            run_standby(primary) as standby,
            run_pgbouncer(standby.url, tmp_path) as pooled,
            closing(App(pooled)) as app,
        ):
            with pytest.raises(DatabaseUnavailable, match="read-only"):
                app.call("job").enqueue()
            promote_standby(standby)
            app.call("job").enqueue()
            asyncio.run(app.call("job").aenqueue())
            assert app.inspector.count() == 2


@pytest.mark.parametrize("is_pooled", [False, True])
def test_a_role_applies_to_every_statement_and_to_no_other_client(
    empty_database, tmp_path, is_pooled
):
    database = conninfo_to_dict(build_conninfo(empty_database))["dbname"]
    role = f"{database} o'wner"
    query_column(
        empty_database, f'CREATE ROLE "{role}"; GRANT ALL ON DATABASE {database} TO "{role}"'
    )
    try:
        with run_pgbouncer(empty_database, tmp_path) as pooled:
            conninfo = pooled if is_pooled else build_conninfo(empty_database)
            migrate(source := DataSource(conninfo, role=role))
            query_column(conninfo, "ALTER TABLE pgtasks.tasks ADD author text DEFAULT current_user")
            with closing(App(source)) as app:
                for call in (app.call("job"), app.call("job").using(delay=1)):
                    call.enqueue()
                    asyncio.run(call.aenqueue())
                assert query_column(conninfo, "SELECT current_user = session_user") == [True]
            assert query_column(conninfo, "SELECT author FROM pgtasks.tasks") == [role] * 4
            owners = "SELECT DISTINCT tableowner::text FROM pg_tables WHERE schemaname = 'pgtasks'"
            assert query_column(conninfo, owners) == [role]
    finally:
        query_column(empty_database, f'DROP OWNED BY "{role}" CASCADE; DROP ROLE "{role}"')


def test_the_pooler_setting_overrides_the_detection(app, url, tmp_path):
    def has_session_settings(address, pooler):
        app.configure(address, pooler=pooler)
        select = Statement(t"SELECT current_setting('enable_sort')")
        with app.db.transaction() as session:
            assert session.run(select) == [("off",)]
        return session.connection.execute("SHOW enable_sort").fetchone() == ("off",)

    with run_pgbouncer(url, tmp_path, pool_mode="session") as pooled:
        assert has_session_settings(url, None)
        assert not has_session_settings(url, True)
        assert not has_session_settings(pooled, None)
        assert has_session_settings(pooled, False)


def test_a_url_function_is_called_for_each_new_connection(app, job, url, sql, schema):
    calling_threads = []

    def get_url():
        calling_threads.append(threading.current_thread())
        return make_conninfo(
            build_conninfo(url), application_name=f"{schema}{len(calling_threads)}"
        )

    app.configure(get_url)
    assert calling_threads == []
    job.enqueue(1)
    job.enqueue(2)
    asyncio.run(job.aenqueue(3))
    assert len(calling_threads) == 2
    assert threading.current_thread() not in calling_threads, "it may block an event loop"
    query = "SELECT application_name FROM pg_stat_activity WHERE application_name ^@ %s ORDER BY 1"
    assert sql(query, [schema]) == [(f"{schema}1",), (f"{schema}2",)]


def test_a_failing_url_function_is_an_outage_that_a_worker_outlasts(app, job, url):
    def get_url():
        if remaining_failures:
            raise remaining_failures.pop()
        return url

    remaining_failures = [OSError("no token")]
    app.configure(get_url)
    with pytest.raises(DatabaseUnavailable, match="URL function raised OSError: no token"):
        job.enqueue(1)
    with app.worker():
        handle = job.enqueue(1)
        wait_until(lambda: handle.info().finished)
        with psycopg.connect(build_conninfo(url), autocommit=True) as connection:
            remaining_failures += [OSError("no token")] * 5
            connection.execute(
                "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity"
                " WHERE application_name = 'pgtasks' AND query LIKE %s",
                [f"%{app.schema}%"],
            )
            handle = job.using(connection).enqueue(2)
            wait_until(lambda: not remaining_failures)
        wait_until(lambda: handle.info().finished)


def test_invalid_connection_settings_are_refused(app, job):
    async def get_url(): ...

    with pytest.raises(ConfigurationError, match="pooler must be True, False or None, not 'no'"):
        App(pooler="no")
    with pytest.raises(ConfigurationError, match="plain `def`"):
        App(get_url)
    app.configure(lambda: None)
    with pytest.raises(ConfigurationError, match=r"URL function's result .* not NoneType"):
        job.enqueue(1)


def test_the_url_of_a_test_database_has_a_host_part(url):
    with isolated_database(url) as test_url:
        [host] = PostgresDsn(test_url).hosts()
        assert host["host"] == conninfo_to_dict(build_conninfo(url))["host"]
        assert query_column(test_url, "SELECT count(*) FROM pgtasks.tasks") == [0]
