"""`checkpoints`: looking after a run's checkpoints by hand."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from spanloom.errors import InputError
from spanloom.recipe.loading import load_recipe
from spanloom.runs import rewinding
from spanloom.runs.archive import Archive
from spanloom.runs.checkpoints import Checkpoint, Checkpoints
from spanloom.runs.folder import RunFolder
from spanloom.runs.settings import ArchiveSettings
from spanloom.sources.lookup import local_model
from spanloom.storage.files import expand_user, remove_folder
from spanloom.storage.lock import locked
from spanloom.storage.stores import is_rclone, is_url, without_credentials
from spanloom.trainer.run_location import opened

log = logging.getLogger(__name__)
Run = str | os.PathLike[str]


def listing(run: Run, verify: bool = False) -> list[dict[str, Any]]:
    """An entry for each step that the run or its archive has. It takes no lock."""
    folder = _existing(RunFolder(local_model(run, *["checkpoints"] * verify)), run)
    best, entries = folder.read_record().best_step, dict[int, dict[str, Any]]()
    copies = Archive(folder).current()
    for copy in copies:
        entries[copy["step"]] = {"holds": None, "damage": None}
    for checkpoint in Checkpoints(folder.checkpoints).all():
        damage = checkpoint.damage() if verify or checkpoint.is_unreadable() else None
        if checkpoint.path.exists():  # A live run deletes old ones.
            holds = "all" if checkpoint.is_unreadable() or checkpoint.has_optimizer else "weights"
            entries[checkpoint.step] = {"holds": holds, "damage": damage}
    return [
        {"step": step, "best": step == best, "archived": [own["address"] for own in copies if own["step"] == step]}
        | entry
        for step, entry in sorted(entries.items())
    ]


def rewind(run: Run, step: int, skip_batches: int | None = None) -> None:
    """Step 0 is the start."""
    with _exclusively(run) as folder:
        checkpoint = Checkpoint(folder.checkpoints / str(step))
        if step and not checkpoint.path.is_dir():
            steps = ", ".join(["0", *(str(own.step) for own in Checkpoints(folder.checkpoints).all())])
            raise InputError(f"{run} has no checkpoint {step}. Restore it, or choose from: {steps}.")
        if step and (fault := checkpoint.damage() or (not checkpoint.has_optimizer and "it has only its weights")):
            raise InputError(f"Training can't go on from checkpoint {step}: {fault}. Restore it, or choose another.")
        rewinding.rewind(folder, folder.read_record(), step, skip_batches)


def archive(run: Run, to: str | None = None, every: int | None = None, move: bool = False) -> list[int]:
    """By the recipe's rule, where no argument says otherwise; but only `move` deletes. Returns the steps copied."""
    with _exclusively(run) as folder:
        own = load_recipe(folder.path)[0].checkpoints.archive
        if to is not None:
            to = without_credentials(to) if is_url(to) or is_rclone(to) else str(expand_user(to).absolute())
        if not (to or own):
            raise InputError("Say where to, with --to: a folder, a URL, or an rclone remote such as gdrive:models.")
        given = {key: value for key, value in {"to": to, "every": every}.items() if value is not None}
        rule, shelf = ArchiveSettings(**(own.model_dump() if own else {}) | given), Archive(folder)
        steps = shelf.catch_up(rule)
        for checkpoint in shelf.due(rule):
            log.warning("Checkpoint %d is damaged, and is left as it is.", checkpoint.step)
        if move:
            # The run needs its newest to go on, and its best to be used.
            record = folder.read_record()
            for checkpoint in Checkpoints(folder.checkpoints).all()[:-1]:
                is_needed = checkpoint.step in (record.best_step, *record.selected)
                if checkpoint.step % rule.every == 0 and not is_needed and not checkpoint.damage():
                    if checkpoint.step not in steps:  # An earlier copy may have been lost since.
                        shelf.add(checkpoint, rule.to)
                    remove_folder(checkpoint.path)
        return steps


def restore(run: Run, step: int) -> None:
    with _exclusively(run) as folder:
        Archive(folder).restore(step, folder.checkpoints / str(step))


@contextmanager
def _exclusively(run: Run) -> Iterator[RunFolder]:
    with opened(run) as (folder, _), locked(_existing(folder, run).path):
        rewinding.complete_rewind(folder, folder.read_record())
        yield folder


def _existing(folder: RunFolder, name: Run) -> RunFolder:
    if not folder.exists:
        raise InputError(f"{name} is not a run: it has no run.json.")
    return folder
