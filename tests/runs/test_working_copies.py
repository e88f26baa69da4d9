"""The cache evicts the working copy of a remote run only if nothing is lost by that."""

import os
import time
from contextlib import nullcontext

import pytest

from spanloom.runs.mirror import Mirror
from spanloom.storage import cache
from spanloom.storage.lock import lock_folder
from tests.helpers import write_files


@pytest.mark.parametrize("state", ["uploaded", "not uploaded", "overtaken", "locked", "opened again"])
def test_an_old_working_copy_is_evicted_only_if_unlocked_and_wholly_uploaded(store, tmp_path, monkeypatch, state):
    monkeypatch.setenv("SPANLOOM_CACHE", str(tmp_path / "cache"))
    with Mirror(store) as mirror:
        write_files(mirror.folder.path, {"checkpoints/1/manifest.json": "{}"})
    entry = mirror.folder.path.parent
    if state in ("not uploaded", "overtaken"):
        write_files(
            entry / ("run" if state == "not uploaded" else "overtaken-1"), {"checkpoints/2/manifest.json": "{}"}
        )
    with lock_folder(entry) if state == "locked" else nullcontext():
        os.utime(entry, (0, time.time() - 31 * 86400))
        cache._prepare_folder.cache_clear()
        Mirror(store if state == "opened again" else f"{store}-other")
    assert entry.exists() == (state != "uploaded")
