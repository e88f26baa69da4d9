"""Metrics' values with their 95% intervals."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spanloom.metrics.catalogue import Metric
from spanloom.metrics.custom import UndefinedScore
from spanloom.metrics.outcomes import Outcomes, Weights

Z = 1.959963984540054


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def estimates(metrics: Mapping[str, Metric], outcomes: Outcomes) -> tuple[dict[str, Estimate], float]:
    """Each metric by a seeded percentile bootstrap of whole groups, and the standard error of the metrics' mean."""
    results = {name: _bootstrap(metric, outcomes) for name, metric in metrics.items()}
    # All metrics see the same resamples, so their mean can be taken resample by resample.
    means = [np.mean(values) for values in zip(*(values for _, values in results.values()), strict=False)]
    return {name: estimate for name, (estimate, _) in results.items()}, float(np.std(means)) if means else 0.0


def _bootstrap(metric: Metric, outcomes: Outcomes) -> tuple[Estimate, list[float]]:
    groups = outcomes.groups
    statistic, count = metric.statistic(outcomes), int(groups.max()) + 1
    value = statistic(np.ones(len(groups)))
    resampled = []
    for weights in resamples(groups, metric.resamples, seed=0):
        with suppress(UndefinedScore):  # as a user's precision is, on a resample with no positive output
            resampled.append(statistic(weights))
    resampled = resampled or [value]
    bounds = [value, *np.percentile(resampled, [2.5, 97.5]).tolist()]
    # Resampling can't see errors that did not happen: 20 of 20 right would give "100 to 100".
    if metric.is_proportion:
        bounds += wilson(value, len(groups))
    if max(resampled) - min(resampled) < 1e-9 and round(value, 9) in metric.extremes:
        bounds += wilson(value, count)
    return Estimate(value, min(bounds), max(bounds)), resampled


def resamples(groups: NDArray[np.int64], count: int, seed: int) -> Iterator[Weights]:
    """How often each example is in each of `count` resamples of whole `groups` [N]."""
    generator, size = np.random.default_rng(seed), int(groups.max()) + 1
    for _ in range(count):
        yield np.bincount(generator.integers(size, size=size), minlength=size)[groups].astype(float)


def wilson(percent: float, trials: int) -> tuple[float, float]:
    """The score interval of Wilson (1927), in percent."""
    share, pull = percent / 100, Z**2 / trials
    centre = (share + pull / 2) / (1 + pull)
    margin = math.sqrt(pull * (share * (1 - share) + pull / 4)) / (1 + pull)
    return max(0.0, 100 * (centre - margin)), min(100.0, 100 * (centre + margin))
