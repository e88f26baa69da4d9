"""Compiles the C kernels for this processor on first use, caches the shared library, and calls into it."""

import ctypes
import logging
import os
import platform
import shutil
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from spanloom.storage.cache import get_or_build

log = logging.getLogger(__name__)
_SOURCE_FOLDER = Path(__file__).parent
_GCC_OPTIONS = ("-O2", "-fopenmp", "-fno-math-errno", "-fno-strict-aliasing", "-shared", "-fPIC")
TARGET = "-march=native"


def cpu_info(field: str) -> str:
    """Return a field of the first processor in /proc/cpuinfo, or "" if there is none, as outside Linux."""
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            name, _, value = line.partition(":")
            if name.strip() == field:
                return value.strip()
    return ""


def kernels_available() -> bool:
    return _library() is not None


def kernels_support(*tensors: Tensor | None, allow_bf16: bool = False) -> bool:
    """Return whether the kernels are usable, and the tensors are non-empty, on the CPU and in fp32 (or bf16)."""
    if torch.compiler.is_compiling():
        return False
    dtypes = (torch.float32, torch.bfloat16) if allow_bf16 else (torch.float32,)
    return all(x is None or (x.is_cpu and x.dtype in dtypes and x.numel()) for x in tensors) and kernels_available()


def call_kernel(name: str, *arguments: Tensor | int | float | None) -> None:
    """Call the C function `name` with torch's number of threads, followed by `arguments`."""
    getattr(_library(), name)(*map(_to_ctype, (torch.get_num_threads(), *arguments)))


def _to_ctype(value: Tensor | int | float | None) -> Any:
    if isinstance(value, Tensor):
        return ctypes.c_void_p(value.data_ptr())
    return ctypes.c_double(value) if isinstance(value, float) else ctypes.c_int64(value or 0)


def _library() -> ctypes.CDLL | None:
    return None if os.environ.get("SPANLOOM_KERNELS") == "0" else _load_library(TARGET)


@cache
def _load_library(target: str) -> ctypes.CDLL | None:
    # On Linux, torch has already loaded gcc's OpenMP runtime, so kernels built with gcc share torch's threads.
    compiler = shutil.which("gcc")
    if sys.platform != "linux" or platform.machine() != "x86_64" or not compiler:
        return None
    sources = {path.name: path.read_text() for path in sorted(_SOURCE_FOLDER.glob("*.[ch]"))}

    def build(folder: Path) -> dict[str, Any]:
        includes = "".join(f'#include "{name}"\n' for name in sources)
        command = [compiler, *_GCC_OPTIONS, target, f"-I{_SOURCE_FOLDER}", "-xc", "-", "-lm", f"-o{folder}/kernels.so"]
        subprocess.run(command, input=includes, text=True, capture_output=True, check=True)
        return {}

    try:
        key = [sources, target, cpu_info("model name"), cpu_info("flags"), platform.libc_ver()]
        return ctypes.CDLL(str(get_or_build("kernels", key, build).folder / "kernels.so"))
    except (OSError, subprocess.CalledProcessError) as error:
        output = str(getattr(error, "stderr", None) or error)
        reason = next((line for line in output.splitlines() if "error" in line), output.strip())
        log.info("The C kernels can't be built, so the slower torch code is used: %s", reason)
        return None
