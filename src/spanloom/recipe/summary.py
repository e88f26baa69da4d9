"""Describes the settings that matter most in a few short lines, for the start of a run."""

from spanloom.models.tuning_settings import Tuning
from spanloom.recipe.defaults import model_settings
from spanloom.recipe.schema import LOGISTIC_REGRESSION, ModelSettings, Recipe
from spanloom.training.phases import phase_key
from spanloom.training.settings import Stage, TrainSettings


def summarize(recipe: Recipe) -> list[str]:
    """Return a line for the model, one for each phase, and one for validation. All defaults must be filled in."""
    model = model_settings(recipe)
    name = model.source or f"{model.preset} with fresh weights"
    parts = [name, *_describe_classifier(model), *_describe_tuning(model.tuning)]
    parts.append(f"dropout {model.config_keys['dropout_rate']:g}")
    lines = [f"model: {', '.join(parts)}, seed {recipe.seed}"]
    for index, phase in enumerate(recipe.train):
        lines.append(f"{phase_key(index, len(recipe.train))}: {_describe_phase(phase)}")
    validation = f"every {recipe.evaluate.every:,} steps, selecting by {recipe.evaluate.select}"
    if recipe.checkpoints.every != recipe.evaluate.every:
        unit = " steps" if recipe.checkpoints.steps else ""
        validation += f", with a checkpoint then and every {recipe.checkpoints.every}{unit}"
    lines.append(f"evaluate: {validation}")
    if folds := recipe.folds:
        repeats = f", {folds.repeats} times over" if folds.repeats > 1 else ""
        lines.append(f"folds: {folds.k}{repeats}, and then one model on all training rows")
    return lines


def _describe_classifier(model: ModelSettings) -> list[str]:
    parts = ["mean pooling"] if model.config_keys.get("classifier_pooling") == "mean" else []
    return parts + (["classifier from logistic regression"] if model.classifier_init == LOGISTIC_REGRESSION else [])


def _describe_tuning(tuning: Tuning) -> list[str]:
    parts = []
    if lora := tuning.lora:
        parts.append(f"LoRA of rank {lora.rank} on {' and '.join(lora.targets)} matrices")
    if tuning.freeze.body:
        return [*parts, "frozen body"]
    if tuning.freezes_embeddings != bool(lora):
        parts.append("frozen embeddings" if tuning.freezes_embeddings else "trained embeddings")
    if layers := tuning.freeze.layers:
        parts.append(f"{layers} frozen {'layer' if layers == 1 else 'layers'}")
    return parts


def _describe_phase(phase: TrainSettings) -> str:
    batch = f"{phase.batch_size:,} examples" if phase.batch_size else f"{phase.batch_tokens:,} tokens"
    optimizer = phase.optimizer.name + (" with scale_parameter" if phase.optimizer.scale_parameter else "")
    rates = ", then ".join(map(_describe_stage, phase.learning_rate))
    clipping = f", clip_norm {phase.clip_norm:g}" if phase.clip_norm else ""
    return f"{phase.task}, {phase.steps:,} steps of {batch}, {optimizer} at {rates}{clipping}"


def _describe_stage(stage: Stage) -> str:
    warmup = f", warm-up {stage.warmup:,}" if stage.warmup else ""
    return f"{stage.peak:g} ({stage.schedule}{warmup})"
