"""Compiles the kernels for this processor, once, and calls them."""

import ctypes
import logging
import os
import platform
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from spanloom.storage.cache import cached

log = logging.getLogger(__name__)
_HERE = Path(__file__).parent
TARGET = "-march=native"


def cpu_info(field: str) -> str:
    """As Linux describes the first one. Empty elsewhere."""
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return ""
    return next(
        (value.strip() for name, _, value in (own.partition(":") for own in lines) if name.strip() == field), ""
    )


def kernels_available() -> bool:
    return _library() is not None


def kernels_support(*tensors: Tensor | None, allow_bf16: bool = False) -> bool:
    """Whether the kernels can work on these here and now. Some can also read bf16, which is `half`."""
    if torch.compiler.is_compiling():
        return False
    kinds = (torch.float32, torch.bfloat16) if allow_bf16 else (torch.float32,)
    return all(x is None or (x.is_cpu and x.dtype in kinds and x.numel()) for x in tensors) and kernels_available()


def call_kernel(name: str, *arguments: Tensor | int | float | None) -> None:
    """A tensor is passed as the address of its first element, an int as 64 bits, and a float as a double."""
    getattr(_library(), name)(*map(_passed, (torch.get_num_threads(), *arguments)))


def _passed(value: Tensor | int | float | None) -> Any:
    if isinstance(value, Tensor):
        return ctypes.c_void_p(value.data_ptr())
    return ctypes.c_double(value) if isinstance(value, float) else ctypes.c_int64(value or 0)


def _library() -> ctypes.CDLL | None:
    return None if os.environ.get("SPANLOOM_KERNELS") == "0" else _loaded(TARGET)


@cache
def _loaded(target: str) -> ctypes.CDLL | None:
    # gcc's OpenMP is the one that torch has loaded on Linux, so the two share their threads.
    if sys.platform != "linux" or platform.machine() != "x86_64" or not (compiler := shutil.which("gcc")):
        return None
    sources = {path.name: path.read_text() for path in sorted(_HERE.glob("*.[ch]"))}
    options = [
        "-O2",
        target,
        "-fopenmp",
        "-fno-math-errno",
        "-fno-strict-aliasing",
        "-shared",
        "-fPIC",
        f"-I{_HERE}",
        "-xc",
        "-",
        "-lm",
    ]

    def build(folder: Path) -> dict[str, Any]:
        whole = "".join(f'#include "{name}"\n' for name in sources)
        command = [compiler, *options, "-o", str(folder / "kernels.so")]
        subprocess.run(command, input=whole, text=True, capture_output=True, check=True)
        return {}

    try:
        key = [sources, target, cpu_info("model name"), cpu_info("flags"), platform.libc_ver()]
        return ctypes.CDLL(str(cached("kernels", key, build).folder / "kernels.so"))
    except (OSError, subprocess.CalledProcessError) as error:
        said = str(getattr(error, "stderr", None) or error)
        reason = next((line for line in said.splitlines() if "error" in line), said.strip())
        log.info("The slower plain code is used, since the kernels can't be built: %s", reason)
        return None
