"""Closed-form 95% bounds, for the cases in which a bootstrap's interval is too narrow. Shares run from 0 to 1."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from spanloom.metrics.outcomes import Weights

Z_95 = 1.959963984540054  # The 97.5th percentile of the standard normal distribution.
Bounds = tuple[float, float]  # low and high


def wilson_bounds(share: ArrayLike, trials: ArrayLike) -> tuple[Weights, Weights]:
    """Return the score interval of Wilson (1927). With no trials it is 0 to 1."""
    share = np.clip(share, 0, 1)
    trials = np.asarray(trials, float)
    centre = share * trials + Z_95**2 / 2
    margin = Z_95 * np.sqrt(trials * share * (1 - share) + Z_95**2 / 4)
    total = trials + Z_95**2
    return np.maximum(0, (centre - margin) / total), np.minimum(1, (centre + margin) / total)


def unseen_share(groups: ArrayLike) -> Weights:
    """Return how much of the population can differ from all of the sampled groups.

    That is Wilson's bound for none of them, or the exact one-sided bound, which is larger for up to six groups.
    """
    groups = np.maximum(groups, 1e-9)
    return np.asarray(np.maximum(Z_95**2 / (groups + Z_95**2), 1 - 0.05 ** (1 / groups)), float)


def share_bounds(share: ArrayLike, trials: ArrayLike, groups: ArrayLike) -> tuple[Weights, Weights]:
    """Return Wilson's interval, widened so that the unseen share of the population may be all wrong or all right."""
    share = np.asarray(share, float)
    low, high = wilson_bounds(share, trials)
    unseen = unseen_share(groups)
    return np.minimum(low, share * (1 - unseen)), np.maximum(high, share + (1 - share) * unseen)


def skewed_mean_bounds(values: Iterable[float]) -> Bounds:
    """Bound the mean of values of 0 or more, which may have a long tail, by the gamma method of Fay and Feuer (1997).

    The upper bound allows for one more value as large as the largest.
    """
    from scipy.special import gammaincinv

    array = np.fromiter(values, float)
    if not (largest := float(array.max())):
        return 0.0, 0.0
    array /= largest  # Squares of large values would overflow.

    def gamma_quantile(mean: float, variance: float, probability: float) -> float:
        return float(gammaincinv(mean**2 / variance, probability)) * variance / mean if variance > 0 else mean

    mean = float(array.mean())
    variance = float(array.var()) / max(1, len(array) - 1)
    extra = 1 / len(array)
    low = gamma_quantile(mean, variance, 0.025)
    high = gamma_quantile(mean + extra, variance + extra**2, 0.975)
    return largest * low, largest * high


def correlation_bounds(correlation: float, rows: int, groups: int) -> Bounds:
    """Return Fisher's interval, widened so that the unseen share of the population may be uncorrelated."""
    if rows <= 3:
        return -1.0, 1.0
    centre = math.atanh(max(-1 + 1e-15, min(1 - 1e-15, correlation)))
    margin = Z_95 * math.sqrt((1 + correlation**2 / 2) / (rows - 3))  # the variance of Bonett and Wright (2000)
    diluted = correlation * (1 - float(unseen_share(groups)))
    return min(diluted, math.tanh(centre - margin)), max(diluted, math.tanh(centre + margin))
