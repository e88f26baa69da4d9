"""Intervals and tests for cross-validated scores.

The models of different folds share most of their training rows, so their scores are correlated, and the plain standard
error is too small. The correction is that of Nadeau and Bengio (2003), as Bouckaert and Frank (2004) apply it to folds.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from statistics import fmean, variance
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtr, stdtrit

from spanloom.metrics.catalogue import Metric, value_range
from spanloom.metrics.custom import UndefinedScore
from spanloom.metrics.intervals import estimate_metric
from spanloom.metrics.outcomes import Outcomes, parse_outcomes
from spanloom.metrics.seeds import Difference

Line = Mapping[str, Any]  # of a file of predictions


class FoldEstimate(NamedTuple):
    value: float
    low: float | None
    high: float | None
    fold_values: list[float | None]  # repeat by repeat; None where a user's metric is undefined


def estimate_over_folds(metric: Metric, kind: str, lines: Iterable[Line], settings: Mapping[str, Any]) -> FoldEstimate:
    """Score out-of-fold predictions, each of which has a `repeat` and a `fold`. `kind` is the metric's built-in name.

    The value is the mean over the repeats of the metric on all rows. The interval is the wider, on each side, of the
    rows' own, which a few folds that agree by luck can't shrink, and the corrected one, which sees unstable training.
    """
    by_repeat: dict[int, list[Line]] = defaultdict(list)
    by_fold: dict[tuple[int, int], list[Line]] = defaultdict(list)
    for line in lines:
        by_repeat[line["repeat"]].append(line)
        by_fold[line["repeat"], line["fold"]].append(line)
    estimates = [estimate_metric(metric, _outcomes(repeat, settings)) for repeat in by_repeat.values()]
    fold_values = [_value(metric, _outcomes(by_fold[key], settings)) for key in sorted(by_fold)]
    value = fmean(estimate.value for estimate in estimates)
    lows = [estimate.low for estimate in estimates if estimate.low is not None]
    highs = [estimate.high for estimate in estimates if estimate.high is not None]
    if len(lows) < len(estimates):
        return FoldEstimate(value, None, None, fold_values)
    margin = corrected_margin([item for item in fold_values if item is not None], len(by_fold) // len(by_repeat))
    minimum, maximum = (-math.inf, math.inf) if kind == "own" else value_range(kind)
    low = min(fmean(lows), max(minimum, value - margin))
    high = max(fmean(highs), min(maximum, value + margin))
    return FoldEstimate(value, low, high, fold_values)


def corrected_margin(fold_values: Sequence[float], k: int) -> float:
    """Return half the width of the 95% interval for the mean of scores from one or more repeats of `k` folds."""
    if len(fold_values) < 2:
        return 0.0
    return float(stdtrit(len(fold_values) - 1, 0.975)) * _corrected_error(fold_values, k)


def corrected_test(differences: Sequence[float], k: int, count_discordant: Callable[[], int]) -> Difference:
    """Return the mean of the paired `differences` of the folds, with its interval and the corrected resampled t-test.

    Differences that are all equal show no spread. The error is then that of a sign test on the rows on which the two
    sides' outputs differ, which `count_discordant` counts.
    """
    mean = fmean(differences)
    error = _corrected_error(differences, k)
    if error <= 1e-9 * abs(mean):
        error = abs(mean) / math.sqrt(max(1, count_discordant()))
    if not error:
        return Difference(0.0, 0.0, 0.0, 1.0)
    dof = len(differences) - 1
    margin = float(stdtrit(dof, 0.975)) * error
    return Difference(mean, mean - margin, mean + margin, 2 * float(stdtr(dof, -abs(mean) / error)))


def _corrected_error(values: Sequence[float], k: int) -> float:
    return math.sqrt((1 / len(values) + 1 / (k - 1)) * variance(values))


def _outcomes(lines: Sequence[Line], settings: Mapping[str, Any]) -> Outcomes:
    """Parse some of a file's lines. Their groups are numbered again, from 0 and without gaps."""
    groups = np.unique([line["group"] for line in lines], return_inverse=True)[1].tolist()
    return parse_outcomes(({**line, "group": group} for line, group in zip(lines, groups, strict=True)), settings)


def _value(metric: Metric, outcomes: Outcomes) -> float | None:
    with suppress(UndefinedScore):
        return metric.statistic(outcomes)(np.ones(len(outcomes.groups)))
    return None
