import enum
import functools
import json
import pickle
import subprocess
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, NewType, TypedDict
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import dateutil.tz
import msgspec
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pgtasks.codec import (
    MAX_PAYLOAD,
    Codec,
    canonicalize_json,
    decode_json,
    encode_json,
    encode_untyped_args,
)
from pgtasks.errors import InvalidValue

ID = UUID(int=7)
BERLIN = ZoneInfo("Europe/Berlin")
PARIS = ZoneInfo("Europe/Paris")
MORNING = datetime(2030, 3, 30, 9, tzinfo=BERLIN)
UNNAMED = MORNING.replace(tzinfo=dateutil.tz.gettz("Europe/Berlin"))


class Color(enum.StrEnum):
    RED = "red"


@dataclass
class Point:
    x: int
    y: float = 0.0


@dataclass
class Point3(Point):
    z: int = 0


class User(pydantic.BaseModel):
    name: str = pydantic.Field(alias="userName")
    id: UUID = pydantic.Field(default_factory=uuid4)
    tags: set[str] = pydantic.Field(default_factory=set)
    note: str | None = None


class Login(pydantic.BaseModel):
    pin: pydantic.SecretStr


class Partial(pydantic.BaseModel):
    code: str = pydantic.Field("", exclude=True)


@dataclass
class Team:
    users: list[User]
    lead: User | None = None
    scores: Sequence[int] = ()
    extra: Any = None
    code: str = field(default="", repr=False)


class Cat(msgspec.Struct, tag=True):
    age: int


class Dog(msgspec.Struct, tag=True):
    age: int


class Movie(TypedDict):
    seen: date


class Pair(NamedTuple):
    left: int
    right: UUID


class Note(TypedDict):
    scores: Sequence[int]
    extra: Any


@dataclass(frozen=True, slots=True)
class Meeting:
    start: datetime
    title: str


class Agenda(pydantic.BaseModel, frozen=True):
    times: list[datetime]


class Stamp(msgspec.Struct, frozen=True):
    at: datetime


@dataclass
class Mail:
    urgent = False  # no annotation, so no field


def marked():
    mail = Mail()
    mail.urgent = True
    return mail


def build_codec(hint):
    def handler(value): ...

    handler.__annotations__ = {"value": hint, "return": hint}
    return Codec(handler)


def round_trip(hint, value):
    codec = build_codec(hint)
    (received,), _ = codec.decode_args(codec.encode_args((value,), {}))
    return received


def run(function, *args, serializer=None, **kwargs):
    codec = Codec(function, serializer)
    args, kwargs = codec.decode_args(codec.encode_args(args, kwargs))
    return function(*args, **kwargs)


def nested(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), [])


def cycle():
    value = []
    value += [value, value]
    return value


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (int, 111111111111111111),
        (Any, [-(10**400), 1e22, {"a": None}]),
        (Any, nested(100)),
        (str, "\\u0000 é 🙂"),
        (bytes, b"\0\xff"),
        (Decimal, Decimal("1.10")),
        (datetime, datetime(2030, 1, 1, 1, 2, 3, 4)),
        (time, time(1, 2, tzinfo=UTC)),
        (timedelta, timedelta(days=-1, microseconds=1)),
        (Path, Path("/a/b")),
        (Color, Color.RED),
        (Literal["a", 1], 1),
        (NewType("Id", UUID), ID),
        (Annotated[UUID, "note"], ID),
        (set[UUID], {ID}),
        (tuple[int, str], (1, "a")),
        (dict[int, date], {1: date(2030, 1, 1)}),
        (Movie, {"seen": date(2030, 1, 1)}),
        (Pair, Pair(1, ID)),
        (Cat | Dog, Dog(1)),
        (Point | Point3, Point3(1, 2.0, 3)),
        (list[User | int], [1, User(userName="a")]),
        (str | UUID, "text"),
        (Team, Team([User(userName="a", tags={"x"})], User(userName="b"), [1])),
    ],
)
def test_values_arrive_as_they_were_sent(hint, value):
    codec = build_codec(hint)
    by_name = codec.decode_args(encode_untyped_args({"value": value}))[0][0]
    for received in (
        round_trip(hint, value),
        by_name,
        codec.decode_result(codec.encode_result(value)),
    ):
        assert received == value
        assert type(received) is type(value)


@pytest.mark.parametrize(
    ("hint", "value", "expected"),
    [
        (float, 1, 1.0),
        (str, Color.RED, "red"),
        (Any, [Color.RED], ["red"]),
        (Any, OrderedDict(a=defaultdict(int, b=1)), {"a": {"b": 1}}),
        (Any, type("Markup", (str,), {})("<b>"), "<b>"),
        (Sequence[int], (1, 2), [1, 2]),
        (Iterable[UUID], (ID,), [ID]),
        (Mapping[str, float], OrderedDict(a=1), {"a": 1.0}),
        (dict[str, int], defaultdict(int, a=1), {"a": 1}),
        (dict[str, Any], {Color.RED: 1}, {"red": 1}),
        (Note, {"scores": (1,), "extra": 1}, {"scores": [1], "extra": 1}),
        (tuple[float, Any], (1, 1), (1.0, 1)),
        (Point, Point(1, 2), Point(1, 2.0)),
        (Team, Team([], scores=(1,)), Team([], scores=[1])),
    ],
)
def test_what_typing_allows_is_accepted(hint, value, expected):
    assert repr(round_trip(hint, value)) == repr(expected)


@pytest.mark.parametrize(
    ("hint", "value", "message"),
    [
        (float | None, float("nan"), "value: the float nan"),
        (Any, {"a": [float("inf")]}, r"value\['a'\]\[0\]: the float inf"),
        (str, "a\0", "NUL"),
        (str, "\\\0", "NUL"),
        (dict, {"\0": 1}, "NUL"),
        (str, "\ud800", "surrogate"),
        (int, True, "bool True"),
        (float, True, "bool True"),
        (int, "1", "str '1'"),
        (float, 2**53 + 1, "9007199254740993"),
        pytest.param(int, 10**5000, "digits", id="digits"),
        (UUID, str(ID), "as UUID"),
        (str, ID, "as str"),
        (date, datetime(2030, 1, 1), "as date"),
        (time, time(1, tzinfo=BERLIN), "as time"),
        (list[int], (1,), "tuple"),
        (list[Point], [Point(1), Point("2")], r"value\[1\].x: the str '2'"),
        (Point, Point3(1), "Point3"),
        (Point, {"x": 1}, "dict"),
        (Movie, {"seen": date(2030, 1, 1), "more": 1}, "more"),
        (str | UUID, ID, "UUID"),
        (Any, (1,), "plain JSON"),
        (Any, {1: 2}, "plain JSON"),
        (Any, object(), "plain JSON"),
        (dict[str, Any], {"a": ID}, r"value\['a'\]"),
        (Team, Team([], extra=(1,)), r"value\.extra"),
        (Note, {"scores": [], "extra": (1,)}, r"value\['extra'\]"),
        (tuple[str, Any], ("a", ID), r"value\[1\]"),
        (Mail, marked(), r"value\.urgent"),
        (datetime, UNNAMED, "use a ZoneInfo or UTC"),
        (list[datetime], [MORNING, MORNING.astimezone(PARIS)], "another zone"),
        (Meeting, Meeting(MORNING, "2030-01-01T00:00:00Z[Asia/Tokyo]"), r"value\.title"),
        (Any, cycle(), "cycle"),
        (Any, nested(200), "nested"),
        (Any, nested(5000), "nested"),
        pytest.param(str, "x" * MAX_PAYLOAD, "limit", id="size"),
    ],
)
def test_a_value_that_would_change_is_rejected(hint, value, message):
    with pytest.raises(InvalidValue, match=message) as exc_info:
        build_codec(hint).encode_args((value,), {})
    assert len(str(exc_info.value)) < 500
    try:
        stored = build_codec(hint).encode_result(value)
    except InvalidValue:
        return
    # A result has the described form to fall back on.
    assert repr(build_codec(hint).decode_result(stored)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        Login(pin="hunter2"),
        pydantic.SecretStr("hunter2"),
        Partial(code="hunter2"),
        Team([], code="hunter2\0"),
        {"password": "hunter2\0"},
    ],
)
def test_a_rejection_does_not_show_secrets(value):
    for encode in build_codec(type(value)).encode_result, lambda v: encode_untyped_args({"v": v}):
        with pytest.raises(InvalidValue) as exc_info:
            encode(value)
        assert "hunter2" not in str(exc_info.value)


@pytest.mark.parametrize(
    "moment",
    [
        MORNING,
        datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=BERLIN),
        datetime(2030, 3, 31, 2, 30, tzinfo=BERLIN),  # in a DST gap
        datetime(2030, 1, 1, 0, 0, 0, 1000, tzinfo=ZoneInfo("Europe/London")),
        datetime(2030, 10, 27, 2, 30, fold=1),
    ],
    ids=str,
)
def test_a_datetime_keeps_its_timezone_and_fold_wherever_it_is(moment):
    for hint, value in [
        (datetime, moment),
        (date | datetime | None, moment),
        (Meeting, Meeting(moment, moment.isoformat())),
        (Agenda, Agenda(times=[moment])),
        (Stamp, Stamp(moment)),
        (dict[datetime, tuple[set[datetime]]], {moment: ({moment},)}),
    ]:
        codec = build_codec(hint)
        (by_name,), _ = codec.decode_args(encode_untyped_args({"value": value}))
        result = codec.decode_result(codec.encode_result(value))
        assert repr(round_trip(hint, value)) == repr(by_name) == repr(result) == repr(value)


def test_two_arguments_can_be_one_instant_in_two_timezones():
    def handler(here: datetime, there: datetime):
        return here.tzinfo, there.tzinfo

    assert run(handler, MORNING, MORNING.astimezone(PARIS)) == (BERLIN, PARIS)


def test_only_a_timezone_with_rules_is_stored_by_name():
    encode = build_codec(datetime).encode_result
    assert encode(MORNING) == '"2030-03-30T09:00:00+01:00[Europe/Berlin]"'
    assert encode(MORNING.astimezone(ZoneInfo("UTC"))) == '"2030-03-30T08:00:00Z"'


def test_a_stored_offset_that_its_timezone_no_longer_has_keeps_the_instant():
    received = build_codec(datetime).decode_result('"2030-03-30T08:00:00Z[Europe/Berlin]"')
    assert repr(received) == repr(MORNING)


@pytest.mark.parametrize(
    "value", [{1: "a", "1": "b"}, marked(), Team([], extra=(1,)), [float("nan")], UNNAMED]
)
def test_a_call_by_name_rejects_what_no_annotation_could_restore(value):
    with pytest.raises(InvalidValue, match="argument value"):
        encode_untyped_args({"value": value})


def test_a_model_remembers_which_defaults_were_not_set():
    assert "note" not in round_trip(User, User(userName="a")).model_fields_set
    assert "note" in round_trip(User, User(userName="a", note=None)).model_fields_set


def test_every_kind_of_parameter_works():
    def handler(a: int, /, b: UUID = ID, *rest: date, c: int = 3, **more: Decimal):
        return a, b, rest, c, more

    today = date(2030, 1, 1)
    assert run(handler, 1) == handler(1)
    assert run(handler, 1, ID, today, d=Decimal(1)) == handler(1, ID, today, d=Decimal(1))
    assert Codec(handler).get_named_arguments((1,), {"d": 2}) == {
        "a": 1,
        "b": ID,
        "rest": (),
        "c": 3,
        "d": 2,
    }
    with pytest.raises(InvalidValue, match="'a'"):
        run(handler, 1, a=Decimal(2))


def add(a: int, b: float = 2, *, c: str = ""):
    return a, b, c


def test_only_what_was_passed_is_stored():
    assert Codec(add).encode_args((1,), {"c": "x"}) == '{"a":1,"c":"x"}'
    assert run(add, 1, c="x") == (1, 2, "x")


@pytest.mark.parametrize(
    ("args", "kwargs"), [((), {}), ((1, 2, "c"), {}), ((1,), {"a": 1}), ((1,), {"d": 1})]
)
def test_a_call_that_does_not_match_is_rejected(args, kwargs):
    with pytest.raises(InvalidValue, match=r"add\(a, b=\.\.\., \*, c=\.\.\.\)"):
        Codec(add).encode_args(args, kwargs)


def test_an_option_among_the_arguments_is_pointed_to_using():
    with pytest.raises(InvalidValue, match=r"'delay' .*\.using"):
        Codec(add).encode_args((1,), {"delay": 3})


@pytest.mark.parametrize(
    ("text", "reason"),
    [("{}", "`a`"), ('{"a":1,"d":1}', "`d`"), ('{"a":"1"}', r"\$\.a"), ("[]", "object")],
)
def test_stored_arguments_that_do_not_match_give_the_reason(text, reason):
    with pytest.raises(InvalidValue, match=reason):
        Codec(add).decode_args(text)


def test_annotations_resolve_through_wrappers_and_closures():
    @dataclass
    class Local:
        n: int

    def handler(a: Local, b: list[Point], c: Missing = None) -> Local:  # noqa: F821
        return Local(a.n + b[0].x)

    assert run(functools.wraps(handler)(lambda *a, **k: handler(*a, **k)), Local(1), [Point(2)])
    codec = Codec(functools.partial(handler, Local(1)))
    assert codec.decode_result(codec.encode_result(Local(3))) == Local(3)
    with pytest.raises(InvalidValue, match="'Missing' is not defined"):
        run(handler, Local(1), [], ID)


@pytest.mark.parametrize("function", [max, len, lambda: 1, "text".count, int])
def test_any_callable_can_have_a_result(function):
    codec = Codec(function)
    assert codec.decode_result(codec.encode_result(3)) == 3
    assert codec.encode_result(None) is codec.decode_result(None) is None


def test_equal_calls_have_one_canonical_form():
    def handler(a: dict[str, set[int]], b: float = 2, c: Cat | Dog | None = None): ...

    key = Codec(handler).canonicalize_args
    first = key(({"x": {0, 8}, "y": set()},), {})
    assert first == key((), {"b": 2.0, "c": None, "a": {"y": set(), "x": {8, 0}}})
    assert first == canonicalize_json('{"a": {"y": [], "x": [0, 8]}}')
    assert len({first, key(({}, 3), {}), key(({}, 3, Cat(1)), {}), key(({}, 3, Dog(1)), {})}) == 4


@pytest.mark.parametrize(("serializer", "value"), [(pickle, {1j}), (json, ["\0"])])
def test_a_custom_serializer_ignores_annotations(serializer, value):
    codec = Codec(add, serializer)
    assert run(add, value, serializer=serializer) == (value, 2, "")
    assert isinstance(json.loads(codec.encode_result(value)), dict)
    assert codec.decode_result(codec.encode_result(value)) == value
    assert codec.decode_args('{"a": 1}') == ((), {"a": 1})


def test_equal_calls_have_one_canonical_form_with_a_custom_serializer():
    def handler(a, b=2.5, c=object()): ...  # noqa: B008

    key = Codec(handler, json).canonicalize_args
    assert key(({"x": 1, "y": 2},), {}) == key(({"y": 2, "x": 1}, float("2.5")), {})
    assert key((1,), {}) != key((2,), {})


def test_plain_json_has_a_limit_in_bytes():
    assert encode_json("éé", "progress", limit=6) == '"éé"'
    with pytest.raises(InvalidValue, match=r"progress.*limit of 6"):
        encode_json("ééé", "progress", limit=6)


def test_pydantic_is_not_imported():
    script = (
        "import sys, uuid; from pgtasks.codec import encode_untyped_args as encode;"
        "encode({'a': uuid.uuid4()}); sys.exit('pydantic' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


texts = st.text(st.characters(codec="utf-8", exclude_characters="\0"))
floats = st.floats(allow_nan=False, allow_infinity=False)
plain = st.recursive(
    st.none() | st.booleans() | st.integers() | floats | texts,
    lambda inner: st.lists(inner) | st.dictionaries(texts, inner),
    max_leaves=8,
)
offsets = st.integers(-1439, 1439).map(lambda minutes: timezone(timedelta(minutes=minutes)))
rich = st.tuples(
    st.datetimes(timezones=offsets).map(lambda moment: moment.replace(fold=0)),
    st.timedeltas(),
    st.decimals(),
    st.binary(),
    st.builds(Point, st.integers(), floats),
)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(plain, rich)
def test_generated_values_round_trip(untyped, typed):
    assert repr(round_trip(Any, untyped)) == repr(untyped)
    assert repr(decode_json(encode_json(untyped, "state"))) == repr(untyped)
    assert repr(round_trip(tuple[datetime, timedelta, Decimal, bytes, Point], typed)) == repr(typed)


def test_a_datetime_in_the_repeated_hour_can_be_part_of_a_set_member():
    def book(slots: set[tuple[str, datetime]]): ...

    codec, moment = Codec(book), datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=BERLIN)
    (slots,), _ = codec.decode_args(codec.encode_args(({("room", moment)},), {}))
    assert [(at.tzinfo, at.isoformat()) for _, at in slots] == [(BERLIN, moment.isoformat())]
