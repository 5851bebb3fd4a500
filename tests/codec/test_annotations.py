"""Annotations beyond msgspec's own: aliases, generics, unions and pydantic's types."""

import enum
import ipaddress
import re
import typing
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, time
from fractions import Fraction
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, ReadOnly, TypedDict, Unpack
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import pytest

from pgtasks.codec import Codec, encode_untyped_args
from pgtasks.errors import InvalidValue

if TYPE_CHECKING:
    from decimal import Context

ID = UUID(int=7)
MORNING = datetime(2030, 3, 30, 9, tzinfo=ZoneInfo("Europe/Berlin"))
URL = pydantic.HttpUrl("https://example.org/a")

type Json = dict[str, Json] | list[Json] | str | int | float | bool | None
type Pair[T] = tuple[T, T]
type Tree[T] = T | list[Tree[T]]
type Unresolvable = list[Context]
type Expression = Sum | Product | int


class Level(enum.Enum):
    LOW = "low"
    HIGH = "high"


class Rate(enum.Enum):
    REDUCED = 0.07
    FULL = 1.0


@dataclass
class Card:
    number: str


@dataclass
class Voucher:
    number: str


@dataclass
class Bank:
    iban: str


@dataclass(frozen=True, slots=True)
class Payment:
    method: Card | Bank
    refunds: list[Payment] = field(default_factory=list)


@dataclass
class Box[T]:
    content: T


@dataclass
class MethodBox(Box[Card | Bank]):
    pass


@dataclass
class Sum:
    operands: list[Expression]
    kind: Literal["sum"] = "sum"


@dataclass
class Product:
    operands: list[Expression]
    kind: Literal["product"] = "product"


@dataclass
class Audit:
    id: UUID
    context: Context


@dataclass
class Line:
    quantity: pydantic.PositiveInt
    label: bytes = b"\xff"


class Quote(msgspec.Struct, tag=True, rename="camel"):
    tax_rate: Rate


class Row(msgspec.Struct, tag=True, array_like=True):
    rate: Rate


class Taxed(NamedTuple):
    rate: Rate
    id: UUID = ID


class Options(TypedDict, total=False):
    id: ReadOnly[UUID]


class Site(pydantic.BaseModel):
    url: pydantic.HttpUrl


class Money:
    def __init__(self, cents):
        self.cents = cents

    def __eq__(self, other):
        return self.cents == other.cents


class Slug(str):
    pass


StoredMoney = Annotated[
    Money, pydantic.PlainValidator(Money), pydantic.PlainSerializer(lambda money: money.cents)
]


def build_codec(hint):
    def handler(value): ...

    handler.__annotations__ = {"value": hint, "return": hint}
    return Codec(handler)


def build_expression(depth):
    return Product([Sum([build_expression(depth - 1)])]) if depth else 1


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (Json, {"a": [1, 1.0, True, None, {"b": "c"}]}),
        (Pair[UUID], (ID, ID)),
        (Tree[UUID], [ID, [[ID]]]),
        (Unresolvable, [1]),
        (Expression, build_expression(15)),
        (Literal[Level.LOW, b"a", 1], Level.LOW),
        (Rate, Rate.REDUCED),
        (dict[Rate, Rate], {Rate.FULL: Rate.REDUCED}),
        (dict[bool, int], {True: 1}),
        (dict[int | UUID, int], {1: 1, ID: 2}),
        (Payment, Payment(Bank("X"), [Payment(Card("1"))])),
        (Box[Card | Bank], Box(Bank("X"))),
        (MethodBox, MethodBox(Bank("X"))),
        (Audit, Audit(ID, {"plain": "JSON"})),
        (Quote | Row, Quote(Rate.FULL)),
        (Quote | Row, Row(Rate.FULL)),
        (Taxed, Taxed(Rate.FULL)),
        (Options, {"id": ID}),
        (frozendict[str, datetime], frozendict(at=MORNING)),
        (list[time], [time(2, 30, fold=1), time(3)]),
        (typing.LiteralString, "a"),
        (Slug, Slug("a")),
        (deque[datetime], deque([MORNING])),
        (OrderedDict[str, UUID], OrderedDict(a=ID)),
        (defaultdict[str, list[int]], defaultdict(list, a=[1])),
        (Counter[str], Counter("aab")),
        (Box[Iterable[UUID]], Box([ID])),
        (tuple[Fraction, re.Pattern[str]], (Fraction(1, 3), re.compile("a+"))),
        (ipaddress.IPv4Address, ipaddress.ip_address("10.0.0.1")),
        (Annotated[list[Rate], msgspec.Meta(min_length=1)], [Rate.FULL]),
        (pydantic.JsonValue, {"a": [1, None]}),
        (pydantic.EmailStr, "someone@example.org"),
        (pydantic.HttpUrl | None, URL),
        (dict[pydantic.PositiveInt, pydantic.HttpUrl], {1: URL}),
        (pydantic.AwareDatetime, MORNING),
        (pydantic.AwareDatetime, MORNING.astimezone(UTC)),
        (pydantic.Base64Bytes, b"abcd"),
        (pydantic.Json[list[int]], [1]),
        (pydantic.conlist(UUID, min_length=1), [ID]),
        (pydantic.conbytes(max_length=1), b"\xff"),
        (pydantic.IPvAnyAddress, ipaddress.ip_address("::1")),
        (pydantic.ByteSize, pydantic.ByteSize(5)),
        (Annotated[Quote, pydantic.AfterValidator(lambda quote: quote)], Quote(Rate.FULL)),
        (list[StoredMoney], [Money(5)]),
        (Line, Line(1)),
        (Box[Site | Card], Box(Site(url=URL))),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_value_of_the_annotated_type_arrives_equal(hint, value):
    codec = build_codec(hint)
    (argument,), _ = codec.decode_args(codec.encode_args((value,), {}))
    for received in argument, codec.decode_result(codec.encode_result(value)):
        assert (type(received), received) == (type(value), value)
        if not re.search("0x|UTC|utc", repr(value)):
            assert repr(received) == repr(value)


@pytest.mark.parametrize(
    ("hint", "value", "message"),
    [
        (pydantic.PositiveInt, -1, "greater than 0"),
        (list[Line], [Line(1), Line(0)], r"value\[1\]\.quantity: the int 0 .*greater than 0"),
        (Annotated[str, pydantic.Field(max_length=1)], "ab", "at most 1 character"),
        (Annotated[str, pydantic.AfterValidator(str.lower)], "A", "would not arrive unchanged"),
        (Annotated[list[Rate], msgspec.Meta(min_length=1)], [], "length >= 1"),
        (pydantic.EmailStr, "nobody", "not a valid email address"),
        (pydantic.HttpUrl, str(URL), "pass exactly the annotated type"),
        (pydantic.AwareDatetime, datetime(2030, 1, 1), "timezone"),
        (pydantic.SecretStr, pydantic.SecretStr("hunter2"), "masked"),
        (pydantic.JsonValue, {"a": (1,)}, "tuple"),
        (Json, {"a": ID}, "UUID"),
        (Literal[Level.LOW], Level.HIGH, "not one of the allowed values"),
        (Card | Voucher, Voucher("1"), "same JSON as the member Card .* cannot be told apart"),
        (Box[str | UUID], Box(ID), r"value\.content: .* cannot be told apart"),
        (tuple[int] | Sequence[int], [1], "cannot be told apart"),
        (set[str | UUID], {ID}, "cannot be told apart"),
        (dict[int, str], {True: "a"}, "value"),
        (Audit, Audit(ID, ID), r"value\.context"),
        (deque[int], deque([1], maxlen=1), "maxlen"),
        (Money, Money(1), "no JSON form"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_value_that_violates_its_annotation_is_rejected(hint, value, message):
    with pytest.raises(InvalidValue, match=message) as exc_info:
        build_codec(hint).encode_args((value,), {})
    assert str(exc_info.value).startswith("argument value")


def test_a_constraint_is_checked_for_a_call_by_name_when_it_runs():
    codec = build_codec(tuple[pydantic.PositiveInt, pydantic.HttpUrl])
    assert codec.decode_args(encode_untyped_args({"value": [1, URL]})) == (((1, URL),), {})
    with pytest.raises(InvalidValue, match="greater than 0"):
        codec.decode_args(encode_untyped_args({"value": [0, URL]}))


def test_a_constraint_does_not_change_the_stored_form():
    assert build_codec(Line).encode_args((Line(1),), {}) == (
        '{"value":{"quantity":1,"label":"/w=="}}'
    )


def test_equal_values_with_a_custom_json_form_have_one_canonical_form():
    assert build_codec(StoredMoney).canonicalize_args((Money(5),), {}) == '{"value":5}'


def test_unpacked_keywords_have_the_types_of_their_typed_dict():
    def handler(**options: Unpack[Options]): ...

    codec = Codec(handler)
    assert codec.decode_args(codec.encode_args((), {"id": ID})) == ((), {"id": ID})


def test_a_cycle_under_a_recursive_alias_is_rejected():
    value: Any = []
    value.append(value)
    with pytest.raises(InvalidValue, match="cycle"):
        build_codec(Json).encode_args((value,), {})
    with pytest.raises(InvalidValue, match="cycle"):
        build_codec(Json).encode_result(value)
