"""Paths in a recipe belong to the place where they were written: the recipe's folder, or the current one."""

import os
from pathlib import Path
from typing import Any, Literal

from spanloom.metrics.catalogue import is_custom_metric
from spanloom.metrics.custom import IMPORT_PATH
from spanloom.recipe.document import Keys
from spanloom.storage.files import expand_user
from spanloom.storage.stores import is_rclone, is_url, reject_credentials
from spanloom.tasks.settings import SPLITS, parse_fraction

Kind = Literal["model", "data", "metric", "store"]


class RelativePath(str):
    """A value that may be a path. It is made absolute last, when its variables have been filled in."""

    base: Path
    kind: Kind

    def absolute(self, text: str) -> str:
        if self.kind == "metric":
            return self._function(text)
        if is_url(text) or (self.kind == "store" and (is_rclone(text) or text.startswith(":"))):
            return reject_credentials(text)
        if self.kind == "data" and parse_fraction(text) is not None:
            return text
        path = self._joined(text)
        if not os.path.exists(path) and "\\" in text:  # noqa: PTH110  (never raises)
            return self.absolute(text.replace("\\", "/"))  # Written on Windows.
        is_hub_name = self.kind == "model" and not os.path.exists(path) and not text.startswith((".", "~"))  # noqa: PTH110
        return text if is_hub_name else str(path)

    def _function(self, text: str) -> str:
        """A module that lies here is named by its file, so that the run finds it from anywhere."""
        if not (is_custom_metric(text) and (parts := IMPORT_PATH.fullmatch(text))):
            return text
        module = parts["module"]
        file = self._joined(module if module.endswith(".py") else f"{module.replace('.', '/')}.py")
        return f"{file}:{parts['function']}" if module.endswith(".py") or os.path.exists(file) else text  # noqa: PTH110

    def _joined(self, text: str) -> Path:
        return Path(os.path.normpath(self.base / (text if "\0" in text else expand_user(text))))


def anchor_paths(value: Any, keys: Keys, base: Path) -> Any:
    """`value`, which stands under `keys`, with each path in it tied to the folder `base`."""
    if isinstance(value, dict):
        return {key: anchor_paths(inner, (*keys, key), base) for key, inner in value.items()}
    if isinstance(value, list):
        return [anchor_paths(inner, keys, base) for inner in value]
    if not isinstance(value, str) or isinstance(value, RelativePath) or not (kind := _kind(keys)):
        return value
    marked = RelativePath(value)
    marked.base, marked.kind = base, kind
    return marked


def _kind(keys: Keys) -> Kind | None:
    if keys[:1] == ("sweep",):  # Its keys are the recipe's own, and may be dotted.
        keys = tuple(".".join(keys[3:] if keys[1:2] == ("variants",) else keys[1:]).split("."))
    if keys in (("model",), ("model", "from"), ("model", "tokenizer")):
        return "model"
    if keys == ("checkpoints", "archive", "to"):
        return "store"
    if keys == ("model", "config"):
        return "data"
    key = keys[2] if keys[:1] == ("tasks",) and len(keys) > 2 else None
    return "data" if key in (*SPLITS, "corpus") else "metric" if key == "metrics" else None
