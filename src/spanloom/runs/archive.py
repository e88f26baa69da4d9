"""Archives checkpoints to another folder or store. A copy counts only after it has been read back and verified."""

import logging
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from spanloom.errors import InputError, SpanloomError, Stopped
from spanloom.runs.checkpoints import Checkpoint, Checkpoints
from spanloom.runs.folder import RunFolder
from spanloom.runs.settings import ArchiveSettings
from spanloom.storage.files import atomic_folder, read_json, write_json
from spanloom.storage.formats import FORMAT_HEADER, read_versioned
from spanloom.storage.manifest import MANIFEST, file_hash, find_damage
from spanloom.storage.outages import OutageError
from spanloom.storage.stores import StoreError, join_address, open_store

log = logging.getLogger(__name__)


class _DamagedCopy(StoreError):
    is_outage = False


class Archive:
    """A run's archived checkpoints. Each goes to DESTINATION/RUN_NAME/STEP, so that runs can share a destination."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    def copies(self) -> list[dict[str, Any]]:
        """List the copies, oldest first. In each, `weights` is a hash, `to` the destination, `address` its folder."""
        index = self._folder.archive_index
        advice = (
            "It only lists the archive's checkpoints. Delete it: those that the run has are archived and listed again."
        )
        return list(read_versioned(index, advice)["copies"]) if index.is_file() else []

    def current_copies(self) -> list[dict[str, Any]]:
        """List the copies that no rewind has made obsolete."""
        return [copy for copy in self.copies() if not copy.get("rewound")]

    def pending(self, settings: ArchiveSettings) -> list[Checkpoint]:
        """List the checkpoints that the settings select and that are not archived yet."""
        archived = {(copy["step"], copy["weights"]) for copy in self.current_copies() if copy["to"] == settings.to}
        return [
            checkpoint
            for checkpoint in Checkpoints(self._folder.checkpoints).all()
            if checkpoint.step % settings.every == 0 and not checkpoint.is_unreadable()
            if (checkpoint.step, checkpoint.fingerprint) not in archived
        ]

    def archive_pending(self, settings: ArchiveSettings, should_stop: Callable[[], bool] = lambda: False) -> list[int]:
        """Archive the pending checkpoints, skipping damaged ones, and return their steps."""
        steps = []
        for checkpoint in self.pending(settings):
            if not should_stop() and not checkpoint.find_damage():
                self.add(checkpoint, settings.to, should_stop)
                log.info("Archived checkpoint %d.", checkpoint.step)
                steps.append(checkpoint.step)
        return steps

    def add(self, checkpoint: Checkpoint, destination: str, should_stop: Callable[[], bool] = lambda: False) -> None:
        """Copy a checkpoint, which the caller has verified, to `destination`, and record the copy.

        Once `should_stop` is true, this raises `Stopped` after the current file. A later call copies the rest.
        """
        if not checkpoint.has_optimizer and self._has_copy_with_optimizer(checkpoint, destination):
            return
        hashes = {name: file["sha256"] for name, file in read_json(checkpoint.path / MANIFEST)["files"].items()}
        hashes[MANIFEST] = file_hash(checkpoint.path / MANIFEST)  # It goes last, because it commits the copy.
        store = open_store(join_address(destination, self._folder.name, str(checkpoint.step)))
        if MANIFEST in store.listing() and store.sha256(MANIFEST) != hashes[MANIFEST]:
            # The folder is taken by another run of the same name, or by this run from before a rewind.
            store = open_store(f"{store.url}-{hashes[MANIFEST][:8]}")
        existing = store.listing()
        for name, expected in hashes.items():
            _raise_if(should_stop)
            if name not in existing or store.sha256(name) != expected:
                store.put(checkpoint.path / name, name)
                if store.sha256(name) != expected:
                    raise StoreError(f"{store.url}: the copy of {name} differs from the file.")
        _raise_if(should_stop)
        added = {"step": checkpoint.step, "weights": checkpoint.fingerprint, "to": destination, "address": store.url}
        added["optimizer"] = checkpoint.has_optimizer
        others = [copy for copy in self.copies() if copy != added]
        write_json(self._folder.archive_index, FORMAT_HEADER | {"copies": [*others, added]})

    def _has_copy_with_optimizer(self, checkpoint: Checkpoint, destination: str) -> bool:
        """Return whether an intact copy has these weights, and also the optimizer state that the run has dropped."""
        for copy in self.current_copies():
            if copy["step"] != checkpoint.step or copy["to"] != destination or not copy.get("optimizer"):
                continue
            with suppress(StoreError, InputError), tempfile.TemporaryDirectory() as scratch:
                store = open_store(copy["address"])
                archived = Checkpoint(Path(scratch))
                store.get(MANIFEST, archived.path / MANIFEST)  # Download only this: the disk may be almost full.
                files = read_json(archived.path / MANIFEST).get("files", {})
                is_match = files and archived.fingerprint == checkpoint.fingerprint and archived.has_optimizer
                if is_match and all(store.sha256(name) == file["sha256"] for name, file in files.items()):
                    return True
        return False

    def restore(self, step: int, path: Path) -> None:
        """Download the newest intact copy of a checkpoint to `path`, preferring one with the optimizer state."""
        errors = []
        candidates = [copy for copy in reversed(self.current_copies()) if copy["step"] == step]
        for copy in sorted(candidates, key=lambda copy: not copy["optimizer"]):
            try:
                with atomic_folder(path) as folder:
                    store = open_store(copy["address"])
                    for name in store.listing():
                        store.get(name, folder / name)
                    if damage := find_damage(folder):
                        raise _DamagedCopy(f"{store.url}: {damage}")
                return
            except StoreError as error:
                errors.append(error)
        if errors:
            error_type = OutageError if any(error.is_outage for error in errors) else SpanloomError
            raise error_type(f"No copy of checkpoint {step} could be downloaded intact. {'; '.join(map(str, errors))}")
        if obsolete := [copy["address"] for copy in self.copies() if copy["step"] == step]:
            raise InputError(f"Checkpoint {step} is from before a rewind. Its copy is still at {obsolete[-1]}.")
        steps = ", ".join(dict.fromkeys(str(copy["step"]) for copy in self.current_copies())) or "none"
        raise InputError(f"Checkpoint {step} has not been archived. Archived steps: {steps}.")

    def mark_rewound_after(self, step: int) -> None:
        """Mark the copies of later steps as no longer part of this run. Their files stay where they are."""
        if copies := self.copies():
            marked = [copy | {"rewound": True} if copy["step"] > step else copy for copy in copies]
            write_json(self._folder.archive_index, FORMAT_HEADER | {"copies": marked})


def _raise_if(should_stop: Callable[[], bool]) -> None:
    if should_stop():
        raise Stopped("Archiving was stopped.")
