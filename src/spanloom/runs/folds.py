"""A run's folds/ folder: the run of the fold that is training, and the predictions of the folds that have finished.

Each version of the recipe and the data has its own subfolder, so that the folds of two versions are never mixed.
"""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from spanloom.errors import InputError
from spanloom.runs.folder import RunFolder
from spanloom.storage.files import read_json, write_lines
from spanloom.storage.temporary_names import discard
from spanloom.tasks.fold_settings import Fold

_VERSION_LENGTH = 12
_VERSION = "[0-9a-f]" * _VERSION_LENGTH  # a glob


def discard_unfinished_folds(run: RunFolder) -> None:
    """Delete the weights of folds that will not be resumed, since the recipe no longer has `folds`."""
    for path in filter(Path.is_dir, list(run.folds.glob(f"{_VERSION}/*"))):
        discard(path)


class FoldFiles:
    def __init__(self, run: RunFolder, fingerprint: str) -> None:
        self._folder = run.folds / fingerprint[:_VERSION_LENGTH]

    def run_folder(self, fold: Fold) -> RunFolder:
        return RunFolder(self._folder / f"{fold.repeat}-{fold.number}")

    def read(self, fold: Fold) -> dict[str, Any] | None:
        """Return a finished fold's result, or None if it has not finished or its file is damaged."""
        with suppress(InputError):
            return read_json(self._result_path(fold)) or None
        return None

    def write(self, fold: Fold, result: dict[str, Any]) -> None:
        """Commit a fold's result, and delete its run with all its weights."""
        write_lines(self._result_path(fold), [json.dumps(result, ensure_ascii=False)])
        discard(self.run_folder(fold).path)

    def keep_only(self, folds: Iterable[Fold]) -> None:
        """Delete all but the results of these folds, such as those of other versions of the recipe."""
        kept = {self._folder, *map(self._result_path, folds)}
        for path in {*self._folder.parent.glob(_VERSION), *self._folder.iterdir()} - kept:
            discard(path)

    def _result_path(self, fold: Fold) -> Path:
        return self.run_folder(fold).path.with_suffix(".json")
