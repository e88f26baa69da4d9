"""DeBERTa's encoder on flat tokens. `batching.batch` explains the letters in shapes."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from spanloom.batching.batch import Tokens
from spanloom.kernels.matmul import linear
from spanloom.models.attention import AttentionPattern
from spanloom.models.bert.model import SITES, BertEncoder, Layer
from spanloom.models.deberta.config import DebertaConfig
from spanloom.models.dropout import dropout, key_at
from spanloom.models.layers import ACTIVATIONS, Embedding, LayerNorm, TensorModule, parameter

ACTIVATIONS_AND_TANH = ACTIVATIONS | {"tanh": torch.tanh}


class DisentangledLayer(Layer):
    """Adds two terms to each score: the query with the distance as a key, and the key with the distance as a query."""

    def __init__(self, config: DebertaConfig) -> None:
        super().__init__(config)
        self.scale /= math.sqrt(3)  # for the three terms

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        pattern: AttentionPattern,
        dropout_keys: Tensor | None,
        positions: Tensor | None,
        table: Tensor,
        rows: Tensor,
    ) -> Tensor:
        """`rows` [2L + 1] has the row of `table` for each distance, query minus key, from -L to L."""
        distances = F.embedding(rows, dropout(table, self.config.hidden_dropout_prob, key_at(dropout_keys, 3)))
        heads = self.config.num_attention_heads, -1
        as_keys = self.k(distances).flip(0).unflatten(1, heads)
        as_queries = self.q(distances).unflatten(1, heads) * self.scale

        def score_term(queries: Tensor, keys: Tensor) -> Tensor:
            return _products_by_offset(queries, as_keys) + _products_by_offset(keys, as_queries).mT

        return super().forward(x, pattern.for_layer(score_term=score_term), dropout_keys, positions)


def _products_by_offset(x: Tensor, vectors: Tensor) -> Tensor:
    """Return [R, H, L, L]: at (i, j), token i of `x` [R, H, L, E] times the vector for the offset j - i.

    `vectors` [offsets, H, E] has the offset 0 in its middle.
    """
    length = x.shape[2]
    middle = vectors.shape[0] // 2
    products = torch.einsum("rhle,ohe->rhlo", x, vectors[middle + 1 - length : middle + 1 + length])
    # Read as rows that are one shorter, each row is shifted by one more than the last. Unlike a gather, this view
    # keeps nothing for the backward pass, and its gradient is deterministic on a GPU.
    shifted = products.flatten(2).narrow(2, length - 1, length * (2 * length - 1))
    return shifted.view(*x.shape[:3], -1)[..., :length]


class Convolution(TensorModule):
    """Version 2 adds a convolution of the embeddings to the first layer's output."""

    def __init__(self, config: DebertaConfig) -> None:
        super().__init__()
        self.weight = parameter(config.hidden_size, config.hidden_size, config.conv_kernel_size)
        self.bias = parameter(config.hidden_size)
        self.norm = LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.config = config

    def forward(self, x: Tensor, embeddings: Tensor, position_ids: Tensor, key: Tensor | None) -> Tensor:
        """[I, D] -> [I, D]. A neighbour that belongs to another example counts as zero."""
        reach = self.config.conv_kernel_size // 2
        neighbours = []
        for offset in range(-reach, reach + 1):
            is_same_example = position_ids.roll(-offset) == position_ids + offset
            neighbours.append(embeddings.roll(-offset, 0) * is_same_example[:, None])
        convolved = linear(torch.stack(neighbours, 2).flatten(1), self.weight.flatten(1), self.bias)
        activation = ACTIVATIONS_AND_TANH[self.config.conv_act]
        return self.norm(x + activation(dropout(convolved, self.config.hidden_dropout_prob, key)))


class DebertaEncoder(BertEncoder):
    config: DebertaConfig

    def __init__(self, config: DebertaConfig) -> None:
        super().__init__(config, [DisentangledLayer(config) for _ in range(config.num_hidden_layers)])
        width = config.hidden_size
        rows_per_side = config.position_buckets or config.max_distance
        self.distances = Embedding(2 * rows_per_side, width)
        self.distance_norm = LayerNorm(width, config.layer_norm_eps) if config.norm_rel_ebd == "layer_norm" else None
        self.convolution = Convolution(config) if config.conv_kernel_size else None
        self.dropout_sites += SITES  # The convolution has the keys of one more layer.

    def forward(self, inputs: Tokens, dropout_keys: Tensor | None, positions: Tensor | None) -> Tensor:
        embeddings = self.embed(inputs, key_at(dropout_keys, -SITES))
        pattern = self.pattern(inputs.layout)
        table = self.distances.weight if self.distance_norm is None else self.distance_norm(self.distances.weight)
        rows = self._table_rows(inputs.layout.longest)
        layer_keys = None if dropout_keys is None else dropout_keys.view(-1, SITES)
        x = embeddings
        for index, layer in enumerate(self.layers):
            is_last = index == len(self.layers) - 1
            if index == 0 and self.convolution is not None:
                x = layer(x, pattern, key_at(layer_keys, index), None, table, rows)
                x = self.convolution(x, embeddings, inputs.position_ids, key_at(dropout_keys, -2 * SITES))
                x = x.index_select(0, positions) if is_last and positions is not None else x
            else:
                x = layer(x, pattern, key_at(layer_keys, index), positions if is_last else None, table, rows)
        return x

    def _table_rows(self, longest: int) -> Tensor:
        """Return the row for each distance from -`longest` to `longest`. Far ones share rows, on a log scale."""
        table = self.distances.weight
        buckets = torch.arange(-longest, longest + 1, device=table.device)
        if self.config.position_buckets:
            exact = self.config.position_buckets // 2
            # As in transformers, both logarithms are in fp32, whose rounding decides at the edge of a bucket.
            log_range = torch.full((), (self.config.max_distance - 1) / exact, device=table.device).log()
            far = exact + ((buckets.abs().clamp(min=exact) / exact).log() / log_range * (exact - 1)).ceil().long()
            buckets = torch.where(buckets.abs() <= exact, buckets, buckets.sign() * far)
        return (buckets + len(table) // 2).clamp(0, len(table) - 1)
