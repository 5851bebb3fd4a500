"""Task options: their declarations, validation and stored form."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from dataclasses import asdict, dataclass
from datetime import datetime, timedelta
from enum import Enum, auto
from typing import Annotated, Any, TypedDict
lazy import difflib

import msgspec

from pgtasks.codec import decode_json, encode_json
from pgtasks.errors import InvalidOption
from pgtasks.model.backoff import DEFAULT_BACKOFF, DEFAULT_DEFER_BACKOFF, Backoff
from pgtasks.model.keys import validate_key
from pgtasks.validation import (
    MAX_INTEGER,
    Duration,
    convert_to_seconds,
    validate_aware_datetime,
    validate_integer,
    validate_queue_name,
)

MAX_METADATA_BYTES = 64 * 1024
_OPTIONS_REQUIRING_UNIQUE = ("unique_ttl", "throttle", "debounce", "debounce_max_wait")

BackoffFunction = Callable[[Any, BaseException], Duration | None]
Validator = Callable[[Any, str], Any]


def _allow_none(validate: Validator) -> Validator:
    return lambda value, field_name: None if value is None else validate(value, field_name)


def _require_instance(cls: type, example: str) -> Validator:
    def validate(value: object, field_name: str) -> object:
        if not isinstance(value, cls):
            raise InvalidOption(f"{field_name} must be like {example}, not {value!r:.80}")
        return value

    return validate


def _validate_unique(value: object, field_name: str) -> bool | str:
    return value if isinstance(value, bool) else validate_key(value, f"{field_name}, unless True,")


def _validate_deadline(value: object, field_name: str) -> datetime | float:
    """Return an aware datetime, or the seconds from the enqueue."""
    if isinstance(value, timedelta):
        return convert_to_seconds(value, field_name, positive=True)
    # A number is refused, because it may be meant as a Unix time.
    if not isinstance(value, datetime):
        raise InvalidOption(
            f"{field_name} must be a datetime with a time zone, or a timedelta from the enqueue, "
            f"not {value!r:.80}"
        )
    return validate_aware_datetime(value, field_name)


def _validate_dead_letter(value: Any, field_name: str) -> Any:
    if not hasattr(value, "to_dead_letter_target"):
        raise InvalidOption(f"{field_name} must be a task made with @app.task, not {value!r:.80}")
    return value.to_dead_letter_target()


def _validate_metadata(value: object, field_name: str) -> Any:
    if not isinstance(value, Mapping):
        raise InvalidOption(f"{field_name} must be a dict, not {value!r:.80}")
    return decode_json(encode_json(dict(value), field_name, MAX_METADATA_BYTES))


_PRIORITY = functools.partial(validate_integer, minimum=-MAX_INTEGER)
_COUNT = _allow_none(functools.partial(validate_integer, minimum=0))
_POSITIVE_COUNT = _allow_none(validate_integer)
_SECONDS = _allow_none(convert_to_seconds)
_PERIOD = _allow_none(functools.partial(convert_to_seconds, positive=True))
_DATETIME = _allow_none(validate_aware_datetime)
_DEADLINE = _allow_none(_validate_deadline)
_UNIQUE = _allow_none(_validate_unique)
_KEY = _allow_none(validate_key)
_DEAD_LETTER = _allow_none(_validate_dead_letter)
_METADATA = _allow_none(_validate_metadata)
_BACKOFF = _require_instance(Backoff, "Exponential(1, cap=60); only @app.task takes a function")


def _validate_cost(cost: object) -> int | str:
    if isinstance(cost, str) and "{" in cost:
        return str.__str__(cost)
    if isinstance(cost, str):
        raise InvalidOption(
            f"Limit.cost must be an integer or a template such as '{{tokens}}', not {cost!r:.80}"
        )
    return validate_integer(cost, "Limit.cost")


@dataclass(frozen=True, init=False)
class Limit:
    """A concurrency limit, a rate limit or both, shared by all tasks with the same `key`.

    Args:
        key: The limit's name. On `@app.task` it is a template, such as "api:{customer_id}".
        concurrency: The maximum number of tasks that run at once, across all workers.
        rate: The maximum number of starts in any window of `per` seconds.
        per: The window of `rate`, in seconds or as a timedelta.
        cost: What one task counts against `concurrency` and `rate`: a positive integer, or a
            template that gives one, such as "{tokens}".

    Raises:
        InvalidOption: A value is out of range, both `concurrency` and `rate` are None, `per` is
            set without `rate`, or `cost` exceeds one of them.
    """

    key: str
    concurrency: int | None
    rate: int | None
    per: float
    cost: int | str = 1

    def __init__(
        self,
        key: str,
        concurrency: int | None = None,
        rate: int | None = None,
        per: Duration = 1,
        cost: int | str = 1,
    ) -> None:
        if concurrency is None and rate is None:
            raise InvalidOption(f"Limit({key!r}) limits nothing: pass concurrency, rate or both")
        if rate is None and convert_to_seconds(per, "Limit.per") != 1:
            raise InvalidOption(f"Limit({key!r}) has per={per!r} but no rate: pass rate as well")
        self.__dict__.update(
            key=validate_key(key, "Limit.key"),
            concurrency=_POSITIVE_COUNT(concurrency, "Limit.concurrency"),
            rate=_POSITIVE_COUNT(rate, "Limit.rate"),
            per=convert_to_seconds(per, "Limit.per", positive=True),
            cost=_validate_cost(cost),
        )
        if isinstance(self.cost, int) and (message := self.describe_excess_cost(self.cost)):
            raise InvalidOption(message)

    def describe_excess_cost(self, cost: int) -> str | None:
        """Return an error message if this limit can never admit a task of `cost`, or else None."""
        for name, capacity in (("concurrency", self.concurrency), ("rate", self.rate)):
            if capacity is not None and cost > capacity:
                return (
                    f"a cost of {cost} exceeds {name}={capacity} of Limit({self.key!r}), so the "
                    f"task could never start: lower the cost, or raise {name}"
                )
        return None


@dataclass(frozen=True, init=False)
class Retention:
    """How long finished tasks are kept before they are pruned. None removes a bound.

    Args:
        completed: The lifetime of a completed task, in seconds or as a timedelta.
        archived: The lifetime of an archived or cancelled task.
        max_completed: The maximum number of completed tasks in each queue.
        max_archived: The maximum number of archived and cancelled tasks in each queue.

    Raises:
        InvalidOption: A value is negative or has the wrong type.
    """

    completed: float | None
    archived: float | None
    max_completed: int | None
    max_archived: int | None

    def __init__(
        self,
        completed: Duration | None = timedelta(hours=24),
        archived: Duration | None = timedelta(days=90),
        max_completed: int | None = None,
        max_archived: int | None = None,
    ) -> None:
        self.__dict__.update(
            completed=_SECONDS(completed, "Retention.completed"),
            archived=_SECONDS(archived, "Retention.archived"),
            max_completed=_COUNT(max_completed, "max_completed"),
            max_archived=_COUNT(max_archived, "max_archived"),
        )


class DeadLetterTarget(msgspec.Struct, frozen=True, array_like=True):
    """The data needed to enqueue a dead letter from a process that lacks its handler."""

    name: str
    parameter: str
    queue: str


class SharedOptions(TypedDict, total=False):
    """The input type of each field of `Options`, except `backoff`."""

    queue: str
    priority: int
    run_at: datetime | None
    delay: Duration | None
    max_attempts: int | None
    timeout: Duration | None
    stall_timeout: Duration | None
    start_timeout: Duration | None
    deadline: datetime | timedelta | None
    defer_backoff: Backoff
    max_defers: int | None
    unique: bool | str | None
    unique_ttl: Duration | None
    throttle: Duration | None
    debounce: Duration | None
    debounce_max_wait: Duration | None
    lane: str | None
    fair_key: str | None
    limit: Limit | Sequence[Limit] | None
    dead_letter: Any
    retention: Duration | None
    metadata: Mapping[str, Any] | None


class CallOptions(SharedOptions, total=False):
    """The options that `using()` accepts."""

    backoff: Backoff


class DeclaredOptions(SharedOptions, total=False):
    """The options that `@app.task` accepts, where `backoff` may be a function."""

    backoff: Backoff | BackoffFunction
    retry_on: type[BaseException] | Collection[type[BaseException]] | None


class Storage(Enum):
    """Where a task's row stores an option."""

    # In the `options` column, so that a process without the handler can rescue or archive the task.
    JSON = auto()
    # In other columns. A call by name also keeps it in `options` until a worker resolves the call.
    RESOLVED = auto()
    # Only in the column of the same name.
    COLUMN = auto()


@dataclass(frozen=True)
class Option:
    """The declaration of an option. `updatable` means that `inspector.update` accepts it."""

    validate: Validator
    storage: Storage = Storage.JSON
    updatable: bool = True


def _validate_limits(value: Any, field_name: str) -> Limit | tuple[Limit, ...] | None:
    limits = tuple(value) if isinstance(value, list | tuple) else (value,)
    validate = _require_instance(Limit, "Limit('a key', concurrency=3), or a list of limits")
    keys = [validate(limit, field_name).key for limit in limits]
    for key in (key for index, key in enumerate(keys) if key in keys[:index]):
        raise InvalidOption(
            f"{field_name} has the key {key!r} twice: pass concurrency and rate to one Limit, "
            "or give each Limit its own key"
        )
    return limits if len(limits) > 1 else next(iter(limits), None)


_LIMIT = _allow_none(_validate_limits)


class Options(msgspec.Struct, frozen=True):
    """Validated options, with defaults. Each field is the single declaration of an option.

    To add an option, add a field here and its input type to `SharedOptions`, which type checkers
    cannot derive.
    """

    queue: Annotated[str, Option(validate_queue_name, Storage.RESOLVED)] = "default"
    priority: Annotated[int, Option(_PRIORITY, Storage.RESOLVED)] = 0
    run_at: Annotated[datetime | None, Option(_DATETIME, Storage.COLUMN)] = None
    delay: Annotated[float | None, Option(_SECONDS, Storage.RESOLVED)] = None
    max_attempts: Annotated[int | None, Option(_POSITIVE_COUNT, Storage.RESOLVED)] = 20
    backoff: Annotated[Backoff | None, Option(_BACKOFF)] = None
    timeout: Annotated[float | None, Option(_PERIOD)] = 1800.0
    stall_timeout: Annotated[float | None, Option(_PERIOD)] = None
    start_timeout: Annotated[float | None, Option(_PERIOD)] = None
    deadline: Annotated[datetime | float | None, Option(_DEADLINE, Storage.COLUMN)] = None
    defer_backoff: Annotated[Backoff, Option(_BACKOFF)] = DEFAULT_DEFER_BACKOFF
    max_defers: Annotated[int | None, Option(_COUNT)] = None
    unique: Annotated[bool | str | None, Option(_UNIQUE, Storage.RESOLVED, updatable=False)] = None
    unique_ttl: Annotated[float | None, Option(_PERIOD, Storage.RESOLVED, updatable=False)] = None
    throttle: Annotated[float | None, Option(_PERIOD, Storage.RESOLVED, updatable=False)] = None
    debounce: Annotated[float | None, Option(_PERIOD, Storage.RESOLVED, updatable=False)] = None
    debounce_max_wait: Annotated[float | None, Option(_PERIOD, updatable=False)] = None
    lane: Annotated[str | None, Option(_KEY, Storage.RESOLVED, updatable=False)] = None
    fair_key: Annotated[str | None, Option(_KEY, Storage.RESOLVED, updatable=False)] = None
    limit: Annotated[Limit | tuple[Limit, ...] | None, Option(_LIMIT, updatable=False)] = None
    dead_letter: Annotated[DeadLetterTarget | None, Option(_DEAD_LETTER)] = None
    retention: Annotated[float | None, Option(_SECONDS)] = None
    metadata: Annotated[dict[str, Any] | None, Option(_METADATA, Storage.COLUMN)] = None

    @property
    def limits(self) -> tuple[Limit, ...]:
        """`limit` as a tuple."""
        return (self.limit,) if isinstance(self.limit, Limit) else self.limit or ()

    def get_retry_delay(self, attempt: int) -> float:
        """Return the seconds to wait after failed attempt number `attempt`."""
        return (self.backoff or DEFAULT_BACKOFF).delay(attempt)


OPTIONS: dict[str, Option] = {
    field.name: field.type.__metadata__[0] for field in msgspec.structs.fields(Options)
}
RUN_TIME_OPTIONS = frozenset(name for name in OPTIONS if OPTIONS[name].storage is Storage.JSON)
BY_NAME_OPTIONS = frozenset(name for name in OPTIONS if OPTIONS[name].storage is not Storage.COLUMN)
UPDATABLE_OPTIONS = frozenset(name for name in OPTIONS if OPTIONS[name].updatable)


def get_by_name_options(explicit_options: Mapping[str, Any]) -> Set[str]:
    """Return the names that an unresolved task stores. A NULL column cannot override a deadline."""
    clears_deadline = explicit_options.get("deadline", True) is None
    return BY_NAME_OPTIONS | {"deadline"} if clears_deadline else BY_NAME_OPTIONS


def dump_options(options: Mapping[str, Any], names: Set[str] = RUN_TIME_OPTIONS) -> str | None:
    """Return the JSON for the `options` column, or None if no option is in `names`."""
    stored = {name: value for name, value in options.items() if name in names}
    if isinstance(limit := stored.get("limit"), Limit) and limit.cost == 1:
        # The default is omitted, because a schedule's fingerprint covers this text.
        stored["limit"] = {name: value for name, value in asdict(limit).items() if name != "cost"}
    return msgspec.json.encode(stored).decode() if stored else None


_OPTION_DECODERS = {
    field.name: msgspec.json.Decoder(field.type).decode for field in msgspec.structs.fields(Options)
}
_split_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


@functools.lru_cache(maxsize=4096)
def _decode_options(text: str | None) -> tuple[dict[str, Any], str | None]:
    """Return the valid options in `text`, and a message that names the invalid ones."""
    try:
        raw_values = _split_object(text or "{}")
    except (msgspec.DecodeError, RecursionError) as error:
        return {}, f"the stored options are not a JSON object, and were ignored: {error}"
    options, messages = {}, []
    # An unknown name is no error, because a newer release may have stored it.
    for name in filter(OPTIONS.__contains__, raw_values):
        try:
            value = _OPTION_DECODERS[name](raw_values[name])
            is_number = type(value) in (int, float)
            options[name] = OPTIONS[name].validate(value, name) if is_number else value
        except (msgspec.DecodeError, InvalidOption, RecursionError) as error:
            stored = f"{name}={bytes(raw_values[name]).decode():.200}"
            messages.append(f"the stored option {stored} is invalid, and was ignored: {error}")
    return options, "; ".join(messages) or None


@functools.lru_cache(maxsize=4096)
def load_options(text: str | None) -> Options:
    """Decode the `options` column. An invalid option has its default, so that no batch fails."""
    return Options(**_decode_options(text)[0])


def load_explicit_options(text: str | None) -> dict[str, Any]:
    """Return only the options that are present and valid in the JSON `text`."""
    return dict(_decode_options(text)[0])


def get_options_error(text: str | None) -> str | None:
    """Return a message that names the options in `text` that `load_options` ignores, or None."""
    return _decode_options(text)[1]


def validate_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return `options` normalized. Raise `InvalidOption` for an invalid name or value."""
    if options.get("run_at") is not None and options.get("delay") is not None:
        raise InvalidOption("pass run_at or delay, not both")
    for name in options.keys() - OPTIONS.keys():
        if name in ("name", "aliases", "isolated", "serializer", "retry_on"):
            raise InvalidOption(f"{name} can only be set on the @app.task decorator")
        matches = difflib.get_close_matches(name, OPTIONS, n=1)
        hint = f"did you mean {matches[0]}?" if matches else f"valid options: {', '.join(OPTIONS)}"
        raise InvalidOption(f"unknown option {name!r}; {hint}")
    return {name: OPTIONS[name].validate(value, name) for name, value in options.items()}


def merge_options(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Apply `overrides` to `base`. Merge `metadata`, and drop options that an override excludes."""
    if "unique" in overrides and not overrides["unique"]:
        base = {
            name: value for name, value in base.items() if name not in _OPTIONS_REQUIRING_UNIQUE
        }
    merged = {**base, **overrides}
    for name, excluded in (("run_at", "delay"), ("delay", "run_at")):
        if overrides.get(name) is not None:
            merged.pop(excluded, None)
    if base.get("debounce") and not (merged.get("debounce") or overrides.get("debounce_max_wait")):
        merged.pop("debounce_max_wait", None)
    if base.get("metadata") and overrides.get("metadata"):
        merged["metadata"] = {**base["metadata"], **overrides["metadata"]}
    return merged


def clear_excluded_options(explicit_options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options of a call by name, with `None` for declared ones that they contradict."""
    excluded: tuple[str, ...] = ()
    if explicit_options.get("debounce"):
        excluded = ("unique_ttl", "throttle")
    elif explicit_options.get("throttle") or explicit_options.get("unique_ttl"):
        excluded = ("debounce",)
    return dict.fromkeys(excluded) | dict(explicit_options)


def validate_option_combination(options: Options) -> None:
    """Raise `InvalidOption` if two options contradict each other."""
    for name in _OPTIONS_REQUIRING_UNIQUE:
        if getattr(options, name) is not None and not options.unique:
            raise InvalidOption(f"{name} needs a key: add unique=True or unique='a key'")
    if options.debounce is not None:
        for name in ("unique_ttl", "throttle", "run_at", "delay"):
            if getattr(options, name) is not None:
                raise InvalidOption(f"debounce and {name} contradict each other: remove one")
    if max_wait := options.debounce_max_wait:
        if options.debounce is None:
            raise InvalidOption("debounce_max_wait needs debounce: add it, such as debounce=5")
        if max_wait < options.debounce:
            raise InvalidOption(
                f"debounce_max_wait ({max_wait:g} s) must be at least debounce "
                f"({options.debounce:g} s)"
            )
    if (throttle := options.throttle) and (ttl := options.unique_ttl) and ttl < throttle:
        raise InvalidOption(f"unique_ttl ({ttl:g} s) must be at least throttle ({throttle:g} s)")
    if isinstance(deadline := options.deadline, float):
        for name, delay in (("delay", options.delay), ("debounce", options.debounce)):
            if delay and deadline <= delay:
                raise InvalidOption(
                    f"deadline ({deadline:g} s from the enqueue) must be longer than {name} "
                    f"({delay:g} s): raise it, or use start_timeout, which counts from the due time"
                )


DEFAULT_RETENTION = Retention()
