"""Other defaults for a classifier with few rows, on which the usual ones would take only a handful of steps."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from spanloom.errors import SettingError
from spanloom.models.architectures import architecture_of
from spanloom.models.tuning_settings import FreezeSettings
from spanloom.planning.corpus_data import CorpusData
from spanloom.planning.task_data import TaskData
from spanloom.recipe.defaults import model_settings
from spanloom.recipe.schema import LOGISTIC_REGRESSION, ModelSettings, Recipe
from spanloom.sources.initial_model import InitialModel
from spanloom.tasks.encoder_examples import EncoderSplit
from spanloom.tasks.few_rows import are_few
from spanloom.tasks.splits import MIN_HELD_OUT_ROWS
from spanloom.training.settings import TrainSettings

log = logging.getLogger(__name__)
_BATCH_SIZE = 16
_EXAMPLES_TO_SEE = 4000
_MIN_EPOCHS = 10
_MAX_EPOCHS = 25
_CHECKPOINT_INTERVAL = "5m"
_MIN_USEFUL_STEPS = 30  # for a classifier that starts from random weights
Tasks = Mapping[str, TaskData | CorpusData]


def with_few_rows_defaults(
    recipe: Recipe, given: Recipe, model: InitialModel, tasks: Tasks, recorded: Mapping[str, Any]
) -> tuple[Recipe, InitialModel]:
    """If the defaults for few rows apply, fill in the keys that `given`, the user's recipe, leaves open.

    `recipe` has its family's defaults, and `model` its heads. A run that has begun has `recorded` settings.
    """
    task = _only_task(recipe, tasks)
    if not (task and _predicts_one_label(task) and _applies(recipe, model, task, recorded)):
        return recipe, model
    settings = _with_model_defaults(recipe, model)
    if pooling := settings.config_keys.get("classifier_pooling"):
        model = replace(model, config=model.config.changed(classifier_pooling=pooling))
    phase = _with_phase_defaults(recipe.train[0], given.train[0], _count_rows(task))
    sections: dict[str, Any] = {"model": settings, "train": [phase]}
    validation = task.splits.get("validation")
    can_select = validation is not None and len(validation.split) >= MIN_HELD_OUT_ROWS
    has_intervals = recipe.checkpoints.every or recipe.evaluate.every or recipe.evaluate.patience
    if phase.batch_size and not (can_select or has_intervals):  # Ten checkpoints take longer to save than to train.
        steps = phase.steps or math.ceil((phase.epochs or 0) * len(task.examples or ()) / phase.batch_size)
        sections["checkpoints"] = recipe.checkpoints.model_copy(update={"every": _CHECKPOINT_INTERVAL})
        sections["evaluate"] = recipe.evaluate.model_copy(update={"every": steps})
    return recipe.model_copy(update=sections), model


def fits_classifier(recipe: Recipe, model: InitialModel) -> bool:
    """Return whether the classifier starts from a logistic regression. An encoder-decoder has none to fit."""
    is_asked = model_settings(recipe).classifier_init == LOGISTIC_REGRESSION
    return is_asked and not architecture_of(model.config).generates


def check_few_rows(recipe: Recipe, model: InitialModel, tasks: Tasks) -> None:
    """Refuse a `classifier_init` with nothing to fit, and say so if a new head with few rows has the usual defaults."""
    if fits_classifier(recipe, model) and not any(map(_predicts_one_label, tasks.values())):
        raise SettingError("model.classifier_init", "this needs a task that learns one label for each text.")
    task = _only_task(recipe, tasks)
    if not task or model_settings(recipe).classifier_init or not (_has_few_rows(task) and _has_new_classifier(model)):
        return
    steps = recipe.train[0].steps or 0
    advice = f"For the defaults that suit few rows, set model.classifier_init={LOGISTIC_REGRESSION}."
    if steps < _MIN_USEFUL_STEPS:
        advice = advice if _predicts_one_label(task) else "Raise train.epochs, or lower train.batch_size."
        log.warning("A new classifier learns little in %d steps. %s", steps, advice)
    elif _predicts_one_label(task):
        log.info("The classifier starts from random weights. %s", advice)


def _applies(recipe: Recipe, model: InitialModel, task: TaskData, recorded: Mapping[str, Any]) -> bool:
    """A recipe that only gives a length trains as it did in 0.1.0, and a run keeps the defaults that it began with."""
    if choice := model_settings(recipe).classifier_init:
        return choice == LOGISTIC_REGRESSION and _has_few_rows(task)
    if recorded:
        return recorded.get("model.classifier_init") == LOGISTIC_REGRESSION
    has_length = recipe.train[0].steps or recipe.train[0].epochs
    return not has_length and _has_few_rows(task) and _has_new_classifier(model)


def _only_task(recipe: Recipe, tasks: Tasks) -> TaskData | None:
    """Return the task, if the run trains an encoder on one table in one phase."""
    task = tasks.get(recipe.train[0].task or "") if len(recipe.train) == 1 else None
    return task if isinstance(task, TaskData) and isinstance(task.splits.get("train"), EncoderSplit) else None


def _predicts_one_label(task: TaskData | CorpusData) -> bool:
    return isinstance(task, TaskData) and task.settings.predicts == "label" and "train" in task.splits


def _has_new_classifier(model: InitialModel) -> bool:
    """Return whether a pre-trained model gets a classifier that it did not have."""
    if model.source is None:
        return False
    stored = model.source.config.heads.classifier
    return (stored and stored.unfolded()) != model.config.heads.classifier


def _has_few_rows(task: TaskData) -> bool:
    return are_few(_count_rows(task), len(task.classes))


def _count_rows(task: TaskData) -> int:
    """Count the rows before a fold or a `fraction` is taken, so that all runs of a comparison train alike."""
    train = task.splits["train"].split
    return len(train.population.trained) if train.population else len(train)


def _with_model_defaults(recipe: Recipe, model: InitialModel) -> ModelSettings:
    settings = model_settings(recipe)
    keys: dict[str, Any] = {"classifier_init": LOGISTIC_REGRESSION}
    if "classifier_pooling" in model.config.recipe_keys() and not settings.lora:  # An adapter can't change the pooling.
        keys["classifier_pooling"] = "mean"
    if settings.source and not (settings.lora or recipe.tokenizer.add):
        keys["freeze"] = FreezeSettings(embeddings=True)  # They are most of a small model, and few rows touch few.
    given = settings.model_dump(by_alias=True, exclude_none=True)
    return ModelSettings(**given, **{key: value for key, value in keys.items() if key not in given})


def _with_phase_defaults(phase: TrainSettings, given: TrainSettings, rows: int) -> TrainSettings:
    keys: dict[str, Any] = {}
    if not (given.batch_size or given.batch_tokens):
        keys["batch_size"] = _BATCH_SIZE
    if not (given.steps or given.epochs):
        keys["epochs"] = float(min(_MAX_EPOCHS, max(_MIN_EPOCHS, _EXAMPLES_TO_SEE // rows)))
    return phase.model_copy(update=keys)
