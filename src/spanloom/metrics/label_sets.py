"""Multi-label classification: how a set of labels is written as text, and its metrics."""

import re
from collections.abc import Callable, Iterable

import numpy as np

from spanloom.metrics.classification import Counts
from spanloom.metrics.outcomes import Outcomes, Statistic, Weights, weighted_mean

NO_LABELS = "-"  # The text of the empty set.


def listed(labels: Iterable[str]) -> str:
    return ", ".join(sorted(set(labels))) or NO_LABELS


def labels_in(text: str) -> list[str]:
    return [label for label in map(str.strip, re.split(r"[,;|،؛\n]", text)) if label not in ("", NO_LABELS)]


def same_labels(outcomes: Outcomes) -> Statistic:
    return weighted_mean(set(labels_in(references[0])) == set(labels_in(text)) for references, text in outcomes.pairs())


def from_counts(score: Callable[[Counts], float], outcomes: Outcomes) -> Statistic:
    """Build the statistic that applies `score` to the per-label counts, in percent. Each label is a binary decision."""
    targets = [set(labels_in(text)) for text in outcomes.targets]
    predictions = [set(labels_in(text)) for text in outcomes.predictions]
    known_labels = dict.fromkeys([*outcomes.labels, *sorted(set().union(*targets))])
    class_ids = {label: index for index, label in enumerate(known_labels)}

    def make_counter(sets: Iterable[set[str]]) -> Callable[[Weights], Weights]:
        pairs = [(row, class_ids.get(label, len(class_ids))) for row, labels in enumerate(sets) for label in labels]
        rows, ids = np.array(pairs, int).reshape(-1, 2).T
        return lambda weights: np.bincount(ids, weights[rows], len(class_ids) + 1).astype(float)

    actual, predicted, correct = map(make_counter, (targets, predictions, map(set.intersection, targets, predictions)))
    return lambda weights: 100 * float(score(Counts(actual(weights), predicted(weights), correct(weights))))
