"""Metrics for the free-text explanations that a model writes after its label."""

from spanloom.metrics.bounds import Bounds, skewed_mean_bounds
from spanloom.metrics.outcomes import Outcomes, Statistic, weighted_mean
from spanloom.metrics.overlap import bleu


def explanation_bleu(outcomes: Outcomes) -> Statistic:
    return bleu(_explanations(outcomes))


def explanation_length(outcomes: Outcomes) -> Statistic:
    return weighted_mean(map(len, _explanations(outcomes).predictions), scale=1)


def explanation_length_bounds(outcomes: Outcomes) -> Bounds:
    return skewed_mean_bounds(map(len, _explanations(outcomes).predictions))


def explanation_share(outcomes: Outcomes) -> Statistic:
    return weighted_mean(map(bool, _explanations(outcomes).predictions))


def _explanations(outcomes: Outcomes) -> Outcomes:
    assert outcomes.explanations is not None
    return outcomes.explanations
