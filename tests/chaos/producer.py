"""Enqueueing batches, each in one transaction with an application row."""

import random
import time
from collections import Counter

import psycopg

from pgtasks import DatabaseUnavailable
from tests.chaos import compensations, fair_keys, item_batches, jobs, signals

LANE_COUNT = 4
ROLLBACK_PROBABILITY = 0.1


class Producer:
    """Records the result of each transaction, which the audit compares with the database."""

    def __init__(self, number, url, seed, stop):
        # Batch ids by result. A batch is in doubt if its connection failed.
        self.committed, self.rolled_back, self.in_doubt = set(), set(), set()
        self.sizes = {}
        self._number = number
        self._url = url + " target_session_attrs=read-write"
        self._random_generator = random.Random(f"{seed} {number}")
        self._stop = stop
        self._connection = None

    def run(self, batch_count, size, seconds):
        """Commit `batch_count` batches of at least `size` tasks, spread evenly over `seconds`."""
        started = time.monotonic()
        while (committed_count := len(self.committed)) < batch_count:
            if self._stop.wait(
                started + seconds * committed_count / batch_count - time.monotonic()
            ):
                break
            try:
                self._enqueue_batch(size)
            except psycopg.OperationalError, DatabaseUnavailable:
                self._disconnect()
                time.sleep(0.1)
        self._disconnect()

    def _enqueue_batch(self, size):
        connection = self._connection = self._connection or psycopg.connect(self._url)
        batch = self._number * 10**6 + len(self.sizes)
        calls = self._build_calls(batch, size)
        self.sizes[batch] = Counter(call.name for call in calls)
        calls += item_batches.build_calls(jobs.write_item_effects, self._random_generator)
        self.in_doubt.add(batch)
        # A transaction in doubt ends before the next begins, so lanes commit in id order.
        connection.execute("SELECT pg_advisory_xact_lock(%s)", [self._number])
        connection.execute("INSERT INTO batches VALUES (%s)", [batch])
        jobs.app.enqueue_many(calls, connection)
        signals.send_signals(jobs.receive_signals, batch, connection)
        if self._random_generator.random() < ROLLBACK_PROBABILITY:
            connection.rollback()
            self.rolled_back.add(batch)
        else:
            connection.commit()
            self.committed.add(batch)
        self.in_doubt.remove(batch)

    def _build_calls(self, batch, size):
        random_generator = self._random_generator
        lane = f"lane {self._number}.{random_generator.randrange(LANE_COUNT)}"
        lane_task = jobs.lane_task.using(lane=lane)
        calls = [
            jobs.write_effect.bind(batch, random_generator.uniform(0.4, 0.8)),
            jobs.flaky_task.bind(batch),
            *jobs.several_limits.build_calls(batch, random_generator),
            jobs.failing_task.bind(batch),
            jobs.parent.bind(batch),
            jobs.write_items.bind(batch),
            compensations.build_call(jobs.compensated_order, batch, random_generator),
            *(lane_task.bind(batch, lane, random_generator.random() < 0.2) for _ in range(2)),
            *[jobs.limited_task.using(limit=jobs.LIMIT).bind(batch)] * (jobs.MAX_CONCURRENCY + 1),
        ]
        calls += fair_keys.build_calls(batch, random_generator)
        bulk_call = random_generator.choice([jobs.bulk, jobs.async_bulk]).bind(batch)
        return calls + [bulk_call] * (size - len(calls))

    def _disconnect(self):
        if self._connection:
            self._connection.close()
        self._connection = None
