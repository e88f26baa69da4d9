"""Finds a data set's files in the data folder, and downloads those that are missing."""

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
from spanloom.storage.cache import cache_path, user_cache
from spanloom.storage.download import DownloadError, download
from spanloom.storage.files import atomic_file, expand_user
from spanloom.storage.hub_data import HubPath
from spanloom.storage.offline import is_offline
from spanloom.storage.outages import OutageError
from spanloom.tasks.benchmarks.dataset import Dataset, SplitSource

log = logging.getLogger(__name__)
_SHARD_NAME = re.compile(r".*-\d+-of-(?P<count>\d+)\.parquet")


class MissingData(InputError):
    """A split of a data set is not on disk, and can't be downloaded."""


class DataOutage(MissingData):
    """The download failed because of an outage. Optional data is skipped all the same, but a retry may succeed."""

    exit_code = OutageError.exit_code


class SplitFiles(NamedTuple):
    files: list[Path]
    note: str  # For a stand-in, how it differs from the real split. Otherwise empty.


def data_folder() -> Path:
    return expand_user(os.environ.get("SPANLOOM_DATA") or user_cache() / "data")


def find_on_disk(source: SplitSource, allow_stand_in: bool = True) -> SplitFiles | None:
    """Return the files of the first layout that is complete in the data folder."""
    for layout in source.layouts:
        matches = [sorted(data_folder().glob(pattern)) for pattern in layout.globs]
        if all(map(_is_complete, matches)) and (allow_stand_in or not layout.note):
            return SplitFiles([file for files in matches for file in files], layout.note)
    return None


def _is_complete(files: list[Path]) -> bool:
    """Return whether a glob matched, with no shard missing. Half of a split would silently give a wrong score."""
    shards = filter(None, (_SHARD_NAME.fullmatch(file.name) for file in files))
    return bool(files) and all(int(shard["count"]) == len(files) for shard in shards)


def find_or_download(dataset: Dataset, split: str, progress: Progress, allow_stand_in: bool = True) -> SplitFiles:
    """Return a split's files. Download them from the publisher, or else the hub, if no usable copy is on disk."""
    source = dataset.splits[split]
    if found := find_on_disk(source, allow_stand_in):
        return found
    errors: list[Exception] = []
    with FileLock(cache_path("downloads", str(data_folder().absolute())).with_suffix(".lock")):
        for fetch in (_fetch_from_publisher, _fetch_from_hub):
            # Another process may have fetched it.
            if not is_offline() and not find_on_disk(source, allow_stand_in=False):
                try:
                    fetch(source, progress)
                except (DownloadError, OutageError) as error:
                    errors.append(error)
    if found := find_on_disk(source, allow_stand_in=False):
        log.info("Fetched the %s split of %s into %s.", split, dataset.title, found.files[0].parent)
        return found
    reasons = "; ".join(error.args[0] for error in errors)
    reason = "downloads are switched off" if is_offline() else reasons or "the download does not contain it"
    problem = f"The {split} split of {dataset.title} is not in {data_folder()}, and can't be fetched: {reason}."
    if any(isinstance(error, OutageError) for error in errors):
        raise DataOutage(f"{problem} Run the same command again later. {manual_instructions(source)}")
    raise MissingData(f"{problem} {manual_instructions(source)}")


def manual_instructions(source: SplitSource) -> str:
    """Return instructions for downloading a split manually."""
    folder = data_folder()
    steps = [
        f"unzip {url} so that {folder / path} exists" if url.endswith(".zip") else f"save {url} as {folder / path}"
        for url, path, _ in source.downloads
    ]
    hub = source.hub
    page = f"https://huggingface.co/datasets/{hub.repository}" + (f" (revision {hub.revision})" if hub.revision else "")
    from_hub = f"copy {hub.pattern} from {page} into {(folder / hub.folder / hub.pattern).parent}"
    options = f"{' and '.join(steps)}; or {from_hub}" if steps else from_hub
    return f"To get it manually, {options}. Set SPANLOOM_DATA to use another data folder."


def _fetch_from_publisher(source: SplitSource, progress: Progress) -> None:
    for url, path, sha256 in source.downloads:
        destination = data_folder() / path
        if mirror := os.environ.get("SPANLOOM_MIRROR"):
            url = f"{mirror.rstrip('/')}/{url.partition('://')[2]}"
        if url.endswith(".zip"):
            _unzip(download(url, destination.parent, sha256, progress), destination.parent)
        elif not destination.exists():
            download(url, destination.parent, sha256, progress).replace(destination)


def _unzip(archive: Path, folder: Path) -> None:
    """Extract the files of the archive's top folder, each atomically, and delete the archive. Overwrite nothing."""
    with zipfile.ZipFile(archive) as zipped:
        for member in zipped.infolist():
            path = PurePosixPath(member.filename)
            if len(path.parts) == 2 and not (member.is_dir() or path.name[0] == "." or (folder / path.name).exists()):
                with (
                    atomic_file(folder / path.name) as partial,
                    zipped.open(member) as source,
                    partial.open("wb") as target,
                ):
                    shutil.copyfileobj(source, target)
    archive.unlink()


def _fetch_from_hub(source: SplitSource, progress: Progress) -> None:
    hub = source.hub
    folder = (data_folder() / hub.folder / hub.pattern).parent
    files = HubPath("dataset", hub.repository, hub.revision, hub.pattern).list_files()
    # No shard gets its final name until all have been downloaded.
    temporary_paths = [download(file.url, folder, file.sha256, progress) for file in files]
    for file, path in zip(files, temporary_paths, strict=True):
        path.replace(folder / PurePosixPath(file.name).name)
