"""Replay of started children, and of waits for children and signals."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any

from pgtasks.client.bulk import validate_calls
from pgtasks.client.checksums import encode_argument_checksums
from pgtasks.client.replay import (
    Replay,
    create_mismatch_error,
    decode_child,
    validate_child,
    validate_step_key,
)
from pgtasks.client.task import Call, Enqueuer, Handle
from pgtasks.codec import decode_json
from pgtasks.errors import InvalidOption, WaitTimeout, WorkflowError
from pgtasks.model.attempt import ChildResult
from pgtasks.model.outcomes import Spawned, Waiting, WaitTarget
from pgtasks.model.signals import Signal
from pgtasks.validation import Duration, convert_to_seconds, validate_aware_datetime

type Timeout = Duration | datetime | None


class Waits:
    """The children that one delivery has started, and its waits for them and for signals."""

    def __init__(self, replay: Replay, app: Enqueuer) -> None:
        self._replay = replay
        self._app = app
        # By the id in each child's handle: its step key, its call, and its state at the load.
        self._children: dict[int, tuple[str, Call[Any], ChildResult | None]] = {}

    def replay_child[T](self, key: str, call: Call[T]) -> Handle[T] | None:
        """Return the handle of the child stored under `key`, or None if it must be started."""
        validate_calls([call], self._app)
        if call.connection is not None:
            raise WorkflowError(
                f"the call for {key!r} carries a connection, but a child is created in the "
                "transaction that stores its step: remove the connection"
            )
        step = self._replay.use_key(key, "start_child")
        if not (step and (child := step.children.get(0))):
            return None
        validate_child(key, 0, child, call)
        id, created = decode_json(step.result or "")
        return self.record_child(key, call, id, created, child)

    def build_child(self, key: str, call: Call[Any]) -> Spawned:
        """Return the step and the row that `start_child` inserts."""
        [params] = self._app.build_insert_params([call])
        checksums = {0: encode_argument_checksums(call)}
        return Spawned(key, "start_child", call.name, {0: params}, None, checksums)

    def record_child[T](
        self, key: str, call: Call[T], id: int, created: bool, child: ChildResult | None = None
    ) -> Handle[T]:
        """Make the child `id` available to later waits, and return its handle."""
        self._children[id] = key, call, child
        return Handle(self._app, call.template.definition, id, created)

    def wait_for_all(
        self, key: str, handles: Iterable[Handle[Any]], return_exceptions: bool
    ) -> list[Any]:
        """Return the results of the children, or suspend the handler until all have finished."""
        key = validate_step_key(key)
        children = [self._get_child(key, handle) for handle in convert_to_list(handles, "handles")]
        step = self._replay.use_key(key, "wait_for_all")
        finished = [(call, child) for _, call, child in children if child and child.ending]
        if children and (not step or len(finished) < len(children)):
            keys = [child_key for child_key, _, _ in children]
            name = f"{len(children)} children"
            self._replay.suspend(Spawned(key, "wait_for_all", name, {}, awaited_keys=keys))
        return [decode_child(call, child, return_exceptions) for call, child in finished]

    def wait_for_any(
        self, key: str, kind: str, sources: Iterable[Handle[Any] | Signal[Any]], timeout: Timeout
    ) -> tuple[int, Any]:
        """Return the index and value of the stored source, or suspend the handler."""
        key, items = validate_step_key(key), validate_sources(sources)
        delay, until = convert_timeout(timeout)
        targets = [
            WaitTarget(index, signal=item.name)
            if isinstance(item, Signal)
            else WaitTarget(index, child=self._get_child(key, item)[0])
            for index, item in enumerate(items)
        ]
        step = self._replay.use_key(key, kind)
        if not (step and step.result):
            self._replay.suspend(Waiting(key, kind, targets, delay, until))
        index_text, _, value = step.result[1:-1].partition(",")
        if not index_text:
            raise WaitTimeout(key)
        index = int(index_text)
        target = targets[index] if index < len(targets) else WaitTarget(index)
        stored = WaitTarget(index, step.name) if value else WaitTarget(index, child=step.name)
        if target != stored:
            raise create_mismatch_error(key, stored.description, target.description)
        if isinstance(item := items[index], Signal):
            return index, item.decode(value)
        child_key, call, child = self._get_child(key, item)
        if not (child and child.ending):
            # The chosen child had failed, and was revived with its parent. The step is unchanged.
            self._replay.suspend(Spawned(key, kind, step.name, {}, step.result, {}, [child_key]))
        return index, decode_child(call, child, False)

    def _get_child(self, key: str, handle: object) -> tuple[str, Call[Any], ChildResult | None]:
        if not isinstance(handle, Handle) or handle.id not in self._children:
            raise WorkflowError(
                f"{key!r} cannot wait for {handle!r:.80}: pass a handle that ctx.start_child has "
                "returned in this handler"
            )
        return self._children[handle.id]


def convert_to_list[T](items: Iterable[T], name: str) -> list[T]:
    """Return `items` as a list. A set is refused, because its order differs between deliveries."""
    if isinstance(items, str | set | frozenset) or not isinstance(items, Iterable):
        raise InvalidOption(f"{name} must be a list, not {items!r:.80}")
    return list(items)


def validate_sources[T](sources: Iterable[T]) -> list[T]:
    """Return `sources` as a list. Raises `InvalidOption` if it is empty."""
    if not (items := convert_to_list(sources, "sources")):
        raise InvalidOption("sources is empty: pass at least one handle or signal")
    return items


def convert_timeout(timeout: Timeout) -> tuple[float | None, float | None]:
    """Return `timeout` as a pair of seconds from now and a Unix time. At most one is set."""
    if isinstance(timeout, datetime):
        return None, validate_aware_datetime(timeout, "timeout").timestamp()
    return None if timeout is None else convert_to_seconds(timeout, "timeout"), None
