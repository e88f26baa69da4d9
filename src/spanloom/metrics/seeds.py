"""Means over seeds and paired differences, with intervals that cover the variance from both examples and seeds.

The examples are bootstrapped, with the same resamples for all runs. The variance from seeds is added in closed form,
with Student's t, because a percentile bootstrap of three seeds is far too narrow.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtr, stdtrit

# Three seeds often agree by luck, and the plain formula then covers only 90%. This factor was chosen in simulation.
_DOF_SAFETY_FACTOR = 4


class RunScore(NamedTuple):
    """One run's score, on all examples and on each bootstrap resample of them."""

    value: float
    resampled_values: NDArray[np.float64]  # [resamples]

    def minus(self, other: "RunScore") -> "RunScore":
        return RunScore(self.value - other.value, self.resampled_values - other.resampled_values)


class Mean(NamedTuple):
    value: float
    low: float
    high: float


class Difference(NamedTuple):
    value: float
    low: float
    high: float
    p: float  # The two-sided p-value.


def mean_over_seeds(runs: Sequence[RunScore]) -> Mean:
    mean = _mean(runs)
    error, dof = _standard_error(mean, [runs])
    margin = float(stdtrit(dof, 0.975)) * error
    return Mean(mean.value, mean.value - margin, mean.value + margin)


def compare_runs(runs: Sequence[RunScore], baseline: Sequence[RunScore], discordant: int, by_seed: bool) -> Difference:
    """Return the mean of `runs` minus that of `baseline`. Their outputs differ on `discordant` groups of examples.

    All runs must share their examples, unless `by_seed` is set: then only each run and its baseline run must.
    """
    delta = _mean(runs).minus(_mean(baseline))
    samples = [[a.minus(b) for a, b in zip(runs, baseline, strict=True)]] if by_seed else [runs, baseline]
    error, dof = _standard_error(delta, samples)
    # Resampling can't see a disagreement that did not happen. Allow for one more, or four to none would be significant.
    error = math.hypot(error, delta.value / max(1, discordant))
    if not error:
        return Difference(0.0, 0.0, 0.0, 1.0)
    margin = float(stdtrit(dof, 0.975)) * error
    p = 2 * float(stdtr(dof, -abs(delta.value) / error))
    return Difference(delta.value, delta.value - margin, delta.value + margin, p)


def _mean(runs: Sequence[RunScore]) -> RunScore:
    return RunScore(
        math.fsum(run.value for run in runs) / len(runs), np.mean([run.resampled_values for run in runs], axis=0)
    )


def _standard_error(score: RunScore, samples: Sequence[Sequence[RunScore]]) -> tuple[float, float]:
    """Return the standard error of `score`, made from `samples`, and its degrees of freedom by Satterthwaite (1946)."""
    seed_variance = 0.0
    observed_variance = 0.0
    dof_divisor = 0.0
    for runs in samples:
        if len(runs) > 1:
            between = float(np.var([run.value for run in runs], ddof=1)) / len(runs)
            # Seeds differ on single examples by chance, and resampling the examples has counted that already.
            deviations = [run.resampled_values - run.value for run in runs]
            by_chance = float(np.var(deviations, axis=0, ddof=1).mean()) / len(runs)
            observed_variance += between
            seed_variance += between - by_chance
            dof_divisor += _DOF_SAFETY_FACTOR * between * max(0.0, between - by_chance) / (len(runs) - 1)
    variance = float(score.resampled_values.var()) + max(0.0, seed_variance)
    # If whole runs flip, as those that always give one label do, their chance differences can cancel in the mean.
    variance = max(variance, observed_variance)
    min_dof = sum(len(runs) - 1 for runs in samples)
    return math.sqrt(variance), max(min_dof, variance**2 / dof_divisor) if dof_divisor else 1e9
