"""Each target, as a metric computed from the results and a bound on it."""

import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from benchmarks.results import Results
from benchmarks.systems import ASYNC, GRAPHILE, PYTHON_PEERS, SYNC

Metric = Callable[[Results], float]
COMPARISONS = {"≥": operator.ge, "≤": operator.le, "<": operator.lt}
# The allowance for noise where a target says "level", "flat", "linear" or "no slower".
TOLERANCE = 0.1


class Target(NamedTuple):
    title: str
    compute_value: Metric
    comparison: str
    bound: float
    unit: str = "x"

    def is_met_by(self, value: float) -> bool:
        return bool(COMPARISONS[self.comparison](value, self.bound))


def select_metric(scenario: str, label: str, name: str = "tasks/s") -> Metric:
    return lambda results: results.get_metric(scenario, label, name)


def divide_metrics(numerator: Metric, denominator: Metric) -> Metric:
    return lambda results: numerator(results) / denominator(results)


def select_best_python_peer(scenario: str) -> Metric:
    return lambda results: max(results.get_metric(scenario, peer.title) for peer in PYTHON_PEERS)


def select_lowest_peer_latency(name: str) -> Metric:
    peers = [*PYTHON_PEERS, GRAPHILE]
    return lambda results: min(results.get_metric("latency", peer.title, name) for peer in peers)


def aggregate_cases(
    aggregate: Callable[[list[float]], float], scenario: str, name: str, excluded_label: str = ""
) -> Metric:
    return lambda results: aggregate(results.list_metric_values(scenario, name, excluded_label))


def list_drain_targets() -> Iterator[Target]:
    for kind, system in [("async", ASYNC), ("sync", SYNC)]:
        drain, snapshot = (
            select_metric("drain", system.title),
            select_metric("snapshot", system.title),
        )
        for title, numerator, denominator, bound in [
            ("Drain, {}, to the best Python peer", drain, select_best_python_peer("drain"), 4),
            ("Drain, {}, to Graphile Worker", drain, select_metric("drain", GRAPHILE.title), 1.5),
            ("Old snapshot, {}, to its own rate", snapshot, drain, 0.7),
            (
                "Old snapshot, {}, to the best Python peer",
                snapshot,
                select_best_python_peer("snapshot"),
                5,
            ),
            (
                "Beside 7M rows, {}, to its own rate",
                select_metric("crowded", system.title),
                drain,
                0.8,
            ),
        ]:
            yield Target(title.format(kind), divide_metrics(numerator, denominator), "≥", bound)
        yield Target(
            f"Memory, {kind} drain",
            select_metric("drain", system.title, "peak MB"),
            "≤",
            100,
            " MB",
        )


def list_soak_targets() -> Iterator[Target]:
    metric = partial(select_metric, "soak", "half the peak rate")
    rate_ratio = divide_metrics(metric("tasks/s"), metric("asked/s"))
    yield Target("Soak, rate to half the peak", rate_ratio, "≥", 1 - TOLERANCE)
    backlog = divide_metrics(metric("backlog, last third"), metric("tasks/s"))
    yield Target("Soak, largest backlog of the last third", backlog, "≤", 2, " s")
    for name in ("memory", "table"):
        growth = divide_metrics(
            metric(f"MB of {name}, last third"), metric(f"MB of {name}, middle third")
        )
        yield Target(f"Soak, {name}, last third to middle third", growth, "≤", 1 + TOLERANCE)


def list_enqueue_targets() -> Iterator[Target]:
    bulk = divide_metrics(select_metric("bulk", ASYNC.title), select_best_python_peer("bulk"))
    yield Target("Bulk enqueue, to the best Python peer", bulk, "≥", 2)
    # django.tasks is an API on top of a connection, and has its own overhead.
    single = aggregate_cases(min, "single", "% of INSERT", excluded_label="django.tasks")
    yield Target("Single enqueue to a bare INSERT, worst connection", single, "≥", 85, "%")
    commits = partial(select_metric, "producers", name="commits/s")
    notifying = divide_metrics(commits("default"), commits("notify=False"))
    yield Target("32 producers, to notify=False", notifying, "≥", 0.9)
    for name in ("median", "p99"):
        latency = divide_metrics(
            select_metric("latency", ASYNC.title, f"{name} ms"),
            select_lowest_peer_latency(f"{name} ms"),
        )
        yield Target(f"Idle latency, {name}, to the quickest peer", latency, "<", 1)


def list_feature_targets() -> Iterator[Target]:
    yield Target("Slots busy", aggregate_cases(min, "slots", "% busy"), "≥", 95, "%")
    rate = partial(select_metric, "features")
    small, large, beside_lane = (
        "fan-out of 10,000",
        "fan-out of 100,000",
        "plain beside a lane of 100,000",
    )
    for label in ("retries", "unique", "1,000 lanes", "1,000 limit keys", small, large):
        yield Target(
            f"{label.capitalize()}, to plain", divide_metrics(rate(label), rate("plain")), "≥", 0.25
        )
    two_limits = divide_metrics(rate("two limits a task"), rate("plain"))
    yield Target("Two limits a task, to plain", two_limits, "≥", 0.25)
    fair_ratio = divide_metrics(rate("1,000 fair keys"), rate("plain"))
    yield Target("1,000 fair keys, to plain", fair_ratio, "≥", 0.6)
    for title, numerator, denominator in [
        ("Plain beside a long lane, to plain", rate(beside_lane), rate("plain")),
        ("Rate of a fan-out ten times the size", rate(large), rate(small)),
        (
            "Rate of a drain ten times the size",
            select_metric("variations", "ten times the size"),
            select_metric("variations", "plain"),
        ),
    ]:
        yield Target(title, divide_metrics(numerator, denominator), "≥", 1 - TOLERANCE)
    yield Target(
        "Child to parent",
        select_metric("workflows", "child to parent", "median ms"),
        "<",
        10,
        " ms",
    )
    for label, bound in [("stream write to reader", 30), ("completion to result()", 10)]:
        latency = select_metric("waiting", label, "median ms")
        yield Target(label.capitalize(), latency, "≤", bound, " ms")
    signal_latency = select_metric("signals", "signal to resumed handler", "median ms")
    yield Target("Signal to resumed handler", signal_latency, "≤", 10, " ms")
    wal = partial(select_metric, "workflows", "1,000 steps")
    growth = divide_metrics(wal("WAL B/step, last tenth"), wal("WAL B/step, first tenth"))
    yield Target("WAL a step, last tenth to first", growth, "≤", 1 + TOLERANCE)
    rows_read = partial(select_metric, "workflows", name="rows read/child")
    growth = divide_metrics(rows_read("loop of 2,000 children"), rows_read("loop of 200 children"))
    yield Target("Rows read a child, loop of 2,000 to 200", growth, "≤", 1 + TOLERANCE)
    tick = aggregate_cases(max, "tick", "seconds after the tick")
    yield Target("10,000 schedules enqueued", tick, "≤", 5, " s")


def list_batch_targets() -> Iterator[Target]:
    rate, bare_loop = partial(select_metric, "batches"), "ten bare threads, one row a commit"
    for title, label, reference, bound in [
        ("Batch items, to plain", "batch items", "plain", 0.5),
        ("A consumer with complete_many, to plain", "a consumer with complete_many", "plain", 0.5),
        (
            "A batch handler with ctx.complete, to the bare loop",
            "a batch handler with ctx.complete",
            bare_loop,
            5,
        ),
    ]:
        yield Target(title, divide_metrics(rate(label), rate(reference)), "≥", bound)


def list_operation_targets() -> Iterator[Target]:
    for scenario, operation in [
        ("inspector", "inspector call"),
        ("cli", "CLI listing"),
        ("dashboard", "page"),
    ]:
        yield Target(
            f"Slowest {operation} over 7M rows",
            aggregate_cases(max, scenario, "ms"),
            "≤",
            200,
            " ms",
        )
    wait = aggregate_cases(max, "bulk-action", "longest wait ms")
    yield Target("Longest wait of a task beside a bulk action", wait, "≤", 1000, " ms")
    yield Target("pgtasks --help", aggregate_cases(max, "help", "ms"), "≤", 300, " ms")
    statements = aggregate_cases(max, "idle", "statements/s")
    yield Target("Idle statements, with or without schedules", statements, "≤", 5, "/s")
    yield Target("Idle memory", aggregate_cases(max, "idle", "peak MB"), "≤", 100, " MB")


TARGETS = [
    *list_drain_targets(),
    *list_soak_targets(),
    *list_enqueue_targets(),
    *list_feature_targets(),
    *list_batch_targets(),
    *list_operation_targets(),
]
