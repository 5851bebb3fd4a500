"""Every scenario, in run order: the bulk action modifies the shared large table."""

import pkgutil
from functools import partial
from typing import NamedTuple, NoReturn

from benchmarks.harness import BenchmarkContext, Case


def raise_error(error: Exception, bench: BenchmarkContext) -> NoReturn:
    raise error


class Scenario(NamedTuple):
    title: str
    source: str

    def load_cases(self) -> list[Case]:
        try:
            return list(pkgutil.resolve_name(f"benchmarks.scenarios.{self.source}"))
        except Exception as error:
            # As a failing case, so that the other scenarios still run.
            return [Case("loading the scenario", partial(raise_error, error))]


SCENARIOS = {
    "drain": Scenario("Drain of no-op tasks", "peers:DRAIN"),
    "snapshot": Scenario("Drain under an old snapshot", "peers:SNAPSHOT"),
    "bulk": Scenario("Bulk enqueue, 10,000 tasks a call", "peers:BULK"),
    "interfaces": Scenario("Bulk enqueue through each interface", "interfaces:INTERFACES"),
    "latency": Scenario("Idle latency from enqueue to start", "peers:LATENCY"),
    "single": Scenario("Single enqueue and commit", "single:SINGLE"),
    "producers": Scenario("32 producers, 1 ms commits", "producers:PRODUCERS"),
    "slots": Scenario("Tasks that sleep 50 ms, concurrency 100", "variations:BUSY_SLOTS"),
    "features": Scenario("Drain with each feature", "features:FEATURES"),
    "batches": Scenario("Batch handlers and consumers", "item_batches:ITEM_BATCHES"),
    "workflows": Scenario("Children and steps", "features:WORKFLOWS"),
    "waiting": Scenario("From a handler to a waiting client", "streams:WAITING"),
    "signals": Scenario("Idle latency of a signal", "signals:SIGNALS"),
    "variations": Scenario("Drains of other shapes", "variations:VARIATIONS"),
    "tick": Scenario("Schedules that share a tick", "schedules:TICK"),
    "idle": Scenario("Idle worker", "schedules:IDLE"),
    "rescue": Scenario("From a death to the next attempt", "rescue:RESCUE"),
    "help": Scenario("Start-up of the command", "large_table:HELP"),
    "crowded": Scenario("Drain beside 7M other rows, statistics stale", "large_table:DRAIN"),
    "inspector": Scenario("Inspector calls over 7M rows", "large_table:INSPECTOR"),
    "cli": Scenario("CLI listings over 7M rows", "large_table:CLI"),
    "dashboard": Scenario("Dashboard pages over 7M rows", "large_table:DASHBOARD"),
    "bulk-action": Scenario("A bulk action beside a running worker", "large_table:BULK_ACTION"),
    "soak": Scenario("Enqueue, run and prune together", "soak:SOAK"),
}
