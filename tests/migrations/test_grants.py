"""The grants in the manual are enough, with no superuser and no `search_path`."""

import re
import secrets

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from pgtasks import App, Constant, Limit, Retention, current
from pgtasks.db.urls import build_conninfo
from pgtasks.migrations import migrate
from tests.support.examples import ROOT
from tests.support.running import run_burst_worker


@pytest.fixture
def roles(sql):
    """Unprivileged roles, keyed by their names in the manual."""
    roles = {name: f"{name}_{secrets.token_hex(4)}" for name in ("migrator", "shop")}
    for role in roles.values():
        sql(f"CREATE ROLE {role} LOGIN PASSWORD '{role}'")
        sql(f"ALTER ROLE {role} SET search_path = ''")
    yield roles
    sql(f"DROP ROLE {', '.join(roles.values())}")


def test_one_unprivileged_role_migrates_and_another_runs_tasks(roles, empty_database):
    def build_role_url(name):
        return make_conninfo(build_conninfo(empty_database), user=roles[name], password=roles[name])

    manual = (ROOT / "docs/schema.md").read_text().partition("## Grants")[2]
    manual = re.sub(r"\b(migrator|shop);", lambda name: roles[name[1]] + ";", manual)
    create, grant = re.findall(r"```sql(.*?)```", manual, re.DOTALL)
    with psycopg.connect(build_conninfo(empty_database)) as connection:
        connection.execute(create)
    migrate(build_role_url("migrator"))
    with psycopg.connect(build_role_url("migrator")) as connection:
        connection.execute(grant)

    app = App(build_role_url("shop"), retention=Retention(completed=0.001))
    completed_values = []

    @app.task(name="child", unique=True, lane="lane", limit=Limit("limit", concurrency=1))
    def child(n: int) -> None:
        with psycopg.connect(app.conninfo) as connection:
            current().complete(connection)
        completed_values.append(n)

    @app.task(backoff=Constant(0))
    def parent() -> None:
        assert current().attempt > 1
        current().gather("children", [child.bind(current().step("n", lambda: 1)), child.bind(2)])

    app.schedule("hourly", child.bind(3), every=3600)
    parent.enqueue()
    with psycopg.connect(app.conninfo) as connection:
        connection.execute("""SELECT pgtasks.enqueue('child', '{"n": 4}')""")
    run_burst_worker(app)
    assert sorted(completed_values) == [1, 2, 3, 4]
    assert [finding for finding in app.inspector.diagnose() if finding.severity == "error"] == []
    app.inspector.maintain()
    assert app.inspector.count() == 0
    app.close()
