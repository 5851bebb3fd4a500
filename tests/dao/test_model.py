"""Random sequences of DAO calls leave the database as they leave a small model."""

from dataclasses import dataclass

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from pgtasks import KeyTaken, Limit
from pgtasks.dao.flow_control.admission import process_admission_requests
from pgtasks.dao.flow_control.overrides import pause_limit, resume_limit
from pgtasks.dao.tasks.actions import cancel_tasks, delete_tasks, run_tasks
from pgtasks.dao.tasks.claim import QueueQuota, claim_ready_tasks
from pgtasks.dao.tasks.claim_items import claim_batch_items
from pgtasks.dao.tasks.finalize import store_outcomes
from pgtasks.dao.tasks.promote import promote_due_tasks
from pgtasks.dao.testing import advance_time
from pgtasks.model.failures import create_task_error
from pgtasks.model.item_batches import BatchKey, find_batch_key
from pgtasks.model.outcomes import Completed, Deferred, Failed, Released
from pgtasks.model.task import Reason
from pgtasks.runtime.claim_policy import ClaimPolicy
from pgtasks.runtime.service import ScanThrottle
from pgtasks.runtime.settings import WorkerSettings
from pgtasks.validation import MAX_INTEGER
from tests.support.flow import ADMISSION_TABLES, list_nonempty_tables

HOUR = 3600
MAX_DEFERS = 1
DELAYED = ("scheduled", "retry")
WAITING = (*DELAYED, "pending")
FAILED = ("archived", "cancelled")

ERROR = create_task_error(1, Reason.ERROR, "ValueError", "no")
OUTCOMES = [
    Failed(ERROR, delay=HOUR),
    Failed(ERROR, delay=0),
    Failed(ERROR, delay=None),
    Deferred(HOUR),
    Deferred(0),
    Released(started=True),
    Released(started=False),
    Completed("1"),
    Completed(),
]

CALLS = st.fixed_dictionaries(
    {
        "priority": st.integers(0, 1),
        "max_attempts": st.sampled_from([2, 1, None]),
        "unique": st.sampled_from([None, "a", "b"]),
        "delay": st.sampled_from([None, None, HOUR]),
        "fair_key": st.sampled_from([None, None, "x", "y"]),
    }
)
INDEXES = st.integers(0, 50)


@dataclass
class Row:
    priority: int
    max_attempts: int | None
    key: str | None
    state: str
    # A logical clock: only the order matters.
    ready_at: int
    fair_key: str | None = None
    attempt: int = 0
    deliveries: int = 0
    defers: int = 0
    errors: int = 0
    result: str | None = None
    cancelling: bool = False
    # The one delivery whose outcome counts.
    owner: object = None


class TaskStateMachine(RuleBasedStateMachine):
    def __init__(self, app, task, sql):
        super().__init__()
        self.app, self.db, self.task, self.sql = app, app.db, task, sql
        self.rows = {}
        # All deliveries so far, most of which are stale.
        self.deliveries = []
        self.now = 0
        self.policy = ClaimPolicy(self.db, 1, WorkerSettings(), None)
        for table in ("tasks", "unique_keys", "fair_weights"):
            sql(f"DELETE FROM {{schema}}.{table}")

    def get_ids(self, *states):
        return [id for id, row in self.rows.items() if row.state in states]

    def select_row(self, index):
        id = list(self.rows)[index % len(self.rows)]
        return id, self.rows[id]

    def find_holder(self, key):
        unfinished = self.get_ids(*WAITING, "active")
        return next((id for id in unfinished if key and self.rows[id].key == key), None)

    def requeue_row(self, row, state, delay):
        row.state, row.ready_at = state if delay else "pending", self.now

    @initialize(calls=st.lists(CALLS, min_size=3, max_size=3))
    def enqueue_initial_tasks(self, calls):
        self.enqueue(calls)

    @rule(calls=st.lists(CALLS, min_size=1, max_size=2))
    def enqueue(self, calls):
        handles = self.app.enqueue_many(self.task.using(**call).bind() for call in calls)
        for call, handle in zip(calls, handles, strict=True):
            if holder := self.find_holder(call["unique"]):
                assert (handle.id, handle.created) == (holder, False)
                continue
            assert handle.created and handle.id > max(self.rows, default=0)
            state = "scheduled" if call["delay"] else "pending"
            row = Row(call["priority"], call["max_attempts"], call["unique"], state, self.now)
            row.fair_key = call["fair_key"]
            self.rows[handle.id] = row

    @rule(key=st.sampled_from("xy"), weight=st.sampled_from([0.5, 1, 3]))
    def set_fair_weight(self, key, weight):
        self.app.inspector.set_fair_weight(key, weight)

    @rule(count=st.integers(1, 3))
    def claim(self, count):
        rows, claimed = self.rows, []
        expected_count = min(count, len(self.get_ids("pending")))
        while len(claimed) < count and self.policy.scan_queues():
            tasks = self.policy.claim(count - len(claimed))
            assert tasks
            claimed += tasks
        assert len(claimed) == expected_count
        for delivery in claimed:
            row = rows[delivery.id]
            # Any key may be next, but only its first task, and only at the highest priority.
            pending_ids = self.get_ids("pending")
            assert row.priority == max(rows[id].priority for id in pending_ids)
            assert delivery.id == min(
                (id for id in pending_ids if rows[id].fair_key == row.fair_key),
                key=lambda id: (-rows[id].priority, rows[id].ready_at, id),
            )
            row.state, row.owner = "active", delivery
            row.attempt += 1
            row.deliveries += 1
        self.deliveries += claimed

    @precondition(lambda self: self.get_ids("active"))
    @rule(index=INDEXES, outcome=st.sampled_from(OUTCOMES))
    def store_outcome_of_owned_delivery(self, index, outcome):
        active = self.get_ids("active")
        self.store_outcome([self.rows[active[index % len(active)]].owner], outcome)

    @precondition(lambda self: self.deliveries)
    @rule(outcome=st.sampled_from(OUTCOMES))
    def store_outcomes_of_stale_deliveries(self, outcome):
        # Claiming first gives the tasks of stale deliveries new owners.
        self.claim(3)
        owners = [row.owner for row in self.rows.values()]
        stale = [delivery for delivery in self.deliveries if delivery not in owners]
        self.store_outcome(stale, outcome)
        # A completion uses the fast path, which is a separate statement.
        self.store_outcome(stale, Completed())

    @precondition(lambda self: self.get_ids("active"))
    @rule(outcome=st.sampled_from(OUTCOMES))
    def store_owned_and_stale_outcomes_together(self, outcome):
        self.store_outcome(self.deliveries, outcome)

    def store_outcome(self, deliveries, outcome):
        for delivery in deliveries:
            delivery.outcome = outcome
        assert not store_outcomes(self.db, deliveries).retry_tasks
        for row in self.rows.values():
            if row.owner in deliveries:
                self.apply_outcome(row, outcome)
                row.owner, row.cancelling = None, False

    def apply_outcome(self, row, outcome):
        match outcome:
            case _ if row.cancelling:
                row.state = "cancelled"
            case Completed(result):
                row.state, row.result = "completed", result
            case Failed(delay=delay):
                row.errors += 1
                self.requeue_row(row, "retry", delay)
                if delay is None or row.attempt == row.max_attempts:
                    row.state = "archived"
            case Deferred() if row.defers == MAX_DEFERS:
                row.state = "archived"
                row.errors += 1
            case Deferred(delay):
                self.requeue_row(row, "scheduled", delay)
                row.attempt -= 1
                row.defers += 1
            case Released(started=True) if row.max_attempts == 1:
                row.state = "archived"
                row.errors += 1
            case Released(started):
                row.state = "pending"
                row.attempt -= 1
                row.deliveries -= not started

    @precondition(lambda self: self.get_ids(*DELAYED))
    @rule(index=INDEXES)
    def promote_due_task(self, index):
        delayed = self.get_ids(*DELAYED)
        id = delayed[index % len(delayed)]
        self.sql("UPDATE {schema}.tasks SET run_at = now() WHERE id = %s", [id])
        assert list(promote_due_tasks(self.db)) == ["default"]
        self.requeue_row(self.rows[id], "pending", 0)

    @precondition(lambda self: self.rows)
    @rule(index=INDEXES)
    def cancel(self, index):
        id, row = self.select_row(index)
        assert cancel_tasks(self.db, [id]).count == (row.state in (*WAITING, "active"))
        row.cancelling = row.state == "active"
        if row.state in WAITING:
            row.state = "cancelled"

    @precondition(lambda self: self.rows)
    @rule(index=INDEXES)
    def run(self, index):
        id, row = self.select_row(index)
        if row.state in FAILED and self.find_holder(row.key):
            with pytest.raises(KeyTaken):
                run_tasks(self.db, [id])
            return
        assert run_tasks(self.db, [id]).count == (row.state in (*DELAYED, *FAILED))
        if row.state in FAILED:
            row.attempt = row.defers = 0
        if row.state in (*DELAYED, *FAILED):
            self.requeue_row(row, "pending", 0)

    @precondition(lambda self: self.rows)
    @rule(index=INDEXES)
    def delete(self, index):
        id, row = self.select_row(index)
        assert delete_tasks(self.db, [id]).count == (row.state != "active")
        if row.state != "active":
            del self.rows[id]

    @invariant()
    def advance_clock(self):
        self.now += 1

    @invariant()
    def check_tables_match_model(self):
        stored = self.sql("""
            SELECT id, state::text, attempt, deliveries, coalesce(defers, 0),
                jsonb_array_length(errors), result::text, cancelling IS TRUE
            FROM {schema}.tasks ORDER BY id
        """)
        assert stored == [
            (id, r.state, r.attempt, r.deliveries, r.defers, r.errors, r.result, r.cancelling)
            for id, r in self.rows.items()
        ]
        holders = {id for (id,) in self.sql("SELECT task_id FROM {schema}.unique_keys")}
        assert holders == {self.find_holder(key) for key in "ab"} - {None}


def test_the_dao_behaves_like_the_model(app, sql, monkeypatch):
    # A worker decides this by how long its last scan took.
    monkeypatch.setattr(ScanThrottle, "is_due", True)
    task = app.task(name="task", max_defers=MAX_DEFERS)(lambda: None)

    run_state_machine_as_test(
        seed(1)(lambda: TaskStateMachine(app, task, sql)),
        settings=settings(
            max_examples=70,
            stateful_step_count=40,
            deadline=None,
            database=None,
            suppress_health_check=list(HealthCheck),
        ),
    )


CAPACITIES = {"a": 2, "b": 3, "c": 12}
LIMIT_COSTS = st.lists(
    st.sampled_from(sorted(CAPACITIES)), min_size=1, max_size=3, unique=True
).flatmap(lambda keys: st.fixed_dictionaries({key: st.integers(1, 2) for key in keys}))


class LimitStateMachine(RuleBasedStateMachine):
    """Tasks with several limits and costs never exceed one, leak no slot and all get to run."""

    def __init__(self, app, task, sql):
        super().__init__()
        self.app, self.db, self.task, self.sql = app, app.db, task, sql
        self.costs = {}
        self.deliveries = []
        self.paused_keys = set()
        for table in ("tasks", "limit_overrides", *ADMISSION_TABLES):
            sql(f"DELETE FROM {{schema}}.{table}")

    def select_ids(self, condition):
        return [id for (id,) in self.sql(f"SELECT id FROM {{schema}}.tasks WHERE {condition}")]

    @rule(
        costs=LIMIT_COSTS,
        count=st.sampled_from([1, 2, 10]),
        priority=st.integers(0, 1),
        fair_key=st.sampled_from([None, "x", "y"]),
    )
    def enqueue(self, costs, count, priority, fair_key):
        limits = [Limit(key, CAPACITIES[key], cost=cost) for key, cost in costs.items()]
        call = self.task.using(limit=limits, priority=priority, fair_key=fair_key).bind()
        self.costs |= {handle.id: costs for handle in self.app.enqueue_many([call] * count)}

    @rule()
    def admit(self):
        process_admission_requests(self.db)

    @rule(count=st.integers(1, 12))
    def claim(self, count):
        policy = ClaimPolicy(self.db, 1, WorkerSettings(), None)
        while count and policy.scan_queues():
            self.deliveries += (claimed := policy.claim(count))
            count -= len(claimed)

    @precondition(lambda self: self.deliveries)
    @rule(index=INDEXES, outcome=st.sampled_from([Completed(), Deferred(0), Released(False)]))
    def store_outcome(self, index, outcome):
        delivery = self.deliveries.pop(index % len(self.deliveries))
        delivery.outcome = outcome
        assert not store_outcomes(self.db, [delivery]).retry_tasks

    @precondition(lambda self: self.costs)
    @rule(index=INDEXES, action=st.sampled_from([cancel_tasks, run_tasks, delete_tasks]))
    def apply_action(self, index, action):
        action(self.db, [list(self.costs)[index % len(self.costs)]])

    @rule(key=st.sampled_from(sorted(CAPACITIES)))
    def toggle_pause(self, key):
        (resume_limit if key in self.paused_keys else pause_limit)(self.db, key)
        self.paused_keys ^= {key}

    @invariant()
    def check_no_limit_is_exceeded(self):
        admitted_ids = self.select_ids("state IN ('pending', 'active')")
        for key, capacity in CAPACITIES.items():
            assert sum(self.costs[id].get(key, 0) for id in admitted_ids) <= capacity
        for id in self.select_ids("state = 'pending'"):
            assert self.paused_keys.isdisjoint(self.costs[id])

    def teardown(self):
        for key in list(self.paused_keys):
            self.toggle_pause(key)
        self.claim(20)
        while self.deliveries or self.sql("SELECT FROM {schema}.knocks WHERE due_at <= now()"):
            for delivery in self.deliveries:
                delivery.outcome = Completed()
            store_outcomes(self.db, self.deliveries)
            self.deliveries = []
            self.admit()
            self.check_no_limit_is_exceeded()
            self.claim(20)
        assert self.select_ids("finished_at IS NULL") == []
        assert list_nonempty_tables(self.sql, ADMISSION_TABLES) == []


def test_several_limits_with_costs_hold_in_any_sequence(app, sql):
    task = app.task(name="task")(lambda: None)
    run_state_machine_as_test(
        seed(1)(lambda: LimitStateMachine(app, task, sql)),
        settings=settings(
            max_examples=25,
            stateful_step_count=30,
            deadline=None,
            database=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        ),
    )


MAX_SIZE = 4
MAX_ATTEMPTS = 4


class ItemBatchStateMachine(RuleBasedStateMachine):
    """A batch has items of one group, within the size that each allows, and none is stranded."""

    def __init__(self, app, task, sql):
        super().__init__()
        self.app, self.db, self.task, self.sql = app, app.db, task, sql
        # The largest batch that each item may be in.
        self.max_sizes = {}
        self.leaders = []
        self.batches = []
        for table in ("tasks", *ADMISSION_TABLES):
            sql(f"DELETE FROM {{schema}}.{table}")

    @rule(group=st.sampled_from("ab"), count=st.sampled_from([1, 3, 9]))
    def enqueue(self, group, count):
        handles = self.app.enqueue_many([self.task.bind(group)] * count)
        self.max_sizes |= {handle.id: MAX_SIZE for handle in handles}

    @rule()
    def admit(self):
        process_admission_requests(self.db)

    @rule()
    def pass_max_wait(self):
        advance_time(self.db, HOUR + 1, schedules=False)

    @rule(count=st.integers(1, 3))
    def claim_leaders(self, count):
        self.admit()
        quota = QueueQuota("default", -MAX_INTEGER, 0, 0, MAX_INTEGER, count, count, 0)
        self.leaders += claim_ready_tasks(self.db, 1, [quota], None)

    @precondition(lambda self: self.leaders)
    @rule()
    def claim_items(self):
        leader = self.leaders.pop(0)
        key = find_batch_key(leader.admission_keys)
        items = claim_batch_items(self.db, 1, leader, key, BatchKey.parse(key).size) or [leader]
        assert {item.args for item in items} == {leader.args}
        assert len(items) <= min(self.max_sizes[item.id] for item in items)
        assert len(items) == 1 or all(item.attempt < MAX_ATTEMPTS for item in items)
        self.batches.append(items)

    @precondition(lambda self: self.leaders)
    @rule(outcome=st.sampled_from([Released(False), Failed(ERROR, 0, batch_size=1)]))
    def lose_leader(self, outcome):
        self.store_batch([self.leaders.pop()], outcome)

    @precondition(lambda self: self.batches)
    @rule(outcome=st.sampled_from([Completed(), Deferred(0), Released(True), Failed(ERROR, 0)]))
    def store_item_outcomes(self, outcome):
        self.store_batch(self.batches.pop(0), outcome)

    @precondition(lambda self: self.batches)
    @rule()
    def fail_batch(self):
        items = self.batches.pop(0)
        self.store_batch(items, Failed(ERROR, 0, batch_size=len(items)))
        self.max_sizes |= {item.id: max(len(items) // 2, 1) for item in items}

    def store_batch(self, items, outcome):
        for item in items:
            item.outcome = outcome
        assert not store_outcomes(self.db, items).retry_tasks

    @precondition(lambda self: self.max_sizes)
    @rule(index=INDEXES, action=st.sampled_from([cancel_tasks, run_tasks, delete_tasks]))
    def apply_action(self, index, action):
        id = list(self.max_sizes)[index % len(self.max_sizes)]
        if action(self.db, [id]).count and action is run_tasks:
            self.max_sizes[id] = MAX_SIZE

    @precondition(lambda self: self.max_sizes)
    @rule()
    def cancel_pending_leaders(self):
        rows = self.sql("SELECT id FROM {schema}.tasks WHERE state = 'pending'")
        cancel_tasks(self.db, [id for (id,) in rows])

    def teardown(self):
        self.claim_leaders(20)
        while self.leaders or self.batches or self.sql("SELECT FROM {schema}.knocks"):
            while self.leaders:
                self.claim_items()
            while self.batches:
                self.store_item_outcomes(Completed())
            self.pass_max_wait()
            self.claim_leaders(20)
        assert self.sql("SELECT id FROM {schema}.tasks WHERE finished_at IS NULL") == []
        assert list_nonempty_tables(self.sql, ADMISSION_TABLES) == []


@pytest.mark.parametrize("limit", [None, Limit("api", concurrency=2)])
def test_item_batches_keep_their_bounds_in_any_sequence(app, sql, limit):
    declare = app.batch_task(
        MAX_SIZE, HOUR, "{item}", name="task", max_attempts=MAX_ATTEMPTS, limit=limit
    )
    task = declare(lambda items: None)
    run_state_machine_as_test(
        seed(1)(lambda: ItemBatchStateMachine(app, task, sql)),
        settings=settings(
            max_examples=10,
            stateful_step_count=40,
            deadline=None,
            database=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        ),
    )
