"""Which device and precision to use, found from the machine."""

import ctypes
import importlib.util
import logging
import os
import platform
import shutil
import sys
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from spanloom.devices.group import SINGLE_PROCESS, Group
from spanloom.devices.settings import HardwareSettings
from spanloom.errors import SettingError
from spanloom.kernels.library import cpu_info, kernels_available

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str  # of the arithmetic; weights and optimizer state are always fp32
    compile: bool
    group: Group = SINGLE_PROCESS
    is_static: bool = False  # each new shape costs a compilation, in evaluation too

    @classmethod
    def choose(cls, settings: HardwareSettings, group: Group = SINGLE_PROCESS) -> "Hardware":
        device = _device(kind := device_kind(settings), group)
        native = (kind == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)) or (
            kind == "cpu" and _cpu_has_bf16()
        )
        precision = settings.precision if settings.precision != "auto" else "bf16" if native else "fp32"
        if precision == "bf16" and not native and kind in ("cpu", "cuda"):
            log.warning("This processor only emulates bf16, which is several times slower than fp32.")
        if kind == "tpu" and settings.compile is False:
            raise SettingError("hardware.compile", "a TPU needs fixed shapes, which only the compiled path has.")
        usual = kind == "tpu" or (kind == "cuda" and _gpu_can_compile())
        if kind == "cuda":
            torch.set_float32_matmul_precision("highest" if precision == "fp32" else "high")
        if kind == "cpu":
            _keep_freed_memory()
            _bound_kernel_caches()
        return cls(device, precision, usual if settings.compile is None else settings.compile, group, kind == "tpu")

    def autocast(self, decoding: bool = False) -> AbstractContextManager[Any]:
        # A CPU always decodes in fp32, so that a score is the same on all of them.
        if self.precision != "bf16" or (decoding and self.device.type == "cpu"):
            return torch.autocast("cpu", enabled=False)  # also inside a caller's own
        # Training uses each weight once, and a CUDA graph must not hold on to a cast of it.
        return torch.autocast(self.device.type, torch.bfloat16, cache_enabled=decoding)

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize()

    @property
    def memory(self) -> int:
        """This process's total bytes, not free ones, so that what is derived from it is the same on every start."""
        if self.device.type == "cuda":
            return int(torch.cuda.get_device_properties(self.device).total_memory)
        if self.device.type != "cpu":
            return (
                torch.mps.recommended_max_memory()
                if self.device.type == "mps"
                else torch.accelerator.get_memory_info()[1]
            )
        total: int = min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *_control_group_limits()])
        return total // self.group.ranks.local_size

    def describe(self) -> dict[str, Any]:
        """Everything on which the last bit of a result depends."""
        kind = self.device.type
        name = (
            torch.cuda.get_device_name(self.device)
            if kind == "cuda"
            else _cpu_name()
            if kind == "cpu"
            else kind.upper()
        )
        return {
            "device": kind,
            "processor": name,
            "threads": torch.get_num_threads(),
            "processes": self.group.size,
            "precision": self.precision,
            "compile": self.compile,
            "kernels": kind == "cpu" and kernels_available(),
            "torch": str(torch.__version__),
        }


def device_kind(settings: HardwareSettings) -> str:
    """A backend such as torch-tpu registers itself as torch's accelerator once it is installed."""
    accelerator = None if settings.device == "cpu" else torch.accelerator.current_accelerator(check_available=True)
    kind = accelerator.type if accelerator and accelerator.type in ("cuda", "mps", "tpu") else "cpu"
    if settings.device not in ("auto", kind):
        advice = " Install torch-tpu; torch_xla is not supported." * (settings.device == "tpu")
        raise SettingError(
            "hardware.device", f"torch finds no {settings.device.upper()} device here.{advice} Use cpu or auto."
        )
    return kind


def _device(kind: str, group: Group) -> torch.device:
    """A process that sees one device only has been given its own."""
    if kind != "cuda" or group.size == 1:
        return torch.device(kind)
    index = group.ranks.local_rank if torch.accelerator.device_count() > 1 else 0
    torch.accelerator.set_device_index(index)
    return torch.device(kind, index)


def _cpu_name() -> str:
    name = cpu_info("model name") or platform.processor() or platform.machine()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def _cpu_has_bf16() -> bool:
    return bool({"amx_bf16", "avx512_bf16"} & set(cpu_info("flags").split()))


def _gpu_can_compile() -> bool:
    """Triton needs a Volta or newer, and a C compiler for its launcher."""
    has_compiler = any(shutil.which(name) for name in (os.environ.get("CC", "gcc"), "clang"))
    return (
        importlib.util.find_spec("triton") is not None and has_compiler and torch.cuda.get_device_capability()[0] >= 7
    )


def _control_group_limits() -> list[int]:
    """The memory limits of the container or cluster job that this process runs in, and of those around it."""
    limits = []
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            if name := {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller):
                for level in (Path(group), *Path(group).parents):
                    with suppress(OSError, ValueError):
                        limits.append(int(Path(f"/sys/fs/cgroup/{controller}/{level}/{name}").read_text()))
    return limits


def _keep_freed_memory() -> None:
    """Stop glibc from handing large blocks back to the system, which would fault them in again on every step."""
    if sys.platform == "linux" and platform.libc_ver()[0] == "glibc":
        trim_threshold, most_mappings = -1, -4  # from malloc.h
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(most_mappings, 0)
        mallopt(trim_threshold, 2**31 - 1)


def _bound_kernel_caches() -> None:
    """oneDNN keeps a bf16 kernel for each shape. Ours recur only within a micro-batch, and the rest cost gigabytes."""
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "1")  # torch's own cache in front of that one
