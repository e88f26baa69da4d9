"""The order of a training run. `_run_stages` calls each stage in turn, and the code around it handles retries."""

import gc
import logging
import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from spanloom.distributed.worker_group import is_externally_launched, open_worker_group
from spanloom.errors import InputError, Stopped
from spanloom.planning.log_capture import quiet_logs
from spanloom.planning.plan import Plan, make_plan
from spanloom.progress import SILENT, Progress
from spanloom.recipe.document import Document
from spanloom.recipe.loading import RecipeSource, errors_located_in, load_recipe
from spanloom.recipe.overrides import Overrides
from spanloom.recipe.schema import Recipe
from spanloom.runs.folder import RunFolder, RunRecord
from spanloom.runs.mirror import Mirror
from spanloom.runs.results import Results
from spanloom.runs.rewinding import rewind
from spanloom.signals import StopRequest
from spanloom.storage.outages import OutageError
from spanloom.trainer import checks, resolving, stages
from spanloom.trainer.diagnosis import diagnose
from spanloom.trainer.divergence import Diverged
from spanloom.trainer.fold_scores import predict_fold, with_fold_scores
from spanloom.trainer.memory_plan import choose_memory_plan
from spanloom.trainer.options import RunOptions
from spanloom.trainer.run_location import open_run
from spanloom.trainer.session import open_session
from spanloom.trainer.trainer import OutOfMemory, Trainer

log = logging.getLogger(__name__)
RunFolds = Callable[[resolving.ResolvedRun, resolving.Attempt], resolving.ResolvedRun]  # It is in sweeps/folds.py.
Stages = Callable[[Recipe, resolving.Attempt], dict[str, Any]]


def _run_stages(run_folds: RunFolds, recipe: Recipe, attempt: resolving.Attempt) -> Results:
    """Take a run from its newest checkpoint to its results. Each stage skips the work that the folder already holds."""
    run = resolving.resolve(recipe, attempt)
    if run.is_finished:
        return stages.report_finished_run(attempt.folder)
    run = run_folds(run, attempt)
    trainer = checks.check(run, attempt)

    # Without folds, writing starts only here, so that a refused command leaves the folder as it was.
    with open_session(run, trainer, attempt) as session:
        stages.train(session)
        best = stages.select(session)
        scores = with_fold_scores(session, best, stages.test(session, best))
        diagnosis = diagnose(session, best)
        stages.export(session, best, scores, diagnosis)
        return stages.report(session, best, scores, diagnosis)


def _run_fold_stages(final_plan: Plan, recipe: Recipe, attempt: resolving.Attempt) -> dict[str, Any]:
    """Take a fold's run to its predictions. Its checks would repeat the warnings of `final_plan`."""
    with quiet_logs():
        run = resolving.resolve(recipe, attempt)
        trainer = checks.check(run, attempt)
    with open_session(run, trainer, attempt) as session:
        stages.train(session)
        return predict_fold(session, stages.select(session), final_plan)


def run_fold(recipe: Recipe, folder: RunFolder, final_plan: Plan, parent: resolving.Attempt) -> dict[str, Any]:
    """Start or resume a fold's run in `folder`, which is inside that of `parent`, and return its predictions."""
    options = parent.options._replace(allowed_changes=[])
    stages_of_fold = partial(_run_fold_stages, final_plan)
    result = _run_with_retries(stages_of_fold, recipe, folder, parent.mirror, options, time.monotonic())
    gc.collect()  # Free this model before the next is allocated.
    return result


def run_training(
    loaded: tuple[Recipe, Document] | None,
    overrides: Overrides,
    out: str | os.PathLike[str],
    options: RunOptions,
    is_resume: bool,
    run_folds: RunFolds,
) -> Results:
    """Start or resume the run in `out`. If no recipe is `loaded` yet, use the run's stored recipe with `overrides`."""
    start_time = time.monotonic()
    with open_run(out) as (folder, mirror):
        if loaded is None and not folder.exists:
            raise InputError(f"There is no run at {folder.address}.")
        recipe, document = loaded or load_recipe(folder.path, overrides)
        if not recipe.trains:
            raise document.error(("train",), "a run can't resume without this. To score it, use `spanloom eval`.")
        try:
            with errors_located_in(document):
                return _run_with_retries(partial(_run_stages, run_folds), recipe, folder, mirror, options, start_time)
        except (InputError, OutageError) as error:
            # `spanloom run DIR` on a finished, unchanged run works even when its data is no longer there.
            if not (is_resume and resolving.is_finished(folder, recipe, {})):
                raise
            log.warning("The result could not be checked against the current data. %s", error)
            return stages.report_finished_run(folder)


def _run_with_retries(
    run_stages: Stages, recipe: Recipe, folder: RunFolder, mirror: Mirror | None, options: RunOptions, start_time: float
) -> Results:
    """Run the stages, and run them again after an automatic rewind or after running out of memory."""
    while True:
        with ExitStack() as resources:
            try:
                return run_stages(recipe, resolving.Attempt(folder, mirror, options, start_time, resources))
            except Diverged as error:
                if not error.may_rewind:
                    raise
                log.warning("%s Rewinding to step %d, and skipping %d batches.", error.reason, error.step, error.skip)
                rewind(folder, folder.read_record(), error.step, error.skip, error.reason)
            except OutOfMemory as error:
                if is_externally_launched():  # The ranks are out of sync, and only their launcher can restart them.
                    raise Stopped(str(error)) from None
                log.warning("%s", error)
        start_time = time.monotonic()  # The time so far is already in run.json.
        gc.collect()  # Free the old model before the next attempt allocates a new one.


def dry_run(source: RecipeSource, progress: Progress = SILENT) -> None:
    """Check that a recipe could start training, and write nothing."""
    recipe, document = load_recipe(source)
    with errors_located_in(document):
        plan = make_plan(recipe, None, {}, None, progress)
        plan.check()
        with open_worker_group(plan.recipe.hardware) as workers:
            memory_plan = choose_memory_plan(plan, workers.hardware, RunRecord(), has_begun=False)
            trainer = Trainer(plan, workers, None, memory_plan, StopRequest())
            trainer.try_evaluation()
            checks.log_settings(plan, trainer)
