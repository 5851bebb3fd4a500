"""`Router`: declarations that are made without an app, and registered when an app includes them."""

from collections.abc import Callable, Mapping
from functools import update_wrapper
from typing import Any, Protocol, Unpack, cast
from weakref import WeakKeyDictionary

from pgtasks.client.batch_task import BatchTask
from pgtasks.client.declarations import AnyTask, Declarer, TaskClass
from pgtasks.client.definition import CallTemplate, TaskDefinition, TaskRegistry
from pgtasks.client.missing_app import MissingApp
from pgtasks.client.task import Call, Enqueuer, Task
from pgtasks.errors import ConfigurationError, InvalidOption
from pgtasks.model.option_layers import merge_layers, validate_declared_options
from pgtasks.model.options import DeclaredOptions
from pgtasks.model.timing import TimingOptions
lazy from pgtasks.client.context import current_attempt


class IncludingApp(Protocol):
    """The part of `Client` that a router uses."""

    routers: dict[Router, dict[str, Any]]
    router_tasks: dict[RouterTask, AnyTask]
    handlers: TaskRegistry

    def resolve_options(self, name: str, declared: Mapping[str, Any]) -> dict[str, Any]: ...
    def add_task(self, definition: TaskDefinition, task_class: TaskClass) -> AnyTask: ...
    def add_schedule(self, name: str, call: Call[Any], timing: TimingOptions) -> None: ...
    def add_subscription(
        self, task: AnyTask, kinds: list[str], name_patterns: list[str]
    ) -> None: ...


class RouterTask(Task[..., Any, Any]):
    """A router's task. It delegates to its form in an app, which has that app's options.

    The app is that of the running handler if it includes the router, or else the last to include
    it. So an app factory can be called several times in one process.
    """

    def __init__(self, router: Router, task: AnyTask) -> None:
        self.connection = task.connection
        self._original = None
        self.router = router
        # The form in the app that included the router last. Until then its app is a `MissingApp`.
        self.latest_task = task
        self._overrides: Mapping[str, Any] = {}
        self._cached_template: CallTemplate | None = None

    @property
    def app(self) -> Enqueuer:  # type: ignore[override]
        return self._get_current_task().app

    @property
    def definition(self) -> TaskDefinition:  # type: ignore[override]
        return self._get_current_task().definition

    @property
    def template(self) -> CallTemplate:  # type: ignore[override]
        base, cached = self._get_current_task().template, self._cached_template
        if not self._overrides:
            return base
        if cached is None or cached.definition is not base.definition:
            self._cached_template = cached = CallTemplate(
                base.name, base.definition, self._overrides
            )
        return cached

    def get_included_task(self, app: IncludingApp) -> AnyTask:
        """Return this task's form in `app`. Raise `ConfigurationError` if `app` has none."""
        if (task := app.router_tasks.get(self._get_original())) is None:
            raise MissingApp(self.name).create_error()
        if not self._overrides:
            return task
        return task._derive(CallTemplate(task.name, task.definition, self._overrides), None)

    def _get_original(self) -> RouterTask:
        return cast(RouterTask, self._original or self)

    def _get_current_task(self) -> AnyTask:
        original = self._get_original()
        if len(self.router.apps) > 1 and (attempt := current_attempt.get(None)):
            app = cast(IncludingApp, attempt[0].app)
            return app.router_tasks.get(original, original.latest_task)
        return original.latest_task

    def _derive(self, template: CallTemplate, connection: Any) -> AnyTask:
        original = self._get_original()
        task = type(self)(self.router, original.latest_task)
        task._original, task.connection = original, connection
        task._overrides, task._cached_template = template.overrides, template
        return task


class _RouterBatchTask(RouterTask, BatchTask[Any, Any, Any]):
    """A router's batch handler."""


class Router(Declarer):
    """Declares tasks, schedules and subscribers without an app. See `App.include_router`."""

    def __init__(self, **options: Unpack[DeclaredOptions]) -> None:
        """Create a router whose tasks have `options`, as in `App.task`, unless they override them.

        Raises `InvalidOption` if an option is invalid.
        """
        self._options = validate_declared_options(options)
        # The apps that have included the router, in that order.
        self.apps: WeakKeyDictionary[IncludingApp, None] = WeakKeyDictionary()
        self._tasks: dict[RouterTask, tuple[TaskDefinition, TaskClass]] = {}
        # Each makes one declaration in an app.
        self._registrations: list[Callable[[IncludingApp], object]] = []

    def register_with(self, app: IncludingApp, options: dict[str, Any]) -> None:
        """Make every declaration in `app`, also later ones, with `options` over the router's."""
        if self in app.routers:
            raise ConfigurationError(
                "the app has already included this router: remove one include_router call"
            )
        app.routers[self], self.apps[app] = options, None
        for register in self._registrations:
            register(app)

    def add_task(self, definition: TaskDefinition, task_class: TaskClass) -> AnyTask:
        """Return the task of `definition`, which can enqueue once the router is included."""
        definition.is_from_router = True
        name = definition.name
        local = definition.with_options(merge_layers(name, self._options, definition.options))
        unincluded = task_class(
            cast(Enqueuer, MissingApp(name)), local, CallTemplate(name, local), None
        )
        task = (_RouterBatchTask if definition.batch else RouterTask)(self, unincluded)
        update_wrapper(task, definition.function, updated=())
        self._tasks[task] = definition, task_class
        self._add_registration(lambda app: self._register_task(app, task))
        return task

    def add_schedule(self, name: str, call: Call[Any], timing: TimingOptions) -> None:
        """Declare the schedule in each including app, with that app's options for `call`."""
        self._add_registration(lambda app: app.add_schedule(name, _rebind_call(call, app), timing))

    def add_subscription(self, task: AnyTask, kinds: list[str], name_patterns: list[str]) -> None:
        """Make `task` a subscriber in each including app."""
        get_task = cast(RouterTask, task).get_included_task
        self._add_registration(
            lambda app: app.add_subscription(get_task(app), kinds, name_patterns)
        )

    def _add_registration(self, register: Callable[[IncludingApp], object]) -> None:
        for app in list(self.apps):
            register(app)
        self._registrations.append(register)

    def _register_task(self, app: IncludingApp, task: RouterTask, *sources: RouterTask) -> None:
        """`sources` are the tasks that have led to `task` through their `dead_letter`."""
        if task in app.router_tasks:
            return
        if task in sources:
            names = " -> ".join(source.name for source in (*sources, task))
            raise InvalidOption(f"dead_letter cycle: {names}; pass dead_letter=None to one task")
        definition, task_class = self._tasks[task]
        name = definition.name
        options = merge_layers(name, self._options, app.routers[self], definition.options)
        # An inherited dead-letter task may be declared later, and its queue is needed now.
        if (target := app.resolve_options(name, options).get("dead_letter")) in self._tasks:
            self._register_task(app, target, *sources, task)
        included = app.add_task(definition.with_options(options), task_class)
        app.router_tasks[task] = task.latest_task = included


def _rebind_call(call: Call[Any], app: IncludingApp) -> Call[Any]:
    """Return `call` with the options that its task has in `app`."""
    declared = call.template.definition if isinstance(call, Call) else None
    if declared is None or not declared.is_from_router:
        return call
    definition = app.handlers.get(call.name)
    if definition is None or definition.function is not declared.function:
        raise MissingApp(call.name).create_error()
    template = CallTemplate(call.name, definition, call.template.overrides)
    row = template.build_row(call.args)
    return Call(cast(Enqueuer, app), template, call.connection, row, call.args)
