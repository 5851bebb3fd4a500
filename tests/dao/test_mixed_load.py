"""Under a random mix of workflows, keys and inspector actions, every task finishes."""

import logging
import random
from contextlib import suppress

from pgtasks import Constant, Defer, KeyTaken, Limit, Retention, SkipRetry, current
from tests.support.flow import (
    TIMEOUT_SECONDS,
    ConcurrencyTracker,
    list_nonempty_tables,
    run_workers,
)
from tests.support.waiting import wait_until

LIMIT = Limit("api", concurrency=2)


def test_mixed_work_with_inspector_actions_finishes_and_leaves_no_rows(app, sql, caplog):
    gauge = ConcurrencyTracker()

    def create_random_call(random_generator, depth):
        # Adjacent depths share some keys, so that wait-for cycles also occur.
        key = str(2 * depth + random_generator.randrange(3))
        options = {
            "queue": random_generator.choice("ab"),
            "retention": random_generator.choice([0, None]),
        }
        options |= random_generator.choice(
            [{}, {}, {"unique": key}, {"unique": key, "debounce": 0.005}]
        )
        options |= random_generator.choice([{}, {"lane": key}])
        options |= random_generator.choice([{}, {"limit": LIMIT}])
        args = {"seed": random_generator.randrange(10**9), "depth": depth}
        args |= {"lane": options.get("lane"), "limited": "limit" in options}
        return random_generator.choice([node.bind(**args), app.call("node", **args)]).using(
            **options
        )

    @app.task(name="node", backoff=Constant(0.001))
    def node(seed: int, depth: int, lane: str | None, limited: bool) -> None:
        ctx, random_generator = current(), random.Random(seed)
        with gauge(("lane", lane)), gauge(("limited", limited)):
            ctx.step("step", int)
            error = random_generator.choice(
                [None, None, None, RuntimeError(), Defer(0.001), SkipRetry("")]
            )
            if error and ctx.deliveries == 1:
                raise error
            calls = [
                create_random_call(random_generator, depth - 1) for _ in range(3 if depth else 0)
            ]
            ctx.gather("children", calls, return_exceptions=random_generator.random() < 0.7)

    def list_unfinished_tasks():
        return sql("SELECT id, state::text FROM {schema}.tasks WHERE finished_at IS NULL")

    random_generator = random.Random(6)
    with run_workers(app, 3):
        for _ in range(15):
            newest = create_random_call(random_generator, 2).enqueue().id
            for action in ("cancel", "run", "archive", "run", "delete"):
                with suppress(KeyTaken):
                    getattr(app.inspector, action)(id=random_generator.randint(1, newest))
        wait_until(lambda: not list_unfinished_tasks(), TIMEOUT_SECONDS)
        wait_until(
            lambda: not list_nonempty_tables(sql, ["gates", "key_holders", "knocks", "unique_keys"])
        )
    assert {peak for (kind, key), peak in gauge.peak.items() if kind == "lane" and key} == {1}
    assert gauge.peak["limited", True] <= 2
    warnings = [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert [record.message for record in warnings if not hasattr(record, "task_event")] == []

    app.configure(retention=Retention(completed=0, archived=0))
    app.inspector.maintain()
    assert (app.inspector.count(), list_nonempty_tables(sql)) == (0, [])
