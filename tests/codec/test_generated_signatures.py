"""A seeded property test: generated handlers receive equal values, or enqueueing refuses them.

Each seed generates the source of a module, so that annotations are deferred as in a user's code.
"""

import importlib.util
import os
import random
import re
import sys
from typing import NamedTuple

import pytest

from pgtasks import InvalidValue
from pgtasks.testing import drain

SEEDS = range(40 if os.environ.get("PGTASKS_TEST_LONG") else 2)
HANDLER_COUNT = 100

PREAMBLE = """
import enum, functools, typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, NewType, ReadOnly, TypedDict
from uuid import UUID
from zoneinfo import ZoneInfo
import msgspec, pydantic

if typing.TYPE_CHECKING:
    from nowhere import Missing

type Json = dict[str, Json] | list[Json] | str | int | float | bool | None
type Pair[T] = tuple[T, T]
type Tree[T] = dict[str, Tree[T]] | tuple[T]
Level = enum.Enum("Level", {"LOW": "low", "HIGH": "high"})
Rate = enum.Enum("Rate", {"REDUCED": 0.07, "FULL": 0.19})
BERLIN = ZoneInfo("Europe/Berlin")
received = {}

@dataclass
class Box[T]:
    content: T

class Site(pydantic.BaseModel):
    url: pydantic.HttpUrl

def observe(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        function(*args, **kwargs)
        received[function.__name__].append((args, kwargs))
    return wrapper

def supply(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        function(Site, *args, **kwargs)
    return wrapper

def extend(function):
    @functools.wraps(function)
    def wrapper(*args, extra: date | None = None, **kwargs):
        function(*args, **kwargs)
        received[function.__name__].append(extra)
    return wrapper
"""

# Annotations, each with the source of some values of that type.
KEY_TYPES = {
    "int": ["0", "-2**70"],
    "str": ["''", "'é\\\\u0000'", "'1'"],
    "bool": ["True", "False"],
    "float": ["0.5", "1e22"],
    "UUID": ["UUID(int=7)"],
    "date": ["date(2030, 1, 1)"],
    "Level": ["Level.HIGH"],
    "Rate": ["Rate.REDUCED"],
    "Literal[Level.LOW, 3]": ["Level.LOW", "3"],
    "pydantic.PositiveInt": ["5"],
    "pydantic.EmailStr": ["'someone@example.org'"],
    "datetime": ["datetime(2030, 1, 1, tzinfo=UTC)", "datetime(2030, 7, 1, tzinfo=BERLIN)"],
}
LEAF_TYPES = KEY_TYPES | {
    "bytes": ["b'\\0\\xff'"],
    "Decimal": ["Decimal('1.10')"],
    "time": ["time(2, 30, fold=1)", "time(4)"],
    "timedelta": ["timedelta(days=-1, microseconds=1)"],
    "Path": ["Path('/a')"],
    "Json": ["{'a': [1, 1.5, None, {'b': True}]}", "'text'"],
    "Any": ["[1, {'a': None}]"],
    "Site": ["Site(url='https://example.org/')"],
    "pydantic.JsonValue": ["{'a': [1]}"],
    "pydantic.HttpUrl": ["pydantic.HttpUrl('https://example.org/')"],
    "pydantic.AwareDatetime": ["datetime(2030, 2, 1, tzinfo=BERLIN)"],
    "Annotated[int, msgspec.Meta(ge=0)]": ["1"],
}
INVALID_VALUES = ["object()", "float('nan')", "'\\0'", "{(1, 2): 3}", "-1", "{True: 1}", "Box"]


class Sample(NamedTuple):
    annotation: str
    value: str


class ModuleGenerator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.handlers = []
        # These follow the handlers in the module, so their names are deferred.
        self.definitions = []

    def define(self, template):
        name = f"Type{len(self.definitions)}"
        self.definitions.append(template.replace("NAME", name))
        return name

    def choose_leaf(self, types):
        annotation = self.random.choice(list(types))
        return Sample(annotation, self.random.choice(types[annotation]))

    def generate_sample(self, depth):
        if depth == 0:
            return self.choose_leaf(LEAF_TYPES)
        hint, value = self.generate_sample(depth - 1)
        other, key = self.generate_sample(depth // 2), self.choose_leaf(KEY_TYPES)
        shapes = [
            ("", f"list[{hint}]", f"[{value}, {value}]"),
            ("", f"Sequence[{hint}]", f"[{value}]"),
            ("", f"tuple[{hint}, {other.annotation}]", f"({value}, {other.value})"),
            ("", f"dict[{key.annotation}, {hint}]", f"{{{key.value}: {value}}}"),
            ("", f"frozendict[str, {hint}]", f"frozendict(a={value})"),
            ("", f"frozenset[{key.annotation}]", f"frozenset([{key.value}])"),
            ("", f"typing.Optional[{hint}]", self.random.choice([value, "None"])),
            ("", f"typing.Union[{other.annotation}, {hint}]", value),
            ("", f"Annotated[{hint}, ['unhashable']]", value),
            ("", f"Annotated[list[{hint}], pydantic.Field(min_length=1)]", f"[{value}]"),
            ("", f"Pair[{hint}]", f"({value}, {value})"),
            ("", f"Tree[{hint}]", f"{{'a': {{'b': ({value},)}}}}"),
            ("", f"Box[{hint}]", f"Box({value})"),
            (f"type NAME = {hint}", "NAME", value),
            (f"type NAME = list[NAME] | dict[str, {hint}]", "NAME", f"[[{{'a': {value}}}]]"),
            (f"NAME = NewType('NAME', list[{hint}])", "NAME", f"[{value}]"),
            (f"class NAME(TypedDict):\n a: ReadOnly[{hint}]", "NAME", f"{{'a': {value}}}"),
            (f"class NAME(NamedTuple):\n a: {hint}", "NAME", f"NAME({value})"),
            (f"class NAME(msgspec.Struct, tag=True):\n a: {hint}", "NAME", f"NAME({value})"),
            (f"@dataclass\nclass NAME:\n a: {hint}\n b: Missing", "NAME", f"NAME({value}, [1])"),
            (
                f"@dataclass\nclass NAME:\n a: {hint}\n next: NAME | None = None",
                "NAME",
                f"NAME({value}, NAME({value}))",
            ),
        ]
        definition, hint, value = self.random.choice(shapes)
        name = self.define(definition) if definition else ""
        return Sample(hint.replace("NAME", name), value.replace("NAME", name))

    def generate_parameter(self):
        """Return the text after a parameter's name, and the source of an argument."""
        hint, value = self.generate_sample(self.random.randrange(4))
        roll = self.random.random()
        if roll < 0.03:
            return f": {hint}", self.random.choice(INVALID_VALUES)
        if roll < 0.1:
            return self.random.choice(["", ": Missing", ": list[Missing]"]), "[1, {'a': 'b'}]"
        return f": {hint!r}" if roll < 0.25 else f": {hint}", value

    def generate_handler(self, name):
        """Add a handler, and return the source of its arguments."""
        decorators = self.random.sample(["observe", "supply", "extend"], self.random.randrange(3))
        parameters = ["site: type"] if "supply" in decorators else []
        args, kwargs = [], []
        forms = ["p0{}, /", "p1{}", "p2{} = None", "*p3{}", "p4{}", "**p5{}"]
        for index in sorted(self.random.sample(range(6), self.random.randint(1, 3))):
            annotation, value = self.generate_parameter()
            if index == 4 and not any("*p3" in parameter for parameter in parameters):
                parameters.append("*")
            parameters.append(forms[index].format(annotation))
            if index >= 4 or (index > 0 and (kwargs or self.random.random() < 0.4)):
                kwargs += [] if index == 3 else [f"p{index}={value}"]
            else:
                args.append(value)
        if "extend" in decorators:
            kwargs.append("extra=date(2030, 1, 1)")
        self.handlers.append(
            f"@app.task(name={name!r}, unique=True)\n"
            + "".join(f"@{decorator}\n" for decorator in decorators)
            + f"{self.random.choice(['def', 'def', 'def' if decorators else 'async def'])} "
            + f"{name}({', '.join(parameters)}):\n received[{name!r}] = [locals()]"
        )
        return ", ".join(args + kwargs)


def import_source(source, path, app, monkeypatch):
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    module.app = app
    monkeypatch.setitem(sys.modules, path.stem, module)
    spec.loader.exec_module(module)
    return module


def format_value(value):
    """Return a `repr`, which unlike == distinguishes 1 from True, and time zones and folds."""
    return repr(value).replace("TzInfo(0)", "datetime.timezone.utc")


@pytest.mark.parametrize("seed", SEEDS)
def test_a_value_arrives_as_in_a_direct_call_or_is_refused(app, tmp_path, monkeypatch, seed):
    generator = ModuleGenerator(seed)
    calls = {
        name: generator.generate_handler(name) for name in map("f{}".format, range(HANDLER_COUNT))
    }
    source = "\n".join([PREAMBLE, *generator.handlers, *generator.definitions])
    module = import_source(source, tmp_path / f"generated_{seed}.py", app, monkeypatch)

    expected, refusals = {}, {}
    for name, arguments in calls.items():
        task = getattr(module, name)
        args, kwargs = eval(f"(lambda *a, **k: (a, k))({arguments})", vars(module))
        try:
            task.enqueue(*args, **kwargs)
        except InvalidValue as error:
            refusals[name] = str(error)
            continue
        if coroutine := task(*args, **kwargs):
            with pytest.raises(StopIteration):
                coroutine.send(None)
        expected[name] = format_value(module.received.pop(name))
    drain(app)

    assert module.received.keys() == expected.keys()
    for name, value in module.received.items():
        assert format_value(value) == expected[name], calls[name]
    assert len(expected) >= 0.8 * HANDLER_COUNT, refusals
    for name, message in refusals.items():
        assert re.match(r"argument p\d.*; \w", message), message
        # A value of the annotated type is refused only for an ambiguous union.
        if not any(value in calls[name] for value in INVALID_VALUES):
            assert "cannot be told apart" in message, (calls[name], message)
