"""Lists and describes the built-in tasks, recipes and data sets, and downloads their data."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from spanloom.errors import InputError
from spanloom.progress import SILENT, Progress
from spanloom.recipe.loading import RecipeSource, errors_located_in, load_recipe, shipped_recipes, unknown_task
from spanloom.recipe.schema import Recipe
from spanloom.tasks import builtin
from spanloom.tasks.benchmarks.catalogue import DATASETS
from spanloom.tasks.benchmarks.fetching import MissingData, find_on_disk, find_or_download, manual_instructions
from spanloom.tasks.loading import load_splits
from spanloom.tasks.mixtures import tasks_in
from spanloom.tasks.records import Record
from spanloom.tasks.settings import TaskSettings
from spanloom.tasks.split_names import SPLITS

Document = dict[str, Any]  # what a command prints as JSON


def list_tasks() -> Document:
    recipe, _ = load_recipe({}, also=[*builtin.task_names(), *builtin.mixture_names()])
    tasks = []
    for name in builtin.task_names():
        task = recipe.tasks[name]
        if isinstance(task, TaskSettings):
            splits = {split: _task_split_state(task, split) for split in task.available_splits}
            tasks.append({"name": name, "metrics": list(task.named_metrics), "splits": splits})
    mixtures = [{"name": name, "tasks": mixture.tasks} for name, mixture in recipe.mixtures.items()]
    return {"tasks": tasks, "mixtures": mixtures}


def describe_task(name: str, source: RecipeSource | None, examples: int, progress: Progress = SILENT) -> Document:
    """Return a task's declaration, and the size and first examples of each split on disk. Nothing is downloaded."""
    recipe, document = load_recipe(source or {}, also=[name])
    _require_task_or_mixture(name, recipe)
    section, task = ("mixtures", recipe.mixtures[name]) if name in recipe.mixtures else ("tasks", recipe.tasks[name])
    splits: Document = {}
    description = {"declaration": {section: {name: task.model_dump(exclude_defaults=True)}}, "splits": splits}
    if not isinstance(task, TaskSettings):  # Mixtures and corpora have no splits to show.
        return {"name": name} | description
    for split in task.available_splits:
        source_split = "train" if split in task.shares else split  # A split may be a share of the training rows.
        if _task_split_state(task, source_split) == "missing":
            source_files = DATASETS[task.dataset or ""].splits[task.dataset_splits[source_split]]
            splits[split] = {"missing": manual_instructions(source_files)}
            continue
        with errors_located_in(document):
            records = load_splits(name, task, [split], progress, training=split == "train")[split]
        first = [_describe_record(record, task) for record in islice(records, examples)]
        splits[split] = {"rows": len(records), "labelled": records.labelled, "note": records.note, "examples": first}
    return {"name": name} | ({"source": DATASETS[task.dataset].title} if task.dataset else {}) | description


def list_recipes() -> list[Document]:
    """Return each shipped recipe. Its "about" is the first line of its opening comment."""
    texts = {name: path.read_text(encoding="utf-8") for name, path in shipped_recipes().items()}
    return [{"name": name, "about": text.partition("\n")[0].lstrip("# "), "text": text} for name, text in texts.items()]


def list_data() -> list[Document]:
    return [
        {"name": name, "title": dataset.title, "splits": {split: _split_state(name, split) for split in dataset.splits}}
        for name, dataset in DATASETS.items()
    ]


def download_data(names: Sequence[str], splits: Sequence[str] = (), progress: Progress = SILENT) -> list[Document]:
    """Download the missing splits of the named data sets, tasks or mixtures. A stand-in counts as missing."""
    recipe, _ = load_recipe({}, also=names)
    for split in splits:
        if split not in SPLITS:
            raise InputError(f"There is no split {split!r}. Choose from: {', '.join(SPLITS)}.")
    wanted = [pair for name in names for pair in _dataset_splits(name, recipe, splits)]
    downloads = []
    errors = []
    for dataset, split in dict.fromkeys(wanted):
        try:
            files = find_or_download(DATASETS[dataset], split, progress, allow_stand_in=False).files
            downloads.append({"name": dataset, "split": split, "files": [str(file) for file in files]})
        except MissingData as error:
            errors.append(error)
    if errors:
        raise type(errors[0])("\n".join(dict.fromkeys(map(str, errors))))
    return downloads


def _dataset_splits(name: str, recipe: Recipe, splits: Sequence[str]) -> list[tuple[str, str]]:
    """Return the (data set, split) pairs behind a data set, task or mixture, limited to `splits` if any are given."""
    if name in DATASETS:
        pairs = [(name, split) for split in DATASETS[name].splits]
    else:
        _require_task_or_mixture(name, recipe)
        members = [recipe.tasks[member] for member in tasks_in(name, recipe.mixtures)]
        tasks = [task for task in members if isinstance(task, TaskSettings)]
        pairs = [(task.dataset or "", split) for task in tasks for split in task.dataset_splits.values()]
    pairs = [(dataset, split) for dataset, split in pairs if not splits or split.startswith(tuple(splits))]
    if not pairs:
        raise InputError(f"{name} has no {' or '.join(splits)} split.")
    return pairs


def _describe_record(record: Record, task: TaskSettings) -> dict[str, str]:
    if task.candidate:
        return {"input": record.input.string, "candidate": record.target, "target": "".join(record.references)}
    return {"input": record.input.string, "target": record.target}


def _require_task_or_mixture(name: str, recipe: Recipe) -> None:
    if name not in recipe.tasks and name not in recipe.mixtures:
        message = unknown_task(name, recipe)
        raise InputError(message[0].upper() + message[1:])


def _task_split_state(task: TaskSettings, split: str) -> str:
    return _split_state(task.dataset or "", task.dataset_splits[split]) if split in task.dataset_splits else "here"


def _split_state(dataset: str, split: str) -> str:
    """Return "here", "missing", or "stand-in" if only a substitute for the real data is on disk."""
    local = find_on_disk(DATASETS[dataset].splits[split])
    if local is None:
        return "missing"
    return "stand-in" if local.note else "here"
