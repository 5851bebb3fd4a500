"""Runs tasks without `pgtasks worker`: `python -m benchmarks.in_process MODE`."""

import sys
from time import monotonic

from benchmarks.workload import app, timestamps


def consume_tasks() -> None:
    with app.consumer() as consumer:
        while True:
            for delivery in consumer.claim(100, wait=1):
                timestamps[delivery.args["n"]] = monotonic()
                delivery.complete()


def consume_batches() -> None:
    with app.consumer() as consumer:
        while True:
            deliveries = consumer.claim(1000, wait=1, fill=True)
            for delivery in deliveries:
                timestamps[delivery.args["n"]] = monotonic()
            consumer.complete_many(deliveries)


if __name__ == "__main__":
    {"consumer": consume_tasks, "complete-many": consume_batches, "in-process": app.worker().run}[
        sys.argv[1]
    ]()
