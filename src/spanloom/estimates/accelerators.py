"""Hardware that is not at hand: its table, its names, and the share of its peak that training reaches."""

import os
import re
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import ValidationError

from spanloom.errors import InputError, suggest
from spanloom.models.config import ModelConfig
from spanloom.recipe.document import read_document
from spanloom.settings import Count, NonNegative, Positive, Settings, first_validation_error
from spanloom.storage.files import expand_user

_TABLE = Path(__file__).with_suffix(".yaml")
# A rule of thumb, chosen with the published runs in docs/planning.md in view. Narrow models and small batches
# leave a chip waiting for memory and for its host.
_BEST, _WIDTH_FOR_ALL, _TOKENS_FOR_HALF = 0.35, 3000, 4096


class Chip(Settings):
    kind: Literal["cuda", "tpu", "cpu"] = "cuda"
    tflops: Positive
    precision: Literal["fp32", "bf16"] = "bf16"
    fp32_tflops: Positive | None = None  # without TF32, which `precision: fp32` turns off
    memory: Positive  # GiB
    per_chip: Count = 1
    price: NonNegative | None = None
    source: str = "your own table"
    date: str = ""

    def held_to(self, precision: str) -> "Chip":
        """As a recipe with this `hardware.precision` finds it."""
        if precision != "fp32" or self.precision == "fp32":
            return self
        if self.fp32_tflops is None:
            raise InputError(
                "The table has no peak in fp32 for this chip. Leave hardware.precision out, or give `fp32_tflops` "
                "with --accelerators FILE."
            )
        return self.model_copy(update={"tflops": self.fp32_tflops, "precision": "fp32"})


class Machine(NamedTuple):
    name: str
    chip: Chip
    devices: int


def chips(own: str | os.PathLike[str] | None = None) -> dict[str, Chip]:
    """The user's `own` file adds chips, and changes keys of those that are there."""
    entries, table = read_document(_TABLE).values, {}
    document = read_document(expand_user(own)) if own else None
    for name, keys in document.values.items() if document else ():
        if not isinstance(keys, dict):
            raise InputError(f"{own}: {name} should hold keys, as in {{tflops: 312, memory: 80, price: 2.5}}.")
        known = next((other for other in entries if other.casefold() == name.casefold()), name)
        entries[known] = entries.get(known, {}) | {"source": str(own), "date": ""} | keys
    for name, keys in entries.items():
        try:
            table[name] = Chip(**keys)
        except ValidationError as error:
            raise InputError(f"{own}: {name}: {first_validation_error(error)}") from None
    return table


def find_machine(name: str, table: dict[str, Chip]) -> Machine:
    """Such as H100, 8xH100, H100:8, v3-8 or tpu-v5litepod-4."""
    folded = {key.casefold(): key for key in table}
    text = name.strip().casefold().removeprefix("tpu-").replace("v5litepod", "v5e")
    for pattern in (
        r"(?P<chip>.+)(?P<count>)",
        r"(?P<count>\d{1,5})\s*[x×]\s*(?P<chip>.+)",
        r"(?P<chip>.+)[-:](?P<count>\d{1,5})",
    ):
        if (parts := re.fullmatch(pattern, text)) and parts["chip"] in folded:
            chip, count = table[folded[parts["chip"]]], int(parts["count"] or 1)
            is_slice = text[len(parts["chip"]) :].startswith("-") and text.startswith(parts["chip"])
            if count and (chip.kind == "tpu" or not is_slice):
                return Machine(name, chip, max(1, count // chip.per_chip) if is_slice else count)
    raise InputError(
        f"There is no hardware {name!r}. Write a chip, as in H100, 8xH100 or v3-8. The chips are {', '.join(table)}; "
        f"--accelerators FILE adds others. {suggest(text, table, 0)}".strip()
    )


def chip_of(processor: str, table: dict[str, Chip]) -> Chip | None:
    """By the name that a run has recorded, such as `NVIDIA H100 80GB HBM3`."""
    words = set(re.split(r"[\s-]+", processor.casefold()))
    return next((chip for name, chip in table.items() if {*name.casefold().split("-")} <= words), None)


def usual_utilization(config: ModelConfig, tokens: float) -> float:
    """For a step that gives each device so many `tokens`."""
    return min(_BEST, config.shape.width / _WIDTH_FOR_ALL) * tokens / (tokens + _TOKENS_FOR_HALF)
