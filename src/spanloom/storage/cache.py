"""Work that is done once for a given content. Anything in the cache can be deleted at any time."""

import atexit
import hashlib
import json
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from spanloom.storage.files import expand_user, new_folder, read_json, write_json
from spanloom.storage.manifest import find_damage, write_manifest

log = logging.getLogger(__name__)
KEPT_DAYS = 30  # after an entry's last use
_FACTS = "facts.json"


class Entry(NamedTuple):
    folder: Path
    facts: dict[str, Any]  # what its builder returned


def is_cut_off() -> bool:
    """As a compute node is, whose job has had its inputs fetched for it."""
    return os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on")


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "spanloom"


def cache_folder() -> Path:
    return expand_user(os.environ.get("SPANLOOM_CACHE") or user_cache())


def cache_place(kind: str, key: object) -> Path:
    """Where the entry for `key`, which is anything that JSON can write, lies or will lie. This counts as a use."""
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
    place = _writable(cache_folder() / kind) / digest[:32]
    with suppress(OSError):
        os.utime(place)
    return place


def cached(kind: str, key: object, build: Callable[[Path], dict[str, Any]]) -> Entry:
    """The entry for `key`. If it is missing or damaged, `build` fills a new folder, while other processes wait."""
    place = cache_place(kind, key)
    with FileLock(place.with_suffix(".lock")):
        if find_damage(place):
            with new_folder(place) as folder:
                write_json(folder / _FACTS, build(folder))
                write_manifest(folder)
        return Entry(place, read_json(place / _FACTS))


@cache
def _writable(folder: Path) -> Path:
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)  # It holds the user's text.
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        log.warning("%s can't be written (%s), so nothing is cached. Set SPANLOOM_CACHE.", folder, error.strerror)
        scratch = tempfile.mkdtemp(prefix="spanloom-")
        atexit.register(shutil.rmtree, scratch, ignore_errors=True)
        return Path(scratch)
    _drop_unused(folder)
    return folder


def _drop_unused(folder: Path) -> None:
    """A run that has an entry mapped keeps its bytes, whatever becomes of the names."""
    for entry in folder.iterdir():
        with suppress(OSError):
            is_ours = len(entry.name.lstrip(".").partition(".")[0]) == 32
            if is_ours and time.time() - entry.stat().st_mtime > KEPT_DAYS * 86400:
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
