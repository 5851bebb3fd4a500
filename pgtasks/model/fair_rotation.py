"""The order in which a limit admits the tasks of several fair groups: weighted round robin.

A round visits the groups in descending order, and gives each as many turns as its weight. A
fraction of a turn carries over by round number, so one cursor is the whole state.
"""

import heapq
import random
import zlib
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from functools import lru_cache

import msgspec

from pgtasks.model.admission import Candidate, LimitState, WaitQueue, get_limit_keys
from pgtasks.model.fairness import DEFAULT_WEIGHT, MIN_WEIGHT, get_fair_group

# A limit keeps a cursor for this many priorities.
_MAX_CURSORS = 16
_UNITS_PER_TURN = round(1 / MIN_WEIGHT)


class RotationCursor(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The last turn that was taken: number `turn_count` of `group` in round `round_number`."""

    round_number: int = 0
    group: str = ""
    turn_count: int = 0

    def get_first_round(self, group: str) -> int:
        """Return the round in which `group` is visited next."""
        return self.round_number + (group > self.group)

    def get_turn(self, group: str, weight: float, offset: int = 0) -> RotationCursor:
        """Return the cursor at the next turn of `group`, or `offset` of its turns later."""
        units = round(weight * _UNITS_PER_TURN)
        # Spreads the groups with one fractional weight over different rounds.
        phase = zlib.crc32(group.encode()) % _UNITS_PER_TURN

        def count_turns_before(round_number: int) -> int:
            return (round_number * units + phase) // _UNITS_PER_TURN

        first_round = self.get_first_round(group)
        taken_count = count_turns_before(first_round)
        if group == self.group:
            taken_count = min(taken_count + self.turn_count, count_turns_before(first_round + 1))
        turn_number = taken_count + offset + 1
        round_number = (turn_number * _UNITS_PER_TURN - phase - 1) // units
        return RotationCursor(round_number, group, turn_number - count_turns_before(round_number))


@lru_cache(maxsize=256)
def _decode_cursors(text: str | None) -> Mapping[int, RotationCursor]:
    return msgspec.json.decode(text or "{}", type=dict[int, RotationCursor])


def get_cursor(state: LimitState, rank: int) -> RotationCursor:
    """Return the cursor of the limit for the negated priority `rank`."""
    return _decode_cursors(state.fair_cursors).get(rank, RotationCursor())


def store_cursor(state: LimitState, rank: int, cursor: RotationCursor) -> None:
    """Set the cursor for `rank`, and drop the least recently set one if there are too many."""
    others = [item for item in _decode_cursors(state.fair_cursors).items() if item[0] != rank]
    cursors = dict([*others[1 - _MAX_CURSORS :], (rank, cursor)])
    state.fair_cursors = msgspec.json.encode(cursors).decode()


def divide_quota(
    cursor: RotationCursor, weights: Mapping[str, float], quota: int, *, is_complete: bool
) -> dict[str, int]:
    """Return how many of the next `quota` turns each group has. `weights` is in rotation order.

    Unless `weights` has every group, the turns end where those of an unlisted group may begin.
    """
    counts = dict.fromkeys(weights, 0)
    heap = [
        (cursor.get_turn(g, weights[g]).round_number, -i, g) for i, g in enumerate(sorted(weights))
    ]
    heapq.heapify(heap)
    for _ in range(quota):
        while heap and not is_complete and heap[0][0] > cursor.get_first_round(heap[0][2]):
            heapq.heappop(heap)
        if not heap:
            break
        _, index, group = heap[0]
        counts[group] += 1
        turn = cursor.get_turn(group, weights[group], counts[group])
        heapq.heapreplace(heap, (turn.round_number, index, group))
    # If no listed group has a turn in this round, the last one moves the cursor past them all.
    return {group: count for group, count in counts.items() if count} or {next(reversed(counts)): 1}


class FairOrder:
    """The order of one admission's `candidates`, and its effect on the cursors of their limits."""

    def __init__(
        self,
        states: Mapping[str, LimitState],
        wait_queues: list[WaitQueue],
        candidates: list[Candidate],
    ) -> None:
        self._states = states
        self._wait_queues = wait_queues
        self._candidates = sorted(candidates)
        groups: dict[tuple[str, int], set[str]] = defaultdict(set)
        keys_by_id = {}
        for candidate in self._candidates:
            source_key = wait_queues[candidate.wait_queue_index].key
            keys = dict.fromkeys([source_key, *get_limit_keys(candidate.admission_keys)])
            keys_by_id[candidate.id] = [key for key in keys if key in states]
            for key in keys:
                groups[key, candidate.negated_priority].add(get_fair_group(candidate.fair_key))
        # Each candidate's limits that several groups share. The most widely shared one is first.
        self._shared_keys: dict[int, list[str]] = {}
        for candidate in self._candidates:
            counts = {
                k: len(groups[k, candidate.negated_priority]) for k in keys_by_id[candidate.id]
            }
            if shared_keys := [key for key in counts if counts[key] > 1]:
                self._shared_keys[candidate.id] = sorted(shared_keys, key=lambda k: -counts[k])

    def sort_candidates(
        self, weights: Mapping[str, float], partial_keys: Container[str]
    ) -> list[Candidate]:
        """Return the candidates by priority and id, with those of a shared limit in rotation.

        `partial_keys` are the limits whose wait queues are read a part at a time. One cursor for
        all parts could skip a group in every round, so those start at a group drawn by weight.
        """
        indexes: dict[tuple[str, int], list[int]] = defaultdict(list)
        for index, candidate in enumerate(self._candidates):
            if keys := self._shared_keys.get(candidate.id):
                indexes[keys[0], candidate.negated_priority].append(index)
        ordered = list(self._candidates)
        for (key, rank), members in indexes.items():
            by_group: dict[str, list[Candidate]] = defaultdict(list)
            for index in members:
                by_group[get_fair_group(ordered[index].fair_key)].append(ordered[index])
            groups = sorted(by_group, reverse=True)
            group_weights = [weights.get(group, DEFAULT_WEIGHT) for group in groups]
            cursor = get_cursor(self._states[key], rank)
            if key in partial_keys:
                # The seed changes only with an admission, so a refused task stays first.
                [first_group] = random.Random(repr(cursor)).choices(groups, group_weights)
                cursor = RotationCursor(cursor.round_number, first_group)
            turns = sorted(
                (cursor.get_turn(group, weight, offset).round_number, position, candidate)
                for position, (group, weight) in enumerate(zip(groups, group_weights, strict=True))
                for offset, candidate in enumerate(by_group[group])
            )
            for index, (_, _, candidate) in zip(members, turns, strict=True):
                ordered[index] = candidate
        return ordered

    def advance_cursors(self, weights: Mapping[str, float], admitted: Iterable[Candidate]) -> None:
        """Take a turn for each of `admitted`, where it waited and at its shared limits."""
        cursors: dict[tuple[str, int], RotationCursor] = {}
        for candidate in admitted:
            group, rank = get_fair_group(candidate.fair_key), candidate.negated_priority
            source_key = self._wait_queues[candidate.wait_queue_index].key
            for key in {source_key, *self._shared_keys.get(candidate.id, ())}:
                cursor = cursors.get((key, rank)) or get_cursor(self._states[key], rank)
                cursors[key, rank] = cursor.get_turn(group, weights.get(group, DEFAULT_WEIGHT))
        for (key, rank), cursor in cursors.items():
            store_cursor(self._states[key], rank, cursor)
