"""Logarithmic histograms of durations, which can be merged across batches, minutes and queues."""

import math
from bisect import bisect_left
from collections.abc import Iterable
from itertools import accumulate

# Maps a bucket index to its total weight.
Histogram = dict[int, float]

# A duration is within 5% of the middle of its bucket.
_BUCKETS_PER_DOUBLING = 8
_MIN_SECONDS = 1e-6


def add_sample(histogram: Histogram, seconds: float, weight: float) -> None:
    """Add `weight` to the bucket that contains `seconds`."""
    bucket = round(math.log2(max(seconds, _MIN_SECONDS)) * _BUCKETS_PER_DOUBLING)
    histogram[bucket] = histogram.get(bucket, 0) + weight


def merge_histograms(histogram: Histogram, other: Histogram) -> None:
    """Add the weights of `other` to `histogram`."""
    for bucket, weight in other.items():
        histogram[bucket] = histogram.get(bucket, 0) + weight


def compute_percentiles(histogram: Histogram, fractions: Iterable[float]) -> list[float]:
    """Return the duration in seconds at each of `fractions`. `histogram` must not be empty."""
    buckets = sorted(histogram)
    totals = list(accumulate(map(histogram.__getitem__, buckets)))
    selected = (buckets[bisect_left(totals, fraction * totals[-1])] for fraction in fractions)
    return [round(2 ** (bucket / _BUCKETS_PER_DOUBLING), 6) for bucket in selected]
