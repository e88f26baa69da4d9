"""T5 as pure functions of padded tensors, for export. `batching.batch` explains the letters in shapes."""

import torch
from torch import Tensor

from spanloom.models.attention import MASK_VALUE
from spanloom.models.layers import Linear
from spanloom.models.padded import padded_layout
from spanloom.models.t5.model import T5, Attention
from spanloom.tasks.examples import TEXT


class PaddedT5:
    """Implements `PaddedSeq2Seq`."""

    def __init__(self, model: T5) -> None:
        self._model = model

    def encode(self, ids: Tensor, mask: Tensor) -> Tensor:
        memory = self._model.encoder(self._model.embedding(ids.flatten()), padded_layout(mask))
        return torch.unflatten(memory, 0, ids.shape)

    def cross_cache(self, memory: Tensor) -> list[Tensor]:
        tokens = memory.flatten(0, 1)
        cache = []
        for block in self._model.decoder.blocks:
            attention = block.cross_attention
            cache += _project(attention, tokens, memory.shape[:2], attention.k, attention.v)
        return cache

    def decode(self, ids: Tensor, mask: Tensor, past: list[Tensor], cross: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        decoder = self._model.decoder
        biases = self._causal_biases(past[0].shape[2], ids.shape[1])
        padding_bias = (mask == 0)[:, None, None] * MASK_VALUE
        x = self._model.embedding(ids.flatten())
        present = []
        for index, block in enumerate(decoder.blocks):
            attention = block.self_attention
            q, k, v = _project(attention, attention.norm(x), ids.shape, attention.q, attention.k, attention.v)
            keys = torch.cat([past[2 * index], k], 2)
            values = torch.cat([past[2 * index + 1], v], 2)
            present += [keys, values]
            x = x + attention.o(_attend(q, keys, values, biases[index]))

            attention = block.cross_attention
            (q,) = _project(attention, attention.norm(x), ids.shape, attention.q)
            x = x + attention.o(_attend(q, cross[2 * index], cross[2 * index + 1], padding_bias))
            x = block.feed_forward(x, None)
        head = self._model.head(TEXT)
        logits = head(head.transform(decoder.norm(x), None))
        return logits.unflatten(0, ids.shape), present

    def _causal_biases(self, past_length: int, new_length: int) -> list[Tensor]:
        """Return each block's bias [H, Q, K] for the newest Q of K tokens, with later keys masked."""
        length = past_length + new_length
        offsets = torch.arange(length) - torch.arange(past_length, length)[:, None]
        columns = offsets.clamp(max=0) + (length - 1)
        future = (offsets > 0) * MASK_VALUE
        return [bias[:, columns] + future for bias in self._model.decoder.block_biases(1 - length, 0)]


def _project(attention: Attention, x: Tensor, shape: torch.Size, *linears: Linear) -> list[Tensor]:
    """[R * L, D] -> an [R, H, L, E] for each of `linears`. `shape` is (R, L)."""
    return [projected.unflatten(0, shape).transpose(1, 2) for projected in attention.project(x, *linears)]


def _attend(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
    """`queries` [R, H, Q, E] over [R, H, K, E] -> [R * Q, H * E]"""
    weights = (queries @ keys.mT + bias).softmax(-1)
    return (weights @ values).transpose(1, 2).flatten(2).flatten(0, 1)
