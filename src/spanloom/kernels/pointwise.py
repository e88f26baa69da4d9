"""Activations with dropout, RMS norm, the loss's softmax and Adafactor's sums, each fused into one pass over memory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from spanloom.kernels.library import call_kernel
from spanloom.kernels.signatures import partial_sums_shape

ACTIVATIONS = ("identity", "relu", "gelu-tanh", "silu")  # in the order of the enum in pointwise.c


class _Activate(torch.autograd.Function):
    """Computes `dropout(activation(x) * gate) + residual`, in the dtype of `residual` if there is one.

    The dropout rate is `threshold` / 65,536.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gate: Tensor | None, residual: Tensor | None, activation: str, seed: int, threshold: int
    ) -> Tensor:
        x = x.contiguous()
        gate, residual = (None if tensor is None else tensor.contiguous() for tensor in (gate, residual))
        output = torch.empty_like(x if residual is None else residual)
        is_bf16 = (tensor.dtype == torch.bfloat16 for tensor in (x, output))
        ctx.arguments = x.numel(), ACTIVATIONS.index(activation), seed, threshold, *is_bf16
        ctx.dtype = x.dtype
        ctx.save_for_backward(None if activation == "identity" and gate is None else x, gate)
        call_kernel("activation_forward", *ctx.arguments, x, gate, residual, output)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, gate = ctx.saved_tensors
        grad_x = grad_output.new_empty(grad_output.shape, dtype=ctx.dtype)
        grad_gate = None if gate is None else torch.empty_like(gate)
        call_kernel("activation_backward", *ctx.arguments, x, gate, grad_output.contiguous(), grad_x, grad_gate)
        return grad_x, grad_gate, grad_output if ctx.needs_input_grad[2] else None, None, None, None


class _RmsNorm(torch.autograd.Function):
    """Normalizes each row of `x` [tokens, width] to an RMS of 1, and multiplies it by `weight` [width]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        x = x.contiguous()
        weight = weight.contiguous()
        scales = x.new_empty(len(x))
        output = torch.empty_like(x)
        call_kernel("rms_norm_forward", *x.shape, float(epsilon), x, weight, scales, output)
        ctx.save_for_backward(x, weight, scales)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scales = ctx.saved_tensors
        grad_x = torch.empty_like(x)
        grad_weight = _new_partial_sums(x)
        call_kernel("rms_norm_backward", *x.shape, x, weight, scales, grad_output.contiguous(), grad_x, grad_weight)
        return grad_x, grad_weight.sum(0), None


activate: Callable[..., Tensor] = _Activate.apply
rms_norm: Callable[..., Tensor] = _RmsNorm.apply


def weighted_softmax(logits: Tensor, weights: Tensor, z_loss: float) -> Tensor:
    """Overwrite `logits` with `softmax(logits) * weights * (1 + 2 * z_loss * log_z)`, and return `log_z`.

    `logits` is contiguous and [tokens, vocabulary]. `weights` and `log_z`, the logsumexp, are [tokens, 1].
    """
    log_z = logits.new_empty(len(logits), 1)
    call_kernel("weighted_softmax", *logits.shape, float(z_loss), weights.contiguous(), logits, log_z)
    return log_z


@dataclass
class GradientSquares:
    """Adafactor's operations on a contiguous `gradient` [rows, columns] and its squares, which are never stored."""

    gradient: Tensor

    def sums(self) -> tuple[Tensor, Tensor]:
        """Return the sum of the squares in each row, and in each column."""
        row_sums = self.gradient.new_empty(len(self.gradient))
        column_sums = _new_partial_sums(self.gradient)
        call_kernel("sum_squares", *self.gradient.shape, self.gradient, None, row_sums, column_sums)
        return row_sums, column_sums.sum(0)

    def matvec(self, vector: Tensor) -> Tensor:
        """Return `squares @ vector`."""
        row_sums = self.gradient.new_empty(len(self.gradient))
        call_kernel("sum_squares", *self.gradient.shape, self.gradient, vector, row_sums, None)
        return row_sums

    def apply_update(self, parameter: Tensor, row_scales: Tensor, column_scales: Tensor) -> None:
        """Subtract the gradient, scaled by row and by column, from the contiguous `parameter` in place."""
        call_kernel("subtract_scaled", *parameter.shape, parameter, self.gradient, row_scales, column_scales)


def _new_partial_sums(x: Tensor) -> Tensor:
    return x.new_zeros(partial_sums_shape(*x.shape))
