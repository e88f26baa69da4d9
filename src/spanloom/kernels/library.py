"""Compiles the C kernels for this processor on first use, caches the shared library, and calls into it."""

import ctypes
import logging
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spanloom.kernels.signatures import SIGNATURES
from spanloom.kernels.structures import LayerWeights
from spanloom.storage.cache import get_or_build

log = logging.getLogger(__name__)
_SOURCE_FOLDER = Path(__file__).parent
_GCC_OPTIONS = ("-O2", "-fopenmp", "-fno-math-errno", "-fno-strict-aliasing", "-shared", "-fPIC")
TARGET = "-march=native"
_NO_MEMORY = 1  # must equal NO_MEMORY in vectors.h
_NUMBER_TYPES = {int: ctypes.c_int64, float: ctypes.c_double}


class _Kernel(NamedTuple):
    function: Callable[..., int]
    check: Callable[..., None]
    tensor_positions: list[tuple[int, bool]]  # where each tensor is among the arguments, and whether it may be None


def cpu_info(field: str) -> str:
    """Return a field of the first processor in /proc/cpuinfo, or "" if there is none, as outside Linux."""
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            name, _, value = line.partition(":")
            if name.strip() == field:
                return value.strip()
    return ""


def kernels_available() -> bool:
    return _kernels() is not None


def kernels_support(*tensors: Tensor | None, allow_bf16: bool = False) -> bool:
    """Return whether the kernels are usable, and the tensors are non-empty, on the CPU and in fp32 (or bf16)."""
    if torch.compiler.is_compiling():
        return False
    dtypes = (torch.float32, torch.bfloat16) if allow_bf16 else (torch.float32,)
    return all(x is None or (x.is_cpu and x.dtype in dtypes and x.numel()) for x in tensors) and kernels_available()


def call_kernel(name: str, *arguments: Tensor | LayerWeights | int | float | None) -> None:
    """Check `arguments` against signatures.py, and call the C function `name` with torch's threads and them."""
    kernels = _load_kernels(TARGET)
    assert kernels is not None, "The caller must ask `kernels_support` first."
    function, check, tensor_positions = kernels[name]
    values: list[Any] = list(arguments)
    try:
        check(*arguments)
        for position, is_optional in tensor_positions:
            if values[position] is not None:
                values[position] = values[position].data_ptr()
            elif not is_optional:
                raise ValueError(f"argument {position} must be a tensor, not None")
    except ValueError as error:
        raise ValueError(f"The kernel {name}: {error}.") from None
    status = function(torch.get_num_threads(), *values)
    if status == _NO_MEMORY:
        raise torch.OutOfMemoryError(f"The kernel {name} ran out of memory.")
    if status:
        raise ValueError(f"The kernel {name}: an index points outside its tensor.")


def panel_columns() -> int:
    """Return the width of a panel of packed weights, which follows from that of the processor's vectors."""
    library = _load_library(TARGET)
    assert library is not None, "The caller must ask `kernels_support` first."
    return ctypes.c_int64.in_dll(library, "panel_columns").value


def _kernels() -> dict[str, _Kernel] | None:
    return None if os.environ.get("SPANLOOM_KERNELS") == "0" else _load_kernels(TARGET)


@cache
def _load_kernels(target: str) -> dict[str, _Kernel] | None:
    library = _load_library(target)
    return None if library is None else {name: _bind(library[name], check) for name, check in SIGNATURES.items()}


def _bind(function: Any, check: Callable[..., None]) -> _Kernel:
    """Give a C function the types with which `check` is annotated."""
    types = [annotation for name, annotation in check.__annotations__.items() if name != "return"]
    function.argtypes = [_NUMBER_TYPES.get(annotation, ctypes.c_void_p) for annotation in (int, *types)]
    tensor_positions = [(index, kind is not Tensor) for index, kind in enumerate(types) if kind not in _NUMBER_TYPES]
    return _Kernel(function, check, tensor_positions)


@cache
def _load_library(target: str) -> ctypes.CDLL | None:
    # On Linux, torch has already loaded gcc's OpenMP runtime, so kernels built with gcc share torch's threads.
    compiler = shutil.which("gcc")
    if sys.platform != "linux" or platform.machine() != "x86_64":
        return None
    if not compiler:
        _report_slower_path("gcc is not installed")
        return None
    sources = {path.name: path.read_text() for path in sorted(_SOURCE_FOLDER.glob("*.[ch]"))}
    options = (*_GCC_OPTIONS, "-DAMX_PERMITTED") if _request_amx() else _GCC_OPTIONS

    def build(folder: Path) -> dict[str, Any]:
        includes = "".join(f'#include "{name}"\n' for name in sources)
        command = [compiler, *options, target, f"-I{_SOURCE_FOLDER}", "-xc", "-", "-lm", f"-o{folder}/kernels.so"]
        subprocess.run(command, input=includes, text=True, capture_output=True, check=True)
        return {}

    try:
        key = [sources, options, target, cpu_info("model name"), cpu_info("flags"), platform.libc_ver()]
        return ctypes.CDLL(str(get_or_build("kernels", key, build).folder / "kernels.so"))
    except (OSError, subprocess.CalledProcessError) as error:
        output = str(getattr(error, "stderr", None) or error)
        reason = next((line for line in output.splitlines() if "error" in line), output.strip())
        _report_slower_path(reason)
        return None


def _request_amx() -> bool:
    """Ask Linux to let this process use the tile registers of Intel's AMX, and return whether it may."""
    sys_arch_prctl, arch_req_xcomp_perm, xfeature_xtiledata = 158, 0x1023, 18
    return bool(ctypes.CDLL(None).syscall(sys_arch_prctl, arch_req_xcomp_perm, xfeature_xtiledata) == 0)


def _report_slower_path(reason: str) -> None:
    cost = "On a CPU, classifying then takes about 1.5 times as long, training a little longer, and int8 gains nothing"
    log.info("The C kernels can't be built (%s), so plain torch is used. %s.", reason, cost)
