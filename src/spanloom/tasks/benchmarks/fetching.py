"""Finds a data set's files in the data folder, and fetches those that are not there."""

import logging
import os
import re
import shutil
import zipfile
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from filelock import FileLock

from spanloom.errors import InputError
from spanloom.progress import Progress
from spanloom.storage.cache import cache_place, user_cache
from spanloom.storage.download import DownloadError, download, is_offline
from spanloom.storage.files import PARTIAL, expand_user
from spanloom.storage.hub_data import HubPath
from spanloom.tasks.benchmarks.dataset import Copy, Dataset, ModelSource

log = logging.getLogger(__name__)
_SHARD = re.compile(r".*-\d+-of-(\d+)\.parquet")


class MissingData(InputError):
    """A data set's split is not here, and can't be fetched."""


class Found(NamedTuple):
    files: list[Path]
    note: str  # empty for the real split


def data_folder() -> Path:
    return expand_user(os.environ.get("SPANLOOM_DATA") or user_cache() / "data")


def on_disk(source: ModelSource) -> Found | None:
    return next((Found(files, copy.note) for copy in source.layouts if (files := _files(copy))), None)


def obtain(dataset: Dataset, split: str, progress: Progress, stand_in: bool = True) -> Found:
    """The split's files. It is fetched if no copy is here, or if only a stand-in is and that won't do."""
    source = dataset.splits[split]
    if (found := on_disk(source)) and (stand_in or not found.note):
        return found
    faults = []
    with FileLock(cache_place("downloads", str(data_folder().absolute())).with_suffix(".lock")):
        for fetch in () if is_offline() else (_from_publisher, _from_hub):
            if not _is_here(source):  # Another process may have been at it.
                try:
                    fetch(source, progress)
                except DownloadError as error:
                    faults.append(str(error))
    if (found := on_disk(source)) and not found.note:
        log.info("Fetched the %s split of %s into %s.", split, dataset.title, found.files[0].parent)
        return found
    reason = "downloads are switched off" if is_offline() else "; ".join(faults) or "the download lacks it"
    raise MissingData(
        f"The {split} split of {dataset.title} is not in {data_folder()}, and can't be fetched: {reason}. "
        f"{by_hand(source)}"
    )


def by_hand(source: ModelSource) -> str:
    """Which file goes where."""
    folder, ways = data_folder(), []
    if source.published:
        steps = [
            f"unzip {file.url} so that {folder / source.copies[0].files[0]} exists"
            if file.url.endswith(".zip")
            else f"save {file.url} as {folder / file.place}"
            for file in source.published
        ]
        ways.append(" and ".join(steps))
    hub = source.hub
    page = f"https://huggingface.co/datasets/{hub.repository}{f' (revision {hub.revision})' if hub.revision else ''}"
    ways.append(f"copy {hub.pattern} from {page} into {(folder / hub.folder / hub.pattern).parent}")
    return f"By hand, {'; or '.join(ways)}. SPANLOOM_DATA names another data folder."


def _files(copy: Copy) -> list[Path]:
    """Empty unless all are there. Half of a split's shards would give a wrong score in silence."""
    groups = [sorted(data_folder().glob(pattern)) for pattern in copy.files]
    for files in groups:
        if not files or any((shard := _SHARD.fullmatch(f.name)) and int(shard[1]) != len(files) for f in files):
            return []
    return [file for files in groups for file in files]


def _is_here(source: ModelSource) -> bool:
    return (found := on_disk(source)) is not None and not found.note


def _from_publisher(source: ModelSource, progress: Progress) -> None:
    for file in source.published:
        place, url, is_archive = data_folder() / file.place, file.url, file.url.endswith(".zip")
        if mirror := os.environ.get("SPANLOOM_MIRROR"):
            url = f"{mirror.rstrip('/')}/{url.partition('://')[2]}"
        if is_archive:
            _unpack(download(url, place, file.sha256, progress), place)
        elif not place.exists():
            download(url, place.parent, file.sha256, progress).replace(place)


def _unpack(archive: Path, folder: Path) -> None:
    """The files of the archive's one folder, each whole or not at all. None that is here already is touched."""
    with zipfile.ZipFile(archive) as packed:
        for member in packed.infolist():
            path = PurePosixPath(member.filename)
            if len(path.parts) == 2 and not (member.is_dir() or path.name[0] == "." or (folder / path.name).exists()):
                partial = folder / f".{path.name}{PARTIAL}"
                with packed.open(member) as source, partial.open("wb") as target:
                    shutil.copyfileobj(source, target)
                partial.replace(folder / path.name)
    archive.unlink()


def _from_hub(source: ModelSource, progress: Progress) -> None:
    hub = source.hub
    folder = (data_folder() / hub.folder / hub.pattern).parent
    files = HubPath("dataset", hub.repository, hub.revision, hub.pattern).listed()
    # No shard takes its name until all are here.
    fetched = [download(file.url, folder, file.sha256, progress) for file in files]
    for file, path in zip(files, fetched, strict=True):
        path.replace(folder / PurePosixPath(file.name).name)
