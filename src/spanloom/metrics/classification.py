"""Classification metrics. A prediction that is not a valid label is wrong, and has no F1 score of its own."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from spanloom.metrics.outcomes import Outcomes, Statistic, Weights, weighted_mean


class ClassCounts(NamedTuple):
    """Weighted counts per class. An extra last entry counts the predictions that are not a valid label."""

    actual: Weights
    predicted: Weights
    correct: Weights

    @property
    def precision(self) -> Weights:
        return self.correct / np.maximum(self.predicted, 1e-12)

    @property
    def recall(self) -> Weights:
        return self.correct / np.maximum(self.actual, 1e-12)

    @property
    def f1(self) -> Weights:
        return 2 * self.correct / np.maximum(self.actual + self.predicted, 1e-12)

    def f1_macro(self) -> float:
        """Return the unweighted mean F1 of the labels that occur as a target or as a prediction."""
        occurring = self.f1[:-1][(self.actual + self.predicted)[:-1] > 0]
        return float(occurring.mean()) if len(occurring) else 0.0

    def f1_micro(self) -> float:
        return float(2 * self.correct.sum() / max(self.actual.sum() + self.predicted.sum(), 1e-12))

    def f1_weighted(self) -> float:
        return float(self.f1 @ self.actual / max(self.actual.sum(), 1e-12))

    def mean_over_classes(self, measure: str, classes: list[int]) -> float:
        """Average `measure`, which is "precision", "recall" or "f1", over the class indices `classes`."""
        return float(getattr(self, measure)[classes].mean())

    def matthews(self) -> float:
        """Return the Matthews correlation in the multi-class form of Gorodkin (2004)."""
        total = self.actual.sum()
        variances = (total**2 - (self.actual**2).sum()) * (total**2 - (self.predicted**2).sum())
        covariance = total * self.correct.sum() - (self.actual * self.predicted).sum()
        return float(covariance / np.sqrt(variances)) if variances > 0 else 0.0


def accuracy(outcomes: Outcomes) -> Statistic:
    return weighted_mean(prediction in references for references, prediction in outcomes.pairs())


def group_exact_match(outcomes: Outcomes) -> Statistic:
    """Score the percentage of groups in which every prediction is correct."""
    errors = np.bincount(outcomes.groups, [prediction not in references for references, prediction in outcomes.pairs()])
    first_rows = np.unique(outcomes.groups, return_index=True)[1]
    mean_over_groups = weighted_mean(errors == 0)
    return lambda weights: mean_over_groups(weights[first_rows])


def f1_macro_all(outcomes: Outcomes) -> Statistic:
    """Score the unweighted mean F1 of all the task's labels, whether they occur or not."""
    return statistic_from_counts(lambda counts: counts.f1[: len(outcomes.labels)].mean(), outcomes)


def f1_binary(outcomes: Outcomes) -> Statistic:
    """Score the F1 of the second of two labels. As in T5, an invalid prediction counts as the wrong label."""
    negative, positive = outcomes.labels
    opposite = {negative: positive, positive: negative}
    predictions = [text if text in opposite else opposite[references[0]] for references, text in outcomes.pairs()]
    return statistic_from_counts(lambda counts: counts.f1[1], replace(outcomes, predictions=predictions))


def matthews(outcomes: Outcomes) -> Statistic:
    return statistic_from_counts(ClassCounts.matthews, outcomes)


def statistic_from_counts(score: Callable[[ClassCounts], float], outcomes: Outcomes) -> Statistic:
    """Build the statistic that applies `score` to the per-class counts, in percent."""
    class_ids = {label: index for index, label in enumerate(dict.fromkeys([*outcomes.labels, *outcomes.targets]))}
    targets = np.array([class_ids[target] for target in outcomes.targets])
    predictions = np.array([class_ids.get(prediction, len(class_ids)) for prediction in outcomes.predictions])

    def statistic(weights: Weights) -> float:
        actual = np.bincount(targets, weights, len(class_ids) + 1).astype(float)
        predicted = np.bincount(predictions, weights, len(actual)).astype(float)
        correct = np.bincount(targets, weights * (targets == predictions), len(actual)).astype(float)
        return 100 * float(score(ClassCounts(actual, predicted, correct)))

    return statistic
