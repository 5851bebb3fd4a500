"""Django can be set up once in a process, so each of these runs the example's manage.py."""

import configparser
import shutil
from pathlib import Path

import django
import psycopg
import pytest
from django.db.backends.postgresql.features import DatabaseFeatures
from psycopg.conninfo import conninfo_to_dict

from pgtasks.db.urls import build_conninfo
from pgtasks.migrations import head, migrate
from tests.support.examples import ROOT, copy_example, run_python
from tests.support.pgbouncer import run_pgbouncer

LIBPQ_VARIABLES = {"dbname": "PGDATABASE", "user": "PGUSER", "password": "PGPASSWORD"}


@pytest.fixture
def run_manage(empty_database, tmp_path):
    with psycopg.connect(empty_database) as connection:
        (minimum_version,) = DatabaseFeatures.minimum_database_version
        if connection.info.server_version < minimum_version * 10_000:
            pytest.skip(f"Django {django.__version__} needs PostgreSQL {minimum_version}")
    project = copy_example("django_project", tmp_path)
    shutil.copytree(Path(__file__).parent / "project_app", project / "project_app")
    parameters = conninfo_to_dict(empty_database)
    environment = {
        LIBPQ_VARIABLES.get(key, f"PG{key.upper()}"): value for key, value in parameters.items()
    }

    def run(*args, code=0):
        command = ["-W", "error", "manage.py", *args]
        return run_python(project, *command, code=code, PYTHONPATH=ROOT, **environment)

    def append_settings(source):
        with (project / "settings.py").open("a") as settings:
            settings.write(source)

    run.project, run.append_settings = project, append_settings
    return run


def test_the_example_migrates_enqueues_and_works(run_manage, empty_database):
    run_manage("migrate")
    order = "from django.test import Client; Client(SERVER_NAME='localhost').post('/orders/lamp')"
    run_manage("shell", "-c", order)
    assert "write_invoice #1 completed" in run_manage(
        "pgtasks", "worker", "--burst", "--settings=settings"
    )
    with psycopg.connect(empty_database, autocommit=True) as connection:
        assert connection.execute("SELECT order_id FROM shop_invoice").fetchall() == [(1,)]
        assert connection.execute("TABLE pgtasks.alembic_version").fetchall() == [(head(),)]
        run_manage("migrate", "pgtasks", "zero")
        assert connection.execute("SELECT to_regnamespace('pgtasks')").fetchall() == [(None,)]


def test_the_app_under_djangos_test_runner(run_manage):
    output = run_manage(
        "test", "shop", "project_app.cases_app", "--settings=project_app.settings", "--noinput"
    )
    assert "Ran 12 tests" in output


def test_flow_control_options_under_djangos_test_runner(run_manage):
    output = run_manage(
        "test", "project_app.cases_limits", "--settings=project_app.settings", "--noinput"
    )
    assert "Ran 3 tests" in output


def test_tests_that_skip_migrations_still_get_the_schema(run_manage):
    run_manage.append_settings("DATABASES['default']['TEST'] = {'MIGRATE': False}")
    assert "Ran 1 test" in run_manage("test", "shop", "--noinput")


def test_the_backend_under_djangos_test_runner(run_manage):
    output = run_manage(
        "test", "project_app.cases_backend", "--settings=project_app.settings", "--noinput"
    )
    assert "Ran 27 tests" in output


def test_a_custom_engine_and_a_queue_database_without_models(run_manage):
    modules = ["project_app.cases_tenants", "project_app.cases_flush"]
    output = run_manage("test", *modules, "--settings=project_app.tenant_settings", "--noinput")
    assert "Ran 8 tests" in output


@pytest.mark.parametrize(("service", "is_djangos_database"), [("alias", True), ("other", False)])
def test_a_url_is_compared_after_resolving_its_service(
    run_manage, empty_database, url, schema, sql, tmp_path, service, is_djangos_database
):
    services = configparser.RawConfigParser()
    databases = {"main": empty_database, "alias": empty_database, "other": build_conninfo(url)}
    services.read_dict({name: conninfo_to_dict(value) for name, value in databases.items()})
    with (tmp_path / "services").open("w") as file:
        services.write(file, space_around_delimiters=False)
    migrate(empty_database, schema)
    run_manage.append_settings(
        f"os.environ['PGSERVICEFILE'] = {str(tmp_path / 'services')!r}\n"
        "DATABASES['default'] |= {'NAME': '', 'OPTIONS': {'service': 'main'}}\n"
        f"PGTASKS = {{'SCHEMA': {schema!r}}}"
    )
    code = f"from pgtasks.django import app; app.configure('service={service}')"
    output = run_manage("shell", "-c", f"{code}; app.call('unknown').enqueue()")
    assert sql("SELECT count(*) FROM {schema}.tasks") == [(0 if is_djangos_database else 1,)]
    shows_both = all(f"dbname={services[name]['dbname']}" in output for name in ("main", "other"))
    assert shows_both != is_djangos_database


def test_assume_role_works_behind_pgbouncer(run_manage, empty_database, tmp_path):
    migrate(empty_database)
    with (
        psycopg.connect(empty_database, autocommit=True) as connection,
        run_pgbouncer(empty_database, tmp_path, prepared_statements=False) as pooler_url,
    ):
        connection.execute("GRANT ALL ON SCHEMA pgtasks TO pg_monitor")
        connection.execute("GRANT ALL ON ALL TABLES IN SCHEMA pgtasks TO pg_monitor")
        connection.execute("ALTER TABLE pgtasks.workers ADD role name DEFAULT current_user")
        connection.execute("ALTER TABLE pgtasks.workers ADD CHECK (role = 'pg_monitor')")
        connection.execute("SELECT pgtasks.enqueue('shop.tasks.get_answer')")
        with (run_manage.project / "shop/tasks.py").open("a") as tasks:
            tasks.write("@app.task\ndef get_answer(): return 42")
        pooler = conninfo_to_dict(pooler_url)
        options = {"assume_role": "pg_monitor", "sslmode": "disable"}
        database = {"HOST": pooler["host"], "PORT": pooler["port"], "OPTIONS": options}
        run_manage.append_settings(f"DATABASES['default'] |= {database}")
        assert "get_answer #1 completed" in run_manage("pgtasks", "worker", "--burst")


@pytest.mark.parametrize("debug", [False, True])
def test_a_failure_is_logged_once_under_djangos_logging(run_manage, empty_database, debug):
    migrate(empty_database)
    with psycopg.connect(empty_database) as connection:
        connection.execute("SELECT pgtasks.enqueue('shop.tasks.fail', max_attempts => 1)")
    with (run_manage.project / "shop/tasks.py").open("a") as tasks:
        tasks.write("@app.task\ndef fail(): raise KeyError")
    # With DEBUG, the setting names pgtasks' logger. Without it, the setting would disable it.
    logging_setting = {
        "version": 1,
        "handlers": {"console": {"class": "logging.StreamHandler"}},
        "loggers": {"pgtasks" if debug else "shop": {"handlers": ["console"]}},
    }
    run_manage.append_settings(f"DEBUG = {debug}\nLOGGING = {logging_setting}")
    output = run_manage("pgtasks", "worker", "--burst")
    assert output.count("fail #1 archived") == output.count(", in fail") == 1


def test_the_package_imports_before_the_settings_are_configured():
    code = "import sys, pgtasks.django; print('django' in sys.modules)"
    assert run_python(ROOT, "-c", code).strip() == "False"


def test_setup_does_not_import_alembic_or_the_backend(run_manage):
    code = (
        "import sys, django; django.setup();"
        "print({'alembic', 'pgtasks.django.backend'} & sys.modules.keys())"
    )
    output = run_python(run_manage.project, "-c", code, DJANGO_SETTINGS_MODULE="settings")
    assert output.strip() == "set()"


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("PGTASKS = {'SHEMA': 'x'}", "no setting 'SHEMA'"),
        ("DATABASES = {'default': {'ENGINE': 'django.db.backends.sqlite3'}}", "pgtasks.E001"),
    ],
)
def test_invalid_settings_are_reported(run_manage, line, expected_message):
    run_manage.append_settings(line)
    assert expected_message in run_manage("check", code=1)
