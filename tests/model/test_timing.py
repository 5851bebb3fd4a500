from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from pgtasks.errors import InvalidOption
from pgtasks.model.timing import Timing

each_minute = pytest.mark.parametrize("kind", [{"cron": "* * * * *"}, {"every": 60}], ids=str)


def parse_datetime(time):
    return datetime.fromisoformat(f"2026-06-01 {time}Z")


def test_cron_waits_for_its_first_tick_and_intervals_start_at_once():
    now = parse_datetime("10:02")
    assert Timing.declare(cron="* * * * *").first(now) == parse_datetime("10:03")
    assert Timing.declare(every=60).first(now) == now
    assert Timing.declare(after=60).first(now) == now


@pytest.mark.parametrize(
    ("kind", "start_at", "expected"),
    [
        ({"cron": "@hourly"}, "12:00", "12:00"),
        ({"cron": "@hourly"}, "12:00:00.5", "13:00"),
        ({"cron": "@hourly"}, "03:00", "11:00"),
        ({"every": 3600}, "12:20", "12:20"),
        ({"every": 3600}, "03:20", "10:20"),
        ({"every": 3600}, "03:02", "10:02"),
        ({"after": 3600}, "12:20", "12:20"),
        ({"after": 3600}, "03:20", "10:02"),
    ],
)
def test_start_at_is_honoured_and_creates_no_backlog(kind, start_at, expected):
    assert Timing.declare(**kind, start_at=parse_datetime(start_at)).first(
        parse_datetime("10:02")
    ) == parse_datetime(expected)


@each_minute
@pytest.mark.parametrize(
    ("missed", "minutes"), [("latest", [5]), ("all", [0, 1, 2, 3, 4, 5]), ("skip", [])]
)
def test_missed_ticks_follow_the_policy(kind, missed, minutes):
    ticks, next_run = Timing.declare(**kind, missed=missed).advance(
        parse_datetime("10:00"), parse_datetime("10:05:30")
    )
    assert ticks == [parse_datetime(f"10:0{minute}") for minute in minutes]
    assert next_run == parse_datetime("10:06")


@each_minute
def test_skip_runs_a_tick_that_is_only_slightly_late(kind):
    timing = Timing.declare(**kind, missed="skip")
    assert timing.advance(parse_datetime("10:00"), parse_datetime("10:05:10")) == (
        [parse_datetime("10:05")],
        parse_datetime("10:06"),
    )
    assert timing.advance(parse_datetime("10:00"), parse_datetime("10:05:10.001")) == (
        [],
        parse_datetime("10:06"),
    )


@each_minute
def test_a_backlog_cut_by_the_limit_stays_due(kind):
    timing = Timing.declare(**kind, missed="all")
    assert timing.advance(parse_datetime("10:00"), parse_datetime("11:00"), 2) == (
        [parse_datetime("10:00"), parse_datetime("10:01")],
        parse_datetime("10:02"),
    )


@each_minute
def test_nothing_fires_early(kind):
    assert Timing.declare(**kind).advance(parse_datetime("10:00"), parse_datetime("09:59")) == (
        [],
        parse_datetime("10:00"),
    )


def test_a_fixed_rate_does_not_drift():
    timing, due = Timing.declare(every=0.1), parse_datetime("10:00")
    for _ in range(600):
        _, due = timing.advance(due, due + timedelta(milliseconds=37))
    assert due == parse_datetime("10:01")


def test_a_fixed_rate_counts_real_time_whatever_timezone_the_database_answers_in():
    due = datetime(2026, 11, 1, 1, 30, tzinfo=ZoneInfo("America/New_York"))
    _, next_run = Timing.declare(every=3600).advance(due, due)
    assert next_run.isoformat() == "2026-11-01T06:30:00+00:00"


@pytest.mark.parametrize("missed", ["latest", "all", "skip"])
def test_a_fixed_delay_has_no_next_run_until_its_task_ends(missed):
    timing = Timing.declare(after=60, missed=missed)
    assert timing.advance(parse_datetime("10:00"), parse_datetime("12:00")) == (
        [parse_datetime("10:00")],
        None,
    )


@pytest.mark.parametrize(
    ("kind", "latest", "next_run"),
    [
        ({"cron": "* * * * * *"}, "10:00:00", "10:00:01"),
        ({"cron": "* * 3,12 * * *"}, "03:59:59", "12:00"),
        ({"every": 1}, "10:00:00", "10:00:01"),
    ],
)
def test_years_of_downtime_cause_one_run(kind, latest, next_run):
    due = datetime(2001, 1, 1, 3, tzinfo=UTC)
    assert Timing.declare(**kind).advance(due, parse_datetime("10:00:00.5")) == (
        [parse_datetime(latest)],
        parse_datetime(next_run),
    )


@each_minute
def test_upcoming_runs_begin_with_the_next_one(kind):
    assert Timing.declare(**kind).list_upcoming_runs(parse_datetime("10:00"), 2) == [
        parse_datetime("10:00"),
        parse_datetime("10:01"),
    ]


def test_a_fixed_delay_previews_one_run_at_most():
    assert Timing.declare(after=60).list_upcoming_runs(parse_datetime("10:00"), 3) == [
        parse_datetime("10:00")
    ]
    assert Timing.declare(after=60).list_upcoming_runs(None, 3) == []


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"cron": " @EVERY  1h30m"}, {"every": timedelta(minutes=90)}),
        ({"cron": "@daily", "timezone": "utc"}, {"cron": "0 0 0 * * *"}),
        ({"after": 5, "missed": "ALL"}, {"after": 5.0, "missed": "all"}),
        (
            {"every": 5, "start_at": parse_datetime("10:00").astimezone(ZoneInfo("Asia/Tokyo"))},
            {"every": 5, "start_at": parse_datetime("10:00")},
        ),
    ],
)
def test_equivalent_forms_of_one_definition_are_stored_identically_and_read_back(one, other):
    one, other = Timing.declare(**one), Timing.declare(**other)
    assert one.dumps() == other.dumps()
    assert {one, other, Timing.loads(one.dumps())} == {one}


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({}, "exactly one .* got none"),
        ({"cron": "@daily", "every": 5}, "got cron and every"),
        ({"every": 0}, "every must be more than 0"),
        ({"after": 0}, "after must be more than 0"),
        ({"every": 1e-9}, "every must be at least"),
        ({"cron": "@every 0s"}, "every must be more than 0"),
        ({"cron": "@every"}, "@every must be a duration"),
        ({"cron": 5}, "cron must be text"),
        ({"cron": "0 0 31 2 *"}, "never occurs"),
        ({"cron": "@daily", "timezone": "Mars/Olympus"}, "unknown timezone"),
        ({"after": 5, "overlap": True}, "overlap"),
        ({"every": 5, "overlap": "no"}, "overlap must be"),
        ({"every": 5, "missed": "some"}, "missed must be"),
        ({"every": 5, "start_at": datetime(2026, 1, 1)}, "start_at has no time zone"),
    ],
)
def test_a_definition_that_is_invalid_is_rejected(options, expected_message):
    with pytest.raises(InvalidOption, match=expected_message):
        Timing.declare(**options)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "null",
        "[]",
        "{}",
        '{"cron": "x"}',
        '{"every": 5, "x": 1}',
        '{"every": 5, "start_at": 1}',
    ],
)
def test_a_corrupt_stored_definition_is_rejected(text):
    with pytest.raises(InvalidOption, match="stored timing"):
        Timing.loads(text)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"cron": "0 9 * * 1-5", "timezone": "europe/berlin"}, "0 9 * * mon-fri (Europe/Berlin)"),
        ({"every": 5400}, "every 1h30m"),
        ({"every": 86400.1}, "every 1d0.1s"),
        ({"after": 30}, "30s after each run"),
    ],
)
def test_a_definition_describes_itself(options, expected):
    assert Timing.declare(**options).describe() == expected
