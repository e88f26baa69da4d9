"""`eval`: score any model on any task, and leave its run as it is."""

import logging
import os
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from spanloom.api.checkpoint_polling import all_checkpoints
from spanloom.api.scorer import Scorer
from spanloom.distributed.job import on_rank_0_only
from spanloom.distributed.worker_group import WorkerGroup, open_worker_group
from spanloom.errors import InputError, suggest
from spanloom.evaluation.averages import score_entries
from spanloom.evaluation.encoder_runner import Runner
from spanloom.evaluation.settings import check_beams
from spanloom.models.architectures import architecture_of
from spanloom.models.config import ModelConfig
from spanloom.models.released import has_seen_no_task, hub_name
from spanloom.models.weights import parameter_count
from spanloom.processes import machine_share
from spanloom.progress import SILENT, Progress
from spanloom.recipe.defaults import model_settings
from spanloom.recipe.families import adapt_tasks
from spanloom.recipe.loading import RecipeSource, errors_located_in, load_recipe, to_yaml, unknown_task
from spanloom.recipe.overrides import Overrides
from spanloom.recipe.schema import Recipe
from spanloom.reports.run_page import write_report
from spanloom.runs.checkpoints import Checkpoints
from spanloom.runs.folder import RunFolder, require_unused
from spanloom.runs.position import Position
from spanloom.runs.results import ResourceUsage, Results, build_results
from spanloom.runs.scores import ScoreFiles
from spanloom.runs.trained import TrainedRows, note_overlap
from spanloom.sources.initial_model import InitialModel, recipe_config
from spanloom.sources.lookup import ModelName, local_model
from spanloom.sources.model_source import ModelSource, check_vocabulary, find_config, find_model
from spanloom.storage.cache import cache_path
from spanloom.storage.copies import output_folder
from spanloom.storage.files import expand_user, write_json, write_lines
from spanloom.storage.lock import LOCK_FILE, lock_folder
from spanloom.storage.stores import is_url
from spanloom.tasks.benchmarks.fetching import MissingData
from spanloom.tasks.corpus_settings import CorpusSettings
from spanloom.tasks.loading import load_splits
from spanloom.tasks.mixtures import tasks_in
from spanloom.tasks.record_store import Split
from spanloom.tasks.settings import SPLITS

log = logging.getLogger(__name__)
_FOR_WEIGHTS = 0.7  # of a device's memory, past which they are sharded


def evaluate(
    model: ModelName,
    tasks: str | Sequence[str] = (),
    overrides: Overrides = (),
    *,
    split: str = "validation",
    limit: int | None = None,
    beams: int | None = None,
    likelihood: bool = False,
    checkpoint: str | int | None = None,
    follow: bool = False,
    recipe: RecipeSource | None = None,
    out: str | os.PathLike[str] | None = None,
    progress: Progress = SILENT,
) -> Results:
    """Score `model` on built-in tasks, on its run's, or on those of `recipe`. Predictions are kept only in `out`."""
    _check_arguments(split, limit, beams, checkpoint, follow)
    request = Request({split: limit}, beams, likelihood, checkpoint, follow)
    with on_rank_0_only(f"{model} {out}"):
        return carry_out(
            model, [tasks] if isinstance(tasks, str) else list(tasks), overrides, request, recipe, out, progress
        )


class Request(NamedTuple):
    limits: dict[str, int | None]  # by split
    beams: int | None = None
    likelihood: bool = False
    checkpoint: str | int | None = None
    follow: bool = False


def carry_out(
    model: ModelName,
    names: list[str],
    overrides: Overrides,
    request: Request,
    recipe: RecipeSource | None,
    out: str | os.PathLike[str] | None,
    progress: Progress,
) -> Results:
    began, (limits, beams, likelihood, checkpoint, follow) = time.monotonic(), request
    if follow and is_url(model):
        raise InputError("--follow needs the run's own folder. For a URL, repeat --checkpoint all.")
    source = None if follow or checkpoint == "all" else find_model(model, checkpoint)
    run = source.run if source else RunFolder(local_model(model, "checkpoints"))
    if run and not run.exists:
        raise InputError(f"--checkpoint all and --follow go through a run's checkpoints, and {model} is not a run.")
    if source and has_seen_no_task(hub_name(str(model))):
        log.warning("%s has only been pre-trained, so it will fail at any task until it is fine-tuned.", model)
    overrides = (
        [overrides] if isinstance(overrides, str) else overrides if isinstance(overrides, Mapping) else list(overrides)
    )
    settings, document = load_recipe(recipe or (run.path if run else {}), overrides, also=names)

    with errors_located_in(document), ExitStack() as stack:
        names, config = names or settings.evaluate.task or list(settings.tasks), _config(source, run)
        tasks = [task for name in names for task in tasks_in(name, settings.mixtures) if task in settings.tasks]
        beams = beams or settings.evaluate.beams
        asked, settings = settings, adapt_tasks(settings, tasks, config)
        splits = {split: loaded_splits(names, settings, split, progress) for split in limits}
        scored = list(dict.fromkeys(name for own in splits.values() for name in own))
        _check_overrides([key.partition("=")[0].strip() for key in overrides], scored)
        for split in (split for split in splits if run and split != "train"):
            assert run is not None
            splits[split] = {
                name: own and note_overlap(own, [TrainedRows(run.path)]) for name, own in splits[split].items()
            }
        if likelihood and architecture_of(config).generates:  # An encoder knows no other way.
            asked = settings = _by_likelihood(settings, scored)
        if out is not None:
            folder = _usable(stack.enter_context(output_folder(out)))
        elif source:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        else:  # Kept, so that the same command can skip what it has done.
            folder = cache_path("scores", [str(Path(model).resolve()), limits, scored, beams, likelihood])

        @cache
        def opened() -> ScoreFiles:
            stack.enter_context(lock_folder(folder))
            return ScoreFiles(folder)

        crews: list[WorkerGroup] = []  # Started only if there is anything left to score.

        def runner_of(source: ModelSource) -> Runner:
            check_vocabulary(source.config, source.tokenizer, str(source.folder))
            crews[:] = crews or [stack.enter_context(open_worker_group(settings.hardware))]
            hardware, shard = crews[0].hardware, settings.hardware.shard
            is_large = 4 * parameter_count(source.config) > _FOR_WEIGHTS * hardware.total_memory
            shard = hardware.group.size > 1 and (is_large if shard is None else shard)
            return crews[0].load_for_scoring(InitialModel(source, source.config, source.tokenizer), shard)

        scorers = [
            Scorer(settings, splits[split], split, limit, beams, opened, runner_of, run, out is not None, progress)
            for split, limit in limits.items()
        ]
        for scorer in scorers:
            if source:
                scorer.score(source)
            else:
                assert run is not None
                _score_all(scorer, run, follow)
        scores = [score for scorer in scorers for _, own in sorted(scorer.scores.items()) for score in own]
        lines = score_entries(scores, settings.mixtures)
        step = source.provenance.step if source and source.provenance.step >= 0 else None
        # A score that was taken over from an earlier command has had its cost all the same.
        seconds = max(time.monotonic() - began, sum(score.seconds for score in scores))
        price, devices = settings.hardware.price_per_hour, crews[0].hardware.group.size if crews else 1
        spent, earlier = ResourceUsage(seconds, seconds * machine_share()), RunFolder(folder).read_results()
        if earlier and not crews and earlier["scores"] == lines:
            spent, devices = ResourceUsage(earlier["wall_seconds"], earlier["machine_seconds"]), earlier["devices"]
        summary = build_results(step, scorers[0].parameters, spent, price, lines, Position(), devices)
        write_json(folder / "results.json", summary)
        if out is not None:
            where = source.folder if source and checkpoint not in (None, "best") else model
            write_lines(folder / "recipe.yaml", [to_yaml(_as_recipe(asked, where, names, limits, beams))])
            write_report(RunFolder(folder, str(out)))
    if not lines and out is None:
        log.warning("There is no score, and the predictions were not kept. Name a folder for them with --out DIR.")
    return summary


def _as_recipe(
    recipe: Recipe, model: ModelName, names: list[str], limits: dict[str, int | None], beams: int
) -> dict[str, Any]:
    """The recipe that asks for these scores again."""
    written, path = recipe.as_written(), expand_user(model)
    own = {"task": names, "split": list(limits), "beams": beams, "test_limit": limits.get("test")}
    own |= {"limit": limits.get("validation") or limits.get("train")}
    sections = {key: written[key] for key in ("seed", "tasks", "mixtures", "hardware") if key in written}
    evaluate = {key: value for key, value in own.items() if value is not None}
    return {"model": str(path.absolute() if path.exists() else model)} | sections | {"evaluate": evaluate}


def _config(source: ModelSource | None, run: RunFolder | None) -> ModelConfig:
    if source:
        return find_config(source.folder)
    assert run is not None
    return (
        find_config(run.path)
        if Checkpoints(run.checkpoints).all()
        else recipe_config(model_settings(load_recipe(run.path)[0]))
    )


def _score_all(scorer: Scorer, run: RunFolder, follow: bool) -> None:
    for checkpoint in all_checkpoints(run, follow):

        def verify(path: Path = checkpoint.path) -> None:
            find_model(path)

        try:
            scorer.score(ModelSource(checkpoint.path), verify)
        except (InputError, OSError):
            # A live run deletes old checkpoints, and one that is damaged is no reason to leave the others unscored.
            if not (damage := checkpoint.find_damage()):
                raise
            reason = damage if checkpoint.path.exists() else "the run has deleted it"
            log.warning("Skipping checkpoint %d: %s.", checkpoint.step, reason)
    if not scorer.scores:
        raise InputError(f"{run.path} has no whole checkpoint.")


def _check_arguments(split: str, limit: int | None, beams: int | None, checkpoint: object, follow: bool) -> None:
    if split not in SPLITS:
        raise InputError(f"There is no split {split!r}. {suggest(split, SPLITS)}")
    if limit is not None and limit < 1:
        raise InputError("--limit must be 1 or more.")
    if follow and checkpoint not in (None, "all"):
        raise InputError("--follow scores every checkpoint, so --checkpoint can only be `all`.")
    check_beams(1 if beams is None else beams)


def _check_overrides(keys: list[str], tasks: list[str]) -> None:
    for key in keys:
        section, name, *_ = [*key.split("."), ""]
        if section not in ("tasks", "mixtures", "hardware", "vars", "seed") and key not in (
            "evaluate.beams",
            "evaluate.task",
        ):
            raise InputError(f"The override {key} has no part in `eval`.{' Use --limit.' * key.endswith('limit')}")
        if section == "tasks" and name and name not in tasks:
            log.warning("The override %s is of a task that is not scored. Those are %s.", key, ", ".join(tasks))


def loaded_splits(names: list[str], recipe: Recipe, split: str, progress: Progress) -> dict[str, Split | None]:
    """Each task's split. A benchmark goes on without those of its tasks whose data can't be had."""
    if not names:
        raise InputError("Name a task to score: a built-in one, or one from the recipe that --recipe names.")
    chosen: dict[str, list[str]] = {}
    for name in names:
        if name not in recipe.tasks and name not in recipe.mixtures:
            raise InputError(f"T{unknown_task(name, recipe)[1:]} A recipe's own tasks need --recipe FILE.")
        splits = {task: recipe.tasks[task].available_splits for task in tasks_in(name, recipe.mixtures)}
        chosen[name] = [task for task in splits if split in splits[task]]
        if not chosen[name]:
            others = [other for other in SPLITS if any(other in own for own in splits.values())]
            raise InputError(f"{name} has no {split} split. Choose with --split from: {', '.join(others)}.")
    loaded: dict[str, Split | None] = {}
    for name, tasks in chosen.items():
        missing: dict[str, MissingData] = {}
        for task in tasks:
            if isinstance(settings := recipe.tasks[task], CorpusSettings):
                loaded[task] = None
                continue
            try:
                loaded[task] = load_splits(task, settings, [split], progress, training=False)[split]
            except MissingData as error:
                missing[task] = error
        if len(missing) == len(tasks):
            raise next(iter(missing.values()))
        for task, reason in missing.items():
            log.warning("%s is left out of %s, so no average that needs it is given. %s", task, name, reason)
    return loaded


def _by_likelihood(recipe: Recipe, names: list[str]) -> Recipe:
    """Those of the tasks that have labels to compare are scored that way."""
    tables = {name: own for name in names if not isinstance(own := recipe.tasks[name], CorpusSettings)}
    able = [name for name, own in tables.items() if len(own.label_names) > 1 and not own.candidate]
    if not able:
        raise InputError(f"--likelihood compares a task's `labels`, and there are none to write in {', '.join(names)}.")
    for name in (name for name in tables if name not in able):
        log.info("%s has no labels to compare, so its outputs are generated.", name)
    changed = {name: recipe.tasks[name].model_copy(update={"scoring": "likelihood"}) for name in able}
    return recipe.model_copy(update={"tasks": recipe.tasks | changed})


def _usable(out: Path) -> Path:
    """`out`, if it is new or holds an earlier `eval`."""
    if RunFolder(out).exists:
        raise InputError(f"{out} is a run, whose results `eval` never changes. Choose another --out.")
    if not ((out / "eval").is_dir() and (out / LOCK_FILE).is_file()):
        require_unused(out)
    return out
