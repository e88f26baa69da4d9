"""Regression metrics, for tasks whose targets are numbers, such as STS-B."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from spanloom.metrics.bounds import Bounds, correlation_bounds, skewed_mean_bounds
from spanloom.metrics.outcomes import Outcomes, Statistic, Weights, weighted_mean


def parse_number(text: str) -> float | None:
    """Parse a float. Return None unless it is finite and small enough to square safely."""
    try:
        number = float(text)
    except ValueError:
        return None
    return number if abs(number) < 1e100 else None


def pearson(outcomes: Outcomes) -> Statistic:
    targets, predictions = _to_array(outcomes.targets), _to_array(outcomes.predictions)
    return lambda weights: _correlation(targets, predictions, weights)


def spearman(outcomes: Outcomes) -> Statistic:
    target_ranks, predicted_ranks = _ranker(outcomes.targets), _ranker(outcomes.predictions)
    return lambda weights: _correlation(target_ranks(weights), predicted_ranks(weights), weights)


def correlation_bounds_of(correlation: Callable[[Outcomes], Statistic], outcomes: Outcomes) -> Bounds:
    rows = len(outcomes.groups)
    low, high = correlation_bounds(correlation(outcomes)(np.ones(rows)) / 100, rows, outcomes.group_count)
    return 100 * low, 100 * high


def rmse(outcomes: Outcomes) -> Statistic:
    mean_square = weighted_mean(_errors(outcomes) ** 2, scale=1)
    return lambda weights: math.sqrt(mean_square(weights))


def rmse_bounds(outcomes: Outcomes) -> Bounds:
    low, high = skewed_mean_bounds(_errors(outcomes) ** 2)
    return math.sqrt(low), math.sqrt(high)


def mae(outcomes: Outcomes) -> Statistic:
    return weighted_mean(_errors(outcomes), scale=1)


def mae_bounds(outcomes: Outcomes) -> Bounds:
    return skewed_mean_bounds(_errors(outcomes))


def _errors(outcomes: Outcomes) -> Weights:
    return np.abs(_to_array(outcomes.targets) - _to_array(outcomes.predictions))


def _to_array(texts: Sequence[str]) -> Weights:
    """Parse each text as a number. As in T5, a text that can't be parsed counts as -1."""
    return np.array([-1.0 if number is None else number for number in map(parse_number, texts)])


def _ranker(texts: Sequence[str]) -> Callable[[Weights], Weights]:
    """Return a function that gives each example's rank in a weighted sample. Ties share their average rank."""
    value_ids = np.unique(_to_array(texts), return_inverse=True)[1]

    def ranks(weights: Weights) -> Weights:
        counts = np.bincount(value_ids, weights).astype(float)
        return np.take(np.cumsum(counts) - counts / 2, value_ids)

    return ranks


def _correlation(x: Weights, y: Weights, weights: Weights) -> float:
    """Return the weighted Pearson correlation in percent, or 0 if either variable is constant."""
    if any(np.ptp(values[weights > 0]) == 0 for values in (x, y)):
        return 0.0
    x, y = x - np.average(x, weights=weights), y - np.average(y, weights=weights)
    correlation = (weights * x * y).sum() / np.sqrt((weights * x * x).sum()) / np.sqrt((weights * y * y).sum())
    return 100 * float(np.clip(correlation, -1, 1))  # Rounding can take it past 1.
