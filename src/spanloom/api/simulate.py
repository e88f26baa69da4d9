"""`spanloom.simulate`: predict each split with a run, train a simulator on those predictions, and score its guesses."""

import os
from collections.abc import Collection
from pathlib import Path

from spanloom.api.notebook import shown_in_notebooks
from spanloom.errors import InputError
from spanloom.progress import SILENT, Progress
from spanloom.readers.files import find_one_file
from spanloom.recipe.loading import load_recipe
from spanloom.recipe.overrides import Overrides
from spanloom.recipe.schema import Recipe
from spanloom.reports.comparison import Address, local_out_path
from spanloom.runs.folder import RunFolder, require_unused
from spanloom.runs.position import Position
from spanloom.runs.results import ResourceUsage, Results, build_results
from spanloom.runs.scores import ScoreFiles
from spanloom.simulation.scores import las_entry, read_guesses
from spanloom.simulation.simulator import Row, saved_guesses, simulator_recipe, simulator_rows
from spanloom.storage.files import expand_user, json_line, write_json, write_lines
from spanloom.storage.lock import lock_folder
from spanloom.tasks.mixtures import tasks_in
from spanloom.tasks.settings import TaskSettings
from spanloom.tasks.split_names import matching_splits

_PREDICTIONS = "predictions"
_SIMULATOR = "simulator"


@shown_in_notebooks
def simulate(
    run: str | os.PathLike[str] | None = None,
    overrides: Overrides = (),
    *,
    out: Address | None = None,
    from_file: str | os.PathLike[str] | None = None,
    task: str | None = None,
    limit: int | None = None,
    shuffle: bool = False,
    allow_change: Collection[str] = (),
    progress: Progress = SILENT,
) -> Results:
    """Measure the leakage-adjusted simulatability of a run's explanations, and return it as results.json would.

    Args:
        run: The folder of a run whose model explains its predictions.
        overrides: Changes to the simulator's recipe, as `KEY=VALUE` strings or as a dictionary by dotted key.
        out: A local folder for the predictions, the simulator and the results. Work that is already there is kept.
        from_file: In place of `run`, a table with the columns `prediction`, `xe`, `x` and `e`, and optionally `target`.
        task: The task whose explanations are measured. By default, the one that the run evaluates with explanations.
        limit: Use only a fixed sample of this many rows of each split.
        shuffle: Shuffle the explanations among the rows. This is a control, which should score about 0.
        allow_change: Keys that may differ from those of the simulator that is resumed.
        progress: Draws progress bars. By default there are none, except in a notebook.
    """
    if from_file is not None:
        if run or overrides or out or task or limit or shuffle:
            raise InputError("--from scores a table as it is, and takes no run and no other option.")
        path = find_one_file(from_file)
        entry = las_entry(read_guesses(path), path.stem, "table")
        return build_results(None, 0, ResourceUsage(0.0, 0.0), None, [entry], Position(), 1)
    folder = local_out_path(out)
    if run is None or folder is None:
        raise InputError(
            "Name a run and a folder, as in: spanloom simulate RUN --out DIR. Or score a table with --from."
        )
    if not RunFolder(expand_user(run)).exists:
        raise InputError(f"{run} is not the folder of a run.")
    name, settings = _choose_task(load_recipe(run, also=[task] if task else [])[0], task)
    if not (folder / _PREDICTIONS).is_dir():
        require_unused(folder)

    from spanloom.api.run import run as run_recipe

    with lock_folder(folder):
        splits = ["train", "validation", *matching_splits(settings.available_splits, ["test"])]
        rows = {}
        seconds = 0.0
        for split in splits:
            predictions = folder / _PREDICTIONS / split
            predicted = _predict(run, name, settings, split, limit, predictions, progress)
            seconds += predicted["wall_seconds"]
            lines = ScoreFiles(predictions).read_predictions(name, split, predicted["best_step"])
            rows[split] = simulator_rows(lines, settings.label_names, split, shuffle)
        files = {split: folder / f"rows-{split}.jsonl" for split in splits}
        for split, path in files.items():
            write_lines(path, map(json_line, rows[split]))
        recipe = simulator_recipe(files, len(rows["train"]), settings.label_names)
        results = run_recipe(recipe, overrides, out=folder / _SIMULATOR, allow_change=allow_change, progress=progress)
        entries = [_score(folder, name, split, results, rows[split]) for split in splits[1:]]
        kept = {key: results[key] for key in ("best_step", "parameters", "devices", "cost", "train")}
        seconds = round(seconds + results["wall_seconds"], 3)
        document = kept | {"wall_seconds": seconds, "machine_seconds": seconds, "scores": entries, "shuffled": shuffle}
        write_json(folder / "results.json", document)
    return document


def _choose_task(recipe: Recipe, name: str | None) -> tuple[str, TaskSettings]:
    tasks = {key: task for key, task in recipe.tasks.items() if isinstance(task, TaskSettings) and task.explains}
    evaluated = {task for key in recipe.evaluate.task or () for task in tasks_in(key, recipe.mixtures)}
    scores_explanations = [
        key
        for key, task in tasks.items()
        if key in evaluated
        and (task.explanation or any("explanation" in metric for metric in task.named_metrics.values()))
    ]
    if name is None and len(scores_explanations) == 1:
        name = scores_explanations[0]
    if name not in tasks:
        choices = (
            f"Choose with --task from: {', '.join(scores_explanations or tasks)}." if tasks else "This run has none."
        )
        raise InputError(f"This needs one task with an `explanation`. {choices}")
    if "validation" not in tasks[name].available_splits:
        raise InputError(f"{name} has no validation split, by which the simulator is selected.")
    return name, tasks[name]


def _predict(
    run: str | os.PathLike[str],
    name: str,
    settings: TaskSettings,
    split: str,
    limit: int | None,
    folder: Path,
    progress: Progress,
) -> Results:
    """Save the run's predictions for a split in `folder`, unless they are there, and return the results."""
    from spanloom.api.evaluate import evaluate

    # A built-in task that is only for scoring leaves out the training rows of its data set.
    overrides = [] if split in settings.available_splits or not settings.dataset else [f"tasks.{name}.splits=null"]
    return evaluate(run, name, overrides, split=split, limit=limit, out=folder, progress=progress)


def _score(folder: Path, task: str, split: str, simulator: Results, rows: list[Row]) -> Row:
    """Save the simulator's guesses for a split as a table that --from reads, and return their LAS."""
    step = simulator["best_step"]
    guesses = saved_guesses(folder / _SIMULATOR, step, split, rows)
    write_lines(folder / f"guesses-{split}.jsonl", (json_line(row._asdict()) for row in guesses))
    seconds_by_view = {score["task"]: score["seconds"] for score in simulator["scores"] if score["split"] == split}
    return las_entry(guesses, task, split, step) | {"seconds": round(sum(seconds_by_view.values()), 3)}
