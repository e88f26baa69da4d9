"""95% bounds of the scores that come from counts per class. A class is known only as well as its own rows allow."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from spanloom.metrics.bounds import Bounds, share_bounds
from spanloom.metrics.counts import Tally
from spanloom.metrics.outcomes import Weights


def mean_over_classes(tally: Tally, measure: str, classes: Sequence[int]) -> Bounds | None:
    """Bound the mean of `measure` over `classes`. Return None if it is 0/0 for all of them."""
    actual, predicted, _ = tally.counts()
    denominators = {"precision": predicted, "recall": actual, "f1": actual + predicted}[measure]
    weights = np.bincount(classes, minlength=tally.size) / len(classes)
    if not weights @ denominators:
        return None
    return _weighted_sum(tally, measure, weights, (predicted if measure == "precision" else actual) > 0)


def f1_macro(tally: Tally) -> Bounds | None:
    """The task's labels that these rows lack count too, since other rows would have them."""
    return mean_over_classes(tally, "f1", range(tally.size - 1)) if tally.size > 1 else None


def f1_micro(tally: Tally) -> Bounds | None:
    return mean_over_classes(tally.pooled(), "f1", [0])


def f1_weighted(tally: Tally) -> Bounds | None:
    actual = tally.counts().actual
    return _weighted_sum(tally, "f1", actual / actual.sum(), actual > 0) if actual.any() else None


def matthews(tally: Tally) -> Bounds | None:
    """With two equal classes, (1 + r) / 2 is the accuracy. Bound it so, on fewer trials if a class is rare."""
    counts = tally.counts()
    rows = counts.actual.sum()
    class_shares = (counts.actual + counts.predicted) / (2 * rows)
    trials_per_row = 2 * (1 - class_shares @ class_shares)
    if trials_per_row <= 0:
        return None
    groups = tally.groups.max() + 1
    low, high = share_bounds((1 + counts.matthews()) / 2, trials_per_row * rows, trials_per_row * groups)
    return 2 * float(low) - 1, 2 * float(high) - 1


def _weighted_sum(tally: Tally, measure: str, weights: Weights, is_observed: NDArray[np.bool_]) -> Bounds:
    """Bound a weighted sum of the classes' scores.

    The margins of the observed classes add in squares, as in the MOVER of Zou and Donner (2008). The others all
    score 0 for lack of rows, so they err in the same direction, and their margins add up.
    """
    values = getattr(tally.counts(), measure)
    low, high = _class_bounds(tally, measure)
    below = weights * (values - low)
    above = weights * (high - values)
    total = weights @ values
    margin_above = np.linalg.norm(above[is_observed]) + above[~is_observed].sum()
    return float(total - np.linalg.norm(below)), float(total + margin_above)


def _class_bounds(tally: Tally, measure: str) -> tuple[Weights, Weights]:
    counts = tally.counts()
    if measure == "precision":
        return share_bounds(counts.precision, counts.predicted, tally.group_counts(tally.predicted))
    if measure == "recall":
        return share_bounds(counts.recall, counts.actual, tally.group_counts(tally.actual))
    # F1 is 2J / (1 + J), where J is the share of right ones among the rows that have the class on either side.
    either = counts.actual + counts.predicted - counts.correct
    groups = tally.group_counts(tally.actual, tally.predicted)
    low, high = share_bounds(counts.correct / np.maximum(either, 1), either, groups)
    return 2 * low / (1 + low), 2 * high / (1 + high)
