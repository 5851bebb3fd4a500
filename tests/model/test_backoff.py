from datetime import timedelta

import pytest

from pgtasks import DEFAULT_BACKOFF, Backoff, Constant, Exponential, InvalidOption, Linear


@pytest.mark.parametrize(
    ("backoff", "delays"),
    [
        (Constant(10), [10, 10, 10, 10]),
        (Linear(timedelta(seconds=10)), [10, 20, 30, 40]),
        (Exponential(10), [10, 20, 40, 80]),
        (Exponential(1, cap=60), [1, 2, 4, 8, 16, 32, 60, 60]),
    ],
)
def test_delays_follow_the_attempts(backoff, delays):
    assert [backoff.delay(attempt + 1) for attempt in range(len(delays))] == delays


def test_a_late_attempt_gives_the_cap_or_a_delay_that_a_timestamp_can_hold():
    assert Exponential(1, cap=60).delay(100_000) == 60
    assert timedelta(seconds=Exponential(1).delay(100_000)).days == 100 * 365


@pytest.mark.parametrize(
    ("backoff", "minimum", "maximum"),
    [
        (Constant(10, jitter=0.5), 5, 15),
        (Constant(10, cap=11, jitter=0.5), 5, 11),
        (Constant(100, cap=10, jitter=0.5), 5, 10),
        (Linear(10, cap=60, jitter=0.5), 30, 60),
        (DEFAULT_BACKOFF, 2880, 3600),
    ],
)
def test_jitter_spreads_delays_below_the_cap(backoff, minimum, maximum):
    delays = {backoff.delay(14) for _ in range(1000)}
    margin = (maximum - minimum) / 10
    assert len(delays) == 1000
    assert minimum <= min(delays) < minimum + margin
    assert maximum - margin < max(delays) <= maximum


@pytest.mark.parametrize(
    ("arguments", "field_name"),
    [(("fibonacci", 1, None), "kind"), (("linear", "1", None), "base"), (("linear", 1, -1), "cap")],
)
def test_the_base_class_validates_its_fields(arguments, field_name):
    with pytest.raises(InvalidOption, match=f"backoff {field_name}"):
        Backoff(*arguments, jitter=0)


@pytest.mark.parametrize("settings", [{"base": -1}, {"cap": "1h"}, {"jitter": 2}])
def test_an_invalid_setting_is_named_in_the_error(settings):
    with pytest.raises(InvalidOption, match=next(iter(settings))):
        Exponential(**{"base": 1} | settings)
