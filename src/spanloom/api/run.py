"""`spanloom.run`, which tells a sweep, an evaluation and a training run apart and calls the code for each."""

import math
import os
import time
from collections.abc import Collection, Mapping
from functools import partial

from spanloom.api.notebook import shown_in_notebooks
from spanloom.devices.ranks import ranks_from_launcher
from spanloom.distributed.job import on_rank_0_only
from spanloom.errors import InputError
from spanloom.progress import SILENT, Progress
from spanloom.recipe.loading import RecipeSource, load_recipe
from spanloom.recipe.overrides import Overrides
from spanloom.runs.folder import RunFolder
from spanloom.runs.results import Results
from spanloom.runs.sweeps import SweepFolder
from spanloom.settings import parse_duration
from spanloom.signals import StopRequest
from spanloom.storage.files import expand_user
from spanloom.storage.stores import Bucket, is_url
from spanloom.sweeps.members import find_members
from spanloom.sweeps.runner import run_sweep
from spanloom.trainer.options import RunOptions


@shown_in_notebooks
def run(
    recipe: RecipeSource,
    overrides: Overrides = (),
    *,
    out: str | os.PathLike[str] | None = None,
    allow_change: Collection[str] = (),
    stop_after: str | None = None,
    parallel: int = 1,
    only: Collection[str] = (),
    progress: Progress = SILENT,
) -> Results:
    """Train, validate, select, test and export a model, or resume doing so. Return the content of results.json.

    Args:
        recipe: A YAML file, a shipped recipe's name, a dictionary, or the folder or URL of a run to resume.
        overrides: Changes to the recipe, as `KEY=VALUE` strings or as a dictionary by dotted key.
        out: The run's folder or URL. A run that is already there is resumed. Optional if `recipe` names a run.
        allow_change: Keys or sections that affect the weights, and may differ from those of the resumed run.
        stop_after: A duration such as "23h", after which the run saves a checkpoint and raises `Stopped`.
        parallel: How many members of a sweep run at a time.
        only: Patterns. Only the members of a sweep whose names match one of them are run.
        progress: Draws progress bars. By default there are none, except in a notebook.
    """
    if out is None and not _is_output_folder(recipe):
        raise InputError("Give the run a folder with --out DIR. To resume one, name its folder in place of the recipe.")
    try:
        stop = StopRequest(time.monotonic() + parse_duration(stop_after) if stop_after else math.inf)
    except ValueError as error:
        raise InputError(f"--stop-after: {error}") from None
    if parallel < 1:
        raise InputError("--parallel must be 1 or more.")
    allowed_changes = [allow_change] if isinstance(allow_change, str) else list(allow_change)
    overrides = overrides if isinstance(overrides, str | Mapping) else list(overrides)
    options = RunOptions(allowed_changes, stop, progress)

    with on_rank_0_only(str(recipe if out is None else out)):
        members = find_members(recipe, overrides, only)
        if members is None and parallel > 1:
            raise InputError("--parallel is for a sweep. To train one run on several devices, set hardware.devices.")
        if members is None:
            return _train_or_evaluate(options, overrides, recipe, out)
        if parallel > 1 and ranks_from_launcher():
            raise InputError("Under torchrun or srun all processes work on one member at a time. Leave --parallel out.")
        folder = SweepFolder(recipe if out is None else out)
        return run_sweep(members, folder, partial(_train_or_evaluate, options, ()), parallel, options)


def _train_or_evaluate(
    options: RunOptions, overrides: Overrides, recipe: RecipeSource, out: str | os.PathLike[str] | None
) -> Results:
    from spanloom.api.evaluation_recipe import run_evaluation  # These import torch, which is slow.
    from spanloom.sweeps.folds import run_folds
    from spanloom.trainer.pipeline import run_training

    # Report a mistake in the recipe before waiting for remote storage. A stored run's recipe is read once it is open.
    loaded = load_recipe(recipe, overrides) if out is not None or _is_evaluation_folder(recipe) else None
    location = str(recipe) if out is None else out
    if loaded and not loaded[0].trains:
        return run_evaluation(*loaded, location, options.progress)
    return run_training(loaded, overrides, location, options, _is_output_folder(recipe), run_folds)


def _is_output_folder(recipe: RecipeSource) -> bool:
    """Return whether `recipe` names the folder or URL of a run, an evaluation or a sweep."""
    if is_url(recipe):
        return not str(recipe).endswith((".yaml", ".yml"))
    if not isinstance(recipe, str | os.PathLike):
        return False
    folder = RunFolder(expand_user(recipe))
    return folder.exists or folder.is_evaluation or bool(SweepFolder(recipe).members())


def _is_evaluation_folder(location: RecipeSource) -> bool:
    if not is_url(location):
        return RunFolder(expand_user(str(location))).is_evaluation
    bucket = Bucket(str(location))
    return bool(bucket.read_json("results.json")) and not bucket.read_json("run.json")
