import logging
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from alembic import command
from alembic.config import Config
from sqlalchemy import make_url

from pgtasks.errors import ConfigurationError
from pgtasks.migrations import head, init_alembic, migrate, script
from tests.support.databases import list_schemas, query_column, run_alembic

EXAMPLE = Path(__file__).parents[2] / "examples/alembic_project"
SPECIAL_CHARACTER_SCHEMA = 'My "q" %s :y {z}'

NEXT_REVISION = """
revision = "9000"
down_revision = "{head}"
UPGRADE = ["CREATE TABLE {{schema}}.added ()"]
DOWNGRADE = ["DROP TABLE {{schema}}.added"]
"""


def build_driver_url(url, driver):
    return make_url(url).set(drivername=f"postgresql+{driver}").render_as_string(False)


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(EXAMPLE, tmp_path / "shop")


def create_default_project(directory, template, url):
    """Run `alembic init`, and return a config without its logging configuration."""
    config = Config(directory / "alembic.ini")
    command.init(config, str(directory / "migrations"), template=template)
    config = Config()
    config.set_main_option("script_location", str(directory / "migrations"))
    config.set_main_option("sqlalchemy.url", url.replace("%", "%%"))
    return config


def test_the_example_installs_and_removes_pgtasks(project, empty_database):
    url = build_driver_url(empty_database, "psycopg")
    revision = init_alembic(project / "alembic.ini")
    run_alembic(project, url, "upgrade", "head")
    assert query_column(empty_database, "SELECT pgtasks.enqueue('send')") == [1]
    (host_version,) = query_column(empty_database, "TABLE public.alembic_version")
    assert revision.name.startswith(host_version)
    assert "No new upgrade operations" in run_alembic(project, url, "check")
    run_alembic(project, url, "downgrade", "-1")
    assert list_schemas(empty_database) == []
    assert query_column(empty_database, "SELECT count(*) FROM orders") == [0]


def test_the_offline_script_installs_pgtasks(project, empty_database):
    init_alembic(project / "alembic.ini", SPECIAL_CHARACTER_SCHEMA)
    query_column(empty_database, run_alembic(project, "", "upgrade", "head", "--sql"))
    assert migrate(empty_database, SPECIAL_CHARACTER_SCHEMA) == []


@pytest.mark.parametrize(("template", "driver"), [("generic", "psycopg2"), ("async", "asyncpg")])
def test_the_hosts_operations_and_logging_are_unaffected(
    tmp_path, empty_database, template, driver
):
    config = create_default_project(tmp_path, template, build_driver_url(empty_database, driver))
    revision = init_alembic(tmp_path / "alembic.ini", SPECIAL_CHARACTER_SCHEMA)
    host_operation = "\n    op.create_table('later')"
    revision.write_text(
        revision.read_text().replace(
            "REVISION, PGTASKS_SCHEMA)", f"REVISION, PGTASKS_SCHEMA){host_operation}"
        )
    )
    root, host_logger = logging.getLogger(), logging.getLogger("shop")
    before = (root.level, list(root.handlers), host_logger.disabled)
    command.upgrade(config, "head")
    assert (root.level, root.handlers, host_logger.disabled) == before
    assert migrate(empty_database, SPECIAL_CHARACTER_SCHEMA) == []
    assert query_column(empty_database, "SELECT count(*) FROM later") == [0]


def test_a_later_release_adds_a_revision_that_upgrades(tmp_path, empty_database, monkeypatch):
    config = create_default_project(
        tmp_path, "generic", build_driver_url(empty_database, "psycopg")
    )
    first = init_alembic(tmp_path / "alembic.ini")
    assert init_alembic(tmp_path / "alembic.ini") == first

    release = shutil.copytree(Path(script.__file__).parent, tmp_path / "release")
    (release / "versions/9000.py").write_text(NEXT_REVISION.format(head=head()))
    monkeypatch.setattr(script, "SCRIPT_DIRECTORY", release)
    assert init_alembic(tmp_path / "alembic.ini") != first

    added = "SELECT to_regclass('pgtasks.added') IS NOT NULL"
    command.upgrade(config, "+1")
    assert query_column(empty_database, added) == [False]
    query_column(empty_database, "SELECT pgtasks.enqueue('send')")
    command.upgrade(config, "head")
    assert query_column(empty_database, added) == [True]
    command.downgrade(config, "-1")
    assert query_column(empty_database, added) == [False]
    assert query_column(empty_database, "SELECT name FROM pgtasks.tasks") == ["send"]


def test_with_several_heads_the_revision_extends_the_chosen_branch(
    tmp_path, empty_database, monkeypatch
):
    url = build_driver_url(empty_database, "psycopg")
    config = create_default_project(tmp_path, "generic", url)
    for label in ("shop", "blog"):
        command.revision(config, rev_id=f"{label}1", head="base", branch_label=label)
    arguments = ["init", "alembic", "--config", str(tmp_path / "alembic.ini")]
    with pytest.raises(ConfigurationError, match="pass --head with one of blog1, shop1"):
        init_alembic(tmp_path / "alembic.ini")
    with pytest.raises(ConfigurationError, match="cannot add a revision .*missing"):
        init_alembic(tmp_path / "alembic.ini", parent="missing")
    subprocess.run([sys.executable, "-m", "pgtasks", *arguments, "--head", "shop@head"], check=True)
    command.revision(config, head="shop@head")

    release = shutil.copytree(Path(script.__file__).parent, tmp_path / "release")
    (release / "versions/9000.py").write_text(NEXT_REVISION.format(head=head()))
    monkeypatch.setattr(script, "SCRIPT_DIRECTORY", release)
    init_alembic(tmp_path / "alembic.ini")
    command.upgrade(config, "blog@head")
    assert list_schemas(empty_database) == []
    command.upgrade(config, "shop@head")
    assert query_column(empty_database, "TABLE pgtasks.alembic_version") == ["9000"]


def test_a_template_that_would_drop_the_upgrade_is_refused(project):
    template = project / "migrations/script.py.mako"
    template.write_text(template.read_text().replace('${upgrades or "pass"}', "pass"))
    with pytest.raises(ConfigurationError, match="script.py.mako must use"):
        init_alembic(project / "alembic.ini")
    assert len(list(project.glob("migrations/versions/*.py"))) == 1


def test_a_configuration_that_is_not_text_is_named(project):
    (project / "alembic.ini").write_bytes(b"[alembic]\n# caf\xe9\n")
    with pytest.raises(ConfigurationError, match="cannot add a revision to .*alembic.ini"):
        init_alembic(project / "alembic.ini")


def test_a_missing_project_and_the_hosts_own_schema_are_refused(project):
    with pytest.raises(ConfigurationError, match="other.ini does not exist"):
        init_alembic(project / "other.ini")
    with pytest.raises(ConfigurationError, match="a schema of its own"):
        init_alembic(project / "alembic.ini", "public")
