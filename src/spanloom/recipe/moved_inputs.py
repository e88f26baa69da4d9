"""Finds a run's local inputs after the folder that holds both them and the run has been renamed or moved.

A stored recipe has absolute paths. So `inputs` in run.json gives each path's place relative to the run, and its hash.
"""

import glob
import logging
import os
import shlex
from functools import cache
from pathlib import Path
from typing import Any

from spanloom.metrics.custom import IMPORT_PATH
from spanloom.readers.rows import TableFormat
from spanloom.readers.xlsx import split_sheet
from spanloom.recipe.document import Keys, map_strings
from spanloom.recipe.keys import find_key
from spanloom.runs.folder import RunFolder, RunRecord
from spanloom.storage.manifest import MANIFEST, combined_hash, file_hash

log = logging.getLogger(__name__)


def describe_inputs(values: dict[str, Any], run: Path) -> dict[str, dict[str, str]]:
    """Return the entries of `inputs` for a resolved recipe's data files, corpora and custom metrics."""
    paths: set[str] = set()

    def collect(keys: Keys, text: str) -> str:
        kind = find_key(keys).path
        if kind == "data":
            paths.add(_without_sheet(text))
        elif kind == "metric" and (match := IMPORT_PATH.fullmatch(text)):
            paths.add(match["module"])
        return text

    map_strings(collect, values)
    return {
        path: {"relative": os.path.relpath(path, run), "sha256": _content_hash(files)}
        for path in sorted(paths)
        if Path(path).is_absolute() and (files := _files(path))
    }


def find_moved(name: str, recipe_folder: Path) -> str:
    """Return the new place of an input that has moved with the run in `recipe_folder`, or else `name` itself."""
    run = RunFolder(recipe_folder)
    path = _without_sheet(name)
    if not run.exists or not (entry := run.read_record().inputs.get(path)) or _files(path):
        return name
    moved = _beside(recipe_folder, entry)
    if not (files := _files(moved)) or _content_hash(files) != entry["sha256"]:
        return name
    _log_move(path, moved)
    return moved + name.removeprefix(path)


def with_recorded_paths(values: dict[str, Any], run: Path, record: RunRecord) -> Any:
    """Undo `find_moved` in a resolved recipe."""
    old_paths = {_beside(run, entry): path for path, entry in record.inputs.items()}

    def restore(keys: Keys, text: str) -> str:
        moved = next((moved for moved in old_paths if text.startswith(moved)), None)
        return old_paths[moved] + text.removeprefix(moved) if moved and find_key(keys).path else text

    return map_strings(restore, values)


def explain_missing(key: str, name: str, recipe_folder: Path) -> str | None:
    """If the run in `recipe_folder` has lost the input `name`, say which override gives it a new place."""
    run = RunFolder(recipe_folder)
    path = _without_sheet(name)
    if not (run.exists or run.is_evaluation) or not Path(path).is_absolute() or _files(path):
        return None
    problem = f"{path} is no longer there."
    entry = run.read_record().inputs.get(path) if run.exists else None
    if entry and _files(moved := _beside(recipe_folder, entry)):
        problem += f" {moved} is in its place beside the run, but has other content."
    elif guess := _guess_place(Path(path), recipe_folder):
        override = shlex.quote(f"{key}={guess}{name.removeprefix(path)}")
        return f"{problem} If it has moved with the run, add this to the command: {override}"
    return f"{problem} Add its new place to the command: {key}=PATH"


def _guess_place(path: Path, run: Path) -> Path | None:
    """Look for the end of `path` in the folders above a run that has not recorded its inputs."""
    folders = Path(os.path.normpath(run.absolute())).parents
    candidates = (folder.joinpath(*path.parts[start:]) for start in range(1, len(path.parts)) for folder in folders)
    return next(filter(os.path.exists, candidates), None)


def _beside(run: Path, entry: dict[str, str]) -> str:
    return os.path.normpath(run.absolute() / entry["relative"])


def _without_sheet(name: str) -> str:
    return split_sheet(name, TableFormat())[0]


def _files(pattern: str) -> list[Path]:
    """List the files that a path or a glob names. A corpus is represented by its manifest."""
    path = Path(pattern)
    if os.path.exists(path):  # noqa: PTH110  (Unlike Path.exists, it never raises.)
        return [file for file in (path, path / MANIFEST) if file.is_file()]
    base = next(filter(os.path.isdir, path.parents))
    matches = glob.glob(str(path.relative_to(base)), root_dir=base, recursive=True)  # noqa: PTH207
    return [base / match for match in sorted(matches) if (base / match).is_file()]


def _content_hash(files: list[Path]) -> str:
    return combined_hash(map(file_hash, files))


@cache
def _log_move(old: str, new: str) -> None:
    log.info("%s has moved with the run, and is read from %s.", old, new)
