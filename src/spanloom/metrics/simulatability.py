"""Leakage-adjusted simulatability (Hase et al., 2020), or LAS.

A simulator guesses a model's prediction from the input and the explanation (`xe`), from the input (`x`), and from the
explanation (`e`). An explanation leaks if it gives the prediction away by itself. LAS is the gain of `xe` over `x`, in
points of accuracy, as the unweighted mean over the rows that leak and those that do not.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spanloom.metrics.intervals import Estimate

METHOD = "gain of a simulator's accuracy from the explanation, averaged over leaking and non-leaking rows"
_RESAMPLES = 10_000
_GAINS = np.array([-1, 0, 1])


class Guesses(NamedTuple):
    """A model's prediction for one row, and the simulator's three guesses of it."""

    prediction: str
    xe: str
    x: str
    e: str
    target: str | None = None  # the true label, which LAS does not use


def count_rows(rows: Sequence[Guesses]) -> NDArray[np.int64]:
    """Return [2, 3]: the rows that do not leak and those that do, by whether `xe` gains -1, 0 or 1 over `x`."""
    counts = np.zeros((2, 3), np.int64)
    for row in rows:
        counts[int(row.e == row.prediction), 1 + (row.xe == row.prediction) - (row.x == row.prediction)] += 1
    return counts


def estimate_las(counts: NDArray[np.int64]) -> Estimate | None:
    """Return LAS with a seeded percentile bootstrap over rows, or None if either group is empty."""
    if not counts.sum(1).all():
        return None
    total = counts.sum()
    resampled = np.random.default_rng(0).multinomial(total, counts.ravel() / total, _RESAMPLES).reshape(-1, 2, 3)
    low, high = np.quantile(_las(resampled[resampled.sum(2).all(1)]), [0.025, 0.975]).tolist()
    return Estimate(float(_las(counts)), *((None, None) if low == high else (low, high)))


def _las(counts: NDArray[np.int64]) -> NDArray[np.float64]:
    return np.asarray(100 * (counts @ _GAINS / counts.sum(-1)).mean(-1))
