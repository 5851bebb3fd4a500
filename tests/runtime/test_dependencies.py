"""`Depends` and async middleware."""

import asyncio
import functools
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar
from typing import Annotated

import fastapi
import psycopg
import pytest

from pgtasks import (
    App,
    ConfigurationError,
    Depends,
    InvalidOption,
    InvalidValue,
    Router,
    Suspend,
    current,
)
from pgtasks.db.urls import build_conninfo
from pgtasks.testing import drain
from tests.support.examples import run_python
from tests.support.waiting import wait_until


@pytest.fixture(params=["sync", "async"])
def declare(request, app):
    """Register a sync function as a handler of each kind, with one attempt."""

    def declare_task(function):
        @functools.wraps(function)
        async def call_async(*args, **kwargs):
            return function(*args, **kwargs)

        handler = function if request.param == "sync" else call_async
        return app.task(max_attempts=1)(handler)

    return declare_task


class Resource:
    is_open = False

    def __enter__(self):
        self.is_open = True
        return self

    def __exit__(self, *exception):
        self.is_open = False


def test_every_kind_of_provider_is_resolved_once_and_exits_in_reverse_order(app, declare):
    calls, shared = [], Resource()

    def provide_first():
        calls.append("enter 1")
        yield 1
        calls.append("exit 1")

    async def provide_second(first=Depends(provide_first)):
        yield first + 1
        calls.append("exit 2")

    @asynccontextmanager
    async def provide_third(second=Depends(provide_second)):
        yield second + 1
        calls.append("exit 3")

    async def provide_fourth():
        await asyncio.sleep(0)
        return 4

    @contextmanager
    def provide_fifth():
        yield 5

    @declare
    def handler(
        value: int,
        third=Depends(provide_third),
        first=Depends(provide_first),
        fourth=Depends(provide_fourth),
        fifth=Depends(provide_fifth),
        own=Depends(Resource),
        borrowed=Depends(lambda: shared),
        note: str = "",
    ):
        return [value, first, third, fourth, fifth, own.is_open, borrowed.is_open, current().args]

    handle = handler.enqueue(0, note="a")
    drain(app)
    arguments = {"value": 0, "note": "a"}
    assert handle.result() == [0, 1, 3, 4, 5, True, False, arguments]
    assert handle.info().args == arguments
    assert calls == ["enter 1", "exit 3", "exit 2", "exit 1"]


def test_a_generator_sees_exceptions_and_suspensions_and_cannot_suppress_them(app, declare):
    seen = []

    def provide_sync():
        with suppress(BaseException):
            yield

    async def provide_async():
        try:
            yield
        except BaseException as error:
            seen.append(type(error))

    @declare
    def handler(outer=Depends(provide_async), inner=Depends(provide_sync)):
        current().sleep("delay", 1)
        raise KeyError

    handler.enqueue()
    with pytest.raises(KeyError):
        drain(app)
    assert seen == [Suspend, KeyError]


@pytest.mark.parametrize("phase", ["enter", "exit"])
def test_an_error_in_a_provider_fails_the_attempt(app, declare, phase):
    async def provide():
        if phase == "exit":
            yield
        raise OSError(phase)

    declare(lambda value=Depends(provide): None).enqueue()
    with pytest.raises(OSError, match=phase):
        drain(app)


# A step does not search a module's containers, so only the injection shows it the connection.
CONNECTIONS_BY_TASK_ID = {}


@pytest.mark.parametrize("failure", ["the handler raises", "the provider rolls back"])
def test_a_step_joins_an_injected_connection_that_is_not_its_argument(app, url, sql, failure):
    sql("CREATE TABLE {schema}.effects (attempt int)")
    statement = f"INSERT INTO {app.schema}.effects VALUES (%s)"

    def connect():
        with psycopg.connect(build_conninfo(url)) as connection:
            CONNECTIONS_BY_TASK_ID[current().id] = connection
            yield connection
            if failure == "the provider rolls back" and current().attempt == 1:
                connection.rollback()

    def insert_effect() -> None:
        CONNECTIONS_BY_TASK_ID.pop(current().id).execute(statement, [current().attempt])

    @app.task(max_attempts=2)
    def handler(connection=Depends(connect)):
        current().step("insert", insert_effect)
        if failure == "the handler raises" and current().attempt == 1:
            raise OSError

    handler.enqueue()
    drain(app)
    assert sql("SELECT attempt FROM {schema}.effects") == [(2,)]


def test_worker_scope_resolves_once_retries_a_failure_and_exits_before_lifespans(app, declare):
    calls = []

    @app.lifespan
    def record_lifespan():
        yield
        calls.append("lifespan exits")

    def provide_settings():
        yield "settings"
        calls.append("settings exit")

    async def provide_pool(settings=Depends(provide_settings, scope="worker")):
        calls.append("pool enters")
        await asyncio.sleep(0.02)
        if len(calls) == 1:
            raise OSError
        yield settings
        calls.append("pool exits")

    task = declare(lambda pool=Depends(provide_pool, scope="worker"): pool)
    with app.worker(concurrency=4):
        failed = task.enqueue()
        wait_until(lambda: failed.info().state == "archived")
        handles = app.enqueue_many([task.bind()] * 8)
        assert {handle.result(timeout=30) for handle in handles} == {"settings"}
    assert calls == [*["pool enters"] * 2, "pool exits", "settings exit", "lifespan exits"]


def test_an_override_applies_at_any_depth_and_lifespans_can_be_skipped(app):
    app.lifespan(lambda: pytest.fail("the lifespan ran"))

    def provide_name(request): ...

    def provide_greeting(name=Depends(provide_name)):
        return f"hello {name}"

    router = Router()

    @router.batch_task
    def greet(items: list[str], greeting: str = Depends(provide_greeting)) -> list[str]:
        return [greeting + item for item in current().args["items"]]

    app.include_router(router)
    app.dependency_overrides[provide_name] = lambda: "test"
    handle = greet.enqueue("!")
    drain(app, lifespans=False)
    assert handle.result() == "hello test!"


def provide_value():
    return 1


def wrap_value(value=Depends(provide_value)): ...


def require_request(request): ...


def use_fastapi(value=fastapi.Depends(provide_value)): ...


@pytest.mark.parametrize(
    ("dependency", "overrides", "expected_message"),
    [
        (Depends(require_request), {}, "request of the provider require_request has no provider"),
        (Depends(use_fastapi), {}, r"give it a pgtasks.Depends"),
        (Depends(wrap_value, scope="worker"), {}, r"wrap_value .* outlive .*provide_value"),
        (
            Depends(provide_value),
            {provide_value: wrap_value},
            "cycle: wrap_value -> wrap_value, which overrides provide_value",
        ),
    ],
)
def test_an_unresolvable_dependency_is_named(app, dependency, overrides, expected_message):
    app.dependency_overrides.update(overrides)
    app.task(max_attempts=1)(lambda value=dependency: None).enqueue()
    with pytest.raises(ConfigurationError, match=expected_message):
        drain(app)


def test_a_misuse_of_depends_is_refused():
    def annotated(value: Annotated[int, Depends(provide_value)]): ...

    for expected_message, call in [
        ("provider of Depends must be", Depends),
        ("without calling it", lambda: Depends(contextmanager(lambda: (yield))())),
        ("scope must be", lambda: Depends(provide_value, scope="request")),
        ("must be its default", lambda: App().task(annotated)),
        ("by keyword", lambda: App().task(lambda a=Depends(provide_value), *rest: None)),
    ]:
        with pytest.raises(InvalidOption, match=expected_message):
            call()
    task = App().task(lambda value=Depends(provide_value), **extra: value.real)
    with pytest.raises(InvalidValue, match="value is injected"):
        task.bind(value=1)
    with pytest.raises(InvalidValue, match="too many"):
        task.bind(1)
    with pytest.raises(AttributeError, match="a direct call injects nothing"):
        task()


def test_async_middleware_sets_variables_and_suppresses_an_error(app, declare):
    tenant, calls = ContextVar("tenant", default=None), []

    @app.middleware
    def record_outer(ctx):
        yield
        calls.append(tenant.get())

    @app.middleware
    async def set_tenant(ctx):
        await asyncio.sleep(0)
        token, asyncio_task = tenant.set(ctx.args["name"]), asyncio.current_task()
        with suppress(KeyError):
            yield
        tenant.reset(token)
        calls.append(asyncio.current_task() is asyncio_task)

    @declare
    def handler(name: str):
        calls.append(tenant.get())
        raise KeyError

    handler.enqueue("acme")
    assert drain(app)[0].state == "completed"
    assert calls == ["acme", True, None]


PROGRAM = """
import os, pgtasks

app = pgtasks.App(schema=os.environ["SCHEMA"])

async def provide_pid():
    yield os.getpid()
    print("the provider has exited")

@app.task(isolated=True)
def compare(pid: int = pgtasks.Depends(provide_pid, scope="worker")) -> bool:
    return pid == os.getpid()
"""


def test_an_isolated_handler_resolves_providers_in_its_subprocess(app, url, tmp_path):
    (tmp_path / "shop.py").write_text(PROGRAM)
    handle = app.call("shop.compare").enqueue()
    command = ["-m", "pgtasks", "worker", "--app", "shop", "--burst"]
    output = run_python(tmp_path, *command, DATABASE_URL=url, SCHEMA=app.schema)
    assert handle.result(timeout=0) is True
    assert output.count("the provider has exited") == 1
