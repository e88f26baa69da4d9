"""Matrix multiplication that uses the C kernel where that is faster than torch's libraries, and torch elsewhere."""

from functools import cache
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from spanloom.kernels.library import call_kernel, cpu_info, kernels_support


@cache
def _is_blas_slow() -> bool:
    """torch multiplies fp32 with MKL, which does not use AVX-512 on AMD processors."""
    return cpu_info("vendor_id") == "AuthenticAMD" and "avx512f" in cpu_info("flags").split()


@cache
def has_bf16_instructions() -> bool:
    """Every processor with AMX also has AVX-512 BF16."""
    return "avx512_bf16" in cpu_info("flags").split()


def rounds_to_bf16(*tensors: Tensor | None) -> bool:
    """Return whether autocast is on, and the kernel does its work by rounding these fp32 tensors as it reads them."""
    return kernels_support(*tensors) and torch.is_autocast_enabled("cpu") and has_bf16_instructions()


def _should_use_kernel(*tensors: Tensor | None) -> bool:
    return kernels_support(*tensors) and not torch.is_autocast_enabled("cpu") and _is_blas_slow()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear` for `x` [tokens, features]. If it `rounds_to_bf16`, the result is in fp32."""
    is_bf16 = rounds_to_bf16(x, weight, bias)
    if is_bf16 or _should_use_kernel(x, weight, bias):
        return cast(Tensor, _Linear.apply(x, weight, bias, is_bf16))  # type: ignore[no-untyped-call]
    return F.linear(x, weight, bias)


def matmul(a: Tensor, b: Tensor, add_to: Tensor | None = None, is_bf16: bool = False) -> Tensor:
    """Return `a @ b`, or add it in place to the contiguous matrix `add_to` and return that. Not differentiable.

    `is_bf16` is what `rounds_to_bf16` said.
    """
    if is_bf16 or _should_use_kernel(a, b, add_to):
        return kernel_matmul(a, b, add_to=add_to, is_bf16=is_bf16)
    return a @ b if add_to is None else add_to.addmm_(a, b)


def kernel_matmul(
    a: Tensor, b: Tensor, bias: Tensor | None = None, add_to: Tensor | None = None, is_bf16: bool = False
) -> Tensor:
    """Return `a @ b + bias`, or else add `a @ b` to `add_to`, on the C kernel."""
    a = with_unit_stride(a)
    b = with_unit_stride(b)
    output = a.new_empty(len(a), b.shape[1]) if add_to is None else add_to
    operands = a, *a.stride(), b, *b.stride(), bias
    call_kernel("matmul", *output.shape, len(b), *operands, output, add_to is not None, is_bf16)
    return output


def with_unit_stride(x: Tensor) -> Tensor:
    """The kernels read a matrix in which either the rows or the columns are contiguous."""
    return x if 1 in x.stride()[-2:] else x.clone(memory_format=torch.contiguous_format)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, is_bf16: bool) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)  # Only the weight's gradient reads x.
        ctx.is_bf16 = is_bf16
        return kernel_matmul(x, weight.T, None if bias is None else bias.contiguous(), is_bf16=is_bf16)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad_x = matmul(grad_output, weight, is_bf16=ctx.is_bf16) if ctx.needs_input_grad[0] else None
        grad_weight = matmul(grad_output.T, x, is_bf16=ctx.is_bf16) if ctx.needs_input_grad[1] else None
        grad_bias = grad_output.sum(0) if ctx.needs_input_grad[2] else None
        return grad_x, grad_weight, grad_bias, None
