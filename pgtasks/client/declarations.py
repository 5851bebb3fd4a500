"""The declaring methods that `App` and `Router` share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, Protocol, Unpack, overload

from pgtasks.client.batch_task import (
    DEFAULT_MAX_SIZE,
    DEFAULT_MAX_WAIT,
    BatchDefinition,
    BatchTask,
    BatchTaskDecorator,
)
from pgtasks.client.definition import TaskDefinition
from pgtasks.client.subscriptions import TaskNames, annotate_event_parameter, list_task_names
from pgtasks.client.task import Call, Task
from pgtasks.codec import Serializer
from pgtasks.model.options import DeclaredOptions
from pgtasks.model.subscriptions import SubscriptionKind, build_name_patterns, validate_kinds
from pgtasks.model.timing import TimingOptions
from pgtasks.validation import Duration

type AnyTask = Task[..., Any, Any]
type TaskClass = type[AnyTask]


class _TaskDecorator(Protocol):
    @overload
    def __call__[**P, T](
        self, function: Callable[P, Coroutine[Any, Any, T]], /
    ) -> Task[P, Coroutine[Any, Any, T], T]: ...
    @overload
    def __call__[**P, T](self, function: Callable[P, T], /) -> Task[P, T, T]: ...


class Declarer(ABC):
    """Turns each declaration into a call of an `add_` method, which a subclass implements."""

    @overload
    def task[**P, T](
        self, function: Callable[P, Coroutine[Any, Any, T]], /
    ) -> Task[P, Coroutine[Any, Any, T], T]: ...
    @overload
    def task[**P, T](self, function: Callable[P, T], /) -> Task[P, T, T]: ...
    @overload
    def task(
        self,
        /,
        *,
        name: str | None = None,
        aliases: Iterable[str] = (),
        isolated: bool = False,
        serializer: Serializer | None = None,
        **options: Unpack[DeclaredOptions],
    ) -> _TaskDecorator: ...
    def task(self, function: Any = None, /, **options: Any) -> Any:
        """Register a function as a task: `@app.task` or `@app.task(queue="mail")`.

        Durations are seconds or timedeltas. Keys are templates over the arguments, such as
        "{user_id}". `Task.using` overrides any option from `queue` onward.

        Args:
            name: The stored name. The default is the function's module and qualified name.
            aliases: Former names whose tasks this handler also runs.
            isolated: Run each attempt in a subprocess, which a timeout can kill.
            serializer: An object with `dumps` and `loads`, in place of typed JSON.
            retry_on: The exception classes that are retried. Any other archives the task at once.
            queue: The queue's name; "default" by default.
            priority: Within a queue, a higher priority is claimed first; 0 by default.
            run_at: The earliest start, as an aware datetime.
            delay: The earliest start, relative to the enqueue.
            max_attempts: The attempts before the task is archived; 20 by default, None for no
                limit.
            backoff: The delay before a retry: a `Backoff`, or a function of the context and the
                exception.
            timeout: The maximum duration of an attempt; 30 minutes by default.
            stall_timeout: The maximum interval between calls of `ctx.ping()`.
            start_timeout: Archive the task if it has not started this long after it was due.
            deadline: When an unfinished task is archived: an aware datetime, or a timedelta from
                the enqueue.
            defer_backoff: The delay after a `Defer` that specifies none.
            max_defers: The maximum number of deferrals.
            unique: A deduplication key, or True to derive it from all arguments.
            unique_ttl: The maximum time for which the unique key is held.
            throttle: The minimum time for which the unique key is held.
            debounce: Run once, this long after the last enqueue with the unique key.
            debounce_max_wait: With `debounce`, run at most this long after a burst's first enqueue.
            lane: A key whose tasks run one at a time, in FIFO order.
            fair_key: A key, such as a tenant. Keys that have work share the starts by weight.
            limit: A concurrency or rate `Limit`.
            dead_letter: A task that receives a `DeadLetter` when this one is archived.
            retention: How long the task is kept after it completes.
            metadata: A JSON object, which the handler reads as `ctx.metadata`.

        Raises:
            InvalidOption: An option is invalid, the name is taken, or the function is a generator.
        """

        def register(function: Any) -> Any:
            return self.add_task(TaskDefinition(function, **options), Task)

        return register if function is None else register(function)

    def batch_task(
        self,
        max_size: int = DEFAULT_MAX_SIZE,
        max_wait: Duration = DEFAULT_MAX_WAIT,
        group_by: str | None = None,
        *,
        name: str | None = None,
        aliases: Iterable[str] = (),
        isolated: bool = False,
        serializer: Serializer | None = None,
        **options: Unpack[DeclaredOptions],
    ) -> BatchTaskDecorator:
        """Return a decorator that registers a function of a list of items as a batch handler.

        Each item is enqueued as a task of its own. The function returns None, or a list with a
        result or an exception for each item. Key templates use `{item}`, as in "{item.tenant}".

        Args:
            max_size: A batch starts when this many items are due, and has no more.
            max_wait: A smaller batch starts when its oldest item has been due for this long.
            group_by: A template. Only items for which it gives the same text share a batch.
            name: This and the other arguments are as in `task`.

        Raises:
            InvalidOption: An argument is invalid, or an option cannot work in a batch.
        """
        options_by_name: dict[str, Any] = {
            "name": name, "aliases": aliases, "isolated": isolated, "serializer": serializer,
            **options,
        }  # fmt: skip
        if callable(max_size):
            # Used without parentheses.
            return self.batch_task(DEFAULT_MAX_SIZE, max_wait, group_by, **options_by_name)(
                max_size
            )

        def register(function: Any) -> Any:
            definition = BatchDefinition(function, max_size, max_wait, group_by, **options_by_name)
            return self.add_task(definition, BatchTask)

        return register

    def subscribe(
        self,
        *kinds: SubscriptionKind,
        names: TaskNames = None,
        name: str | None = None,
        aliases: Iterable[str] = (),
        isolated: bool = False,
        **options: Unpack[DeclaredOptions],
    ) -> _TaskDecorator:
        """Register a function that takes an `Event` as a task, which each such event enqueues.

        The task is enqueued exactly once, in the transaction that makes the change, whichever
        process makes it. A subscriber's own tasks and their children cause no events.

        Args:
            *kinds: Any of "completed", "retry", "rescued", "archived" and "cancelled".
            names: The tasks whose events it receives, or their names, in which `*` matches any
                text. The default is every task in the schema.
            **options: With `name`, `aliases` and `isolated`, the options of `task`.

        Raises:
            InvalidOption: A kind, name or option is invalid, or the function does not take
                exactly one argument.
        """
        valid_kinds, patterns = validate_kinds(kinds), build_name_patterns(list_task_names(names))

        def register(function: Any) -> Any:
            annotate_event_parameter(function)
            task = self.task(name=name, aliases=aliases, isolated=isolated, **options)(function)
            self.add_subscription(task, valid_kinds, patterns)
            return task

        return register

    def schedule(self, name: str, call: Call[Any], **timing: Unpack[TimingOptions]) -> None:
        """Declare a schedule that enqueues `call`. Pass exactly one of `cron`, `every`, `after`.

        Args:
            name: The schedule's unique name.
            call: The call to enqueue, from `task.bind(...)` or `app.call(...)`.
            cron: A cron expression with 5 fields, or 6 with seconds first.
            every: A fixed rate, in seconds or as a timedelta.
            after: A fixed delay from the end of one run to the next run.
            timezone: The IANA time zone of `cron`; "UTC" by default.
            start_at: The aware datetime before which no run starts.
            missed: The catch-up policy: "latest" (the default), "all" or "skip".
            overlap: Whether a tick may fire while the previous run is unfinished.

        Raises:
            InvalidOption: `name` is taken, the timing is invalid, or `call` has a `run_at`, a
                datetime as its `deadline`, or a connection.
        """
        self.add_schedule(name, call, timing)

    @abstractmethod
    def add_task(self, definition: TaskDefinition, task_class: TaskClass) -> AnyTask:
        """Register `definition`, and return its task as an instance of `task_class`."""

    @abstractmethod
    def add_schedule(self, name: str, call: Call[Any], timing: TimingOptions) -> None:
        """Register the schedule `name`."""

    @abstractmethod
    def add_subscription(self, task: AnyTask, kinds: list[str], name_patterns: list[str]) -> None:
        """Make `task` a subscriber of the events of `kinds`."""
