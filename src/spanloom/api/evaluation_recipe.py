"""Runs or plans a recipe that has no `train` section, and so only scores a model."""

import logging
import os

from spanloom.api.evaluate import load_tasks, run_request
from spanloom.api.scorer import Request
from spanloom.errors import InputError, SettingError
from spanloom.evaluation.generation_options import OPTION_NAMES
from spanloom.models.architectures import DROPOUT_KEYS
from spanloom.planning.corpus_data import CorpusData
from spanloom.planning.plan import Plan
from spanloom.planning.task_data import TaskData
from spanloom.progress import Progress
from spanloom.recipe.defaults import model_settings
from spanloom.recipe.document import Document
from spanloom.recipe.loading import errors_located_in, load_recipe
from spanloom.recipe.schema import Recipe
from spanloom.runs.results import Results
from spanloom.sources.initial_model import InitialModel
from spanloom.sources.model_source import find_config, find_model
from spanloom.storage.stores import Bucket, is_url
from spanloom.tasks.corpus_settings import CorpusSettings
from spanloom.tasks.mixtures import tasks_in
from spanloom.tasks.split_names import split_role

log = logging.getLogger(__name__)


def run_evaluation(recipe: Recipe, document: Document, out: str | os.PathLike[str], progress: Progress) -> Results:
    """Score the recipe's model into `out`. If a URL holds the results already, return those."""
    with errors_located_in(document):
        request = _request_for(recipe)
    log.info("The recipe has no `train` section, so it only evaluates.")
    if is_url(out) and (results := Bucket(str(out)).read_json("results.json")):
        stored = load_recipe(out)[0]
        options_differ = any(getattr(stored.evaluate, name) != getattr(recipe.evaluate, name) for name in OPTION_NAMES)
        if _request_for(stored) != request or stored.tasks != recipe.tasks or options_differ:
            raise InputError(f"{out} holds another evaluation. Choose a new --out.")
        return results
    return run_request(request._replace(out=out), document, (), progress)


def evaluation_plan(recipe: Recipe, progress: Progress) -> Plan:
    """Return a plan with no training phases, from which the evaluation's time and cost can be estimated."""
    request = _request_for(recipe)
    source = find_model(request.model)
    request.limits.pop("train", None)  # A plan can't score the training split.
    recipe, splits = load_tasks(request, recipe, find_config(source.folder), progress, source.provenance)
    data: dict[str, TaskData | CorpusData] = {}
    for name in dict.fromkeys(task for _, task in splits):
        if isinstance(settings := recipe.tasks[name], CorpusSettings):
            data[name] = CorpusData.open(name, settings, request.limits, source.tokenizer)
        else:
            task_splits = {split: records for (split, task), records in splits.items() if task == name and records}
            data[name] = TaskData.encode(name, settings, task_splits, source.config, source.tokenizer, progress)
    if not data:
        raise SettingError("evaluate.split", "a plan covers only the validation and test splits.")
    return Plan(
        recipe.model_copy(update={"train": []}), InitialModel(source, source.config, source.tokenizer), data, {}
    )


def _request_for(recipe: Recipe) -> Request:
    model = model_settings(recipe)
    if not model.source or model.tokenizer or recipe.tokenizer.add or {*model.config_keys} - {*DROPOUT_KEYS}:
        raise SettingError("train", "with no `train` section a recipe only scores a model as it is. Add one.")
    settings = recipe.evaluate
    names = settings.task or list(recipe.mixtures or recipe.tasks)
    tasks = [recipe.tasks[task] for name in names for task in tasks_in(name, recipe.mixtures)]
    roles = {split_role(split) for task in tasks for split in task.available_splits}
    available = [split for split in ("validation", "test") if split in roles]
    if not (splits := settings.split or available[:1]):
        raise SettingError("train", "there is no `train` section, and no validation or test split to score either.")
    limits: dict[str, int | None] = {name: settings.test_limit if name == "test" else settings.limit for name in splits}
    return Request(model.source, names, limits, precision=settings.precision)
