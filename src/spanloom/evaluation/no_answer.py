"""Decides when a model that predicts a span gives no answer, and tunes the threshold for that."""

from collections.abc import Sequence

import numpy as np

from spanloom.metrics.answers import Tokenize, best_f1
from spanloom.tasks.outputs.base import Prediction, ScoredSpan

ALWAYS_ANSWER = 1e6  # a threshold that no margin reaches


def apply_threshold(prediction: Prediction, threshold: float) -> Prediction:
    """Return no answer if that outscores the best span by more than `threshold`."""
    margin = prediction.no_answer_margin
    if margin is None or margin <= threshold:
        return prediction
    probability = float(np.exp(-np.logaddexp(0, threshold - margin)))
    return prediction._replace(output="", spans=[ScoredSpan(0, 0, probability)])


def tune_threshold(predictions: Sequence[Prediction], references: Sequence[Sequence[str]], tokenize: Tokenize) -> float:
    """Return the threshold with the best F1. It lies midway between two margins, and of equals it is the highest."""
    gain_by_margin: dict[float, float] = {}  # what answering adds to the F1
    for prediction, answers in zip(predictions, references, strict=True):
        if (margin := prediction.no_answer_margin) is not None:
            gain = best_f1(tokenize, answers, prediction.output) - best_f1(tokenize, answers, "")
            gain_by_margin[margin] = gain_by_margin.get(margin, 0) + gain
    margins = sorted(gain_by_margin)
    totals = np.cumsum([0, *map(gain_by_margin.__getitem__, margins)])
    answered = int(np.flatnonzero(totals == totals.max())[-1])
    if answered == len(margins):
        return ALWAYS_ANSWER
    return (margins[answered - 1] + margins[answered]) / 2 if answered else margins[0] - 1
