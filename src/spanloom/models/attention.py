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
_MIN_BLOCK = 16  # Smaller blocks of queries make for slow matmuls.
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
    block: int | None = None  # With a window, long rows are cut into blocks of this many queries. So are their masks.
    fused: bool = False  # see `attention_pattern`

    def for_layer(
        self, bias: Tensor | None = None, window: int | None = None, score_term: ScoreTerm | None = None
    ) -> "AttentionPattern":
        """Return the pattern with one layer's additions to the scores.

        Args:
            bias: [H, 2L - 1], by the key's offset from the query, from 1 - L to L - 1.
            window: How far a query sees to either side, in self-attention. Time and memory are then linear in the
                length, unless there is a `score_term`, which is given whole rows.
            score_term: A term that depends on the queries and keys. The C kernel can't compute it.
        """
        pattern = self
        if self.offsets and not score_term:
            pattern = self._replace(offsets=self.offsets._replace(window=window))
        elif self.offsets or window is not None:
            # Whether blocks pay depends on the length, and an exported graph must serve every length.
            has_whole_rows = score_term is not None or torch.compiler.is_exporting()
            block = None if window is None or has_whole_rows else max(window, _MIN_BLOCK)
            masks = _masks(self.queries, self.keys, self.causal, window, block)
            pattern = self._replace(masks=masks, offsets=None, block=block)
        if bias is not None and not pattern.offsets:
            bias = dense_bias(bias)
        return pattern._replace(bias=bias, score_term=score_term)


def attention_pattern(
    queries: Layout, keys: Layout, like: Tensor, causal: bool = False, fused: bool = False
) -> AttentionPattern:
    """Let each example attend to its own keys. `like` has the device and dtype of the hidden states.

    `fused` is for models of long texts. Where the C kernel can't run, it uses SDPA on a CPU and in the ragged layout
    too, so that no attention weights are stored.
    """
    if keys.token_of_slot is None or not kernels_support(like):
        return AttentionPattern(queries, keys, causal, _masks(queries, keys, causal), fused=fused)
    key_starts = _starts(keys)
    query_starts = key_starts if queries is keys else _starts(queries)
    return AttentionPattern(queries, keys, causal, [], SequenceOffsets(query_starts, key_starts, keys.longest, causal))


def _starts(layout: Layout) -> Tensor:
    """Return the first token of each example, and then the number of tokens."""
    lengths = layout.segments.bincount()
    lengths[0] = 0  # The empty slots were counted there.
    return lengths.cumsum(0)


def _masks(
    queries: Layout, keys: Layout, causal: bool, window: int | None = None, block: int | None = None
) -> list[Tensor]:
    masks = []
    for query_segments, key_segments in zip(queries.split(queries.segments), keys.split(keys.segments), strict=True):
        first_query = 0  # its index among the keys
        if block and _is_worth_blocks(key_segments.shape[1], block):
            query_segments = _blocks(query_segments, block)
            key_segments = _blocks_with_neighbours(key_segments, block)
            first_query = block
        # An empty slot may see anything, since nothing reads its result.
        mask = (query_segments[:, :, None] != key_segments[:, None, :]) & (query_segments[:, :, None] != 0)
        if causal:
            mask = mask | torch.ones_like(mask[0]).triu(first_query + 1)
        if window is not None:
            mask = mask | ~torch.ones_like(mask[0]).triu(first_query - window).tril(first_query + window)
        masks.append(mask[:, None])
    return masks


def _is_worth_blocks(length: int, block: int) -> bool:
    return length > 3 * block


def _blocks(rows: Tensor, block: int) -> Tensor:
    """[R, L, ...] -> [R * blocks, block, ...]. Each row's last block is filled with zeros."""
    return _pad_rows(rows, 0, -rows.shape[1] % block).reshape(-1, block, *rows.shape[2:])


def _blocks_with_neighbours(rows: Tensor, block: int) -> Tensor:
    """[R, L, ...] -> [R * blocks, 3 * block, ...]: each of the `_blocks`, between the one before and the one after."""
    blocks = _pad_rows(rows, block, -rows.shape[1] % block + block).unflatten(1, (-1, block))
    return torch.cat([blocks[:, :-2], blocks[:, 1:-1], blocks[:, 2:]], 2).flatten(0, 1)


def _pad_rows(rows: Tensor, before: int, after: int) -> Tensor:
    return F.pad(rows, (0, 0) * (rows.ndim - 2) + (before, after))


def dense_bias(diagonals: Tensor) -> Tensor:
    """[H, 2L - 1] -> [H, L, L]"""
    length = (diagonals.shape[1] + 1) // 2
    if torch.compiler.is_exporting():  # `unfold` takes no symbolic size.
        positions = torch.arange(length, device=diagonals.device)
        return diagonals[:, positions - positions[:, None] + (length - 1)]
    return diagonals.unfold(1, length, 1).flip(1).contiguous()


def attend(
    q: Tensor, k: Tensor, v: Tensor, pattern: AttentionPattern, dropout_rate: float, key: Tensor | None
) -> Tensor:
    """Unscaled dot-product attention: `q` [Tq, H, E] over `k` and `v` [Tk, H, E] -> [Tq, H * E]."""
    bias = pattern.bias
    if pattern.offsets:
        bias = None if bias is None else bias.expand(q.shape[1], -1)
        return attention(q, k, v, bias, pattern.offsets, *kernel_arguments(dropout_rate, key)).flatten(1)
    rectangles = to_rows(q, pattern.queries), to_rows(k, pattern.keys), to_rows(v, pattern.keys)
    results = []
    for index, (queries, keys, values) in enumerate(zip(*rectangles, strict=True)):
        rows, _, length, _ = queries.shape
        block = pattern.block
        if block and _is_worth_blocks(length, block):
            queries = _blocks(queries.transpose(1, 2), block).transpose(1, 2)
            keys, values = (_blocks_with_neighbours(x.transpose(1, 2), block).transpose(1, 2) for x in (keys, values))
            block_bias = None if bias is None else bias[:, block : 2 * block]
            attended = _attend_rectangle(queries, keys, values, block_bias, pattern, index, dropout_rate, key)
            attended = attended.reshape(rows, -1, attended.shape[2])[:, :length]
        else:
            attended = _attend_rectangle(queries, keys, values, bias, pattern, index, dropout_rate, key)
        results.append(attended.flatten(0, 1))
    return _to_tokens(results, pattern.queries)


def _attend_rectangle(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    bias: Tensor | None,
    pattern: AttentionPattern,
    index: int,
    dropout_rate: float,
    key: Tensor | None,
) -> Tensor:
    """Attend within the rectangle `index`: `queries` [R, H, Q, E] over [R, H, K, E] -> [R, Q, H * E]."""
    mask = pattern.masks[index]
    if bias is not None:
        bias = bias[:, : queries.shape[2], : keys.shape[2]]
    is_ragged = pattern.queries.token_of_slot is not None
    if pattern.fused:
        prefers_sdpa = queries.device.type in ("cpu", *FUSED_ON)
    else:  # SDPA is no faster on the small rectangles of a ragged batch.
        prefers_sdpa = queries.device.type in FUSED_ON and not is_ragged
    # SDPA can't take our dropout masks.
    if prefers_sdpa and (key is None or not dropout_rate) and pattern.score_term is None:
        if is_ragged and not pattern.causal and not pattern.block:
            mask = mask[:, :, :1]  # A row holds one example, whose queries all see the same keys.
        additive_mask = mask * MASK_VALUE if bias is None else bias + mask * MASK_VALUE
        attended = F.scaled_dot_product_attention(queries, keys, values, additive_mask.to(queries.dtype), scale=1.0)
    else:
        scores = (queries @ keys.mT).float()  # [R, H, Q, K]
        if bias is not None:
            scores = scores + bias
        if pattern.score_term:
            scores = scores + pattern.score_term(queries, keys)
        weights = dropout((scores + mask * MASK_VALUE).softmax(-1), dropout_rate, key, index)
        attended = weights.to(values.dtype) @ values
    return attended.transpose(1, 2).flatten(2)


def example_means(x: Tensor, layout: Layout) -> Tensor:
    """[T, D] -> [T, D]: for each token, the mean over its example.

    This is a matmul because `index_add` would sum in a varying order on a GPU.
    """
    results = []
    for rows, segments in zip(to_rows(x[:, None], layout), layout.split(layout.segments), strict=True):
        readers = segments if layout.token_of_slot is None else segments[:, :1]  # A ragged row has one mean.
        members = readers[:, :, None] == segments[:, None, :]
        means = members.to(x.dtype) @ rows[:, 0] / members.sum(2, keepdim=True)
        results.append(means.expand(-1, segments.shape[1], -1).flatten(0, 1))
    return _to_tokens(results, layout)


def _to_tokens(rectangles: list[Tensor], layout: Layout) -> Tensor:
    """An [R * L, D] for each rectangle -> [T, D]."""
    slots = torch.cat(rectangles) if len(rectangles) > 1 else rectangles[0]
    return slots if layout.slot_of_token is None else _from_slots(slots, layout.slot_of_token)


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
