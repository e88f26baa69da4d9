"""Multi-label classification: how a set of labels is written as text, and its metrics."""

import re
from collections.abc import Iterable

from spanloom.metrics.counts import Tally, tally_labels
from spanloom.metrics.outcomes import Outcomes, Statistic, weighted_mean

NO_LABELS = "-"  # The text of the empty set.


def join_labels(labels: Iterable[str]) -> str:
    return ", ".join(sorted(set(labels))) or NO_LABELS


def split_labels(text: str) -> list[str]:
    return [label for label in map(str.strip, re.split(r"[,;|،؛\n]", text)) if label not in ("", NO_LABELS)]


def subset_accuracy(outcomes: Outcomes) -> Statistic:
    return weighted_mean(
        set(split_labels(references[0])) == set(split_labels(text)) for references, text in outcomes.pairs()
    )


def tally(outcomes: Outcomes) -> Tally:
    """Tally each label as a binary decision."""
    targets = [sorted(set(split_labels(text))) for text in outcomes.targets]
    predictions = [sorted(set(split_labels(text))) for text in outcomes.predictions]
    correct = [set(actual).intersection(predicted) for actual, predicted in zip(targets, predictions, strict=True)]
    return tally_labels(targets, predictions, correct, outcomes)
