"""The table of export formats."""

import pkgutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spanloom.errors import InputError, suggest
from spanloom.models.tensor_files import SHARD_BYTES
from spanloom.runs.provenance import Provenance
from spanloom.sources.initial_model import InitialModel

# Each is a function of a folder and an `Export`. It is imported on first use, since it may need an optional package.
FORMATS = {"hf": "spanloom.exporters.huggingface:write", "adapter": "spanloom.exporters.adapter:write"}


@dataclass(frozen=True)
class Export:
    """A model, and what is known about how it was trained."""

    model: InitialModel
    provenance: Provenance
    scores: list[dict[str, Any]]  # as in results.json
    recipe: dict[str, Any]
    shard_bytes: int = SHARD_BYTES
    seed: int = 0  # for a head that the stored weights lack

    def write(self, folder: Path, format: str = "hf") -> None:
        pkgutil.resolve_name(FORMATS[format])(folder, self)


def check_format(format: str) -> None:
    if format not in FORMATS:
        raise InputError(f"--format can't be {format!r}. {suggest(format, FORMATS)}")
