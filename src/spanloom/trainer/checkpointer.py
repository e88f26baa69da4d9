"""What becomes of a run's checkpoints while it trains: they are saved, archived, pruned and uploaded."""

import errno
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Self

from spanloom.planning.plan import Plan
from spanloom.planning.run_checks import free_bytes
from spanloom.runs.archive import Archive
from spanloom.runs.checkpoints import Checkpoints
from spanloom.runs.folder import RunFolder
from spanloom.storage.background import Background
from spanloom.trainer.trainer import Trainer

log = logging.getLogger(__name__)


class Checkpointer:
    def __init__(self, plan: Plan, folder: RunFolder) -> None:
        self._settings, self._folder = plan.recipe.checkpoints, folder
        self._checkpoints, self._archive = Checkpoints(folder.checkpoints), Archive(folder)
        self._ends, self._saved_at = [extent.last for extent in plan.phase_ranges], time.monotonic()
        self._is_closed = False

    def __enter__(self) -> Self:
        self._archiving = None
        if rule := self._settings.archive:
            work = partial(self._archive.catch_up, rule, lambda: self._is_closed)
            self._archiving = Background(f"Archiving to {rule.to}", work)
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed = True
        if self._archiving:
            self._archiving.close()

    def is_due(self, step: int) -> bool:
        settings = self._settings
        # By time, steps are where they happen to fall. Those that a rule names must exist all the same.
        rules = (settings.keep.every, settings.archive and settings.archive.every > 1 and settings.archive.every)
        if any(every and step % every == 0 for every in (rules if settings.seconds else [settings.steps])):
            return True
        return settings.seconds is not None and time.monotonic() - self._saved_at >= settings.seconds

    def save(self, trainer: Trainer, validate: bool) -> None:
        if (need := sum(trainer.sizes)) > (free := free_bytes(self._folder.path)):
            raise OSError(errno.ENOSPC, f"a checkpoint needs {need / 1e6:,.1f} MB, and {free / 1e6:,.1f} MB are free")
        trainer.save(self._checkpoints, validate)
        self._saved_at = time.monotonic()

    def tidy(self, ranking: list[int], selected: list[int]) -> None:
        """Call this only when every checkpoint that is due has been validated."""
        rule, keep = self._settings.archive, self._settings.keep
        waiting = [own.step for own in self._archive.due(rule)] if rule else []
        lasting = [own.step for own in self._checkpoints.all() if keep.every and own.step % keep.every == 0]
        lasting = [step for step in lasting if not (rule and rule.move and step % rule.every == 0)]
        self._checkpoints.prune(keep, ranking, [*selected, *lasting], [*self._ends, *waiting])
        if waiting and self._archiving:
            self._archiving.wake()

    def way_to_make_room(self) -> str:
        if self._settings.archive and len(waiting := self._archive.due(self._settings.archive)) > 1:
            return f"{len(waiting)} checkpoints wait for the archive: mend it, or set checkpoints.archive=null"
        return "Make room, or keep fewer with checkpoints.keep.last=1"

    def catch_up(self, gives_up: Callable[[], bool]) -> None:
        if self._archiving and not self._archiving.finish(2, gives_up):
            log.warning("Not all is archived. Catch up with: spanloom checkpoints archive %s", self._folder.address)
