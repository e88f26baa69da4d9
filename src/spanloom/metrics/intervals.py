"""Computes metrics with their 95% confidence intervals.

An interval is a seeded percentile bootstrap over groups of examples, widened to the metric's closed-form bounds.
The bootstrap sees how the examples of a group go together. It can't see errors that did not occur.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spanloom.metrics.bounds import share_bounds
from spanloom.metrics.catalogue import Metric
from spanloom.metrics.custom import UndefinedScore
from spanloom.metrics.outcomes import Outcomes, Weights

_DRAWS_AT_ONCE = 2**16


class Estimate(NamedTuple):
    """A score. Its bounds are None if the examples give no interval, as for the precision of no predictions."""

    value: float
    low: float | None
    high: float | None


def estimate_metric(metric: Metric, outcomes: Outcomes) -> Estimate:
    statistic = metric.statistic(outcomes)
    value = statistic(np.ones(len(outcomes.groups)))
    bounds = metric.bounds(outcomes) if metric.bounds else (value, value)
    if bounds is None:
        return Estimate(value, None, None)
    resampled = []
    for weights in bootstrap_weights(outcomes.groups, metric.resamples, seed=0):
        with suppress(UndefinedScore):  # For example, a custom precision on a resample with no positive prediction.
            resampled.append(statistic(weights))
    resampled = resampled or [value]
    groups = outcomes.group_count
    percentiles = _percentiles(resampled, groups)
    candidates = [value, *bounds, *percentiles]
    if metric.is_share:
        # The F1 of a small class is too low on average. Resamples have that bias twice, so take it out twice.
        bias = float(np.mean(resampled)) - value
        candidates += [min(100.0, max(0.0, bound - 2 * bias)) for bound in percentiles]
        candidates += _bounds_of_share(value, float(np.var(resampled)), groups)
    low = min(candidates)
    high = max(candidates)
    # Examples that all agree show nothing of the spread, unless the metric's range bounds it.
    return Estimate(value, None, None) if math.isclose(low, high) else Estimate(value, low, high)


def bootstrap_weights(groups: NDArray[np.int64], count: int, seed: int) -> Iterator[Weights]:
    """Yield the example weights of `count` bootstrap resamples. Examples with one id in `groups` are drawn together."""
    generator = np.random.default_rng(seed)
    size = int(groups.max()) + 1
    block_size = max(1, _DRAWS_AT_ONCE // len(groups))
    for start in range(0, count, block_size):
        rows = min(block_size, count - start)
        draws = generator.integers(size, size=(rows, size)) + size * np.arange(rows)[:, None]
        counts = np.bincount(draws.ravel(), minlength=rows * size).reshape(rows, size)
        yield from counts.take(groups, axis=1).astype(float)


def _percentiles(resampled: list[float], groups: int) -> list[float]:
    """Return the expanded percentile interval of Hesterberg (2015), which is wider for few groups, like Student's t."""
    from scipy.special import ndtr, stdtrit

    dof = max(1, groups - 1)
    tail = ndtr(stdtrit(dof, 0.025) * math.sqrt(groups / dof))
    return [float(bound) for bound in np.quantile(resampled, [tail, 1 - tail], method="weibull")]


def _bounds_of_share(percent: float, variance: float, groups: int) -> list[float]:
    """Return Wilson's bounds, for as many trials as would have this variance (Korn and Graubard, 1998)."""
    trials = percent * (100 - percent) / max(variance, 1e-12)
    return [100 * float(bound) for bound in share_bounds(percent / 100, max(groups, trials), groups)]
