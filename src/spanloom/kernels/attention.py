"""Attention within each example of a ragged batch. The backward pass recomputes the weights instead of saving them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spanloom.kernels.library import call_kernel


class SequenceOffsets(NamedTuple):
    """Where each example starts among the flat query and key tokens."""

    query_starts: Tensor  # [examples + 1]
    key_starts: Tensor  # [examples + 1]
    max_keys: int  # the most keys in any one example
    causal: bool
    window: int | None = None  # how far a query sees to either side


class _Attention(torch.autograd.Function):
    """Attends from `q` [queries, heads, dim] to `k` and `v` [keys, heads, dim], and returns a tensor shaped like `q`.

    `bias` is [heads, 2 * max_keys - 1], by relative position. `dropout` is a seed and the rate times 65,536.
    """

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, offsets: SequenceOffsets, *dropout: int
    ) -> Tensor:
        ctx.examples = len(offsets.query_starts) - 1
        sizes = ctx.examples, len(q), len(k), *q.shape[1:], offsets.max_keys
        window = -1 if offsets.window is None else offsets.window
        ctx.arguments = *sizes, offsets.causal, window, *dropout, offsets.query_starts, offsets.key_starts
        softmax_stats = q.new_empty(*q.shape[:2], 2, dtype=torch.float32)
        output = q.new_empty(q.shape, dtype=torch.float32)
        ctx.save_for_backward(q, k, v, bias, softmax_stats)
        call_kernel("attention_forward", *ctx.arguments, *_as_fp32(q, k, v, bias), softmax_stats, output)
        return output.to(q.dtype)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, bias, softmax_stats = ctx.saved_tensors
        grad_qkv = [softmax_stats.new_empty(x.shape) for x in (q, k, v)]
        grad_biases = None if bias is None else softmax_stats.new_zeros(ctx.examples, *bias.shape)
        inputs = _as_fp32(q, k, v, bias, softmax_stats, grad_output)
        call_kernel("attention_backward", *ctx.arguments, *inputs, *grad_qkv, grad_biases)
        return *grad_qkv, None if grad_biases is None else grad_biases.sum(0), None, None, None


def _as_fp32(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if x is None else x.float().contiguous() for x in tensors]


attention: Callable[..., Tensor] = _Attention.apply
