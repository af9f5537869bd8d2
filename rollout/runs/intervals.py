"""A mean's 95% interval. The unit is the task, since samples of one task are correlated."""

import functools
import math
from collections.abc import Collection
from typing import NamedTuple

from ..episodes.tally import Sum

_ROUNDING = 1e-12  # a spread this small beside the mean is left over from float sums


class Estimate(NamedTuple):
    """A mean. One task gives no standard error, and results that never vary give no interval."""

    mean: float
    stderr: float | None = None
    interval: tuple[float, float] | None = None


def clustered_mean(tasks: Collection[tuple[float, float]]) -> Estimate:
    """Return the mean and its cluster-robust error, from each task's weight and sum of rewards."""
    episodes, clusters = sum(count for count, _ in tasks), len(tasks)
    mean = math.fsum(total for _, total in tasks) / episodes
    if clusters < 2:
        return Estimate(mean)
    spread = math.hypot(*(total - count * mean for count, total in tasks))
    stderr = math.sqrt(clusters / (clusters - 1)) * spread / episodes
    if stderr <= _ROUNDING * abs(mean):
        return Estimate(mean, 0.0)
    reach = t_critical(clusters - 1) * stderr
    return Estimate(mean, stderr, (mean - reach, mean + reach))


def _unanimous_interval(reward: float, tasks: int) -> tuple[float, float]:
    """Return the exact binomial interval for when every reward was 0, or every one was 1."""
    bound = 0.025 ** (1 / tasks)
    return (bound, 1.0) if reward else (0.0, 1 - bound)


def estimate_of(tasks: Collection[Sum], *, is_unanimous: bool) -> Estimate:
    """Return the tasks' mean. `is_unanimous` says that a score which may be binary never varied."""
    found = clustered_mean([(each.weight, float(each.total)) for each in tasks])
    if is_unanimous and found.stderr == 0 and found.mean in (0, 1):
        return Estimate(found.mean, 0.0, _unanimous_interval(found.mean, len(tasks)))
    return found


def t_p_value(t: float, degrees: int) -> float:
    """Return the two-sided p-value of Student's t, which the standard library lacks."""
    squared = t * t
    if squared == 0 or math.isinf(squared):
        return float(squared == 0)
    total = degrees + squared
    return _beta_cdf(degrees / total, squared / total, degrees / 2, 0.5)


@functools.lru_cache(maxsize=1024)
def t_critical(degrees: int) -> float:
    """Return how many standard errors a 95% interval reaches to each side."""
    low, high = 1.9, 13.0  # the limits for endless degrees of freedom and for one
    while high - low > 1e-12:
        middle = (low + high) / 2
        low, high = (middle, high) if t_p_value(middle, degrees) > 0.05 else (low, middle)
    return high


def _beta_cdf(x: float, rest: float, a: float, b: float) -> float:
    """Compute the regularised incomplete beta function by continued fraction. `rest` is 1 - x."""
    if x > (a + 1) / (a + b + 2):  # where the fraction would converge slowly
        return 1 - _beta_cdf(rest, x, b, a)
    if x == 0:
        return 0.0
    fraction, above, below = 1.0, 1.0, 0.0
    for term in range(1, 100_000):
        m = term // 2
        top = -(a + m) * (a + b + m) if term % 2 else m * (b - m)
        step = top * x / ((a + term - 1) * (a + term))
        above, below = 1 + step / above, 1 / (1 + step * below)
        fraction *= above * below
        if abs(above * below - 1) < 1e-15:
            break
    log_beta = math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
    return math.exp(a * math.log(x) + b * math.log(rest) - log_beta) / (a * fraction)
