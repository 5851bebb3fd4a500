"""Admission at limits. The rows that it reads and writes do not depend on a limit's values."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping

import msgspec

from pgtasks.dao.flow_control import limit_states, wait_queues
from pgtasks.dao.flow_control.fair_admission import plan_fair_admission, select_fair_candidates
from pgtasks.dao.flow_control.limit_states import HolderId
from pgtasks.dao.flow_control.overrides import delete_unused_overrides
from pgtasks.dao.flow_control.requests import Request, schedule_requests, try_lock_keys
from pgtasks.dao.flow_control.wait_queues import MAX_WAIT_QUEUES, WAITS_FOR_LIMIT, get_target
from pgtasks.dao.fragments import NOW, notify_workers
from pgtasks.db.statement import MAX_BATCH_ROWS, SCHEMA, QueryExecutor, Statement
from pgtasks.model.admission import (
    MIN_LOOKAHEAD,
    POLL_INTERVAL,
    RETRY_DELAY,
    AdmissionPlan,
    Candidate,
    Holder,
    LimitState,
    LimitUsage,
    WaitQueue,
    get_limit_keys,
    plan_admission,
    update_limit_values,
)

# Each admission checks this many of a limit's oldest holders, beside those that requests name.
_HOLDER_SAMPLE_SIZE = 8
_MIN_QUOTA = 4
_MAX_QUOTA = 2000

_SELECT_OPTIONS = Statement(t"""
    SELECT id, gates, options FROM {SCHEMA}.tasks WHERE id = ANY($ids::bigint[])
""")

_ADMIT_TASKS = Statement(t"""
    WITH admitted AS (
        UPDATE {SCHEMA}.tasks
        SET state = 'pending', waits_for = NULL, run_at = {NOW}, updated_at = {NOW}
        WHERE ctid = ANY(ARRAY(
            SELECT ctid FROM {SCHEMA}.tasks
            WHERE id = ANY($ids::bigint[]) AND state::text = 'blocked'
                AND coalesce({WAITS_FOR_LIMIT}, false)
            FOR UPDATE SKIP LOCKED
        ))
        RETURNING id, queue
    )
    SELECT queue, array_agg(id), {notify_workers(t"queue")} FROM admitted GROUP BY queue
""")


class LimitAdmission:
    """One admission, in a transaction that has locked the keys of its requests.

    Before it changes a task, it adds the task's limit key to `keys_by_id`. With `only_ids`, it
    treats all other tasks as locked.
    """

    def __init__(
        self, tx: QueryExecutor, keys_by_id: dict[int, str], only_ids: set[int] | None = None
    ) -> None:
        self._tx = tx
        self._keys_by_id = keys_by_id
        self._only_ids = only_ids
        self._now, self._slot_count = limit_states.select_time_and_slots(tx)
        self._limits: dict[str, LimitUsage] = {}
        self._stored_states: dict[str, LimitState] = {}
        self._started_holders: list[HolderId] = []
        # The wait queues that were listed, for the limits that have more than one listing holds.
        self._partial_listings: dict[str, list[str]] = {}

    def run(self, requests: list[Request]) -> set[str]:
        """blocked -> pending, or blocked on another limit. Return the admitted tasks' queues."""
        requested = self._load_limits({request.key for request in requests})
        newest_ids: dict[str, int] = {}
        for request in requests:
            if request.has_options or request.task_id is None:
                requested[request.key].state.sole_wait_queue = None
                newest_ids[request.key] = max(newest_ids.get(request.key, 0), request.task_id or 0)
        self._update_values(newest_ids.items())
        self._check_first_holders(requested)
        self._check_holders_by_id(
            [
                (r.key, r.task_id)
                for r in requests
                if r.task_id and requested[r.key].has_unread_holders
            ]
        )
        quotas = self._assign_quotas(self._choose_wait_queues(requested))
        candidates = wait_queues.select_candidates(self._tx, quotas)
        if has_fair_keys := any(candidate.fair_key is not None for candidate in candidates):
            candidates = select_fair_candidates(self._tx, self._limits, quotas, candidates)
        self._load_other_limits(quotas, candidates)
        for limit in requested.values():
            limit.state.is_congested = False
        if has_fair_keys:
            plan = plan_fair_admission(
                self._tx, self._limits, quotas, candidates, self._partial_listings, self._now
            )
        else:
            plan = plan_admission(self._limits, quotas, sorted(candidates), self._now)
        queues = self._apply_plan(plan)
        changed_keys = set(plan.source_keys.values())
        for key, limit in self._limits.items():
            if key in requested:
                self._finish_requested_limit(limit, has_progress=key in changed_keys)
            else:
                # Tasks with the same limits as an admitted one may be blocked on this key.
                limit.needs_request = limit.admitted_count > 0
        self._save_limits()
        return queues

    def _load_limits(self, keys: set[str]) -> dict[str, LimitUsage]:
        states = limit_states.select_states(self._tx, keys)
        overrides = limit_states.select_overrides(self._tx, keys)
        self._stored_states |= states
        limits = {}
        for key in keys:
            state = msgspec.structs.replace(states[key]) if key in states else LimitState(key)
            limits[key] = LimitUsage(state, overrides.get(key), self._now)
        self._limits |= limits
        return limits

    def _load_other_limits(self, quotas: list[WaitQueue], candidates: list[Candidate]) -> None:
        """Lock and read the other limits of `candidates`, and check their earlier admissions."""
        pairs = []
        for candidate in candidates:
            if candidate.admission_keys:
                pairs += [(key, candidate.id) for key in get_limit_keys(candidate.admission_keys)]
            else:
                pairs.append((quotas[candidate.wait_queue_index].key, candidate.id))
        other_keys = try_lock_keys(self._tx, {key for key, _ in pairs} - self._limits.keys())
        other_limits = self._load_limits(other_keys) if other_keys else {}
        pairs = [pair for pair in pairs if pair[0] in self._limits]
        self._update_values(pairs)
        self._check_first_holders(other_limits)
        self._check_holders_by_id(
            [pair for pair in pairs if self._limits[pair[0]].has_unread_holders]
        )

    def _update_values(self, pairs: Iterable[tuple[str, int]]) -> None:
        """Read the values of each key from its newest task in `pairs`, if that is new."""
        newer = sorted(
            pair for pair in pairs if pair[1] > self._limits[pair[0]].state.values_task_id
        )
        ids = set(dict(newer).values())
        for id, keys, options in self._tx.run(_SELECT_OPTIONS, ids=list(ids)) if ids else ():
            update_limit_values(self._limits, id, keys, options)

    def _check_first_holders(self, limits: Mapping[str, LimitUsage]) -> None:
        """Check a sample of each limit's holders, and more if the sample shows a need."""
        sample = limit_states.check_first_holders(self._tx, list(limits), _HOLDER_SAMPLE_SIZE)
        self._check_holders(sample)
        counts = Counter([holder.key for holder in sample])
        large = {key: limits[key] for key, count in counts.items() if count == _HOLDER_SAMPLE_SIZE}
        for key, limit in limits.items():
            if key in large:
                limit.has_unread_holders = True
            else:
                limit.recount_holders()
        # A claim requests no admission, so the sample grows for as long as it finds only changes.
        size = _HOLDER_SAMPLE_SIZE
        while keys := [key for key, limit in large.items() if limit.changed_count >= size]:
            size *= 2
            self._check_holders(limit_states.check_first_holders(self._tx, keys, size, False))
        scanned_keys = [
            key
            for key, limit in large.items()
            if limit.is_paused or (limit.is_check_due and limit.changed_count)
        ]
        self._check_holders(limit_states.check_first_holders(self._tx, scanned_keys, None, False))
        self._check_holders(
            limit_states.check_first_holders(self._tx, list(large), _HOLDER_SAMPLE_SIZE, True)
        )

    def _check_holders_by_id(self, holder_ids: list[HolderId]) -> None:
        self._check_holders(limit_states.check_holders_by_id(self._tx, set(holder_ids)))

    def _check_holders(self, holders: list[Holder]) -> None:
        for holder in holders:
            if self._limits[holder.key].check_holder(holder):
                self._started_holders.append((holder.key, holder.id))

    def _choose_wait_queues(self, limits: Mapping[str, LimitUsage]) -> dict[str, list[str]]:
        """Return the wait queues that each limit admits from.

        Pending holders lose their admission if the limit is paused, or if their target is
        unserviceable while a serviceable one has blocked tasks.
        """
        chosen: dict[str, list[str]] = {}
        cursors: dict[str, str] = {}
        revoked: dict[int, str] = {}
        for key, limit in limits.items():
            pending, cached = limit.pending_holders, limit.state.sole_wait_queue
            if limit.is_paused:
                revoked |= {holder.id: key for holder in pending}
            elif cached and not (pending and {h.target for h in pending} - {get_target(cached)}):
                chosen[key] = [cached]
            elif pending or limit.get_available_capacity() > 0:
                cursors[key] = limit.state.wait_queue_cursor
        listings, targets = wait_queues.select_wait_queues(self._tx, cursors), {}
        for key, cursor in cursors.items():
            limit = limits[key]
            chosen[key] = names = listings[key]
            if cursor or len(names) == MAX_WAIT_QUEUES:
                self._partial_listings[key] = names
            competing = {*map(get_target, names), *(h.target for h in limit.pending_holders)}
            if names and len(competing) > 1:
                targets[key] = {target for target in competing if target}
                limit.request_check(POLL_INTERVAL)
            is_sole = len(names) == len(competing) == 1 and not cursor
            limit.state.sole_wait_queue = names[0] if is_sole else None
        serviceable = wait_queues.select_serviceable_targets(
            self._tx, set().union(*targets.values())
        )
        for key in targets:
            if names := [name for name in chosen[key] if get_target(name) in serviceable]:
                chosen[key], pending = names, limits[key].pending_holders
                revoked |= {h.id: key for h in pending if h.target not in serviceable}
        revoked_ids = wait_queues.revoke_admission(self._tx, self._select_changes(revoked, revoked))
        for id in revoked.keys() - revoked_ids:
            limits[revoked[id]].request_check(RETRY_DELAY)
        return chosen

    def _assign_quotas(self, names_by_key: Mapping[str, list[str]]) -> list[WaitQueue]:
        """Return how many tasks to read from each wait queue of the limits that have capacity."""
        quotas = []
        for key, names in names_by_key.items():
            limit = self._limits[key]
            if names and (capacity := limit.get_available_capacity()) > 0:
                # The lookahead doubles while workers keep up, so that it does not slow them down.
                limit.lookahead = max(MIN_LOOKAHEAD, 2 * self._slot_count)
                limit.lookahead += 2 * limit.changed_count
                total = int(min(capacity, max(limit.lookahead - limit.state.unstarted_count, 1)))
                quota = min(total, max(2 * total // len(names), _MIN_QUOTA))
                quotas += [WaitQueue(key, name, quota) for name in names]
        if sum(wait_queue.quota for wait_queue in quotas) > _MAX_QUOTA:
            max_quota = min(max(MAX_BATCH_ROWS // len(quotas), _MIN_QUOTA), _MAX_QUOTA)
            for wait_queue in quotas:
                wait_queue.quota = min(wait_queue.quota, max_quota)
        return quotas

    def _select_changes[T](self, changes: dict[int, T], keys: dict[int, str]) -> dict[int, T]:
        """Record the tasks in `keys`, and return the `changes` that this admission may make."""
        self._keys_by_id |= keys
        if self._only_ids is None:
            return changes
        return {id: change for id, change in changes.items() if id in self._only_ids}

    def _apply_plan(self, plan: AdmissionPlan) -> set[str]:
        """Update the tasks. A locked task keeps its capacity from others, and is retried."""
        tx, ids = self._tx, list(self._select_changes(plan.admitted, plan.source_keys))
        rows = tx.run(_ADMIT_TASKS, ids=ids, notify=tx.notify) if ids else []
        admitted_ids = {id for _, queue_ids, _ in rows for id in queue_ids}
        moved_ids = wait_queues.move_blocked_tasks(tx, self._select_changes(plan.moved, {}))
        for id in plan.source_keys.keys() - admitted_ids - moved_ids:
            source = self._limits[plan.source_keys.pop(id)]
            source.needs_request = False
            source.request_check(RETRY_DELAY)
            for limit, cost in plan.admitted.pop(id, ()):
                limit.add_cost(cost, -1)
        holders = [
            (limit.state.key, id, cost)
            for id, costs in plan.admitted.items()
            for limit, cost in costs
        ]
        limit_states.mark_holders_started(tx, self._started_holders)
        limit_states.delete_holders(tx, plan.released)
        limit_states.insert_holders(tx, holders, self._now)
        return {queue for queue, _, _ in rows}

    def _finish_requested_limit(self, limit: LimitUsage, *, has_progress: bool) -> None:
        """Decide whether `limit` is congested, and whether it needs another admission."""
        state = limit.state
        was_refusing = state.is_congested
        state.is_congested |= limit.get_available_capacity() <= 0
        if (names := self._partial_listings.get(state.key)) is not None:
            # The cursor stays at a costly task, so that it is not starved.
            if has_progress or not (was_refusing or limit.is_closed):
                is_last = len(names) < MAX_WAIT_QUEUES
                is_starving = was_refusing and limit.get_available_capacity() > 0
                if not is_starving:
                    state.wait_queue_cursor = "" if is_last else names[-1]
                limit.needs_request |= has_progress or is_last
            if not state.is_congested:
                limit.request_check(POLL_INTERVAL)
        limit.needs_request &= not state.is_congested
        # Holders whose tasks were deleted without a request are found one sample at a time.
        if limit.has_unread_holders and limit.missing_count:
            limit.request_check(RETRY_DELAY)

    def _save_limits(self) -> None:
        states, unused_keys, requests = [], [], list[tuple[str, float]]()
        for key, limit in self._limits.items():
            if limit.needs_request:
                requests.append((key, 0))
            if (check_at := limit.schedule_check()) is not None:
                requests.append((key, check_at - self._now))
            if limit.is_unused():
                unused_keys.append(key)
            elif limit.state != self._stored_states.get(key):
                states.append(limit.state)
        limit_states.save_states(self._tx, states, unused_keys)
        schedule_requests(self._tx, requests)
        delete_unused_overrides(self._tx, _list_expired_pauses(self._limits.values()))


def _list_expired_pauses(limits: Collection[LimitUsage]) -> list[str]:
    return [
        limit.state.key
        for limit in limits
        if (override := limit.override)
        and not (limit.is_paused or override.concurrency or override.rate or override.per)
    ]
