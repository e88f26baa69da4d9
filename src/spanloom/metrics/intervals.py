"""Computes metrics with their 95% confidence intervals, by a seeded percentile bootstrap over groups of examples."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spanloom.metrics.catalogue import Metric
from spanloom.metrics.custom import UndefinedScore
from spanloom.metrics.outcomes import Outcomes, Weights

Z_95 = 1.959963984540054  # The 97.5th percentile of the standard normal distribution.


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def estimate_metrics(metrics: Mapping[str, Metric], outcomes: Outcomes) -> tuple[dict[str, Estimate], float]:
    """Return each metric's value and interval, and the standard error of the mean of all the metrics."""
    results = {name: _bootstrap(metric, outcomes) for name, metric in metrics.items()}
    # All metrics see the same resamples, so their mean can be taken resample by resample.
    means = [np.mean(values) for values in zip(*(resampled for _, resampled in results.values()), strict=False)]
    return {name: estimate for name, (estimate, _) in results.items()}, float(np.std(means)) if means else 0.0


def _bootstrap(metric: Metric, outcomes: Outcomes) -> tuple[Estimate, list[float]]:
    """Return the estimate, and the metric's value on each resample."""
    statistic = metric.statistic(outcomes)
    value = statistic(np.ones(len(outcomes.groups)))
    resampled = []
    for weights in bootstrap_weights(outcomes.groups, metric.resamples, seed=0):
        with suppress(UndefinedScore):  # For example, a custom precision on a resample with no positive prediction.
            resampled.append(statistic(weights))
    resampled = resampled or [value]
    bounds = [value, *np.percentile(resampled, [2.5, 97.5]).tolist()]
    # Resampling can't see errors that did not happen: 20 correct out of 20 would give "100 to 100".
    if metric.is_proportion:
        bounds += wilson_interval(value, len(outcomes.groups))
    if max(resampled) - min(resampled) < 1e-9 and round(value, 9) in metric.extremes:
        bounds += wilson_interval(value, int(outcomes.groups.max()) + 1)
    return Estimate(value, min(bounds), max(bounds)), resampled


def bootstrap_weights(groups: NDArray[np.int64], count: int, seed: int) -> Iterator[Weights]:
    """Yield the example weights of `count` bootstrap resamples. Examples with one id in `groups` are drawn together."""
    generator = np.random.default_rng(seed)
    size = int(groups.max()) + 1
    for _ in range(count):
        yield np.bincount(generator.integers(size, size=size), minlength=size)[groups].astype(float)


def wilson_interval(percent: float, trials: int) -> tuple[float, float]:
    """Return the score interval of Wilson (1927) for a proportion, in percent."""
    p = percent / 100
    shrinkage = Z_95**2 / trials
    centre = (p + shrinkage / 2) / (1 + shrinkage)
    margin = math.sqrt(shrinkage * (p * (1 - p) + shrinkage / 4)) / (1 + shrinkage)
    return max(0.0, 100 * (centre - margin)), min(100.0, 100 * (centre + margin))
