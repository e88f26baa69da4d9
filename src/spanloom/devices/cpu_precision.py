"""Finds out whether training is faster in bf16 or in fp32 on a CPU that has both. That differs by maker and library."""

import time
from functools import cache

import torch

from spanloom.kernels.library import cpu_info, kernels_available
from spanloom.kernels.matmul import linear
from spanloom.storage.cache import get_or_build
from spanloom.version import __version__

_MIN_GAIN = 1.2  # in the matmuls, for which bf16's coarser rounding is worth it
_WIDTH = 768
_TOKEN_COUNTS = 400, 431, 467, 509  # They differ, as ragged batches do, because oneDNN compiles for each shape.


@cache
def faster_cpu_precision() -> str:
    """Time both once for each kind of machine, and cache the answer, so that all of its runs compute alike."""
    key = [cpu_info("model name"), cpu_info("flags"), str(torch.__version__), __version__, kernels_available()]
    seconds = get_or_build("precision", key, lambda _: time_precisions()).metadata
    return "bf16" if seconds["fp32"] >= _MIN_GAIN * seconds["bf16"] else "fp32"


def time_precisions() -> dict[str, float]:
    """Return the fewest seconds for each token that a linear layer's forward and backward passes take."""
    seconds: dict[str, list[float]] = {"fp32": [], "bf16": []}
    with torch.inference_mode(False), torch.enable_grad():
        weight = torch.full((2 * _WIDTH, _WIDTH), 0.01, requires_grad=True)
        for tokens in _TOKEN_COUNTS:
            for precision, timings in seconds.items():
                x = torch.ones(tokens, _WIDTH, requires_grad=True)
                start = time.perf_counter()
                with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16", cache_enabled=False):
                    output = linear(x, weight)
                output.backward(torch.ones_like(output))
                timings.append((time.perf_counter() - start) / tokens)
    return {precision: min(timings) for precision, timings in seconds.items()}
