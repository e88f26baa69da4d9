"""Products of matrices in fp32."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from spanloom.kernels.library import call_kernel, cpu_info, kernels_support

_WIDEST_PANEL = 64


@cache
def _is_blas_slow() -> bool:
    """torch multiplies with MKL, which leaves AVX-512 unused on AMD's processors."""
    return cpu_info("vendor_id") == "AuthenticAMD" and "avx512f" in cpu_info("flags").split()


def _is_own(*tensors: Tensor | None) -> bool:
    return kernels_support(*tensors) and not torch.is_autocast_enabled("cpu") and _is_blas_slow()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `F.linear`, on [T, D]."""
    return _linear(x, weight, bias) if _is_own(x, weight, bias) else F.linear(x, weight, bias)


def matmul(a: Tensor, b: Tensor, add_to: Tensor | None = None) -> Tensor:
    """`a @ b`, perhaps added `onto` a contiguous matrix in place. It has no gradient."""
    if not _is_own(a, b, add_to):
        return a @ b if add_to is None else add_to.addmm_(a, b)
    a, b = (x if 1 in x.stride() else x.contiguous() for x in (a, b))
    result = a.new_empty(len(a), b.shape[1]) if add_to is None else add_to
    call_kernel("product", *result.shape, len(b), a, *a.stride(), b, *b.stride(), result, add_to is not None)
    return result


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return matmul(x, weight.T, None if bias is None else bias.repeat(len(x), 1))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        return matmul(gradient, weight), matmul(gradient.T, x), gradient.sum(0) if ctx.needs_input_grad[2] else None


_linear: Callable[..., Tensor] = _Linear.apply


class PackedMatrices:
    """Matrices [count, depth, columns], copied into the order in which a product with few rows reads them."""

    def __init__(self, matrices: Tensor) -> None:
        self._count, self._depth, self._columns = matrices.shape
        self._panels = matrices.new_empty(self._count, self._depth, -(-self._columns // _WIDEST_PANEL) * _WIDEST_PANEL)
        call_kernel("pack", *matrices.shape, matrices, *matrices.stride(), self._panels)

    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        """[N, count * depth] -> [N, count * columns], perhaps added `onto` that in place. Both are contiguous."""
        result = x.new_empty(len(x), self._count * self._columns) if add_to is None else add_to
        shape = len(x), self._count, self._columns, self._depth
        call_kernel("packed_product", *shape, x, self._panels, result, add_to is not None)
        return result
