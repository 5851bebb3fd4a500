"""A URL function is called in each process, and never frozen into a string."""

import os
import pickle

import pytest

from pgtasks import App, ConfigurationError
from pgtasks.db.urls import build_conninfo
from pgtasks.worker.app_settings import export_settings, import_settings
from tests.support.waiting import wait_until
from tests.support.workers import WorkerGroup

PROGRAM = """
import os
from psycopg.conninfo import make_conninfo
from pgtasks import App
from pgtasks.db.statement import Statement

def build_url(name):
    url = os.environ["PGTASKS_DATABASE_URL"]
    return make_conninfo(url, application_name=f"{name} {os.getpid()}")

app = App(lambda: build_url("pool"), listen_url=lambda: build_url("listen"))
app.configure(schema=os.environ["SCHEMA"])

def get_name():
    return [app.db.run(Statement(t"SHOW application_name"))[0][0], os.getpid()]

app.task(name="in_worker")(lambda: get_name())
app.task(name="isolated", isolated=True)(lambda: get_name())
"""


def get_url():
    return f"dbname=shop application_name={os.getpid()}"


def copy_settings(parent, child):
    import_settings(child, pickle.loads(pickle.dumps(export_settings(parent))))


def test_each_process_calls_the_url_functions_itself(app, url, sql, tmp_path):
    (tmp_path / "rotating.py").write_text(PROGRAM)
    environment = {"PYTHONPATH": str(tmp_path), "SCHEMA": app.schema}
    with WorkerGroup("rotating:app", tmp_path, **environment) as workers:
        workers.start(build_conninfo(url))
        results = [app.call(name).enqueue().result(60) for name in ("in_worker", "isolated")]
        assert [name for name, _ in results] == [f"pool {pid}" for _, pid in results]
        query = "SELECT FROM pg_stat_activity WHERE application_name = %s"
        wait_until(lambda: sql(query, [f"listen {results[0][1]}"]))


def test_a_function_that_is_set_after_the_import_reaches_the_child():
    copy_settings(App(get_url, listen_url=get_url, pooler=True), child := App("dbname=other"))
    assert (child.url, child.listen_url, child.pooler) == (get_url, get_url, True)


def test_a_function_that_the_child_cannot_import_is_reported():
    parent = App(lambda: "dbname=shop")
    child = App(lambda: "dbname=other")
    with pytest.raises(ConfigurationError, match="cannot import .*lambda.* at module level"):
        copy_settings(parent, child)
