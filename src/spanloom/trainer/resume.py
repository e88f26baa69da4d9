"""Where a run goes on from, and what it skips from there."""

import logging

from spanloom.errors import InputError, SettingError, SpanloomError
from spanloom.recipe.schema import Recipe
from spanloom.runs.archive import Archive
from spanloom.runs.checkpoints import Checkpoint, Checkpoints
from spanloom.runs.folder import RunFolder, RunRecord
from spanloom.runs.rewinding import rewound_skips

log = logging.getLogger(__name__)


def with_skips(recipe: Recipe, record: RunRecord, step: int) -> Recipe:
    """The record knows the past, and what rewinds have added. The recipe decides the rest."""
    made, past = rewound_skips(record), {int(at): count for at, count in record.skips.items() if int(at) < step}
    # The run's own recipe may still list what a rewind has taken back.
    of_rewinds = {(own["to"], own["skipped"]) for own in record.rewinds}
    planned = {at: count for at, count in recipe.skips.items() if (at, count) not in of_rewinds}
    for at in (at for at, count in planned.items() if at < step and past.get(at) != count and at not in made):
        raise SettingError(f"skips.{at}", f"the run is past that step. Rewind it, with --skip-batches {planned[at]}.")
    return recipe.model_copy(update={"skips": planned | past | made})


def resumable(folder: RunFolder) -> Checkpoint | None:
    """The newest checkpoint to go on from; from the archive, if the run itself has none left."""
    checkpoints, archive = Checkpoints(folder.checkpoints), Archive(folder)
    if resumed := checkpoints.newest_whole():
        return resumed
    if not folder.exists or folder.read_results():
        return None
    # A run that has fallen back before has cut its logs and scores back too, so a later copy would leave a gap.
    reached = folder.read_record().step
    steps = sorted({own["step"] for own in archive.current() if own["step"] <= reached})[::-1]
    for step in steps:
        try:
            archive.restore(step, folder.checkpoints / str(step))
        except SpanloomError as error:
            log.warning("%s", error)
        else:
            log.warning("Checkpoint %d is restored from the archive.", step)
            if Checkpoint(folder.checkpoints / str(step)).has_optimizer:
                return checkpoints.newest_whole()
    if steps or any(not own.damage() for own in checkpoints.all()):
        raise InputError(
            f"{folder.address} has checkpoints, but none that training can go on from. Restore one once its archive "
            f"can be reached, or begin again after: spanloom checkpoints rewind {folder.address} 0"
        )
    return None
