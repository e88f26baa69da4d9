"""Cross-validation, as a sweep over folds: each is a run inside the final model's folder, deleted once it is scored."""

import logging
import time
from contextlib import suppress
from dataclasses import replace

from spanloom.errors import Stopped
from spanloom.planning.folds import errors_in_fold, plan_fold
from spanloom.planning.log_capture import quiet_logs
from spanloom.processes import machine_share
from spanloom.recipe.folds import fold_recipe
from spanloom.recipe.loading import to_yaml
from spanloom.recipe.moved_inputs import describe_inputs
from spanloom.recipe.summary import summarize
from spanloom.runs.folder import require_unused
from spanloom.runs.folds import FoldFiles
from spanloom.runs.tracker import require_wandb
from spanloom.storage.files import write_lines
from spanloom.storage.lock import lock_folder
from spanloom.storage.temporary_names import recover_folder
from spanloom.tasks.fold_settings import Fold
from spanloom.trainer.fold_scores import fold_files
from spanloom.trainer.pipeline import run_fold
from spanloom.trainer.resolving import Attempt, ResolvedRun
from spanloom.units import format_duration, format_score

log = logging.getLogger(__name__)


def run_folds(run: ResolvedRun, attempt: Attempt) -> ResolvedRun:
    """Run the folds that have not finished. Return the run, whose folder then exists and is locked."""
    plan = run.plan
    if plan.recipe.folds is None:
        return run
    files = fold_files(plan, attempt.folder)
    folds = plan.recipe.folds.all()
    if pending := [fold for fold in folds if not files.read(fold)]:
        _check(run, attempt, pending)
        run = _claim_folder(run, attempt)
        if finished := len(folds) - len(pending):
            log.info("%d of %d folds are finished.", finished, len(folds))
        _run_pending(run, attempt, files, pending)
        log.info("== The final model, on all training rows")
    files.keep_only(folds)
    return run


def _check(run: ResolvedRun, attempt: Attempt, folds: list[Fold]) -> None:
    """Check the final model's data and each fold's, before anything is written."""
    for line in summarize(run.plan.recipe):
        log.info("%s", line)
    with quiet_logs(logging.WARNING):
        run.plan.check()
    require_wandb(run.plan.recipe.log.wandb)
    for fold in folds:
        plan_fold(run.plan, fold, attempt.options.progress)


def _claim_folder(run: ResolvedRun, attempt: Attempt) -> ResolvedRun:
    """Make the folder a run that can be resumed by its name. One that has begun keeps its stored settings for now."""
    folder = attempt.folder
    if run.is_new:
        attempt.resources.enter_context(lock_folder(folder.path))
        require_unused(folder.path)  # Another process may have taken the folder during the checks.
        run.record.carries_draws = True
    if not run.has_begun:
        run.record.inputs |= describe_inputs(run.plan.recipe.as_written(), folder.path)
        folder.write_record(run.record)
        write_lines(folder.recipe, [to_yaml(run.plan.recipe.as_stored())])
    recover_folder(folder.path)
    return run._replace(is_new=False)


def _run_pending(run: ResolvedRun, attempt: Attempt, files: FoldFiles, folds: list[Fold]) -> None:
    start_time = time.monotonic()
    for done, fold in enumerate(folds):
        _save_progress(run, attempt, "running")
        if done:
            models_left = len(folds) - done + (not run.has_begun)
            seconds_left = models_left * (time.monotonic() - start_time) / done
            log.info("About %s left for the whole run.", format_duration(seconds_left))
        log.info("== %s", str(fold).capitalize())
        try:
            with quiet_logs(logging.WARNING), errors_in_fold(fold):
                result = run_fold(fold_recipe(run.plan.recipe, fold), files.run_folder(fold), run.plan, attempt)
            files.write(fold, result)
        except Stopped as error:
            _save_progress(run, attempt, "stopped")
            raise Stopped(f"In {fold}: {error}") from None
        except BaseException as error:
            with suppress(Exception):  # A second failure must not hide the first.
                _save_progress(run, attempt, "stopped" if isinstance(error, KeyboardInterrupt) else "failed")
            raise
        for task, outcome in result["tasks"].items():
            for metric, value in outcome["values"].items():
                log.info("%s/%s at step %d: %s (held out)", task, metric, result["step"], format_score(value))
        if attempt.options.stop.is_set:
            _save_progress(run, attempt, "stopped")
            raise Stopped(f"Stopped after {fold}. The same command resumes from there.")
    _save_progress(run, attempt, "running")


def _save_progress(run: ResolvedRun, attempt: Attempt, state: str) -> None:
    """Record the state and the time so far. `run.record` stays as it is, since the session adds this attempt's time."""
    stored = attempt.folder.read_record()
    seconds = time.monotonic() - attempt.start_time
    updated = replace(
        stored,
        state="finished" if stored.state == "finished" else state,  # Its earlier results hold until it trains again.
        wall_seconds=round(run.record.wall_seconds + seconds, 3),
        machine_seconds=round(run.record.machine_seconds + seconds * machine_share(), 3),
    )
    attempt.folder.write_record(updated)
    if attempt.mirror:
        attempt.mirror.sync()
