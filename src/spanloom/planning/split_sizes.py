"""Warns of a validation or test split that is too small to select or score on."""

import logging

from spanloom.metrics.bounds import wilson_bounds
from spanloom.planning.task_data import TaskData
from spanloom.recipe.schema import Recipe
from spanloom.tasks.fold_settings import DEFAULT_FOLDS
from spanloom.tasks.split_names import split_role
from spanloom.tasks.splits import MIN_HELD_OUT_ROWS

log = logging.getLogger(__name__)


def check_split_sizes(task: TaskData, recipe: Recipe) -> None:
    """Warn only where cross-validation would help, which is if the task has more training rows than the split has."""
    train = task.splits.get("train")
    if train is None or task.settings.fold:
        return
    purposes = {} if recipe.evaluate.select == "last" else {"validation": "select a checkpoint"}
    if not recipe.folds:
        purposes = {"validation": "score"} | purposes | {"test": "score"}
    purposes = {split: purposes[split_role(split)] for split in task.splits if split_role(split) in purposes}
    sizes = {split: len(data.split) for split, data in task.splits.items() if split in purposes and data.split.labelled}
    small = {split: size for split, size in sizes.items() if size < min(MIN_HELD_OUT_ROWS, len(train.split))}
    if not small:
        return
    problems = " and ".join(f"{size} {split} rows are too few to {purposes[split]} on" for split, size in small.items())
    size = min(small.values())
    margin = 100 * (float(wilson_bounds(0.5, size)[1]) - 0.5)
    if recipe.folds:
        advice = f"`folds` needs no validation split: set tasks.{task.name}.validation=null to take the last step."
    else:
        advice = f"Set `folds: {DEFAULT_FOLDS}` to score every training row by cross-validation."
    log.warning("%s: %s. An accuracy on %d can be %.0f points off. %s", task.name, problems, size, margin, advice)
