"""Scores groups of rows by a majority vote, as when a writer's dialect is decided from all of their texts."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from spanloom.metrics.outcomes import Outcomes, Statistic


def voted(outcomes: Outcomes) -> Outcomes:
    """Return one outcome for each group: its most common target, and its most common prediction."""
    rows_by_group: list[list[int]] = [[] for _ in range(outcomes.group_count)]
    for row, group in enumerate(outcomes.groups.tolist()):
        rows_by_group[group].append(row)
    targets = outcomes.targets
    references = [[_majority([targets[row] for row in rows])] for rows in rows_by_group]
    predictions = [_majority([outcomes.predictions[row] for row in rows]) for rows in rows_by_group]
    groups = np.arange(outcomes.group_count)
    return replace(outcomes, references=references, predictions=predictions, groups=groups, explanations=None)


def voted_statistic(make_statistic: Callable[[Outcomes], Statistic], outcomes: Outcomes) -> Statistic:
    """Compute a metric on the votes. All rows of a group have the same weight in a resample."""
    statistic = make_statistic(voted(outcomes))
    first_rows = np.unique(outcomes.groups, return_index=True)[1]
    return lambda weights: statistic(weights[first_rows])


def _majority(labels: Sequence[str]) -> str:
    """A tie goes to the label that sorts first, so that the order of the rows does not matter."""
    counts = Counter(labels)
    return min(counts, key=lambda label: (-counts[label], label))
