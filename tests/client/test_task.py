"""Declaring tasks and enqueueing them."""

import asyncio
import copy
import dataclasses
import enum
import json
import pickle
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from uuid import UUID, uuid4

import psycopg
import pydantic
import pytest

import pgtasks
from pgtasks import App, Exponential, InvalidOption, InvalidValue, Limit, PgtasksError
from pgtasks.codec import MAX_PAYLOAD
from pgtasks.db.urls import build_conninfo
from tests.support.running import run_burst_worker


class Size(enum.Enum):
    SMALL = "s"


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


@dataclasses.dataclass
class Parcel:
    id: UUID
    size: Size
    price: Decimal
    sent: datetime
    label: bytes
    tags: set[str]
    box: tuple[int, int]


def test_typed_arguments_and_results_arrive_as_they_were_sent(app):
    @app.task
    def echo(parcel: Parcel) -> Parcel:
        return parcel

    @app.task
    async def plain(value):
        return value

    parcel = Parcel(uuid4(), Size.SMALL, Decimal("1.10"), datetime.now(UTC), b"\0", {"a"}, (1, 2))
    value = {"z": 111111111111111111, "a": [1e22, 2**70, "\\u0000 \x1e 😀", None]}
    typed, untyped = app.enqueue_many([echo.bind(parcel), plain.bind(value)])
    annotated = app.enqueue_many([plain.bind(value), plain.bind("")])
    run_burst_worker(app)

    assert typed.result() == parcel
    assert repr([handle.result() for handle in (untyped, *annotated)]) == repr([value, value, ""])


def test_invalid_input_is_named_in_the_error_and_the_caller_can_still_commit(app, url, sql):
    @app.task
    def save(count: int = 0, ratio: float = 0, text: str = "", login: Login | None = None): ...

    with psycopg.connect(build_conninfo(url)) as connection:
        task = save.using(connection)
        task.enqueue(1)
        for enqueue, named in [
            (lambda: task.enqueue(ratio=float("nan")), "ratio.*nan"),
            (lambda: task.enqueue(text="\ud800"), "text.*surrogate"),
            (lambda: task.enqueue(text="a\0"), "text.*NUL"),
            (lambda: task.enqueue(count="seven"), "count.*'seven'"),
            (lambda: task.enqueue(login=Login(password="hunter2")), "login.password"),
            (lambda: task.enqueue(text="x" * MAX_PAYLOAD), "over the limit"),
            (lambda: task.enqueue(cuont=1), "cuont"),
            (lambda: task.using(run_at=datetime(2030, 1, 1)).enqueue(), "run_at.*2030-01-01"),
            (lambda: task.using(queue=" ").enqueue(), "queue.*' '"),
            (lambda: task.using(metadata={"at": object()}).enqueue(), "metadata"),
            (lambda: app.call("save", ratio=float("inf")).using(connection).enqueue(), "ratio"),
            (lambda: app.enqueue_many([task.bind(2), save]), "task.bind"),
            (lambda: app.enqueue_many(task.bind(count) for count in (2, "3")), "count"),
        ]:
            with pytest.raises(PgtasksError, match=named):
                enqueue()

    assert sql("SELECT args FROM {schema}.tasks") == [({"count": 1},)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_attemps": 3}, "did you mean max_attempts"),
        ({"max_attempts": 0}, "max_attempts.*not 0"),
        ({"priority": True}, "priority.*True"),
        ({"priority": 2**31}, "priority"),
        ({"delay": -1}, "delay.*-1"),
        ({"timeout": "5"}, "timeout.*'5'"),
        ({"queue": "a,b"}, "'a,b'"),
        ({"backoff": Exponential}, "backoff must be like"),
        ({"delay": 1, "run_at": datetime.now(UTC)}, "not both"),
        ({"throttle": 5}, "throttle needs a key"),
        ({"unique": True, "debounce": 1, "delay": 1}, "contradict"),
        ({"limit": 3}, "Limit"),
        ({"dead_letter": print}, "made with @app.task"),
        ({"metadata": [1]}, "must be a dict"),
    ],
)
def test_an_invalid_option_is_rejected_on_the_decorator_and_in_using(options, message):
    app = App()
    with pytest.raises(InvalidOption, match=message):
        app.task(name="declared", **options)(lambda: None)
    with pytest.raises(InvalidOption, match=message):
        app.task(name="plain")(lambda: None).using(**options)


def test_what_cannot_be_a_task_is_rejected_when_declared():
    app = App()
    task = app.task(name="taken", aliases="former")(lambda order: None)

    def generator():
        yield

    for declare, message in [
        (lambda: app.task("a name"), "by keyword"),
        (lambda: app.task(generator), "generator"),
        (lambda: app.task(name="former")(lambda: None), "two tasks are named 'former'"),
        (lambda: app.task(lane="{account}")(lambda order: None), "not a parameter"),
        (lambda: app.task(serializer=object())(lambda: None), "dumps and loads"),
        (lambda: task.using(isolated=True), "only be set on the @app.task decorator"),
        (lambda: task.using(backoff=lambda ctx, error: 1), "only @app.task takes a function"),
        (lambda: Limit("api"), "limits nothing"),
    ]:
        with pytest.raises(InvalidOption, match=message):
            declare()


def test_a_method_is_rejected_when_declared_and_a_static_method_is_not():
    app = App()

    class Mailer:
        def send(self, order_id): ...

        @classmethod
        def flush(cls): ...

        @app.task
        @staticmethod
        def count(order_id):
            return order_id

    for method in Mailer.send, vars(Mailer)["flush"]:
        with pytest.raises(InvalidOption, match=r"Mailer\.\w+ is a .*method.*static method"):
            app.task(method)
    for task in Mailer().count, app.task(Mailer().send):
        assert json.loads(task.bind(1).args) == {"order_id": 1}


MODULE_APP = App()


@MODULE_APP.task(lane="{number}")
def double_number(number: int) -> int:
    return 2 * number


renamed_task = MODULE_APP.task(name="renamed")(lambda: None)


def test_a_task_is_pickled_and_copied_by_reference_like_a_function():
    for task in double_number, renamed_task:
        assert pickle.loads(pickle.dumps(task)) is copy.copy(task) is copy.deepcopy(task) is task

    urgent = double_number.using(priority=9).using(limit=Limit("api", concurrency=1))
    for duplicate in pickle.loads(pickle.dumps(urgent)), copy.deepcopy(urgent):
        assert (duplicate.app, duplicate.bind(1).row) == (MODULE_APP, urgent.bind(1).row)


def test_calling_a_task_calls_its_function_and_needs_no_database():
    app = App()

    @app.task
    def double(number: int) -> int:
        """Twice as much."""
        return 2 * number

    @app.task
    async def halve(number: int) -> int:
        return number // 2

    assert (double(2), asyncio.run(halve(8)), double.__doc__) == (4, 4, "Twice as much.")


def test_using_chains_and_does_not_mutate_the_original(app):
    @app.task(queue="mail", priority=1, delay=timedelta(hours=1), metadata={"team": "shop"})
    def send(): ...

    at = datetime(2100, 1, 1, tzinfo=UTC)
    urgent = send.using(priority=9, metadata={"user": 7}).using(run_at=at, max_attempts=None)
    changed, plain = urgent.bind().using(queue="Mail").enqueue().info(), send.enqueue().info()

    assert (changed.queue, changed.priority, changed.max_attempts) == ("Mail", 9, None)
    assert (changed.run_at, changed.metadata) == (at, {"team": "shop", "user": 7})
    assert (plain.queue, plain.priority, plain.max_attempts) == ("mail", 1, 20)
    assert plain.run_at - plain.created_at == timedelta(hours=1)
    assert plain.metadata == {"team": "shop"}


def test_keys_are_templates_on_the_decorator_and_literal_in_using(app):
    @app.task(lane="account:{account}", limit=Limit("api:{region}", concurrency=1))
    def charge(account: int, region: str = "eu"): ...

    assert charge.enqueue(7).info().gates == ["lane:account:7", "limit:api:eu"]
    assert charge.using(lane="{account}", limit=None).enqueue(7).info().gates == ["lane:{account}"]


def test_equal_sets_and_dicts_make_one_key(app):
    @app.task(unique="{ids} {where}")
    def export(ids: set[int], where: dict[str, int]): ...

    first = export.enqueue({0, 8}, {"a": 1, "b": 2})
    assert export.enqueue({8, 0}, {"b": 2, "a": 1}).id == first.id
    assert first.info().unique_key.endswith("[0, 8] {'a': 1, 'b': 2}")


def test_enqueue_many_rejects_calls_that_cannot_commit_together(app, url, sql):
    with psycopg.connect(build_conninfo(url)) as one, psycopg.connect(build_conninfo(url)) as other:
        call = app.call("send")
        with pytest.raises(InvalidOption, match="a different connection"):
            app.enqueue_many([call, call.using(one)], other)
        with pytest.raises(InvalidOption, match="another app"):
            app.enqueue_many([call, App().call("send")])

    assert app.enqueue_many([]) == []
    assert sql("SELECT count(*) FROM {schema}.tasks") == [(0,)]


@pytest.mark.parametrize("serializer", [pickle, json])
def test_a_serializer_carries_arguments_and_results(app, serializer):
    @app.task(serializer=serializer)
    def grow(value):
        return value * 2

    handle = grow.enqueue(float("inf"))
    by_name = app.call(grow.name, value=2).enqueue()
    with pytest.raises(InvalidValue, match="serializer failed"):
        grow.enqueue(lambda: None)
    run_burst_worker(app)

    assert handle.result() == float("inf")
    assert grow.handle(by_name.id).result() == 4


def test_a_handler_that_gained_a_parameter_and_a_new_name_runs_older_tasks(app, url, schema):
    @app.task(name="greet")
    def old(name: str): ...

    handle = old.enqueue("Ada")
    newer = App(url, schema=schema)

    @newer.task(name="welcome", aliases=["greet"])
    def new(name: str, greeting: str = "Hello") -> str:
        return f"{greeting} {name} {pgtasks.current().attempt}"

    run_burst_worker(newer)
    newer.close()

    assert handle.info().result == "Hello Ada 1"


MODULE = """
from pgtasks import App
app = App()
@app.task
def send(): ...
print(send.name)
"""


def run_python(directory, *arguments):
    return subprocess.check_output([sys.executable, *arguments], cwd=directory, text=True).split()


@pytest.mark.parametrize(
    "invocation", [["shop/mail.py"], ["-m", "shop.mail"], ["-c", "import shop.mail"]]
)
def test_a_name_is_the_same_however_its_module_is_run(tmp_path, invocation):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop/__init__.py").touch()
    (tmp_path / "shop/mail.py").write_text(MODULE)

    assert run_python(tmp_path, *invocation) == ["shop.mail.send"]


def test_a_script_in_a_namespace_package_is_recognised_unless_that_is_ambiguous(tmp_path):
    (tmp_path / "base.py").write_text("from pgtasks import App\napp = App()")
    for package in ("shop", "blog"):
        (tmp_path / package).mkdir()
        (tmp_path / package / "mail.py").write_text(
            "from base import *\n@app.task\ndef send(): ..."
        )
    check = "print('mail.send' in app.handlers)"
    program = f"from base import app; import shop.mail; {check}; import blog.mail; {check}"

    assert run_python(tmp_path, "-c", program) == ["True", "False"]
