"""T5's decoder on the C kernels: packed weights, ragged inputs, and a cache in which nothing ever moves."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spanloom.batching.batch import flatten
from spanloom.batching.ragged import ragged_layout
from spanloom.kernels.library import call_kernel, kernels_support
from spanloom.kernels.matmul import PackedMatrices, linear
from spanloom.models.t5 import T5, Attention, Block
from spanloom.models.t5_config import T5Config
from spanloom.tasks.examples import Ids

_MOST_COPIED = 5e8  # parameters of the decoder
_ENCODED_TOGETHER = 2048  # tokens
_READING = 25  # products that take as long as reading a number from memory does


class _Weights(NamedTuple):
    qkv: PackedMatrices
    o: PackedMatrices
    cross_q: PackedMatrices
    cross_o: PackedMatrices
    wi: PackedMatrices
    wi_linear: PackedMatrices | None
    wo: PackedMatrices


def folds(config: T5Config, limit: int, beams: int) -> bool:
    """Whether to attend to the encoder's states themselves, with the projections of keys and values moved to the
    queries' side. That is exact. It takes more products in each step, but less memory and no projection of the inputs.
    """
    inner = config.num_heads * config.d_kv
    return config.num_heads * beams * config.d_model * limit <= inner * (config.d_model + _READING * limit)


class NativeDecoder:
    """As `T5Decoder`."""

    device = torch.device("cpu")

    @staticmethod
    def suits(model: T5) -> bool:
        """It holds a copy of the decoder's weights, so not if those are sharded or very many."""
        is_whole = type(model.decoder.blocks) is nn.ModuleList
        is_small = sum(own.numel() for own in model.decoder.parameters()) <= _MOST_COPIED
        return (
            kernels_support(model.embedding)
            and is_whole
            and is_small
            and not (model.config.d_kv | model.config.d_model) % 16
        )

    def __init__(self, model: T5, inputs: Sequence[Ids], limit: int, beams: int = 1) -> None:
        config, memory, ends = model.config, _encoded(model, inputs), np.cumsum([len(ids) for ids in inputs])
        self._model, self._blocks = model, cast(list[Block], list(model.decoder.blocks))
        self._weights, self._head = list(map(_packed, self._blocks)), PackedMatrices(model.head.T[None])
        self._spans = torch.from_numpy(np.stack([np.r_[0, ends[:-1]], ends], 1))  # [R, 2]
        self._memory: list[tuple[Tensor, Tensor]] = []  # for each block, keys and values
        self._folded: list[tuple[PackedMatrices, PackedMatrices]] = []  # and their projections, by head
        for cross in (cast(Attention, block.cross_attention) for block in self._blocks):
            if folds(config, limit, beams):
                k, v = (matrix.unflatten(0, (config.num_heads, -1)) for matrix in (cross.k, cross.v))
                self._folded.append((PackedMatrices(k), PackedMatrices(v.mT)))
            self._memory.append(
                (memory, memory) if self._folded else (linear(memory, cross.k), linear(memory, cross.v))
            )
        slots = len(inputs) * beams
        self._past = memory.new_empty(len(self._blocks), limit, slots, 2, config.num_heads, config.d_kv)
        self._lineage = torch.empty(len(inputs), beams, limit, dtype=torch.int64)  # the slot of each earlier token
        self._bias = model.decoder.bias.at(torch.arange(1 - limit, 1)).contiguous()  # [H, limit]
        self._length = 0

    def step(self, tokens: Tensor) -> Tensor:
        """The logits [R * B, V] that follow `tokens` [R * B]."""
        self._lineage[:, :, self._length] = torch.arange(len(tokens)).view(self._lineage.shape[:2])
        self._length += 1
        x, (_, limit, slots, _, heads, width) = F.embedding(tokens, self._model.embedding), self._past.shape
        attended, sizes = x.new_empty(len(x), heads * width), (len(x), heads, width, self._length, limit, slots)
        for index, (block, own) in enumerate(zip(self._blocks, self._weights, strict=True)):
            fresh = own.qkv(block.self_attention.norm(x))
            call_kernel("attend_past", *sizes, self._lineage, fresh, self._past[index], self._bias, attended)
            own.o(attended, add_to=x)
            own.cross_o(
                self._attend_inputs(own.cross_q(cast(Attention, block.cross_attention).norm(x)), index), add_to=x
            )
            normed = block.feed_forward.norm(x)
            gate = own.wi_linear(normed) if own.wi_linear else None
            own.wo(block.feed_forward.activated(own.wi(normed), gate, None), add_to=x)
        return self._head(self._model.scaled(self._model.decoder.norm(x)))

    def keep(self, order: list[int]) -> None:
        self._spans, self._lineage = self._spans[order], self._lineage[order]

    def reorder_beams(self, parents: Tensor) -> None:
        self._lineage = self._lineage.take_along_dim(parents[:, :, None], 1).contiguous()

    def _attend_inputs(self, q: Tensor, block: int) -> Tensor:
        """[R * B, H * E] -> [R * B, H * E]"""
        config, (inputs, beams, _) = self._model.config, self._lineage.shape
        shape = beams, config.num_heads, config.d_kv
        if self._folded:
            q, shape = self._folded[block][0](q), (beams * config.num_heads, 1, config.d_model)
        result = torch.empty_like(q)
        call_kernel("attend_inputs", inputs, *shape, self._spans, q, *self._memory[block], result)
        return self._folded[block][1](result) if self._folded else result


def _encoded(model: T5, inputs: Sequence[Ids]) -> Tensor:
    """[I, D], a few inputs at a time, so that their activations stay in the processor's cache."""
    lengths, parts = np.array([len(ids) for ids in inputs]), []
    numbers = (np.cumsum(lengths) - 1) // _ENCODED_TOGETHER
    for rows in (np.flatnonzero(numbers == number) for number in np.unique(numbers)):
        embedded = F.embedding(flatten([inputs[row] for row in rows.tolist()])[0], model.embedding)
        parts.append(model.encoder(embedded, ragged_layout(lengths[rows], [np.arange(len(rows))]), None))
    return torch.cat(parts)


def _packed(block: Block) -> _Weights:
    own, cross, last = block.self_attention, cast(Attention, block.cross_attention), block.feed_forward
    qkv, o, cross_q, cross_o, wi, wo = (
        PackedMatrices(matrix.T[None])
        for matrix in (torch.cat([own.q, own.k, own.v]), own.o, cross.q, cross.o, last.wi, last.wo)
    )
    return _Weights(
        qkv, o, cross_q, cross_o, wi, None if last.wi_linear is None else PackedMatrices(last.wi_linear.T[None]), wo
    )
