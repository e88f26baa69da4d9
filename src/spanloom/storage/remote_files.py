"""Lists and downloads the input files at a URL, which may name a file, a folder or a glob."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from spanloom.errors import InputError
from spanloom.storage.cache import cache_path, get_or_build, is_switched_on
from spanloom.storage.files import read_json, write_lines
from spanloom.storage.stores import file_version, list_recursively, reject_credentials

log = logging.getLogger(__name__)


def cached_download(url: str, info: dict[str, Any]) -> Path:
    """Return a cached copy of a file. It is downloaded again when `info`, from `list_remote_files`, shows a change."""
    entry = get_or_build(
        "copies", [url, file_version(info)], lambda folder: {"name": download_file(url, folder / "file").name}
    )
    return entry.folder / "file" / str(entry.metadata["name"])


def download_file(url: str, folder: Path) -> Path:
    """Download a file into `folder`, without caching it, and return its path."""
    folder.mkdir(exist_ok=True)
    with _open_filesystem(url) as (filesystem, path):
        local_path = folder / path.rpartition("/")[2].partition("?")[0]
        filesystem.get_file(path, str(local_path))
    return local_path


def list_remote_files(url: str) -> dict[str, dict[str, Any]]:
    """Map the URL of each file that `url` names, matches or contains to fsspec's metadata for it."""
    last_listing = cache_path("listings", reject_credentials(url))
    if is_switched_on("HF_HUB_OFFLINE") and last_listing.is_file():
        log.info("HF_HUB_OFFLINE is set, so the cached copy of %s is used.", url)
        return read_json(last_listing)
    with _open_filesystem(url) as (filesystem, path):
        filesystem.invalidate_cache()
        is_glob = "*" in path or "[" in path or ("?" in path and not url.startswith("http"))
        entries = filesystem.glob(path, detail=True) if is_glob else {path: filesystem.info(path)}
        if not is_glob and entries[path]["type"] == "directory":
            entries = list_recursively(filesystem, path)
    scheme = url.partition("://")[0]
    entries = {name if "://" in name else f"{scheme}://{name}": info for name, info in entries.items()}
    files = {file_url: info for file_url, info in entries.items() if info["type"] == "file"}
    if not files:
        raise InputError(f"No file matches {url}.")
    with FileLock(last_listing.with_suffix(".lock")):
        write_lines(last_listing, [json.dumps(files, default=str)])
    return files


@contextmanager
def _open_filesystem(url: str) -> Iterator[tuple[Any, str]]:
    """Yield the fsspec file system for `url` and the path within it. Any error in the block becomes an InputError."""
    import fsspec

    try:
        yield fsspec.core.url_to_fs(url)
    except FileNotFoundError:
        raise InputError(f"There is no file {url}.") from None
    except Exception as error:  # Each file system has its own errors, and one that is not installed raises ImportError.
        raise InputError(f"{url} can't be read ({error}). Run the same command to resume.") from None
