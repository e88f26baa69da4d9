"""Chooses how a regression head standardizes its targets."""

import logging
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from spanloom.models.config import Classifier, TargetScale
from spanloom.planning.task_data import TaskData
from spanloom.tasks.encoder_examples import EncoderSplit
from spanloom.tasks.outputs.number import as_numbers

log = logging.getLogger(__name__)
# A head that starts near 0 soon reaches targets within these bounds, at the learning rates that suit an encoder.
_MAX_MEAN = 5
_MIN_STD = 0.1
_MAX_STD = 5
_MIN_RELATIVE_STD = 1e-5  # Below this share of their mean, float32 blurs the differences between targets.


def with_target_scale(classifier: Classifier, tasks: Mapping[str, TaskData], is_resumed: bool) -> Classifier:
    """Return the classifier to train: this one if its scale suits the tasks' targets, or else one with theirs."""
    targets = _training_targets(tasks)
    if not targets:
        return classifier
    scale = _measure(np.concatenate(list(targets.values())))
    chosen = classifier.target_scale
    if not is_resumed and not _is_near_unit(scale, chosen):
        chosen = None if _is_near_unit(scale, None) else scale
    if chosen:
        log.info("Targets are standardized, by a mean of %.6g and a deviation of %.6g.", chosen.mean, chosen.std)
    for name, numbers in targets.items():
        _warn_if_hard_to_learn(name, _measure(numbers), chosen)
    return classifier.model_copy(update={"target_scale": chosen})


def _training_targets(tasks: Mapping[str, TaskData]) -> dict[str, NDArray[np.float32]]:
    splits = {name: task.splits.get("train") for name, task in tasks.items()}
    return {
        name: as_numbers(data.examples.labels.ids) for name, data in splits.items() if isinstance(data, EncoderSplit)
    }


def _measure(numbers: NDArray[np.float32]) -> TargetScale:
    """Return the mean and the standard deviation. If all numbers are equal, their size stands in for the latter."""
    mean = float(numbers.mean(dtype=np.float64))
    std = float(numbers.std(dtype=np.float64)) if numbers.min() < numbers.max() else abs(mean)
    return TargetScale(mean=mean, std=std or 1.0)


def _is_near_unit(targets: TargetScale, head: TargetScale | None) -> bool:
    """Return whether the targets are near unit scale once the head has standardized them."""
    head = head or TargetScale()
    return abs(targets.mean - head.mean) <= _MAX_MEAN * head.std and _MIN_STD <= targets.std / head.std <= _MAX_STD


def _warn_if_hard_to_learn(name: str, targets: TargetScale, head: TargetScale | None) -> None:
    summary = f"{name}: the targets have a mean of {targets.mean:.9g} and a deviation of {targets.std:.3g}"
    if targets.std < _MIN_RELATIVE_STD * abs(targets.mean):
        log.warning("%s, and a model's numbers have 7 digits. Subtract a constant from them.", summary)
    elif not _is_near_unit(targets, head):
        log.warning(
            "%s, far from the scale of this run's head, so they will be learnt poorly. "
            "Train this task alone, in a run with a new --out.",
            summary,
        )
