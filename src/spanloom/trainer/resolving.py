"""The resolve stage: find the checkpoint to resume from, make the plan, and compare it with the stored run."""

import logging
from contextlib import ExitStack
from typing import NamedTuple

from spanloom.errors import InputError, SettingError, SpanloomError
from spanloom.planning.plan import Plan, make_plan
from spanloom.recipe.loading import to_yaml
from spanloom.recipe.moved_inputs import with_recorded_paths
from spanloom.recipe.schema import Recipe
from spanloom.runs.archive import Archive
from spanloom.runs.checkpoints import Checkpoint, Checkpoints
from spanloom.runs.corrections import has_wrong_scores
from spanloom.runs.folder import RunFolder, RunRecord, require_unused
from spanloom.runs.mirror import Mirror
from spanloom.runs.rewinding import complete_rewind, rewound_skips
from spanloom.runs.trained_rows import TrainedRows
from spanloom.sources.model_source import ModelSource
from spanloom.storage.lock import lock_folder
from spanloom.storage.manifest import combined_hash
from spanloom.storage.outages import OutageError
from spanloom.trainer.options import RunOptions
from spanloom.trainer.recipe_changes import review_changes
from spanloom.trainer.record_rebuilding import rebuild_settings

log = logging.getLogger(__name__)


class Attempt(NamedTuple):
    """One pass through the stages. A rewind or an out-of-memory error starts another."""

    folder: RunFolder
    mirror: Mirror | None  # uploads the folder, if the run is stored under a URL
    options: RunOptions
    start_time: float  # on the monotonic clock
    resources: ExitStack  # holds the folder's lock and the worker processes until the attempt ends


class ResolvedRun(NamedTuple):
    plan: Plan
    record: RunRecord  # the content of run.json
    checkpoint: Checkpoint | None  # to resume from
    is_new: bool  # The folder holds no run yet, and is not locked.
    has_begun: bool  # The run has saved a checkpoint. Until then, any key of the recipe may change.
    is_finished: bool = False


def resolve(recipe: Recipe, attempt: Attempt) -> ResolvedRun:
    folder = attempt.folder
    is_new = not folder.exists
    if is_new:
        require_unused(folder.path)
    else:
        attempt.resources.enter_context(lock_folder(folder.path))
        folder.recover()
    record = RunRecord() if is_new else folder.read_record()
    complete_rewind(folder, record)
    checkpoint = _find_checkpoint_to_resume(folder)
    step = checkpoint.step if checkpoint else 0
    has_begun = record.step > 0 or bool(Checkpoints(folder.checkpoints).all())

    source = ModelSource(checkpoint.path, recipe.model.source if recipe.model else None) if checkpoint else None
    if has_begun and not record.settings:  # run.json was damaged.
        rebuild_settings(record, folder, source, attempt.options.progress)
    recipe = _merge_skips(recipe, record, step)
    trained_rows = TrainedRows(folder.path) if has_begun else None
    plan = make_plan(recipe, source, record.settings if has_begun else {}, trained_rows, attempt.options.progress)
    record.training_rows = plan.training_rows
    run = ResolvedRun(plan, record, checkpoint, is_new, has_begun)
    if not has_begun:
        return run

    changes = review_changes(plan, record, step, attempt.options.allowed_changes)
    # A run with a score that an earlier version got wrong is selected, tested and exported again.
    if is_finished(folder, plan.recipe, plan.fingerprints) and not (checkpoint and has_wrong_scores(folder)):
        return run._replace(is_finished=True)
    if record.state == "finished" and not checkpoint:
        raise InputError(
            f"{folder.path} is finished, with no checkpoint to resume. See `spanloom checkpoints restore`."
        )
    if record.step > step:
        log.warning("The run had reached step %d, but its newest intact checkpoint is at step %d.", record.step, step)
    # Steps that are repeated use the current settings, so a later change now takes effect here.
    record.changes = [change | {"step": min(change["step"], step)} for change in record.changes] + changes
    return run


def recipe_fingerprint(recipe: Recipe) -> str:
    return combined_hash([to_yaml(recipe.as_written())])


def is_finished(folder: RunFolder, recipe: Recipe, data_fingerprints: dict[str, str]) -> bool:
    """Return whether the run has finished with this recipe and data, and still has its results and export."""
    if not folder.exists or not folder.recipe.exists() or folder.read_results() is None:
        return False
    record = folder.read_record()
    unmoved = with_recorded_paths(recipe.as_written(), folder.path, record)
    is_same_recipe = record.fingerprints.get("recipe") in (
        recipe_fingerprint(recipe),
        combined_hash([to_yaml(unmoved)]),
    )
    is_same_data = data_fingerprints.items() <= record.fingerprints.items()
    has_export = all((folder.model / name).is_file() for name in record.exported)
    return has_export and record.state == "finished" and is_same_recipe and is_same_data


def _find_checkpoint_to_resume(folder: RunFolder) -> Checkpoint | None:
    """Return the newest checkpoint that training can resume from. If the folder has none, try the run's archive."""
    checkpoints = Checkpoints(folder.checkpoints)
    if newest := checkpoints.newest_resumable():
        return newest
    if not folder.exists or folder.read_results():
        return None
    # A run that once fell back to an earlier step also cut its logs and scores, so a later copy would leave a gap.
    reached_step = folder.read_record().step
    archive = Archive(folder)
    archived_steps = {entry["step"] for entry in archive.current_copies() if entry["step"] <= reached_step}
    for step in sorted(archived_steps, reverse=True):
        try:
            archive.restore(step, folder.checkpoints / str(step))
        except OutageError:
            raise
        except SpanloomError as error:
            log.warning("%s", error)
        else:
            log.warning("Checkpoint %d was restored from the archive.", step)
            if Checkpoint(folder.checkpoints / str(step)).has_optimizer:
                return checkpoints.newest_resumable()
    if archived_steps or any(not checkpoint.find_damage() for checkpoint in checkpoints.all()):
        raise InputError(
            f"{folder.address} has checkpoints, but none that training can resume from. Restore one from its archive, "
            f"or start over after: spanloom checkpoints rewind {folder.address} 0"
        )
    return None


def _merge_skips(recipe: Recipe, record: RunRecord, resume_step: int) -> Recipe:
    """Return the recipe with all batches to skip. run.json decides the past and what rewinds added."""
    past = {int(step): count for step, count in record.skips.items() if int(step) < resume_step}
    from_rewinds = rewound_skips(record)
    # The run's stored recipe may still list the skip of a rewind that a later rewind has undone.
    all_rewinds = {(rewind["to"], rewind["skipped"]) for rewind in record.rewinds}
    requested = {step: count for step, count in recipe.skips.items() if (step, count) not in all_rewinds}
    for step, count in requested.items():
        if step < resume_step and past.get(step) != count and step not in from_rewinds:
            raise SettingError(f"skips.{step}", f"the run is past that step. Rewind it, with --skip-batches {count}.")
    return recipe.model_copy(update={"skips": requested | past | from_rewinds})
