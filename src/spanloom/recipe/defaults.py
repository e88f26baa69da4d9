"""Fills in a recipe's defaults, so that the recipe stored with a run means the same in any later version."""

import math
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

from spanloom.errors import SettingError, suggest
from spanloom.evaluation.averages import AVERAGE
from spanloom.models.architectures import architecture_of
from spanloom.models.config import ModelConfig, PhaseDefaults, TrainingDefaults
from spanloom.models.released import STARTER_MODEL
from spanloom.models.tuning_settings import Tuning
from spanloom.recipe.schema import ModelSettings, Recipe
from spanloom.recipe.task_adaptation import adapt_tasks
from spanloom.settings import MAX_COUNT
from spanloom.tasks.corpus_settings import CorpusSettings
from spanloom.tasks.mixtures import tasks_in
from spanloom.tasks.settings import TaskSettings
from spanloom.training.phases import PhaseRange, phase_key, phase_ranges
from spanloom.training.settings import OptimizerSettings, Stage, TrainSettings

_BATCH_SIZE = 32
_EPOCHS = 3
_CHECKPOINTS_PER_RUN = 10
_LORA_RATE_FACTOR = 10  # times the rate of training all weights
_MAX_TUNING_RATE = 1e-3  # for adapters, and for a head that trains alone


def model_settings(recipe: Recipe) -> ModelSettings:
    """Return the recipe's `model` section. Raise SettingError if it has none."""
    if recipe.model is None:
        raise SettingError("model", f"this key is needed, as in `model: {STARTER_MODEL}`.")
    return recipe.model


def with_family_defaults(recipe: Recipe, config: ModelConfig) -> Recipe:
    """Fill in the defaults of the model's family, and all others that do not depend on the data."""
    model = model_settings(recipe)
    defaults = training_defaults(model, config)
    phases: list[TrainSettings] = []
    for index, phase in enumerate(recipe.train):
        key = phase_key(index, len(recipe.train))
        phase = _with_phase_defaults(_with_task(phase, key, recipe), key, recipe, defaults)
        phases.append(_with_restart(phase, phases[-1], key) if phases else phase)

    # By default the last phase's task is evaluated, and so are earlier phases' corpora, to show how those phases go.
    corpora = [name for phase in phases for name in _corpus_tasks(phase, recipe)]
    earlier_corpora = [name for name in corpora if name not in _corpus_tasks(phases[-1], recipe)]
    evaluated = recipe.evaluate.task or list(dict.fromkeys([phases[-1].task or "", *earlier_corpora]))
    scored = [task for name in evaluated for task in tasks_in(name, recipe.mixtures)]
    trained = [task for phase in phases for task in tasks_in(phase.task or "", recipe.mixtures)]
    _refuse_keys_of_untuned_models(recipe, trained)
    recipe = adapt_tasks(recipe, dict.fromkeys([*trained, *scored]), config)

    only_pretrains = all(is_pretraining(phase, recipe) for phase in phases)
    model_keys: dict[str, object] = {"dropout_rate": defaults.for_phase(only_pretrains).dropout}
    if model.preset and not corpora:
        model_keys["tokenizer"] = defaults.tokenizer
    model_keys |= model.model_dump(by_alias=True, exclude_none=True)

    validated = [task for task in dict.fromkeys(scored) if "validation" in recipe.tasks[task].available_splits]
    if not recipe.evaluate.task and not recipe.evaluate.select:
        validated = [task for task in validated if task not in corpora]
    select = recipe.evaluate.select or ("last" if is_pretraining(phases[-1], recipe) else None)
    select = _resolve_select(select, validated, recipe)
    if recipe.evaluate.patience and select == "last":
        raise SettingError("evaluate.patience", "this needs a validation score to monitor. Name one with `select`.")
    evaluate = recipe.evaluate.model_copy(update={"task": evaluated, "select": select})
    return recipe.model_copy(update={"model": ModelSettings(**model_keys), "train": phases, "evaluate": evaluate})


def with_data_defaults(
    recipe: Recipe,
    epochs_to_steps: Callable[[TrainSettings, float], int],
    started_keys: Mapping[str, Any],
    keys_of_0_1_0: Mapping[str, Any] | None = None,
) -> Recipe:
    """Fill in the defaults that depend on the length of the run: steps, schedule lengths and intervals.

    `started_keys` holds the recorded settings of the phases that a resumed run has started. Their schedules keep
    their lengths, so that adding steps does not change the learning rates of steps already taken.
    `keys_of_0_1_0` holds those of all phases, if that release began the run.
    """
    phases = []
    for index, phase in enumerate(recipe.train):
        length = phase.steps or epochs_to_steps(phase, phase.epochs or _EPOCHS)
        if length > MAX_COUNT:
            key = f"{phase_key(index, len(recipe.train))}.epochs"
            raise SettingError(key, f"that is {length:,} steps, and the limit is {MAX_COUNT:,}.")
        phases.append(phase.model_copy(update={"steps": length, "epochs": None}))
    for index, (phase, steps) in enumerate(zip(recipe.train, phase_ranges(phases), strict=True)):
        if steps.schedule_first < steps.first and phase.learning_rate == recipe.train[index - 1].learning_rate:
            stages = phases[index - 1].learning_rate  # The previous phase's schedule continues.
        else:
            stages = _with_lengths_in_steps(phase.learning_rate, steps, started_keys, keys_of_0_1_0 or {})
        phases[index] = phases[index].model_copy(update={"learning_rate": stages})
    total_steps = sum(phase.steps or 0 for phase in phases)

    time_interval = recipe.checkpoints.every if recipe.checkpoints.seconds else None
    step_interval = None if time_interval else recipe.checkpoints.every
    step_interval = step_interval or recipe.evaluate.every or math.ceil(total_steps / _CHECKPOINTS_PER_RUN)
    if step_interval == "epoch":
        if phases[-1].task in recipe.mixtures:
            raise SettingError("checkpoints.every", "a mixture has no epoch. Give a number of steps.")
        step_interval = epochs_to_steps(phases[-1], 1)
    keep = recipe.checkpoints.keep
    if recipe.folds and "last" not in keep.model_fields_set:
        keep = keep.model_copy(update={"last": 1})
    sections = {
        "checkpoints": recipe.checkpoints.model_copy(update={"every": time_interval or step_interval, "keep": keep}),
        "evaluate": recipe.evaluate.model_copy(update={"every": recipe.evaluate.every or step_interval}),
        "log": recipe.log.model_copy(update={"every": recipe.log.every or (10 if total_steps > 100 else 1)}),
    }
    return recipe.model_copy(update={"train": phases} | sections)


def training_defaults(model: ModelSettings, config: ModelConfig) -> TrainingDefaults:
    """Return the defaults of the model's family, as its preset, adapters or frozen weights change them."""
    family = architecture_of(config)
    pretraining = family.pretraining_by_preset.get(model.preset or "", family.defaults.pretraining)
    return _for_tuning(family.defaults._replace(pretraining=pretraining), model.tuning)


def _for_tuning(defaults: TrainingDefaults, tuning: Tuning) -> TrainingDefaults:
    """Return a family's defaults with the higher rates that adapters, or a head on a frozen body, need."""
    if not tuning.lora and not tuning.freeze.body:
        return defaults
    factor = _LORA_RATE_FACTOR if tuning.lora else math.inf

    def adjusted(phase: PhaseDefaults) -> PhaseDefaults:
        return phase._replace(
            adam_rate=min(round(factor * phase.adam_rate, 12), _MAX_TUNING_RATE),
            adafactor_rate=min(round(factor * phase.adafactor_rate, 12), _MAX_TUNING_RATE),
            scale_parameter=False,  # A rate relative to a tensor's size would hardly move one that starts at zero.
            rate_tolerance=max(phase.rate_tolerance, 10),
            unstable_rate=math.inf,
        )

    return defaults._replace(fine_tuning=adjusted(defaults.fine_tuning), pretraining=adjusted(defaults.pretraining))


def is_pretraining(phase: TrainSettings, recipe: Recipe) -> bool:
    return bool(_corpus_tasks(phase, recipe))


def usual_rate(phase: TrainSettings, pretraining: bool, defaults: PhaseDefaults) -> float:
    """Return the usual peak learning rate for the phase's optimizer."""
    if phase.optimizer.scale_parameter:  # The rate is then relative to the weights, and so the same for every family.
        return 1e-2 if pretraining else 1e-3
    return defaults.adafactor_rate if phase.optimizer.name == "adafactor" else defaults.adam_rate


def _corpus_tasks(phase: TrainSettings, recipe: Recipe) -> list[str]:
    names = tasks_in(phase.task or "", recipe.mixtures)
    return [name for name in names if isinstance(recipe.tasks[name], CorpusSettings)]


def _refuse_keys_of_untuned_models(recipe: Recipe, trained: list[str]) -> None:
    for name in trained:
        task = recipe.tasks[name]
        if isinstance(task, TaskSettings) and (task.template == "instruction" or task.label_words):
            key = "label_words" if task.label_words else "template"
            problem = "this is for scoring a model that has not learned the task. To train, set `input` and `labels`."
            raise SettingError(f"tasks.{name}.{key}", problem)


def _with_task(phase: TrainSettings, key: str, recipe: Recipe) -> TrainSettings:
    """Default the phase's task to the recipe's only mixture or task, and check that it can be trained on."""
    choices = list(recipe.mixtures or recipe.tasks)
    if phase.task is None and len(choices) != 1:
        advice = f"Choose from: {', '.join(choices)}." if choices else "Declare one under `tasks`, or name a built-in."
        raise SettingError(f"{key}.task", f"say which task to train on. {advice}")
    task = phase.task or choices[0]
    if task in recipe.mixtures and phase.steps is None:
        raise SettingError(f"{key}.{'epochs' if phase.epochs else 'steps'}", "a mixture has no epochs; give `steps`.")
    if not any("train" in recipe.tasks[name].available_splits for name in tasks_in(task, recipe.mixtures)):
        raise SettingError(f"{key}.task", f"{task} has no `train` file.")
    return phase.model_copy(update={"task": task})


def _with_phase_defaults(phase: TrainSettings, key: str, recipe: Recipe, family: TrainingDefaults) -> TrainSettings:
    """Fill in the phase's optimizer, gradient clipping, learning rate and batch size."""
    pretraining = is_pretraining(phase, recipe)
    if pretraining and phase.steps is None and phase.epochs is None:
        raise SettingError(f"{key}.steps", "say how long to pre-train, in `steps` or `epochs`.")
    defaults = family.for_phase(pretraining)
    optimizer = phase.optimizer if "optimizer" in phase.model_fields_set else OptimizerSettings(name=defaults.optimizer)
    is_adafactor = optimizer.name == "adafactor"
    if is_adafactor and defaults.scale_parameter and "scale_parameter" not in optimizer.model_fields_set:
        optimizer = OptimizerSettings(scale_parameter=True)
    clip_norm = phase.clip_norm if "clip_norm" in phase.model_fields_set else defaults.clip_norm
    if defaults.clip_norm and not clip_norm:
        clip_norm = 0.0  # An explicit `null` would be left out of the stored recipe, and the default would return.
    phase = phase.model_copy(update={"optimizer": optimizer, "clip_norm": clip_norm})

    peak = usual_rate(phase, pretraining, defaults)
    stages = [stage.model_copy(update={"peak": peak}) if stage.peak is None else stage for stage in phase.learning_rate]
    if "learning_rate" not in phase.model_fields_set:
        warmup = defaults.warmup
        max_warmup = None if math.isinf(defaults.max_warmup) else int(defaults.max_warmup)
        # Adafactor clips its first updates itself, so its rate stays flat until the decay starts.
        start = peak if is_adafactor and defaults.schedule == "inverse_sqrt" else 0.0
        stages = [Stage(schedule=defaults.schedule, start=start, peak=peak, warmup=warmup, max_warmup=max_warmup)]
    batch_size = None if phase.batch_tokens else phase.batch_size or _BATCH_SIZE
    return phase.model_copy(update={"learning_rate": stages, "batch_size": batch_size})


def _with_restart(phase: TrainSettings, previous: TrainSettings, key: str) -> TrainSettings:
    """Fill in `restart`. By default a phase restarts the optimizer or the schedule if it changes them."""
    changed = ["optimizer"] if phase.optimizer.name != previous.optimizer.name else []
    if phase.restart is not None:
        if changed and "optimizer" not in phase.restart:
            problem = f"{phase.optimizer.name} can't continue from {previous.optimizer.name}'s state. Add `optimizer`."
            raise SettingError(f"{key}.restart", problem)
        return phase
    *stages, last = phase.learning_rate
    # A schedule that differs only in the length of its last stage continues.
    if [*stages, last.model_copy(update={"steps": previous.learning_rate[-1].steps})] != previous.learning_rate:
        changed.append("schedule")
    return phase.model_copy(update={"restart": changed})


def _with_lengths_in_steps(
    stages: list[Stage], steps: PhaseRange, started_keys: Mapping[str, Any], keys_of_0_1_0: Mapping[str, Any]
) -> list[Stage]:
    """Give a decaying last stage the steps that remain, and turn each warm-up that is a fraction into steps."""
    *earlier, last = stages
    remaining = max(1, steps.schedule_last - steps.schedule_first - sum(stage.steps or 0 for stage in earlier))
    if last.steps is None and last.falls_to_its_end:
        key = f"{steps.key}.learning_rate.{len(earlier)}.steps" if earlier else f"{steps.key}.learning_rate.steps"
        last = last.model_copy(update={"steps": started_keys.get(key) or remaining})
    stages = [*earlier, last]
    for index, stage in enumerate(stages):
        is_fraction = 0 < stage.warmup < 1
        uncapped = math.ceil(round(stage.warmup * (stage.steps or remaining), 6)) if is_fraction else stage.warmup
        warmup = min(uncapped, stage.max_warmup or uncapped)
        # Release 0.1.0 chose between these two by the first phase's `steps`. Its runs keep what it chose.
        old_steps = keys_of_0_1_0.get(f"{steps.key}.learning_rate.steps")
        old_warmup = keys_of_0_1_0.get(f"{steps.key}.learning_rate.warmup")
        if is_fraction and old_warmup and old_steps == stage.steps and old_warmup in (uncapped, stage.max_warmup):
            warmup = old_warmup
        stages[index] = stage.model_copy(update={"warmup": warmup, "max_warmup": None})
    return stages


def _resolve_select(select: str | None, validated: list[str], recipe: Recipe) -> str:
    """Return `evaluate.select` as TASK/METRIC, "mean" or "last". `validated` are the tasks that it may refer to."""
    if not validated and select not in (None, "last"):
        raise SettingError("evaluate.select", "there is no validation split to select by. Add one, or select `last`.")
    if not validated:
        return "last"
    choices = [f"{task}/{metric}" for task in validated for metric in recipe.tasks[task].named_metrics]
    averaged = [name for name, mix in recipe.mixtures.items() if mix.average and {*chain(*mix.average)} <= {*validated}]
    choices += [*(f"{name}/{AVERAGE}" for name in averaged), "mean", "last"]
    only_corpora = all(isinstance(recipe.tasks[task], CorpusSettings) for task in validated)
    if select is None:
        return choices[0] if len(validated) == 1 or only_corpora else "mean"
    if select == "mean" and only_corpora:
        raise SettingError("evaluate.select", f"`mean` leaves corpora out. Select {choices[0]}, or `last`.")
    if len(validated) == 1 and f"{validated[0]}/{select}" in choices:
        return f"{validated[0]}/{select}"
    if select not in choices:
        raise SettingError("evaluate.select", f"nothing scores {select!r}. {suggest(select, choices, None)}")
    return select
