"""Resumable HTTP downloads, with retries, a progress bar and a checksum."""

import errno
import hashlib
import re
import time
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from spanloom.errors import InputError
from spanloom.progress import Progress
from spanloom.storage.manifest import file_hash
from spanloom.storage.outages import OutageError, is_transient_status
from spanloom.storage.temporary_names import PARTIAL_SUFFIX
from spanloom.version import __version__

WEB_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype html|html)", re.IGNORECASE)
_MAX_STALLS = 4  # consecutive failed attempts that bring no new bytes
_FIRST_PAUSE = 1.0  # seconds


class DownloadError(InputError):
    """A file could not be downloaded, for a reason that will not pass."""


def download(url: str, folder: Path, sha256: str | None, progress: Progress) -> Path:
    """Download `url` to a hidden file in `folder`, and return its path. An interrupted download is resumed."""
    path = folder / f".{hashlib.sha256(url.encode()).hexdigest()[:16]}{PARTIAL_SUFFIX}"
    version_file = path.with_suffix(f".version{PARTIAL_SUFFIX}")  # holds the server's ETag or Last-Modified header
    if not (sha256 and path.is_file() and file_hash(path) == sha256):
        _fetch_with_retries(url, path, version_file, bool(sha256), progress)
    version_file.unlink(missing_ok=True)
    with path.open("rb") as file:
        is_web_page = WEB_PAGE.match(file.read(256))
    if is_web_page or (sha256 and file_hash(path) != sha256):
        path.unlink()
        received = "a web page instead of the file" if is_web_page else "a file without the published checksum"
        raise DownloadError(f"{url} returned {received}")
    return path


def _fetch_with_retries(url: str, path: Path, version_file: Path, has_checksum: bool, progress: Progress) -> None:
    stalls = 0
    largest_size = 0
    while True:
        try:
            return _fetch_remainder(url, path, version_file, has_checksum, progress)
        except HTTPError as error:
            reason = f"answers {error.code}"
            if error.code != 416 and not is_transient_status(error.code):
                raise DownloadError(f"{url} {reason}") from None
            should_retry = True
            if error.code == 416:  # Range Not Satisfiable: the local bytes are not a prefix of the server's file.
                path.unlink(missing_ok=True)
        except (OSError, HTTPException) as error:
            if getattr(error, "filename", None) or getattr(error, "errno", None) == errno.ENOSPC:
                raise DownloadError(f"{path.parent} can't be written ({error})") from None
            reason = f"can't be reached ({getattr(error, 'reason', error)})"
            should_retry = path.exists()  # Retrying a host that has never answered would only delay the error.
        size = path.stat().st_size if path.exists() else 0
        stalls = 0 if size > largest_size else stalls + 1
        largest_size = max(size, largest_size)
        if not should_retry or stalls == _MAX_STALLS:
            raise OutageError(f"{url} {reason}")
        time.sleep(_FIRST_PAUSE * (2**stalls - 1))


def _fetch_remainder(url: str, path: Path, version_file: Path, has_checksum: bool, progress: Progress) -> None:
    headers = {"User-Agent": f"spanloom/{__version__}"}
    version = version_file.read_text() if version_file.is_file() else ""
    # Resuming needs a checksum or a version for the server to check. Otherwise it could join parts of two files.
    if path.is_file() and (version or has_checksum):
        headers["Range"] = f"bytes={path.stat().st_size}-"
        if version:
            headers["If-Range"] = version
    with urlopen(Request(url, headers=headers), timeout=30) as response:
        size = path.stat().st_size if response.status == 206 else 0
        length = response.headers.get("Content-Length")
        total = size + int(length) if length else 0
        path.parent.mkdir(parents=True, exist_ok=True)
        etag = response.headers.get("ETag", "W/")  # If-Range does not accept a weak ETag, which starts with W/.
        with path.open("ab" if size else "wb") as file:
            version_file.write_text(response.headers.get("Last-Modified", "") if etag.startswith("W/") else etag)
            with progress.bar(f"{url.rpartition('/')[2]}, kB", total // 1000, size // 1000) as update_bar:
                while block := response.read1(2**18):
                    size += file.write(block)
                    update_bar(size // 1000)
    if size < total:
        raise ConnectionError(f"it stopped after {size:,} of {total:,} bytes")
