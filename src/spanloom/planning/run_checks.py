"""Checks of a run's settings against its data, its model and its disk."""

import logging
import math
import shutil
from collections.abc import Mapping
from itertools import combinations
from pathlib import Path

from spanloom.errors import SettingError
from spanloom.models.config import Architecture
from spanloom.recipe.defaults import usual_rate
from spanloom.recipe.schema import Recipe
from spanloom.tasks.corpus_settings import CorpusSettings
from spanloom.training.phases import PhaseRange
from spanloom.training.schedules import learning_rate
from spanloom.training.settings import TrainSettings

log = logging.getLogger(__name__)


def check_schedule(phase: TrainSettings, extent: PhaseRange, pretraining: bool, family: Architecture) -> None:
    defaults = family.defaults.for_phase(pretraining)
    stages, key, usual = phase.learning_rate, f"{extent.key}.learning_rate", usual_rate(phase, pretraining, defaults)
    highest, is_scaled = max(max(stage.peak or 0, stage.end) for stage in stages), phase.optimizer.scale_parameter
    if highest == 0:
        raise SettingError(key, "the rate is 0 throughout, so nothing would be learnt.")
    if not is_scaled and highest > defaults.unstable_rate:
        log.warning("Without `scale_parameter`, %s tends to diverge at this rate. Try adamw_scaled.", family.name)
    if not usual / 30 <= highest <= usual * (100 if is_scaled and not pretraining else defaults.rate_tolerance):
        log.warning(
            "A learning rate of %g is far from the %g that is usual for %s with %s.",
            highest,
            usual,
            family.name,
            phase.optimizer.name,
        )
    if extent.last < extent.schedule_last:
        return
    length, steps = sum(stage.steps or math.inf for stage in stages), extent.last - extent.schedule_first
    if stages[0].warmup >= steps and stages[0].start != stages[0].peak:
        what = "The run" if extent.key == "train" else extent.key
        log.warning("%s ends at step %d, within its warm-up of %d.", what, extent.last, stages[0].warmup)
    elif length < steps and stages[-1].falls_to_its_end:
        rate, end = learning_rate(stages, steps), extent.schedule_first + length
        key += f".{len(stages) - 1}" if len(stages) > 1 else ""
        log.warning(
            "The schedule ends at step %d, so steps %d to %d run at its last rate, %g%s. To stretch it, set "
            "%s.steps=%d (on a run that has begun, with --allow-change %s.steps).",
            *(end, end + 1, extent.last, rate, "" if rate else ", and learn nothing"),
            *(key, (stages[-1].steps or 0) + steps - length, key),
        )


def report_mixture(name: str, shares: Mapping[str, float], passes: Mapping[str, float]) -> None:
    for task, share in shares.items():
        log.info("%s draws %.1f%% from %s: %.3g epochs of its rows.", name, 100 * share, task, passes[task])


def check_passes(passes: Mapping[str, float]) -> None:
    """Over corpora. Past about four, text that is repeated is worth less than new text (Muennighoff et al., 2023)."""
    for task, count in passes.items():
        if count > 4:
            log.warning("This run passes over the corpus of %s %.3g times, and may learn it by heart.", task, count)
        else:
            log.info("This run passes over the corpus of %s %.3g times.", task, count)


def check_fractions(tasks: Mapping[str, CorpusSettings]) -> None:
    """A run's own recipe has no `like` left in it, so an override there reaches one task alone."""
    for (name, task), (other, own) in combinations(tasks.items(), 2):
        if task.corpus == own.corpus and (task.fraction, task.split_seed) != (own.fraction, own.split_seed):
            log.warning(
                "%s and %s train on different parts of one corpus: %s and %s.", name, other, task.fraction, own.fraction
            )


def required_disk_bytes(recipe: Recipe, weights: int, state: int, saved: int, steps_left: int) -> int:
    """`weights` and `state` are bytes, and `saved` is the number of checkpoints that the run has already."""
    assert recipe.evaluate.every is not None
    keep = recipe.checkpoints.keep
    to_come = sum(math.ceil(steps_left / every) for every in {recipe.checkpoints.steps or 1, recipe.evaluate.every})
    # A checkpoint is deleted only once its successor is whole, so there is room for one more than is kept.
    most = keep.last + keep.best + len(recipe.train) + (steps_left // keep.every if keep.every else 0)
    count = min(to_come + len(recipe.train) - 1, max(1, most - saved))
    whole = min(count, keep.optimizer + len(recipe.train)) if keep.optimizer else count
    return (count + 1) * weights + whole * state


def check_disk(need: int, folder: Path) -> None:
    if need > (free := free_bytes(folder)):
        raise SettingError(
            "checkpoints.keep",
            f"checkpoints and the export need {need / 1e9:.3g} GB, and {folder} has {free / 1e9:.3g} GB free. "
            "Make room, choose another --out, or keep fewer with checkpoints.keep.last=1.",
        )


def free_bytes(folder: Path) -> int:
    return shutil.disk_usage(next(place for place in (folder, *folder.absolute().parents) if place.exists())).free
