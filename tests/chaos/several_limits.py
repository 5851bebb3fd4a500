"""Tasks with several limits, a cost and a pause, and their checks."""

import time
from collections import defaultdict

from pgtasks import Defer, Limit, current
from tests.support.journal import compute_peak_concurrency

TENANT_COUNT = 3
TENANT_CONCURRENCY = 2
API_CONCURRENCY = 5
PAUSE_SECONDS = 1

_ARGUMENTS = "SELECT json_build_array(id, args) FROM pgtasks.tasks WHERE name = %(name)s"
_API_LIMIT = Limit("api", concurrency=API_CONCURRENCY, cost="{cost}")


class SeveralLimits:
    """Declares the tasks. It receives the app and the recorders, because `jobs` imports it."""

    def __init__(self, app, record_call, record_span, **options):
        def run_in_span():
            with record_span(f"task {current().id}"):
                time.sleep(0.02)

        tenant_limit = Limit("tenant:{tenant}", concurrency=TENANT_CONCURRENCY)

        @app.task(name="call_api", limit=[tenant_limit, _API_LIMIT], **options)
        def call_api(batch: int, tenant: int, cost: int) -> None:
            run_in_span()

        # With a concurrency of 1, nothing is admitted between the `Defer` and its stored pause.
        batch_limit = Limit("batch:{batch}", concurrency=1)

        @app.task(name="pause_batch", limit=[batch_limit, _API_LIMIT], **options)
        def pause_batch(batch: int, cost: int, pauses: bool) -> None:
            run_in_span()
            if pauses and not current().defers:
                record_call("pause", started_at=current()._task.started_at)
                raise Defer(PAUSE_SECONDS, pause_limit=f"batch:{batch}")

        self._call_api, self._pause_batch = call_api, pause_batch

    def build_calls(self, batch, random_generator):
        tenant = random_generator.randrange(TENANT_COUNT)
        return [
            *(self._call_api.bind(batch, tenant, random_generator.randint(1, 3)) for _ in range(3)),
            *(self._pause_batch.bind(batch, 1, pauses) for pauses in (True, False)),
        ]

    def run_checks(self, query, runs, journal):
        """`runs` has the (start, end, task id) of each run, by the key of its span."""
        arguments = {
            id: args
            for task in (self._call_api, self._pause_batch)
            for id, args in query(_ARGUMENTS, {"name": task.name})
        }
        spans, capacities = defaultdict(list), {"api": API_CONCURRENCY}
        for id, args in arguments.items():
            task_spans = [run[:2] for run in runs.get(f"task {id}", ())]
            key = f"tenant:{args['tenant']}" if "tenant" in args else f"batch:{args['batch']}"
            capacities[key] = TENANT_CONCURRENCY if "tenant" in args else 1
            spans[key] += task_spans
            spans["api"] += task_spans * args["cost"]
        return {
            "no limit of a task with several exceeded": [
                key for key in spans if compute_peak_concurrency(spans[key]) > capacities[key]
            ],
            "no start under a paused limit": [
                f"batch:{arguments[id]['batch']}"
                for id, paused_at in _find_pause_times(arguments, journal).items()
                for started_at, _ in spans[f"batch:{arguments[id]['batch']}"]
                if paused_at < started_at < paused_at + PAUSE_SECONDS
            ],
        }


def _find_pause_times(arguments, journal):
    """Return the start of the delivery whose `Defer` was stored, by task id."""
    entries = sorted(journal.read("pause"), key=lambda entry: (entry.attempt, entry.started_at))
    return {entry.id: entry.started_at for entry in entries if entry.id in arguments}
