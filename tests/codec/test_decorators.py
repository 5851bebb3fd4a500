"""Handlers under `functools.wraps` decorators: an enqueued call is the same as a direct call."""

import asyncio
import functools
import pickle
from uuid import UUID

import pytest

from pgtasks import App, InvalidValue
from pgtasks.testing import drain

ID = UUID(int=7)


class Session:
    def __repr__(self):
        return "session"


def report_call(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        function(*args, **kwargs)
        return repr((args, kwargs))

    return wrapper


def supply_keyword(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, session=Session(), **kwargs)

    return wrapper


def supply_first(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(Session(), *args, **kwargs)

    return wrapper


def supply_if_missing(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        kwargs.setdefault("session", Session())
        return function(*args, **kwargs)

    return wrapper


def supply_explicitly(function):
    @functools.wraps(function)
    def wrapper(first):
        return function(first, Session())

    return wrapper


def supply_in_thread(function):
    @functools.wraps(function)
    async def wrapper(*args, **kwargs):
        return await asyncio.to_thread(function, Session(), *args, **kwargs)

    return wrapper


def add_keyword(function):
    @functools.wraps(function)
    def wrapper(*args, tenant: UUID | None = None, **kwargs):
        return f"{tenant!r} {function(*args, **kwargs)}"

    return wrapper


def add_first(function):
    @functools.wraps(function)
    def wrapper(language, *args, **kwargs):
        return f"{language} {function(*args, **kwargs)}"

    return wrapper


def pop_keyword(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return f"{kwargs.pop('language')} {function(*args, **kwargs)}"

    return wrapper


def supply_without_source(function):
    scope = {"function": function, "Session": Session}
    wrapper = eval("lambda *a, **k: function(*a, session=Session(), **k)", scope)
    return functools.wraps(function)(wrapper)


def plain(order: UUID, count: int = 1, *, note: str = "") -> str:
    return repr((order, count, note))


def session_last(order: UUID, session: Session) -> str:
    return repr((order, session))


def session_first(session: Session, order: UUID, count: int = 1) -> str:
    return repr((session, order, count))


class Service:
    @report_call
    def run(self, order: UUID) -> str: ...


CALLS = [
    (report_call(plain), (ID,), {}),
    (report_call(plain), (ID, 2), {"note": "a"}),
    (report_call(plain), (), {"note": "a", "order": ID}),
    (report_call(lambda order: None), (), {"order": 1}),
    (report_call(lambda order, force=False: None), (1,), {}),
    (report_call(lambda order=0, force=False: None), (), {"force": True, "order": 1}),
    (report_call(lambda order, /, *rest, **more: None), (1, 2), {"a": 3}),
    (report_call(lambda: None), (), {}),
    (supply_keyword(session_last), (ID,), {}),
    (supply_keyword(session_first), (), {"order": ID}),
    (supply_first(session_first), (ID, 2), {}),
    (supply_first(session_first), (), {"order": ID}),
    (supply_if_missing(session_last), (ID,), {}),
    (supply_explicitly(session_last), (ID,), {}),
    (supply_without_source(session_last), (ID,), {}),
    (add_keyword(plain), (ID,), {"tenant": ID}),
    (add_first(plain), ("de", ID), {"count": 2}),
    (pop_keyword(plain), (ID,), {"language": "de"}),
    (report_call(add_keyword(supply_first(session_first))), (ID,), {"tenant": ID, "count": 2}),
    (functools.cache(supply_first(session_first)), (ID,), {}),
    (Service().run, (ID,), {}),
]


def test_a_decorator_sees_the_call_as_in_a_direct_call(app):
    handles = [
        app.task(name=f"task{index}")(function).enqueue(*args, **kwargs)
        for index, (function, args, kwargs) in enumerate(CALLS)
    ]
    drain(app)

    expected = [function(*args, **kwargs) for function, args, kwargs in CALLS]
    assert [handle.result(5) for handle in handles] == expected


def test_the_call_shape_survives_a_serializer_and_a_bulk_enqueue(app):
    task = app.task(name="pickled", serializer=pickle)(report_call(plain))
    handles = app.enqueue_many([task.bind(1, count=2), task.bind(order=1), task.bind(1, 2)])
    drain(app)

    assert [h.result(5) for h in handles] == [task(1, count=2), task(order=1), task(1, 2)]


def test_arguments_are_stored_by_name_so_sql_and_key_templates_work(app, sql):
    task = app.task(name="archive", lane="{order}")(supply_in_thread(session_first))
    handle = task.enqueue(ID, 2)
    [(id,)] = sql("SELECT {schema}.enqueue('archive', %s)", [f'{{"order": "{ID}"}}'])
    info = handle.info()
    drain(app)

    assert (info.args, info.gates) == ({"order": str(ID), "count": 2}, [f"lane:{ID}"])
    assert handle.result(5) == repr((Session(), ID, 2))
    assert task.handle(id).result(5) == repr((Session(), ID, 1))


def test_a_row_without_a_call_shape_is_passed_as_in_release_0_1_0(app):
    app.task(name="required")(report_call(lambda order: None))
    app.task(name="optional")(report_call(lambda order, force=False: None))
    handles = [app.call(name, order=1).enqueue() for name in ("required", "optional")]
    drain(app)

    assert [handle.result(5) for handle in handles] == ["((1,), {})", "((), {'order': 1})"]


def test_the_unique_key_depends_on_neither_the_call_shape_nor_the_decorator():
    decorated = App().task(name="send", unique=True)(report_call(plain))
    undecorated = App().task(name="send", unique=True)(plain)
    calls = [decorated.bind(ID, 2), decorated.bind(count=2, order=ID), undecorated.bind(ID, 2)]

    key_of_release_0_1_0 = '4:send:{"count":2,"order":"00000000-0000-0000-0000-000000000007"}'
    assert {call.row.unique_key for call in calls} == {key_of_release_0_1_0}


@pytest.mark.parametrize(
    ("function", "args", "kwargs", "message"),
    [
        (report_call(plain), (), {}, "missing a required argument: 'order'"),
        (report_call(plain), (ID,), {"delay": 1}, r"\.using"),
        (supply_first(session_first), (1,), {}, "argument order: the int 1"),
        (supply_keyword(session_last), (ID,), {"session": 1}, r"fit session_last\(order\)"),
        (add_keyword(plain), (ID,), {"tenant": 1}, "argument tenant"),
        (pop_keyword(plain), (1,), {}, "argument order"),
    ],
)
def test_an_invalid_call_is_rejected_at_enqueue(function, args, kwargs, message):
    with pytest.raises(InvalidValue, match=message):
        App().task(function).bind(*args, **kwargs)


def test_a_decorator_may_return_another_type_than_the_annotated_one(app):
    @app.task
    @report_call
    def count() -> int: ...

    handle = count.enqueue()
    drain(app)
    assert handle.result(5) == "((), {})"
