"""T5's decoder in plain torch, a token at a time, over a preallocated cache of keys and values."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from spanloom.batching.batch import Layout, concatenate
from spanloom.batching.packed import fixed_batch
from spanloom.batching.ragged import group_by_length, ragged_layout
from spanloom.models.attention import MASK_VALUE, to_rows
from spanloom.models.model import DecodeState
from spanloom.models.t5.model import T5
from spanloom.tasks.examples import TEXT, Example, Ids


class TorchDecoder:
    def __init__(self, model: T5, static_shapes: bool = False) -> None:
        self.model = model
        self.start_id = model.config.decoder_start_token_id
        self.end_id = model.config.eos_token_id
        self._state_class = StaticState if static_shapes else DynamicState

    def start(self, inputs: Sequence[Ids], limit: int, beams: int = 1) -> DecodeState:
        return self._state_class(self.model, inputs, limit, beams)

    def caches_cross_attention(self, limit: int, beams: int) -> bool:
        return True


class _State(ABC):
    """The decoder's forward pass for one token. The beams of an input share its cross-attention keys and values."""

    def __init__(self, model: T5, memory: Tensor, layout: Layout) -> None:
        """`layout` puts the encoder's output `memory` [I, D] into one rectangle, with an input to a row."""
        self._model = model
        self._length = 0
        self._mask = (layout.split(layout.segments)[0] == 0)[:, None, None] * MASK_VALUE  # [R, 1, 1, K]
        self._rows = len(self._mask)
        self._memory = []  # for each block, keys and values [2, R, H, K, E]
        for block in model.decoder.blocks:
            cross = block.cross_attention
            self._memory.append(torch.stack([to_rows(x, layout)[0] for x in cross.project(memory, cross.k, cross.v)]))

    @abstractmethod
    def _append(self, block: int, k: Tensor, v: Tensor) -> Tensor:
        """Store the newest `k` and `v` [R * B, H, E], and return the block's cache [2, R * B, H, K, E]."""

    def _logits(self, tokens: Tensor, biases: Tensor) -> Tensor:
        """[R * B] -> [R * B, V]. `biases` [blocks, H, 1, K] are for self-attention."""
        x = self._model.embedding(tokens)
        for index, block in enumerate(self._model.decoder.blocks):
            attention = block.self_attention
            q, k, v = attention.project(attention.norm(x), attention.q, attention.k, attention.v)
            x = x + attention.o(_attend_cached(q[:, None], self._append(index, k, v), biases[index]))
            cross = block.cross_attention
            q = cross.project(cross.norm(x), cross.q)[0].unflatten(0, (self._rows, -1))
            x = x + cross.o(_attend_cached(q, self._memory[index][:, : self._rows], self._mask[: self._rows]))
            x = block.feed_forward(x, None)
        head = self._model.head(TEXT)
        return head(head.transform(self._model.decoder.norm(x), None)).float()


class DynamicState(_State):
    """Finished inputs leave the batch. Those that remain are always the first rows of the cache."""

    def __init__(self, model: T5, inputs: Sequence[Ids], limit: int, beams: int) -> None:
        self.device = model.embedding.weight.device
        lengths = np.array([len(ids) for ids in inputs])
        layout = ragged_layout(lengths, group_by_length(lengths, np.zeros_like(lengths))).to(self.device)
        memory = model.encoder(model.embedding(concatenate(inputs).to(self.device)), layout)
        super().__init__(model, memory, ragged_layout(lengths, [np.arange(len(inputs))]).to(self.device))
        _, rows, heads, _, head_width = self._memory[0].shape
        self._cache = self._memory[0].new_empty(len(self._memory), 2, rows, beams, heads, limit, head_width)
        self._biases = torch.stack(model.decoder.block_biases(1 - limit, 0))[:, :, None]  # [blocks, H, 1, limit]

    def step(self, tokens: Tensor) -> Tensor:
        self._length += 1
        return self._logits(tokens, self._biases[..., -self._length :])

    def keep(self, rows: list[int]) -> None:
        destinations = [index for index, row in enumerate(rows) if row != index]
        if sources := [rows[index] for index in destinations]:
            self._active_cache()[:, :, destinations] = self._active_cache()[:, :, sources]
            self._mask[destinations] = self._mask[sources]
            for memory in self._memory:
                memory[:, destinations] = memory[:, sources]
        self._rows = len(rows)

    def reorder_beams(self, parents: Tensor) -> None:
        rows, beams = (parents != torch.arange(parents.shape[1], device=parents.device)).nonzero().T
        self._active_cache()[:, :, rows, beams] = self._active_cache()[:, :, rows, parents[rows, beams]]

    def _append(self, block: int, k: Tensor, v: Tensor) -> Tensor:
        cache = self._active_cache()[block].flatten(1, 2)
        cache[0, :, :, -1] = k
        cache[1, :, :, -1] = v
        return cache

    def _active_cache(self) -> Tensor:
        """Return a view [blocks, 2, R, B, H, tokens so far, E]."""
        return self._cache[:, :, : self._rows, :, :, : self._length]


class StaticState(_State):
    """No tensor on the device changes shape: finished inputs stay as padding, and the search runs on the host."""

    def __init__(self, model: T5, inputs: Sequence[Ids], limit: int, beams: int) -> None:
        self.device = torch.device("cpu")
        tokens = (
            fixed_batch([Example(ids, np.ones(1, np.int64)) for ids in inputs]).to(model.embedding.weight.device).inputs
        )
        memory = model.encoder(model.embedding(tokens.ids), tokens.layout)
        super().__init__(model, memory, tokens.layout)
        _, rows, heads, _, head_width = self._memory[0].shape
        self._cache = [part.new_zeros(2, rows * beams, heads, limit, head_width) for part in self._memory]
        biases = torch.stack(model.decoder.block_biases(1 - limit, limit - 1))[:, :, None]  # [blocks, H, 1, offsets]
        is_future = torch.arange(1 - limit, limit, device=memory.device) > 0
        self._biases = biases + is_future * MASK_VALUE
        self._first_columns = torch.arange(limit - 1, 2 * limit - 1, device=memory.device)  # those of position 0
        self._size = rows * beams
        self._slots = torch.arange(self._size).view(rows, beams)[: len(inputs)]  # the cache row of each live beam

    def step(self, tokens: Tensor) -> Tensor:
        self._position = torch.tensor([self._length]).to(self._biases.device)
        self._length += 1
        slots = self._slots.flatten()
        padded = tokens.new_zeros(self._size).index_copy(0, slots, tokens).to(self._biases.device)
        biases = self._biases.index_select(3, self._first_columns - self._position)
        return self._logits(padded, biases).cpu()[slots]

    def keep(self, rows: list[int]) -> None:
        self._slots = self._slots[rows]

    def reorder_beams(self, parents: Tensor) -> None:
        parent_slots = self._slots.gather(1, parents).flatten()
        sources = torch.arange(self._size).index_copy(0, self._slots.flatten(), parent_slots)
        self._cache = [cache.index_select(1, sources.to(cache.device)) for cache in self._cache]

    def _append(self, block: int, k: Tensor, v: Tensor) -> Tensor:
        self._cache[block] = self._cache[block].index_copy(3, self._position, torch.stack([k, v])[:, :, :, None])
        return self._cache[block]


def _attend_cached(q: Tensor, keys_and_values: Tensor, bias: Tensor) -> Tensor:
    """`q` [R, Q, H, E] over [2, R, H, K, E], with a bias that broadcasts to [R, H, Q, K] -> [R * Q, H * E]."""
    keys, values = keys_and_values.unbind()
    weights = ((q.transpose(1, 2) @ keys.mT).float() + bias).softmax(-1)
    return (weights.to(values.dtype) @ values).transpose(1, 2).flatten(2).flatten(0, 1)
