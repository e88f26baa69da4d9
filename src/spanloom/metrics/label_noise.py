"""Finds likely label errors by confident learning (Northcutt et al., 2021), from out-of-fold probabilities."""

import numpy as np
from numpy.typing import NDArray

_TOLERANCE = 1e-6
_OUTLIER_DEVIATIONS = 3
_MEDIAN_TO_DEVIATION = 1.4826  # A normal distribution's standard deviation, over its median absolute deviation.


def find_label_errors(labels: NDArray[np.int64], probabilities: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Return which of the `labels` [N] are likely to be wrong, by the `probabilities` [N, classes].

    For each pair of a given and a true class, estimate how many rows there are, and flag that many rows of the given
    class: those in which the true class leads it by most. A row whose label is the likeliest class is never flagged.
    """
    counts = _estimate_confusions(labels, probabilities)
    is_error = np.zeros(len(labels), bool)
    for given in np.flatnonzero(np.bincount(labels) > 1):
        rows = np.flatnonzero(labels == given)
        for true in np.flatnonzero(counts[given]):
            leads = probabilities[rows, true] - probabilities[rows, given]
            is_error[rows[np.argsort(-leads, kind="stable")[: counts[given, true]]]] = True
    is_error &= probabilities[np.arange(len(labels)), labels] + _TOLERANCE < probabilities.max(1)
    return is_error


def find_outliers(errors: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Return which of a regression's absolute errors are over three standard deviations, as their median gives it."""
    return np.asarray(errors > _OUTLIER_DEVIATIONS * _MEDIAN_TO_DEVIATION * np.median(errors))


def _estimate_confusions(labels: NDArray[np.int64], probabilities: NDArray[np.float64]) -> NDArray[np.int64]:
    """Return how many rows of each given class belong to each other class, as [given, true] with a diagonal of 0."""
    num_classes = probabilities.shape[1]
    sizes = np.bincount(labels, minlength=num_classes)
    own_probabilities = probabilities[np.arange(len(labels)), labels]
    means = np.bincount(labels, own_probabilities, num_classes) / np.maximum(sizes, 1)
    thresholds = np.where(sizes > 0, np.maximum(means, 2 * _TOLERANCE), np.inf)
    is_confident = probabilities >= thresholds - _TOLERANCE
    guesses = np.where(is_confident.sum(1) > 1, probabilities.argmax(1), is_confident.argmax(1))
    is_counted = is_confident.any(1)
    joint = np.zeros((num_classes, num_classes))
    np.add.at(joint, (labels[is_counted], guesses[is_counted]), 1)
    np.fill_diagonal(joint, np.maximum(joint.diagonal(), 1))

    # Scale each row of the confident joint to its class's size, and round by the largest remainders.
    scaled = joint * (sizes / joint.sum(1))[:, None]
    counts: NDArray[np.int64] = np.floor(scaled).astype(np.int64)
    remainder_ranks = np.argsort(np.argsort(counts - scaled, axis=1, kind="stable"), axis=1)
    counts += remainder_ranks < (sizes - counts.sum(1))[:, None]
    np.fill_diagonal(counts, 0)
    return counts
