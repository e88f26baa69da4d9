"""Tunes the probability above which a multi-label classifier gives each label."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from spanloom.tasks.outputs.labels import DEFAULT_THRESHOLD

_MIN_POSITIVES = 10  # A threshold that is fitted to fewer rows of a label does worse on new rows than a shared one.


def tune_label_thresholds(
    probabilities: NDArray[np.float64], is_true: NDArray[np.bool_], labels: Sequence[str]
) -> dict[str, float]:
    """Return the threshold with each label's best F1. Rare labels get the one with the best F1 over all labels.

    Both arrays are [rows, labels].
    """
    shared = _best_threshold(probabilities.ravel(), is_true.ravel())
    return {
        label: _best_threshold(column, flags) if flags.sum() >= _MIN_POSITIVES else shared
        for label, column, flags in zip(labels, probabilities.T, is_true.T, strict=True)
    }


def _best_threshold(probabilities: NDArray[np.float64], is_true: NDArray[np.bool_]) -> float:
    """It lies midway between two probabilities. Of those with the best F1, it is the nearest to the default."""
    if not is_true.any():
        return DEFAULT_THRESHOLD
    values, ranks = np.unique(probabilities, return_inverse=True)
    # Item i counts the rows with a probability of at least `values[i]`.
    predicted = np.cumsum(np.bincount(ranks)[::-1])[::-1]
    correct = np.cumsum(np.bincount(ranks, is_true)[::-1])[::-1]
    f1 = 2 * correct / (predicted + is_true.sum())
    thresholds = ((values + np.append(0, values[:-1])) / 2)[f1 == f1.max()]
    return float(thresholds[np.abs(thresholds - DEFAULT_THRESHOLD).argmin()])
