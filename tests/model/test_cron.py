import random
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from itertools import combinations_with_replacement, pairwise, takewhile
from zoneinfo import ZoneInfo

import pytest
from cronsim import CronSim, CronSimError

from pgtasks.errors import InvalidOption
from pgtasks.model.cron import (
    get_latest_tick,
    get_next_tick,
    normalize_cron,
    normalize_timezone,
    validate_unambiguous_cron,
)

NEW_YORK = "America/New_York"
TIMEZONES = [
    "UTC",
    NEW_YORK,
    "Europe/Dublin",  # its winter is the exception, not its summer
    "America/Santiago",  # changes at midnight
    "Australia/Lord_Howe",  # changes by half an hour
    "Asia/Kathmandu",
]
parse_datetime = datetime.fromisoformat


def ticks(text, timezone, start, end):
    expression, actual = normalize_cron(text), []
    while (start := get_next_tick(expression, timezone, start)) <= end:
        actual.append(start)
    return actual


def list_tick_times(day, text, timezone=NEW_YORK):
    start = parse_datetime(day).replace(tzinfo=ZoneInfo(timezone)) - timedelta(seconds=1)
    actual = ticks(text, timezone, start.astimezone(UTC), start + timedelta(days=1))
    return [f"{tick.astimezone(ZoneInfo(timezone)):%H:%M%z}" for tick in actual]


@pytest.mark.parametrize(
    ("text", "timezone", "expected"),
    [
        ("0 */5 * * * *", "UTC", "2026-06-01 10:05:00Z"),
        ("*/10 * * * * *", "UTC", "2026-06-01 10:02:10Z"),
        ("0 9 * * *", "Asia/Tokyo", "2026-06-02 00:00Z"),
        ("0 9-9 * * *", "UTC", "2026-06-02 09:00Z"),
        ("0 0 * * sat-sun", "UTC", "2026-06-06 00:00Z"),
        ("0 0 * * 0-7", "UTC", "2026-06-02 00:00Z"),
        ("0 0 * * 7-7", "UTC", "2026-06-07 00:00Z"),
        ("0 0 * * 7-0", "UTC", "2026-06-07 00:00Z"),
        ("0 0 L * *", "UTC", "2026-06-30 00:00Z"),
        ("0 0 14W * *", "UTC", "2026-06-15 00:00Z"),
        ("0 0 * * 5#2", "UTC", "2026-06-12 00:00Z"),
        ("0 0 * * L5", "UTC", "2026-06-26 00:00Z"),
        ("0 0 * * 5L", "UTC", "2026-06-26 00:00Z"),
        ("0 0 29 2 *", "UTC", "2028-02-29 00:00Z"),
        ("0 0 13 * fri", "UTC", "2026-06-05 00:00Z"),
        ("0 0 */2 * mon", "UTC", "2026-06-15 00:00Z"),
    ],
)
def test_get_next_tick_returns_the_next_match(text, timezone, expected):
    assert get_next_tick(
        normalize_cron(text), timezone, parse_datetime("2026-06-01 10:02Z")
    ) == parse_datetime(expected)


def test_a_fixed_time_fires_once_when_dst_ends():
    assert list_tick_times("2026-11-01", "30 1 * * *") == ["01:30-0400"]
    assert list_tick_times("2026-11-01", "15 30 1 * * *") == ["01:30-0400"]


def test_a_fixed_time_does_not_fire_for_a_schedule_made_in_the_repeated_hour():
    assert get_next_tick(
        "30 1 * * *", NEW_YORK, parse_datetime("2026-11-01 01:10-05")
    ) == parse_datetime("2026-11-02 06:30Z")


def test_a_fixed_time_fires_once_when_dst_starts():
    assert list_tick_times("2026-03-08", "30 2 * * *") == ["03:00-0400"]
    assert list_tick_times("2026-03-08", "0,30 2,3 * * *") == ["03:00-0400", "03:30-0400"]


@pytest.mark.parametrize("text", ["@hourly", "0 0 0/1 * * ?"])
def test_hourly_fires_in_every_real_hour(text):
    assert len(list_tick_times("2026-11-01", text)) == 25
    assert len(list_tick_times("2026-03-08", text)) == 23


@pytest.mark.parametrize("transition", ["2026-03-08 07:00Z", "2026-11-01 06:00Z"])
def test_every_second_fires_straight_through_a_dst_transition(transition):
    seconds = [parse_datetime(transition) + timedelta(seconds=offset) for offset in range(-5, 6)]
    assert ticks("* * * * * *", NEW_YORK, seconds[0], seconds[-1]) == seconds[1:]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("  0\t9 *  * MON-Fri\r\n", "0 9 * * mon-fri"),
        ("0 00 09 ? * 1-5", "0 9 * * mon-fri"),
        ("0, 30 9 * 1,JUL 7", "0,30 9 * jan,jul sun"),
        ("0 0 * 2/3 1#2", "0 0 * feb/3 mon#2"),
        ("0 0 * * 7-7", "0 0 * * sun"),
        ("0 0 * * 0-7", "0 0 * * sun-sat"),
        ("0 0 * * 1-7", "0 0 * * mon-sun"),
        (" @Daily ", "0 0 * * *"),
        ("@WEEKLY", "0 0 * * sun"),
    ],
)
def test_equivalent_forms_of_one_expression_normalize_identically(text, expected):
    assert normalize_cron(text) == expected == normalize_cron(expected)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "needs 5 fields"),
        ("* * * *", "needs 5 fields"),
        ("0 0 0 * * * 2030", "has 7"),
        ("@reboot", "@daily"),
        ("60 * * * * *", "second field '60'"),
        ("60 * * * *", "minute field '60'"),
        ("*/0 * * * *", "minute field"),
        ("1,,2 * * * *", "minute field"),
        ("*/90 * * * *", "minute field .* use every="),
        ("0 0 */32 * *", "day of month field .* use every="),
        ("0 0 1 */13 *", "month field .* use every="),
        ("0 0 * * */8", "day of week field .* use every="),
        ("0 24 * * *", "hour field '24'"),
        ("0 0 0 * *", "day of month field '0'"),
        ("0 0 32 * *", "day of month field '32'"),
        ("0 0 * 13 *", "month field '13'"),
        ("0 0 * * 8", "day of week field '8'"),
        ("0 0 * * someday", "day of week field"),
        ("0 0 31 2 *", "day of month '31' never occurs in month 'feb'"),
        ("0 0 31 apr,jun *", "never occurs"),
        ("0 0 13 * fri#2", "day of month or day of week must be"),
        ("0 0 LW * *", "has LW; use 31W"),
        ("CRON_TZ=Asia/Tokyo 0 9 * * *", "pass timezone="),
        ("TZ=UTC @daily", "pass timezone="),
        ("R * * * *", "minute field 'r' is random"),
        ("0 H(0-5) * * *", "hour field .* hashed"),
        ("1," * 600 + "1 * * * *", "longer than"),
    ],
    ids=lambda value: value[:20],
)
def test_an_invalid_expression_is_rejected_with_the_field_that_is_invalid(text, expected_message):
    with pytest.raises(InvalidOption, match=expected_message):
        normalize_cron(text)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("0 0 * * 5-1", "descending range.* fri-sat,sun-mon"),
        ("0 9,22-2/2 * * *", "hour field has '22-2/2'.* 22-23,0-2"),
        ("0 0 1 11-2 *", "nov-dec,jan-feb"),
        ("50-10 * * * * *", "second field"),
        ("0 0 * * 7/2", "step without a range"),
        ("0 0 * * 1/2", "step without a range"),
    ],
)
def test_a_form_that_dialects_disagree_on_is_rejected(text, expected_message):
    with pytest.raises(InvalidOption, match=expected_message):
        validate_unambiguous_cron(normalize_cron(text))


def test_every_ascending_weekday_range_matches_the_days_of_debian_cron():
    start = parse_datetime("2026-06-01 12:00Z")
    for first, last in combinations_with_replacement(range(8), 2):
        for step in range(1, 8):
            text = f"0 0 * * {first}-{last}/{step}"
            validate_unambiguous_cron(normalize_cron(text))
            actual = ticks(text, "UTC", start, start + timedelta(weeks=1))
            expected = {day % 7 for day in range(first, last + 1, step)}
            assert {tick.isoweekday() % 7 for tick in actual} == expected, text


def test_31w_is_the_last_weekday_of_every_month():
    actual = ticks("0 0 31W * *", "UTC", *(datetime(y, 1, 1, tzinfo=UTC) for y in (2026, 2033)))
    assert len(actual) == 7 * 12
    for tick in actual:
        assert tick.weekday() < 5
        assert (tick + timedelta(days=3 if tick.weekday() == 4 else 1)).month != tick.month


def test_timezones_are_found_case_insensitively():
    assert (
        normalize_timezone(" america/NEW_york ")
        == normalize_timezone(ZoneInfo(NEW_YORK))
        == NEW_YORK
    )
    assert normalize_timezone("utc") == normalize_timezone(UTC) == "UTC"


@pytest.mark.parametrize("timezone", ["Mars/Olympus", "Europe", "", "localtime", None])
def test_an_unknown_timezone_is_rejected(timezone):
    with pytest.raises(InvalidOption, match=f"unknown timezone {timezone!r}"):
        normalize_timezone(timezone)


def test_parsers_are_not_loaded_until_they_are_needed():
    code = (
        "import sys, pgtasks.model.timing; print({'croniter', 'pytimeparse2'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def generate_field(rng, low, high, stars):
    if rng.random() < stars:
        return rng.choice(["*", "*", f"*/{rng.randint(2, high)}"])
    a, b = sorted(rng.choices(range(low, high + 1), k=2))
    stepped = f"{a}-{b}/{rng.randint(1, 4)}" if a < b else f"{a}"
    return rng.choice([f"{a}", f"{b}", f"{a},{b}", f"{a}-{b}", stepped])


def list_cronsim_ticks(text, timezone, start, end):
    actual = (tick.astimezone(UTC) for tick in CronSim(text, start.astimezone(ZoneInfo(timezone))))
    return list(takewhile(lambda tick: tick <= end, actual))


@pytest.mark.parametrize("timezone", TIMEZONES)
def test_a_year_of_random_expressions_agrees_with_cronsim(timezone):
    rng = random.Random(timezone)
    start, end = parse_datetime("2026-01-01 00:00Z"), parse_datetime("2027-01-01 00:00Z")
    for _ in range(20):
        transition_hours = [rng.choice([0, 1, 2, 23]), "1,2", "0-3"]  # hours of DST transitions
        text = " ".join(
            [
                str(rng.randrange(60)),
                str(rng.choice([*transition_hours, generate_field(rng, 0, 23, stars=0)])),
                generate_field(rng, 1, 31, stars=0.6),
                generate_field(rng, 1, 12, stars=0.6),
                generate_field(rng, 0, 7, stars=0.6),
            ]
        )
        try:
            expected = list_cronsim_ticks(text, timezone, start, end)
        except CronSimError:
            with pytest.raises(InvalidOption):
                normalize_cron(text)
        else:
            assert ticks(text, timezone, start, end) == expected, text


@pytest.mark.parametrize("timezone", TIMEZONES[1:5])
def test_random_wildcards_fire_whenever_the_local_time_matches(timezone):
    rng, tz = random.Random(timezone), ZoneInfo(timezone)
    days = [parse_datetime("2026-01-01 00:00Z") + timedelta(days=n) for n in range(365)]
    transitions = [
        a for a, b in pairwise(days) if a.astimezone(tz).utcoffset() != b.astimezone(tz).utcoffset()
    ]
    assert len(transitions) == 2
    for start in transitions * 10:
        minute_step, hour_step = rng.randint(7, 59), rng.randint(1, 3)
        text = f"*/{minute_step} */{hour_step} * * *"
        minutes = [start + timedelta(minutes=n) for n in range(1, 1560)]
        expected = [
            timestamp
            for timestamp in minutes
            if (clock := timestamp.astimezone(tz)).minute % minute_step
            == clock.hour % hour_step
            == 0
        ]
        assert ticks(text, timezone, start, minutes[-1]) == expected, text
        for tick, following in rng.sample(list(pairwise(expected)), 3):
            assert get_latest_tick(text, timezone, tick) == tick
            assert get_latest_tick(text, timezone, following - timedelta(seconds=1)) == tick
