"""A disk cache of folders, each built once for a given key. Entries that go unused are evicted."""

import atexit
import hashlib
import json
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from spanloom.storage.files import atomic_folder, expand_user, read_json, write_json
from spanloom.storage.lock import LOCK_FILE
from spanloom.storage.manifest import find_damage, write_manifest
from spanloom.storage.temporary_names import discard

log = logging.getLogger(__name__)
_MAX_UNUSED_DAYS = 30
_NAME_LENGTH = 32  # An entry is named by this many hex digits of its key's hash.


class CacheEntry(NamedTuple):
    folder: Path
    metadata: dict[str, Any]  # what the `build` function returned


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "spanloom"


def cache_folder() -> Path:
    return expand_user(os.environ.get("SPANLOOM_CACHE") or user_cache())


def cache_path(kind: str, key: object, is_evictable: Callable[[Path], bool] | None = None) -> Path:
    """Return the path of the entry for a JSON-serializable `key`, and mark the entry as used if it exists.

    A kind whose entries can't always be built again passes `is_evictable`, which is asked before one is evicted.
    """
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
    path = cache_folder() / kind / digest[:_NAME_LENGTH]
    with suppress(OSError):
        os.utime(path)
    return _prepare_folder(path.parent, is_evictable) / path.name


def get_or_build(kind: str, key: object, build: Callable[[Path], dict[str, Any]]) -> CacheEntry:
    """Return the entry for `key`. If it is missing or damaged, `build` fills a new folder while other callers wait."""
    path = cache_path(kind, key)
    with FileLock(path.with_suffix(".lock")):
        if find_damage(path):
            with atomic_folder(path) as folder:
                write_json(folder / "facts.json", build(folder))
                write_manifest(folder)
        return CacheEntry(path, read_json(path / "facts.json"))


@cache
def _prepare_folder(folder: Path, is_evictable: Callable[[Path], bool] | None) -> Path:
    """Create `folder` and evict its old entries, once per process. If it is not writable, use a temporary folder."""
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)  # It is private because it holds the user's text.
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        log.warning("%s can't be written (%s), so nothing is cached. Set SPANLOOM_CACHE.", folder, error.strerror)
        scratch = tempfile.mkdtemp(prefix="spanloom-")
        atexit.register(shutil.rmtree, scratch, ignore_errors=True)
        return Path(scratch)
    for entry in folder.iterdir():  # Eviction is safe during a run: a memory-mapped file outlives its deletion.
        with suppress(OSError):
            is_cache_entry = len(entry.name.lstrip(".").partition(".")[0]) == _NAME_LENGTH
            if is_cache_entry and time.time() - entry.stat().st_mtime > _MAX_UNUSED_DAYS * 86400:
                # If the entry is in use, its lock raises Timeout, which is an OSError.
                with FileLock(entry / LOCK_FILE, timeout=0) if (entry / LOCK_FILE).exists() else nullcontext():
                    if is_evictable is None or is_evictable(entry):
                        discard(entry)
    return folder
