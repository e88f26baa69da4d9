"""The checkpoints of a run, for `eval --checkpoint all`: those that it has, and those that it is yet to save."""

import logging
import time
from collections.abc import Iterator

from spanloom.errors import InputError
from spanloom.runs.checkpoints import Checkpoint, Checkpoints
from spanloom.runs.folder import RunFolder
from spanloom.storage.lock import is_locked

log = logging.getLogger(__name__)
SECONDS_BETWEEN_LOOKS = 2.0


def all_checkpoints(run: RunFolder, follow: bool) -> Iterator[Checkpoint]:
    """Each once, oldest first. With `follow`, it waits for more as long as a process is training the run."""
    given: set[tuple[int, str]] = set()
    is_waiting = False
    while True:
        # Asked before looking, so that a checkpoint which is saved just as the run ends is not missed.
        is_live = follow and run.read_record().state == "running" and is_locked(run.path)
        for checkpoint in Checkpoints(run.checkpoints).all():
            try:
                identity = checkpoint.step, checkpoint.fingerprint
            except (InputError, LookupError, TypeError):
                identity = checkpoint.step, "unreadable"
            if identity not in given:
                given.add(identity)
                is_waiting = False
                yield checkpoint
        if not is_live:
            break
        if not is_waiting:
            log.info("Waiting for the next checkpoint of %s.", run.path)
        is_waiting = True
        time.sleep(SECONDS_BETWEEN_LOOKS)
    if not given:
        raise InputError(f"{run.path} has no checkpoint.")
    if follow and run.read_record().state != "finished":
        log.warning("%s is not finished, and no process is training it.", run.path)
