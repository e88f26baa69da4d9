"""Writes that happen whole or not at all, even when the process or the machine dies."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from spanloom.errors import InputError

PARTIAL = ".partial"  # The ending of whatever is not committed yet, or is on its way out.


def expand_user(name: str | os.PathLike[str]) -> Path:
    """With the home folder for `~`. Unlike `Path.expanduser`, it takes `~$book.xlsx` for a file's name."""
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


def write_json_lines(path: Path, documents: Iterable[object]) -> None:
    write_lines(path, map(json_line, documents))


def json_line(document: object) -> str:
    """One line even for readers that also break lines at Unicode's separators."""
    line = json.dumps(document, ensure_ascii=False)
    return line.replace("\x85", "\\u0085").replace("\u2028", "\\u2028").replace("\u2029", "\\u2029")


def write_lines(path: Path, lines: Iterable[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = _partial(path)
    try:
        with partial.open("w", encoding="utf-8", newline="\n") as file:
            file.writelines(line + "\n" for line in lines)
        _commit(partial, path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A scratch folder that becomes `path` if the block succeeds, in place of whatever was there."""
    partial = _partial(path)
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
def filled_folder(path: Path) -> Iterator[Path]:
    """As `new_folder`, but an existing `path` is filled, not replaced: it may be a mount or the current folder."""
    staged = _partial(path / "new") if path.exists() else path
    with new_folder(staged) as folder:
        yield folder
    if staged != path:
        for entry in list(staged.iterdir()):
            entry.rename(path / entry.name)
        staged.rmdir()


def remove_folder(path: Path) -> None:
    """Rename first, so that half a folder is never found under the real name."""
    if path.exists():
        doomed = _partial(path.with_name(path.name + ".old"))
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(path.rename(doomed))


def remove_leftovers(folder: Path) -> None:
    """Delete what a killed process left uncommitted. Only the holder of the folder's lock may call this."""
    for entry in sorted(folder.rglob(f".*{PARTIAL}"), reverse=True):
        if entry.is_dir():
            shutil.rmtree(entry)
        else:
            entry.unlink()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}{PARTIAL}")


def _commit(partial: Path, path: Path) -> None:
    sync(partial)
    partial.replace(path)
    sync(path.parent)
