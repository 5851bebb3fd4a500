import runpy

import pytest

from pgtasks import WaitTimeout
from pgtasks.migrations import migrate
from pgtasks.testing import drain
from tests.support.examples import ROOT

EXAMPLE = str(ROOT / "examples" / "order_approval.py")


@pytest.fixture(autouse=True)
def migrated_database(empty_database, monkeypatch):
    migrate(empty_database)
    monkeypatch.setenv("PGTASKS_DATABASE_URL", empty_database)


def test_an_approved_order_ships_and_a_rejected_one_releases_its_stock(capsys):
    runpy.run_path(EXAMPLE, run_name="__main__")
    assert capsys.readouterr().out.splitlines() == [
        "order 1: stock reserved",
        "order 2: stock reserved",
        "order 1 waits for signal:decided",
        "order 2: stock released",
        "order 1: parcel-1",
        "order 2: rejected by Ada",
    ]


def test_an_order_without_a_decision_releases_its_stock_at_the_timeout(capsys):
    example = runpy.run_path(EXAMPLE, run_name="orders")
    example["fulfil_order"].enqueue(3)
    with pytest.raises(WaitTimeout):
        drain(example["app"], skip_timeouts=True)
    example["app"].close()
    assert capsys.readouterr().out == "order 3: stock reserved\norder 3: stock released\n"
