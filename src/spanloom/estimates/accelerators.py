"""The table of accelerators, with their peak rates, memory and prices, and the names by which users choose one."""

import os
import re
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import ValidationError

from spanloom.errors import InputError, suggest
from spanloom.recipe.document import read_document
from spanloom.settings import Count, NonNegative, Positive, Settings, first_validation_error
from spanloom.storage.files import expand_user

_NAME_PATTERNS = r"(?P<chip>.+)", r"(?P<count>\d{1,5})\s*[x×]\s*(?P<chip>.+)", r"(?P<chip>.+)[-:](?P<count>\d{1,5})"


class Chip(Settings):
    """An entry of accelerators.yaml, or of a user's file."""

    kind: Literal["cuda", "tpu", "cpu"] = "cuda"
    tflops: Positive  # the peak rate at `precision`
    precision: Literal["fp32", "bf16"] = "bf16"
    fp32_tflops: Positive | None = None  # without TF32, which `precision: fp32` turns off
    memory: Positive  # GiB
    per_chip: Count = 1  # how many of the cores that a TPU's name counts make one chip
    price: NonNegative | None = None  # per hour
    source: str = "your own table"
    date: str = ""

    def at_precision(self, precision: str) -> "Chip":
        """Return the entry with the peak rate that applies under this `hardware.precision`."""
        if precision != "fp32" or self.precision == "fp32":
            return self
        if self.fp32_tflops is None:
            hint = "Leave hardware.precision out, or give `fp32_tflops` with --accelerators FILE."
            raise InputError(f"The table has no peak in fp32 for this chip. {hint}")
        return self.model_copy(update={"tflops": self.fp32_tflops, "precision": "fp32"})


class Machine(NamedTuple):
    name: str  # as the user wrote it
    chip: Chip
    devices: int


def chips(user_file: str | os.PathLike[str] | None = None) -> dict[str, Chip]:
    """Return the table by chip name. `user_file` may add chips, and change keys of the built-in ones."""
    entries = read_document(Path(__file__).with_suffix(".yaml")).values
    changes = read_document(expand_user(user_file)).values if user_file else {}
    for name, keys in changes.items():
        if not isinstance(keys, dict):
            raise InputError(f"{user_file}: {name} should hold keys, as in {{tflops: 312, memory: 80, price: 2.5}}.")
        name = next((known for known in entries if known.casefold() == name.casefold()), name)
        entries[name] = entries.get(name, {}) | {"source": str(user_file), "date": ""} | keys
    table = {}
    for name, keys in entries.items():
        try:
            table[name] = Chip(**keys)
        except ValidationError as error:
            raise InputError(f"{user_file}: {name}: {first_validation_error(error)}") from None
    return table


def find_machine(name: str, table: dict[str, Chip]) -> Machine:
    """Parse a name such as H100, 8xH100, H100:8, v3-8 or tpu-v5litepod-4."""
    by_folded_name = {key.casefold(): chip for key, chip in table.items()}
    text = name.strip().casefold().removeprefix("tpu-").replace("v5litepod", "v5e")
    for pattern in _NAME_PATTERNS:
        match = re.fullmatch(pattern, text)
        if match and (chip := by_folded_name.get(match["chip"])):
            count = int(match.groupdict().get("count", 1))
            is_tpu_slice = text.startswith(match["chip"] + "-")  # Such a name counts cores, not chips.
            if count and (chip.kind == "tpu" or not is_tpu_slice):
                return Machine(name, chip, max(1, count // chip.per_chip) if is_tpu_slice else count)
    raise InputError(
        f"There is no hardware {name!r}. Name a chip, as in H100, 8xH100 or v3-8. The chips are {', '.join(table)}; "
        f"--accelerators FILE adds others. {suggest(text, table, 0)}".strip()
    )


def find_chip(processor: str, table: dict[str, Chip]) -> Chip | None:
    """Return the entry for a device name as its driver reports it, such as `NVIDIA H100 80GB HBM3`."""
    words = set(re.split(r"[\s-]+", processor.casefold()))
    return next((chip for name, chip in table.items() if set(name.casefold().split("-")) <= words), None)
