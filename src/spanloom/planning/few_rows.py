"""Other defaults for a classifier with few rows, on which the usual ones would take only a handful of steps."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from spanloom.errors import SettingError
from spanloom.models.tuning_settings import FreezeSettings
from spanloom.planning.corpus_data import CorpusData
from spanloom.planning.task_data import TaskData
from spanloom.recipe.defaults import model_settings
from spanloom.recipe.schema import LOGISTIC_REGRESSION, ModelSettings, Recipe
from spanloom.sources.initial_model import InitialModel
from spanloom.tasks.encoder_examples import EncoderSplit
from spanloom.tasks.few_rows import are_few

log = logging.getLogger(__name__)
_BATCH_SIZE = 16
_EPOCHS = 10.0
_NARROW_WIDTH = 512  # Models up to this width learn more at a higher rate.
_NARROW_RATE = 1e-4
_RATE_KEYS = {"learning_rate", "optimizer"}
_CHECKPOINT_INTERVAL = "5m"
_MIN_USEFUL_STEPS = 30  # for a classifier that starts from random weights
Tasks = Mapping[str, TaskData | CorpusData]


def needs_few_rows_defaults(recipe: Recipe, model: InitialModel, tasks: Tasks, recorded: Mapping[str, Any]) -> bool:
    """Return whether the recipe leaves the length of training open for a new classifier with few rows.

    The model has no new head yet. A run that has begun has `recorded` settings, and keeps the defaults it began with.
    """
    rows = _label_rows_of_only_phase(recipe, tasks)
    if not rows or model_settings(recipe).classifier_init:
        return False
    if recorded:
        return recorded.get("model.classifier_init") == LOGISTIC_REGRESSION
    is_new_classifier = model.source is not None and model.config.heads.classifier is None
    return is_new_classifier and not (recipe.train[0].steps or recipe.train[0].epochs) and _are_few(rows)


def with_few_rows_defaults(
    recipe: Recipe, given: Recipe, model: InitialModel, tasks: Tasks
) -> tuple[Recipe, Recipe, InitialModel]:
    """Fill in the keys that `given`, the user's recipe, leaves open. `recipe` also has its family's defaults.

    Both get them, so that they are stored like the user's own keys, and each fold trains as the final model does.
    """
    settings = _model_settings(recipe, model)
    if pooling := settings.config_keys.get("classifier_pooling"):
        model = replace(model, config=model.config.changed(classifier_pooling=pooling))
    (phase,) = recipe.train
    phase_keys: dict[str, Any] = {}
    if not (given.train[0].batch_size or phase.batch_tokens):
        phase_keys["batch_size"] = _BATCH_SIZE
    if not (phase.steps or phase.epochs):
        phase_keys["epochs"] = _EPOCHS
    has_usual_rate = not (settings.lora or settings.tuning.freeze.body or given.train[0].model_fields_set & _RATE_KEYS)
    if has_usual_rate and model.config.shape.width <= _NARROW_WIDTH:
        phase_keys["learning_rate"] = [phase.learning_rate[0].model_copy(update={"peak": _NARROW_RATE})]
    phase = phase.model_copy(update=phase_keys)
    sections: dict[str, Any] = {"model": settings, "train": [phase]}
    if phase.batch_size and not (recipe.checkpoints.every or recipe.evaluate.every or recipe.evaluate.patience):
        # Checkpoints would take longer to save than to train, and a validation split this small can't rank them.
        examples = tasks[phase.task or ""].examples or ()
        steps = phase.steps or math.ceil((phase.epochs or 0) * len(examples) / phase.batch_size)
        sections["checkpoints"] = recipe.checkpoints.model_copy(update={"every": _CHECKPOINT_INTERVAL})
        sections["evaluate"] = recipe.evaluate.model_copy(update={"every": steps})
    given = given.model_copy(update={"train": [given.train[0].model_copy(update=phase_keys)]})
    return recipe.model_copy(update=sections), given, model


def check_classifier_init(recipe: Recipe, tasks: Tasks) -> None:
    """Raise SettingError if `model.classifier_init` has no classifier of single labels to fit."""
    if model_settings(recipe).classifier_init == LOGISTIC_REGRESSION and not any(map(_label_rows, tasks.values())):
        raise SettingError("model.classifier_init", "this needs an encoder that learns one label for each text.")


def warn_of_few_steps(recipe: Recipe, model: InitialModel, tasks: Tasks) -> None:
    """Warn if the recipe sets a length that is too short for its few rows."""
    settings = model_settings(recipe)
    rows = _label_rows_of_only_phase(recipe, tasks)
    if not rows or not _are_few(rows) or settings.classifier_init or not model.source:
        return
    steps = recipe.train[0].steps or 0
    if steps < _MIN_USEFUL_STEPS and not model.source.config.heads.classifier:
        log.warning(
            "A new classifier learns little in %d steps. For the defaults that suit few rows, leave out `epochs` and "
            "`steps`.",
            steps,
        )


def _label_rows_of_only_phase(recipe: Recipe, tasks: Tasks) -> EncoderSplit | None:
    return _label_rows(tasks.get(recipe.train[0].task or "")) if len(recipe.train) == 1 else None


def _label_rows(task: TaskData | CorpusData | None) -> EncoderSplit | None:
    """Return the training split of a task for which an encoder predicts one label."""
    if not isinstance(task, TaskData) or task.settings.predicts != "label":
        return None
    train = task.splits.get("train")
    return train if isinstance(train, EncoderSplit) else None


def _are_few(rows: EncoderSplit) -> bool:
    return are_few(len(rows.split), len(rows.examples.names))


def _model_settings(recipe: Recipe, model: InitialModel) -> ModelSettings:
    settings = model_settings(recipe)
    keys: dict[str, Any] = {"classifier_init": LOGISTIC_REGRESSION}
    if "classifier_pooling" in model.config.recipe_keys() and not settings.lora:  # An adapter can't change the pooling.
        keys["classifier_pooling"] = "mean"
    if not (settings.lora or recipe.tokenizer.add):  # Embeddings are most of a small model, and few rows touch few.
        keys["freeze"] = FreezeSettings(embeddings=True)
    given = settings.model_dump(by_alias=True, exclude_none=True)
    return ModelSettings(**given, **{key: value for key, value in keys.items() if key not in given})
