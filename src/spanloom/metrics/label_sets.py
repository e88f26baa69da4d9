"""Multi-label classification: how a set of labels is written as text, and its metrics."""

import re
from collections.abc import Callable, Iterable

import numpy as np

from spanloom.metrics.classification import ClassCounts
from spanloom.metrics.outcomes import Outcomes, Statistic, Weights, weighted_mean

NO_LABELS = "-"  # The text of the empty set.


def join_labels(labels: Iterable[str]) -> str:
    return ", ".join(sorted(set(labels))) or NO_LABELS


def split_labels(text: str) -> list[str]:
    return [label for label in map(str.strip, re.split(r"[,;|،؛\n]", text)) if label not in ("", NO_LABELS)]


def subset_accuracy(outcomes: Outcomes) -> Statistic:
    return weighted_mean(
        set(split_labels(references[0])) == set(split_labels(text)) for references, text in outcomes.pairs()
    )


def statistic_from_counts(score: Callable[[ClassCounts], float], outcomes: Outcomes) -> Statistic:
    """Build the statistic that applies `score` to the per-label counts, in percent. Each label is a binary decision."""
    targets = [set(split_labels(text)) for text in outcomes.targets]
    predictions = [set(split_labels(text)) for text in outcomes.predictions]
    known_labels = dict.fromkeys([*outcomes.labels, *sorted(set().union(*targets))])
    class_ids = {label: index for index, label in enumerate(known_labels)}

    def make_counter(sets: Iterable[set[str]]) -> Callable[[Weights], Weights]:
        pairs = [(row, class_ids.get(label, len(class_ids))) for row, labels in enumerate(sets) for label in labels]
        rows, ids = np.array(pairs, int).reshape(-1, 2).T
        return lambda weights: np.bincount(ids, weights[rows], len(class_ids) + 1).astype(float)

    actual, predicted, correct = map(make_counter, (targets, predictions, map(set.intersection, targets, predictions)))
    return lambda weights: 100 * float(score(ClassCounts(actual(weights), predicted(weights), correct(weights))))
