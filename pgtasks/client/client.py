"""`Client`: an app's settings, connection pool, registrations and enqueue methods."""

import asyncio
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    asynccontextmanager,
    contextmanager,
)
from functools import partial, update_wrapper
from typing import Any, ClassVar, TypedDict, Unpack
from weakref import WeakSet

import msgspec

from pgtasks.client.bulk import BulkReader, consume_in_thread, validate_calls
from pgtasks.client.declarations import AnyTask, Declarer, TaskClass
from pgtasks.client.definition import CallTemplate, TaskDefinition, TaskRegistry
from pgtasks.client.event_dispatcher import EventDispatcher
from pgtasks.client.router import Router, RouterTask
from pgtasks.client.schedules import build_schedule
from pgtasks.client.subscriptions import build_subscription
from pgtasks.client.task import Call, Handle
from pgtasks.client.watch_listener import READ_TIMEOUT, WatchListener
from pgtasks.codec import decode_json, encode_untyped_args, get_signature
from pgtasks.codec.injection import Manager
from pgtasks.dao.subscriptions import record_subscriptions
from pgtasks.dao.tasks.insert import (
    Inserted,
    ainsert_tasks,
    generate_insert_queries,
    insert_task_stream,
    insert_tasks,
    needs_transaction,
)
from pgtasks.db.adapters import AsyncAdapter, adapt_connection
from pgtasks.db.connection import Connection
from pgtasks.db.data_source import DataSource, create_data_source
from pgtasks.db.listen import open_listen_connection
from pgtasks.db.pool import ConnectionPool, Database
from pgtasks.db.statement import QueryExecutor, QueryGenerator, execute_queries
from pgtasks.db.urls import get_url_from_environment, validate_schema_name
from pgtasks.errors import ConfigurationError, InvalidOption, UnsupportedConnection
from pgtasks.model.events import EventKind, Observer, Observers
from pgtasks.model.new_task import InsertParams, dump_metadata
from pgtasks.model.option_layers import (
    find_route,
    get_by_name_route,
    merge_layers,
    validate_declared_options,
    validate_layer,
    validate_routes,
)
from pgtasks.model.options import (
    DEFAULT_RETENTION,
    DeclaredOptions,
    Retention,
    validate_option_combination,
)
from pgtasks.model.schedule import Schedule
from pgtasks.model.subscriptions import Subscription
from pgtasks.model.timing import TimingOptions
from pgtasks.validation import validate_boolean, validate_callback, validate_integer, validate_name
lazy from pgtasks.client.context import Context, find_joined_transactions
lazy from pgtasks.db.caller_transaction import run_coroutine

Lifespan = Callable[[], AbstractContextManager[Any] | AbstractAsyncContextManager[Any]]


class AppSettings(TypedDict, total=False):
    """The keyword arguments of `App` and `App.configure`."""

    schema: str
    connection: Callable[[], Any] | None
    retention: Retention
    notify: bool
    listen_url: Any
    pooler: bool | None
    pool_size: int
    defaults: DeclaredOptions
    routes: Mapping[str, DeclaredOptions]


class Outgoing(msgspec.Struct, frozen=True):
    """The call that a `before_enqueue` hook receives. The hook may mutate `metadata`."""

    name: str
    queue: str
    metadata: dict[str, Any]


EnqueueHook = Callable[[Outgoing], object]


class Client(Declarer):
    """The base of `App`: it registers tasks and hooks, and enqueues calls."""

    instances: ClassVar[WeakSet[Client]] = WeakSet()
    # Set by the pytest plugin: maps a schema to the conninfo that replaces every app's own.
    conninfo_override: ClassVar[Callable[[str], str] | None] = None

    def __init__(self, url: Any = None, **settings: Unpack[AppSettings]) -> None:
        """Create an app. It connects on first use.

        Args:
            url: A libpq URL, a keyword string, a SQLAlchemy URL, a pydantic `PostgresDsn`, or a
                function that returns one of these for each new connection. The default is
                PGTASKS_DATABASE_URL, then DATABASE_URL.
            schema: The PostgreSQL schema of the tables; "pgtasks" by default.
            connection: A function that returns the connection for enqueues that pass none, or None
                to use the pool.
            retention: How long finished tasks are kept.
            notify: False disables NOTIFY, as two-phase commit requires. Workers then poll.
            listen_url: A direct or session-mode address for LISTEN, when `url` is a transaction
                pooler. It takes the same values as `url`.
            pooler: Whether `url` is a transaction pooler. The default, None, detects it.
            pool_size: The maximum number of connections in the app's pool; 10 by default.
            defaults: Options for every task, which its router and its decorator override.
            routes: Options by task name, in which `*` matches any text. They override the
                decorator. An exact name is preferred, and otherwise the first match applies.

        Raises:
            ConfigurationError: A setting is unknown or has the wrong type.
            InvalidOption: `pool_size` is not a positive integer, `notify` is not a bool, or
                `defaults` or `routes` has an invalid option.
        """
        self.url: Any = None
        self.schema = "pgtasks"
        self.connection: Callable[[], Any] | None = None
        self.retention = DEFAULT_RETENTION
        self.notify = True
        self._listen_url: Any = None
        self.pooler: bool | None = None
        self.pool_size = 10
        self.defaults: dict[str, Any] = {}
        self.routes: dict[str, dict[str, Any]] = {}
        # The options of `include_router`, and this app's form of each task of those routers.
        self.routers: dict[Router, dict[str, Any]] = {}
        self.router_tasks: dict[RouterTask, AnyTask] = {}
        self.observers = Observers()
        self.events = EventDispatcher(self.observers)
        self.handlers = TaskRegistry()
        self.subscriptions: list[Subscription] = []
        self.schedules: dict[str, Schedule] = {}
        self.middlewares: list[Callable[[Context], Manager[Any]]] = []
        # For tests: the provider that replaces each provider of `Depends`.
        self.dependency_overrides: dict[Any, Any] = {}
        self.lifespans: list[Lifespan] = []
        self._enqueue_hooks: list[EnqueueHook] = []
        self._db: Database | None = None
        self.watch_listener = WatchListener(self._open_listen_connection)
        self.configure(url, **settings)
        Client.instances.add(self)

    def configure(self, url: Any = None, **settings: Unpack[AppSettings]) -> None:
        """Change the settings that are passed, and close the pool. See `__init__` for each."""
        for name in settings.keys() - AppSettings.__optional_keys__:
            setting_names = ", ".join(["url", *AppSettings.__annotations__])
            raise ConfigurationError(
                f"unknown App setting {name!r}; valid settings: {setting_names}"
            )
        validate_schema_name(settings.get("schema", self.schema))
        validate_integer(settings.get("pool_size", self.pool_size), "pool_size")
        if not isinstance(retention := settings.get("retention", self.retention), Retention):
            raise ConfigurationError(f"retention must be a Retention(...), not {retention!r}")
        if (provider := settings.get("connection")) is not None:
            validate_callback(provider, "connection")
        validate_boolean(settings.get("notify", self.notify), "notify")
        if not isinstance(pooler := settings.get("pooler"), bool | None):
            raise ConfigurationError(f"pooler must be True, False or None, not {pooler!r:.80}")
        if any(map(inspect.iscoroutinefunction, (url, settings.get("listen_url")))):
            raise ConfigurationError("a URL function must be a plain `def`, not `async def`")
        values = dict(settings, url=self.url if url is None else url, _db=None)
        for name, validate in (("defaults", validate_layer), ("routes", validate_routes)):
            values[name] = validate(values[name], name) if name in values else getattr(self, name)
            if self.handlers and values[name] != getattr(self, name):
                raise ConfigurationError(
                    f"{name} cannot change after a task is declared: pass {name}= to App(...)"
                )
        self.close()
        for name, value in values.items():
            setattr(self, name, value)

    @property
    def listen_url(self) -> Any:
        return None if Client.conninfo_override else self._listen_url

    @listen_url.setter
    def listen_url(self, url: Any) -> None:
        """The address for LISTEN, or None to use `url`."""
        self._listen_url = url

    @property
    def data_source(self) -> DataSource:
        """How to connect to the database. Raises `ConfigurationError` if no URL is configured."""
        if Client.conninfo_override:
            return DataSource(Client.conninfo_override(self.schema))
        url = get_url_from_environment() if self.url is None else self.url
        return create_data_source(url, self.pooler)

    @property
    def listen_source(self) -> DataSource | None:
        """How to connect to `listen_url`, or None if it is not set."""
        return create_data_source(self.listen_url) if self.listen_url else None

    @property
    def conninfo(self) -> str:
        """The libpq connection string for one connection. Each access calls a URL function."""
        return self.data_source.build_conninfo()

    def create_pool(self, size: int, read_timeout: float | None = None) -> ConnectionPool:
        """Return a new pool of up to `size` connections to the app's database."""
        return ConnectionPool(
            self.data_source, self.schema, notify=self.notify, size=size, read_timeout=read_timeout
        )

    @property
    def db(self) -> Database:
        """The app's connection pool. It reads the URL and connects on first use."""
        if self._db is None:
            self._db = self.create_pool(self.pool_size)
        return self._db

    @contextmanager
    def override_db(self, db: Database) -> Iterator[None]:
        """Route the app's own queries through `db`, such as a test's connection, in the block."""
        previous, self._db = self._db, db
        try:
            yield
        finally:
            self._db = previous

    def close(self) -> None:
        """Close the app's connections. The app reconnects if it is used again."""
        self.watch_listener.close()
        if self._db is not None:
            self._db.close()

    async def aclose(self) -> None:
        """The async form of `close`."""
        self.close()

    def add_subscription(self, task: AnyTask, kinds: list[str], name_patterns: list[str]) -> None:
        """Make `task` a subscriber. Raise `InvalidOption` unless it can take an `Event`."""
        self.subscriptions.append(build_subscription(task, kinds, name_patterns))

    def record_subscriptions(self, db: QueryExecutor, worker_id: int | None = None) -> None:
        """Store the app's subscriptions, so that every process enqueues its subscribers."""
        app_names = (definition.name for definition in self.handlers.values())
        record_subscriptions(db, self.subscriptions, app_names, worker_id)

    @property
    def has_retention_policy(self) -> bool:
        """False for a bare `App(url)`, whose retention may be shorter than the real app's."""
        return bool(self.handlers) or self.retention is not DEFAULT_RETENTION

    def include_router(self, router: Router, /, **options: Unpack[DeclaredOptions]) -> None:
        """Register the tasks, schedules and subscribers of `router`, under their own names.

        `options` override the router's, and a task's decorator overrides them. From now on the
        router's tasks enqueue through this app, except in a handler of another app that has them.

        Raises:
            ConfigurationError: `router` is not a `Router`, or is already included.
            InvalidOption: An option is invalid, or a name is taken.
        """
        if not isinstance(router, Router):
            raise ConfigurationError(f"router must be a pgtasks.Router, not {router!r:.80}")
        router.register_with(self, validate_declared_options(options))

    def add_task(self, definition: TaskDefinition, task_class: TaskClass) -> AnyTask:
        """Register `definition` with the app's `defaults` and `routes`, and return its task."""
        options = self.resolve_options(definition.name, definition.options)
        if isinstance(target := options.get("dead_letter"), RouterTask):
            options["dead_letter"] = target.get_included_task(self)
        definition = definition.with_options(options)
        template = CallTemplate(definition.name, definition)
        validate_option_combination(template.options)
        self.handlers.add(definition)
        task = task_class(self, definition, template, None)
        update_wrapper(task, definition.function, updated=())
        return task

    def resolve_options(self, name: str, declared: Mapping[str, Any]) -> dict[str, Any]:
        """Return the options `declared` for the task `name`, over `defaults` and under `routes`."""
        return merge_layers(name, self.defaults, declared, find_route(self.routes, name))

    def add_schedule(self, name: str, call: Call[Any], timing: TimingOptions) -> None:
        """Register a schedule. Raise `InvalidOption` if it is invalid or `name` is taken."""
        if name in self.schedules:
            raise InvalidOption(f"two schedules are named {name!r}: rename one")
        self.schedules[name] = self.build_schedule(name, call, timing)

    def build_schedule(self, name: str, call: Call[Any], timing: TimingOptions) -> Schedule:
        """Return a validated schedule without registering it."""
        validate_calls([call], self)
        return build_schedule(name, call, timing)

    def middleware[F: Callable[[Context], Any]](self, function: F) -> F:
        """Register a generator function `(ctx)` that yields once, around every handler.

        Sync and async middleware both wrap both kinds of handler, and the first one registered is
        outermost. Raises `ConfigurationError` unless `function` is a generator function.
        """
        if inspect.isasyncgenfunction(function):
            self.middlewares.append(asynccontextmanager(function))
        elif inspect.isgeneratorfunction(function):
            self.middlewares.append(contextmanager(function))
        else:
            raise ConfigurationError("middleware must be a `def` or `async def` that yields once")
        return function

    def lifespan[F: Callable[..., Any]](self, function: F) -> F:
        """Register setup and cleanup code that surrounds each worker process.

        `function` is a generator function or returns a context manager, sync or async. It receives
        the app if it has a parameter. Raises `ConfigurationError` for a coroutine function.
        """
        lifespan: Callable[..., Any] = function
        if inspect.isasyncgenfunction(function):
            lifespan = asynccontextmanager(function)
        elif inspect.isgeneratorfunction(function):
            lifespan = contextmanager(function)
        elif inspect.iscoroutinefunction(function):
            raise ConfigurationError("a lifespan must yield once, between setup and cleanup")
        takes_app = bool(get_signature(function).parameters)
        self.lifespans.append(partial(lifespan, self) if takes_app else lifespan)
        return function

    def on[F: Observer](self, event: EventKind) -> Callable[[F], F]:
        """Return a decorator that registers an observer of the event kind `event`.

        The observer receives an `Event` in the process where the event occurs, and must not block.
        Raises `ConfigurationError` for an unknown `event` or an async observer.
        """
        observers = self.observers.get_observers(event)

        def register(observer: F) -> F:
            validate_callback(observer, "an observer")
            observers.append(observer)
            return observer

        return register

    def before_enqueue[F: EnqueueHook](self, hook: F) -> F:
        """Register `hook(outgoing)`, which can add metadata to each call that is enqueued.

        Raises `ConfigurationError` if `hook` is async.
        """
        validate_callback(hook, "a before_enqueue hook")
        self._enqueue_hooks.append(hook)
        return hook

    def call(self, name: str, /, **kwargs: Any) -> Call[Any]:
        """Return a call of the task `name`, for a producer that does not import the handler.

        Raises `InvalidOption` for an invalid `name`, and `InvalidValue` for an argument that cannot
        be stored.
        """
        name = validate_name(name, "task name")
        template = CallTemplate(name, None, self.routes and get_by_name_route(self.routes, name))
        return Call(self, template, None, template.row, encode_untyped_args(kwargs), kwargs)

    def enqueue_many[T](self, calls: Iterable[Call[T]], connection: Any = None) -> list[Handle[T]]:
        """Enqueue `calls` atomically, and return their handles in the same order.

        Args:
            calls: Calls from `task.bind(...)` or `app.call(...)`. A generator is accepted.
            connection: A connection or session in whose transaction the calls are inserted.

        Raises:
            InvalidOption: An item is not a call of this app, or has a different connection.
            UnsupportedConnection: `connection` is async or not of a supported driver.
            DatabaseUnavailable: The app's pool cannot reach the database.
        """
        bulk = BulkReader(self, calls, connection)
        if bulk.is_fully_read:
            return self.enqueue_calls(bulk.first_batch, bulk.connection)
        return self._build_handles(
            bulk.definitions, insert_task_stream(self.db, bulk.read_batches())
        )

    async def aenqueue_many[T](
        self, calls: Iterable[Call[T]], connection: Any = None
    ) -> list[Handle[T]]:
        """The async form of `enqueue_many`. It accepts sync and async connections."""
        bulk = BulkReader(self, calls, connection)
        if bulk.is_fully_read:
            return await self.aenqueue_calls(bulk.first_batch, bulk.connection)
        inserted = await consume_in_thread(
            partial(insert_task_stream, self.db), bulk.read_batches()
        )
        return self._build_handles(bulk.definitions, inserted)

    def enqueue_calls[T](self, calls: Sequence[Call[T]], connection: Any) -> list[Handle[T]]:
        """Insert validated `calls` on `connection`, or through the pool if it is None."""
        inserted = self._insert(self.build_insert_params(calls), connection)
        if self.connection and calls and (transactions := find_joined_transactions(self)):
            run_coroutine(transactions.record_enqueue(connection, calls[0].name, blocking=True))
        return self._build_handles([call.template.definition for call in calls], inserted)

    async def aenqueue_calls[T](self, calls: Sequence[Call[T]], connection: Any) -> list[Handle[T]]:
        """The async form of `enqueue_calls`."""
        inserted = await self._ainsert(self.build_insert_params(calls), connection)
        if self.connection and calls and (transactions := find_joined_transactions(self)):
            await transactions.record_enqueue(connection, calls[0].name, blocking=False)
        return self._build_handles([call.template.definition for call in calls], inserted)

    async def record_signal(self, connection: Any, name: str, *, blocking: bool) -> None:
        """In a handler, have the attempt fail if `connection` is the app's and never commits."""
        if transactions := find_joined_transactions(self):
            await transactions.record_enqueue(connection, f"signal {name}", blocking=blocking)

    def run_queries[T](self, queries: QueryGenerator[T], connection: Any) -> T:
        """Run `queries` on `connection`, or through the pool if it is None."""
        if connection is None:
            return execute_queries(queries, self.db)
        db = adapt_connection(connection, self.schema, self.notify)
        if isinstance(db, AsyncAdapter):
            raise UnsupportedConnection(
                "this connection is async: await the method's async form, such as `asend_signal`"
            )
        return execute_queries(queries, db)

    async def arun_queries[T](self, queries: QueryGenerator[T], connection: Any) -> T:
        """The async form of `run_queries`. It accepts sync and async connections."""
        if connection is None:
            return await asyncio.to_thread(execute_queries, queries, self.db)
        db = adapt_connection(connection, self.schema, self.notify)
        if isinstance(db, AsyncAdapter):
            return await db.execute_queries(queries, atomic=False)
        return await db.run_in_thread(lambda: execute_queries(queries, db))

    def build_insert_params(self, calls: Sequence[Call[Any]]) -> list[InsertParams]:
        """Return the rows for `calls`, with the metadata that `before_enqueue` hooks add."""
        if not self._enqueue_hooks:
            return [(call.row, call.args) for call in calls]
        params = []
        for call in calls:
            outgoing = Outgoing(call.name, call.row.queue, decode_json(call.row.metadata or "{}"))
            for hook in self._enqueue_hooks:
                hook(outgoing)
            metadata = dump_metadata(outgoing.metadata)
            params.append((msgspec.structs.replace(call.row, metadata=metadata), call.args))
        return params

    def resolve_connection(self, connection: Any) -> Any:
        """Return `connection`, or if it is None the result of the app's `connection` setting."""
        if connection is not None or not self.connection:
            return connection
        connection = self.connection()
        if connection is not None and (transactions := find_joined_transactions(self)):
            transactions.default_connections[id(connection)] = connection
        return connection

    def _open_listen_connection(self) -> Connection:
        return open_listen_connection(self.data_source, self.listen_source, READ_TIMEOUT)

    def _insert(self, params: list[InsertParams], connection: Any) -> list[Inserted]:
        if connection is None:
            return insert_tasks(self.db, params)
        db = adapt_connection(connection, self.schema, self.notify)
        if isinstance(db, AsyncAdapter):
            raise UnsupportedConnection("this connection is async: use `await task.aenqueue(...)`")
        return insert_tasks(db, params)

    async def _ainsert(self, params: list[InsertParams], connection: Any) -> list[Inserted]:
        if connection is None:
            return await ainsert_tasks(self.db, params)
        db = adapt_connection(connection, self.schema, self.notify)
        if not isinstance(db, AsyncAdapter):
            return await db.run_in_thread(lambda: insert_tasks(db, params))
        queries = generate_insert_queries(params, self.notify)
        return await db.execute_queries(queries, atomic=needs_transaction(params))

    def _build_handles[T](
        self, definitions: list[TaskDefinition | None], inserted: list[Inserted]
    ) -> list[Handle[T]]:
        return [
            Handle(self, definition, id, created)
            for definition, (id, created) in zip(definitions, inserted, strict=True)
        ]
