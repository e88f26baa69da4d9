"""Means over seeds and paired differences of cross-validated scores, computed from the scores of the single folds."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spanloom.errors import InputError
from spanloom.metrics.catalogue import value_range
from spanloom.metrics.folds import corrected_margin, corrected_test
from spanloom.metrics.seeds import Difference
from spanloom.runs.scores import Score
from spanloom.tasks.fold_settings import FOLDS


class FoldScores(NamedTuple):
    """One run's score on each of its folds."""

    values: NDArray[np.float64]  # NaN where a user's metric is undefined
    k: int
    partition: tuple[str, ...]  # equal for runs whose folds hold the same rows

    @classmethod
    def of(cls, terms: Sequence[tuple[Score, str, float]]) -> "FoldScores":
        """Sum the (score, metric, weight) `terms`, of which only a benchmark's average has several."""
        weighted = [weight * np.array(score.metrics[metric]["fold_values"], float) for score, metric, weight in terms]
        partition = tuple(score.settings["partition"] for score, _, _ in terms)
        return cls(np.sum(weighted, axis=0), terms[0][0].settings[FOLDS]["k"], partition)


def interval_over_seeds(runs: Sequence[FoldScores], entries: Sequence[dict[str, Any]], kind: str) -> dict[str, float]:
    """Treat the seeds as further repeats. They share their rows, so the runs' own mean interval is the narrowest."""
    mean = fmean(entry["value"] for entry in entries)
    margin = corrected_margin(_defined(np.concatenate([run.values for run in runs])), runs[0].k)
    minimum, maximum = (-np.inf, np.inf) if kind == "own" else value_range(kind)
    return {
        "low": min(fmean(entry["low"] for entry in entries), max(minimum, mean - margin)),
        "high": max(fmean(entry["high"] for entry in entries), min(maximum, mean + margin)),
    }


def require_same_folds(runs: Sequence[FoldScores], others: Sequence[FoldScores], names: str) -> None:
    """Raise unless all runs have the same folds, or the two sides match seed by seed."""
    partitions = [run.partition for run in runs]
    other_partitions = [run.partition for run in others]
    if len({*partitions, *other_partitions}) > 1 and partitions != other_partitions:
        raise InputError(
            f"{names} have different folds, so they can't be paired. Give them the same `folds`, training rows, "
            "labels, group_by and split_seed."
        )


def fold_difference(
    runs: Sequence[FoldScores], baseline: Sequence[FoldScores], count_discordant: Callable[[], int]
) -> Difference | None:
    """Return the mean difference on a fold, by the corrected test, or None if fewer than two folds have a score."""
    if len({run.partition for run in runs}) == 1:
        differences = np.mean([run.values for run in runs], 0) - np.mean([run.values for run in baseline], 0)
    else:  # Each seed has its own folds, like a repeat.
        differences = np.concatenate([a.values - b.values for a, b in zip(runs, baseline, strict=True)])
    defined = _defined(differences)
    return corrected_test(defined, runs[0].k, count_discordant) if len(defined) > 1 else None


def _defined(values: NDArray[np.float64]) -> list[float]:
    return list(map(float, values[~np.isnan(values)]))
