"""The output layer and its cross-entropy in one step, so that only a slice of the logits is ever in memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from spanloom.batching.batch import HeadBatch
from spanloom.kernels.library import kernels_support
from spanloom.kernels.matmul import matmul, rounds_to_bf16
from spanloom.kernels.pointwise import weighted_softmax
from spanloom.models.layers import TensorModule

# The logits in one slice. A slice keeps enough rows for an efficient matmul, however large the vocabulary.
_LOGITS_ON_CPU = 2**24
_LOGITS_ON_ACCELERATOR = 2**28
_MIN_ROWS = 256


@dataclass(frozen=True)
class LossOptions:
    z_loss: float = 0.0  # the weight of log(Z)^2, which keeps logits from drifting
    label_smoothing: float = 0.0  # as in t5x: spread over the other classes, with the target's entropy subtracted


class SlicedCrossEntropy(TensorModule):
    """Cross-entropy over a vocabulary, on a few rows at a time, so that not all logits are in memory."""

    def forward(
        self, features: Tensor, weight: Tensor, bias: Tensor | None, targets: HeadBatch, options: LossOptions
    ) -> Tensor:
        """Return the weighted sum [] of the losses of `features` [N, D] under `weight` [V, D] and `bias` [V]."""
        device = features.device.type
        is_bf16 = rounds_to_bf16(features, weight)
        if torch.is_autocast_enabled(device) and not is_bf16:
            features = features.to(torch.get_autocast_dtype(device))
        with torch.autocast(device, enabled=False):
            return _sliced_loss(features, weight, bias, targets.labels, targets.weights, options, is_bf16)


class _SlicedLoss(torch.autograd.Function):
    """Computes each slice's gradients during the forward pass, so its logits are neither stored nor recomputed."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        mask: Tensor,
        options: LossOptions,
        is_bf16: bool,
    ) -> Tensor:
        budget = _LOGITS_ON_CPU if x.is_cpu else _LOGITS_ON_ACCELERATOR
        slices = math.ceil(len(x) / max(_MIN_ROWS, budget // len(weight)))
        matrix = weight.to(x.dtype)
        losses = []
        grad_x = []
        grad_weight = None
        grad_bias = None if bias is None else torch.zeros_like(bias)
        for rows, ids, row_weights in zip(x.chunk(slices), labels.chunk(slices), mask.chunk(slices), strict=True):
            logits = matmul(rows, matrix.T, is_bf16=is_bf16).to(weight.dtype)
            if bias is not None:
                logits.add_(bias)
            loss, grad_logits = _cross_entropy(logits, ids[:, None], row_weights[:, None], options)
            if grad_bias is not None:
                grad_bias += grad_logits.sum(0)
            grad_logits = grad_logits.to(x.dtype)
            losses.append(loss)
            if ctx.needs_input_grad[0]:
                grad_x.append(matmul(grad_logits, matrix, is_bf16=is_bf16))
            if not ctx.needs_input_grad[1]:  # The output layer is frozen.
                continue
            if grad_weight is None:
                grad_weight = matmul(grad_logits.T, rows, is_bf16=is_bf16).to(weight.dtype)
            elif x.dtype == weight.dtype:
                matmul(grad_logits.T, rows, add_to=grad_weight, is_bf16=is_bf16)
            else:
                grad_weight += grad_logits.T @ rows
        ctx.save_for_backward(torch.cat(grad_x) if grad_x else None, grad_weight, grad_bias)
        return torch.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        grad_x, grad_weight, grad_bias = ctx.saved_tensors
        if grad_weight is not None:  # It is as large as the embedding, so it is scaled in place where that is allowed.
            grad_weight = grad_weight * scale if torch.compiler.is_compiling() else grad_weight.mul_(scale)
        grad_x, grad_bias = (None if grad is None else grad * scale for grad in (grad_x, grad_bias))
        return grad_x, grad_weight, grad_bias, None, None, None, None


def _cross_entropy(logits: Tensor, labels: Tensor, weights: Tensor, options: LossOptions) -> tuple[Tensor, Tensor]:
    """Return the weighted loss [] and its gradient, which overwrites `logits` [N, V]. The others are [N, 1]."""
    classes = logits.shape[1]
    smoothing = options.label_smoothing
    uniform_mass = smoothing / (classes - 1)  # on every class
    label_mass = 1 - smoothing - uniform_mass  # on the true class, in addition
    expected = label_mass * logits.gather(1, labels)
    if smoothing:
        entropy = -(1 - smoothing) * math.log(1 - smoothing) - smoothing * math.log(uniform_mass)
        expected = expected + uniform_mass * logits.sum(1, keepdim=True) + entropy

    softmax = weighted_softmax if kernels_support(logits, weights) else _weighted_softmax
    log_z = softmax(logits, weights, options.z_loss)
    loss = (weights * (log_z - expected + options.z_loss * log_z**2)).sum()
    if smoothing:
        logits.sub_(weights * uniform_mass)
    if torch.compiler.is_compiling():  # A comparison fuses with the rest; a scatter would take a pass of its own.
        return loss, logits - (torch.arange(classes, device=logits.device) == labels) * (weights * label_mass)
    return loss, logits.scatter_add_(1, labels, (-label_mass * weights).to(logits.dtype))


def _weighted_softmax(logits: Tensor, weights: Tensor, z_loss: float) -> Tensor:
    """Overwrite `logits` [N, V] with their softmax times `weights` * (1 + 2 z_loss log Z). Return log Z [N, 1]."""
    largest = logits.amax(1, keepdim=True)
    total = logits.sub_(largest).exp_().sum(1, keepdim=True)
    log_z = largest + total.log()
    logits.mul_(weights * (1 + 2 * z_loss * log_z) / total)
    return log_z


_sliced_loss: Callable[..., Tensor] = _SlicedLoss.apply
