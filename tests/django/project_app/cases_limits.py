from datetime import timedelta

from django.tasks import task
from django.test import TestCase

from pgtasks import Constant, Defer, InvalidOption, Limit, current
from pgtasks.django import app, options
from pgtasks.testing import advance, drain


@task
@options(
    limit=[Limit("tenant:{tenant}", concurrency=2), Limit("llm", rate=100, per=60, cost="{tokens}")]
)
def summarize(tenant, tokens, is_refused=False):
    if is_refused and not current().defers:
        raise Defer(600, pause_limit="llm")


@task
@options(retry_on=ConnectionError, max_attempts=3, backoff=Constant(0), deadline=timedelta(hours=1))
def raise_error(is_transient):
    raise ConnectionError if is_transient else ValueError


def list_statuses(results):
    return [summarize.get_result(result.id).status for result in results]


class LimitTests(TestCase):
    def test_a_cost_counts_against_a_shared_rate(self):
        results = [summarize.enqueue("a", 60), summarize.enqueue(tokens=60, tenant="b")]
        drain(app, skip_waits=False)
        assert sorted(list_statuses(results)) == ["READY", "SUCCESSFUL"]
        advance(app, 62)
        drain(app, skip_waits=False)
        assert list_statuses(results) == ["SUCCESSFUL"] * 2
        with self.assertRaisesRegex(InvalidOption, "a cost of 101 exceeds rate=100"):
            summarize.enqueue("a", 101)

    def test_a_deferral_pauses_the_limit(self):
        results = [summarize.enqueue("a", 1, True), summarize.enqueue("a", 1)]
        drain(app, skip_waits=False)
        assert list_statuses(results) == ["READY"] * 2
        [info] = app.inspector.list_limits(prefix="llm")
        assert (info.paused, info.waiting) == (True, 1)
        drain(app)
        assert list_statuses(results) == ["SUCCESSFUL"] * 2

    def test_retry_on_and_a_relative_deadline(self):
        raise_error.enqueue(True)
        raise_error.enqueue(False)
        infos = sorted(drain(app, raise_errors=False), key=lambda info: info.id)
        assert [info.attempt for info in infos] == [3, 1]
        assert infos[0].deadline - infos[0].created_at == timedelta(hours=1)
