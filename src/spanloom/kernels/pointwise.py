"""Activations with dropout, RMS norms, the loss's softmax and Adafactor's sums, each in one pass over memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from spanloom.kernels.library import call_kernel

ACTIVATIONS = ("identity", "relu", "gelu-tanh", "silu")
_ROWS = 64  # to a part of a sum over rows, as in pointwise.c


class _Activate(torch.autograd.Function):
    """`dropout(activation(x) * gate) + rest`, in the type of `rest` if there is one."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gate: Tensor | None, rest: Tensor | None, activation: str, key: int, dropped: int
    ) -> Tensor:
        x, gate, rest = x.contiguous(), _contiguous(gate), _contiguous(rest)
        result, ctx.dtype = torch.empty_like(x if rest is None else rest), x.dtype
        is_half = (own.dtype == torch.bfloat16 for own in (x, result))
        ctx.shared = (x.numel(), ACTIVATIONS.index(activation), key, dropped, *is_half)
        ctx.save_for_backward(None if activation == "identity" and gate is None else x, gate)
        call_kernel("activate", *ctx.shared, x, gate, rest, result)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, gate = ctx.saved_tensors
        of_x, of_gate = (
            gradient.new_empty(gradient.shape, dtype=ctx.dtype),
            None if gate is None else torch.empty_like(gate),
        )
        call_kernel("activate_back", *ctx.shared, x, gate, gradient.contiguous(), of_x, of_gate)
        return of_x, of_gate, gradient if ctx.needs_input_grad[2] else None, None, None, None


class _RmsNorm(torch.autograd.Function):
    """Of `x` [T, D], with `weight` [D]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        x = x.contiguous()
        scales, result = x.new_empty(len(x)), torch.empty_like(x)
        call_kernel("rms_norm", *x.shape, float(epsilon), x, weight, scales, result)
        ctx.save_for_backward(x, weight, scales)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scales = ctx.saved_tensors
        of_x, parts = torch.empty_like(x), _parts(x)
        call_kernel("rms_norm_back", *x.shape, x, weight, scales, gradient.contiguous(), of_x, parts)
        return of_x, parts.sum(0), None


activate: Callable[..., Tensor] = _Activate.apply
rms_norm: Callable[..., Tensor] = _RmsNorm.apply


def weighted_softmax(logits: Tensor, weights: Tensor, z_loss: float) -> Tensor:
    """Contiguous `logits` [T, V] become their softmax times `weights` [T, 1] * (1 + 2 z_loss log Z). Returns log Z."""
    log_z = logits.new_empty(len(logits), 1)
    call_kernel("weighted_softmax", *logits.shape, float(z_loss), weights.contiguous(), logits, log_z)
    return log_z


class GradientSquares:
    """The squares of a contiguous `gradient` [R, C], which are never stored."""

    def __init__(self, gradient: Tensor) -> None:
        self._gradient = gradient

    def sums(self) -> tuple[Tensor, Tensor]:
        """Of each row [R] and of each column [C]."""
        rows, parts = self._gradient.new_empty(len(self._gradient)), _parts(self._gradient)
        call_kernel("square_sums", *self._gradient.shape, self._gradient, None, rows, parts)
        return rows, parts.sum(0)

    def times(self, vector: Tensor) -> Tensor:
        """[C] -> [R]"""
        rows = self._gradient.new_empty(len(self._gradient))
        call_kernel("square_sums", *self._gradient.shape, self._gradient, vector, rows, None)
        return rows

    def descend(self, parameter: Tensor, by_row: Tensor, by_column: Tensor) -> None:
        """Take the gradient, scaled by [R] and by [C], off the contiguous `parameter`."""
        call_kernel("subtract_scaled", *parameter.shape, parameter, self._gradient, by_row, by_column)


def _parts(x: Tensor) -> Tensor:
    return x.new_zeros(-(-len(x) // _ROWS), x.shape[1])


def _contiguous(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()
