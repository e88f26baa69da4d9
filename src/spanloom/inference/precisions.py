"""The values of `--precision`, and how each one loads a model."""

from collections.abc import Callable
from dataclasses import replace

from spanloom.devices.hardware import Hardware
from spanloom.devices.settings import HardwareSettings
from spanloom.errors import InputError
from spanloom.evaluation.encoder_runner import Runner
from spanloom.models.packing import pack_in_bf16, pack_in_fp32, pack_in_int8, should_pack_in_bf16
from spanloom.sources.model_source import ModelSource

Loader = Callable[[ModelSource, HardwareSettings], Runner]


def _load_default(source: ModelSource, settings: HardwareSettings) -> Runner:
    """Compute as scoring does: in fp32, except on an accelerator that has bf16."""
    hardware = Hardware.choose(settings)
    runner = source.runner(hardware)
    if hardware.device.type == "cpu":
        pack_in_fp32(runner.model)
    return runner


def _load_fp32(source: ModelSource, settings: HardwareSettings) -> Runner:
    return _load_default(source, settings.model_copy(update={"precision": "fp32"}))


def _load_bf16(source: ModelSource, settings: HardwareSettings) -> Runner:
    hardware = Hardware.choose(settings.model_copy(update={"precision": "bf16"}))
    is_packed = hardware.device.type == "cpu" and should_pack_in_bf16()
    runner = source.runner(replace(hardware, cpu_inference_precision="bf16", uses_autocast=not is_packed))
    if is_packed:
        pack_in_bf16(runner.model)
    return runner


def _load_int8(source: ModelSource, settings: HardwareSettings) -> Runner:
    """int8 runs on the CPU, even where there is an accelerator."""
    hardware = Hardware.choose(settings.model_copy(update={"device": "cpu", "precision": "fp32"}))
    runner = source.runner(replace(hardware, cpu_inference_precision="int8"))
    pack_in_int8(runner.model)
    return runner


PRECISIONS: dict[str, Loader] = {"fp32": _load_fp32, "bf16": _load_bf16, "int8": _load_int8}


def find_loader(precision: str | None) -> Loader:
    if precision is not None and precision not in PRECISIONS:
        raise InputError(f"--precision can be one of {', '.join(PRECISIONS)}, and is {precision!r}.")
    return PRECISIONS[precision] if precision else _load_default
