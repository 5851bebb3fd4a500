from pgtasks.migrations import migrate
from tests.support.examples import ROOT, run_python


def test_each_endpoint_receives_its_events_in_order_and_each_is_recorded_once(empty_database):
    migrate(empty_database)
    output = run_python(ROOT / "examples", "webhooks.py", PGTASKS_DATABASE_URL=empty_database)
    assert "archived after attempt 1: HTTP 400" in output
    assert output.splitlines()[-6:] == [
        "deferred: 1",
        "retried: 1",
        "/acme/orders accepted [1, 2, 3, 4, 5, 6, 7, 8], and 8 are recorded",
        "/acme/refunds accepted [1, 2, 3, 4, 5, 6, 7, 8], and 8 are recorded",
        "/bolt/orders accepted [1, 2, 3], and 3 are recorded",
        "/cora/orders accepted [1, 3], and 2 are recorded",
    ]
