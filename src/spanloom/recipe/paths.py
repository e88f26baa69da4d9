"""Resolves the paths in a recipe against the recipe's folder, and those in overrides against the current folder."""

import os
from pathlib import Path
from typing import Any

from spanloom.metrics.catalogue import is_custom_metric
from spanloom.metrics.custom import IMPORT_PATH
from spanloom.recipe.document import Keys, map_strings
from spanloom.recipe.keys import find_key
from spanloom.recipe.moved_inputs import explain_missing, find_moved
from spanloom.settings import PathKind
from spanloom.storage.files import expand_user
from spanloom.storage.stores import is_rclone, is_url, reject_credentials
from spanloom.tasks.prompt import parse_fraction


class RelativePath(str):
    """A value that may be a path relative to `base`. It is made absolute after its variables are substituted."""

    base: Path
    kind: PathKind

    def absolute(self, text: str) -> str:
        """Return `text`, this value after substitution, as an absolute path. URLs, hub names and shares stay as is."""
        if self.kind == "metric":
            return self._absolute_metric(text)
        if is_url(text) or (self.kind == "store" and (is_rclone(text) or text.startswith(":"))):
            return reject_credentials(text)
        if self.kind == "data" and parse_fraction(text) is not None:
            return text
        path = self._join(text)
        if self.kind == "data":
            path = find_moved(path, self.base)
        exists = os.path.exists(path)  # noqa: PTH110  (Unlike Path.exists, it never raises.)
        if not exists and "\\" in text:  # The recipe was written on Windows.
            return self.absolute(text.replace("\\", "/"))
        is_hub_name = self.kind == "model" and not exists and not text.startswith((".", "~"))
        return text if is_hub_name else path

    def _absolute_metric(self, text: str) -> str:
        """Name a custom metric's module by its file if it is under `base`, so that the run finds it from anywhere."""
        match = IMPORT_PATH.fullmatch(text)
        if not match or not is_custom_metric(text):
            return text
        is_file_name = match["module"].endswith(".py")
        file = self._join(match["module"] if is_file_name else f"{match['module'].replace('.', '/')}.py")
        file = find_moved(file, self.base)
        return f"{file}:{match['function']}" if is_file_name or os.path.exists(file) else text  # noqa: PTH110

    def _join(self, text: str) -> str:
        return os.path.normpath(self.base / (text if "\0" in text else expand_user(text)))


def explain_lost_input(values: Any, key: str) -> str | None:
    """If `key` names a file that a stored run no longer finds, return a message that says how to name it anew."""
    for part in key.split("."):
        values = values.get(part) if isinstance(values, dict) else None
    items = dict(enumerate(values)) if isinstance(values, list) else values
    paths = {f"{key}.{name}": item for name, item in items.items()} if isinstance(items, dict) else {key: values}
    for path_key, path in paths.items():
        is_data = isinstance(path, RelativePath) and path.kind == "data"
        if is_data and (problem := explain_missing(path_key, path.absolute(str(path)), path.base)):
            return problem
    return None


def anchor_paths(value: Any, parent: Keys, base: Path) -> Any:
    """Return the value of the key `parent`, with every path in it marked as relative to the folder `base`."""

    def anchor(keys: Keys, text: str) -> str:
        if keys[:1] == ("sweep",):  # A sweep holds recipe keys, which may be dotted.
            keys = tuple(".".join(keys[3:] if keys[1:2] == ("variants",) else keys[1:]).split("."))
            keys = keys[1:] if keys[:1] == ("sweep",) else keys  # a variant's own sweep
        kind = find_key(keys).path
        if not kind or isinstance(text, RelativePath):
            return text
        path = RelativePath(text)
        path.base = base
        path.kind = kind
        return path

    return map_strings(anchor, value, parent)
