"""Attention within each example of a ragged batch, which keeps no weights for the backward pass."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spanloom.kernels.library import call_kernel


class SequenceOffsets(NamedTuple):
    queries: Tensor  # [examples + 1] where each example's tokens start
    keys: Tensor
    longest: int  # of the examples' keys
    causal: bool


class _Attention(torch.autograd.Function):
    """`q` [Tq, H, E] over `k` and `v` [Tk, H, E] -> [Tq, H, E]. `bias` is [H, 2 * longest - 1], by a key's offset."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, spans: SequenceOffsets, key: int, dropped: int
    ) -> Tensor:
        sizes = len(spans.queries) - 1, *q.shape[1:], spans.longest
        ctx.shared = (*sizes, spans.causal, key, dropped, spans.queries, spans.keys)
        sums, result = q.new_empty(*q.shape[:2], 2, dtype=torch.float32), q.new_empty(q.shape, dtype=torch.float32)
        ctx.save_for_backward(q, k, v, bias, sums)
        call_kernel("attend", *ctx.shared, *map(_floats, (q, k, v, bias)), sums, result)
        return result.to(q.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, bias, sums = ctx.saved_tensors
        gradients = [sums.new_empty(x.shape) for x in (q, k, v)]
        parts = None if bias is None else sums.new_zeros(ctx.shared[0], *bias.shape)
        call_kernel("attend_back", *ctx.shared, *map(_floats, (q, k, v, bias, sums, gradient)), *gradients, parts)
        return *gradients, None if parts is None else parts.sum(0), None, None, None


def _floats(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.float().contiguous()


attention: Callable[..., Tensor] = _Attention.apply
