"""What seeds say of a setting's mean, and of its difference from the control."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from scipy import stats


class Estimate(NamedTuple):
    """A value and its 95% interval, for which one seed is too few."""

    value: float | None = None
    low: float | None = None
    high: float | None = None


def mean_of(shares: Sequence[float]) -> Estimate:
    """Student's interval, cut at 0 and 1."""
    if len(shares) < 2:
        return Estimate(*shares)
    mean, radius = statistics.mean(shares), _radius(shares)
    return Estimate(mean, max(mean - radius, 0), min(mean + radius, 1))


def difference_of(shares: Sequence[float], control: Sequence[float]) -> Estimate:
    """Welch's interval: the two may differ in their spread, and in their number of seeds."""
    if not (shares and control):
        return Estimate()
    difference = statistics.mean(shares) - statistics.mean(control)
    if min(len(shares), len(control)) < 2:
        return Estimate(difference)
    radius = _radius(shares, control)
    return Estimate(difference, max(difference - radius, -1), min(difference + radius, 1))


def _radius(*groups: Sequence[float]) -> float:
    variances = [statistics.variance(group) / len(group) for group in groups]
    if not (total := sum(variances)):
        return 0.0
    pairs = zip(variances, groups, strict=True)
    freedom = 1 / sum((variance / total) ** 2 / (len(group) - 1) for variance, group in pairs)
    return float(stats.t.ppf(0.975, freedom)) * math.sqrt(total)
