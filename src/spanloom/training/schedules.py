"""The learning rate as a pure function of the recipe and the step, so that there is no scheduler state to save."""

import math
from collections.abc import Sequence

from spanloom.training.settings import Stage

_WSD_DECAY_FRACTION = 0.2  # of the steps after the warm-up, in warm-up-stable-decay (Hägele et al., 2024)


def learning_rate(stages: Sequence[Stage], step: int) -> float:
    """Return the learning rate after `step` completed updates. Each stage counts its steps from zero."""
    for stage in stages[:-1]:
        assert stage.steps is not None
        if step < stage.steps:
            return _stage_learning_rate(stage, step)
        step -= stage.steps
    return _stage_learning_rate(stages[-1], step)


def _stage_learning_rate(stage: Stage, step: int) -> float:
    assert stage.peak is not None
    if step < stage.warmup:
        return stage.start + (stage.peak - stage.start) * step / stage.warmup
    if stage.schedule == "constant":
        return stage.peak
    if stage.schedule == "inverse_sqrt":
        return stage.peak * math.sqrt(stage.warmup / step)
    assert stage.steps is not None
    if stage.schedule == "bert":  # Google's linear decay starts at step 0, and the warm-up replaces its beginning.
        return stage.end + (stage.peak - stage.end) * max(0.0, 1 - step / stage.steps)
    progress = min(1.0, (step - stage.warmup) / max(1, stage.steps - stage.warmup))
    if stage.schedule == "wsd":
        progress = max(0.0, 1 - (1 - progress) / _WSD_DECAY_FRACTION)
    factor = (1 + math.cos(math.pi * progress)) / 2 if stage.schedule == "cosine" else 1 - progress
    return stage.end + (stage.peak - stage.end) * factor
