"""Dropout whose mask is a pure function of a key, so that it is the same when recomputed or resumed."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from spanloom.kernels.library import kernels_support
from spanloom.kernels.pointwise import activate

_LEVELS = 2**16  # A mask takes 16 random bits an element, so rates are multiples of 1/65,536.


def dropout_keys(seed: int, sites: int) -> Tensor:
    """A key [sites] for each place where one micro-batch meets dropout."""
    return torch.from_numpy((np.random.SeedSequence(seed).generate_state(sites) >> 1).astype(np.int32))


def key_at(keys: Tensor | None, site: int) -> Tensor | None:
    return None if keys is None else keys[site]


def for_kernels(rate: float, key: Tensor | None) -> tuple[int, int]:
    """The key, and how many of the 65,536 levels are dropped."""
    return (0, 0) if key is None else (int(key), _dropped(rate))


def residual(x: Tensor, branch: Tensor, rate: float, key: Tensor | None) -> Tensor:
    """`x` + dropout(`branch`), both [T, D]."""
    if key is not None and _dropped(rate) and kernels_support(x) and kernels_support(branch, allow_bf16=True):
        return activate(branch, None, x, "identity", *for_kernels(rate, key))
    return x + dropout(branch, rate, key)


def dropout(x: Tensor, rate: float, key: Tensor | None, part: int = 0) -> Tensor:
    """Drop elements of `x` by the mask of `key` [] and `part`. Without a key, as in evaluation, drop nothing."""
    if key is None or not (dropped := _dropped(rate)):
        return x
    if not part and kernels_support(x, allow_bf16=True):
        return activate(x, None, None, "identity", *for_kernels(rate, key))
    scale = _LEVELS / (_LEVELS - dropped)
    if torch.compiler.is_compiling() or not key.is_cpu:
        return torch.where(_hashed_words(x.shape, key, part) >= dropped, x * scale, 0)
    if x.is_cpu:
        return _masked(x, _drawn_mask(x.shape, int(key), part, dropped), scale)
    generator = torch.Generator(x.device).manual_seed(int(key) + (part << 32))
    kept = torch.rand(x.shape, generator=generator, device=x.device) >= dropped / _LEVELS
    return torch.where(kept, x * scale, 0)


class Dropout(nn.Module):
    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, x: Tensor, key: Tensor | None) -> Tensor:
        return dropout(x, self.rate, key)


def _dropped(rate: float) -> int:
    return min(round(rate * _LEVELS), _LEVELS - 1)


def _drawn_mask(shape: torch.Size, key: int, part: int, dropped: int) -> Tensor:
    """1 where kept, as bytes. Raw words from SFC64 cost a small fraction of torch's Bernoulli draws on the CPU."""
    size = math.prod(shape)
    words = np.random.SFC64([key, part]).random_raw((size + 3) // 4).view(np.uint16)[:size]
    return torch.from_numpy((words >= dropped).view(np.uint8)).view(shape)


def _hashed_words(shape: torch.Size, key: Tensor, part: int) -> Tensor:
    """A 16-bit word for each element, hashed from its index, which a compiler fuses into the neighbouring kernel.

    The mixer is Wellons' lowbias32. The key enters twice, or two masks would be rearrangements of each other.
    """
    key = key ^ (part * 0x9E3779B1 & 0x7FFFFFFF)
    x = torch.arange(math.prod(shape), dtype=torch.int32, device=key.device).view(shape) ^ key
    x = (x ^ ((x >> 16) & 0xFFFF)) * 0x7FEB352D + key
    x = (x ^ ((x >> 15) & 0x1FFFF)) * (0x846CA68B - 2**32)
    return (x ^ (x >> 16)) & 0xFFFF


class _Masked(torch.autograd.Function):
    """`x * mask * scale`, keeping a byte an element for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(mask)
        ctx.scale = scale
        return _Masked.product(x, mask, scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Masked.product(gradient, ctx.saved_tensors[0], ctx.scale), None, None

    @staticmethod
    def product(x: Tensor, mask: Tensor, scale: float) -> Tensor:
        result = mask.to(x.dtype)
        return torch.addcmul(x.new_zeros(()), result, x, value=scale, out=result)


_masked: Callable[..., Tensor] = _Masked.apply
