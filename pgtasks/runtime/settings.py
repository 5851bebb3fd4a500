"""A worker's settings."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

import msgspec

from pgtasks.dao.workers import WorkerRegistration
from pgtasks.errors import InvalidOption
from pgtasks.model.schedule import Schedule
from pgtasks.runtime.logs import LogFormat
from pgtasks.validation import (
    Duration,
    convert_to_seconds,
    validate_boolean,
    validate_integer,
    validate_queue_name,
)

MAX_CONCURRENCY = 10_000

# "a,b", "critical=6,low=1", a list of either, or a dict of weights. None serves every queue.
Queues = str | Iterable[str] | Mapping[str, int] | None


class WorkerOptions(TypedDict, total=False):
    """The options of `app.worker()`. Each is the flag of that name on `pgtasks worker`."""

    strict: bool
    concurrency: int
    processes: int
    burst: bool
    lease: Duration
    shutdown_timeout: Duration
    http_port: int | None
    http_host: str
    log_level: str


class WorkerSettings(msgspec.Struct, frozen=True, kw_only=True):
    """The validated settings of a worker or consumer."""

    # In the order given, each with its weight.
    queues: dict[str, int] | None = None
    weighted: bool = False
    strict: bool = False
    concurrency: int = 10
    processes: int = 1
    burst: bool = False
    lease: float = 30.0
    shutdown_timeout: float = 25.0
    # A process is replaced after this many tasks, or once it uses this many megabytes.
    max_tasks: int | None = None
    max_memory: int | None = None
    http_port: int | None = None
    http_host: str = "127.0.0.1"
    log_level: str | None = None
    log_format: LogFormat = "text"

    @classmethod
    def parse(cls, queues: Queues = None, **options: Any) -> WorkerSettings:
        """Validate `queues` and `options`. Raise `InvalidOption` for one that cannot work."""
        for name in options.keys() - (set(cls.__struct_fields__) - {"weighted"}):
            raise InvalidOption(f"a worker has no setting {name!r}")
        for name in options.keys() & {"lease", "shutdown_timeout"}:
            options[name] = convert_to_seconds(options[name], name, positive=name == "lease")
        if options.get("strict") is True and isinstance(queues, set | frozenset):
            raise InvalidOption("strict=True needs queues in order: pass a list, not a set")
        weights = {} if queues is None else _parse_queue_weights(queues)
        return cls(
            queues={queue: weight or 1 for queue, weight in weights.items()} or None,
            weighted=any(weights.values()),
            **options,
        )

    def __post_init__(self) -> None:
        validate_integer(self.concurrency, "concurrency", maximum=MAX_CONCURRENCY)
        validate_integer(self.processes, "processes", maximum=1000)
        for name in ("max_tasks", "max_memory"):
            if getattr(self, name) is not None:
                validate_integer(getattr(self, name), name)
        if self.http_port is not None:
            validate_integer(self.http_port, "http_port", minimum=0, maximum=65535)
        if not isinstance(self.http_host, str):
            raise InvalidOption(f"http_host must be a string, not {self.http_host!r:.80}")
        validate_boolean(self.burst, "burst")
        if validate_boolean(self.strict, "strict") and self.weighted:
            raise InvalidOption("strict=True and queue weights contradict each other: remove one")
        if self.strict and not self.queues:
            raise InvalidOption("strict=True needs queues, listed in the order to serve them")
        log_levels = logging.getLevelNamesMapping()
        if self.log_level is not None and str(self.log_level).upper() not in log_levels:
            raise InvalidOption(
                f"log_level must be debug, info, warning or error, not {self.log_level!r}"
            )
        if self.log_format not in ("text", "json"):
            raise InvalidOption(f"log_format must be text or json, not {self.log_format!r:.80}")

    @property
    def read_timeout(self) -> float:
        """Seconds without a reply after which a connection is closed."""
        return max(self.lease / 3, 3)

    def build_registration(
        self, names: Iterable[str] | None, schedules: Iterable[Schedule] = ()
    ) -> WorkerRegistration:
        """Return the row of a new worker that knows the task `names`, or with `None` any name."""
        return WorkerRegistration(
            queues=list(self.queues) if self.queues else None,
            concurrency=self.concurrency,
            lease=self.lease,
            names=None if names is None else sorted(names),
            schedules={schedule.name: schedule.fingerprint for schedule in schedules},
        )


def _parse_queue_weights(queues: str | Iterable[str] | Mapping[str, int]) -> dict[str, int | None]:
    if isinstance(queues, Mapping):
        pairs = [(name, str(weight)) for name, weight in queues.items()]
    else:
        try:
            text = queues if isinstance(queues, str) else ",".join(queues)
        except TypeError:
            raise InvalidOption(
                f"queues must be a string, a list of strings or a dict, not {queues!r:.80}"
            ) from None
        pairs = [item.partition("=")[::2] for item in text.split(",") if item.strip()]
    weights: dict[str, int | None] = {}
    for name, weight in pairs:
        name = validate_queue_name(name.strip() if isinstance(name, str) else name)
        weight = weight.strip()
        if name in weights:
            raise InvalidOption(f"the queue {name!r} is listed twice")
        number = int(weight) if weight.isdecimal() else weight
        weights[name] = validate_integer(number, f"the weight of {name!r}") if weight else None
    if not weights:
        raise InvalidOption("the list of queues is empty: name one, or leave it out to serve all")
    return weights
