"""`run`: tells a sweep, an evaluation and a training run apart, and hands each to its own code."""

import math
import os
import time
from collections.abc import Collection, Mapping

from spanloom.devices.ranks import ranks_from_launcher
from spanloom.distributed.job import as_one_job
from spanloom.errors import InputError
from spanloom.progress import SILENT, Progress
from spanloom.recipe.loading import RecipeSource, load_recipe
from spanloom.recipe.overrides import Overrides
from spanloom.runs.folder import RunFolder
from spanloom.runs.results import Results
from spanloom.runs.sweeps import SweepFolder
from spanloom.settings import seconds_in
from spanloom.signals import StopRequest
from spanloom.storage.files import expand_user
from spanloom.storage.stores import Bucket, is_url
from spanloom.sweeps.members import find_members
from spanloom.sweeps.runner import run_sweep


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
    """Train, validate, select, test and export as `recipe` says, in the folder `out`; or resume what is there.

    `recipe` is a YAML file, a shipped recipe's name, a run folder or a dictionary. `overrides` are `KEY=VALUE`
    strings, or a dictionary by dotted key. `out` may be a URL. Returns the content of results.json.

    Of a sweep, `parallel` members run at a time, and `only` those whose names match one of these patterns.
    """
    if out is None and not is_stored(recipe):
        raise InputError(
            "Say where the run goes, with --out DIR. To resume one, name its folder in place of the recipe."
        )
    try:
        stop = StopRequest(time.monotonic() + seconds_in(stop_after) if stop_after else math.inf)
    except ValueError as error:
        raise InputError(f"--stop-after: {error}") from None
    if parallel < 1:
        raise InputError("--parallel must be 1 or more.")
    allowed = [allow_change] if isinstance(allow_change, str) else list(allow_change)
    overrides = overrides if isinstance(overrides, str | Mapping) else list(overrides)

    def run_one(recipe: RecipeSource, overrides: Overrides, out: str | os.PathLike[str] | None) -> Results:
        from spanloom.api.evaluation_recipe import run_evaluation
        from spanloom.trainer.pipeline import run_training

        # A mistake in a recipe need not wait for a store. A run's own recipe is read once the run is locked.
        given = load_recipe(recipe, overrides) if out is not None or _is_evaluation(recipe) else None
        place = str(recipe) if out is None else out
        if given and not given[0].trains:
            return run_evaluation(*given, place, progress)
        return run_training(given, overrides, place, is_stored(recipe), allowed, stop, progress)

    with as_one_job(str(recipe if out is None else out)):
        if (members := find_members(recipe, overrides, only)) is None:
            if parallel > 1:
                raise InputError(
                    "--parallel is for a sweep. To train one run on several devices, set hardware.devices."
                )
            return run_one(recipe, overrides, out)
        if parallel > 1 and ranks_from_launcher():
            raise InputError("Under torchrun or srun all processes work on one member at a time. Leave --parallel out.")
        folder = SweepFolder(recipe if out is None else out)
        return run_sweep(members, folder, lambda own, place: run_one(own, (), place), parallel, allowed, stop)


def is_stored(recipe: RecipeSource) -> bool:
    """Whether this names a run, an evaluation or a sweep, and no mere recipe."""
    if is_url(recipe):
        return not str(recipe).endswith((".yaml", ".yml"))
    if not isinstance(recipe, str | os.PathLike):
        return False
    return (own := RunFolder(expand_user(recipe))).exists or own.is_evaluation or bool(SweepFolder(recipe).members())


def _is_evaluation(stored: RecipeSource) -> bool:
    if not is_url(stored):
        return RunFolder(expand_user(str(stored))).is_evaluation
    return bool((store := Bucket(str(stored))).read("results.json")) and not store.read("run.json")
