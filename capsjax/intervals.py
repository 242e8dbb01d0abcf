"""Confidence intervals over seeds or folds, for a mean and for a difference."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple


class Estimate(NamedTuple):
    """A value and its 95% interval. With one seed there is no interval."""

    value: float | None = None
    low: float | None = None
    high: float | None = None


def mean_of(values: Sequence[float], bounds: tuple[float, float] = (0, 1)) -> Estimate:
    """The mean with Student's interval, clipped to the metric's bounds."""
    if len(values) < 2:
        return Estimate(*values)
    mean, radius, bounds = statistics.mean(values), _radius(values), _holding(bounds, values)
    return Estimate(mean, max(mean - radius, bounds[0]), min(mean + radius, bounds[1]))


def difference_of(
    values: Sequence[float], control: Sequence[float], bounds: tuple[float, float] = (0, 1)
) -> Estimate:
    """The difference of means with Welch's interval, which allows unequal variances and counts."""
    if not (values and control):
        return Estimate()
    difference = statistics.mean(values) - statistics.mean(control)
    if min(len(values), len(control)) < 2:
        return Estimate(difference)
    low, high = _holding(bounds, [*values, *control])
    radius, most = _radius(values, control), high - low
    return Estimate(difference, max(difference - radius, -most), min(difference + radius, most))


def over_folds(
    values: Sequence[float], bounds: tuple[float, float] = (-math.inf, math.inf)
) -> tuple[float, float, float]:
    """Like `mean_of`, but wider, since the folds share training data (Nadeau and Bengio 2003)."""
    folds, mean, bounds = len(values), statistics.mean(values), _holding(bounds, values)
    radius = _student(folds - 1) * statistics.stdev(values) * math.sqrt(1 / folds + 1 / (folds - 1))
    return mean, max(mean - radius, bounds[0]), min(mean + radius, bounds[1])


def _holding(bounds: tuple[float, float], values: Sequence[float]) -> tuple[float, float]:
    """The bounds, unless the values show that a user's metric only shares a name with ours."""
    return bounds if bounds[0] <= min(values) <= max(values) <= bounds[1] else (-math.inf, math.inf)


def _radius(*groups: Sequence[float]) -> float:
    variances = [statistics.variance(group) / len(group) for group in groups]
    if not (total := sum(variances)):
        return 0.0
    pairs = zip(variances, groups, strict=True)
    freedom = 1 / sum((variance / total) ** 2 / (len(group) - 1) for variance, group in pairs)
    return _student(freedom) * math.sqrt(total)


def _student(freedom: float) -> float:
    from scipy import stats  # slow to import

    return float(stats.t.ppf(0.975, freedom))
