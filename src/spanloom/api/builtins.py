"""`tasks`, `recipes` and `data`: what is built in, and whether its data is here."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from spanloom.errors import InputError
from spanloom.progress import SILENT, Progress
from spanloom.recipe.loading import RecipeSource, errors_located_in, load_recipe, shipped_recipes, unknown_task
from spanloom.recipe.schema import Recipe
from spanloom.tasks import builtin
from spanloom.tasks.benchmarks.catalogue import DATASETS
from spanloom.tasks.benchmarks.fetching import MissingData, by_hand, obtain, on_disk
from spanloom.tasks.loading import load_splits
from spanloom.tasks.mixtures import tasks_in
from spanloom.tasks.records import Record
from spanloom.tasks.settings import SPLITS, TaskSettings

Document = dict[str, Any]


def list_tasks() -> Document:
    recipe = load_recipe({}, also=[*builtin.short_names(), *builtin.mixture_names()])[0]
    tasks = {name: own for name in builtin.short_names() if isinstance(own := recipe.tasks[name], TaskSettings)}
    return {
        "tasks": [
            {
                "name": name,
                "metrics": list(own.named_metrics),
                "splits": {s: _state(own, s) for s in own.available_splits},
            }
            for name, own in tasks.items()
        ],
        "mixtures": [{"name": name, "tasks": mixture.tasks} for name, mixture in recipe.mixtures.items()],
    }


def describe_task(name: str, recipe: RecipeSource | None, examples: int, progress: Progress = SILENT) -> Document:
    """Its declaration; and, for each split that is at hand, its size and first examples. Nothing is fetched."""
    settings, document = load_recipe(recipe or {}, also=[name])
    _check_known(name, settings)
    if name in settings.mixtures:
        return {"name": name, "declaration": {"mixtures": {name: _written(settings.mixtures[name])}}, "splits": {}}
    task, splits = settings.tasks[name], Document()
    if not isinstance(task, TaskSettings):
        return {"name": name, "declaration": {"tasks": {name: _written(task)}}, "splits": {}}
    for split in task.available_splits:
        stored = "train" if split in task.shares else split
        if _state(task, stored) == "missing":
            splits[split] = {"missing": by_hand(DATASETS[task.dataset or ""].splits[task.dataset_splits[stored]])}
            continue
        with errors_located_in(document):
            own = load_splits(name, task, [split], progress, training=split == "train")[split]
        first = [_example(record, task) for record in islice(own, examples)]
        splits[split] = {"rows": len(own), "labelled": own.labelled, "note": own.note, "examples": first}
    about = {"source": DATASETS[task.dataset].title} if task.dataset else {}
    return {"name": name} | about | {"declaration": {"tasks": {name: _written(task)}}, "splits": splits}


def list_recipes() -> list[Document]:
    """Each shipped recipe with the first line of its comment."""
    texts = {name: path.read_text(encoding="utf-8") for name, path in shipped_recipes().items()}
    return [{"name": name, "about": text.partition("\n")[0].lstrip("# "), "text": text} for name, text in texts.items()]


def list_data() -> list[Document]:
    return [
        {"name": name, "title": dataset.title, "splits": {split: _state_of(name, split) for split in dataset.splits}}
        for name, dataset in DATASETS.items()
    ]


def get_data(names: Sequence[str], splits: Sequence[str] = (), progress: Progress = SILENT) -> list[Document]:
    """Fetch what is not here of the data sets, tasks or mixtures `names`, stand-ins not counted."""
    recipe, wanted = load_recipe({}, also=names)[0], dict[tuple[str, str], None]()
    for split in (split for split in splits if split not in SPLITS):
        raise InputError(f"There is no split {split!r}. Choose from: {', '.join(SPLITS)}.")
    for name in names:
        if name in DATASETS:
            pairs = [(name, split) for split in DATASETS[name].splits]
        else:
            _check_known(name, recipe)
            tasks = [
                own for task in tasks_in(name, recipe.mixtures) if isinstance(own := recipe.tasks[task], TaskSettings)
            ]
            pairs = [(task.dataset or "", split) for task in tasks for split in task.dataset_splits.values()]
        if not (pairs := [pair for pair in pairs if not splits or pair[1].startswith(tuple(splits))]):
            raise InputError(f"{name} has no {' or '.join(splits)} split.")
        wanted |= dict.fromkeys(pairs)
    found, faults = [], []
    for name, split in wanted:
        try:
            files = obtain(DATASETS[name], split, progress, stand_in=False).files
            found.append({"name": name, "split": split, "files": [str(file) for file in files]})
        except MissingData as error:
            faults.append(str(error))
    if faults:
        raise MissingData("\n".join(dict.fromkeys(faults)))
    return found


def _example(record: Record, task: TaskSettings) -> dict[str, str]:
    if task.candidate:
        return {"input": record.input.string, "candidate": record.target, "target": "".join(record.references)}
    return {"input": record.input.string, "target": record.target}


def _check_known(name: str, recipe: Recipe) -> None:
    if name not in recipe.tasks and name not in recipe.mixtures:
        raise InputError(f"T{unknown_task(name, recipe)[1:]}")


def _written(settings: Any) -> Document:
    keys: Document = settings.model_dump(exclude_defaults=True)
    return keys


def _state(task: TaskSettings, split: str) -> str:
    return _state_of(task.dataset or "", task.dataset_splits[split]) if split in task.dataset_splits else "here"


def _state_of(dataset: str, split: str) -> str:
    found = on_disk(DATASETS[dataset].splits[split])
    return "missing" if found is None else "stand-in" if found.note else "here"
