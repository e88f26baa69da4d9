"""`eval`: score any model on any task, without changing its run. `run_request` calls the steps in order."""

import logging
import os
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from spanloom.api.notebook import shown_in_notebooks
from spanloom.api.scorer import Request, Scorer, TaskSplits
from spanloom.distributed.job import on_rank_0_only
from spanloom.errors import InputError, suggest
from spanloom.evaluation.generation_options import GenerationOptions
from spanloom.inference.precisions import find_loader
from spanloom.models.architectures import architecture_of
from spanloom.models.config import ModelConfig
from spanloom.models.released import has_seen_no_task, hub_name, is_instruction_tuned
from spanloom.progress import SILENT, Progress
from spanloom.recipe.defaults import model_settings
from spanloom.recipe.keys import is_eval_override
from spanloom.recipe.loading import RecipeSource, errors_located_in, load_recipe, to_yaml, unknown_task
from spanloom.recipe.overrides import Overrides
from spanloom.recipe.schema import Recipe
from spanloom.recipe.task_adaptation import adapt_tasks, with_instructions
from spanloom.reports.run_page import write_report
from spanloom.runs.checkpoints import Checkpoints
from spanloom.runs.folder import RunFolder, require_unused
from spanloom.runs.provenance import Provenance
from spanloom.runs.results import Results
from spanloom.settings import MAX_COUNT
from spanloom.sources.initial_model import recipe_config
from spanloom.sources.lookup import ModelName, local_model
from spanloom.sources.model_source import ModelSource, find_config, find_model
from spanloom.storage.cache import cache_path
from spanloom.storage.copies import output_folder
from spanloom.storage.files import expand_user, write_json, write_lines
from spanloom.storage.lock import LOCK_FILE
from spanloom.storage.stores import is_url
from spanloom.tasks.benchmarks.fetching import MissingData
from spanloom.tasks.loading import load_splits
from spanloom.tasks.mixtures import tasks_in
from spanloom.tasks.settings import TaskSettings
from spanloom.tasks.split_names import SPLITS, matching_splits, split_role

log = logging.getLogger(__name__)


@shown_in_notebooks
def evaluate(
    model: ModelName,
    tasks: str | Sequence[str] = (),
    overrides: Overrides = (),
    *,
    split: str = "validation",
    limit: int | None = None,
    beams: int | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    seed: int | None = None,
    min_tokens: int | None = None,
    no_repeat_ngram: int | None = None,
    repetition_penalty: float | None = None,
    length_penalty: float | None = None,
    n_best: int | None = None,
    likelihood: bool = False,
    precision: str | None = None,
    checkpoint: str | int | None = None,
    follow: bool = False,
    recipe: RecipeSource | None = None,
    out: str | os.PathLike[str] | None = None,
    progress: Progress = SILENT,
) -> Results:
    """Score a model, and return the content of results.json. The model's run is never changed.

    The options from `beams` to `n_best` are by default the recipe's, or else those of generation_config.json.

    Args:
        model: The folder of a run, a checkpoint or a model; or a name on the Hugging Face hub.
        tasks: Names of tasks or mixtures, built in or from the recipe. By default, the recipe's tasks.
        overrides: Changes to the recipe, as "KEY=VALUE" strings or a mapping.
        split: "train", "validation" or "test", which includes a task's `test_sets`; or "test-NAME" for one of those.
        limit: Score only a fixed sample of this many rows.
        beams: The beam search width; 1 is greedy.
        temperature: Sample, with the logits divided by this. 0 turns sampling off.
        top_p: Sample among the likeliest tokens that together have this probability.
        top_k: Sample among this many of the likeliest tokens: by default 50, and with 0 all.
        seed: A sample depends only on this and on its input. By default 0.
        min_tokens: The minimum length of an output.
        no_repeat_ngram: No sequence of this many tokens occurs twice in an output.
        repetition_penalty: Above 1, tokens that an output has already become less likely.
        length_penalty: Beam search divides an output's log-probability by its length to this power.
        n_best: Save this many outputs for each row. The first is scored.
        likelihood: Pick the most likely of a task's labels instead of generating text.
        precision: The arithmetic: "fp32", "bf16" or "int8". By default fp32, or bf16 on an accelerator that has it.
        checkpoint: Which of a run's checkpoints to score: "best" (the default), "last", "all" or a step.
        follow: Score every checkpoint of a run, and wait for new ones until it ends.
        recipe: The recipe that declares the tasks. By default, that of the model's run.
        out: A folder or URL for the predictions and results. Without it the predictions are not kept.
        progress: Draws progress bars. By default there are none, except in a notebook.
    """
    if split_role(split) not in SPLITS:
        raise InputError(f"There is no split {split!r}. {suggest(split, SPLITS)}")
    if limit is not None and not 1 <= limit <= MAX_COUNT:
        raise InputError(f"--limit must be 1 or more, and at most {MAX_COUNT:,}.")
    if follow and checkpoint not in (None, "all"):
        raise InputError("--follow scores every checkpoint, so --checkpoint can only be `all`.")
    find_loader(precision)  # Refuse an unknown one before any data is read.
    options = GenerationOptions(
        beams=beams,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        seed=seed,
        min_tokens=min_tokens,
        no_repeat_ngram=no_repeat_ngram,
        repetition_penalty=repetition_penalty,
        length_penalty=length_penalty,
        n_best=n_best,
    )
    if not isinstance(overrides, Mapping):
        overrides = [overrides] if isinstance(overrides, str) else list(overrides)
    names = [tasks] if isinstance(tasks, str) else list(tasks)
    request = Request(model, names, {split: limit}, out, options, likelihood, checkpoint, follow, precision)
    with on_rank_0_only(f"{model} {out}"):
        return run_request(request, recipe, overrides, progress)


def run_request(request: Request, source: RecipeSource | None, overrides: Overrides, progress: Progress) -> Results:
    """Find the model, load the tasks of the recipe at `source`, score them, and write the results."""
    start_time = time.monotonic()
    model = _find_model_or_run(request)
    run = model.run if isinstance(model, ModelSource) else model
    recipe, document = load_recipe(source or (run.path if run else {}), overrides, also=request.tasks)
    is_stored_device = run and (document.origin(("hardware", "device")) or "").startswith(f"{run.recipe},")
    if is_stored_device and recipe.hardware.device != "cpu":  # This machine may lack the accelerator that trained it.
        recipe = recipe.model_copy(update={"hardware": recipe.hardware.model_copy(update={"device": "auto"})})
    names = request.tasks or recipe.evaluate.task or list(recipe.tasks)
    request = request._replace(tasks=names, generation=request.generation.over(recipe.evaluate.generation))

    with errors_located_in(document), ExitStack() as resources:
        config = _model_config(model)
        provenance = _provenance(model)
        if architecture_of(config).generates:
            is_untuned = not (run or provenance.tasks)
            recipe = with_instructions(recipe, by_default=is_untuned and is_instruction_tuned(str(request.model)))
        adapted, splits = load_tasks(request, recipe, config, progress, provenance)
        tasks = list(dict.fromkeys(task for _, task in splits))
        _check_overrides(overrides, tasks)
        if request.likelihood and architecture_of(config).generates:  # An encoder always compares labels.
            adapted = _with_likelihood_scoring(adapted, tasks)
            recipe = adapted
        folder = _choose_folder(request, model, tasks, resources)

        scorer = Scorer(request, adapted, splits, run, folder, resources, progress)
        if isinstance(model, ModelSource):
            scorer.score_model(model)
        else:
            scorer.score_checkpoints(model)

        step = model.provenance.step if isinstance(model, ModelSource) and model.provenance.step >= 0 else None
        results = scorer.results(step, time.monotonic() - start_time)
        write_json(folder / "results.json", results)
        if request.out is not None:
            write_lines(folder / "recipe.yaml", [to_yaml(_recipe_to_repeat(request, recipe, model))])
            write_report(RunFolder(folder, str(request.out)))
    if not results["scores"] and request.out is None:
        log.warning("There is no score, and the predictions were not kept. Name a folder for them with --out DIR.")
    return results


def _find_model_or_run(request: Request) -> ModelSource | RunFolder:
    """Return the one model to score, or the run whose checkpoints are all to be scored."""
    name = request.model
    if request.follow and is_url(name):
        raise InputError("--follow needs the run's local folder. For a URL, repeat --checkpoint all.")
    if request.follow or request.checkpoint == "all":
        run = RunFolder(local_model(name, "checkpoints"))
        if not run.exists:
            raise InputError(f"--checkpoint all and --follow score a run's checkpoints, and {name} is not a run.")
        return run
    model = find_model(name, request.checkpoint)
    if has_seen_no_task(hub_name(str(name))):
        log.warning("%s has only been pre-trained, so it will fail at any task until it is fine-tuned.", name)
    return model


def _model_config(model: ModelSource | RunFolder) -> ModelConfig:
    if isinstance(model, ModelSource):
        return find_config(model.folder)
    if Checkpoints(model.checkpoints).all():
        return find_config(model.path)
    return recipe_config(model_settings(load_recipe(model.path)[0]))


def _provenance(model: ModelSource | RunFolder) -> Provenance:
    if isinstance(model, ModelSource):
        return model.provenance
    checkpoints = Checkpoints(model.checkpoints).all()
    return Provenance.read(checkpoints[-1].path) if checkpoints else Provenance()


def load_tasks(
    request: Request, recipe: Recipe, config: ModelConfig, progress: Progress, provenance: Provenance
) -> tuple[Recipe, TaskSplits]:
    """Return the recipe with the requested tasks adapted to the model, and the records of their requested splits."""
    if not request.tasks:
        raise InputError("Name a task to score: a built-in one, or one from the recipe that --recipe names.")
    for name in request.tasks:
        if name not in recipe.tasks and name not in recipe.mixtures:
            raise InputError(f"eval: {unknown_task(name, recipe)} A recipe's own tasks need --recipe FILE.")
    recipe = adapt_tasks(recipe, [task for name in request.tasks for task in tasks_in(name, recipe.mixtures)], config)

    # A split that does not exist is reported before any data is loaded.
    members = {key: _tasks_with_split(*key, recipe) for key in product(request.limits, request.tasks)}
    splits: TaskSplits = {}
    for (split, name), tasks in members.items():
        missing: dict[str, MissingData] = {}  # A benchmark skips the tasks whose data is unavailable.
        for task in tasks:
            if not isinstance(settings := recipe.tasks[task], TaskSettings):
                splits[split, task] = None
                continue
            prior = provenance.prior_readings.get(task)
            try:
                loaded = load_splits(task, settings, [split], progress, training=False, prior=prior)
                splits |= {(loaded_split, task): rows for loaded_split, rows in loaded.items()}
            except MissingData as error:
                missing[task] = error
        if len(missing) == len(tasks):
            raise missing[tasks[0]]
        for task, reason in missing.items():
            log.warning("%s is left out of %s, so no average that needs it is given. %s", task, name, reason)
    return recipe, splits


def _tasks_with_split(split: str, name: str, recipe: Recipe) -> list[str]:
    """Return the tasks of the task or mixture `name` that have `split`. There must be at least one."""
    available = {task: recipe.tasks[task].available_splits for task in tasks_in(name, recipe.mixtures)}
    if tasks := [task for task in available if matching_splits(available[task], [split])]:
        return tasks
    offered = dict.fromkeys(other for splits in available.values() for other in splits)
    others = sorted(offered, key=lambda other: SPLITS.index(split_role(other)))
    raise InputError(f"{name} has no {split} split. Choose with --split from: {', '.join(others)}.")


def _check_overrides(overrides: Overrides, tasks: list[str]) -> None:
    """Refuse an override that can't affect a score, and warn of one for a task that is not among `tasks`."""
    for override in overrides:
        key = override.partition("=")[0].strip()
        section, name, *_ = [*key.split("."), ""]
        if not is_eval_override(key.split(".")):
            hint = " Use --limit." if key.endswith("limit") else ""
            raise InputError(f"The override {key} has no effect on `eval`.{hint}")
        if section == "tasks" and name and name not in tasks:
            log.warning("The override %s is for a task that is not scored. The tasks are %s.", key, ", ".join(tasks))


def _with_likelihood_scoring(recipe: Recipe, names: list[str]) -> Recipe:
    """Return the recipe with likelihood scoring for each of the tasks `names` that has labels to compare."""
    tasks = {name: task for name in names if isinstance(task := recipe.tasks[name], TaskSettings)}
    labelled = [name for name, task in tasks.items() if len(task.label_names) > 1 and not task.candidate]
    if not labelled:
        raise InputError(f"--likelihood compares a task's `labels`, and there are none in {', '.join(names)}.")
    for name in tasks:
        if name not in labelled:
            log.info("%s has no labels to compare, so its outputs are generated.", name)
    changed = {name: tasks[name].model_copy(update={"scoring": "likelihood"}) for name in labelled}
    return recipe.model_copy(update={"tasks": recipe.tasks | changed})


def _choose_folder(request: Request, model: ModelSource | RunFolder, tasks: list[str], resources: ExitStack) -> Path:
    """Return the folder for the predictions and scores. --out must be new, or hold an earlier evaluation."""
    if request.out is not None:
        folder = resources.enter_context(output_folder(request.out))
        if RunFolder(folder).exists:
            raise InputError(f"{folder} is a run, whose results `eval` never changes. Choose another --out.")
        if not ((folder / "eval").is_dir() and (folder / LOCK_FILE).is_file()):
            require_unused(folder)
        return folder
    if isinstance(model, ModelSource):
        return Path(resources.enter_context(tempfile.TemporaryDirectory()))
    # The scores of a run's checkpoints are cached, so that the same command can skip those that it has computed.
    key = [str(Path(request.model).resolve()), request.limits, tasks, request.generation.width, request.likelihood]
    key += sorted(replace(request.generation, beams=None).given().items())
    key += [request.precision] if request.precision else []
    return cache_path("scores", key)


def _recipe_to_repeat(request: Request, recipe: Recipe, model: ModelSource | RunFolder) -> dict[str, Any]:
    """Return a recipe with no `train` section that computes these scores again."""
    name = request.model
    if isinstance(model, ModelSource) and request.checkpoint not in (None, "best"):
        name = model.folder
    path = expand_user(name)
    written = recipe.as_written()
    sections = {key: written[key] for key in ("seed", "tasks", "mixtures", "hardware") if key in written}
    limits = {split_role(split): limit for split, limit in request.limits.items()}
    settings: dict[str, Any] = {"task": request.tasks, "split": list(limits), "test_limit": limits.get("test")}
    settings |= request.generation.given() | {"precision": request.precision}
    settings["limit"] = limits.get("validation") or limits.get("train")
    settings = {key: value for key, value in settings.items() if value is not None}
    return {"model": str(path.absolute() if path.exists() else name)} | sections | {"evaluate": settings}
