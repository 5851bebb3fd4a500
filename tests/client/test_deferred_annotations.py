"""Annotations whose names are imported under TYPE_CHECKING, or defined further down."""

import types
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pgtasks import Constant, current
from pgtasks.testing import drain

if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence


def test_a_name_that_never_resolves_is_treated_as_no_annotation(app):
    @app.task
    def add_amounts(amounts: Sequence[int]) -> Sequence[int]:
        return [sum(amounts)]

    handle = add_amounts.enqueue([1, 2])
    drain(app)
    assert handle.result(5) == [3]


def test_a_name_defined_after_the_task_resolves_on_first_use(app):
    @app.task(lane="order:{order.number}")
    def copy_order(order: Order) -> Order:
        return Order(order.number + 1)

    @dataclass
    class Order:
        number: int

    handle = copy_order.enqueue(Order(1))
    drain(app)
    assert handle.result(5) == Order(2)


def test_a_name_in_a_partially_imported_module_resolves_on_first_use(app):
    models = types.ModuleType("models")

    @app.task(lane="{amounts}")
    def get_type_name(amounts: models.Amounts) -> str:
        return type(amounts).__name__

    models.Amounts = tuple[int, ...]
    handle = get_type_name.enqueue((1,))
    drain(app)
    assert handle.result(5) == "tuple"


def test_a_lifespan_may_have_an_unresolved_annotation(app):
    phases = []

    @app.lifespan
    def record_phases() -> Iterator[None]:
        phases.append("enter")
        yield
        phases.append("exit")

    drain(app)
    assert phases == ["enter", "exit"]


def test_a_step_with_an_unresolved_annotation_runs_once(app):
    calls = []

    def charge(amounts: Sequence[int]) -> Sequence[int]:
        calls.append(amounts)
        return amounts

    @app.task(backoff=Constant(0))
    def checkout():
        return current().step("charge", charge, [5])

    handle = checkout.enqueue()
    drain(app)
    assert (handle.result(5), calls) == ([5], [[5]])
