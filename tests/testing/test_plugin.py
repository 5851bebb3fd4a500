import psycopg

from tests.support.examples import copy_example, run_python

REDIRECTION_TESTS = """
import os
import pytest
from sqlalchemy import create_engine, text
from pgtasks import App

@pytest.fixture(scope="session")
def app():
    return App("postgresql://127.0.0.1:1/production", schema="jobs")

def test_the_app_is_redirected(app, pgtasks_db):
    app.call("t").enqueue()
    engine = create_engine(pgtasks_db.replace("postgresql", "postgresql+psycopg", 1))
    with engine.connect() as connection:
        assert connection.scalar(text("SELECT count(*) FROM jobs.tasks")) == 1
    engine.dispose()
    assert os.environ["DATABASE_URL"].endswith("/untouched")

def test_an_app_created_in_the_test_is_redirected_too(pgtasks_db):
    local_app = App("postgresql://127.0.0.1:1/production", schema="late", listen_url="port=1")
    local_app.call("t").enqueue()
    assert (local_app.inspector.count(), local_app.listen_url) == (1, None)

def test_the_app_is_restored(app):
    assert "production" in app.db.source.url
    assert "PGTASKS_DATABASE_URL" not in os.environ
"""


def test_the_example_passes_on_temporary_databases(url, tmp_path):
    project = copy_example("pytest_project", tmp_path)
    (project / "test_url.py").write_text(REDIRECTION_TESTS)
    unreachable_url = "postgresql://127.0.0.1:1/untouched"
    output = run_python(project, "-m", "pytest", PGTASKS_TEST_URL=url, DATABASE_URL=unreachable_url)
    assert "7 passed" in output
    with psycopg.connect(url) as connection:
        names = connection.execute("SELECT datname FROM pg_database").fetchall()
    assert not [name for (name,) in names if name.startswith("pgtasks_test_")]


def test_an_unrelated_project_does_not_import_pgtasks(tmp_path):
    (tmp_path / "test_other.py").write_text(
        "import sys\n"
        "def test_imports():\n"
        "    assert 'pytest_pgtasks' in sys.modules\n"
        "    assert not {'pgtasks', 'psycopg'} & sys.modules.keys()\n"
    )
    assert "1 passed" in run_python(tmp_path, "-m", "pytest")
