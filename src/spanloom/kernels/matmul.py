"""Products of matrices in fp32."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from spanloom.kernels.library import call, processor, takes

_WIDEST_PANEL = 64


@cache
def _is_blas_slow() -> bool:
    """torch multiplies with MKL, which leaves AVX-512 unused on AMD's processors."""
    return processor("vendor_id") == "AuthenticAMD" and "avx512f" in processor("flags").split()


def _is_own(*tensors: Tensor | None) -> bool:
    return takes(*tensors) and not torch.is_autocast_enabled("cpu") and _is_blas_slow()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `F.linear`, on [T, D]."""
    return _linear(x, weight, bias) if _is_own(x, weight, bias) else F.linear(x, weight, bias)


def product(a: Tensor, b: Tensor, onto: Tensor | None = None) -> Tensor:
    """`a @ b`, perhaps added `onto` a contiguous matrix in place. It has no gradient."""
    if not _is_own(a, b, onto):
        return a @ b if onto is None else onto.addmm_(a, b)
    a, b = (x if 1 in x.stride() else x.contiguous() for x in (a, b))
    result = a.new_empty(len(a), b.shape[1]) if onto is None else onto
    call("product", *result.shape, len(b), a, *a.stride(), b, *b.stride(), result, onto is not None)
    return result


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return product(x, weight.T, None if bias is None else bias.repeat(len(x), 1))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        return product(gradient, weight), product(gradient.T, x), gradient.sum(0) if ctx.needs_input_grad[2] else None


_linear: Callable[..., Tensor] = _Linear.apply


class Packed:
    """Matrices [count, depth, columns], copied into the order in which a product with few rows reads them."""

    def __init__(self, matrices: Tensor) -> None:
        self._count, self._depth, self._columns = matrices.shape
        self._panels = matrices.new_empty(self._count, self._depth, -(-self._columns // _WIDEST_PANEL) * _WIDEST_PANEL)
        call("pack", *matrices.shape, matrices, *matrices.stride(), self._panels)

    def __call__(self, x: Tensor, onto: Tensor | None = None) -> Tensor:
        """[N, count * depth] -> [N, count * columns], perhaps added `onto` that in place. Both are contiguous."""
        result = x.new_empty(len(x), self._count * self._columns) if onto is None else onto
        shape = len(x), self._count, self._columns, self._depth
        call("packed_product", *shape, x, self._panels, result, onto is not None)
        return result
