"""Dropout whose mask is a pure function of a key, so that it is the same when recomputed or after a resume."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spanloom.kernels.library import kernels_support
from spanloom.kernels.pointwise import activate
from spanloom.models.layers import TensorModule

_LEVELS = 2**16  # An element is dropped if its 16 random bits are below a threshold.


def draw_dropout_keys(seed: int, sites: int) -> Tensor:
    """Return a key [sites] for each place where one micro-batch meets dropout."""
    return torch.from_numpy((np.random.SeedSequence(seed).generate_state(sites) >> 1).astype(np.int32))


def key_at(dropout_keys: Tensor | None, site: int) -> Tensor | None:
    return None if dropout_keys is None else dropout_keys[site]


def kernel_arguments(rate: float, key: Tensor | None) -> tuple[int, int]:
    """Return the key and the threshold, as the C kernels take them."""
    return (0, 0) if key is None else (int(key), _threshold(rate))


def residual(x: Tensor, branch: Tensor, rate: float, key: Tensor | None) -> Tensor:
    """Return x + dropout(branch). Both are [T, D]."""
    if key is not None and _threshold(rate) and kernels_support(x) and kernels_support(branch, allow_bf16=True):
        return activate(branch, None, x, "identity", *kernel_arguments(rate, key))
    return x + dropout(branch, rate, key)


def dropout(x: Tensor, rate: float, key: Tensor | None, part: int = 0) -> Tensor:
    """Apply the mask of `key` []. Tensors that share a key differ in `part`. Without a key, drop nothing."""
    threshold = _threshold(rate)
    if key is None or not threshold:
        return x
    if not part and kernels_support(x, allow_bf16=True):
        return activate(x, None, None, "identity", *kernel_arguments(rate, key))
    scale = _LEVELS / (_LEVELS - threshold)
    if torch.compiler.is_compiling() or not key.is_cpu:
        return torch.where(_hashed_bits(x.shape, key, part) >= threshold, x * scale, 0)
    if x.is_cpu:
        return _apply_mask(x, _random_mask(x.shape, int(key), part, threshold), scale)
    generator = torch.Generator(x.device).manual_seed(int(key) + (part << 32))
    kept = torch.rand(x.shape, generator=generator, device=x.device) >= threshold / _LEVELS
    return torch.where(kept, x * scale, 0)


class Dropout(TensorModule):
    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, x: Tensor, key: Tensor | None) -> Tensor:
        return dropout(x, self.rate, key)


def _threshold(rate: float) -> int:
    return min(round(rate * _LEVELS), _LEVELS - 1)


def _random_mask(shape: torch.Size, key: int, part: int, threshold: int) -> Tensor:
    """Return bytes that are 1 where an element is kept. On a CPU, SFC64 is far faster than torch's Bernoulli draws."""
    size = math.prod(shape)
    bits = np.random.SFC64([key, part]).random_raw((size + 3) // 4).view(np.uint16)[:size]
    return torch.from_numpy((bits >= threshold).view(np.uint8)).view(shape)


def _hashed_bits(shape: torch.Size, key: Tensor, part: int) -> Tensor:
    """Return 16 bits for each element, hashed from its index. A compiler fuses this into the neighbouring kernel.

    The hash is Wellons' lowbias32. The key enters twice, or two masks would be permutations of each other.
    """
    key = key ^ (part * 0x9E3779B1 & 0x7FFFFFFF)
    x = torch.arange(math.prod(shape), dtype=torch.int32, device=key.device).view(shape) ^ key
    x = (x ^ ((x >> 16) & 0xFFFF)) * 0x7FEB352D + key
    x = (x ^ ((x >> 15) & 0x1FFFF)) * (0x846CA68B - 2**32)
    return (x ^ (x >> 16)) & 0xFFFF


class _ApplyMask(torch.autograd.Function):
    """Computes x * mask * scale, and keeps only a byte per element for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(mask)
        ctx.scale = scale
        return _multiply(x, mask, scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _multiply(gradient, ctx.saved_tensors[0], ctx.scale), None, None


def _multiply(x: Tensor, mask: Tensor, scale: float) -> Tensor:
    result = mask.to(x.dtype)
    return torch.addcmul(x.new_zeros(()), result, x, value=scale, out=result)


_apply_mask: Callable[..., Tensor] = _ApplyMask.apply
