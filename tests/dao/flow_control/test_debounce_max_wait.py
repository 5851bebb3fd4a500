"""`debounce_max_wait` bounds how long a burst postpones its run."""

import pytest

import pgtasks
from pgtasks import InvalidOption
from pgtasks.testing import advance, drain


def declare_reindex(app, **options):
    return app.task(name="reindex", unique="key", debounce=100, **options)(
        lambda revision: revision
    )


def run_burst(app, enqueue, count=12):
    """Enqueue a revision every 60 s, and return those that ran."""
    revisions = []
    for revision in range(count):
        enqueue(revision)
        advance(app, 60)
        revisions += [info.result for info in drain(app, skip_waits=False)]
    return revisions


@pytest.mark.parametrize("by_name", [False, True])
def test_an_endless_burst_runs_after_each_max_wait(app, by_name):
    reindex = declare_reindex(app, debounce_max_wait=280)
    enqueue = (lambda n: app.call("reindex", revision=n).enqueue()) if by_name else reindex.enqueue
    assert run_burst(app, enqueue) == [4, 9]
    assert [info.result for info in drain(app)] == [11]


def test_by_default_a_burst_postpones_its_run_indefinitely(app):
    assert run_burst(app, declare_reindex(app).enqueue, count=6) == []


def test_a_burst_that_no_worker_saw_runs_at_once_and_its_handles_follow(app, sql):
    reindex = declare_reindex(app, debounce_max_wait=280, start_timeout=30)
    first = reindex.using(start_timeout=None).enqueue(1)
    sql("""UPDATE {schema}.tasks
        SET created_at = created_at - interval '1 h', run_at = run_at - interval '1 h'""")
    reindex.enqueue(2)
    drain(app, skip_waits=False)
    assert first.result(0) == 2
    [(start_timeout,)] = sql("SELECT start_deadline - run_at FROM {schema}.tasks")
    assert 29 < start_timeout.total_seconds() <= 30


def test_max_wait_needs_a_shorter_debounce():
    app = pgtasks.App()
    with pytest.raises(InvalidOption, match=r"\(99 s\) must be at least debounce \(100 s\)"):
        declare_reindex(app, debounce_max_wait=99)
    with pytest.raises(InvalidOption, match="debounce_max_wait needs debounce"):
        app.call("job").using(unique=True, debounce_max_wait=5)
    reindex = declare_reindex(app, debounce_max_wait=200)
    for options in ({"debounce": None}, {"unique": None}):
        assert reindex.using(**options).bind(1).template.options.debounce_max_wait is None
