"""Student's t distribution, which the standard library lacks and scipy is too big for."""

import functools
import math


def p_value(t: float, degrees: int) -> float:
    """Return the chance of a statistic at least this far from 0, on either side."""
    squared = t * t
    if squared == 0 or math.isinf(squared):
        return float(squared == 0)
    total = degrees + squared
    return _beta_cdf(degrees / total, squared / total, degrees / 2, 0.5)


@functools.lru_cache(maxsize=1024)
def critical(degrees: int) -> float:
    """Return how many standard errors a 95% interval reaches to each side."""
    low, high = 1.9, 13.0  # the limits for endless degrees of freedom and for one
    while high - low > 1e-12:
        middle = (low + high) / 2
        low, high = (middle, high) if p_value(middle, degrees) > 0.05 else (low, middle)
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
