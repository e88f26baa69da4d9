"""T5's decoder a token at a time, over a preallocated cache of keys and values."""

from collections.abc import Iterable, Sequence
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from spanloom.batching.batch import flatten
from spanloom.batching.ragged import group_by_length, ragged_layout
from spanloom.models.attention import MASK_VALUE, to_rows
from spanloom.models.t5 import T5, Attention, Block
from spanloom.tasks.examples import Ids


class T5Decoder:
    """Encodes `inputs`, then extends `beams` (B) outputs for each of them by up to `limit` tokens.

    The inputs in play (R) are always the first rows of the cache. An input's beams share its encoder states.
    """

    def __init__(self, model: T5, inputs: Sequence[Ids], limit: int, beams: int = 1) -> None:
        device = self.device = model.embedding.device
        lengths = np.array([len(ids) for ids in inputs])
        by_length = ragged_layout(lengths, group_by_length(lengths, np.zeros_like(lengths))).to(device)
        memory = model.encoder(F.embedding(flatten(inputs)[0].to(device), model.embedding), by_length, None)

        self._model, self._blocks = model, cast(Iterable[Block], model.decoder.blocks)
        in_order = ragged_layout(lengths, [np.arange(len(inputs))]).to(device)
        self._hidden = (in_order.split(in_order.segments)[0] == 0)[:, None, None] * MASK_VALUE  # [R, 1, 1, K]
        self._memory = []  # for each block, keys and values [2, R, H, K, E]
        for block in self._blocks:
            cross = cast(Attention, block.cross_attention)
            self._memory.append(torch.stack([to_rows(x, in_order)[0] for x in cross.project(memory, cross.k, cross.v)]))
        _, rows, heads, _, width = self._memory[0].shape
        self._past = self._memory[0].new_empty(len(self._memory), 2, rows, beams, heads, limit, width)
        self._bias = model.decoder.bias.at(torch.arange(1 - limit, 1, device=device))[:, None]  # [H, 1, limit]
        self._rows, self._beams, self._length = rows, beams, 0

    def step(self, tokens: Tensor) -> Tensor:
        """The logits [R * B, V] that follow `tokens` [R * B]."""
        self._length += 1
        x = F.embedding(tokens, self._model.embedding)
        for block, past, memory in zip(self._blocks, self._in_use().flatten(2, 3), self._memory, strict=True):
            own, cross = block.self_attention, cast(Attention, block.cross_attention)
            q, past[0, :, :, -1], past[1, :, :, -1] = own.project(own.norm(x), own.q, own.k, own.v)
            x = x + F.linear(attend_cached(q[:, None], past, self._bias[..., -self._length :]), own.o)
            q = cross.project(cross.norm(x), cross.q)[0].unflatten(0, (self._rows, self._beams))
            x = x + F.linear(attend_cached(q, memory[:, : self._rows], self._hidden[: self._rows]), cross.o)
            x = block.feed_forward(x, None)
        return F.linear(self._model.scaled(self._model.decoder.norm(x)), self._model.head).float()

    def keep(self, order: list[int]) -> None:
        """Go on with only the rows `order`, in that order."""
        places = [place for place, row in enumerate(order) if row != place]
        if sources := [order[place] for place in places]:
            self._in_use()[:, :, places] = self._in_use()[:, :, sources]
            self._hidden[places] = self._hidden[sources]
            for memory in self._memory:
                memory[:, places] = memory[:, sources]
        self._rows = len(order)

    def reorder_beams(self, parents: Tensor) -> None:
        """Give each beam the past of the beam `parents` [R, B] of its own input."""
        rows, beams = (parents != torch.arange(self._beams, device=parents.device)).nonzero().T
        self._in_use()[:, :, rows, beams] = self._in_use()[:, :, rows, parents[rows, beams]]

    def _in_use(self) -> Tensor:
        """A view [blocks, 2, R, B, H, tokens so far, E]."""
        return self._past[:, :, : self._rows, :, :, : self._length]


def attend_cached(q: Tensor, keys_and_values: Tensor, bias: Tensor) -> Tensor:
    """`q` [R, Q, H, E] over [2, R, H, K, E], with a bias that broadcasts to [R, H, Q, K] -> [R * Q, H * E]."""
    keys, values = keys_and_values[0], keys_and_values[1]
    weights = ((q.transpose(1, 2) @ keys.mT).float() + bias).softmax(-1)
    return (weights.to(values.dtype) @ values).transpose(1, 2).flatten(2).flatten(0, 1)
