"""Which definitions are accepted, and which count as the same."""

import hashlib
import os
import pickle
import subprocess
import sys
from contextlib import closing
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from pgtasks import App, InvalidOption
from tests.support.running import run_burst_worker
from tests.support.waiting import wait_until

PRINT_FINGERPRINTS = """
import dataclasses, pickle
from pgtasks import App

@dataclasses.dataclass
class Scope:
    regions: dict[str, list[frozenset[str]]]

app, names = App(), {"eu", "us", "asia", "africa", "oceania"}
mapping = dict.fromkeys(names, 1)

@app.task(name="typed", unique=True)
def typed(names: set[str], scope: Scope, marker: object = object(), **counts: int): ...

@app.task(name="pickled", serializer=pickle)
def pickled(names): ...

for call in (
    typed.bind(names, Scope({name: [frozenset(names)] for name in names}), **mapping),
    typed.using(metadata=mapping).bind(set(), Scope({})),
    app.call("by_name", nested=[{"names": names}], **mapping).using(unique=True),
    pickled.bind(names),
):
    print(app.build_schedule("job", call, {"every": 1}).fingerprint)
"""


def test_fingerprints_do_not_depend_on_the_hash_seed():
    command = [sys.executable, "-c", PRINT_FINGERPRINTS]
    first, second = (
        subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}).split()
        for seed in "12"
    )
    assert first == second


@pytest.mark.parametrize("serializer", [None, pickle])
def test_different_arguments_have_different_fingerprints(serializer):
    app = App()

    @app.task(serializer=serializer)
    def report(ids: list[int], start: datetime | None = None) -> None: ...

    timezones = map(ZoneInfo, ("Europe/Berlin", "Europe/Paris"))
    calls = [report.bind([1], datetime(2030, 1, 1, tzinfo=timezone)) for timezone in timezones]
    calls += [report.bind([1, 2]), report.bind([2, 1])]
    assert len({app.build_schedule("job", call, {"every": 1}).fingerprint for call in calls}) == 4


def test_a_fingerprint_of_0_1_0_keeps_its_next_run_and_stays_superseded(app, url, schema, sql):
    app.schedule("job", app.call("job", version=1, region="eu"), every=3600)
    run_burst_worker(app)
    [(timing, call)] = sql("SELECT timing, call FROM {schema}.schedules")
    old_fingerprint = hashlib.sha256(f"{timing}{call}".encode()).hexdigest()[:16]
    sql("UPDATE {schema}.schedules SET fingerprint = %s, saved_state = '[7]'", [old_fingerprint])
    next_run_at = app.inspector.schedule("job").next_run_at
    with closing(App(url, schema=schema)) as new_release:
        new_release.schedule("job", new_release.call("job", version=2), every=3600)
        with new_release.worker():
            wait_until(lambda: app.inspector.schedule("job").args == {"version": 2})
            run_burst_worker(app)
            assert sql("SELECT superseded FROM {schema}.schedules") == [([old_fingerprint],)]
    run_burst_worker(app)
    assert app.inspector.schedule("job").args["version"] == 1
    assert sql("SELECT next_run_at, saved_state FROM {schema}.schedules") == [(next_run_at, [7])]


@pytest.mark.parametrize(
    ("timing", "expected_message"),
    [
        ({"every": 86400, "timezone": "Europe/Berlin"}, "timezone .* has no effect"),
        ({"after": 60, "missed": "skip"}, "missed='skip' has no effect"),
        ({"evry": 60}, "unknown option 'evry'"),
        ({"cron": "0 0 * * 5-1"}, "descending range"),
    ],
)
def test_an_option_that_would_not_apply_is_refused(timing, expected_message):
    app = App()
    with pytest.raises(InvalidOption, match=f"schedule 'job': .*{expected_message}"):
        app.schedule("job", app.call("job"), **timing)


def test_a_call_that_carries_a_connection_is_refused(app, caller):
    with pytest.raises(InvalidOption, match="carries a connection"):
        app.inspector.put_schedule("job", app.call("job").using(caller()), every=60)
    assert app.inspector.schedules() == []


def test_a_stored_descending_range_keeps_firing(app, sql):
    app.inspector.put_schedule("job", app.call("job"), cron="0 0 * * mon-fri")
    sql("UPDATE {schema}.schedules SET timing = replace(timing, 'mon-fri', 'fri-mon')")
    sql("UPDATE {schema}.schedules SET next_run_at = now()")
    run_burst_worker(app)
    assert app.inspector.schedule("job").runs == 1
