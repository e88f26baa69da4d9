"""The table of export formats."""

import importlib.util
import pkgutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from spanloom.devices.hardware import Hardware
from spanloom.devices.memory import check_weights_fit
from spanloom.errors import InputError, suggest
from spanloom.models.model import Model
from spanloom.models.tensor_files import SHARD_BYTES
from spanloom.models.weights import model_from_tensors
from spanloom.runs.provenance import Provenance
from spanloom.sources.initial_model import InitialModel

# Each is a function of a folder and an `Export`. It is imported on first use, since it may need an optional package.
FORMATS = {
    "hf": "spanloom.exporters.huggingface:write",
    "adapter": "spanloom.exporters.adapter:write",
    "onnx": "spanloom.exporters.onnx.writer:write",
    "ctranslate2": "spanloom.exporters.ctranslate2.writer:write",
}
PRECISIONS = ("fp32", "int8")
CPU = Hardware(torch.device("cpu"), "fp32", compile=False)  # where models are converted and checked


class Runtime(NamedTuple):
    """The program that runs a format. Its exports are checked in it, and may be in int8."""

    open: str  # a function of the folder and the model's config, which returns a runtime of `runtimes.py`
    packages: tuple[str, ...]  # those of the extra that is named after the format, with the runtime's own first


RUNTIMES = {
    "onnx": Runtime("spanloom.exporters.onnx.runtime:open_folder", ("onnxruntime", "onnx", "onnxscript")),
    "ctranslate2": Runtime("spanloom.exporters.ctranslate2.runtime:open_folder", ("ctranslate2",)),
}


@dataclass(frozen=True)
class Export:
    """A model, and what is known about how it was trained."""

    model: InitialModel
    provenance: Provenance
    scores: list[dict[str, Any]]  # as in results.json
    recipe: dict[str, Any]
    shard_bytes: int = SHARD_BYTES
    seed: int = 0  # for a head that the stored weights lack
    precision: str = "fp32"

    def load(self) -> Model:
        """Return a new copy of the model, on the CPU and for inference."""
        config = self.model.config
        check_weights_fit(config, CPU)
        return model_from_tensors(config, self.model.tensors(self.seed), CPU.device).requires_grad_(False)

    def write(self, folder: Path, format: str = "hf") -> None:
        pkgutil.resolve_name(FORMATS[format])(folder, self)


def check_format(format: str, precision: str = "fp32") -> None:
    """Raise InputError unless the format exists, takes the precision, and has its packages installed."""
    if format not in FORMATS:
        raise InputError(f"--format can't be {format!r}. {suggest(format, FORMATS)}")
    if precision not in PRECISIONS:
        raise InputError(f"An export's --precision is {' or '.join(PRECISIONS)}, and can't be {precision!r}.")
    if format not in RUNTIMES:
        if precision != "fp32":
            raise InputError(f"--precision {precision} needs --format {' or '.join(RUNTIMES)}.")
    elif not all(map(importlib.util.find_spec, RUNTIMES[format].packages)):
        raise InputError(f"--format {format} needs more packages: pip install 'spanloom[{format}]'")
