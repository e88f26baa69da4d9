"""Counts how often each class is a target, a prediction and both, and computes the scores that follow from that."""

from collections.abc import Collection, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spanloom.metrics.outcomes import Outcomes, Weights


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

    def f1_macro_all(self) -> float:
        """Return the unweighted mean F1 of all the labels, whether they occur or not."""
        return float(self.f1[:-1].mean())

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


class Occurrences(NamedTuple):
    """The example and the class of each occurrence of a label."""

    rows: NDArray[np.int64]
    classes: NDArray[np.int64]


class Tally(NamedTuple):
    """Where each class occurs. Counting takes time in proportion to the occurrences plus the classes."""

    actual: Occurrences
    predicted: Occurrences
    correct: Occurrences
    size: int  # the number of classes, including the last one for predictions that are not a valid label
    groups: NDArray[np.int64]  # of each example
    names: Sequence[str] = ()  # of the classes, without the last; a pooled tally has none

    def counts(self, weights: Weights | None = None) -> ClassCounts:
        """Count each example as often as `weights` says, or else once."""
        weights = np.ones(len(self.groups)) if weights is None else weights
        sides = self.actual, self.predicted, self.correct
        return ClassCounts(*(np.bincount(classes, weights[rows], self.size).astype(float) for rows, classes in sides))

    def group_counts(self, *sides: Occurrences) -> Weights:
        """Return the number of groups in which each class occurs, on any of `sides`."""
        pairs = np.unique(np.concatenate([self.groups[rows] * self.size + classes for rows, classes in sides]))
        return np.bincount(pairs % self.size, minlength=self.size).astype(float)

    def pooled(self) -> "Tally":
        """Return a tally in which all occurrences are of class 0."""
        sides = self.actual, self.predicted, self.correct
        actual, predicted, correct = (Occurrences(rows, np.zeros_like(rows)) for rows, _ in sides)
        return Tally(actual, predicted, correct, 2, self.groups)


def tally_labels(
    targets: Sequence[Collection[str]],
    predictions: Sequence[Collection[str]],
    correct: Sequence[Collection[str]],
    outcomes: Outcomes,
) -> Tally:
    """Tally each example's labels. The task's `labels` come first. Without them, every prediction is a class too."""
    predicted_classes = () if outcomes.labels else chain.from_iterable(predictions)
    names = dict.fromkeys(chain(outcomes.labels, chain.from_iterable(targets), predicted_classes, outcomes.classes))
    class_ids = {label: index for index, label in enumerate(names)}

    def occurrences(side: Sequence[Collection[str]]) -> Occurrences:
        rows = np.repeat(np.arange(len(side)), [len(labels) for labels in side])
        classes = [class_ids.get(label, len(class_ids)) for label in chain.from_iterable(side)]
        return Occurrences(rows, np.array(classes, np.int64))

    sides = occurrences(targets), occurrences(predictions), occurrences(correct)
    return Tally(*sides, len(class_ids) + 1, outcomes.groups, list(names))
