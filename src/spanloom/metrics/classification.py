"""Classification with one label for each example.

If the task lists its `labels`, any other prediction is wrong and has no F1 of its own. Otherwise it is a class.
"""

from dataclasses import replace

import numpy as np

from spanloom.metrics.counts import Tally, tally_labels
from spanloom.metrics.outcomes import Outcomes, Statistic, weighted_mean


def accuracy(outcomes: Outcomes) -> Statistic:
    return weighted_mean(prediction in references for references, prediction in outcomes.pairs())


def group_exact_match(outcomes: Outcomes) -> Statistic:
    """Score the percentage of groups in which every prediction is correct."""
    errors = np.bincount(outcomes.groups, [prediction not in references for references, prediction in outcomes.pairs()])
    first_rows = np.unique(outcomes.groups, return_index=True)[1]
    mean_over_groups = weighted_mean(errors == 0)
    return lambda weights: mean_over_groups(weights[first_rows])


def tally(outcomes: Outcomes) -> Tally:
    targets = [[target] for target in outcomes.targets]
    predictions = [[text] for text in outcomes.predictions]
    correct = [[text] if text == references[0] else [] for references, text in outcomes.pairs()]
    return tally_labels(targets, predictions, correct, outcomes)


def binary_tally(outcomes: Outcomes) -> Tally:
    """Tally two labels. As in T5, an invalid prediction counts as the wrong label."""
    negative, positive = outcomes.labels
    opposite = {negative: positive, positive: negative}
    predictions = [text if text in opposite else opposite[references[0]] for references, text in outcomes.pairs()]
    return tally(replace(outcomes, predictions=predictions))
