"""`Task`, `Call` and `Handle`: a registered function, its bound arguments, an enqueued task."""

import asyncio
import sys
from collections.abc import AsyncGenerator, Callable, Generator, Mapping, Sequence
from typing import Any, Protocol, Self, Unpack
from uuid import UUID

import msgspec

from pgtasks.client.definition import CallTemplate, TaskDefinition
from pgtasks.client.event_dispatcher import EventDispatcher
from pgtasks.client.task_watch import TaskWatch
from pgtasks.client.watch_listener import WatchListener
from pgtasks.codec import decode_untyped_result
from pgtasks.dao.flow_control.key_lookup import generate_holder_queries
from pgtasks.dao.tasks.actions import cancel_tasks
from pgtasks.dao.tasks.read import (
    TaskResult,
    decode_errors,
    generate_unfinished_id_queries,
    resolve_task_id,
    select_task_info,
    select_task_result,
)
from pgtasks.dao.workflows.requests import generate_cancel_request_queries
from pgtasks.dao.workflows.signals import generate_send_queries
from pgtasks.dao.workflows.streams import StreamPage, select_stream_page
from pgtasks.db.adapters import get_adapter_class
from pgtasks.db.pool import Database
from pgtasks.db.statement import QueryExecutor, QueryGenerator
from pgtasks.errors import InvalidOption, TaskFailed, TaskNotFound
from pgtasks.model.new_task import InsertParams, NewTask, apply_keys
from pgtasks.model.options import CallOptions, DeadLetterTarget
from pgtasks.model.signals import Signal, convert_to_key, validate_idempotency_key, validate_signal
from pgtasks.model.streams import StreamItem
from pgtasks.model.task import FINISHED_STATES, State, TaskInfo
from pgtasks.validation import Duration, validate_integer, validate_task_id
lazy from pgtasks.db.caller_transaction import run_coroutine


class Enqueuer(Protocol):
    """The part of `Client` that tasks, calls, handles and contexts use."""

    schema: str
    notify: bool
    events: EventDispatcher
    watch_listener: WatchListener
    connection: Callable[[], Any] | None

    @property
    def db(self) -> Database: ...
    def record_subscriptions(self, db: QueryExecutor) -> None: ...
    def resolve_connection(self, connection: Any) -> Any: ...
    async def record_signal(self, connection: Any, name: str, *, blocking: bool) -> None: ...
    def run_queries[T](self, queries: QueryGenerator[T], connection: Any) -> T: ...
    async def arun_queries[T](self, queries: QueryGenerator[T], connection: Any) -> T: ...
    def build_insert_params(self, calls: Sequence[Call[Any]]) -> list[InsertParams]: ...
    def enqueue_calls[T](self, calls: Sequence[Call[T]], connection: Any) -> list[Handle[T]]: ...
    async def aenqueue_calls[T](
        self, calls: Sequence[Call[T]], connection: Any
    ) -> list[Handle[T]]: ...


class Handle[T](msgspec.Struct, frozen=True, eq=False, gc=False):
    """A reference to an enqueued task.

    It queries through the app's pool, so it finds the task only after the enqueue has committed.

    Attributes:
        id: The task's id.
        created: False if the enqueue was deduplicated, and `id` is that of the existing task.
    """

    _app: Enqueuer
    _definition: TaskDefinition | None
    id: int
    created: bool

    def info(self) -> TaskInfo:
        """Return the task's current row. Raises `TaskNotFound` if it is uncommitted or deleted."""
        if info := select_task_info(self._app.db, self.id):
            return info
        raise self._create_not_found_error()

    def result(self, timeout: Duration | None = None) -> T:
        """Wait until the task has finished, and return its result.

        Args:
            timeout: The maximum wait, in seconds or as a timedelta. None waits indefinitely.

        Raises:
            TaskFailed: The task was archived or cancelled.
            TaskNotFound: The task is uncommitted, pruned or deleted.
            TimeoutError: `timeout` has passed. The task is not cancelled.
        """
        with self._create_watch(timeout) as watch:
            while (row := self._select_result()).state not in FINISHED_STATES:
                watch.wait(row.id)
        return self._decode_or_raise(row)

    def read_stream(
        self, after: int = 0, *, timeout: Duration | None = None
    ) -> Generator[StreamItem]:
        """Yield what the handler passes to `ctx.write_stream`, live, until the task has finished.

        The iteration ends in the same way for any final state. `result` then gives the outcome.

        Args:
            after: The `offset` of the last item that the caller has. 0 reads from the start.
            timeout: The maximum wait for each item. None waits indefinitely.

        Raises:
            TaskNotFound: The task is uncommitted, pruned or deleted.
            TimeoutError: `timeout` has passed. The task is not cancelled.
        """
        watch = self._create_watch(timeout, include_stream=True)
        return self._generate_items(validate_integer(after, "after", minimum=0), watch)

    def cancel(self, connection: Any = None) -> bool:
        """Cancel the task and its unfinished descendants. Return False if it had finished.

        A running task becomes `cancelled` once its handler has stopped. With `connection`, this
        only inserts a request, which takes effect when that transaction commits.
        """
        if connection is not None:
            return self._app.run_queries(self._generate_cancel_queries(), connection)
        db = self._app.db
        self._app.record_subscriptions(db)
        result = cancel_tasks(db, [resolve_task_id(db, self.id) or self.id])
        self._app.events.dispatch_transitions(result.transitions)
        return result.count > 0

    def send_signal[V](
        self,
        signal: Signal[V],
        value: V | None = None,
        *,
        connection: Any = None,
        idempotency_key: str | int | UUID | None = None,
    ) -> bool:
        """Send `signal` to the task, which keeps it until a wait receives it.

        Args:
            signal: The signal's name and type.
            value: A value of that type.
            connection: A connection or session with whose transaction the signal commits.
            idempotency_key: If the task was already sent `signal` with this key, nothing is sent
                and the result is False.

        Raises:
            InvalidValue: `value` does not have the signal's type.
            TaskNotFound: The task is finished or unknown. The transaction stays usable.
            SignalLimitExceeded: The task has too many unread signals. The transaction stays usable.
        """
        app, queries = self._app, self._generate_send_queries(signal, value, idempotency_key)
        connection = app.resolve_connection(connection)
        if (is_sent := app.run_queries(queries, connection)) and app.connection:
            run_coroutine(app.record_signal(connection, signal.name, blocking=True))
        return is_sent

    async def ainfo(self) -> TaskInfo:
        """The async form of `info`."""
        return await asyncio.to_thread(self.info)

    async def aresult(self, timeout: Duration | None = None) -> T:
        """The async form of `result`."""
        with self._create_watch(timeout) as watch:
            while (
                row := await asyncio.to_thread(self._select_result)
            ).state not in FINISHED_STATES:
                await watch.await_change(row.id)
        return self._decode_or_raise(row)

    def aread_stream(
        self, after: int = 0, *, timeout: Duration | None = None
    ) -> AsyncGenerator[StreamItem]:
        """The async form of `read_stream`, for `async for`."""
        watch = self._create_watch(timeout, include_stream=True)
        return self._agenerate_items(validate_integer(after, "after", minimum=0), watch)

    async def acancel(self, connection: Any = None) -> bool:
        """The async form of `cancel`. It accepts sync and async connections."""
        if connection is not None:
            return await self._app.arun_queries(self._generate_cancel_queries(), connection)
        return await asyncio.to_thread(self.cancel)

    async def asend_signal[V](
        self,
        signal: Signal[V],
        value: V | None = None,
        *,
        connection: Any = None,
        idempotency_key: str | int | UUID | None = None,
    ) -> bool:
        """The async form of `send_signal`. It accepts sync and async connections."""
        app, queries = self._app, self._generate_send_queries(signal, value, idempotency_key)
        connection = app.resolve_connection(connection)
        if (is_sent := await app.arun_queries(queries, connection)) and app.connection:
            await app.record_signal(connection, signal.name, blocking=False)
        return is_sent

    def _generate_send_queries(
        self, signal: object, value: Any, key: object
    ) -> QueryGenerator[bool]:
        signal, key = validate_signal(signal), validate_idempotency_key(key)
        return generate_send_queries(
            self.id, signal.name, signal.encode(value), key, self._app.notify
        )

    def _generate_cancel_queries(self) -> QueryGenerator[bool]:
        if id := (yield from generate_unfinished_id_queries(self.id)):
            yield from generate_cancel_request_queries(id, self._app.notify)
        return id is not None

    def _select_result(self) -> TaskResult:
        if row := select_task_result(self._app.db, self.id):
            return row
        raise self._create_not_found_error()

    def _decode_or_raise(self, row: TaskResult) -> T:
        if row.state != State.COMPLETED:
            errors = decode_errors(row.errors or "[]")
            raise TaskFailed(row.id, row.name, row.state, row.reason or "", errors)
        value: T = decode_result(self._definition, row.result)
        return value

    def _create_watch(self, timeout: Duration | None, *, include_stream: bool = False) -> TaskWatch:
        app = self._app
        return TaskWatch(app.db, app.watch_listener, timeout, include_stream=include_stream)

    def _select_page(self, after: int) -> StreamPage:
        if page := select_stream_page(self._app.db, self.id, after):
            return page
        raise self._create_not_found_error()

    def _generate_items(self, after: int, watch: TaskWatch) -> Generator[StreamItem]:
        with watch:
            watch.restart_timeout()
            while (page := self._select_page(after)).items or not page.is_finished:
                if page.items:
                    yield from page.items
                    after = page.items[-1].offset
                    watch.restart_timeout()
                else:
                    watch.wait(page.task_id)

    async def _agenerate_items(self, after: int, watch: TaskWatch) -> AsyncGenerator[StreamItem]:
        with watch:
            watch.restart_timeout()
            while (
                page := await asyncio.to_thread(self._select_page, after)
            ).items or not page.is_finished:
                if page.items:
                    for item in page.items:
                        yield item
                    after = page.items[-1].offset
                    watch.restart_timeout()
                else:
                    await watch.await_change(page.task_id)

    def _create_not_found_error(self) -> TaskNotFound:
        return TaskNotFound(
            f"there is no task {self.id}: its transaction has not committed, "
            "or it has been pruned or deleted"
        )

    def __repr__(self) -> str:
        return f"<Handle of task {self.id}>"


def decode_result(definition: TaskDefinition | None, result: str | None) -> Any:
    """Decode `result` by the handler's return annotation, or without one for a call by name."""
    return definition.codec.decode_result(result) if definition else decode_untyped_result(result)


class Call[T](msgspec.Struct, frozen=True, eq=False, gc=False):
    """A task with its arguments and options, not yet enqueued. See `Task.bind` and `App.call`."""

    app: Enqueuer
    template: CallTemplate
    connection: Any
    row: NewTask
    args: str
    # The arguments of a call by name, whose JSON does not tell a set from a list.
    untyped_args: dict[str, Any] | None = None

    @property
    def name(self) -> str:
        """The task's name."""
        return self.template.name

    def using(self, connection: Any = None, /, **options: Unpack[CallOptions]) -> Call[T]:
        """Return a copy with `options` overridden. Parameters and errors are as in `Task.using`."""
        template = self.template.using(options)
        connection = _choose_connection(connection, self.connection)
        row = template.build_row(self.args)
        return Call(self.app, template, connection, row, self.args, self.untyped_args)

    def enqueue(self) -> Handle[T]:
        """Insert the task and return its handle. On a caller's connection it does not commit.

        Raises:
            UnsupportedConnection: The connection is async; use `aenqueue`.
            DatabaseUnavailable: The app's pool cannot reach the database.
            SchemaError: The schema is missing or out of date.
        """
        return self.app.enqueue_calls([self], self.app.resolve_connection(self.connection))[0]

    async def aenqueue(self) -> Handle[T]:
        """The async form of `enqueue`. It accepts sync and async connections."""
        connection = self.app.resolve_connection(self.connection)
        return (await self.app.aenqueue_calls([self], connection))[0]

    def __repr__(self) -> str:
        return f"<Call of {self.name}>"


class Task[**P, Returned, T]:
    """A function registered with `@app.task`.

    `Returned` is the type of a direct call, and `T` is the type of the task's result. They differ
    for an `async def`, where `Returned` is a coroutine.
    """

    def __init__(
        self, app: Enqueuer, definition: TaskDefinition, template: CallTemplate, connection: Any
    ) -> None:
        self.app = app
        self.definition = definition
        self.template = template
        self.connection = connection
        # The task that `@app.task` returned, if this is a copy from `using`.
        self._original: Task[P, Returned, T] | None = None

    @property
    def name(self) -> str:
        """The name under which the task is stored and claimed."""
        return self.definition.name

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Returned:
        """Call the function directly, without enqueueing it."""
        result: Returned = self.definition.function(*args, **kwargs)
        return result

    def using(
        self, connection: Any = None, /, **options: Unpack[CallOptions]
    ) -> Task[P, Returned, T]:
        """Return a copy of the task with another connection or other options.

        Args:
            connection: A connection or session in whose transaction the copy enqueues.
            **options: Overrides of the options of `App.task`. Keys are literal, not templates.

        Raises:
            InvalidOption: An option is unknown, invalid, or contradicts another.
            UnsupportedConnection: `connection` is not of a supported driver.
        """
        connection = _choose_connection(connection, self.connection)
        return self._derive(self.template.using(options), connection)

    def bind(self, /, *args: P.args, **kwargs: P.kwargs) -> Call[T]:
        """Return a `Call` with these arguments, for `enqueue_many`, a schedule or a child.

        Raises:
            InvalidValue: The arguments do not match the signature or cannot be stored unchanged.
        """
        template, encoded = self.template, self.definition.codec.encode_args(args, kwargs)
        row = template.build_row(encoded) if template.has_keys else template.row
        return Call(self.app, template, self.connection, row, encoded)

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Handle[T]:
        """Enqueue the task with these arguments, and return its handle.

        Raises:
            InvalidValue: The arguments do not match the signature or cannot be stored unchanged.
            UnsupportedConnection: The connection is async; use `aenqueue`.
            DatabaseUnavailable: The app's pool cannot reach the database.
            SchemaError: The schema is missing or out of date.
        """
        return self.bind(*args, **kwargs).enqueue()

    async def aenqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Handle[T]:
        """The async form of `enqueue`. It accepts sync and async connections."""
        return await self.bind(*args, **kwargs).aenqueue()

    def handle(self, id: int) -> Handle[T]:
        """Return a typed handle for the task `id`, without checking that the task exists."""
        return Handle(self.app, self.definition, validate_task_id(id), False)

    def find_handle(
        self, unique_key: str | int | UUID | Call[T], connection: Any = None
    ) -> Handle[T] | None:
        """Return the handle of the task that holds `unique_key`, or None.

        Args:
            unique_key: The rendered key, or a call that has it, as `unique=True` requires.
            connection: A connection or session whose uncommitted tasks are found too.
        """
        connection = self.app.resolve_connection(_choose_connection(connection, self.connection))
        return self.app.run_queries(self._generate_find_queries(unique_key), connection)

    async def afind_handle(
        self, unique_key: str | int | UUID | Call[T], connection: Any = None
    ) -> Handle[T] | None:
        """The async form of `find_handle`. It accepts sync and async connections."""
        connection = self.app.resolve_connection(_choose_connection(connection, self.connection))
        return await self.app.arun_queries(self._generate_find_queries(unique_key), connection)

    def _generate_find_queries(self, unique_key: object) -> QueryGenerator[Handle[T] | None]:
        if isinstance(unique_key, Call):
            rows = [unique_key.row]
        else:
            key = convert_to_key(unique_key, "unique_key")
            rows = [
                apply_keys(named, unique=key, debounced=debounced, lane=None, limits={})
                for name in (self.name, *sorted(self.definition.names - {self.name}))
                for named in [msgspec.structs.replace(self.template.row, name=name)]
                for debounced in (False, True)
            ]
        id = yield from generate_holder_queries(rows)
        return None if id is None else self.handle(id)

    def to_dead_letter_target(self) -> DeadLetterTarget:
        """Return the stored form of `dead_letter=self`. Raises `InvalidOption` if unsuitable."""
        parameters = self.definition.codec.parameters
        if len(parameters) != 1 or self.definition.serializer:
            raise InvalidOption(
                f"the dead_letter task {self.name} must take one DeadLetter and have no serializer"
            )
        return DeadLetterTarget(self.name, parameters[0], self.template.options.queue)

    def _derive(self, template: CallTemplate, connection: Any) -> Task[P, Returned, T]:
        task: Task[P, Returned, T] = Task(self.app, self.definition, template, connection)
        task._original = self._original or self
        return task

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickle the task as a function is pickled: by its name in its module."""
        if self._original:
            return _restore_copy, (self._original, self.template.overrides, self.connection)
        # After `send = app.task(_send)`, the function's own name refers to the function.
        namespace = getattr(sys.modules.get(self.__module__), "__dict__", {})
        names = [name for name, value in namespace.items() if value is self]
        return names[0] if names else getattr(self, "__qualname__", self.name)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<Task {self.name}>"


def _restore_copy(task: Task[..., Any, Any], overrides: Mapping[str, Any], connection: Any) -> Any:
    return task._derive(CallTemplate(task.name, task.definition, overrides), connection)


def _choose_connection(connection: Any, default: Any) -> Any:
    if connection is None:
        return default
    get_adapter_class(connection)
    return connection
