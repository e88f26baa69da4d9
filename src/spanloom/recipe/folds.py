"""Expands a recipe with `folds` into one recipe for each fold, as a sweep over its tasks' `fold` would."""

import math
from functools import partial

from spanloom.errors import SettingError
from spanloom.recipe.derived import without_derived_values
from spanloom.recipe.document import Keys
from spanloom.recipe.loading import load_recipe
from spanloom.recipe.schema import Recipe
from spanloom.settings import MAX_COUNT
from spanloom.tasks.fold_settings import Fold
from spanloom.tasks.mixtures import task_probabilities, tasks_in
from spanloom.tasks.settings import TaskSettings
from spanloom.training.phases import phase_ranges

_CHECKPOINT_INTERVAL = "5m"  # for a fold whose checkpoints serve only to resume it


def folded_tasks(recipe: Recipe) -> list[str]:
    """Return the tasks that are cross-validated: those with rows that the run both trains on and evaluates.

    The recipe's defaults must be filled in.
    """
    if recipe.folds is None:
        return []
    sizes = {name: int("train" in task.available_splits) for name, task in recipe.tasks.items()}
    trained = {name for phase in recipe.train for name in task_probabilities(phase.task or "", recipe.mixtures, sizes)}
    evaluated = dict.fromkeys(task for name in recipe.evaluate.task or () for task in tasks_in(name, recipe.mixtures))
    names = [name for name in evaluated if name in trained and isinstance(recipe.tasks[name], TaskSettings)]
    if not names:
        raise SettingError("folds", "this needs a task with labelled rows that the run both trains on and evaluates.")
    return names


def fold_recipe(recipe: Recipe, fold: Fold) -> Recipe:
    """Return the recipe that trains without one fold, and is tested on it. `recipe` has its defaults filled in.

    Values that were derived, such as the steps of an epoch, are derived again from the fold's rows.
    """
    values = recipe.as_stored()
    for name in folded_tasks(recipe):
        values["tasks"][name]["fold"] = fold.model_dump()
    del values["folds"]
    values.pop("skips", None)  # They count the batches of the final model.
    values["log"].pop("wandb", None)
    values["evaluate"].pop("test_limit", None)
    values["checkpoints"] = {"every": values["checkpoints"]["every"], "keep": {"last": 1}}
    if recipe.evaluate.select == "last":  # With few rows, ten checkpoints take longer to save than to train.
        values["evaluate"]["every"] = MAX_COUNT
        has_default_interval = " " not in recipe.derived.get("checkpoints.every", " ")
        if has_default_interval:
            values["checkpoints"]["every"] = _CHECKPOINT_INTERVAL
    return without_derived_values(load_recipe(values)[0], partial(_is_of_shorter_schedule, recipe))


def _is_of_shorter_schedule(recipe: Recipe, keys: Keys) -> bool:
    """Return whether a key is of a schedule that steps were added to later. A fold must end its schedule as early."""
    if keys[0] != "train" or keys[2:3] != ("learning_rate",):
        return False
    steps = phase_ranges(recipe.train)[int(keys[1])]
    scheduled = sum(stage.steps or math.inf for stage in recipe.train[int(keys[1])].learning_rate)
    return scheduled < steps.schedule_last - steps.schedule_first
