"""Chooses the device, the precision and whether to compile, from the recipe and from what the machine supports."""

import ctypes
import importlib.util
import logging
import os
import platform
import shutil
import sys
import sysconfig
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from spanloom.devices.cpu_precision import faster_cpu_precision
from spanloom.devices.group import SINGLE_PROCESS, Group
from spanloom.devices.settings import HardwareSettings
from spanloom.errors import SettingError
from spanloom.kernels.library import cpu_info, kernels_available

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Hardware:
    """Where and how this process computes."""

    device: torch.device
    precision: str  # of the arithmetic; weights and optimizer state are always fp32
    compile: bool
    group: Group = SINGLE_PROCESS
    is_static: bool = False  # whether shapes must be static, in evaluation too, because each new one is compiled
    cpu_inference_precision: str = "fp32"  # not that of training, so that scores are the same on all CPUs
    uses_autocast: bool = True  # for bf16. A model whose matrices are packed in bf16 does its own rounding.

    @classmethod
    def choose(cls, settings: HardwareSettings, group: Group = SINGLE_PROCESS) -> "Hardware":
        """Resolve the automatic settings for this machine, and configure torch and the allocator to match."""
        kind = device_kind(settings)
        device = _select_device(kind, group)
        if kind == "cpu":
            _tune_cpu_memory()
        precision = _fastest_precision(kind) if settings.precision == "auto" else settings.precision
        if precision == "bf16" and kind in ("cpu", "cuda") and not _has_native_bf16(kind):
            log.warning("This processor only emulates bf16, which is several times slower than fp32.")
        if kind == "tpu" and settings.compile is False:
            raise SettingError("hardware.compile", "a TPU needs static shapes, which only the compiled path has.")
        should_compile = settings.compile
        if should_compile is None:
            should_compile = kind == "tpu" or (kind == "cuda" and _gpu_can_compile())
        if kind == "cuda":
            torch.set_float32_matmul_precision("highest" if precision == "fp32" else "high")
        return cls(device, precision, should_compile, group, is_static=kind == "tpu")

    @property
    def inference_precision(self) -> str:
        return self.cpu_inference_precision if self.device.type == "cpu" else self.precision

    def autocast(self, decoding: bool = False) -> AbstractContextManager[Any]:
        precision = self.inference_precision if decoding else self.precision
        if precision != "bf16" or not self.uses_autocast:
            return torch.autocast("cpu", enabled=False)  # This also overrides a caller's autocast.
        # Training does not cache casts: it uses each weight once, and a CUDA graph must not hold on to a cast weight.
        return torch.autocast(self.device.type, torch.bfloat16, cache_enabled=decoding)

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize()

    @property
    def total_memory(self) -> int:
        """This process's total memory in bytes. Free memory would make derived settings vary between starts."""
        if self.device.type == "cuda":
            return int(torch.cuda.get_device_properties(self.device).total_memory)
        if self.device.type == "mps":
            return torch.mps.recommended_max_memory()
        if self.device.type != "cpu":
            return torch.accelerator.get_memory_info()[1]
        total: int = min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *_cgroup_memory_limits()])
        return total // self.group.ranks.local_size

    def describe(self) -> dict[str, Any]:
        """Return everything that must match for a result to be reproduced bit for bit."""
        return {
            "device": self.device.type,
            "processor": _processor_name(self.device),
            "threads": torch.get_num_threads(),
            "processes": self.group.size,
            "precision": self.precision,
            "compile": self.compile,
            "kernels": self.device.type == "cpu" and kernels_available(),
            "torch": str(torch.__version__),
        }


def device_kind(settings: HardwareSettings) -> str:
    """Return "cpu", "cuda", "mps" or "tpu". Once installed, torch-tpu registers itself as torch's accelerator."""
    accelerator = None if settings.device == "cpu" else torch.accelerator.current_accelerator(check_available=True)
    kind = accelerator.type if accelerator and accelerator.type in ("cuda", "mps", "tpu") else "cpu"
    if settings.device not in ("auto", kind):
        hint = "Install torch-tpu; torch_xla is not supported."
        if settings.device != "tpu":
            hint = "Check the driver, and that this build of torch supports it."
        problem = f"torch finds no {settings.device.upper()} device here. {hint} Or set hardware.device=cpu."
        raise SettingError("hardware.device", problem)
    return kind


def _select_device(kind: str, group: Group) -> torch.device:
    if kind != "cuda" or group.size == 1:
        return torch.device(kind)
    # If this rank sees only one GPU, the launcher has already assigned that GPU to it.
    index = group.ranks.local_rank if torch.accelerator.device_count() > 1 else 0
    torch.accelerator.set_device_index(index)
    return torch.device(kind, index)


def _processor_name(device: torch.device) -> str:
    if device.type != "cpu":
        return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()
    name = cpu_info("model name") or platform.processor() or platform.machine()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def _fastest_precision(kind: str) -> str:
    if not _has_native_bf16(kind):
        return "fp32"
    return faster_cpu_precision() if kind == "cpu" else "bf16"


def _has_native_bf16(kind: str) -> bool:
    if kind == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    if kind == "cpu":
        return bool({"amx_bf16", "avx512_bf16"} & set(cpu_info("flags").split()))
    return kind == "tpu"


def _gpu_can_compile() -> bool:
    """Return whether Triton can work, and log what it lacks. It builds its launcher as a C extension of Python."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    header = Path(sysconfig.get_path("include"), "Python.h")
    requirements = {
        "Triton": importlib.util.find_spec("triton") is not None,
        "a Volta GPU or newer": torch.cuda.get_device_capability()[0] >= 7,
        f"the C compiler {' or '.join(compilers)}": any(map(shutil.which, compilers)),
        f"{header} (from a package such as python3-dev)": header.is_file(),
    }
    if missing := [name for name, is_met in requirements.items() if not is_met]:
        log.info("The model is not compiled, which is slower. Compiling needs %s.", " and ".join(missing))
    return not missing


def _cgroup_memory_limits() -> list[int]:
    """Return the memory limits of this process's cgroup (a container or a cluster job) and of its ancestors."""
    limits = []
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, cgroup = line.split(":", 2)
            if filename := {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller):  # cgroup v2 and v1
                for folder in (Path(cgroup), *Path(cgroup).parents):
                    with suppress(OSError, ValueError):
                        limits.append(int(Path(f"/sys/fs/cgroup/{controller}/{folder}/{filename}").read_text()))
    return limits


def return_large_blocks() -> None:
    """Let glibc return large tensors to the system as they are freed, which trades some speed for memory.

    Its heap reuses them badly among long-lived ones: with recomputed activations, gigabytes of it would be gaps.
    """
    if sys.platform == "linux" and platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(-4, 65536)  # M_MMAP_MAX in malloc.h, at its default
        mallopt(-3, 8 * 2**20)  # M_MMAP_THRESHOLD


def return_free_memory() -> None:
    """Have glibc return the gaps in its heap to the system. Over a long stream of batches they slowly add up."""
    if sys.platform == "linux" and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _tune_cpu_memory() -> None:
    # Stop glibc from returning large blocks to the system, since they would be faulted in again on every step.
    if sys.platform == "linux" and platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(-4, 0)  # M_MMAP_MAX in malloc.h
        mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD
        # Huge pages mean fewer page faults and TLB misses. torch reads this when it makes its first tensor.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # oneDNN caches a bf16 kernel per shape. Our shapes recur only within a micro-batch, and old kernels cost gigabytes.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "1")  # torch's cache in front of oneDNN's
