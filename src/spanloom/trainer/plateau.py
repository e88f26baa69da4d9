"""Warns when pre-training has taught a model little more than how common each token is."""

import logging

from spanloom.metrics.pretraining import HIDDEN_TOKEN_LOSS, UNIGRAM_ENTROPY
from spanloom.planning.plan import Plan
from spanloom.runs.scores import Score

log = logging.getLogger(__name__)
_MIN_GAIN = 0.3  # nats below the unigram entropy


def warn_of_plateau(score: Score, plan: Plan) -> None:
    """Warn if a corpus's score is near the unigram entropy, in the second half of the training on that corpus."""
    if HIDDEN_TOKEN_LOSS not in score.counts:
        return
    phases = zip(plan.recipe.train, plan.phase_ranges, strict=True)
    trained = [steps for phase, steps in phases if score.task in plan.task_probabilities(phase)]
    is_late = bool(trained) and (trained[0].first + trained[-1].last) / 2 < score.step <= trained[-1].last
    if is_late and score.counts[HIDDEN_TOKEN_LOSS] > score.counts[UNIGRAM_ENTROPY] - _MIN_GAIN:
        log.warning(
            "%s is still on the plateau at step %d: the model knows little more than how common each token is. "
            "Train for longer, or continue from a released model with model.from. For a small encoder, start from the "
            "recipe pretrain-small-encoder.",
            score.task,
            score.step,
        )
