"""Remote folders, at a URL or on an rclone remote. File names are relative, and nothing relies on renaming."""

import hashlib
import json
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from spanloom.errors import InputError, SpanloomError
from spanloom.storage.outages import is_outage

_RCLONE_REMOTE = re.compile(r"[\w. +@-]{2,}:(?!//)")
_SECRET = re.compile(r"://[^/@\s]*:[^/@\s]*@|[?&,][\w-]*(?:token|signature|sig|secret|key|pass)[\w-]*=", re.IGNORECASE)
_PIP_EXTRAS = {"s3": "s3", "gs": "gcs", "gcs": "gcs", "http": "http", "https": "http"}  # by URL scheme
_VERSION_KEYS = ("ETag", "md5Hash", "crc32c", "generation", "mtime", "Last-Modified", "Content-MD5", "Digest")


class StoreError(SpanloomError):
    """A store was unreachable or refused a request. A retry may succeed."""

    is_outage = True  # False for a refusal that will not pass, such as one for lack of permission


def is_url(name: object) -> bool:
    return isinstance(name, str) and "://" in name


def is_rclone(name: str) -> bool:
    return _RCLONE_REMOTE.match(name) is not None and not is_url(name)


def reject_credentials(url: str) -> str:
    """Return `url`, or raise if it holds a secret. The error does not quote it."""
    if _SECRET.search(url):
        raise InputError(
            "An address holds a password, key or signature, which would leak into logs and recipes. Pass "
            "credentials through the environment or the client's configuration."
        )
    return url


def open_store(address: str) -> "Bucket | Rclone":
    return Rclone(address) if is_rclone(address) else Bucket(address)


def join_address(address: str, *names: str) -> str:
    """Append path components to a URL, a local path or an rclone remote."""
    prefix = address if address.endswith(":") else f"{address.rstrip('/')}/"
    return prefix + "/".join(names)


class Bucket:
    """A folder at any URL that fsspec can open, or on the local disk. A failed request raises StoreError."""

    def __init__(self, url: str) -> None:
        import fsspec

        self.url = reject_credentials(url).rstrip("/")
        try:
            self._filesystem, root = fsspec.core.url_to_fs(self.url)
        except (ImportError, ValueError) as error:
            extra = _PIP_EXTRAS.get(url.partition("://")[0])
            problem = f"this needs more packages: pip install 'spanloom[{extra}]'" if extra else error
            raise InputError(f"{url}: {problem}") from None
        self._root = root.rstrip("/")

    def listing(self) -> dict[str, str]:
        """Map each file's name to a version string that changes whenever its content does."""
        versions = {}
        with self._translate_errors(), suppress(FileNotFoundError):
            self._filesystem.invalidate_cache()
            for path, info in list_recursively(self._filesystem, self._root).items():
                name = path.removeprefix(f"{self._root}/")
                if name != path and info["type"] == "file" and _is_safe_name(name):
                    versions[name] = file_version(info)
        return versions

    def put(self, path: Path, name: str) -> None:
        with self._translate_errors():
            self._filesystem.put_file(str(path), self._writable_path(name))

    def get(self, name: str, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with self._translate_errors():
            self._filesystem.get_file(f"{self._root}/{name}", str(path))

    def sha256(self, name: str) -> str:
        """Read a file back from the store, and return its hash."""
        digest = hashlib.sha256()
        with self._translate_errors():
            self._filesystem.invalidate_cache()
            with self._filesystem.open(f"{self._root}/{name}", "rb") as file:
                while block := file.read(2**23):
                    digest.update(block)
        return digest.hexdigest()

    def read_json(self, name: str) -> dict[str, Any]:
        """Read a small JSON object. A missing or half-written file gives an empty dict."""
        with self._translate_errors(), suppress(FileNotFoundError):
            content = self._filesystem.cat_file(f"{self._root}/{name}")
            with suppress(ValueError, TypeError):  # This must not cover the read: some clients raise ValueError too.
                return dict(json.loads(content))
        return {}

    def write_json(self, name: str, document: dict[str, Any]) -> None:
        with self._translate_errors():
            self._filesystem.pipe_file(self._writable_path(name), json.dumps(document).encode())

    def remove(self, name: str) -> None:
        with self._translate_errors(), suppress(FileNotFoundError):
            self._filesystem.rm_file(f"{self._root}/{name}")

    def _writable_path(self, name: str) -> str:
        path = f"{self._root}/{name}"
        if _has_real_folders(self._filesystem):
            self._filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
        return path

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each client has its own exception types.
            failure = StoreError(f"{self.url}: {str(error).strip() or type(error).__name__}")
            failure.is_outage = is_outage(error)
            raise failure from None


class Rclone:
    """A folder on an rclone remote. It has the methods of `Bucket` that archiving needs."""

    def __init__(self, address: str) -> None:
        if not (program := shutil.which("rclone")):
            raise InputError(f"{address} is an rclone remote, but rclone is not installed.")
        self.url = reject_credentials(address)
        self._program = program

    def listing(self) -> dict[str, str]:
        files = json.loads(self._run(["lsjson", "--recursive", "--files-only"], self.url) or "[]")
        return {file["Path"]: f"{file['Size']} {file['ModTime']}" for file in files if _is_safe_name(file["Path"])}

    def put(self, path: Path, name: str) -> None:
        self._run(["copyto", "--ignore-times"], str(path.absolute()), join_address(self.url, name))

    def get(self, name: str, path: Path) -> None:
        self._run(["copyto", "--ignore-times"], join_address(self.url, name), str(path.absolute()))

    def sha256(self, name: str) -> str:
        return self._run(["hashsum", "--download"], "sha256", join_address(self.url, name)).partition(" ")[0]

    def _run(self, subcommand: list[str], *arguments: str) -> str:
        command = [self._program, *subcommand, "--retries=1", "--", *arguments]
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
        if result.returncode == 3 and subcommand[0] == "lsjson":  # The folder does not exist yet.
            return ""
        if result.returncode:
            last_line = result.stderr.strip().rpartition("\n")[2]
            raise StoreError(f"{self.url}: {last_line or 'rclone failed'}")
        return result.stdout


def list_recursively(filesystem: Any, root: str) -> dict[str, dict[str, Any]]:
    """Map each path under `root` to its metadata. Unlike fsspec's `find`, raise if a folder can't be listed."""
    if "http" in filesystem.protocol:
        return _with_headers(filesystem, filesystem.find(root, detail=True, on_error="raise"))
    if not _has_real_folders(filesystem):
        return dict(filesystem.find(root, detail=True))
    found: dict[str, dict[str, Any]] = {}
    with suppress(FileNotFoundError):  # A folder that has just been deleted is not an error.
        for info in sorted(filesystem.ls(root, detail=True), key=lambda info: info["name"]):
            found |= list_recursively(filesystem, info["name"]) if info["type"] == "directory" else {info["name"]: info}
    return found


def list_matches(filesystem: Any, pattern: str) -> dict[str, dict[str, Any]]:
    """Map each path that matches a glob to its metadata."""
    if "http" in filesystem.protocol:
        return _with_headers(filesystem, filesystem.glob(pattern, detail=True, on_error="raise"))
    return dict(filesystem.glob(pattern, detail=True))


def _with_headers(filesystem: Any, links: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Add each file's version to the links of a web server's index page, which says nothing about them."""
    for url, info in links.items():
        if info["type"] == "file":
            links[url] = info | {key: value for key, value in filesystem.info(url).items() if key in _VERSION_KEYS}
    return links


def _has_real_folders(filesystem: Any) -> bool:
    return "file" in filesystem.protocol or "sftp" in filesystem.protocol


def file_version(info: dict[str, Any]) -> str:
    """Reduce fsspec's metadata for a file to a string that changes whenever the file does, or to "" if none would."""
    if info.keys().isdisjoint(_VERSION_KEYS):
        return ""
    return " ".join(str(info[key]) for key in ("size", *_VERSION_KEYS) if key in info)


def _is_safe_name(name: str) -> bool:
    """Return whether a name from a store, which can be any text, stays inside the folder that it is copied to."""
    return all(part not in ("", ".", "..") for part in name.split("/"))
