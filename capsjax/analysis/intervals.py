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


def mean_of(values: Sequence[float], *, are_shares: bool = True) -> Estimate:
    """Student's interval. That of shares is cut at 0 and 1."""
    if len(values) < 2:
        return Estimate(*values)
    mean, radius = statistics.mean(values), _radius(values)
    least, most = (0, 1) if are_shares else (-math.inf, math.inf)
    return Estimate(mean, max(mean - radius, least), min(mean + radius, most))


def difference_of(
    values: Sequence[float], control: Sequence[float], *, are_shares: bool = True
) -> Estimate:
    """Welch's interval: the two may differ in their spread, and in their number of seeds."""
    if not (values and control):
        return Estimate()
    difference = statistics.mean(values) - statistics.mean(control)
    if min(len(values), len(control)) < 2:
        return Estimate(difference)
    radius, most = _radius(values, control), 1 if are_shares else math.inf
    return Estimate(difference, max(difference - radius, -most), min(difference + radius, most))


def _radius(*groups: Sequence[float]) -> float:
    variances = [statistics.variance(group) / len(group) for group in groups]
    if not (total := sum(variances)):
        return 0.0
    pairs = zip(variances, groups, strict=True)
    freedom = 1 / sum((variance / total) ** 2 / (len(group) - 1) for variance, group in pairs)
    return float(stats.t.ppf(0.975, freedom)) * math.sqrt(total)
