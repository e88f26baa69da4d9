"""Atomic writes of files and folders: each happens completely or not at all, even if the machine crashes."""

import errno
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from spanloom.errors import InputError
from spanloom.storage.temporary_names import BACKUP_SUFFIX, delete, discard, recover_path, temporary_path


def expand_user(name: str | os.PathLike[str]) -> Path:
    """Expand `~` to the home folder. Unlike `Path.expanduser`, this accepts a file name such as `~$book.xlsx`."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        raise InputError(f"{path} is missing.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise InputError(f"{path} should hold a JSON object.")
    return document


def write_json(path: Path, document: object) -> None:
    write_lines(path, [json.dumps(document, indent=2, ensure_ascii=False, allow_nan=False)])


def json_line(document: object) -> str:
    """Serialize to one line of JSON. Unicode's line separators are escaped, because some readers split on them."""
    line = json.dumps(document, ensure_ascii=False)
    return line.replace("\x85", "\\u0085").replace("\u2028", "\\u2028").replace("\u2029", "\\u2029")


def write_lines(path: Path, lines: Iterable[str]) -> None:
    with atomic_file(path) as partial, partial.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(line + "\n" for line in lines)


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield the path for a temporary file that replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    recover_path(path)
    partial = temporary_path(path)
    try:
        yield partial
        _commit(partial, path)
    finally:
        delete(partial)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a temporary folder that replaces `path` if the block succeeds.

    Replacing takes two renames. After a crash between them, the next writer of `path` puts the old folder back.
    """
    with _partial_folder(path) as partial:
        yield partial
        _sync_contents(partial)
        backup = temporary_path(path, BACKUP_SUFFIX)
        try:
            with suppress(FileNotFoundError):
                path.rename(backup)
            _commit(partial, path)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # Otherwise another writer's folder has won.
                raise
        finally:
            with suppress(OSError):
                if path.exists():
                    discard(backup)
                else:
                    backup.rename(path)


@contextmanager
def fill_folder(path: Path) -> Iterator[Path]:
    """Yield a temporary folder whose files go to the new or empty folder `path` if the block succeeds.

    A folder that exists is not replaced, because it may be a mount or the current folder.
    """
    is_new = not path.exists()
    with _partial_folder(path if is_new else path / "new") as partial:
        yield partial
        _sync_contents(partial)
        if is_new and not path.exists():
            _commit(partial, path)
            return
        moved = []
        try:
            for entry in sorted(partial.iterdir()):
                if (path / entry.name).exists():
                    raise InputError(f"Another process has written {path / entry.name}. Choose another --out.")
                moved.append(entry.rename(path / entry.name))
        except BaseException:
            for entry in moved:
                delete(entry)
            raise
        sync(path)


def sync(path: Path) -> None:
    """Flush a file or folder to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _partial_folder(path: Path) -> Iterator[Path]:
    recover_path(path)
    partial = temporary_path(path)
    partial.mkdir(parents=True)
    try:
        yield partial
    finally:
        delete(partial)


def _sync_contents(folder: Path) -> None:
    for entry in folder.rglob("*"):
        if not entry.is_symlink():
            sync(entry)


def _commit(partial: Path, path: Path) -> None:
    sync(partial)
    partial.replace(path)
    sync(path.parent)
