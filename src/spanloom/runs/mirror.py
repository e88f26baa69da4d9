"""Keeps a run at a URL. Training works in a local copy, whose changes are uploaded in the background."""

import logging
import os
import re
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, Field, ValidationError

from spanloom.errors import InputError, SpanloomError, Stopped
from spanloom.runs.checkpoints import Checkpoints
from spanloom.runs.folder import WORKING_COPY_MARKER, RunFolder
from spanloom.storage.background import BackgroundWorker
from spanloom.storage.cache import cache_path
from spanloom.storage.files import atomic_folder, read_json, write_json
from spanloom.storage.lease import LEASE, Lease
from spanloom.storage.lock import lock_folder
from spanloom.storage.manifest import MANIFEST
from spanloom.storage.stores import Bucket
from spanloom.storage.temporary_names import recover_folder

log = logging.getLogger(__name__)
_WRITER = "writer.json"  # names the working copy that wrote to the store last, and so has everything that is there
_FINAL_ATTEMPTS = 9  # for the last upload; they take about four minutes

Versions = dict[str, list[int]]  # the size, modification time and inode of each local file, by relative name


class _State(BaseModel):
    """What a working copy knows about the store. It is saved as mirror.json."""

    seat: str = Field(default_factory=lambda: uuid.uuid4().hex)  # identifies this working copy in the lease
    writers: list[Any] = []  # the ids in writer.json with which this copy is up to date
    uploaded: dict[str, list[int] | None] = {}  # the local version of each file in the store; None if it is unknown
    rewinds: int = 0  # how many of the run's rewinds have reached the store


class _Snapshot(NamedTuple):
    versions: Versions  # covers every file of the run
    folder: Path  # holds hard links to the files to upload, so that the run is free to delete them
    rewind_steps: list[int]  # the step that each rewind went back to


class Mirror:
    """Inside a `with` block, holds the lease on a remote run, and offers its working copy as `folder`."""

    def __init__(self, url: str) -> None:
        self._store = Bucket(url)
        self._cache = cache_path("runs", self._store.url, _is_wholly_uploaded)
        self.folder = RunFolder(self._cache / "run", self._store.url)
        self._marker = self.folder.path / WORKING_COPY_MARKER
        self._is_mirrored = self.folder.file_pattern().fullmatch  # Other files at the URL are the user's.
        self._state = _State()
        self._pending: _Snapshot | None = None
        self._lock = threading.Lock()  # guards `_state` and `_pending`, which the upload thread changes
        self._is_closed = False
        self._is_last_writer = False

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(lock_folder(self._cache, self._store.url))
            recover_folder(self._cache, ".*")
            self.folder.recover()
            self._state = _read_state(self._cache)
            names = self._store.listing().keys() - {LEASE}
            if names and names.isdisjoint([_WRITER, "run.json"]):
                raise InputError(f"{self._store.url} already holds other files. Choose a new --out.")
            self._save_state()
            self._lease = stack.enter_context(Lease(self._store, self._state.seat))
            self._update_working_copy()
            self._uploader = BackgroundWorker(f"The upload to {self._store.url}", self._upload_pending)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._cleanup:
            try:
                if self._lease.is_lost or error_type is KeyboardInterrupt or (error_type and not self._marker.exists()):
                    return
                self.sync()
                if not self._uploader.finish(_FINAL_ATTEMPTS, lambda: self._lease.is_lost):
                    problem = f"The run is safe locally, but not all of it is uploaded: {self._uploader.failure}."
                    if error_type is None:
                        raise Stopped(f"{problem} Run the same command on this machine to finish the upload.")
                    log.warning("%s", problem)
            finally:
                self._is_closed = True
                self._uploader.close(wait=error_type is not KeyboardInterrupt)  # before the lease is released

    def upload_within(self, seconds: float) -> bool:
        """Upload the working copy, waiting for at most `seconds`, and return whether all of it has arrived."""
        deadline = time.monotonic() + seconds
        self.sync()
        return self._uploader.finish(_FINAL_ATTEMPTS, lambda: time.monotonic() > deadline)

    def sync(self) -> None:
        """Take a snapshot of the working copy, and queue its upload. Call this only while nothing is writing to it."""
        if self._lease.is_lost:
            raise SpanloomError(f"Another process has taken over {self._store.url} while this one could not reach it.")
        if not self._marker.exists():
            raise SpanloomError(f"The working copy {self.folder.path} was deleted. Rerun to resume from the store.")
        snapshot = _Snapshot(
            _local_versions(self.folder), self._cache / "outgoing" / uuid.uuid4().hex, self._rewind_steps()
        )
        with self._lock:
            for name, version in snapshot.versions.items():
                if self._state.uploaded.get(name) != version:
                    _link_or_copy(self.folder.path / name, snapshot.folder / name)
            superseded, self._pending = self._pending, snapshot
        if superseded:
            shutil.rmtree(superseded.folder, ignore_errors=True)
        self._uploader.wake()

    def _update_working_copy(self) -> None:
        """Download the run if the working copy is missing or stale. Otherwise only repair its checkpoints."""
        shutil.rmtree(self._cache / "outgoing", ignore_errors=True)
        names = set(filter(self._is_mirrored, self._store.listing()))
        writer = self._store.read_json(_WRITER).get("id")
        # A commit that this copy does not know of was written without a Mirror, such as through a mounted bucket.
        unknown = names - self._state.uploaded.keys()
        has_foreign_commit = any(_is_commit(name) and not name.startswith("rewound/") for name in unknown)
        if has_foreign_commit or writer not in self._state.writers or not self._marker.exists():
            self._download_run(names, writer)
        else:
            self._state.uploaded = {name: version for name, version in self._state.uploaded.items() if name in names}
            self._repair_checkpoints(names)
        self._save_state()

    def _download_run(self, names: set[str], writer: str | None) -> None:
        versions = _local_versions(self.folder)
        if any(_step(name) and self._state.uploaded.get(name) != versions[name] for name in versions):
            backup = self.folder.path.rename(self._cache / f"overtaken-{uuid.uuid4().hex[:8]}")
            log.warning("The run has continued elsewhere. Checkpoints that were never uploaded are in %s.", backup)
        uncommitted = {name for name in names if _step(name) and _manifest_name(_step(name)) not in names}
        if wanted := sorted(name for name in names - uncommitted if not name.startswith("rewound/")):
            log.info("Fetching the run from %s.", self._store.url)
        self._state.writers = []  # If the download is interrupted, the next start repeats it.
        self._save_state()
        with atomic_folder(self.folder.path) as folder:
            (folder / WORKING_COPY_MARKER).touch()
            for name in wanted:
                self._store.get(name, folder / name)
        self._state.uploaded = _local_versions(self.folder) | dict.fromkeys(
            uncommitted
        )  # The next upload deletes those.
        self._state.writers = [writer]
        self._state.rewinds = len(self._rewind_steps())

    def _repair_checkpoints(self, names: set[str]) -> None:
        """Download the newest checkpoints again if they are damaged, so that the store's intact ones are not lost."""
        for checkpoint in reversed(Checkpoints(self.folder.checkpoints).all()):
            if not checkpoint.find_damage():
                return
            if _manifest_name(checkpoint.step) in names and len(self._rewind_steps()) == self._state.rewinds:
                files = sorted(name for name in names if _step(name) == checkpoint.step)
                for name in files:
                    self._store.get(name, self.folder.path / name)
                versions = _local_versions(self.folder)
                self._state.uploaded |= {name: versions[name] for name in files}

    def _rewind_steps(self) -> list[int]:
        return [rewind["to"] for rewind in self.folder.read_record().rewinds] if self.folder.exists else []

    def _upload_pending(self) -> None:
        with self._lock:
            snapshot, self._pending = self._pending, None
        if snapshot is None:
            return
        try:
            self._send(snapshot)
        except BaseException:
            with self._lock:
                if self._pending is None:  # There is no newer snapshot, so put this one back for the retry.
                    self._pending, snapshot = snapshot, None
            raise
        finally:
            if snapshot:
                shutil.rmtree(snapshot.folder, ignore_errors=True)

    def _send(self, snapshot: _Snapshot) -> None:
        """Make the store match a snapshot, in an order that leaves a resumable run wherever it is interrupted."""
        uploaded = self._state.uploaded
        versions = snapshot.versions
        changed = sorted((name for name in versions if uploaded.get(name) != versions[name]), key=_upload_order)
        deleted = sorted(uploaded.keys() - versions.keys(), key=lambda name: not name.endswith(MANIFEST))
        if not changed and not deleted:
            return
        self._become_last_writer()
        # Delete outdated results and the manifests of rewound checkpoints first, or they would be taken as current.
        last_valid_step = min([*snapshot.rewind_steps[self._state.rewinds :], max(map(_step, versions), default=0)])
        outdated = [name for name in uploaded if _step(name) > last_valid_step and name == _manifest_name(_step(name))]
        if "results.json" in changed + deleted:
            outdated.append("results.json")
        self._apply(self._store.remove, outdated, {})
        with self._lock:
            self._state.rewinds = len(snapshot.rewind_steps)
            uploaded |= dict.fromkeys(changed)
        self._save_state()
        self._apply(lambda name: self._store.put(snapshot.folder / name, name), changed, versions)
        self._apply(self._store.remove, [name for name in deleted if name not in outdated], {})
        self._save_state()

    def _become_last_writer(self) -> None:
        """Write a new id to writer.json before the first change to the store, which makes other copies stale."""
        if not self._is_last_writer:
            writer = uuid.uuid4().hex
            self._state.writers.append(writer)  # Until the write succeeds, the store may hold either id.
            self._save_state()
            self._apply(lambda name: self._store.write_json(name, {"id": writer}), [_WRITER], {})
            self._state.writers = [writer]
            self._is_last_writer = True
            self._save_state()

    def _apply(self, operation: Callable[[str], None], names: Iterable[str], new_versions: Versions) -> None:
        """Write or delete each file in the store, and record it. Check the lease first, and before each commit."""
        for i, name in enumerate(names):
            if self._is_closed or self._lease.is_lost or ((i == 0 or _is_commit(name)) and not self._lease.is_held()):
                raise SpanloomError("the lease is no longer held")
            with self._lock:
                self._state.uploaded[name] = None  # The version is unknown until the store has answered.
            operation(name)
            with self._lock:
                del self._state.uploaded[name]
                if name in new_versions:
                    self._state.uploaded[name] = new_versions[name]

    def _save_state(self) -> None:
        if not self._is_closed:
            write_json(self._cache / "mirror.json", self._state.model_dump())


def _read_state(cache: Path) -> _State:
    with suppress(InputError, ValidationError):
        return _State(**read_json(cache / "mirror.json"))
    return _State()


def _is_wholly_uploaded(cache: Path) -> bool:
    """Return whether the store has all that a working copy's cache entry holds."""
    has_backups = any(cache.glob("overtaken-*")) or any(cache.glob(".run.*"))
    return not has_backups and _local_versions(RunFolder(cache / "run")) == _read_state(cache).uploaded


def _local_versions(run: RunFolder) -> Versions:
    is_mirrored = run.file_pattern().fullmatch
    versions = {}
    for parent, folders, files in os.walk(run.path):
        prefix = parent.removeprefix(str(run.path))
        folders[:] = [name for name in folders if not name.startswith(".")]
        for name in filter(is_mirrored, (f"{prefix}/{file}".lstrip("/") for file in files)):
            status = (run.path / name).stat()
            versions[name] = [status.st_size, status.st_mtime_ns, status.st_ino]
    return versions


def _step(name: str) -> int:
    """Return the step of the checkpoint that a file belongs to, or 0 for any other file."""
    match = re.match(r"checkpoints/(\d+)/", name)
    return int(match[1]) if match else 0


def _manifest_name(step: int) -> str:
    return f"checkpoints/{step}/{MANIFEST}"


def _is_commit(name: str) -> bool:
    """Return whether readers take this file as proof that a checkpoint or a stage of the run is complete."""
    return name.endswith(MANIFEST) or name in ("run.json", "results.json")


def _upload_order(name: str) -> tuple[Any, ...]:
    """Sort run.json first, then logs and scores, checkpoints from the newest, the export, and results.json last."""
    is_late = name.startswith(("model/", "rewound/"))
    # A manifest follows the rest of its checkpoint, and a score follows its predictions.
    is_last_of_group = name.endswith(MANIFEST) or (name.startswith("eval/") and name.endswith(".json"))
    return name != "run.json", name == "results.json", is_late, _step(name) > 0, -_step(name), is_last_of_group, name


def _link_or_copy(path: Path, target: Path) -> None:
    """Preserve a file's content. Logs grow in place and are copied; a link suffices for files that are replaced."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if path.name != "train.jsonl" and path.parent.name != "tensorboard":
        with suppress(OSError):
            return target.hardlink_to(path)
    shutil.copyfile(path, target)
