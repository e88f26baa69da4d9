"""Applies a recipe's `model.lora` and `model.freeze` to the model that a run starts from, and checks that they fit."""

import logging
from dataclasses import replace

from spanloom.errors import SettingError, suggest
from spanloom.models.config import ModelConfig
from spanloom.models.model import Model
from spanloom.models.tuning import adaptable_linears, depth, distinct_layers, frozen_depth, is_target
from spanloom.models.weights import build_on_meta, trained_tensors
from spanloom.recipe.schema import ModelSettings
from spanloom.sources.initial_model import InitialModel

log = logging.getLogger(__name__)


def with_tuning(initial: InitialModel, settings: ModelSettings, is_resumed: bool) -> InitialModel:
    """Return the model with its adapters and frozen weights. It must have its heads already."""
    tuning = settings.tuning
    if not tuning.is_partial:
        return initial
    config = initial.config.changed(tuning=tuning)
    model = build_on_meta(config)
    _check_frozen_layers(config, len(distinct_layers(model)))
    if tuning.lora:
        _check_targets(model, tuning.lora.targets)
    if not trained_tensors(model):
        problem = "that leaves nothing to train, since this model's output layer is its embedding. Freeze fewer layers."
        raise SettingError("model.freeze", problem)
    if initial.before_added_tokens and tuning.freezes_embeddings:
        problem = "the new tokens' embeddings would stay frozen at random values. Set model.freeze.embeddings=false."
        raise SettingError("tokenizer.add", problem)
    if not initial.source:
        log.warning("The frozen weights stay random, since a preset starts from fresh ones. See model.from.")
    return replace(initial, config=config, continues_adapters=is_resumed)


def _check_frozen_layers(config: ModelConfig, distinct: int) -> None:
    total = depth(config.shape)
    frozen = frozen_depth(config)
    if frozen > total:
        raise SettingError("model.freeze.layers", f"the model has only {total} layers.")
    if frozen * distinct % total:
        choices = ", ".join(str(count) for count in range(total + 1) if count * distinct % total == 0)
        raise SettingError("model.freeze.layers", f"this model's layers share their weights. Choose from: {choices}.")
    if frozen == total and config.tuning.lora:
        raise SettingError("model.freeze", "that leaves no layer for model.lora. Remove one of the two keys.")


def _check_targets(model: Model, targets: list[str]) -> None:
    names = adaptable_linears(model).values()
    endings = list(dict.fromkeys(map(_after_last_index, names)))
    for target in targets:
        if not any(is_target(name, target) for name in names):
            problem = f"no layer that trains has a matrix named {target!r}. {suggest(target, endings, None)}"
            raise SettingError("model.lora.targets", problem)


def _after_last_index(name: str) -> str:
    parts = name.split(".")
    return ".".join(parts[max((i + 1 for i, part in enumerate(parts) if part.isdecimal()), default=0) :])
