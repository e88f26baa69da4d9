"""Saves, archives and prunes a run's checkpoints while it trains."""

import errno
import logging
import time
from functools import partial
from threading import Event

from spanloom.planning.plan import Plan
from spanloom.planning.run_checks import free_bytes
from spanloom.runs.archive import Archive
from spanloom.runs.checkpoints import Checkpoints
from spanloom.runs.folder import RunFolder
from spanloom.storage.background import BackgroundWorker
from spanloom.trainer.trainer import Trainer

log = logging.getLogger(__name__)


class Checkpointer:
    """Applies the recipe's `checkpoints` section. Inside a `with` block, a background thread does the archiving."""

    def __init__(self, plan: Plan, folder: RunFolder, trainer: Trainer) -> None:
        self._settings = plan.recipe.checkpoints
        self._folder = folder
        self._trainer = trainer
        self._checkpoints = Checkpoints(folder.checkpoints)
        self._archive = Archive(folder)
        self._archiver: BackgroundWorker | None = None
        self._closed = Event()
        self._last_save_time = time.monotonic()

    def __enter__(self) -> None:
        if archive := self._settings.archive:
            if archive.every > self._trainer.phase_ends[-1]:
                log.warning("checkpoints.archive.every is beyond the last step, so nothing will be archived.")
            work = partial(self._archive.archive_pending, archive, self._closed.is_set)
            self._archiver = BackgroundWorker(f"Archiving to {archive.to}", work)

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        """Stop archiving after the current file, so that nothing writes archive.json once the run is unlocked."""
        self._closed.set()
        if self._archiver:
            self._archiver.close(wait=error_type is not KeyboardInterrupt)  # A second Ctrl-C waits for nothing.

    def is_due(self) -> bool:
        """Return whether the current step should be saved."""
        settings = self._settings
        if any(self._trainer.step % every == 0 for every in settings.step_intervals):
            return True
        return settings.seconds is not None and time.monotonic() - self._last_save_time >= settings.seconds

    def save(self, needs_validation: bool) -> None:
        needed = self._trainer.checkpoint_bytes
        free = free_bytes(self._folder.path)
        if needed > free:
            raise OSError(errno.ENOSPC, f"a checkpoint needs {needed / 1e6:,.1f} MB, and {free / 1e6:,.1f} MB are free")
        self._trainer.save(self._checkpoints, needs_validation)
        self._last_save_time = time.monotonic()

    def prune(self, ranking: list[int], selected_steps: list[int]) -> None:
        """Delete unwanted checkpoints and wake the archiver. Call this only when no validation is outstanding."""
        archive = self._settings.archive
        keep = self._settings.keep
        to_archive = [checkpoint.step for checkpoint in self._archive.pending(archive)] if archive else []
        to_keep = [saved.step for saved in self._checkpoints.all() if keep.every and saved.step % keep.every == 0]
        if archive and archive.move:
            to_keep = [step for step in to_keep if step % archive.every != 0]
        self._checkpoints.prune(keep, ranking, selected_steps + to_keep, self._trainer.phase_ends + to_archive)
        if to_archive and self._archiver:
            self._archiver.wake()

    def finish(self, ranking: list[int], selected_steps: list[int]) -> None:
        """Wait for the archive to catch up, and delete the checkpoints that were only kept for it."""
        self.prune(ranking, selected_steps)
        if self._archiver and not self._archiver.finish(2, self._trainer.should_stop):
            log.warning("Archiving is incomplete. Run: spanloom checkpoints archive %s", self._folder.address)
        self.prune(ranking, selected_steps)

    def full_disk_advice(self) -> str:
        waiting = len(self._archive.pending(self._settings.archive)) if self._settings.archive else 0
        if waiting > 1:
            return f"{waiting} checkpoints are waiting for the archive: fix it, or set checkpoints.archive=null"
        return "Free some space, or keep fewer with checkpoints.keep.last=1"
