"""Checks a run's learning rate schedule, its use of corpora and its need for disk space."""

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


def check_schedule(phase: TrainSettings, steps: PhaseRange, pretraining: bool, family: Architecture) -> None:
    """Warn of an unusual learning rate, and of a schedule that does not fit the number of steps."""
    defaults = family.defaults.for_phase(pretraining)
    stages = phase.learning_rate
    key = f"{steps.key}.learning_rate"
    peak = max(max(stage.peak or 0, stage.end) for stage in stages)
    if peak == 0:
        raise SettingError(key, "the rate is 0 throughout, so nothing would be learned.")
    if not phase.optimizer.scale_parameter and peak > defaults.unstable_rate:
        log.warning("Without `scale_parameter`, %s tends to diverge at this rate. Try adamw_scaled.", family.name)
    usual = usual_rate(phase, pretraining, defaults)
    tolerance = 100 if phase.optimizer.scale_parameter and not pretraining else defaults.rate_tolerance
    if not usual / 30 <= peak <= usual * tolerance:
        setup = f"{family.name} with {phase.optimizer.name}"
        log.warning("A learning rate of %g is far from the %g that is usual for %s.", peak, usual, setup)
    if steps.last < steps.schedule_last:  # The schedule continues in the next phase, and is checked there.
        return
    scheduled_steps = sum(stage.steps or math.inf for stage in stages)
    actual_steps = steps.last - steps.schedule_first
    if stages[0].warmup >= actual_steps and stages[0].start != stages[0].peak:
        subject = "The run" if steps.key == "train" else steps.key
        log.warning("%s ends at step %d, within its warm-up of %d.", subject, steps.last, stages[0].warmup)
    elif scheduled_steps < actual_steps and stages[-1].falls_to_its_end:
        rate = learning_rate(stages, actual_steps)
        end = steps.schedule_first + scheduled_steps
        key += f".{len(stages) - 1}.steps" if len(stages) > 1 else ".steps"
        log.warning(
            f"The schedule ends at step {end}, so steps {end + 1} to {steps.last} run at its last rate, {rate:g}"
            f"{'' if rate else ', and learn nothing'}. To stretch it, set "
            f"{key}={(stages[-1].steps or 0) + steps.last - end} (on a run that has begun, with --allow-change {key})."
        )


def check_corpus_use(tasks: Mapping[str, CorpusSettings], epochs: Mapping[str, float]) -> None:
    """Report the epochs over each corpus, and warn if two tasks train on different parts of the same one."""
    for name in tasks:
        count = epochs[name]
        if count > 4:  # Beyond that, repeated text is worth less than new text (Muennighoff et al., 2023).
            log.warning("This run passes over the corpus of %s %.3g times, and may learn it by heart.", name, count)
        else:
            log.info("This run passes over the corpus of %s %.3g times.", name, count)
    # In a run's stored recipe `like` is already expanded, so an override of `fraction` there changes only one task.
    for (name, task), (other_name, other) in combinations(tasks.items(), 2):
        if task.corpus == other.corpus and (task.fraction, task.split_seed) != (other.fraction, other.split_seed):
            fractions = f"{task.fraction} and {other.fraction}"
            log.warning("%s and %s train on different parts of one corpus: %s.", name, other_name, fractions)


def required_disk_bytes(recipe: Recipe, weight_bytes: int, optimizer_bytes: int, saved: int, steps_left: int) -> int:
    """Return the space needed for further checkpoints, when `saved` checkpoints exist already."""
    assert recipe.evaluate.every is not None
    keep = recipe.checkpoints.keep
    phases = len(recipe.train)
    intervals = {recipe.checkpoints.steps or 1, recipe.evaluate.every, *recipe.checkpoints.step_intervals}
    saves_left = sum(math.ceil(steps_left / every) for every in intervals)
    # A checkpoint is deleted only once its successor is complete, so this is one more than the number kept.
    max_on_disk = keep.last + keep.best + phases + (steps_left // keep.every if keep.every else 0)
    count = min(saves_left + phases - 1, max(1, max_on_disk - saved))
    with_optimizer = min(count, keep.optimizer + phases) if keep.optimizer else count
    return count * weight_bytes + with_optimizer * optimizer_bytes


def check_disk(needed_bytes: int, folder: Path) -> None:
    free = free_bytes(folder)
    if needed_bytes > free:
        raise SettingError(
            "checkpoints.keep",
            f"checkpoints and the export need {needed_bytes / 1e9:.3g} GB, and {folder} has {free / 1e9:.3g} GB free. "
            "Free some space, choose another --out, or keep fewer with checkpoints.keep.last=1.",
        )


def free_bytes(folder: Path) -> int:
    return shutil.disk_usage(next(path for path in (folder, *folder.absolute().parents) if path.exists())).free
