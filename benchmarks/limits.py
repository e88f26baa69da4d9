"""Measures the best matmul rate that any library reaches on this machine. No model can be faster than that."""

import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from spanloom.kernels.library import kernels_available
from spanloom.kernels.matmul import kernel_matmul
from spanloom.kernels.packed import Fp32Matrix


def time_call(function: Callable[[], object], device: str) -> float:
    synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None
    synchronize()
    start = time.perf_counter()
    function()
    synchronize()
    return time.perf_counter() - start


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` through oneDNN, where torch would call MKL for fp32."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def matmul_rates(device: str, precision: str) -> dict[str, float]:
    """Return the FLOP/s of each library on a large product."""
    size = 8192 if device == "cuda" else 1536
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    a, b, out = (torch.randn(size, size, device=device).to(dtype) for _ in range(3))
    products: dict[str, Callable[[], object]] = {"torch.mm": lambda: torch.mm(a, b, out=out)}
    if device == "cpu" and precision == "fp32":
        products["NumPy"] = lambda: a.numpy() @ b.numpy()
        if torch.backends.mkldnn.is_available():
            products["oneDNN"] = lambda: onednn_linear(a, b)
        if kernels_available():
            products["Spanloom, packed"] = partial(Fp32Matrix(b), a)
    if device == "cpu" and kernels_available():
        products["Spanloom"] = partial(kernel_matmul, a.float(), b.float(), is_bf16=precision == "bf16")
    rates = {}
    for name, product in products.items():
        rates[name] = 2 * size**3 / min(time_call(product, device) for _ in range(2))
        time.sleep(0.2)  # A library's idle threads spin for a while, which would slow the next one.
    return rates
