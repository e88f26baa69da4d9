"""Lists and downloads the input files at a URL, which may name a file, a folder or a glob."""

import errno
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from spanloom.errors import InputError
from spanloom.storage.cache import cache_path, get_or_build
from spanloom.storage.files import atomic_file, read_json, write_lines
from spanloom.storage.offline import prefers_cache, require_fetchable
from spanloom.storage.outages import OutageError, http_status, is_outage
from spanloom.storage.stores import file_version, list_matches, list_recursively, reject_credentials

log = logging.getLogger(__name__)


def cached_download(url: str, info: dict[str, Any]) -> Path:
    """Return a cached copy of a file. It is downloaded again when `info`, from `list_remote_files`, shows a change."""
    if not file_version(info):  # A change would not show, so the file is downloaded each time.
        path = cache_path("copies", [url, None]) / _file_name(url)
        if not (prefers_cache(url) and path.is_file()):
            with atomic_file(path) as partial:
                _download(url, partial)
        return path
    entry = get_or_build(
        "copies", [url, file_version(info)], lambda folder: {"name": download_file(url, folder / "file").name}
    )
    return entry.folder / "file" / str(entry.metadata["name"])


def download_file(url: str, folder: Path) -> Path:
    """Download a file into `folder`, without caching it, and return its path."""
    folder.mkdir(exist_ok=True)
    path = folder / _file_name(url)
    _download(url, path)
    return path


def list_remote_files(url: str) -> dict[str, dict[str, Any]]:
    """Map the URL of each file that `url` names, matches or contains to fsspec's metadata for it."""
    last_listing = cache_path("listings", reject_credentials(url))
    if prefers_cache(url) and last_listing.is_file():
        log.info("Offline mode is on, so the cached copy of %s is used.", url)
        return read_json(last_listing)
    with _open_filesystem(url) as (filesystem, path):
        filesystem.invalidate_cache()
        is_glob = "*" in path or "[" in path or ("?" in path and not url.startswith("http"))
        entries = list_matches(filesystem, path) if is_glob else {path: filesystem.info(path)}
        if not is_glob and entries[path]["type"] == "directory":
            entries = list_recursively(filesystem, path)
    scheme = url.partition("://")[0]
    entries = {name if "://" in name else f"{scheme}://{name}": info for name, info in entries.items()}
    files = {file_url: info for file_url, info in entries.items() if info["type"] == "file"}
    if not files:
        raise InputError(f"No file matches {url}.")
    write_lines(last_listing, [json.dumps(files, default=str)])
    return files


def _file_name(url: str) -> str:
    return url.rpartition("/")[2].partition("?")[0]


def _download(url: str, local_path: Path) -> None:
    with _open_filesystem(url) as (filesystem, path):
        filesystem.get_file(path, str(local_path))


@contextmanager
def _open_filesystem(url: str) -> Iterator[tuple[Any, str]]:
    """Yield the fsspec file system for `url` and the path within it. Errors become OutageError or InputError."""
    import fsspec

    require_fetchable(url)
    try:
        filesystem, path = fsspec.core.url_to_fs(url)
    except (ImportError, ValueError) as error:  # The client is not installed, or the scheme is unknown.
        raise InputError(f"{url} can't be read ({error}).") from None
    except Exception as error:  # Some clients connect at once.
        raise _explain(error, url) from None
    try:
        yield filesystem, path
    except Exception as error:  # Each file system has its own errors.
        raise _explain(error, url) from None


def _explain(error: Exception, url: str) -> Exception:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return error  # The local disk is full.
    status = http_status(error)
    reason = f"the server answers {status}" if status else str(error.__cause__ or error) or type(error).__name__
    if is_outage(error):
        return OutageError(f"{url} can't be read ({reason})")
    if isinstance(error, FileNotFoundError) and status in (None, 404, 410):
        return InputError(f"There is no file {url}.")
    return InputError(f"{url} can't be read ({reason}). Check the address, and that you may read it.")
