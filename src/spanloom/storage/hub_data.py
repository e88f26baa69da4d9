"""Finds and downloads the data files that an hf:// URL names on the Hugging Face hub."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from spanloom.errors import InputError
from spanloom.storage.cache import cache_path
from spanloom.storage.download import DownloadError
from spanloom.storage.files import read_json, write_json
from spanloom.storage.offline import is_offline
from spanloom.storage.outages import OutageError, http_status, is_transient_status

log = logging.getLogger(__name__)
_HUB_URL = re.compile(r"hf://(datasets/)?([\w.-]+/[\w.-]+)(?:@(refs/(?:convert|pr)/\w+|[^/]+))?/(.+)")


class HubFile(NamedTuple):
    name: str  # the path within its repository
    url: str
    sha256: str | None


class HubPath(NamedTuple):
    """A parsed `hf://datasets/OWNER/NAME[@REVISION]/FILE`, where FILE may be a glob."""

    repo_type: str  # "dataset" or "model"
    repository: str
    revision: str | None
    pattern: str

    @classmethod
    def parse(cls, url: str) -> "HubPath":
        if match := _HUB_URL.fullmatch(url):
            is_dataset, repository, revision, pattern = match.groups()
            if ".." not in pattern.split("/") and not repository.startswith("datasets/"):
                return cls("dataset" if is_dataset else "model", repository, revision and unquote(revision), pattern)
        raise InputError(f"{url} is not a file on the hub. Write hf://datasets/OWNER/NAME/FILE, or a glob.")

    def list_files(self) -> list[HubFile]:
        """Ask the hub for the files that match, and return them sorted by name."""
        from huggingface_hub import HfApi, hf_hub_url
        from huggingface_hub.hf_api import RepoFile

        if is_offline():
            raise DownloadError("downloads are switched off")
        folder = re.split(r"[*?\[]", self.pattern)[0].rpartition("/")[0]  # the deepest one without a wildcard
        is_recursive = "**" in self.pattern or "/" in self.pattern.removeprefix(folder).lstrip("/")
        options: dict[str, Any] = {"repo_type": self.repo_type, "revision": self.revision}
        with self._translate_errors():
            entries = list(HfApi().list_repo_tree(self.repository, folder or None, recursive=is_recursive, **options))
        files = [
            HubFile(file.path, hf_hub_url(self.repository, file.path, **options), file.lfs.sha256 if file.lfs else None)
            for file in entries
            if isinstance(file, RepoFile) and self._matches(file.path)
        ]
        if not files:
            raise DownloadError(f"{self.repository} on the hub has no file {self.pattern}")
        return sorted(files)

    def download(self, names: list[str]) -> list[Path]:
        """Return the files' paths in the hub's cache, after downloading any missing ones with the user's token."""
        from huggingface_hub import hf_hub_download

        fetch = partial(hf_hub_download, repo_type=self.repo_type, revision=self.revision)
        with self._translate_errors():
            return [Path(fetch(self.repository, name, local_files_only=is_offline())) for name in names]

    def _matches(self, name: str) -> bool:
        from fsspec.utils import glob_translate

        # As in a local glob, a `**` that is only part of a name means `*`.
        return re.match(glob_translate(re.sub(r"(?<=[^/*])\*\*+|\*\*+(?=[^/*])", "*", self.pattern)), name) is not None

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except Exception as error:  # The error for a broken connection depends on the library's version.
            is_uncached = isinstance(error, errors.LocalEntryNotFoundError)
            if is_uncached and is_offline():
                raise DownloadError(f"{self.pattern} is not in the cache, and downloads are switched off") from None
            if isinstance(error, errors.EntryNotFoundError) and not is_uncached:
                raise DownloadError(f"{self.repository} on the hub has no file {self.pattern}") from None
            if isinstance(error, errors.HFValidationError):
                raise DownloadError(f"{self.repository} is not the name of a repository") from None
            if not (status := http_status(error)):
                raise OutageError(f"the hub can't be reached ({error.__cause__ or error})") from None
            message = f"the hub answers {status} for {self.repository}"
            if is_transient_status(status):
                raise OutageError(message) from None
            raise DownloadError(f"{message} (check the name; for private or gated data, run `hf auth login`)") from None


def hub_files(url: str) -> list[Path]:
    """Download the files that an hf:// URL names. If the hub is unreachable, return those that it named last time."""
    hub_path = HubPath.parse(url)
    last_listing = cache_path("listings", url).with_suffix(".json")
    try:
        try:
            names = [file.name for file in hub_path.list_files()]
        except (DownloadError, OutageError) as error:
            if not last_listing.is_file():
                raise
            if not is_offline():
                log.warning("Using the cached copy of %s: %s.", url, error.args[0])
            names = read_json(last_listing)["names"]
        paths = hub_path.download(names)
    except DownloadError as error:
        raise InputError(f"{url} can't be downloaded: {error}.") from None
    except OutageError as error:
        raise OutageError(f"{url} can't be downloaded: {error.problem}") from None
    write_json(last_listing, {"names": names})
    return paths
