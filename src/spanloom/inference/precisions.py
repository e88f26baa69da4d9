"""The values of `--precision`, and how each one loads a model."""

from collections.abc import Callable
from dataclasses import replace

from spanloom.devices.hardware import Hardware
from spanloom.devices.settings import HardwareSettings
from spanloom.errors import InputError
from spanloom.evaluation.encoder_runner import Runner
from spanloom.sources.model_source import ModelSource

Loader = Callable[[ModelSource], Runner]


def _load_default(source: ModelSource) -> Runner:
    """Compute as scoring does: in fp32, except on an accelerator that has bf16."""
    return source.runner(Hardware.choose(HardwareSettings()))


def _load_fp32(source: ModelSource) -> Runner:
    return source.runner(Hardware.choose(HardwareSettings(precision="fp32")))


def _load_bf16(source: ModelSource) -> Runner:
    return source.runner(replace(Hardware.choose(HardwareSettings(precision="bf16")), cpu_decodes_in_fp32=False))


PRECISIONS: dict[str, Loader] = {"fp32": _load_fp32, "bf16": _load_bf16}


def find_loader(precision: str | None) -> Loader:
    if precision is not None and precision not in PRECISIONS:
        raise InputError(f"--precision can be {' or '.join(PRECISIONS)}, and is {precision!r}.")
    return PRECISIONS[precision] if precision else _load_default
