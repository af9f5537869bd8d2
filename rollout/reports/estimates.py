"""The estimators that only a report needs: paired tests, pass@k and quantiles."""

import math
from collections.abc import Sequence

from ..runs.intervals import Estimate, clustered_mean, t_p_value


def paired_test(differences: Sequence[float]) -> tuple[Estimate, float]:
    """Return the mean difference and its p-value: by the t test, or the sign test if all equal."""
    estimate = clustered_mean([(1, each) for each in differences])
    if estimate.stderr:
        return estimate, t_p_value(estimate.mean / estimate.stderr, len(differences) - 1)
    return estimate, 0.5 ** (len(differences) - 1) if estimate.mean else 1.0


def holm(p_values: Sequence[float], family: int) -> list[float]:
    """Return the p-values with Holm's adjustment for `family` comparisons in all."""
    adjusted, highest = [0.0] * len(p_values), 0.0
    for place, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        adjusted[index] = highest = min(1.0, max(highest, (family - place) * p_values[index]))
    return adjusted


def pass_at(k: int, samples: int, successes: int) -> float:
    """Return an unbiased estimate of the chance that k samples of a task hold a success."""
    failures = samples - successes
    return 1 - math.prod(max(0, failures - drawn) / (samples - drawn) for drawn in range(k))


def quantile(ordered: Sequence[float], share: float) -> float:
    """Return a quantile of sorted values, by linear interpolation."""
    index, between = divmod(share * (len(ordered) - 1), 1)
    low = ordered[int(index)]
    return low + between * (ordered[int(index) + 1] - low) if between else low
