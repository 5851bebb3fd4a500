"""Results that have no annotation, or one that cannot restore them."""

import dataclasses
import enum
import ipaddress
import uuid
from collections import Counter, deque, namedtuple
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

import pytest
import sqlalchemy

from pgtasks import Constant, InvalidValue, current
from pgtasks.codec import Codec
from pgtasks.testing import drain

ID = uuid.UUID(int=7)
REPEATED_HOUR = datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin"))
VALUES = [
    (),
    (1, "a", [None, (2.5,)]),
    {1},
    frozenset({(ID, b"\0")}),
    ID,
    [REPEATED_HOUR, REPEATED_HOUR.astimezone(ZoneInfo("Europe/Paris"))],
    {"at": datetime(2030, 1, 1, tzinfo=UTC), "on": date(2030, 1, 1), "count": 1},
    [time(1, 2), timedelta(days=-1), Decimal("1.10"), bytearray(b"a"), Path("/a")],
    [Fraction(1, 3), 1j, ipaddress.ip_interface("10.0.0.1/8"), deque([1])],
    {1: "a", "1": "b", (2, 3): {False: None}},
    frozendict(a=(1,)),
    {"$type": "uuid", "value": str(ID)},
    ({"$type": "uuid", "value": str(ID)},),
]


@dataclasses.dataclass
class Receipt:
    id: uuid.UUID


class Size(enum.Enum):
    SMALL = "s"


def build_codec(hint):
    def handler(): ...

    handler.__annotations__ = {"return": hint}
    return Codec(handler)


def test_an_unannotated_result_is_equal_in_a_handle_and_in_a_parent(app):
    @app.task
    def get_value(index: int):
        return VALUES[index]

    @app.task
    def format_values():
        return repr(current().gather("values", map(get_value.bind, range(len(VALUES)))))

    handles = app.enqueue_many(map(get_value.bind, range(len(VALUES))))
    by_name, parent = app.call(get_value.name, index=1).enqueue(), format_values.enqueue()
    drain(app)

    assert repr([handle.result(5) for handle in handles]) == parent.result(5) == repr(VALUES)
    assert by_name.result(5) == VALUES[1]


def test_an_unannotated_step_replays_an_equal_value(app):
    deliveries = []

    @app.task(backoff=Constant(0))
    def run_steps():
        ctx = current()
        deliveries.append((ctx.step("id", uuid.uuid4), ctx.step("at", lambda: datetime.now(UTC))))
        if ctx.attempt == 1:
            raise ConnectionError

    run_steps.enqueue()
    drain(app, raise_errors=False)

    first, second = deliveries
    assert first == second
    assert list(map(type, second)) == [uuid.UUID, datetime]


def test_sql_and_task_info_show_the_plain_value(app, sql):
    handle = app.task(name="pair")(lambda: (ID, 7)).enqueue()
    drain(app)

    assert handle.info().result == [str(ID), 7]
    assert sql("SELECT result->'$type', result->'value' FROM {schema}.tasks") == [
        (["tuple", "uuid", None], [str(ID), 7])
    ]


@pytest.mark.parametrize(("value", "plain"), [(Receipt(ID), {"id": str(ID)}), (Size.SMALL, "s")])
def test_an_unannotated_object_completes_its_task_and_needs_an_annotation_to_be_read(
    app, sql, value, plain
):
    handle = app.task(name="object")(lambda: value).enqueue()
    drain(app)

    assert (handle.info().state, handle.info().result) == ("completed", plain)
    with pytest.raises(InvalidValue, match="annotate the function's return type"):
        handle.result(5)
    [(stored,)] = sql("SELECT result::text FROM {schema}.tasks")
    assert build_codec(type(value)).decode_result(stored) == value
    with pytest.raises(InvalidValue, match="annotate the function's return type"):
        build_codec(Any).encode_result(value)  # as for a step


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (dict, {"id": ID}),
        (dict[str, Any] | None, {"ids": (ID,)}),
        (tuple, (ID, 1)),
        (str | uuid.UUID, ID),
        (Any, namedtuple("Pair", "left right")(1, ID)),
        (Any, Counter({1: 2})),
    ],
)
def test_a_result_is_equal_where_its_annotation_is_too_general_to_restore_it(hint, value):
    codec = build_codec(hint)
    assert codec.decode_result(codec.encode_result(value)) == value


@pytest.mark.parametrize(
    ("hint", "value"),
    [(Any, (object(),)), (Any, iter([1])), (Any, range(10**12)), (list[int], [ID]), (int, True)],
)
def test_a_result_with_no_json_form_or_of_another_type_is_rejected(hint, value):
    with pytest.raises(InvalidValue, match="result"):
        build_codec(hint).encode_result(value, allow_objects=True)


def test_sqlalchemy_rows_and_dict_views_are_read_as_equal_built_in_containers():
    engine, query = sqlalchemy.create_engine("sqlite://"), sqlalchemy.text("SELECT 1 AS id")
    with engine.connect() as connection:
        value = [connection.execute(query).all(), connection.execute(query).mappings().all()]
    engine.dispose()
    codec = build_codec(Any)
    stored = codec.encode_result([*value, {ID: 1}.keys()])
    assert codec.decode_result(stored) == [[(1,)], [{"id": 1}], {ID}]


def test_plain_json_is_stored_as_it_is():
    assert build_codec(Any).encode_result({"$type": None}) == '{"$type":null}'


def test_an_unknown_stored_type_name_is_an_error():
    with pytest.raises(InvalidValue, match="cannot read the stored result"):
        build_codec(Any).decode_result('{"\\u0024type":"decimal.Context","value":"1"}')
