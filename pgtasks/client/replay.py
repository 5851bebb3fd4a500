"""Workflow replay: a handler reruns from the start, and each keyed call reads its stored step."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn

import msgspec

from pgtasks.client.bulk import validate_calls
from pgtasks.client.checksums import (
    encode_argument_checksums,
    encode_order_checksums,
    find_changed_parameter,
    is_reordered,
    is_same_task,
)
from pgtasks.client.compensations import build_compensation_step, validate_compensation
from pgtasks.client.task import Call, Enqueuer, Task, decode_result
from pgtasks.codec import Codec
from pgtasks.db.statement import dump_json
from pgtasks.errors import ChildFailed, ReplayMismatch, TaskError, WorkflowError
from pgtasks.model.attempt import ChildResult, StoredStep
from pgtasks.model.control_flow import Suspend
from pgtasks.model.keys import encode_key, validate_key
from pgtasks.model.outcomes import NOT_STARTED, Released, Slept, Spawned, Waiting
from pgtasks.model.task import State

_decode_failure = msgspec.json.Decoder(tuple[str, TaskError | None]).decode

# Stores a step through the app's pool, or raises `OwnershipLost`.
type StepSaver = Callable[[str, StoredStep], Awaitable[None]]

# The key of the step whose function is running.
_enclosing_key: ContextVar[str | None] = ContextVar("pgtasks.enclosing_key", default=None)


def get_enclosing_key() -> str | None:
    """Return the key of the step whose function is running, if any."""
    return _enclosing_key.get()


class Replay:
    """The stored steps of one delivery, and the keys that the handler has used so far.

    `load_steps` returns the stored steps, or None while the database is unavailable.
    """

    def __init__(self, load_steps: Callable[[], dict[str, StoredStep] | None]) -> None:
        self._load_steps = load_steps
        self._stored_steps: dict[str, StoredStep] | None = None
        self._used_keys: set[str] = set()
        # The keys that each step's function has used.
        self._nested_keys: dict[str, list[str]] = {}
        self._patches: dict[str, bool] = {}
        # Recorded here so that the task suspends even if the handler catches `Suspend`.
        self.suspension: Slept | Spawned | Waiting | Released | None = None
        # Called with each key that `use_key` finds stored.
        self.on_stored_step: Callable[[str], None] | None = None

    def has_reached(self, key: str) -> bool:
        """Return whether the handler has used `key` in this delivery."""
        return key in self._used_keys

    def get_stored_steps(self) -> dict[str, StoredStep]:
        """Return the stored steps. The first call loads them, or releases the task in an outage."""
        if self._stored_steps is None:
            self._stored_steps = self._load_steps()
        if self._stored_steps is None:
            self.suspend(NOT_STARTED)
        return self._stored_steps

    def use_key(self, key: str, kind: str) -> StoredStep | None:
        """Mark `key` as used and return its stored step, if any.

        Raises `WorkflowError` if `key` was already used, and `ReplayMismatch` if it was stored with
        another `kind`.
        """
        if self.suspension:
            raise Suspend
        step = self.get_stored_steps().get(key)
        if key in self._used_keys:
            raise WorkflowError(f"the key {key!r} is used twice in one run: use a distinct key")
        self._used_keys.add(key)
        if (enclosing_key := _enclosing_key.get()) is not None:
            self._nested_keys.setdefault(enclosing_key, []).append(key)
        if step and step.kind != kind:
            raise create_mismatch_error(key, f"ctx.{step.kind}", f"ctx.{kind}")
        if step and self.on_stored_step:
            self.on_stored_step(key)
        return step

    @contextmanager
    def enter_step(self, key: str) -> Iterator[None]:
        """Surround the run of step `key`. If it raises, the handler may repeat the step."""
        try:
            with _enclosing_key.set(key):
                yield
        except BaseException:
            self._release_key(key)
            raise

    def record_step(self, key: str, step: StoredStep) -> None:
        """Keep a nested step that was just stored, to replay it if the enclosing step repeats."""
        if _enclosing_key.get() is not None:
            self.get_stored_steps()[key] = step

    def get_nested_keys(self, key: str) -> list[str] | None:
        """Return the keys that the function of the step `key` has used."""
        return self._nested_keys.get(key)

    async def add_compensation(
        self, key: str, call: Call[Any], app: Enqueuer, save_step: StepSaver
    ) -> None:
        """Store `call` as the compensation `key`, unless that is already stored."""
        key, [call] = validate_step_key(key), validate_calls([call], app)
        validate_compensation(key, call)
        if not self.use_key(key, "compensation"):
            with self.enter_step(key):
                await save_step(key, step := build_compensation_step(call, app))
            self.record_step(key, step)

    async def is_patched(self, key: str, save_step: StepSaver) -> bool:
        """Return the stored value of the patch `key`, or decide and store it."""
        if (key := validate_step_key(key)) in self._patches:
            return self._patches[key]
        if not (step := self.use_key(key, "patch")):
            step = StoredStep("patch", "", dump_json(not self._has_unreached_steps()))
            # Concurrent branches of an async handler may ask while the step is being stored.
            self._patches[key] = step.result == "true"
            try:
                await save_step(key, step)
            except BaseException:
                del self._patches[key]
                self._release_key(key)
                raise
        return self._patches.setdefault(key, step.result == "true")

    def _has_unreached_steps(self) -> bool:
        """Return whether an earlier delivery stored a step that this one has not replayed yet."""
        steps = self.get_stored_steps()
        nested_keys = {key for step in steps.values() for key in step.nested_keys or ()}
        last_key = next(reversed(steps), None)
        # A patch that later steps follow may have been removed from the handler's code.
        return any(
            steps[key].kind != "patch" or key == last_key
            for key in steps.keys() - self._used_keys - nested_keys - self._patches.keys()
        )

    def discard_step(self, key: str) -> None:
        """Allow the step `key` to run again, because its transaction has rolled back."""
        self.get_stored_steps().pop(key, None)
        self._release_key(key)

    def _release_key(self, key: str) -> None:
        self._used_keys.discard(key)
        for nested_key in self._nested_keys.pop(key, ()):
            self._release_key(nested_key)

    def sleep(self, key: str, delay: float) -> None:
        """Suspend the handler for `delay` seconds, unless the sleep `key` is already stored."""
        key = validate_step_key(key)
        if not self.use_key(key, "sleep"):
            self.suspend(Slept(key, delay))

    def children(
        self,
        key: str,
        kind: str,
        calls: Iterable[Call[Any]],
        app: Enqueuer,
        return_exceptions: bool,
    ) -> list[Any]:
        """Return the results of `calls`, or suspend the handler until all have finished."""
        key, calls = validate_step_key(key), validate_calls(calls, app)
        if any(call.connection is not None for call in calls):
            raise WorkflowError(
                f"a call for {key!r} carries a connection, but a child is created in the "
                "transaction that blocks its parent: remove the connection"
            )
        name = calls[0].name if kind == "child" else f"{len(calls)} calls"
        step = self.use_key(key, kind)
        if step and kind == "gather" and step.name != name:
            raise create_mismatch_error(key, step.name, name)
        if step and step.result:
            _validate_order(key, step.result, calls)
        stored = step.children if step else {}
        for index, child in stored.items():
            validate_child(key, index, child, calls[index])
        missing_indexes = [index for index in range(len(calls)) if index not in stored]
        if missing_indexes or not all(child.ending for child in stored.values()):
            params = app.build_insert_params([calls[index] for index in missing_indexes])
            children = dict(zip(missing_indexes, params, strict=True))
            checksums = {index: encode_argument_checksums(calls[index]) for index in children}
            self.suspend(
                Spawned(key, kind, name, children, encode_order_checksums(calls), checksums)
            )
        return [decode_child(call, stored[i], return_exceptions) for i, call in enumerate(calls)]

    def suspend(self, suspension: Slept | Spawned | Waiting | Released) -> NoReturn:
        """Exit the handler, with `suspension` as the outcome of the delivery."""
        self.suspension = suspension
        raise Suspend


def validate_step_key(key: str) -> str:
    """Return the stored form of `key`. Raise `InvalidOption` if it is invalid."""
    return encode_key(validate_key(key, "step key"))


def validate_step_function(function: Callable[..., Any], *, is_awaited: bool) -> None:
    """Raise `TypeError` unless a call of `function` returns a result that a step can store."""
    if not callable(function):
        raise TypeError(
            f"a step takes a function, not a {type(function).__name__}: write "
            "ctx.step(key, function, *args), without calling the function"
        )
    target = function.definition.function if isinstance(function, Task) else function
    for candidate in (target, type(target).__call__):
        if inspect.isgeneratorfunction(candidate) or inspect.isasyncgenfunction(candidate):
            raise TypeError(f"{_get_name(target)} is a generator: a step must return its result")
        if inspect.iscoroutinefunction(candidate) and not is_awaited:
            raise TypeError(f"{_get_name(target)} is async: use `await ctx.astep(...)`")


def _get_name(function: Callable[..., Any]) -> str:
    return getattr(function, "__qualname__", type(function).__name__)


def build_step(
    function: Callable[..., Any], codec: Codec, value: Any, nested_keys: list[str] | None
) -> StoredStep:
    """Return the step that stores `value` as the result of `function`."""
    result = codec.encode_result(value)
    return StoredStep("step", _get_name(function), result, nested_keys=nested_keys)


def get_step_codec(function: Callable[..., Any]) -> Codec:
    """Return the codec for the result of `function`, with the return annotation resolved."""
    if isinstance(function, Task):
        codec = function.definition.codec
    elif inspect.isfunction(function) and "<locals>" not in function.__qualname__:
        # Only functions that live as long as their module are cached.
        codec = _get_cached_codec(function)
    else:
        codec = Codec(function)
    codec.resolve_result_type()
    return codec


_get_cached_codec = functools.lru_cache(maxsize=1024)(Codec)


def _validate_order(key: str, checksums: str, calls: list[Call[Any]]) -> None:
    if is_reordered(checksums, calls):
        raise ReplayMismatch(
            f"the key {key!r} has the same calls as in an earlier run but in another order, which "
            "would mismatch their results: sort them, or build the list in a ctx.step"
        )


def validate_child(key: str, index: int, child: ChildResult, call: Call[Any]) -> None:
    """Raise `ReplayMismatch` unless `call` has the name and arguments of the stored `child`."""
    if not is_same_task(child, call):
        raise create_mismatch_error(key, child.name, call.name)
    if child.argument_checksums:
        _validate_arguments(key, index, child.argument_checksums, call)


def _validate_arguments(key: str, index: int, checksums: str, call: Call[Any]) -> None:
    if (parameter := find_changed_parameter(checksums, call)) is not None:
        raise ReplayMismatch(
            f"the key {key!r} had another value for the argument {parameter} of {call.name} "
            f"(call {index}) in an earlier run: compute the value in a ctx.step, or use a new key"
        )


def decode_child(call: Call[Any], child: ChildResult, return_exceptions: bool) -> Any:
    """Return the result of the finished `child`, or raise or return its `ChildFailed`."""
    if child.ending == State.COMPLETED:
        return decode_result(call.template.definition, child.result)
    reason, error = _decode_failure(child.failure or "")
    errors = [error] if error else []
    failure = ChildFailed(child.child_id, child.name, child.ending or "", reason, errors)
    if return_exceptions:
        return failure
    raise failure


def create_mismatch_error(key: str, previous: str, current: str) -> ReplayMismatch:
    """Return the error for a `key` that was stored as `previous` and is used as `current`."""
    return ReplayMismatch(
        f"the key {key!r} was {previous} in an earlier run and is {current} now: "
        "a handler must make the same calls each time, or use a new key"
    )
