import re
from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from pgtasks.errors import InvalidOption
from pgtasks.validation import convert_to_seconds, parse_duration, validate_aware_datetime


@pytest.mark.parametrize(
    ("value", "expected"), [(0, 0), (5, 5), (0.25, 0.25), (timedelta(minutes=2), 120)]
)
def test_numbers_and_timedeltas_become_seconds(value, expected):
    result = convert_to_seconds(value, "delay")
    assert (result, type(result)) == (expected, float)


@pytest.mark.parametrize(
    "value",
    [True, "5", None, float("nan"), float("inf"), -1, timedelta(-1), timedelta.max, 4e9, 10**400],
    ids=lambda value: repr(value)[:30],
)
def test_an_invalid_duration_is_rejected_with_its_option_and_value(value):
    with pytest.raises(InvalidOption, match=f"^delay .*{re.escape(repr(value))}"):
        convert_to_seconds(value, "delay")


def test_zero_is_rejected_where_a_positive_value_is_required():
    with pytest.raises(InvalidOption, match="timeout must be more than 0"):
        convert_to_seconds(timedelta(0), "timeout", positive=True)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("1h30m", 5400), (" 1H  30M\r\n", 5400), ("90s", 90), ("45", 45), ("250ms", 0.25), ("0", 0)],
)
def test_text_becomes_seconds(text, expected):
    assert parse_duration(text, "--lease") == expected


@pytest.mark.parametrize(
    "text", ["", "soon", "-5s", "nan", "inf", "200y", "1.2.3s", "1h" + " " * 90 + "x", "1" * 101]
)
def test_invalid_text_is_rejected(text):
    with pytest.raises(InvalidOption, match="--lease"):
        parse_duration(text, "--lease")


def test_a_datetime_is_converted_to_utc():
    timestamp = validate_aware_datetime(
        datetime(2026, 1, 1, 9, tzinfo=ZoneInfo("Asia/Tokyo")), "run_at"
    )
    assert timestamp.isoformat() == "2026-01-01T00:00:00+00:00"


@pytest.mark.parametrize(
    "value",
    [
        "2026-01-01",
        date(2026, 1, 1),
        datetime(2026, 1, 1),
        datetime(1969, 12, 31, tzinfo=UTC),
        datetime.max.replace(tzinfo=UTC),
        datetime(1970, 1, 1, tzinfo=ZoneInfo("Asia/Tokyo")),
    ],
)
def test_an_invalid_datetime_is_rejected(value):
    with pytest.raises(InvalidOption, match="run_at"):
        validate_aware_datetime(value, "run_at")
