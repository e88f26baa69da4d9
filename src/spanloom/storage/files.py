"""Atomic writes of files and folders: each happens completely or not at all, even if the machine crashes."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from spanloom.errors import InputError

PARTIAL_SUFFIX = ".partial"  # the suffix of a file or folder that is still being written, or is being deleted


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
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = _partial_path(path)
    try:
        with partial.open("w", encoding="utf-8", newline="\n") as file:
            file.writelines(line + "\n" for line in lines)
        _commit(partial, path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a temporary folder that replaces `path` if the block succeeds."""
    partial = _partial_path(path)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        for entry in partial.rglob("*"):
            if not entry.is_symlink():
                sync(entry)
        remove_folder(path)
        _commit(partial, path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def fill_folder(path: Path) -> Iterator[Path]:
    """Like `atomic_folder`, but move the files into `path` if it exists: it may be a mount or the current folder."""
    staged = _partial_path(path / "new") if path.exists() else path
    with atomic_folder(staged) as folder:
        yield folder
    if staged != path:
        for entry in list(staged.iterdir()):
            entry.rename(path / entry.name)
        staged.rmdir()


def remove_folder(path: Path) -> None:
    """Delete a folder if it exists. It is renamed first, so that a half-deleted one never has the real name."""
    if path.exists():
        trash = _partial_path(path.with_name(path.name + ".old"))
        shutil.rmtree(trash, ignore_errors=True)
        shutil.rmtree(path.rename(trash))


def remove_leftovers(folder: Path) -> None:
    """Delete the partial files that a killed process left behind. The caller must hold the folder's lock."""
    for entry in sorted(folder.rglob(f".*{PARTIAL_SUFFIX}"), reverse=True):
        if entry.is_dir():
            shutil.rmtree(entry)
        else:
            entry.unlink()


def sync(path: Path) -> None:
    """Flush a file or folder to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name}{PARTIAL_SUFFIX}")


def _commit(partial: Path, path: Path) -> None:
    sync(partial)
    partial.replace(path)
    sync(path.parent)
