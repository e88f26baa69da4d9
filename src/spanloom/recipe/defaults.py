"""Fills in what a recipe leaves open, so that the run's own recipe means the same in any later version."""

import math
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

from spanloom.errors import SettingError, suggest
from spanloom.evaluation.averages import AVERAGE
from spanloom.models.architectures import architecture_of
from spanloom.models.config import ModelConfig, PhaseDefaults, TrainingDefaults
from spanloom.recipe.families import adapt_tasks
from spanloom.recipe.schema import ModelSettings, Recipe
from spanloom.tasks.corpus_settings import CorpusSettings
from spanloom.tasks.mixtures import tasks_in
from spanloom.training.phases import phase_key, phase_ranges
from spanloom.training.settings import OptimizerSettings, Stage, TrainSettings

BATCH_SIZE = 32
EPOCHS = 3
_CHECKPOINTS = 10


def model_settings(recipe: Recipe) -> ModelSettings:
    if recipe.model is None:
        raise SettingError("model", "this key is needed, as in `model: google-t5/t5-small`.")
    return recipe.model


def with_family_defaults(recipe: Recipe, config: ModelConfig) -> Recipe:
    """Fill in the defaults of the model's family, and all others that need no look at the data."""
    defaults = architecture_of(config).defaults
    given_model = model_settings(recipe)
    phases: list[TrainSettings] = []
    for index, given in enumerate(recipe.train):
        phase = _phase_defaults(given, phase_key(index, len(recipe.train)), recipe, defaults)
        phases.append(_after(phases[-1], phase, phase_key(index, len(recipe.train))) if phases else phase)
    # A corpus that an earlier phase trains on is validated too, or that phase would go unwatched.
    last, corpora = phases[-1].task or "", [name for phase in phases for name in _corpora(phase, recipe)]
    names = recipe.evaluate.task or list(
        dict.fromkeys([last, *(c for c in corpora if c not in _corpora(phases[-1], recipe))])
    )
    scored = [task for name in names for task in tasks_in(name, recipe.mixtures)]
    trained = [task for phase in phases for task in tasks_in(phase.task or "", recipe.mixtures)]
    recipe = adapt_tasks(recipe, dict.fromkeys([*trained, *scored]), config)

    only_pretrains = all(is_pretraining(phase, recipe) for phase in phases)
    model: dict[str, object] = {"dropout_rate": defaults.for_phase(only_pretrains).dropout}
    if given_model.preset and not corpora:
        model["tokenizer"] = defaults.tokenizer
    model |= given_model.model_dump(by_alias=True, exclude_none=True)

    validated = [task for task in dict.fromkeys(scored) if "validation" in recipe.tasks[task].available_splits]
    judged = validated if recipe.evaluate.task or recipe.evaluate.select else [t for t in validated if t not in corpora]
    select = _selection(
        recipe.evaluate.select or ("last" if is_pretraining(phases[-1], recipe) else None), judged, recipe
    )
    if recipe.evaluate.patience and select == "last":
        raise SettingError("evaluate.patience", "this needs a validation score to watch, which `select` names.")
    evaluate = recipe.evaluate.model_copy(update={"task": names, "select": select})
    return recipe.model_copy(update={"model": ModelSettings(**model), "train": phases, "evaluate": evaluate})


def with_data_defaults(
    recipe: Recipe, steps_for: Callable[[TrainSettings, float], int], begun: Mapping[str, Any]
) -> Recipe:
    """The defaults that follow from the length of the run.

    `steps_for` turns epochs into steps. `begun` holds the keys of the phases that the run being resumed has begun. A
    schedule's length stays as it is there, so that more steps don't change the rates of those already taken.
    """
    phases = [
        phase.model_copy(update={"steps": phase.steps or steps_for(phase, phase.epochs or EPOCHS), "epochs": None})
        for phase in recipe.train
    ]
    for index, (phase, extent) in enumerate(zip(recipe.train, phase_ranges(phases), strict=True)):
        *earlier, last = phase.learning_rate
        rest = max(1, extent.schedule_last - extent.schedule_first - sum(stage.steps or 0 for stage in earlier))
        if last.steps is None and last.falls_to_its_end:
            key = f"{extent.key}.learning_rate{f'.{len(earlier)}' if earlier else ''}.steps"
            last = last.model_copy(update={"steps": begun.get(key) or rest})
        stages = [_with_warmup_in_steps(stage, stage.steps or rest) for stage in (*earlier, last)]
        if extent.schedule_first < extent.first and phase.learning_rate == recipe.train[index - 1].learning_rate:
            stages = phases[index - 1].learning_rate
        phases[index] = phases[index].model_copy(update={"learning_rate": stages})
    total = sum(phase.steps or 0 for phase in phases)

    by_time = recipe.checkpoints.every if recipe.checkpoints.seconds else None
    every = (None if by_time else recipe.checkpoints.every) or recipe.evaluate.every or math.ceil(total / _CHECKPOINTS)
    if every == "epoch":
        if phases[-1].task in recipe.mixtures:
            raise SettingError("checkpoints.every", "a mixture has no epoch. Give a number of steps.")
        every = steps_for(phases[-1], 1)
    sections = {
        "checkpoints": recipe.checkpoints.model_copy(update={"every": by_time or every}),
        "evaluate": recipe.evaluate.model_copy(update={"every": recipe.evaluate.every or every}),
        "log": recipe.log.model_copy(update={"every": recipe.log.every or (10 if total > 100 else 1)}),
    }
    return recipe.model_copy(update={"train": phases} | sections)


def is_pretraining(phase: TrainSettings, recipe: Recipe) -> bool:
    return bool(_corpora(phase, recipe))


def usual_rate(phase: TrainSettings, pretraining: bool, defaults: PhaseDefaults) -> float:
    """With parameter scaling the rate is relative to the weights, and so the same for every family."""
    if phase.optimizer.scale_parameter:
        return 1e-2 if pretraining else 1e-3
    return defaults.adafactor_rate if phase.optimizer.name == "adafactor" else defaults.adam_rate


def _corpora(phase: TrainSettings, recipe: Recipe) -> list[str]:
    return [
        name for name in tasks_in(phase.task or "", recipe.mixtures) if isinstance(recipe.tasks[name], CorpusSettings)
    ]


def _with_warmup_in_steps(stage: Stage, length: int) -> Stage:
    return (
        stage.model_copy(update={"warmup": math.ceil(round(stage.warmup * length, 6))})
        if 0 < stage.warmup < 1
        else stage
    )


def _after(before: TrainSettings, phase: TrainSettings, key: str) -> TrainSettings:
    """Unless the phase says otherwise, it restarts what it changes."""
    is_other = before.optimizer.name != phase.optimizer.name
    if phase.restart is None:
        # A schedule that is only made longer goes on.
        then, now = (
            [*own.learning_rate[:-1], own.learning_rate[-1].model_copy(update={"steps": None})]
            for own in (before, phase)
        )
        restart = ["optimizer"] * is_other + ["schedule"] * (then != now)
        return phase.model_copy(update={"restart": restart})
    if is_other and "optimizer" not in phase.restart:
        raise SettingError(
            f"{key}.restart",
            f"{phase.optimizer.name} can't go on from {before.optimizer.name}'s state. Add `optimizer`.",
        )
    return phase


def _phase_defaults(phase: TrainSettings, key: str, recipe: Recipe, family: TrainingDefaults) -> TrainSettings:
    choices = list(recipe.mixtures or recipe.tasks)
    if phase.task is None and len(choices) != 1:
        advice = f"Choose from: {', '.join(choices)}." if choices else "Declare one under `tasks`, or name a built-in."
        raise SettingError(f"{key}.task", f"say which task to train on. {advice}")
    task = phase.task or choices[0]
    if task in recipe.mixtures and phase.steps is None:
        raise SettingError(f"{key}.{'epochs' if phase.epochs else 'steps'}", "a mixture has no epochs; give `steps`.")
    if not any("train" in recipe.tasks[name].available_splits for name in tasks_in(task, recipe.mixtures)):
        raise SettingError(f"{key}.task", f"{task} has no `train` file.")
    phase = phase.model_copy(update={"task": task})
    pretraining = is_pretraining(phase, recipe)
    if pretraining and phase.steps is None and phase.epochs is None:
        raise SettingError(f"{key}.steps", "say how long to pre-train, in `steps` or `epochs`.")
    defaults = family.for_phase(pretraining)
    usual = {"optimizer": OptimizerSettings(name=defaults.optimizer), "clip_norm": defaults.clip_norm}
    phase = phase.model_copy(update={name: usual[name] for name in usual.keys() - phase.model_fields_set})
    if defaults.clip_norm:  # So that `null` is recorded too.
        phase = phase.model_copy(update={"clip_norm": phase.clip_norm or 0.0})
    is_adafactor = phase.optimizer.name == "adafactor"
    if is_adafactor and defaults.scale_parameter and "scale_parameter" not in phase.optimizer.model_fields_set:
        phase = phase.model_copy(update={"optimizer": OptimizerSettings(scale_parameter=True)})

    peak = usual_rate(phase, pretraining, defaults)
    stages = [stage.model_copy(update={"peak": peak}) if stage.peak is None else stage for stage in phase.learning_rate]
    if "learning_rate" not in phase.model_fields_set:
        is_long = defaults.warmup * (recipe.train[0].steps or 0) >= defaults.max_warmup
        warmup = defaults.max_warmup if is_long else defaults.warmup
        # Adafactor clips its own first steps, so its rate is flat until it starts to fall.
        start = peak if is_adafactor and defaults.schedule == "inverse_sqrt" else 0.0
        stages = [Stage(schedule=defaults.schedule, start=start, peak=peak, warmup=warmup)]
    batch_size = None if phase.batch_tokens else phase.batch_size or BATCH_SIZE
    return phase.model_copy(update={"learning_rate": stages, "batch_size": batch_size})


def _selection(select: str | None, validated: list[str], recipe: Recipe) -> str:
    choices = [f"{task}/{metric}" for task in validated for metric in recipe.tasks[task].named_metrics]
    whole = [name for name, mix in recipe.mixtures.items() if mix.average and {*chain(*mix.average)} <= {*validated}]
    choices += [f"{name}/{AVERAGE}" for name in whole]
    supervised = [task for task in validated if not isinstance(recipe.tasks[task], CorpusSettings)]
    if select is None:
        return "last" if not validated else "mean" if len(validated) > 1 and supervised else choices[0]
    if select == "mean" and validated and not supervised:
        raise SettingError("evaluate.select", f"`mean` leaves corpora out. Select {choices[0]}, or `last`.")
    if select != "last" and not validated:
        raise SettingError("evaluate.select", "there is no validation split to select by. Add one, or select `last`.")
    if len(validated) == 1 and f"{validated[0]}/{select}" in choices:
        return f"{validated[0]}/{select}"
    if select not in (*choices, "mean", "last"):
        raise SettingError(
            "evaluate.select", f"nothing scores {select!r}. {suggest(select, [*choices, 'mean', 'last'])}"
        )
    return select
