"""A recipe with no `train` section, which only scores a model: its run, and its plan."""

import logging
import os

from spanloom.api.evaluate import Request, carry_out, loaded_splits
from spanloom.errors import InputError, SettingError
from spanloom.models.architectures import DROPOUT_KEYS
from spanloom.planning.corpus_data import CorpusData
from spanloom.planning.plan import Plan
from spanloom.planning.task_data import TaskData
from spanloom.progress import Progress
from spanloom.recipe.defaults import model_settings
from spanloom.recipe.document import Document
from spanloom.recipe.families import adapt_tasks
from spanloom.recipe.loading import errors_located_in, load_recipe
from spanloom.recipe.schema import Recipe
from spanloom.runs.results import Results
from spanloom.sources.initial_model import InitialModel
from spanloom.sources.model_source import find_config, find_model
from spanloom.storage.stores import Bucket, is_url
from spanloom.tasks.corpus_settings import CorpusSettings
from spanloom.tasks.mixtures import tasks_in

log = logging.getLogger(__name__)


def run_evaluation(recipe: Recipe, document: Document, out: str | os.PathLike[str], progress: Progress) -> Results:
    """What `run` does with a recipe that has no `train` section."""
    with errors_located_in(document):
        model, names, request = _evaluation_in(recipe)
    log.info("The recipe has no `train` section, so it only evaluates.")
    if is_url(out) and (done := Bucket(str(out)).read_json("results.json")):
        if _asked(load_recipe(out)[0]) != _asked(recipe):
            raise InputError(f"{out} holds another evaluation. Choose a new --out.")
        return done
    return carry_out(model, names, (), request, document, out, progress)


def _evaluation_in(recipe: Recipe) -> tuple[str, list[str], Request]:
    """The model, the tasks and the rest that a recipe with no `train` section names."""
    model, settings = model_settings(recipe), recipe.evaluate
    if not model.source or model.tokenizer or recipe.tokenizer.add or {*model.config_keys} - {*DROPOUT_KEYS}:
        raise SettingError("train", "with no `train` section a recipe only scores a model as it is. Add one.")
    names = settings.task or list(recipe.mixtures or recipe.tasks)
    tasks = [recipe.tasks[task] for name in names for task in tasks_in(name, recipe.mixtures)]
    have = [split for split in ("validation", "test") if any(split in task.available_splits for task in tasks)]
    if not (splits := settings.split or have[:1]):
        raise SettingError("train", "there is no `train` section, and no validation or test split to score either.")
    limits: dict[str, int | None] = {own: settings.test_limit if own == "test" else settings.limit for own in splits}
    return model.source, names, Request(limits)


def evaluation_plan(recipe: Recipe, progress: Progress) -> Plan:
    """A plan with no phases, for an estimate."""
    model, names, request = _evaluation_in(recipe)
    source = find_model(model)
    tasks = [task for name in names for task in tasks_in(name, recipe.mixtures)]
    recipe, data = adapt_tasks(recipe, tasks, find_config(source.folder)), dict[str, TaskData | CorpusData]()
    loaded = {split: loaded_splits(names, recipe, split, progress) for split in request.limits if split != "train"}
    for name in dict.fromkeys(name for own in loaded.values() for name in own):
        if isinstance(settings := recipe.tasks[name], CorpusSettings):
            data[name] = CorpusData.open(name, settings, list(loaded), source.tokenizer)
        else:
            splits = {split: rows for split, own in loaded.items() if (rows := own.get(name))}
            data[name] = TaskData.encode(name, settings, splits, source.config, source.tokenizer, progress)
    if not data:
        raise SettingError("evaluate.split", "a plan covers the validation and the test split.")
    return Plan(recipe.model_copy(update={"train": []}), InitialModel(source, source.config, source.tokenizer), data)


def _asked(recipe: Recipe) -> object:
    model, names, request = _evaluation_in(recipe)
    return model, names, request, recipe.evaluate.beams, recipe.tasks
