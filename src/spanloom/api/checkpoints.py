"""Lists, rewinds, archives and restores a run's checkpoints, for the `checkpoints` commands."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from spanloom.errors import InputError
from spanloom.recipe.loading import load_recipe
from spanloom.recipe.schema import MAX_SKIPPED_BATCHES
from spanloom.runs import rewinding
from spanloom.runs.archive import Archive
from spanloom.runs.checkpoints import Checkpoint, Checkpoints
from spanloom.runs.folder import RunFolder
from spanloom.runs.settings import ArchiveSettings
from spanloom.settings import MAX_COUNT
from spanloom.sources.lookup import local_model
from spanloom.storage.files import expand_user
from spanloom.storage.lock import lock_folder
from spanloom.storage.stores import is_rclone, is_url, reject_credentials
from spanloom.storage.temporary_names import discard
from spanloom.trainer.run_location import open_run

log = logging.getLogger(__name__)
Run = str | os.PathLike[str]  # a run's folder or URL


def list_checkpoints(run: Run, verify: bool = False) -> list[dict[str, Any]]:
    """Describe each checkpoint in the run or its archive, hashing its files if `verify`. This takes no lock."""
    folder = _require_run(RunFolder(local_model(run, "checkpoints") if verify else local_model(run)), run)
    best_step = folder.read_record().best_step
    copies = Archive(folder).current_copies()
    # "holds" is what the run's folder has of a checkpoint: "all", only the "weights", or None.
    states: dict[int, dict[str, Any]] = {copy["step"]: {"holds": None, "damage": None} for copy in copies}
    for checkpoint in Checkpoints(folder.checkpoints).all():
        damage = checkpoint.find_damage() if verify or checkpoint.is_unreadable() else None
        if checkpoint.path.exists():  # A run in progress may have deleted it meanwhile.
            holds = "all" if checkpoint.is_unreadable() or checkpoint.has_optimizer else "weights"
            states[checkpoint.step] = {"holds": holds, "damage": damage}
    entries = []
    for step in sorted(states):
        addresses = [copy["address"] for copy in copies if copy["step"] == step]
        entries.append({"step": step, "best": step == best_step, "archived": addresses} | states[step])
    return entries


def rewind(run: Run, step: int, skip_batches: int | None = None) -> None:
    """Roll the run back to the checkpoint at `step`, or to its start if `step` is 0."""
    if not 0 <= (skip_batches or 0) <= MAX_SKIPPED_BATCHES:
        raise InputError(f"--skip-batches must be between 0 and {MAX_SKIPPED_BATCHES:,}.")
    with _lock_run(run) as folder:
        checkpoint = Checkpoint(folder.checkpoints / str(step))
        if step and not checkpoint.path.is_dir():
            steps = ", ".join(["0", *(str(saved.step) for saved in Checkpoints(folder.checkpoints).all())])
            raise InputError(f"{run} has no checkpoint {step}. Restore it, or choose from: {steps}.")
        if step and ((damage := checkpoint.find_damage()) or not checkpoint.has_optimizer):
            reason = damage or "it has only its weights"
            raise InputError(f"Training can't resume from checkpoint {step}: {reason}. Restore it, or choose another.")
        rewinding.rewind(folder, folder.read_record(), step, skip_batches)


def archive(run: Run, to: str | None = None, every: int | None = None, move: bool = False) -> list[int]:
    """Archive checkpoints and return the steps copied. `to` and `every` default to the recipe; only `move` deletes."""
    if every is not None and not 1 <= every <= MAX_COUNT:
        raise InputError(f"--every must be between 1 and {MAX_COUNT:,}.")
    with _lock_run(run) as folder:
        defaults = load_recipe(folder.path)[0].checkpoints.archive
        if to is not None:
            to = reject_credentials(to) if is_url(to) or is_rclone(to) else str(expand_user(to).absolute())
        if not (to or defaults):
            raise InputError("Name a destination with --to: a folder, a URL, or an rclone remote like gdrive:models.")
        overrides = {key: value for key, value in {"to": to, "every": every}.items() if value is not None}
        settings = ArchiveSettings(**(defaults.model_dump() if defaults else {}) | overrides)
        run_archive = Archive(folder)
        copied_steps = run_archive.archive_pending(settings)
        for checkpoint in run_archive.pending(settings):
            log.warning("Checkpoint %d is damaged, so it was not archived.", checkpoint.step)
        if move:
            # Keep the newest checkpoint, from which the run resumes, and every one that it has selected as its best.
            record = folder.read_record()
            for checkpoint in Checkpoints(folder.checkpoints).all()[:-1]:
                is_selected = checkpoint.step in (record.best_step, *record.selected)
                if checkpoint.step % settings.every == 0 and not is_selected and not checkpoint.find_damage():
                    if checkpoint.step not in copied_steps:  # Check the earlier copy, which may have been lost since.
                        run_archive.add(checkpoint, settings.to)
                    discard(checkpoint.path)
        return copied_steps


def restore(run: Run, step: int) -> None:
    with _lock_run(run) as folder:
        Archive(folder).restore(step, folder.checkpoints / str(step))


@contextmanager
def _lock_run(run: Run) -> Iterator[RunFolder]:
    """Open a run for exclusive use, and finish any rewind that was interrupted."""
    with open_run(run) as (folder, _), lock_folder(_require_run(folder, run).path):
        folder.recover()
        rewinding.complete_rewind(folder, folder.read_record())
        yield folder


def _require_run(folder: RunFolder, name: Run) -> RunFolder:
    if not folder.exists:
        raise InputError(f"{name} is not a run: it has no run.json.")
    return folder
