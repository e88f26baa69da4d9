"""T5's decoder for devices that compile each shape anew: no tensor on the device ever changes its shape."""

from collections.abc import Iterable, Sequence
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from spanloom.batching.packed import fixed_batch
from spanloom.models.attention import MASK_VALUE, dense, to_rows
from spanloom.models.t5 import T5, Attention, Block
from spanloom.models.t5_decoder import attend_cached
from spanloom.tasks.examples import Example, Ids


class FixedDecoder:
    """As `T5Decoder`, but finished rows stay as filler, the whole cache is read, and search is on the host."""

    device = torch.device("cpu")  # of the tokens and the logits

    def __init__(self, model: T5, inputs: Sequence[Ids], limit: int, beams: int = 1) -> None:
        batch = fixed_batch([Example(ids, np.ones(1, np.int64)) for ids in inputs]).to(model.embedding.device)
        layout = batch.layouts[0]
        memory = model.encoder(F.embedding(batch.inputs, model.embedding), layout, None)
        self._model, self._blocks = model, cast(Iterable[Block], model.decoder.blocks)
        self._hidden = (layout.split(layout.segments)[0] == 0)[:, None, None] * MASK_VALUE  # [R, 1, 1, K]
        self._memory = []  # for each block, keys and values [2, R, H, K, E]
        for block in self._blocks:
            cross = cast(Attention, block.cross_attention)
            self._memory.append(torch.stack([to_rows(x, layout)[0] for x in cross.project(memory, cross.k, cross.v)]))
        _, rows, heads, _, width = self._memory[0].shape
        self._past = [own.new_zeros(2, rows * beams, heads, limit, width) for own in self._memory]
        self._bias = dense(model.decoder.bias(limit)) + memory.new_full((limit, limit), MASK_VALUE).triu(
            1
        )  # [H, limit, limit]
        self._slots = torch.arange(rows * beams).view(rows, beams)[: len(inputs)]  # of the beams in play
        self._size, self._length = rows * beams, 0

    def step(self, tokens: Tensor) -> Tensor:
        """The logits [R * B, V] that follow `tokens` [R * B]."""
        model, slots = self._model, self._slots.flatten()
        at, self._length = torch.tensor([self._length]).to(self._bias.device), self._length + 1
        x = F.embedding(tokens.new_zeros(self._size).index_copy(0, slots, tokens).to(at.device), model.embedding)
        for index, block in enumerate(self._blocks):
            own, cross = block.self_attention, cast(Attention, block.cross_attention)
            q, k, v = own.project(own.norm(x), own.q, own.k, own.v)
            past = self._past[index] = self._past[index].index_copy(3, at, torch.stack([k, v])[:, :, :, None])
            x = x + F.linear(attend_cached(q[:, None], past, self._bias.index_select(1, at)), own.o)
            q = cross.project(cross.norm(x), cross.q)[0].unflatten(0, (len(self._hidden), -1))
            x = x + F.linear(attend_cached(q, self._memory[index], self._hidden), cross.o)
            x = block.feed_forward(x, None)
        return F.linear(model.scaled(model.decoder.norm(x)), model.head).float().cpu()[slots]

    def keep(self, order: list[int]) -> None:
        self._slots = self._slots[order]

    def reorder_beams(self, parents: Tensor) -> None:
        sources = torch.arange(self._size).index_copy(
            0, self._slots.flatten(), self._slots.gather(1, parents).flatten()
        )
        self._past = [past.index_select(1, sources.to(past.device)) for past in self._past]
