"""Routers, defaults, routes and app factories."""

from datetime import timedelta

import pytest

from pgtasks import (
    App,
    ConfigurationError,
    DeadLetter,
    Event,
    InvalidOption,
    Router,
    SkipRetry,
    current,
)
from pgtasks.client.loader import load_app
from pgtasks.testing import drain, enqueued
from tests.support.examples import run_python


def test_each_option_comes_from_the_source_with_the_highest_precedence():
    sources = ["defaults", "router", "include", "decorator", "route", "using"]
    for count in range(1, len(sources) + 1):
        options = {source: {} for source in sources}
        options |= {name: {"queue": name, "metadata": {name: 1}} for name in sources[:count]}
        app = App(defaults=options["defaults"], routes={"shop.*": options["route"]})
        router = Router(**options["router"])
        task = router.task(name="shop.send", **options["decorator"])(lambda: None)
        early_copy = task.using(**options["using"])
        app.include_router(router, **options["include"])
        for copy in (early_copy, task.using(**options["using"])):
            assert copy.bind().row.queue == sources[count - 1]
            assert list(copy.template.options.metadata) == sources[:count]
            assert copy.name == "shop.send"


def test_routes_apply_to_the_apps_own_tasks_and_to_calls_by_name(app):
    routes = {"reports.*": {"queue": "slow", "lane": "{day}"}, "reports.daily": {"queue": "daily"}}
    app.configure(routes=routes, defaults={"max_attempts": 5, "deadline": timedelta(hours=1)})
    app.task(name="reports.weekly", queue="ignored")(lambda day: day)
    app.task(name="reports.daily")(lambda day: day).enqueue(1)
    app.call("reports.weekly", day=2).enqueue()
    assert [info.queue for info in enqueued(app)] == ["daily", "slow"]
    assert [(info.result, info.max_attempts) for info in drain(app)] in (
        [(1, 5), (2, 5)],
        [(2, 5), (1, 5)],
    )


def test_retry_on_and_a_backoff_function_are_inherited(app):
    delays = []
    app.configure(defaults={"backoff": lambda ctx, error: delays.append(1) or 1})
    router = Router(retry_on=ConnectionError)

    @router.task
    def fail() -> None:
        raise ConnectionError if current().attempt == 1 else ValueError

    app.include_router(router)
    fail.enqueue()
    assert drain(app, raise_errors=False)[0].attempt == 2
    assert delays == [1]


def test_a_router_has_every_declaring_decorator(app):
    router, received = Router(queue="billing"), []

    @router.batch_task(max_size=2)
    def double(items: list[int]) -> list[int]:
        return [item * 2 for item in items]

    @router.subscribe("completed", names=double)
    def record_event(event: Event) -> None:
        received.append(current().queue)

    router.schedule("nightly", double.bind(4), cron="0 3 * * *")
    app.include_router(router, queue="included")
    assert double([1]) == [2]
    assert list(app.schedules) == ["nightly"]
    del app.schedules["nightly"]
    handle = double.enqueue(3)
    drain(app)
    assert handle.result() == 6
    assert received == ["included"]


def test_a_schedule_gets_the_options_of_the_including_app():
    router, app = Router(), App(routes={"report": {"queue": "slow"}})
    report = router.task(name="report")(lambda day: None)
    router.schedule("nightly", report.using(priority=3).bind(1), every=60)
    app.include_router(router)
    timing = {"every": 60}
    expected = app.build_schedule("nightly", report.using(priority=3).bind(1), timing)
    assert app.schedules["nightly"] == expected


def test_a_task_declared_after_the_inclusion_is_registered(app):
    app.include_router(router := Router(), queue="late")
    handle = router.task(name="late")(lambda: current().queue).enqueue()
    drain(app)
    assert handle.result() == "late"


def test_an_inherited_dead_letter_task_has_its_own_queue_and_no_dead_letter(app):
    router = Router()

    @router.task
    def fail() -> None:
        raise SkipRetry

    @router.task
    def report_failure(letter: DeadLetter) -> None:
        raise SkipRetry

    app.include_router(router, queue="billing", dead_letter=report_failure)
    fail.enqueue()
    infos = drain(app, raise_errors=False)
    assert [(i.name, i.queue) for i in infos] == [
        (fail.name, "billing"),
        (report_failure.name, "billing"),
    ]


def test_a_cycle_of_dead_letter_tasks_is_refused():
    router = Router()
    first = router.task(name="first")(lambda letter: None)
    second = router.task(name="second", dead_letter=first)(lambda letter: None)
    with pytest.raises(InvalidOption, match="cycle: first -> second -> first"):
        App().include_router(router, dead_letter=second)


def test_a_handler_enqueues_through_its_own_app_if_two_include_the_router(app):
    router = Router()
    child = router.task(name="child")(lambda: current().queue)
    parent = router.task(name="parent")(lambda: current().child("a", child.bind()))
    app.include_router(router, queue="first")
    handle = parent.enqueue()
    (other := App()).include_router(router, queue="second")
    assert parent.app is other
    drain(app)
    assert handle.result() == "first"


@pytest.mark.parametrize(
    "use",
    [
        lambda app, task: task.enqueue(1),
        lambda app, task: task.handle(1).info(),
        lambda app, task: app.enqueue_many([task.bind(1)]),
        lambda app, task: app.schedule("a", task.bind(1), every=1),
        lambda app, task: app.task(dead_letter=task)(lambda: None),
    ],
)
def test_a_router_that_is_not_included_is_named_in_the_error(use):
    task = Router().task(name="send")(lambda value: None)
    with pytest.raises(ConfigurationError, match=r"send is declared on a Router.*include_router"):
        use(App(), task)


@pytest.mark.parametrize(
    ("expected_message", "call"),
    [
        ("did you mean queue", lambda: Router(queu="a")),
        ("name can only be set", lambda: App().include_router(Router(), name="a")),
        ("defaults: priority", lambda: App(defaults={"priority": "high"})),
        (r"routes\['a'\] must be a dict", lambda: App(routes={"a": "slow"})),
        ("routes must map", lambda: App(routes=["a"])),
        ("task a: .*tenant", lambda: App(defaults={"lane": "{tenant}"}).task(name="a")(lambda: 1)),
    ],
)
def test_an_invalid_option_is_refused_with_its_source(expected_message, call):
    with pytest.raises(InvalidOption, match=expected_message):
        call()


def test_a_second_inclusion_and_late_defaults_are_refused():
    app, router = App(), Router()
    router.task(name="a")(lambda: None)
    app.include_router(router)
    with pytest.raises(ConfigurationError, match="already included"):
        app.include_router(router)
    with pytest.raises(ConfigurationError, match="defaults cannot change"):
        app.configure(defaults={"queue": "a"})


ROUTER = Router()


def create_app(queue="default"):
    return App(defaults={"queue": queue}) if queue else None


def test_a_factory_is_called_with_literal_arguments():
    assert load_app(f"{__name__}:create_app(queue='a:b.c')").defaults == {"queue": "a:b.c"}


@pytest.mark.parametrize(
    ("attribute", "expected_message"),
    [
        ("create_app", r"write '.*:create_app\(\)'"),
        ("create_app(None)", "returned None"),
        ("create_app(name)", "as literals"),
        ("create_app(1, 2)", "too many"),
        ("create_app(", "cannot call"),
        ("missing()", "that exists"),
        ("ROUTER", "it is a Router"),
    ],
)
def test_an_invalid_factory_is_refused(attribute, expected_message):
    with pytest.raises(ConfigurationError, match=expected_message):
        load_app(f"{__name__}:{attribute}")


PROGRAM = """
import os, pgtasks

router = pgtasks.Router()

@router.task(isolated=True)
def get_queue() -> str:
    return pgtasks.current().queue

def create_app():
    app = pgtasks.App(schema=os.environ["SCHEMA"])
    app.include_router(router, queue="billing")
    return app
"""


def test_a_worker_runs_an_isolated_router_task_from_a_factory(app, url, tmp_path):
    (tmp_path / "shop.py").write_text(PROGRAM)
    handle = app.call("shop.get_queue").enqueue()
    command = ["-m", "pgtasks", "worker", "--app", "shop:create_app()", "--burst"]
    run_python(tmp_path, *command, DATABASE_URL=url, SCHEMA=app.schema)
    assert handle.result(timeout=0) == "billing"
