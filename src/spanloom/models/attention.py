"""Attention over flat tokens. This is the only part of a model that knows where examples begin and end."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from spanloom.batching.batch import Layout
from spanloom.kernels.attention import SequenceOffsets, attention
from spanloom.kernels.library import kernels_support
from spanloom.models.dropout import dropout, kernel_arguments

MASK_VALUE = -1e30  # Added to the score of a masked key. It is finite, so that no row can become NaN.
FUSED_ON = ("cuda",)  # the devices where SDPA has a memory-efficient kernel that takes a dense bias
ScoreTerm = Callable[[Tensor, Tensor], Tensor]  # queries [R, H, Q, E] and keys [R, H, K, E] -> [R, H, Q, K]


class AttentionPattern(NamedTuple):
    """Which keys each query attends to, and what is added to the scores. Layers that agree on both share one."""

    queries: Layout
    keys: Layout
    causal: bool
    masks: list[Tensor]  # for each rectangle, [R, 1, Q, K]: true where the query must not see the key
    offsets: SequenceOffsets | None = None  # what the C kernel takes in place of `masks`
    bias: Tensor | None = None  # [H, L, L] for the longest row; with `offsets`, its diagonals [H, 2L - 1]
    score_term: ScoreTerm | None = None

    def for_layer(
        self, bias: Tensor | None = None, window: int | None = None, score_term: ScoreTerm | None = None
    ) -> "AttentionPattern":
        """Return the pattern with one layer's additions to the scores.

        Args:
            bias: [H, 2L - 1], by the key's offset from the query, from 1 - L to L - 1.
            window: How far a query sees to either side. It is a mask, and saves no arithmetic.
            score_term: A term that depends on the queries and keys. The C kernel can't compute it.
        """
        pattern = self
        if score_term and self.offsets:
            pattern = self._replace(masks=_masks(self.queries, self.keys, self.causal), offsets=None)
        if window is not None:
            offsets = torch.arange(1 - self.keys.longest, self.keys.longest, device=self.keys.segments.device)
            outside = (offsets.abs() > window)[None] * MASK_VALUE
            bias = outside if bias is None else bias + outside
        if bias is not None and not pattern.offsets:
            bias = dense_bias(bias)
        return pattern._replace(bias=bias, score_term=score_term)


def attention_pattern(queries: Layout, keys: Layout, like: Tensor, causal: bool = False) -> AttentionPattern:
    """Let each example attend to its own keys. `like` has the device and dtype of the hidden states."""
    if keys.token_of_slot is None or not kernels_support(like):
        return AttentionPattern(queries, keys, causal, _masks(queries, keys, causal))
    query_starts, key_starts = (F.pad(side.segments.bincount()[1:].cumsum(0), (1, 0)) for side in (queries, keys))
    return AttentionPattern(queries, keys, causal, [], SequenceOffsets(query_starts, key_starts, keys.longest, causal))


def _masks(queries: Layout, keys: Layout, causal: bool) -> list[Tensor]:
    masks = []
    for query_segments, key_segments in zip(queries.split(queries.segments), keys.split(keys.segments), strict=True):
        # An empty slot may see anything, since nothing reads its result.
        mask = (query_segments[:, :, None] != key_segments[:, None, :]) & (query_segments[:, :, None] != 0)
        if causal:
            mask = mask | torch.ones_like(mask[0]).triu(1)
        masks.append(mask[:, None])
    return masks


def dense_bias(diagonals: Tensor) -> Tensor:
    """[H, 2L - 1] -> [H, L, L]"""
    return diagonals.unfold(1, (diagonals.shape[1] + 1) // 2, 1).flip(1).contiguous()


def attend(
    q: Tensor, k: Tensor, v: Tensor, pattern: AttentionPattern, dropout_rate: float, key: Tensor | None
) -> Tensor:
    """Unscaled dot-product attention: `q` [Tq, H, E] over `k` and `v` [Tk, H, E] -> [Tq, H * E]."""
    bias = pattern.bias
    if pattern.offsets:
        bias = None if bias is None else bias.expand(q.shape[1], -1)
        return attention(q, k, v, bias, pattern.offsets, *kernel_arguments(dropout_rate, key)).flatten(1)
    # SDPA can't take our dropout masks, and is no faster on the small rectangles of a ragged batch.
    is_plain = (key is None or not dropout_rate) and pattern.score_term is None
    use_sdpa = is_plain and q.device.type in FUSED_ON and pattern.queries.token_of_slot is None
    rectangles = to_rows(q, pattern.queries), to_rows(k, pattern.keys), to_rows(v, pattern.keys), pattern.masks
    results = []
    for index, (queries, keys, values, mask) in enumerate(zip(*rectangles, strict=True)):
        if use_sdpa:
            additive_mask = mask * MASK_VALUE if bias is None else bias + mask * MASK_VALUE
            attended = F.scaled_dot_product_attention(queries, keys, values, additive_mask.to(q.dtype), scale=1.0)
        else:
            scores = (queries @ keys.mT).float()  # [R, H, Q, K]
            if bias is not None:
                scores = scores + bias[:, : scores.shape[2], : scores.shape[3]]
            if pattern.score_term:
                scores = scores + pattern.score_term(queries, keys)
            weights = dropout((scores + mask * MASK_VALUE).softmax(-1), dropout_rate, key, index)
            attended = weights.to(values.dtype) @ values
        results.append(attended.transpose(1, 2).flatten(2).flatten(0, 1))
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
    """Copies tokens to their slots. Empty slots get no gradient, so the backward pass is a copy too, not a sum."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, token_of_slot: Tensor, slot_of_token: Tensor) -> Tensor:
        ctx.save_for_backward(slot_of_token)
        return tokens.index_select(0, token_of_slot)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(0, ctx.saved_tensors[0]), None, None


class _FromSlots(torch.autograd.Function):
    """Copies the filled slots back to flat tokens."""

    @staticmethod
    def forward(ctx: Any, slots: Tensor, slot_of_token: Tensor) -> Tensor:
        ctx.save_for_backward(slot_of_token)
        ctx.shape = slots.shape
        return slots.index_select(0, slot_of_token)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.new_zeros(ctx.shape).index_copy_(0, ctx.saved_tensors[0], gradient), None


_from_slots: Callable[..., Tensor] = _FromSlots.apply
_to_slots: Callable[..., Tensor] = _ToSlots.apply
