"""Matrix multiplication that uses the fp32 C kernel where that is faster than torch's BLAS, and torch elsewhere."""

from functools import cache
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from spanloom.kernels.library import call_kernel, cpu_info, kernels_support
from spanloom.kernels.signatures import panels_shape


@cache
def _is_blas_slow() -> bool:
    """torch multiplies with MKL, which does not use AVX-512 on AMD processors."""
    return cpu_info("vendor_id") == "AuthenticAMD" and "avx512f" in cpu_info("flags").split()


def _should_use_kernel(*tensors: Tensor | None) -> bool:
    return kernels_support(*tensors) and not torch.is_autocast_enabled("cpu") and _is_blas_slow()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear` for `x` [tokens, features]."""
    apply = _Linear.apply if _should_use_kernel(x, weight, bias) else F.linear
    return cast(Tensor, apply(x, weight, bias))


def matmul(a: Tensor, b: Tensor, add_to: Tensor | None = None) -> Tensor:
    """Return `a @ b`, or add it in place to the contiguous matrix `add_to` and return that. Not differentiable."""
    if not _should_use_kernel(a, b, add_to):
        return a @ b if add_to is None else add_to.addmm_(a, b)
    a = _with_unit_stride(a)
    b = _with_unit_stride(b)
    output = a.new_empty(len(a), b.shape[1]) if add_to is None else add_to
    call_kernel("matmul", *output.shape, len(b), a, *a.stride(), b, *b.stride(), output, add_to is not None)
    return output


def _with_unit_stride(x: Tensor) -> Tensor:
    """The kernels read a matrix in which either the rows or the columns are contiguous."""
    return x if 1 in x.stride()[-2:] else x.clone(memory_format=torch.contiguous_format)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)  # Only the weight's gradient reads x.
        return matmul(x, weight.T, None if bias is None else bias.repeat(len(x), 1))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad_x = matmul(grad_output, weight) if ctx.needs_input_grad[0] else None
        grad_weight = matmul(grad_output.T, x) if ctx.needs_input_grad[1] else None
        grad_bias = grad_output.sum(0) if ctx.needs_input_grad[2] else None
        return grad_x, grad_weight, grad_bias


class PackedMatrices:
    """A copy of matrices [count, depth, columns], laid out for fast multiplication with few rows, as in decoding."""

    def __init__(self, matrices: Tensor) -> None:
        self._count, self._depth, self._columns = matrices.shape
        self._panels = matrices.new_empty(panels_shape(*matrices.shape))
        matrices = _with_unit_stride(matrices)
        call_kernel("pack_matrices", *matrices.shape, matrices, *matrices.stride(), self._panels)

    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        """Map contiguous `x` [rows, count * depth] to [rows, count * columns]. `add_to` works as in `matmul`."""
        output = x.new_empty(len(x), self._count * self._columns) if add_to is None else add_to
        sizes = len(x), self._count, self._columns, self._depth
        call_kernel("packed_matmul", *sizes, x, self._panels, output, add_to is not None)
        return output
