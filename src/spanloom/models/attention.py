"""Attention over flat tokens: the one place that knows where examples begin and end."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from spanloom.batching.batch import Layout
from spanloom.kernels.attention import SequenceOffsets, attention
from spanloom.kernels.library import kernels_support
from spanloom.models.dropout import dropout, for_kernels

MASK_VALUE = -1e30  # Added to the score of a key that must not be seen. Finite, so that no row can become NaN.
FUSED_ON = ("cuda",)  # With a dense bias, SDPA takes its memory-efficient kernel.


class Pattern(NamedTuple):
    """Who attends to whom. It is built once for a stack and shared by its layers."""

    queries: Layout
    keys: Layout
    mask: list[Tensor]  # for each rectangle, [R, 1, Q, K]: true where the query must not see the key
    bias: Tensor | None  # [H, L, L] added to the scores, for the longest row; with `spans`, its diagonals
    spans: SequenceOffsets | None = None  # in place of `hidden`, for the C kernel


def pattern(
    queries: Layout, keys: Layout, like: Tensor, diagonals: Tensor | None = None, causal: bool = False
) -> Pattern:
    """For tokens that are `like` these. `diagonals` [H, 2L - 1] is the bias by a key's offset, for the longest row."""
    longest = max(length for _, length in keys.shapes)
    if keys.token_of_slot is not None and kernels_support(like):
        starts = (F.pad(own.segments.bincount()[1:].cumsum(0), (1, 0)) for own in (queries, keys))
        return Pattern(queries, keys, [], diagonals, SequenceOffsets(next(starts), next(starts), longest, causal))
    hidden, bias = [], None if diagonals is None else dense(diagonals)
    for asking, asked in zip(queries.split(queries.segments), keys.split(keys.segments), strict=True):
        # An empty slot may see anything, since nothing reads its result.
        apart = (asking[:, :, None] != asked[:, None, :]) & (asking[:, :, None] != 0)
        if causal:
            apart = apart | torch.ones_like(apart[0]).triu(1)
        hidden.append(apart[:, None])
    return Pattern(queries, keys, hidden, bias)


def dense(diagonals: Tensor) -> Tensor:
    """[H, 2L - 1] -> [H, L, L]"""
    return diagonals.unfold(1, (diagonals.shape[1] + 1) // 2, 1).flip(1).contiguous()


def attend(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, rate: float, key: Tensor | None) -> Tensor:
    """Unscaled dot-product attention: `q` [Tq, H, E] over `k` and `v` [Tk, H, E] -> [Tq, H * E]."""
    if pattern.spans:
        return attention(q, k, v, pattern.bias, pattern.spans, *for_kernels(rate, key)).flatten(1)
    rectangles = zip(
        to_rows(q, pattern.queries), to_rows(k, pattern.keys), to_rows(v, pattern.keys), pattern.mask, strict=True
    )
    results = []
    # No fused kernel takes a mask that is a function of a key, and on small rectangles none is faster.
    is_fused = q.device.type in FUSED_ON and pattern.queries.token_of_slot is None and (key is None or not rate)
    for part, (queries, keys, values, hidden) in enumerate(rectangles):
        if is_fused:
            mask = hidden * MASK_VALUE if pattern.bias is None else pattern.bias + hidden * MASK_VALUE
            attended = F.scaled_dot_product_attention(queries, keys, values, mask.to(queries.dtype), scale=1.0)
            results.append(attended.transpose(1, 2).flatten(2).flatten(0, 1))
            continue
        scores = (queries @ keys.mT).float()  # [R, H, Q, K]
        if pattern.bias is not None:
            scores = scores + pattern.bias[:, : scores.shape[2], : scores.shape[3]]
        weights = dropout((scores + hidden * MASK_VALUE).softmax(-1), rate, key, part)
        results.append((weights.to(values.dtype) @ values).transpose(1, 2).flatten(2).flatten(0, 1))
    slots = torch.cat(results) if len(results) > 1 else results[0]
    if pattern.queries.slot_of_token is None:
        return slots
    return _from_slots(slots, pattern.queries.slot_of_token)


def to_rows(x: Tensor, layout: Layout) -> list[Tensor]:
    """[T, H, E] -> an [R, H, L, E] for each rectangle."""
    if layout.token_of_slot is not None:
        x = _to_slots(x, layout.token_of_slot, layout.slot_of_token)
    return [rows.transpose(1, 2) for rows in layout.split(x)]


class _ToSlots(torch.autograd.Function):
    """Copy tokens to their slots. Empty slots get no gradient, so the way back is a copy too, not a sum."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, token_of_slot: Tensor, slot_of_token: Tensor) -> Tensor:
        ctx.save_for_backward(slot_of_token)
        return tokens.index_select(0, token_of_slot)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(0, ctx.saved_tensors[0]), None, None


class _FromSlots(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, slots: Tensor, slot_of_token: Tensor) -> Tensor:
        ctx.save_for_backward(slot_of_token)
        ctx.shape = slots.shape
        return slots.index_select(0, slot_of_token)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.new_zeros(ctx.shape).index_copy_(0, ctx.saved_tensors[0], gradient), None


_to_slots: Callable[..., Tensor] = _ToSlots.apply
_from_slots: Callable[..., Tensor] = _FromSlots.apply
