"""Chart geometry, which the templates render as SVG."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from pgtasks.inspector import HistoryPoint
from pgtasks.web.template_filters import format_compact, format_elapsed

HEIGHT = 100
# Keeps a bar of 1 visible beside bars of thousands.
_MIN_BAR_HEIGHT = 1.5
_DAY_SECONDS = 24 * 3600


@dataclass(frozen=True)
class Bar:
    """One bar, with a height from 0 to `HEIGHT` and a tooltip."""

    height: float
    label: str


@dataclass(frozen=True)
class Chart:
    """A bar chart with its axis labels."""

    bars: list[Bar]
    # Axis labels: y from top to bottom, x from left to right.
    y_labels: list[str]
    x_labels: list[str]


def build_chart(
    times: list[str],
    format_value: Callable[[float], str],
    round_maximum: Callable[[float], float],
    values: list[float],
) -> Chart:
    """Return a chart of `values` over `times`, whose y axis ends at `round_maximum` of them."""
    y_max = round_maximum(max(values))
    return Chart(
        bars=[
            Bar(max(HEIGHT * value / y_max, _MIN_BAR_HEIGHT), f"{time}: {format_value(value)}")
            if value
            else Bar(0, f"{time}: none")
            for time, value in zip(times, values, strict=True)
        ],
        y_labels=[format_value(y_max), format_value(y_max / 2), "0"],
        x_labels=[times[0], times[len(times) // 2], f"{times[-1]} UTC"],
    )


def build_overview_charts(points: Sequence[HistoryPoint], time_format: str) -> dict[str, Chart]:
    """Return the charts of throughput, failures, and 95th percentile wait and run time."""
    times = [point.starts_at.strftime(time_format) for point in points]
    count_chart = partial(
        build_chart, times, format_compact, lambda n: _round_axis_maximum(max(n, 2))
    )
    duration_chart = partial(build_chart, times, format_elapsed, _round_duration_maximum)
    return {
        "processed": count_chart([point.processed for point in points]),
        "failed": count_chart([point.failed for point in points]),
        "wait": duration_chart([point.wait.p95 if point.wait else 0 for point in points]),
        "run": duration_chart([point.run.p95 if point.run else 0 for point in points]),
    }


def build_sparkline(points: Sequence[HistoryPoint]) -> str:
    """Return the `points` attribute of a throughput polyline in a square of side `HEIGHT`."""
    values = [point.processed for point in points]
    y_max, step = max(1, *values), HEIGHT / (len(values) - 1)
    return " ".join(
        f"{index * step:.1f},{HEIGHT - HEIGHT * value / y_max:.1f}"
        for index, value in enumerate(values)
    )


def _round_duration_maximum(seconds: float) -> float:
    """Round `seconds` up to a duration that is round in its own unit, as is its half."""
    if seconds <= 40:
        return _round_axis_maximum(max(seconds, 0.002))
    steps = [
        *(60 * n for n in (1, 2, 4, 6, 10, 20, 30, 40)),
        *(3600 * n for n in (1, 2, 4, 6, 12, 24)),
    ]
    days = _round_axis_maximum(max(seconds / _DAY_SECONDS, 2))
    return next((step for step in steps if step >= seconds), days * _DAY_SECONDS)


def _round_axis_maximum(value: float) -> float:
    """Round `value` up to a round number whose half is also round."""
    unit = 10.0 ** math.floor(math.log10(value))
    steps = (1, 2, 4, 6, 8, 10) if unit == 1 else (1, 2, 3, 4, 6, 8, 10)
    return next(unit * step for step in steps if unit * step >= value)
