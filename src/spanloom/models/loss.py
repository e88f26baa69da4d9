"""The output layer and its cross-entropy in one step, a slice of the tokens at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from spanloom.kernels.library import kernels_support
from spanloom.kernels.matmul import matmul
from spanloom.kernels.pointwise import weighted_softmax

# How many logits exist at once. A slice keeps enough rows to multiply at full rate, however large the vocabulary.
_LOGITS_ON_CPU = 2**24
_LOGITS_ON_ACCELERATOR = 2**28
_FEWEST_ROWS = 256


@dataclass(frozen=True)
class LossOptions:
    z_loss: float = 0.0  # weight of log(Z)^2, which keeps logits from drifting
    label_smoothing: float = 0.0  # as in t5x: spread over the other tokens, with the target's entropy taken off


class OutputLoss(nn.Module):
    def forward(
        self,
        states: Tensor,
        head: Tensor,
        targets: Tensor,
        weights: Tensor,
        options: LossOptions,
        bias: Tensor | None = None,
    ) -> Tensor:
        """Of `states` [T, D] under `head` [V, D] and `bias` [V], against `targets` [T], summed with `weights` [T]."""
        device = states.device.type
        if not torch.is_autocast_enabled(device):
            return _sliced_cross_entropy(states, head, bias, targets, weights, options)
        states = states.to(torch.get_autocast_dtype(device))
        with torch.autocast(device, enabled=False):
            return _sliced_cross_entropy(states, head, bias, targets, weights, options)


class _SlicedCrossEntropy(torch.autograd.Function):
    """Takes each slice's gradients while its logits are at hand, so that they are neither kept nor recomputed."""

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        head: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        weights: Tensor,
        options: LossOptions,
    ) -> Tensor:
        budget = _LOGITS_ON_CPU if states.is_cpu else _LOGITS_ON_ACCELERATOR
        slices = math.ceil(len(states) / max(_FEWEST_ROWS, budget // len(head)))
        matrix = head.to(states.dtype)
        losses, state_gradients, head_gradient = [], [], None
        bias_gradient = None if bias is None else torch.zeros_like(bias)
        for x, ids, weight in zip(states.chunk(slices), targets.chunk(slices), weights.chunk(slices), strict=True):
            logits = matmul(x, matrix.T).to(head.dtype)
            loss, gradient = _cross_entropy(
                logits if bias is None else logits.add_(bias), ids[:, None], weight[:, None], options
            )
            if bias_gradient is not None:
                bias_gradient += gradient.sum(0)
            gradient = gradient.to(x.dtype)
            losses.append(loss)
            state_gradients.append(matmul(gradient, matrix))
            if head_gradient is None:
                head_gradient = matmul(gradient.T, x).to(head.dtype)
            elif x.dtype == head.dtype:
                matmul(gradient.T, x, add_to=head_gradient)
            else:
                head_gradient += gradient.T @ x
        ctx.save_for_backward(torch.cat(state_gradients), head_gradient, bias_gradient)
        return torch.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, Tensor, Tensor | None, None, None, None]:
        states, head, bias = ctx.saved_tensors
        # The head's gradient is as large as the embedding, and is not needed again.
        head = head * scale if torch.compiler.is_compiling() else head.mul_(scale)
        return states * scale, head, None if bias is None else bias * scale, None, None, None


_sliced_cross_entropy: Callable[..., Tensor] = _SlicedCrossEntropy.apply


def _cross_entropy(logits: Tensor, targets: Tensor, weights: Tensor, options: LossOptions) -> tuple[Tensor, Tensor]:
    """The weighted loss [] and its gradient [T, V], which overwrites `logits`. `targets` and `weights` are [T, 1]."""
    size, smoothing = logits.shape[1], options.label_smoothing
    on_others = smoothing / (size - 1)
    on_target = 1 - smoothing - on_others  # over and above what every token gets
    expected = on_target * logits.gather(1, targets)
    if smoothing:
        entropy = -(1 - smoothing) * math.log(1 - smoothing) - smoothing * math.log(on_others)
        expected = expected + on_others * logits.sum(1, keepdim=True) + entropy

    log_z = (weighted_softmax if kernels_support(logits, weights) else _weighted_softmax)(
        logits, weights, options.z_loss
    )
    loss, gradient = (weights * (log_z - expected + options.z_loss * log_z**2)).sum(), logits
    if smoothing:
        gradient.sub_(weights * on_others)
    if torch.compiler.is_compiling():  # A comparison fuses with the rest; a scatter would take a pass of its own.
        return loss, gradient - (torch.arange(size, device=logits.device) == targets) * (weights * on_target)
    return loss, gradient.scatter_add_(1, targets, (-on_target * weights).to(gradient.dtype))


def _weighted_softmax(logits: Tensor, weights: Tensor, z_loss: float) -> Tensor:
    """`logits` [T, V] become their softmax times `weights` [T, 1] * (1 + 2 z_loss log Z). Returns log Z [T, 1]."""
    top = logits.amax(1, keepdim=True)
    total = logits.sub_(top).exp_().sum(1, keepdim=True)
    log_z = top + total.log()
    logits.mul_(weights * (1 + 2 * z_loss * log_z) / total)
    return log_z
